"""Follows one job through its grammar: the tokens allowed next, temperatures and captures."""

import copy
import json
import resource
import sys
import time
from concurrent.futures import wait
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Self

import numpy as np
from llguidance import LLInterpreter, LLMatcher

from denoised.worker.config.params import ResolvedParams
from denoised.worker.errors import JobError
from denoised.worker.grammar.compiler import GREEDY_TEMPERATURE, Compiled, Compiler, one_line
from denoised.worker.grammar.work import Pause, Work
from denoised.worker.messages import Capture
from denoised.worker.sampling.step import Mask


class TemperatureReader:
    """Reads the temperatures that rules set. As in llguidance, each holds until the next."""

    def __init__(self, interpreter: LLInterpreter) -> None:
        self.unread: list[int] = []  # tokens that the matcher has consumed since the last reading
        self._interpreter: LLInterpreter | None = interpreter.deep_copy()
        self._temperature = 0.0
        self._started = False

    def read(self) -> float | None:
        """The temperature for the next token. None if the grammar has set none yet."""
        unread, self.unread = self.unread, []
        try:
            if not self._started:
                self._started = True
                self._update()
            for token in unread:
                if self._interpreter is not None:
                    self._interpreter.commit_token(token)
                    self._update()
        except ValueError:  # only the matcher refuses tokens: keep the last temperature
            self._interpreter = None
        if not self._temperature:
            return None
        return self._temperature if self._temperature > 2 * GREEDY_TEMPERATURE else 0.0

    def _update(self) -> None:
        assert self._interpreter is not None
        self._temperature = json.loads(self._interpreter.compute_mask()[1])["temperature"]


# The time that one job's masks may take on the step loop's thread between two passes.
_SLICE_S = 0.002
# A lexer keeps every state that it has explored, and llguidance limits only their number.
_MAX_GROWTH_BYTES = 256 << 20
_TEMPORARY_MASKS = 4  # a call may touch new memory for this many masks, and keep none of it


