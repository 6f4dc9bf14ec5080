"""Counts the guesses that passes verify, and chooses how many each job's network drafts next.

A drafted block costs a pass of the drafter and more rows of the model. Whether that pays depends
on the device, the batch and the text, so the planner measures all three as the engine runs.
"""

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from denoised.worker.engine.sequence import Sequence
from denoised.worker.sampling.step import Decision
from denoised.worker.strategies.draft import count_hits

_Array = NDArray[np.float64]

# Each is one plan: draft every guess that is this likely to be accepted. The first drafts none.
_CUTOFFS = np.array([1, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05, 1e-9])[:, None]
_MARGIN = 1.1  # by which a plan must beat the first, as the best of several estimates is too good
# Whole blocks that do not pay are still tried, or a drafter that became useful would go unnoticed.
_TRIAL_SHARE = 0.01  # of the engine's time may be lost on them
_TRIAL_S = 0.5  # and at most this much at once
_IDLE_PASSES = 8  # between plans while no job drafts
_TIMING_PASSES = 1024  # a pass's time is forgotten after this many more


class PassTimes:
    """How long a pass of one network takes, by its rows."""

    def __init__(self) -> None:
        self._passes = 0
        self._recent: dict[int, deque[tuple[float, int]]] = {}  # by power of two: seconds and rows
        self._last_seen: dict[int, int] = {}

    def add(self, rows: int, seconds: float) -> None:
        self._passes += 1
        size = rows.bit_length()
        if self._is_stale(size):
            self._recent[size] = deque(maxlen=4)
        self._recent[size].append((seconds, rows))
        self._last_seen[size] = self._passes

    def estimate(self, rows: _Array) -> _Array:
        """The seconds for each count of rows, or 0 if too few passes have been timed.

        Beyond the sizes that were timed it is hopeful, so that those get tried: fewer rows take
        less time in proportion, and up to twice the rows take no longer.
        """
        # The best of several, so that one stall counts for nothing.
        points = [
            min(recent)
            for size, recent in sorted(self._recent.items())
            if len(recent) > 1 and not self._is_stale(size)
        ]
        if not points:
            return np.zeros_like(rows)
        seconds, sizes = zip(*points, strict=True)
        rising = np.minimum.accumulate(seconds[::-1])[::-1]
        within = np.interp(rows, [0, *sizes], [0, *rising])
        estimates: _Array = within * np.maximum(1, rows / (2 * sizes[-1]))
        return estimates

    def _is_stale(self, size: int) -> bool:
        return self._passes - self._last_seen.get(size, -_TIMING_PASSES) >= _TIMING_PASSES


@dataclass
class _Tally:
    """Recent guesses that were accepted, and rounds that ended at a wrong one."""

    hits: float = 0.0
    misses: float = 0.0

    def add(self, hits: int, missed: bool, keep: float) -> None:
        self.hits, self.misses = keep * self.hits + hits, keep * self.misses + missed

    def rate(self, prior: float, weight: int) -> float:
        """The chance that a guess is accepted, given that those before it were.

        The `prior` chance counts for as much as `weight` guesses.
        """
        return (self.hits + weight * prior) / (self.hits + self.misses + weight)


@dataclass
class _History:
    """How one job's drafts have fared."""

    tally: _Tally = field(default_factory=_Tally)
    drafted: int = 0  # the network's guesses that await verification
    # The means of its rounds without the network, in which it looks guesses up in its own text.
    lookup_guesses: float = 0.0
    lookup_hits: float = 0.0


