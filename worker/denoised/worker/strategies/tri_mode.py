"""The three values of `decoding_mode`, for a network that is both causal and a denoiser: Nemotron.

In a causal pass, row i predicts position i + 1. In a block pass, each row sees the whole block and
predicts its own position. Only causal keys are kept, so jobs of all modes share cached prefixes.
"""

from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Decision, DraftNetwork, Span, StepInput
from denoised.worker.strategies.base import STRATEGIES, Strategy
from denoised.worker.strategies.block_drafts import BlockDrafts
from denoised.worker.strategies.draft import CausalPrompt, DraftAndVerify
from denoised.worker.strategies.masked import MASKED_PARAMS, Masked


class SelfSpeculation(BlockDrafts):
    """The model drafts for itself in block passes, through its drafting adapter if it has one."""

    traits = Traits(
        parameters=("decoding_mode", "draft_threshold", *MASKED_PARAMS),
        mode_parameters={
            "speculative": ("block_size", "draft_threshold"),
            "diffusion": MASKED_PARAMS,
            "autoregressive": (),
        },
        uses_mask=True,
        causal=True,
        prompt_scoring="chunked",
        drafts_blocks=True,
    )

    @classmethod
    def create(cls, request: Request, card: ModelCard, draws: Draws) -> Strategy:
        others: dict[str, type[Strategy]] = {
            "diffusion": SeededBlocks,
            "autoregressive": Autoregressive,
        }
        return others.get(request.params.decoding_mode, cls)(request, card, draws)

    def draft_network(self, card: ModelCard) -> tuple[DraftNetwork, int]:
        assert card.mask_id is not None
        return "adapter" if card.has_drafting_adapter else "model", card.mask_id


class Autoregressive(DraftAndVerify):
    """One token for each pass."""

    def draft(self) -> list[int]:
        return []


class SeededBlocks(Masked, CausalPrompt):
    """Block diffusion. The causal pass that caches a block gives the next one's first token."""

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        # The last block is whole too, unless the context ends inside it.
        stop = min(self.edge_after(self.stop - 1), card.context_length)
        self.tokens += [self.mask] * (stop - self.stop)
        self.stop = stop

    def step_input(self, chunk: int) -> StepInput:
        if not self.blocks:
            self.open_block()
        block = self.blocks[0]
        if block.start - self.cached > chunk:
            return StepInput([self.prefix_span(self.cached + chunk)], block.stop)
        causal = self.prefix_span(block.start)
        if self.settled == block.start:
            seed = Candidates([block.start], [len(causal.tokens) - 1], quota=1)
            return StepInput([causal], block.stop, [seed])
        masks = self.masks_in(block.start, block.stop)
        if not block.passes:
            block.total = len(masks)
        # There are causal rows only after a takeover, a preemption or a grammar's forced tokens.
        ends = [*causal.ends, *[block.stop] * (block.stop - block.start)]
        span = Span(self.cached, self.tokens[self.cached : block.stop], ends)
        candidates = self.make_candidates(block, masks, span.start, forced=True)
        return StepInput([span], block.stop, [candidates])

    def write(self, step_input: StepInput, decisions: list[Decision]) -> None:
        block, fed = self.blocks[0], step_input.spans[0].stop
        self.cached = min(fed, block.start)
        if fed > block.start:
            block.step = block.passes = block.passes + 1
        if step_input.candidates:
            self.write_accepted(step_input.candidates[0], decisions[0])

    def rows_for(self, positions: list[int], first_fed: int) -> list[int]:
        return [position - first_fed for position in positions]  # block rows have no shift

    def reusable(self) -> int:
        return min(self.edge_before(self.settled), self.settled - 1)


STRATEGIES.register("tri_mode", SelfSpeculation)
