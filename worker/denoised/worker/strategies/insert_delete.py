"""Block-causal decoding in which tokens are replaced, deleted and inserted: LLaDA2.2.

The model asks for the last two by predicting a delete token or a split token. Tokens move within
their block, so none is final before the whole block is.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from denoised.worker.config.card import ModelCard
from denoised.worker.grammar.matcher import Matcher
from denoised.worker.grammar.work import Work
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Decision, Mask, StepInput, mask_of
from denoised.worker.strategies.base import STRATEGIES
from denoised.worker.strategies.block import BlockCausal
from denoised.worker.strategies.guide import Guide, redraw, under_masks
from denoised.worker.strategies.logprobs import ScoreTracker
from denoised.worker.strategies.masked import MASKED_PARAMS, Block, even_quota

_LAST_STEP = 999  # the authors' code gives a block up after this one
_REPEAT_TRIES = 5


class _Prediction(NamedTuple):
    """One position of a `Candidates`, and the sampler's answer."""

    candidates: Candidates
    decision: Decision
    column: int

    @property
    def token(self) -> int:
        return self.decision.tokens[self.column]

    @property
    def accepted(self) -> bool:
        return self.decision.accepted[self.column]

    @property
    def confidence(self) -> float:
        return self.decision.confidences[self.column]


@dataclass(frozen=True)
class _Cell:
    """What one position of the open block holds. All of it moves with the token."""

    token: int
    original: bool = False  # a mask that the block started with, and that no edit made
    source: _Prediction | None = None  # of a decided token, for its logprob
    step: int = 0  # the job's `nfe` when that was written


_Cells = dict[int, _Cell]  # by position, in order


class InsertDelete(BlockCausal):
    """A step writes its chosen tokens to a draft, then applies the draft's deletes and splits."""

    traits = replace(
        BlockCausal.traits, parameters=(*MASKED_PARAMS, "edit_threshold", "max_edit_steps")
    )

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        self._delete, self._split = self._edits = card.decoding.edit_ids
        self._vocab_size = card.vocab_size
        self._cells: _Cells = {}
        self._drafts: set[tuple[int, ...]] = set()  # the open block's earlier ones
        self._edit_steps = 0  # steps that began with no original mask, the next one included

    def open_block(self) -> None:
        first = self.opened
        super().open_block()
        self.blocks[0].total = self.opened - first
        self._cells = dict.fromkeys(range(first, self.opened), _Cell(self.mask, original=True))
        self._drafts, self._edit_steps = set(), 0

    def block_candidates(self, block: Block) -> list[Candidates]:
        params, found = self.params, []
        if masks := self.masks_in(self.settled, block.stop):
            rows, quota = self.rows_for(masks, self.cached), self.quota(block, len(masks))
            rule = params.accept_threshold, params.accept_factor
            found.append(Candidates(masks, rows, quota, *rule, step=block.passes))
        if decided := list(self.provisional()):
            rows = self.rows_for(decided, self.cached)
            found.append(Candidates(decided, rows, 0, params.edit_threshold, greedy=True))
        return found

    def quota(self, block: Block, left: int) -> int:
        """The schedule's share, plus one for each mask that an edit has made. It can be 0."""
        steps = self.params.max_denoising_steps or block.total
        if block.step >= steps:
            return left
        originals = sum(self._cells[at].original for at in range(self.settled, block.stop))
        return even_quota(block.step, steps, block.total) + left - originals

    def advance(
        self, step_input: StepInput, decisions: list[Decision], score_tracker: ScoreTracker
    ) -> Work[None] | None:
        if not step_input.candidates:
            return super().advance(step_input, decisions, score_tracker)
        return self._denoise_and_settle(step_input, decisions, score_tracker)

    def make_guide(self, matcher: Matcher, score_tracker: ScoreTracker) -> Guide[Any]:
        if matcher.sets_temperature:  # it decides one position at a time, so nothing can move
            return super().make_guide(matcher, score_tracker)
        return InsertDeleteGuide(self, matcher, score_tracker)

    def denoise(
        self, step_input: StepInput, decisions: list[Decision], score_tracker: ScoreTracker
    ) -> Work[bool]:
        """Take one step, and say whether the block would end. It makes no token final."""
        block, step = self.blocks[0], score_tracker.step
        self.mark_cached(block.start)
        predictions = _by_position(step_input, decisions)
        before = {at: self._cells[at] for at in range(self.settled, block.stop)}
        closing = self._is_closing(block, before, predictions)
        draft = dict(before)
        for at, cell in before.items():
            new = predictions[at]
            if new.token != cell.token and (new.accepted or (closing and cell.token == self.mask)):
                if closing and new.token in self._edits:
                    new = yield from self._redraw_without(self._edits, at, new, attempt=0)
                draft[at] = _Cell(new.token, source=new, step=step)
        if not closing:
            yield from self._avoid_repeat(before, draft, predictions, step)
        after = self._edited(before, draft)
        self._store(after, score_tracker)
        block.step = block.passes = block.step + 1
        self._edit_steps += not any(cell.original for cell in after.values())
        return self.mask not in _tokens(after) and (
            _tokens(after) == _tokens(before)
            or self._edit_steps > self.params.max_edit_steps
            or block.step > _LAST_STEP
        )

    def settle_after(self, step_input: StepInput, stop: int) -> None:
        """Settle, and keep the block's keys if the pass read exactly its final tokens."""
        span = step_input.spans[0]
        # A job that was preempted while it waited for a redraw has lost the pass's pages.
        kept = self.cached == self.blocks[0].start > 0
        if kept and stop == span.stop and span.tokens == self.tokens[span.start : stop]:
            self.mark_cached(stop)
        self.settle(stop)

    def _denoise_and_settle(
        self, step_input: StepInput, decisions: list[Decision], score_tracker: ScoreTracker
    ) -> Work[None]:
        if (yield from self.denoise(step_input, decisions, score_tracker)):
            self.settle_after(step_input, self.opened)

    def _is_closing(self, block: Block, cells: _Cells, predictions: dict[int, _Prediction]) -> bool:
        """Whether this step must decide every mask, and may not delete or split."""
        if block.step >= _LAST_STEP:
            return True
        if self.params.max_edit_steps:
            return self._edit_steps >= self.params.max_edit_steps
        chosen = [predictions[at].accepted for at, cell in cells.items() if cell.original]
        return bool(chosen) and all(chosen)

    def _avoid_repeat(
        self, before: _Cells, draft: _Cells, predictions: dict[int, _Prediction], step: int
    ) -> Work[None]:
        """Alter a draft that the block has had before, or its edits could cycle."""
        for attempt in range(_REPEAT_TRIES):
            changed = [at for at in draft if draft[at].token != before[at].token]
            if not changed or _tokens(draft) not in self._drafts:
                break
            # The authors pick one at random. This pick can be reproduced.
            at = min(changed, key=lambda at: predictions[at].confidence)
            new = yield from self._redraw_without((draft[at].token,), at, predictions[at], attempt)
            draft[at] = _Cell(new.token, source=new, step=step)
        self._drafts.add(_tokens(draft))

    def _redraw_without(
        self, banned: tuple[int, ...], at: int, prediction: _Prediction, attempt: int
    ) -> Work[_Prediction]:
        candidates, allowed = prediction.candidates, ~mask_of(banned, self._vocab_size)
        if candidates.controls and at in candidates.controls.masks:
            allowed &= candidates.controls.masks[at]
        candidates = replace(candidates, step=candidates.step * _REPEAT_TRIES + attempt)
        again = yield from redraw(candidates, prediction.decision, at, allowed, self.params)
        return _Prediction(candidates, again, 0)

    def _edited(self, before: _Cells, draft: _Cells) -> _Cells:
        """Apply the deletes and splits. Masks fill any room, and what does not fit is lost."""
        cells: list[_Cell] = []
        mask = _Cell(self.mask)
        for at, cell in draft.items():
            if cell.token == self._split:
                cells += mask, before[at]
            elif cell.token != self._delete:
                cells.append(cell)
        moved = dict(zip(draft, cells + [mask] * len(draft), strict=False))
        for at, cell in moved.items():
            # A delete can move an end token to where `min_tokens` bans it.
            if cell.token in self._end_ids and at - self.origin < self.params.min_tokens:
                moved[at] = mask
        return moved

    def _store(self, cells: _Cells, score_tracker: ScoreTracker) -> None:
        self._cells = cells
        for at, cell in cells.items():
            self.tokens[at] = cell.token
            if cell.source:
                score_tracker.note(at, cell.source.decision, cell.source.column, cell.step)


