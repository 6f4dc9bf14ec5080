"""The passes that score a prompt. They come before a job's own, and fill its cache on the way."""

from denoised.worker.decoding.logprobs import as_score
from denoised.worker.decoding.strategy import Choice, Controls, Decision, Feed, Strategy
from denoised.worker.messages import Score

_WIDEST = 64  # rows of a choice: the verdicts of all a pass's choices are padded to the widest


class PromptScorer:
    def __init__(self, alternatives: int, strategy: Strategy) -> None:
        self.scores: list[Score | None] = [None]
        self._alternatives = alternatives
        self._prompt = strategy.tokens[: strategy.origin]

    @property
    def done(self) -> bool:
        return len(self.scores) == len(self._prompt)

    def feed(self, strategy: Strategy, chunk: int) -> Feed:
        span, positions = strategy.predicting(len(self.scores), chunk)
        shift = span.start + (strategy.rules.shifted or strategy.rules.strategy == "draft")
        choices = []
        for first in range(0, len(positions), _WIDEST):
            some = positions[first : first + _WIDEST]
            given = self._prompt[some.start : some.stop]
            controls = Controls(alternatives=self._alternatives, given=given)
            rows = range(some.start - shift, some.stop - shift)
            choices.append(Choice(some, rows, quota=0, controls=controls))
        return Feed([span], span.stop, choices)

    def apply(self, strategy: Strategy, feed: Feed, decisions: list[Decision]) -> None:
        strategy.keep_predicting(feed.spans[0], len(self.scores))
        for decision in decisions:
            self.scores += [as_score(row, self._alternatives, 0) for row in decision.scores]
