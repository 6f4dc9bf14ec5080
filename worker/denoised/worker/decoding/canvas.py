"""DiffusionGemma: a block of random tokens, refined as a whole by the entropy-bound sampler."""

from denoised.worker.card import ModelCard
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Span, Strategy
from denoised.worker.messages import Request


class RandomCanvas(Strategy):
    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card)
        assert self.plan.max_denoising_steps is not None
        self._steps = self.plan.max_denoising_steps
        self._draws = draws
        self._vocab_size = card.vocab_size
        self._step = 0
        self._block: list[int] = []  # what the next pass reads
        self._best: list[int] = []  # the last pass's most likely tokens

    def feed(self, chunk: int) -> Feed:
        plan, size = self.plan, self.plan.block_size
        stop = self.settled + size
        if plan.cache_mode != "none" and self.settled - self.cached > max(chunk, size):
            return Feed([self._prefix_span(self.cached + chunk)], stop)
        self._block = self._block or self._noise()
        # Whatever is not yet encoded shares the pass with the block that reads it.
        spans = [self._prefix_span(self.settled)] if self.cached < self.settled else []
        conditioned = self._step > 0
        spans.append(
            Span(self.settled, self._block, [stop] * size, canvas=True, conditioned=conditioned)
        )
        cooling = (self._steps - self._step) / self._steps
        low, high = plan.diffusion_eb_t_min, plan.diffusion_eb_t_max
        choice = Choice(
            range(self.settled, stop),
            range(self.settled - self.cached, stop - self.cached),
            quota=0,
            entropy_bound=plan.diffusion_eb_entropy_bound,
            step=self._step,
            temperature=(low + (high - low) * cooling) * (plan.temperature or 1),
        )
        return Feed(spans, stop, [choice])

    def apply(self, feed: Feed, decisions: list[Decision]) -> None:
        if self.plan.cache_mode != "none":
            self.cached = min(feed.spans[-1].stop, self.settled)
        if not decisions:
            return
        (decision,) = decisions
        self._step += 1
        kept = zip(decision.tokens, decision.accepted, self._noise(), strict=True)
        self._block = [token if ok else noise for token, ok, noise in kept]
        sure = decision.mean_entropy < self.plan.diffusion_eb_confidence
        done = self._step == self._steps or (sure and decision.best == self._best)
        self._best = decision.best
        if done:
            self.tokens += self._best
            self.settled = len(self.tokens)
            self._step, self._block, self._best = 0, [], []

    def canvas(self) -> list[int]:
        return self.tokens[self.origin :] + self._best

    def reusable(self) -> int:
        return 0 if self.plan.cache_mode == "none" else self.settled

    def _noise(self) -> list[int]:
        positions = range(self.settled, self.settled + self.plan.block_size)
        return self._draws.noise(self.plan.seed, positions, self._step, self._vocab_size)
