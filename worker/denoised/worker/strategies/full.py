"""Masked decoding under full attention: LLaDA, Dream and any masked LM."""

from denoised.worker.config.card import Traits
from denoised.worker.sampling.step import Candidates, Decision, Span, StepInput
from denoised.worker.strategies.base import STRATEGIES
from denoised.worker.strategies.masked import MASKED_PARAMS, Block, Masked


class FullAttention(Masked):
    """Every position sees the whole sequence, so a cache is only approximate."""

    traits = Traits(
        parameters=(*MASKED_PARAMS, "cfg_scale", "suffix_window"),
        cache_modes=("none", "prefix", "dual"),
        uses_mask=True,
        full_attention=True,
        fills_gaps=True,
        prompt_scoring="per_token",
    )

    def step_input(self, chunk: int) -> StepInput:
        if not self.blocks:
            self.open_block()
        block, length = self.blocks[0], len(self.tokens)
        skipped = self._skipped(block)
        tokens = _without(self.tokens, skipped)
        start, stop = self._fed_range(block, len(tokens))
        ends, keep = [len(tokens)] * (stop - start), self.params.cache_mode != "none"
        spans = [Span(start, tokens[start:stop], ends, keep=keep, skipped=skipped)]
        if self.params.cfg_scale:
            unprompted = [self.mask] * self.origin + self.tokens[self.origin : self.stop]
            unprompted += [self.mask] * (length - self.stop)
            unprompted = _without(unprompted, skipped)
            spans.append(Span(0, unprompted, ends, sequence=1, keep=False, skipped=skipped))
        return StepInput(spans, length, [self._next_candidates(block, start)])

    def write(self, step_input: StepInput, decisions: list[Decision]) -> None:
        self.write_accepted(step_input.candidates[0], decisions[0])
        self.blocks[0].step += 1
        self.blocks[0].passes += 1

    def can_recompute(self) -> bool:
        # A cache holds the sequence as it stood at the block's first pass.
        return self.params.cache_mode == "none" or not self.blocks or not self.blocks[0].passes

    def scoring_span(self, position: int, chunk: int) -> tuple[Span, range]:
        tokens = self.tokens[:position] + [self.mask] * (self.origin - position)
        span = Span(0, tokens, [self.origin] * self.origin, keep=False)
        return span, range(position, position + 1)

    def _skipped(self, block: Block) -> range:
        """The masks beyond `suffix_window`. The last one stays, to show where the output ends."""
        window = self.params.suffix_window
        return range(0) if window is None else range(block.stop + window, self.stop - 1)

    def _fed_range(self, block: Block, length: int) -> tuple[int, int]:
        if self.params.cache_mode == "none" or not block.passes:
            return 0, length
        return block.start, block.stop if self.params.cache_mode == "dual" else length

    def _next_candidates(self, block: Block, first_fed: int) -> Candidates:
        params, masks = self.params, self.masks_in(block.start, block.stop)
        cached = params.cache_mode != "none" and params.max_denoising_steps != 1
        if self.decoding.shifted and cached and masks[0] == block.start:
            # Later passes lack the row that predicts the block's first position.
            return Candidates(masks[:1], self.rows_for(masks[:1], first_fed), quota=1)
        if params.accept_threshold >= 1 and params.accept_factor is None:
            # Skip the steps of a schedule that could decide nothing.
            while self.has_later_step(block) and not self.quota(block, len(masks)):
                block.step += 1
        return self.make_candidates(block, masks, first_fed, forced=True)


def _without(tokens: list[int], skipped: range) -> list[int]:
    return tokens[: skipped.start] + tokens[skipped.stop :] if skipped else tokens


STRATEGIES.register("full", FullAttention)
