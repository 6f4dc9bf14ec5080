"""The base of the masked strategies: the output starts as masks, decided a block at a time."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from typing import Any

from denoised.worker.config.card import ModelCard
from denoised.worker.grammar.matcher import Matcher, failure
from denoised.worker.grammar.work import Work
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Decision, Mask, StepInput
from denoised.worker.strategies.base import Strategy
from denoised.worker.strategies.guide import Guide, under_masks
from denoised.worker.strategies.logprobs import ScoreTracker

MASKED_PARAMS = (
    *("block_size", "max_denoising_steps", "accept_threshold", "accept_factor"),
    *("unmask_order", "end_tokens_last"),
)


def even_quota(step: int, steps: int, total: int) -> int:
    """Spread `total` positions over the steps, with the remainder first."""
    return total // steps + (step < total % steps)


@dataclass
class Block:
    """An open block: the positions from `start` up to `stop`."""

    start: int
    stop: int
    total: int  # the count that the schedule spreads over its steps
    step: int = 0  # in the schedule
    passes: int = 0


class Masked(Strategy):
    """`tokens` holds the whole sequence from the start: prompt, masks and any suffix."""

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        assert card.mask_id is not None
        self.mask = card.mask_id
        self.grid = (
            0 if self.decoding.grid_from_zero else self.origin
        )  # block edges count from here
        self.stop = self.origin + self.params.max_tokens  # the end of the masks
        if self.decoding.rounded:
            self.stop = self.edge_after(self.stop - 1)
        self.tokens += [self.mask] * (self.stop - self.settled) + request.suffix
        self.opened = self.settled  # the end of the last open block
        self.blocks: list[Block] = []  # the open ones

    def canvas(self) -> list[int]:
        return self.tokens[self.origin : self.opened]

    def written(self) -> list[int]:
        return [token for token in self.canvas() if token != self.mask]

    def provisional(self) -> dict[int, int]:
        beyond = enumerate(self.tokens[self.settled : self.opened], self.settled)
        return {at: token for at, token in beyond if token != self.mask}

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> None:
        self.write(step_input, decisions)
        if step_input.candidates:
            self.settle(self._first_mask())

    def make_guide(self, matcher: Matcher, score_tracker: ScoreTracker) -> Guide[Any]:
        return MaskedGuide(self, matcher, score_tracker)

    @abstractmethod
    def write(self, step_input: StepInput, decisions: list[Decision]) -> None:
        """The first half of `apply`: write the pass's tokens, and make none of them final."""

    def settle(self, stop: int) -> None:
        """Make the positions before `stop` final, and close the finished blocks."""
        self.settled, self.opened = stop, max(self.opened, stop)
        self.blocks = [block for block in self.blocks if block.stop > stop]

    def on_last_step(self) -> bool:
        """Whether the next pass must finish the first open block."""
        steps = self.params.max_denoising_steps
        return steps is not None and self.blocks[0].step >= steps - 1

    def edge_before(self, position: int) -> int:
        return max(0, position - (position - self.grid) % self.params.block_size)

    def edge_after(self, position: int) -> int:
        return position + self.params.block_size - (position - self.grid) % self.params.block_size

    def open_block(self) -> None:
        start, stop = self.edge_before(self.opened), min(self.edge_after(self.opened), self.stop)
        total = stop - (start if self.decoding.rounded else self.opened)
        self.blocks.append(Block(start, stop, total))
        self.opened = stop

    def masks_in(self, start: int, stop: int) -> list[int]:
        tokens, mask = self.tokens, self.mask
        return [at for at in range(start, stop) if tokens[at] == mask]

    def rows_for(self, positions: list[int], first_fed: int) -> list[int]:
        """The rows that predict these positions, in a span that starts at `first_fed`."""
        first = first_fed + self.shift
        return [position - first for position in positions]

    def make_candidates(
        self, block: Block, masks: list[int], first_fed: int, *, forced: bool
    ) -> Candidates:
        """Offer these masks to the sampler. Unless `forced`, only the threshold can accept one."""
        # With no later step to make up for it, a quota of 0 would never finish the block.
        least = 0 if self.has_later_step(block) else 1
        return Candidates(
            masks,
            self.rows_for(masks, first_fed),
            quota=max(least, self.quota(block, len(masks))) if forced else 0,
            threshold=self.params.accept_threshold,
            factor=self.params.accept_factor if forced else None,
            step=block.passes,
        )

    def has_later_step(self, block: Block) -> bool:
        """Whether `max_denoising_steps` schedules a step after the block's next one."""
        steps = self.params.max_denoising_steps
        return steps is not None and block.step < steps - 1

    def quota(self, block: Block, left: int) -> int:
        """The fewest positions that the block's next step decides, of the `left` still masked."""
        steps = self.params.max_denoising_steps
        if steps is None:
            return 1
        if not self.has_later_step(block):
            return left
        return even_quota(block.step, steps, block.total)

    def write_accepted(self, candidates: Candidates, decision: Decision) -> None:
        drawn = zip(candidates.positions, decision.tokens, strict=True)
        for at, token in compress(drawn, decision.accepted):
            self.tokens[at] = token

    def _first_mask(self) -> int:
        at = self.settled
        while at < self.opened and self.tokens[at] != self.mask:
            at += 1
        return at


