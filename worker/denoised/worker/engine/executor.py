"""The interface between the step loop and the devices."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar, cast

from torch import Tensor

from denoised.worker.engine.forward_batch import ForwardBatch
from denoised.worker.engine.memory import unless_out_of_memory
from denoised.worker.engine.model_runner import LazyLogits, ModelRunner
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.metadata import CHUNK_LOGITS, SamplingMetadata
from denoised.worker.sampling.step import Decision

NOT_A_NUMBER = "The model's output for this job was not a number (NaN or infinity)."

_T = TypeVar("_T")


class Logits(Protocol):
    """A handle on logits that stay on the device. The step loop can only select rows of it."""

    def __getitem__(self, rows: int | slice, /) -> "Logits": ...


class Pending(Protocol):
    """A pass that has been started."""

    @property
    def logits(self) -> Logits:
        """The rows that were sampled, which `Decision.row` indexes. Valid until the next submit."""

    def result(self) -> list[Decision | None]:
        """Wait for the pass. One decision for each `Candidates`, or None if its logits were NaN."""


class Executor(Protocol):
    """Runs batches. A call that runs out of memory raises MemoryError, and can be made again."""

    chunk_logits: int  # the most logits that the logits processor may copy at once

    @property
    def draws(self) -> Draws:
        """The source of randomness, which the strategies share with the sampler."""

    def submit(self, batch: ForwardBatch) -> Pending:
        """Start the forward pass and the sampling. Take its result before the next submit."""

    def resample(self, sampling: SamplingMetadata, rows: list[Logits]) -> Pending:
        """Sample single rows of earlier passes again, one for each request in `sampling`."""

    def copy(self, logits: Logits) -> Logits:
        """Copy some rows, so that the rest of their pass's logits can be freed."""


class InProcessExecutor:
    """Runs one model on one device, in the step loop's own thread."""

    def __init__(self, runner: ModelRunner, chunk_logits: int = CHUNK_LOGITS) -> None:
        self.runner, self.chunk_logits = runner, chunk_logits

    @property
    def draws(self) -> Draws:
        return self.runner.sampler.draws

    def submit(self, batch: ForwardBatch) -> Pending:
        return _run(partial(self.runner.run, batch), alone=batch.sequences == 1)

    def resample(self, sampling: SamplingMetadata, rows: list[Logits]) -> Pending:
        work = partial(self.runner.resample, sampling, cast(list[Tensor | LazyLogits], rows))
        return _run(work, alone=len(rows) == 1)

    def copy(self, logits: Logits) -> Logits:
        return _run(cast(Tensor | LazyLogits, logits).clone, alone=True)


def _run(work: Callable[[], _T], *, alone: bool) -> _T:
    """Raise MemoryError if memory runs out. One job `alone` cannot be split, so it tries twice."""
    if (result := unless_out_of_memory(work, retry=alone)) is None:
        raise MemoryError
    return result
