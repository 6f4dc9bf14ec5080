"""Fast-dLLM v2: block-causal and shifted, deciding one sub-block at a time."""

from denoised.worker.decoding.block import BlockCausal
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Span


class SubBlocks(BlockCausal):
    _last_fed = -1  # the first position that was open at the block's last pass

    def feed(self, chunk: int) -> Feed:
        if not self.blocks:
            self._open_block()
        if prefill := self._prefill(chunk):
            return prefill
        block = self.blocks[0]
        if self.settled == block.start:
            # Only the row before the block predicts its first token, so this pass cannot fuse.
            first = Choice([block.start], self._rows([block.start], self.cached), quota=1)
            return Feed([self._span(block.start)], block.stop, [first])

        size = self.plan.sub_block_size
        assert size is not None
        start = self.settled - self.settled % size
        # A grammar can write into a sub-block that no pass has reached: the rest is then stale.
        if self._keeps_block() and self.settled > start and self._last_fed >= start:
            span = Span(start, self.tokens[start : start + size], [block.stop] * size)
        else:
            span = self._span(block.stop)
        choice = self._choice(block, self._masks(start, start + size), span.start, forced=True)
        return Feed([span], block.stop, [choice])

    def write(self, feed: Feed, decisions: list[Decision]) -> list[int]:
        block, fed = self.blocks[0], feed.spans[0].stop
        self._store(min(fed, block.start))
        if fed > block.start:
            block.passes += 1
            self._last_fed = self.settled
        if feed.choices:
            self._write(feed.choices[0], decisions[0])
        return []

    def reusable(self) -> int:
        return max(0, min(super().reusable(), self.settled - 1))

    def can_recompute(self) -> bool:
        return not self._keeps_block()

    def _keeps_block(self) -> bool:
        """Whether the block's own stored keys and values, now stale, are in use."""
        return self.plan.cache_mode == "dual" and bool(self.blocks and self.blocks[0].passes)
