"""A grammar on a canvas of random tokens.

Any position may change, so a block is denoised freely until it would end. What the matcher then
takes is pinned, with a redraw of the first token that it refuses, and the rest is denoised on.
"""

from dataclasses import replace

from denoised.worker.decoding.canvas import RandomCanvas
from denoised.worker.decoding.grammar.guide import Guide
from denoised.worker.decoding.grammar.matcher import Allowed
from denoised.worker.decoding.grammar.work import Work
from denoised.worker.decoding.strategy import Choice, Decision, Feed


class CanvasGuide(Guide[RandomCanvas]):
    def prepare(self) -> Work[None]:
        strategy = self.strategy
        while (allowed := (yield from self._next(strategy.settled))) and allowed.forced:
            strategy.extend(self._force(strategy.settled, allowed.forced))
        self.plan = strategy.plan  # its temperatures apply to redraws alone

    def constrain(self, feed: Feed) -> Feed:
        return feed

    def apply(self, feed: Feed, decisions: list[Decision]) -> Work[None]:
        if self.strategy.denoise(feed, decisions):
            yield from self._repair(feed, decisions[0])
            yield from self.prepare()

    def _repair(self, feed: Feed, decision: Decision) -> Work[None]:
        strategy, matcher = self.strategy, self.matcher
        base, to_the_end = strategy.base, strategy.out_of_steps or matcher.tempered
        stop = min(base + strategy.plan.block_size, self.limit)
        while strategy.settled < stop:
            if not matcher.tempered:
                run = decision.best[strategy.settled - base : stop - base]
                strategy.extend(run[: matcher.consume(run)])
            frontier = strategy.settled
            if frontier == stop or (allowed := (yield from self._next(frontier))) is None:
                return
            if allowed.forced:
                strategy.extend(self._force(frontier, allowed.forced))
            else:
                yield from self._replace(feed.choices[0], decision, allowed)
            if not to_the_end:
                return

    def _replace(self, choice: Choice, decision: Decision, allowed: Allowed) -> Work[None]:
        """A block's result is its likeliest tokens, unless the grammar asks for a draw."""
        frontier = self.strategy.settled
        if allowed.temperature:
            choice = replace(choice, entropy_bound=None, temperature=None)
        again = yield from self._redraw(choice, decision, frontier, allowed.mask)
        token = again.tokens if allowed.temperature else again.best
        self.matcher.insist(token)
        self.ledger.note(frontier, again)
        self.strategy.extend(token)
