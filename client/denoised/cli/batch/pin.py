"""What a batch's earlier rows ran on, which its later rows must run on too."""

from collections.abc import Sequence
from dataclasses import dataclass

from denoised.cli.batch.ledger import State
from denoised.cli.errors import CommandError
from denoised.client import JobFailed, ModelInfo, QueueStatus, Reply

MODEL = "the model"  # among a state's settings


def named(model: ModelInfo) -> str:
    return f"{model.name} ({model.fingerprint})"


@dataclass(frozen=True)
class Pin:
    """It notes what it first sees in the state's `weights` and `setups`, for the next commit."""

    state: State
    allow_mixed: bool

    def check(self, status: QueueStatus, replies: Sequence[Reply] = ()) -> list[str]:
        """Refuse another model. Admit new setups, and return a remark on each that is unasked."""
        if status.model:  # else the server has lost its data
            self._check_model(status.model)
        # A reply's worker may have left since, and then only its hash is known.
        seen: dict[str | None, tuple[str | None, dict[str, str]]]
        seen = {reply.setup_hash: (reply.worker, {}) for reply in replies}
        for worker in status.workers:
            if worker.setup_hash in seen or not worker.draining:
                seen[worker.setup_hash] = worker.name, worker.setup
        remarks = [
            f"Worker {name} is set up otherwise than those that the run began with"
            f"{self._difference(setup)}."
            for key, (name, setup) in seen.items()
            if self.refuses(key)
        ]
        for key in filter(None, seen):
            self.state.setups.setdefault(key, {}).update(seen[key][1])
        return remarks

    def is_new(self, setup_hash: str | None) -> bool:
        """A worker that reports no setup cannot be told from any other."""
        return setup_hash is not None and setup_hash not in self.state.setups

    def refuses(self, setup_hash: str | None) -> bool:
        return self.is_new(setup_hash) and bool(self.state.setups) and not self.allow_mixed

    def other_weights(self, reply: Reply, adapter: str | None) -> str | None:
        found = reply.fingerprint or ""
        if found != (wanted := self.state.weights.setdefault(adapter or "", found)):
            return f"The model has changed: {reply.worker} has the weights {found}, not {wanted}."
        return None

    def is_gone(self, error: JobFailed, adapter: str | None) -> bool:
        """A worker lacks what earlier rows ran on, which is no fault of this row's."""
        lost_adapter = error.code == "adapter_not_found" and adapter in self.state.weights
        return lost_adapter or error.code == "model_not_found"

    def _check_model(self, model: ModelInfo) -> None:
        if (now := named(model)) != (then := self.state.settings[MODEL]):
            raise CommandError(f"The model has changed: it was {then}, and is now {now}.")
        if gone := [name for name in self.state.weights if name and name not in model.adapters]:
            raise CommandError(f"The model has changed: it no longer has the adapter {gone[0]}.")

    def _difference(self, setup: dict[str, str]) -> str:
        """From the nearest setup that is known."""
        changes = [
            [f"{k} was {old[k]} and is now {v}" for k, v in setup.items() if old.get(k, v) != v]
            for old in self.state.setups.values()
        ]
        nearest = min(filter(None, changes), key=len, default=None)
        return f": {'; '.join(nearest)}" if nearest else ""