# For each position that may be redrawn, the request and the answer that locate its logits.
Drawn = dict[int, tuple[Candidates, Decision]]


class MaskedGuide(Guide[Masked]):
    """Draws the frontier under the grammar's mask, and the positions after it freely.

    Those are checked, a run at a time, when the frontier reaches them. A refused token is redrawn
    or masked again.
    """

    _mask: Mask

    def prepare(self) -> Work[None]:
        return self._advance({}, keep_redraws_until=0)

    def constrain(self, step_input: StepInput) -> StepInput:
        strategy, (first, *others) = self.strategy, step_input.candidates
        frontier = strategy.settled
        if self.matcher.sets_temperature:  # the grammar's next temperature depends on this token
            first = Candidates([frontier], first.rows[:1], quota=1, step=first.step)
            others = []
        elif strategy.on_last_step():
            # The block must end in this step, so old tokens need logits to be redrawn from.
            old = [at for at in strategy.provisional() if at < strategy.blocks[0].stop]
            rows = [first.rows[0] + at - frontier for at in old]
            others += [Candidates(old, rows, quota=0, step=first.step)] if old else []
        return replace(step_input, candidates=[under_masks(first, {frontier: self._mask}), *others])

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None]:
        strategy, provisional = self.strategy, self.strategy.provisional()
        last = strategy.on_last_step() and not self.matcher.sets_temperature
        keep_redraws_until = strategy.blocks[0].stop if last else 0
        strategy.write(step_input, decisions)
        drawn = {
            at: (candidates, decision)
            for candidates, decision in zip(step_input.candidates, decisions, strict=True)
            for at in candidates.positions
            if at < keep_redraws_until
            or (candidates.threshold < 1 and strategy.tokens[at] != provisional.get(at))
        }
        return self._advance(drawn, keep_redraws_until)

    def _advance(self, drawn: Drawn, keep_redraws_until: int) -> Work[None]:
        """Move the frontier on. Before `keep_redraws_until`, even an unsure redraw is kept."""
        tokens, mask_id, frontier = self.strategy.tokens, self.strategy.mask, self.strategy.settled
        while True:
            frontier += self.matcher.consume(self._run_from(frontier))
            if (allowed := (yield from self.allowed_at(frontier))) is None:
                break
            refused, tokens[frontier] = tokens[frontier], mask_id
            if refused != mask_id and refused in allowed:  # or it could be drawn again for ever
                raise failure("it refused a token that it had allowed")
            if allowed.forced:
                run = self.force(frontier, self._cut_at_decided(frontier, allowed.forced))
            elif refused != mask_id and frontier in drawn:
                again = yield from self.redraw(*drawn[frontier], frontier, allowed.mask)
                run = again.tokens if again.accepted[0] or frontier < keep_redraws_until else []
                self.matcher.consume_all(run)
                self.score_tracker.note(frontier, again)
            else:
                run = []
            if not run:
                self._mask = allowed.mask
                break
            tokens[frontier : frontier + len(run)] = run
            frontier += len(run)
        self.strategy.settle(frontier)

    def _run_from(self, frontier: int) -> list[int]:
        beyond = self.strategy.tokens[frontier : min(self.limit, self.strategy.opened)]
        return list(takewhile(lambda token: token != self.strategy.mask, beyond))

    def _cut_at_decided(self, frontier: int, forced: list[int]) -> list[int]:
        """Cut forced tokens at the first decided one, which may spell the same text differently."""
        pairs = zip(forced, self.strategy.tokens[frontier : frontier + len(forced)], strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[1] == self.strategy.mask, pairs)]
