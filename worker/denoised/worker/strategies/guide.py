"""The interface by which a grammar guides a strategy."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from denoised.worker.config.params import ResolvedParams
from denoised.worker.grammar.matcher import Allowed, Matcher
from denoised.worker.grammar.work import Redraw, Work
from denoised.worker.sampling.step import Candidates, Controls, Decision, Mask, StepInput
from denoised.worker.strategies.base import Strategy
from denoised.worker.strategies.logprobs import ScoreTracker

_Strategy = TypeVar("_Strategy", bound=Strategy)


class Guide(ABC, Generic[_Strategy]):
    """Makes a token final only once the grammar's matcher has consumed it.

    The frontier is the first position that the matcher has not consumed.
    """

    def __init__(self, strategy: _Strategy, matcher: Matcher, score_tracker: ScoreTracker) -> None:
        """The matcher must already have consumed the strategy's final tokens."""
        self.strategy, self.matcher, self.score_tracker = strategy, matcher, score_tracker
        self.params = strategy.params  # for the next pass: the grammar may change the temperature
        self.complete = False  # the grammar allows nothing after the final tokens
        self.limit = strategy.origin + strategy.params.max_tokens

    @abstractmethod
    def prepare(self) -> Work[None]:
        """Write what the grammar forces, and find the masks for the next pass."""

    @abstractmethod
    def constrain(self, step_input: StepInput) -> StepInput:
        """Add those masks to a step's input. It is called only if that has candidates."""

    @abstractmethod
    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None]:
        """Replace the strategy's `apply`: check and repair the tokens, then `prepare` again."""

    def allowed_at(self, frontier: int) -> Work[Allowed | None]:
        """The tokens that the grammar allows at the frontier. None if the output ends there."""
        if self.matcher.ended:
            return None
        allowed = yield from self.matcher.allowed()
        self.complete = allowed.complete
        if self.complete or frontier == self.limit:
            return None
        if allowed.temperature not in (None, self.params.temperature):
            self.params = replace(self.params, temperature=allowed.temperature or 0.0)
        return allowed

    def force(self, frontier: int, tokens: list[int]) -> list[int]:
        """Have the matcher consume as many forced tokens as there is room for, and return them."""
        tokens = tokens[: self.limit - frontier]
        self.matcher.consume_all(tokens)
        self.score_tracker.note_forced(frontier, tokens)
        return tokens

    def redraw(
        self, candidates: Candidates, decision: Decision, at: int, mask: Mask
    ) -> Work[Decision]:
        """Call `redraw` at the temperature that the grammar has set, if any."""
        return redraw(candidates, decision, at, mask, self.params)


def redraw(
    candidates: Candidates, decision: Decision, at: int, mask: Mask, params: ResolvedParams
) -> Work[Decision]:
    """Draw one position again from the same logits, under a mask and with no quota."""
    controls = replace(candidates.controls or Controls(), masks={at: mask}, pinned=())
    row = decision.row + candidates.positions.index(at)
    single = replace(
        candidates, positions=[at], rows=[row], quota=0, factor=None, controls=controls
    )
    again: Decision = yield Redraw(single, params)
    return again


def under_masks(candidates: Candidates, masks: dict[int, Mask]) -> Candidates:
    """The same candidates, with a grammar's mask on each of these positions."""
    return replace(candidates, controls=replace(candidates.controls or Controls(), masks=masks))
