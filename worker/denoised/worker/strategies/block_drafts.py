"""Draft and verify, with drafts that a diffusion network writes a block at a time: DFlash.

A round has two parts. First the newest token, the anchor, is fed with a row of masks, and all of
them see each other. Then a causal pass verifies what the masks became.
"""

from itertools import compress

from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.grammar.matcher import Matcher
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Decision, DraftNetwork, Span, StepInput
from denoised.worker.strategies.base import STRATEGIES
from denoised.worker.strategies.draft import DraftAndVerify, DraftGuide
from denoised.worker.strategies.logprobs import ScoreTracker


class BlockDrafts(DraftAndVerify):
    """In a round for which the engine sets `draft_width` to 0, it drafts as its parent does."""

    traits = Traits(
        parameters=("block_size",), causal=True, prompt_scoring="chunked", drafts_blocks=True
    )

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        self._network, self._mask = self.draft_network(card)
        self._context = card.context_length
        self.draft_width = self.max_draft_width = min(self.params.block_size, self._context) - 1
        self._anchor = -1  # `cached` after the last verification
        self._block: list[int] = []  # this round's guesses
        self._undecided: list[int] = []  # the positions of those that are still masks

    def draft_network(self, card: ModelCard) -> tuple[DraftNetwork, int]:
        """What fills the masks, and the mask's id."""
        assert card.drafter is not None
        return "drafter", card.drafter.mask_id

    def step_input(self, chunk: int) -> StepInput:
        if not self._drafts_next():
            return super().step_input(chunk)
        if not self._block:
            # Not cut at `max_tokens`, since each guess depends on all the masks.
            self._block = [self._mask] * min(self._block_width(), chunk)
            self._undecided = list(range(self.settled, self.settled + len(self._block)))
        tokens, stop = self.tokens[self.cached :] + self._block, self.settled + len(self._block)
        masks, threshold = self._undecided, self.params.draft_threshold
        rows = [at - self.cached for at in masks]
        candidates = Candidates(masks, rows, 1 if threshold else len(masks), threshold, greedy=True)
        span = Span(self.cached, tokens, [stop] * len(tokens))
        return StepInput([span], stop, [candidates], drafts_with=self._network)

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> None:
        if not step_input.drafts_with:
            super().apply(step_input, decisions)
            if decisions:
                self._anchor, self._block, self._undecided = self.cached, [], []
        elif decisions:
            (decision,) = decisions
            drawn = zip(self._undecided, decision.tokens, strict=True)
            decided = dict(compress(drawn, decision.accepted))
            self._block = [decided.get(at, old) for at, old in enumerate(self._block, self.settled)]
            self._undecided = [at for at in self._undecided if at not in decided]
        else:  # the draft's logits were NaN, which need not harm the job
            self._anchor, self._block, self._undecided = -1, [], []

    def draft(self) -> list[int]:
        if self._block and not self._undecided:
            return self._block[: max(0, min(self.max_draft, self.room))]
        return [] if self._drafts_next() else super().draft()

    def make_guide(self, matcher: Matcher, score_tracker: ScoreTracker) -> DraftGuide:
        if matcher.sets_temperature:  # its guide verifies no guesses
            self.draft_width = self.max_draft_width = 0
        return super().make_guide(matcher, score_tracker)

    def _drafts_next(self) -> bool:
        if self.cached != self._anchor:  # the job has had no pass yet, or has lost its cache
            return False
        return bool(self._undecided) if self._block else min(self.room, self._block_width()) > 0

    def _block_width(self) -> int:
        """Tokens that a grammar has forced after the anchor take the place of masks."""
        stop = min(self.cached + 1 + self.max_draft_width, self._context)
        return min(self.draft_width, stop - self.settled)

    def _resize(self, hits: int, tried: int, first: int) -> None:
        if not self._block:
            super()._resize(hits, tried, first)


STRATEGIES.register("dflash", BlockDrafts)
