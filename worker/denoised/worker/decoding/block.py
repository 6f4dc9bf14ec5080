"""Masked decoding under block-causal attention, with an exact cache: SDAR, LLaDA2, BD3LM.

A finished block is committed by the next block's first pass, which feeds both.
"""

from dataclasses import replace

from denoised.worker.card import ModelCard
from denoised.worker.decoding.masked import Block, Masked
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Span
from denoised.worker.messages import Request


class BlockCausal(Masked):
    def __init__(self, request: Request, card: ModelCard) -> None:
        super().__init__(request, card)
        self._end_ids = frozenset(self.plan.end_ids(card))

    def feed(self, chunk: int) -> Feed:
        if not self.blocks:
            first = self.opened == self.origin
            self._open_block()
            if first and self._wants_another_block():  # the prompt may fill enough of it
                self._open_block()
        if prefill := self._prefill(chunk):
            return prefill
        choices = [choice for block in self.blocks for choice in self._choices(block)]
        return Feed([self._span(self.opened)], self.opened, choices)

    def apply(self, feed: Feed, decisions: list[Decision]) -> None:
        front = self.blocks[0]
        had_masks = self.rules.editing and bool(self._masks(front.start, front.stop))
        changed = self.write(feed, decisions)
        if not feed.choices:
            return
        if self.rules.editing:
            at_rest = self._comes_to_rest(front, had_masks, any(at < front.stop for at in changed))
            self.settle(front.stop if at_rest else self.settled)
        else:
            self.settle(self._first_mask())

    def write(self, feed: Feed, decisions: list[Decision]) -> list[int]:
        """Returns the first position of each choice that changed a token."""
        self._store(min(feed.spans[0].stop, self.blocks[0].start))
        if not feed.choices:
            return []
        for block in [block for block in self.blocks if self._is_forced(block)]:
            block.step += 1
        for block in self.blocks:
            block.passes += 1
        return [
            choice.positions[0]
            for choice, decision in zip(feed.choices, decisions, strict=True)
            if self._write(choice, decision)
        ]

    def settle(self, stop: int) -> None:
        super().settle(stop)
        if self._wants_another_block():
            self._open_block()

    def predicting(self, position: int, chunk: int) -> tuple[Span, range]:
        span = self._span(self.sees(position))
        tokens = self.tokens[span.start : position] + [self.mask] * (span.stop - position)
        return replace(span, tokens=tokens), range(position, position + 1)

    def keep_predicting(self, span: Span, position: int) -> None:
        self._store(self._edge_before(position))

    def reusable(self) -> int:
        return 0 if self.plan.cache_mode == "none" else self._edge_before(self.settled)

    def sees(self, position: int) -> int:
        return min(self._edge_after(position), self.stop)

    def _span(self, stop: int) -> Span:
        return replace(self._prefix_span(stop), keep=self.plan.cache_mode != "none")

    def _store(self, stop: int) -> None:
        if self.plan.cache_mode != "none":
            self.cached = stop

    def _prefill(self, chunk: int) -> Feed | None:
        """The next piece of a prompt that is too long for one pass."""
        stop = self._edge_after(self.cached + chunk - 1)
        if self.plan.cache_mode == "none" or stop >= self.blocks[0].start:
            return None
        return Feed([self._span(stop)], self.opened)

    def _choices(self, block: Block) -> list[Choice]:
        choices = []
        if masks := self._masks(block.start, block.stop):
            choices.append(self._choice(block, masks, self.cached, forced=self._is_forced(block)))
        if self.rules.editing:
            output = range(max(block.start, self.settled), block.stop)
            if decided := [at for at in output if self.tokens[at] != self.mask]:
                rows = self._rows(decided, self.cached)
                threshold = self.plan.edit_threshold
                choices.append(Choice(decided, rows, 0, threshold, step=block.passes))
        return choices

    def _comes_to_rest(self, front: Block, had_masks: bool, changed: bool) -> bool:
        """A block that can be edited is final only once it has come to rest."""
        if self._masks(front.start, front.stop):
            return False
        front.edit_steps += not had_masks
        if not changed:
            self._store(front.stop)  # the pass saw the final tokens, so it was the commit
        can_edit = self.plan.edit_threshold < 1 and front.edit_steps < self.plan.max_edit_steps
        return not (changed and can_edit)

    def _share_decided(self, block: Block) -> float:
        """Prompt tokens in the block count as decided, as in Diffulex."""
        size = block.stop - block.start
        return (size - len(self._masks(block.start, block.stop))) / size

    def _is_forced(self, block: Block) -> bool:
        at = self.blocks.index(block)
        return not at or (
            self._share_decided(self.blocks[at - 1]) >= self.plan.semi_complete_threshold
        )

    def _wants_another_block(self) -> bool:
        return (
            0 < len(self.blocks) < self.plan.buffer_size
            and self.opened < self.stop
            and self._share_decided(self.blocks[-1]) >= self.plan.add_block_threshold
            # Whatever follows an end token is padding.
            and self._end_ids.isdisjoint(self.tokens[self.settled : self.opened])
        )
