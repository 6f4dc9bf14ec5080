"""A grammar under draft and verify.

Every row is drawn under the mask that one-token decoding would use there, so the text is the same.
The masks are found before the pass, by walking a copy of the matcher along the draft.
"""

from dataclasses import replace

from denoised.worker.decoding.draft import DraftAndVerify
from denoised.worker.decoding.grammar.guide import Guide, under_masks
from denoised.worker.decoding.grammar.matcher import Allowed
from denoised.worker.decoding.grammar.work import Work
from denoised.worker.decoding.strategy import Decision, Feed, Mask
from denoised.worker.errors import JobError


class DraftGuide(Guide[DraftAndVerify]):
    _masks: dict[int, Mask]

    def prepare(self) -> Work[None]:
        strategy = self.strategy
        while (allowed := (yield from self._next(strategy.settled))) and allowed.forced:
            strategy.extend(self._force(strategy.settled, allowed.forced))
        if allowed:
            masks = yield from self._look_ahead(allowed)
            self._masks = dict(enumerate(masks, strategy.settled))
            strategy.allowance = len(masks) - 1

    def constrain(self, feed: Feed) -> Feed:
        return replace(feed, choices=[under_masks(feed.choices[0], self._masks)])

    def apply(self, feed: Feed, decisions: list[Decision]) -> Work[None]:
        frontier = self.strategy.settled
        self.strategy.apply(feed, decisions)
        self.matcher.insist(self.strategy.tokens[frontier:])
        return self.prepare()

    def _look_ahead(self, allowed: Allowed) -> Work[list[Mask]]:
        """A mask for the frontier, and one after each guess that leaves something to draw."""
        masks, draft = [allowed.mask], [] if self.matcher.tempered else self.strategy.draft()
        if not draft or draft[0] not in allowed:
            return masks
        scout = self.matcher.scout()
        for guess in draft:
            if guess not in allowed or guess in scout.end_ids:
                break
            try:
                scout.insist([guess])
                allowed = yield from scout.allowed()
            except JobError:  # down a path that the job may never take
                break
            if allowed.forced or allowed.complete:
                break
            masks.append(allowed.mask)
        return masks