@dataclass(frozen=True)
class Allowed:
    """What may come next."""

    mask: Mask
    forced: list[int] = field(default_factory=list)  # tokens that the grammar leaves no choice of
    complete: bool = False  # only an end token is allowed
    temperature: float | None = None

    def __contains__(self, token: int) -> bool:
        return bool(int(self.mask[token // 64]) >> token % 64 & 1)


@dataclass
class _Costs:
    """What a job's masks have cost. Its matcher and that one's copies share this."""

    use_thread: bool  # the grammar has been slow, so its masks are computed on a thread
    last_s: float = 0.0  # for the last mask
    spent_s: float = 0.0  # since the last pass
    grown_bytes: int = 0


class Matcher:
    """A job's position in its grammar. Its methods raise JobError if the grammar fails."""

    def __init__(self, compiled: Compiled, compiler: Compiler, params: ResolvedParams) -> None:
        card, vocab = compiler.card, compiler.vocab
        self.end_ids = frozenset(params.end_ids(card))
        self._compiled, self._compiler = compiled, compiler
        # An end token that the job ignores would stand in the text, and break the grammar.
        self._banned = {*self.end_ids, *card.end_ids, *card.decoding.edit_ids}
        self._banned |= set() if card.mask_id is None else {card.mask_id}
        self._usable = vocab.all_but(self._banned)
        self._ends = vocab.mask_of(self.end_ids)
        self._costs = _Costs(compiled.heavy)
        self._reset()

    def _reset(self) -> None:
        self.ended = False  # it has taken an end token
        self._matcher = self._compiled.matcher.deep_copy()
        interpreter = self._compiled.interpreter
        self._temperatures = TemperatureReader(interpreter) if interpreter else None
        self._allowed: Allowed | None = None

    @property
    def sets_temperature(self) -> bool:
        return self._temperatures is not None

    def restarted(self) -> Self:
        """Another matcher for the same job, at the start of the grammar."""
        other = copy.copy(self)
        other._reset()
        return other

    def fork(self) -> Self:
        """A copy to try guesses on. Rolling back instead would be fatal in some grammars."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def consume(self, tokens: list[int]) -> int:
        """Take as many leading tokens as fit, in one call. An end token is the last."""
        if self.ended:
            return 0
        text = list(takewhile(lambda token: token not in self._banned, tokens))
        started, touched = time.thread_time(), _touched_bytes()
        count = self._matcher.try_consume_tokens(text) if text else 0
        self._count_growth(touched)
        self._compiler.charge(self._compiled, time.thread_time() - started)
        self._check()
        if count:
            self._allowed = None
            if self._temperatures:
                self._temperatures.unread += text[:count]
        if count < len(tokens) and tokens[count] in self.end_ids:
            self.ended = self._matcher.is_accepting() and not self._matcher.is_stopped()
        return count + self.ended

    def consume_all(self, tokens: list[int]) -> None:
        """Take tokens that the grammar is known to allow."""
        if self.consume(tokens) < len(tokens):
            raise failure("it refused a token that it had allowed")

    def allowed(self) -> Work[Allowed]:
        """The mask for the next token. It is kept until a token is consumed."""
        if self._allowed is None:
            try:
                self._allowed = yield from self._compute_or_wait()
            except JobError:
                self._check()
                raise
            self._compiler.charge(self._compiled, self._costs.last_s)
        return self._allowed

    def begin_step(self) -> None:
        """Give the job a new time slice for its masks."""
        self._costs.spent_s = 0.0

    def _compute_or_wait(self) -> Work[Allowed]:
        """Compute a mask here, after a pause or on a thread. Timing never changes the mask."""
        costs = self._costs
        if costs.spent_s > _SLICE_S:
            yield Pause()
            self.begin_step()
        backlog = self._temperatures is not None and len(self._temperatures.unread) > 8
        costs.use_thread |= costs.last_s > _SLICE_S
        if not (costs.use_thread or backlog):
            return self._timed()
        quick = costs.last_s < _SLICE_S / 2
        future = self._compiler.threads.submit(self._timed)
        if not wait([future], _SLICE_S / 2 if quick else 0).done:
            yield future
            self.begin_step()
        return future.result()

    def _timed(self) -> Allowed:
        started, touched = time.thread_time(), _touched_bytes()
        allowed = self._compute()
        self._count_growth(touched)
        self._costs.last_s = time.thread_time() - started
        self._costs.spent_s += self._costs.last_s
        return allowed

    def _count_growth(self, touched: int) -> None:
        temporary = _TEMPORARY_MASKS * self._usable.nbytes
        self._costs.grown_bytes += max(0, _touched_bytes() - touched - temporary)

    def _compute(self) -> Allowed:
        size = self._usable.nbytes
        bits = self._matcher.compute_bitmask()
        self._raise_error()  # a matcher in error allows the end token, which looks like success
        mask = np.frombuffer(bits[:size].ljust(size, b"\0"), np.int64) & self._usable
        words = np.count_nonzero(mask)
        if self._matcher.is_accepting():
            return Allowed(mask | self._ends, [], not words, self._temperature())
        if not words:
            raise failure("it allows no token that this job may write")
        return Allowed(mask, self._forced(mask) if words == 1 else [], False, self._temperature())

    def _forced(self, mask: Mask) -> list[int]:
        """The tokens that must come next, for a mask that has only one nonzero word."""
        word = int(mask.nonzero()[0][0])
        bits = int(mask[word]) % 2**64
        if bits.bit_count() > 1:
            return []
        first = 64 * word + bits.bit_length() - 1
        run = list(takewhile(lambda t: t not in self._banned, self._matcher.compute_ff_tokens()))
        self._raise_error()
        return run if run[:1] == [first] else [first]

    def _temperature(self) -> float | None:
        return self._temperatures.read() if self._temperatures else None

    def _check(self) -> None:
        """Raise any error, and evict the grammar. Only for the step loop's thread."""
        try:
            self._raise_error()
        except JobError:
            self._compiler.discard(self._compiled)
            raise

    def _raise_error(self) -> None:
        if self._costs.grown_bytes > _MAX_GROWTH_BYTES:
            raise failure(f"it has taken over {_MAX_GROWTH_BYTES >> 20} MiB, the limit")
        if self._matcher.is_error():
            raise failure(one_line(self._matcher.get_error()))


def _touched_bytes() -> int:
    """The memory that this thread was the first to use. Only Linux counts it for each thread."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


def failure(cause: str) -> JobError:
    return JobError("internal", f"The constraint failed in mid-run: {cause}.", "structured_outputs")


class Captures:
    """Finds the text of rules marked `[capture]` in a job's output.

    It has a matcher of its own, since the job's may run past the point where the output is cut,
    and never passes an end token to llguidance.
    """

    def __init__(self, matcher: LLMatcher, end_id: int, *, by_token: bool) -> None:
        """`by_token` is for a job that a stop string may cut inside one step's tokens."""
        self._matcher, self._end_id, self._by_token = matcher.deep_copy(), end_id, by_token
        self._consumed = self._reported = 0

    def follow(
        self, output: list[int], new_tokens: int, *, last: bool, whole: bool
    ) -> list[Capture]:
        """The captures since the last call. All of `output` but `new_tokens` has been reported.

        `last` says that the job has ended, and `whole` that no limit cut it short.
        """
        first = len(output) - new_tokens if self._by_token else len(output)
        found = []
        for length in range(max(first, self._consumed), len(output) + 1):
            if length > self._consumed:
                self._matcher.try_consume_tokens(output[self._consumed : length])
                self._consumed = length
                found += self._new_captures() if self._by_token else []
        if whole and not self._matcher.is_stopped():
            self._matcher.consume_token(self._end_id)  # only this ends a rule that could go on
        # The library lists all captures at every call, so it is asked as seldom as possible.
        return found + self._new_captures() if last else found

    def _new_captures(self) -> list[Capture]:
        new = self._matcher.get_captures()[self._reported :]
        self._reported += len(new)
        return [Capture(name, data.decode(errors="replace"), self._consumed) for name, data in new]