def _by_position(step_input: StepInput, decisions: list[Decision]) -> dict[int, _Prediction]:
    return {
        at: _Prediction(candidates, decision, column)
        for candidates, decision in zip(step_input.candidates, decisions, strict=True)
        for column, at in enumerate(candidates.positions)
    }


def _tokens(cells: _Cells) -> tuple[int, ...]:
    return tuple(cell.token for cell in cells.values())


class InsertDeleteGuide(Guide[InsertDelete]):
    """Denoises a block until it would end, with only the frontier under the grammar's mask.

    Then the tokens that the grammar accepts become final, and can no longer move. The first one
    that it refuses is redrawn and becomes final too, and denoising continues with the rest.
    """

    _mask: Mask

    def prepare(self) -> Work[None]:
        strategy = self.strategy
        while (allowed := (yield from self.allowed_at(strategy.settled))) and allowed.forced:
            self._write(self.force(strategy.settled, allowed.forced))
        if allowed:
            self._mask = allowed.mask | mask_of(strategy.decoding.edit_ids, 64 * len(allowed.mask))

    def constrain(self, step_input: StepInput) -> StepInput:
        masks = {self.strategy.settled: self._mask}
        return replace(
            step_input, candidates=[under_masks(c, masks) for c in step_input.candidates]
        )

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None]:
        strategy = self.strategy
        if not (yield from strategy.denoise(step_input, decisions, self.score_tracker)):
            return
        stop = min(strategy.opened, self.limit)
        frontier = strategy.settled + self.matcher.consume(strategy.tokens[strategy.settled : stop])
        strategy.settle_after(step_input, frontier)
        allowed = (yield from self.allowed_at(frontier)) if frontier < stop else None
        if allowed and not allowed.forced:
            # A step that ends the block has moved nothing, so its logits fit these positions.
            candidates, decision, _ = _by_position(step_input, decisions)[frontier]
            again = yield from self.redraw(candidates, decision, frontier, allowed.mask)
            self.matcher.consume_all(again.tokens)
            self.score_tracker.note(frontier, again)
            self._write(again.tokens)
        yield from self.prepare()

    def _write(self, tokens: list[int]) -> None:
        """Make tokens that the matcher has consumed final."""
        strategy, stop = self.strategy, self.strategy.settled + len(tokens)
        strategy.tokens[strategy.settled : stop] = tokens
        strategy.settle(stop)


STRATEGIES.register("insert_delete", InsertDelete)
