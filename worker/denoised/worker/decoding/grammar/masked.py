"""A grammar under masked decoding.

The frontier is the first position that the matcher has not taken. It is drawn under the grammar's
mask. Tokens beyond it are drawn freely, and are judged in runs when the frontier reaches them.
"""

from dataclasses import replace
from itertools import takewhile

from denoised.worker.decoding.grammar.guide import Guide, under_masks
from denoised.worker.decoding.grammar.matcher import failure
from denoised.worker.decoding.grammar.work import Work
from denoised.worker.decoding.masked import Masked
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Mask

Drawn = dict[int, tuple[Choice, Decision]]  # by position


class MaskedGuide(Guide[Masked]):
    _mask: Mask

    def prepare(self) -> Work[None]:
        return self._advance({}, sure_until=0)

    def constrain(self, feed: Feed) -> Feed:
        strategy, (first, *others) = self.strategy, feed.choices
        frontier = strategy.settled
        if self.matcher.tempered:  # the next temperature is known only once this token is
            first = Choice([frontier], first.rows[:1], quota=1, step=first.step)
            others = []
        elif strategy.on_last_step():
            # The block must end in this step, so old tokens need logits to be redrawn from.
            old = [at for at in strategy.provisional() if at < strategy.blocks[0].stop]
            rows = [first.rows[0] + at - frontier for at in old]
            others += [Choice(old, rows, quota=0, step=first.step)] if old else []
        return replace(feed, choices=[under_masks(first, {frontier: self._mask}), *others])

    def apply(self, feed: Feed, decisions: list[Decision]) -> Work[None]:
        strategy, standing = self.strategy, self.strategy.provisional()
        last = strategy.on_last_step() and not self.matcher.tempered
        sure_until = strategy.blocks[0].stop if last else 0
        strategy.write(feed, decisions)
        drawn = {
            at: (choice, decision)
            for choice, decision in zip(feed.choices, decisions, strict=True)
            for at in choice.positions
            if at < sure_until or (choice.threshold < 1 and strategy.tokens[at] != standing.get(at))
        }
        return self._advance(drawn, sure_until)

    def _advance(self, drawn: Drawn, sure_until: int) -> Work[None]:
        """Move the frontier as far as it goes. Before `sure_until`, every redraw is kept."""
        tokens, hole, frontier = self.strategy.tokens, self.strategy.mask, self.strategy.settled
        while True:
            frontier += self.matcher.consume(self._run_from(frontier))
            if (allowed := (yield from self._next(frontier))) is None:
                break
            refused, tokens[frontier] = tokens[frontier], hole
            if refused != hole and refused in allowed:  # or it could be drawn again for ever
                raise failure("it refused a token that it had allowed")
            if allowed.forced:
                run = self._force(frontier, self._before_rivals(frontier, allowed.forced))
            elif refused != hole and frontier in drawn:
                again = yield from self._redraw(*drawn[frontier], frontier, allowed.mask)
                run = again.tokens if again.accepted[0] or frontier < sure_until else []
                self.matcher.insist(run)
                self.ledger.note(frontier, again)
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

    def _before_rivals(self, frontier: int, forced: list[int]) -> list[int]:
        """Up to the first decided token, which may spell the same text in its own way."""
        pairs = zip(forced, self.strategy.tokens[frontier : frontier + len(forced)], strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[1] == self.strategy.mask, pairs)]
