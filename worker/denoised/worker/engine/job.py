"""One job inside the engine: its strategy, its pages, and the limits that end it."""

import hashlib
from array import array

from denoised.protocol.events import FinishReason
from denoised.worker.card import ModelCard
from denoised.worker.decoding.strategy import Decision, Feed, Strategy
from denoised.worker.kernels.batch import PAGE
from denoised.worker.messages import Ending, Progress, Request


class Job:
    def __init__(self, request: Request, card: ModelCard, strategy: Strategy) -> None:
        self.key, self.plan, self.strategy = request.key, request.plan, strategy
        self.tables: list[list[int]] = [[], []] if self.plan.cfg_scale else [[]]  # of pages
        self.published = 0  # leading pages that are offered to other jobs
        self.borrows = False  # some of its pages were computed before it took them
        self.seat: int | None = None  # among the jobs that may run
        self.last_step = -1
        self.cached_tokens: int | None = None
        self.feed: Feed | None = None  # the next pass, once the strategy has been asked
        self._snapshots = request.snapshots
        self._end_ids = self.plan.end_ids(card)
        self._nfe = request.nfe
        self._salt = hashlib.sha256((self.plan.adapter_id or "").encode()).digest()
        self._names: list[bytes] = []
        self._output: list[int] = []
        self._run = 0
        self._reason: FinishReason | None = None
        self._end_token: int | None = None
        self._decode_time_s = 0.0
        self._decode_tokens = 0
        self._take_final()

    @property
    def ended(self) -> bool:
        return self._reason is not None

    def advance(self, decisions: list[Decision], seconds: float) -> Progress | None:
        """Take in a pass, and return what the host should hear of it."""
        assert self.feed is not None
        feed, self.feed = self.feed, None
        self.strategy.apply(feed, decisions)
        self._nfe += 1
        tokens = self._take_final()
        if feed.choices:
            self._decode_time_s += seconds
            self._decode_tokens += len(tokens)
        snapshot = self._snapshots and bool(feed.choices)
        return self.progress(tokens, snapshot) if tokens or snapshot or self.ended else None

    def abort(self) -> None:
        self._reason = self._reason or "aborted"

    def progress(self, tokens: list[int], snapshot: bool = False) -> Progress:
        ending = self._reason and Ending(self._reason, self._end_token, self.strategy.written())
        return Progress(
            self.key,
            tokens,
            self._nfe,
            canvas=self.strategy.canvas() if snapshot else None,
            final_count=self.strategy.settled - self.strategy.origin,
            cached_tokens=self.cached_tokens or 0,
            decode_time_s=self._decode_time_s,
            decode_tokens=self._decode_tokens,
            ending=ending,
        )

    def page_names(self) -> list[bytes]:
        """For each page that can be shared, a hash of all that its keys and values depend on."""
        strategy, names = self.strategy, self._names
        reusable = strategy.reusable()
        while (start := len(names) * PAGE) + PAGE <= reusable:
            ends = [strategy.sees(position) for position in range(start, start + PAGE)]
            content = array("q", ends + strategy.tokens[start : ends[-1]]).tobytes()
            before = names[-1] if names else self._salt
            names.append(hashlib.sha256(before + content).digest())
        return names

    def _take_final(self) -> list[int]:
        """Move newly final tokens to the output, up to the earliest cut."""
        plan, output, sent = self.plan, self._output, len(self._output)
        for token in self.strategy.tokens[self.strategy.origin + sent : self.strategy.settled]:
            if token in self._end_ids:
                self._reason, self._end_token = "eos_token_generated", token
                break
            self._run = self._run + 1 if output[-1:] == [token] else 1
            output.append(token)
            if len(output) >= plan.max_tokens:
                self._reason = plan.length_reason
                break
            if self._run == plan.max_repetition_run:
                self._reason = "max_repetition_run_reached"
                break
        if not self.ended and plan.max_nfe is not None and self._nfe >= plan.max_nfe:
            self._reason = "max_nfe_reached"
        return output[sent:]