class DraftPlanner:
    """For each pass, call `observe` with each sequence's decisions, and then `plan`.

    Unless it is `adaptive`, it only counts, and every round drafts a whole block.
    """

    def __init__(self, *, adaptive: bool = False, has_drafter: bool = False) -> None:
        self._adaptive, self._has_drafter = adaptive, has_drafter
        self._guesses = self._hits = 0
        self._model_times, self._drafter_times = PassTimes(), PassTimes()
        self._tally = _Tally()
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()
        self._trial_s = _TRIAL_S
        self._passes_to_wait = 0
        # Of the current pass: the jobs that can draft, and the rows of each other job that decodes.
        self._jobs: list[Sequence] = []
        self._other_rows: list[int] = []

    def take_counts(self) -> tuple[int, int]:
        """The guesses that were verified since the last call, and those that were accepted."""
        counts, self._guesses, self._hits = (self._guesses, self._hits), 0, 0
        return counts

    def observe(self, seq: Sequence, decisions: list[Decision]) -> None:
        """Call it before the sequence advances."""
        step_input, hits = seq.step_input, 0
        assert step_input is not None
        if seq.scorer or not step_input.candidates:
            return
        if guesses := seq.strategy.draft():
            hits = count_hits(guesses, decisions[0].tokens)
            self._guesses, self._hits = self._guesses + len(guesses), self._hits + hits
        if not self._adaptive:
            return
        if not seq.strategy.max_draft_width:
            self._other_rows.append(step_input.rows)
            return
        self._jobs.append(seq)
        if (history := self._histories.get(seq)) is None:
            history, self._passes_to_wait = self._histories.setdefault(seq, _History()), 0
        if step_input.drafts_with:
            history.drafted = max(history.drafted, step_input.logit_rows)
        else:
            self._end_round(history, len(guesses), hits)

    def plan(self, rows: int, seconds: float, *, drafter: bool) -> None:
        """Note the pass's time, and set `draft_width` for the jobs that were observed in it."""
        jobs, others = self._jobs, self._other_rows
        if not (jobs or others):
            return
        self._jobs, self._other_rows = [], []
        (self._drafter_times if drafter else self._model_times).add(rows, seconds)
        self._trial_s = min(_TRIAL_S, self._trial_s + _TRIAL_SHARE * seconds)
        self._passes_to_wait -= 1
        if jobs and not drafter and self._passes_to_wait < 0:
            widths = self._choose_widths(jobs, others).tolist()
            for seq, width in zip(jobs, widths, strict=True):
                seq.strategy.draft_width = int(width)
            self._passes_to_wait = 0 if any(widths) else _IDLE_PASSES

    def _end_round(self, history: _History, guesses: int, hits: int) -> None:
        if history.drafted:
            missed, history.drafted = hits < history.drafted, 0
            history.tally.add(hits, missed, keep=0.95)
            self._tally.add(hits, missed, keep=0.97)
        else:
            history.tally.add(0, False, keep=0.98)  # its text may have changed since
            history.lookup_guesses += (guesses - history.lookup_guesses) / 4
            history.lookup_hits += (hits - history.lookup_hits) / 4

    def _choose_widths(self, jobs: list[Sequence], other_rows: list[int]) -> _Array:
        """The widths with the most tokens a second, then whole blocks as far as trials allow."""
        # A job starts from the worker's rate, and one or two wrong guesses do not stop its drafts.
        prior = self._tally.rate(prior=0.75, weight=2)
        histories = [self._histories[seq] for seq in jobs]
        rates, lookup_guesses, lookup_hits = np.array(
            [
                (each.tally.rate(prior, weight=8), each.lookup_guesses, each.lookup_hits)
                for each in histories
            ]
        ).T
        rates = rates.clip(1e-6, 0.98)
        whole = np.array([seq.strategy.max_draft_width for seq in jobs], np.float64)

        def expected_hits(widths: _Array) -> _Array:
            hits: _Array = rates * (1 - rates**widths) / (1 - rates)
            return hits

        def per_pass(widths: _Array) -> tuple[_Array, _Array]:
            """The tokens and the seconds of each plan, given as [plans, jobs]."""
            drafts = widths > 0
            round_tokens = (1 + expected_hits(widths)) / (1 if self._has_drafter else 2)
            tokens = np.where(drafts, round_tokens, 1 + lookup_hits).sum(1) + len(other_rows)
            rows = 1 + np.where(drafts, widths, lookup_guesses)
            seconds = self._model_times.estimate(rows.sum(1) + sum(other_rows))
            if self._has_drafter:
                seconds += self._drafter_times.estimate((rows * drafts).sum(1))
            return tokens, seconds

        plans = np.minimum(np.log(_CUTOFFS) // np.log(rates), whole)
        plans *= expected_hits(plans) > lookup_hits
        tokens, seconds = per_pass(plans)
        if not seconds.all():
            return whole
        costs = seconds / tokens
        best = costs.argmin() if costs.min() * _MARGIN < costs[0] else 0
        # Trial n gives a whole block to the first 2^n jobs.
        counts = 2 ** np.arange((len(jobs) - 1).bit_length() + 1)
        trials = np.where(np.arange(len(jobs)) < counts[:, None], whole, plans[best])
        tokens, seconds = per_pass(trials)
        losses = (seconds - tokens * costs[best]).clip(0)
        affordable = losses <= self._trial_s
        affordable[0] |= self._trial_s == _TRIAL_S  # or a slow model would never have a trial
        chosen: _Array = plans[best]
        if affordable.any():
            trial = affordable.nonzero()[0][-1]
            chosen, self._trial_s = trials[trial], self._trial_s - losses[trial]
        return chosen
