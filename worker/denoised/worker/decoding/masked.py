"""What the mask families share: a canvas of masks, cut into blocks that are decided in turn."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import compress

from denoised.worker.card import ModelCard
from denoised.worker.decoding.quota import even_quota, timestep_quota
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Span, Strategy
from denoised.worker.messages import Request


@dataclass
class Block:
    start: int
    stop: int
    total: int  # the count that the schedule spreads over its steps
    step: int = 0  # in the schedule
    passes: int = 0
    edit_steps: int = 0  # passes since its last mask went


class Masked(Strategy):
    def __init__(self, request: Request, card: ModelCard) -> None:
        super().__init__(request, card)
        assert card.mask_id is not None
        self.mask = card.mask_id
        self.grid = 0 if self.rules.grid_from_zero else self.origin
        self.stop = self.origin + self.plan.max_tokens
        if self.rules.rounded:
            self.stop = self._edge_after(self.stop - 1)
        self.tokens += [self.mask] * (self.stop - self.settled) + request.suffix
        self.opened = self.settled
        self.blocks: list[Block] = []  # the open ones

    def canvas(self) -> list[int]:
        return self.tokens[self.origin : self.opened]

    def written(self) -> list[int]:
        return [token for token in self.canvas() if token != self.mask]

    def provisional(self) -> dict[int, int]:
        beyond = enumerate(self.tokens[self.settled : self.opened], self.settled)
        return {at: token for at, token in beyond if token != self.mask}

    def predicting(self, position: int, chunk: int) -> tuple[Span, range]:
        tokens = self.tokens[:position] + [self.mask] * (self.origin - position)
        span = Span(0, tokens, [self.origin] * self.origin, keep=False)
        return span, range(position, position + 1)

    def keep_predicting(self, span: Span, position: int) -> None:
        """Under full attention, every key has seen the masks."""

    @abstractmethod
    def write(self, feed: Feed, decisions: list[Decision]) -> object:
        """The first half of `apply`: write the pass's tokens, and make none of them final."""

    def settle(self, stop: int) -> None:
        """Make final all that stands before `stop`, and close the finished blocks."""
        self.settled, self.opened = stop, max(self.opened, stop)
        self.blocks = [block for block in self.blocks if block.stop > stop]

    def on_last_step(self) -> bool:
        """Whether the next pass must finish the first open block."""
        steps = self.plan.max_denoising_steps
        return steps is not None and self.blocks[0].step >= steps - 1

    def _edge_before(self, position: int) -> int:
        return max(0, position - (position - self.grid) % self.plan.block_size)

    def _edge_after(self, position: int) -> int:
        return position + self.plan.block_size - (position - self.grid) % self.plan.block_size

    def _open_block(self) -> None:
        start, stop = self._edge_before(self.opened), min(self._edge_after(self.opened), self.stop)
        total = stop - (start if self.rules.rounded else self.opened)
        self.blocks.append(Block(start, stop, total))
        self.opened = stop

    def _masks(self, start: int, stop: int) -> list[int]:
        tokens, mask = self.tokens, self.mask
        return [at for at in range(start, stop) if tokens[at] == mask]

    def _rows(self, positions: list[int], first_fed: int) -> list[int]:
        first = first_fed + self.rules.shifted
        return [position - first for position in positions]

    def _choice(self, block: Block, masks: list[int], first_fed: int, *, forced: bool) -> Choice:
        """The block's masks under the job's rule. Unless forced, only the threshold applies."""
        return Choice(
            masks,
            self._rows(masks, first_fed),
            quota=self._quota(block, len(masks)) if forced else 0,
            threshold=self.plan.accept_threshold,
            factor=self.plan.accept_factor if forced else None,
            step=block.passes,
        )

    def _quota(self, block: Block, left: int) -> int:
        steps = self.plan.max_denoising_steps
        if steps is None:
            return 1
        if block.step >= steps - 1:
            return left
        if self.rules.timestep_quota:
            return timestep_quota(block.step, steps, left)
        return even_quota(block.step, steps, block.total)

    def _write(self, choice: Choice, decision: Decision) -> bool:
        """Write the accepted tokens, and say whether any changed."""
        changed, drawn = False, zip(choice.positions, decision.tokens, strict=True)
        for at, token in compress(drawn, decision.accepted):
            if self.tokens[at] != token:
                self.tokens[at], changed = token, True
        return changed

    def _first_mask(self) -> int:
        at = self.settled
        while at < self.opened and self.tokens[at] != self.mask:
            at += 1
        return at
