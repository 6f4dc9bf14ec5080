"""DiffusionGemma: a block of random tokens, refined as a whole by the entropy-bound sampler."""

from dataclasses import replace

from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.grammar.matcher import Allowed, Matcher
from denoised.worker.grammar.work import Work
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Controls, Decision, Span, StepInput
from denoised.worker.strategies.base import STRATEGIES, Strategy
from denoised.worker.strategies.guide import Guide
from denoised.worker.strategies.logprobs import ScoreTracker


class RandomCanvas(Strategy):
    traits = Traits(
        parameters=(
            *("max_denoising_steps", "diffusion_eb_t_max", "diffusion_eb_t_min"),
            *("diffusion_eb_entropy_bound", "diffusion_eb_confidence"),
        ),
        cache_modes=("prefix", "none"),
        random_canvas=True,
        preset_restores_defaults=True,
    )

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        assert self.params.max_denoising_steps is not None
        self._steps = self.params.max_denoising_steps
        self._vocab_size = card.vocab_size
        self._vision = card.vision if card.vision and card.vision.bidirectional else None
        self._step = 0
        self._block: list[int] = []  # what the next pass reads
        self.best: list[int] = []  # the last pass's most likely tokens

    @property
    def base(self) -> int:
        """The open block's first position. Those of its tokens that are final are pinned."""
        return self.settled - (self.settled - self.origin) % self.params.block_size

    @property
    def out_of_steps(self) -> bool:
        return self._step == self._steps

    def step_input(self, chunk: int) -> StepInput:
        params, size, base = self.params, self.params.block_size, self.base
        stop, pinned = base + size, self.tokens[base:]
        if base - self.cached > max(chunk, size):
            return StepInput([self.prefix_span(self.cached + chunk)], stop)
        self._block = pinned + (self._block or self._noise())[len(pinned) :]
        # Uncached final tokens are encoded in the same pass as the block that attends to them.
        spans = [self.prefix_span(base)] if self.cached < base else []
        spans.append(
            Span(base, self._block, [stop] * size, canvas=True, conditioned=self._step > 0)
        )
        cooling = (self._steps - self._step) / self._steps
        low, high = params.diffusion_eb_t_min, params.diffusion_eb_t_max
        candidates = Candidates(
            range(base, stop),
            range(base - self.cached, stop - self.cached),
            quota=0,
            entropy_bound=params.diffusion_eb_entropy_bound,
            step=self._step,
            temperature=low + (high - low) * cooling,
            controls=Controls(pinned=pinned) if pinned else None,
        )
        return StepInput(spans, stop, [candidates])

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> None:
        if self.denoise(step_input, decisions):
            self.extend(self.best[self.settled - self.base :])

    def denoise(self, step_input: StepInput, decisions: list[Decision]) -> bool:
        """The first half of `apply`: take the pass in, and say whether the block would end."""
        self.cached = min(step_input.spans[-1].stop, self.base)
        if not decisions:
            return False
        if self.params.cache_mode == "none":  # the next step encodes it all again, in chunks
            self.cached = 0
        (decision,) = decisions
        self._step += 1
        kept = zip(decision.tokens, decision.accepted, self._noise(), strict=True)
        self._block = [token if ok else noise for token, ok, noise in kept]
        size, pinned = self.params.block_size, self.settled - self.base
        # Pinned positions have no entropy, and must not make the others look sure.
        entropy = decision.mean_entropy * (size / (size - pinned))
        stable = decision.best[pinned:] == self.best[pinned:]
        self.best = decision.best
        return self.out_of_steps or (stable and entropy < self.params.diffusion_eb_confidence)

    def extend(self, tokens: list[int]) -> None:
        """Make tokens final. At the block's end, the next one starts afresh."""
        base = self.base
        self.tokens += tokens
        self.settled = len(self.tokens)
        if self.base > base:
            self._step, self._block, self.best = 0, [], []

    def canvas(self) -> list[int]:
        return self.tokens[self.origin :] + self.best[self.settled - self.base :]

    def reusable(self) -> int:
        return 0 if self.params.cache_mode == "none" else self.base

    def sees(self, position: int) -> int:
        image = self.image_across(position + 1) if self.images and self._vision else None
        return image.stop if image else position + 1

    def prefix_span(self, stop: int) -> Span:
        if image := self.image_across(stop):
            stop = image.start if image.start > self.cached else image.stop
        span = super().prefix_span(stop)
        span.images = [image for image in self.images if span.start <= image.start < stop]
        if span.images and self._vision:
            # A row sees all of its image, even where that is longer than the sliding window.
            span.anchors = anchors = list(range(span.start, stop))
            for image in span.images:
                last = image.start + self._vision.window - 1
                for position in range(last, image.stop):
                    anchors[position - span.start] = last
        return span

    def make_guide(self, matcher: Matcher, score_tracker: ScoreTracker) -> "CanvasGuide":
        return CanvasGuide(self, matcher, score_tracker)

    def _noise(self) -> list[int]:
        positions = range(self.base, self.base + self.params.block_size)
        return self.draws.noise(self.params.seed, positions, self._step, self._vocab_size)


class CanvasGuide(Guide[RandomCanvas]):
    """Any position may change at any step, so a block is denoised freely until it would end.

    Then the tokens that the grammar accepts are pinned, the first one that it refuses is redrawn,
    and denoising continues with the rest.
    """

    def prepare(self) -> Work[None]:
        strategy = self.strategy
        while (allowed := (yield from self.allowed_at(strategy.settled))) and allowed.forced:
            strategy.extend(self.force(strategy.settled, allowed.forced))
        self.params = strategy.params  # a grammar's temperatures apply only to redraws

    def constrain(self, step_input: StepInput) -> StepInput:
        return step_input

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None]:
        if self.strategy.denoise(step_input, decisions):
            yield from self._repair(step_input, decisions[0])
            yield from self.prepare()

    def _repair(self, step_input: StepInput, decision: Decision) -> Work[None]:
        strategy, matcher = self.strategy, self.matcher
        base, to_the_end = strategy.base, strategy.out_of_steps or matcher.sets_temperature
        stop = min(base + strategy.params.block_size, self.limit)
        while strategy.settled < stop:
            if not matcher.sets_temperature:
                run = decision.best[strategy.settled - base : stop - base]
                strategy.extend(run[: matcher.consume(run)])
            frontier = strategy.settled
            if frontier == stop or (allowed := (yield from self.allowed_at(frontier))) is None:
                return
            if allowed.forced:
                strategy.extend(self.force(frontier, allowed.forced))
            else:
                yield from self._replace(step_input.candidates[0], decision, allowed)
            if not to_the_end:
                return

    def _replace(self, candidates: Candidates, decision: Decision, allowed: Allowed) -> Work[None]:
        """Write the best allowed token at the frontier, or draw at the grammar's temperature."""
        frontier = self.strategy.settled
        if allowed.temperature:
            candidates = replace(candidates, entropy_bound=None, temperature=None)
        again = yield from self.redraw(candidates, decision, frontier, allowed.mask)
        token = again.tokens if allowed.temperature else again.best
        self.matcher.consume_all(token)
        self.score_tracker.note(frontier, again)
        self.strategy.extend(token)


STRATEGIES.register("canvas", RandomCanvas)
