"""Finds where reasoning has used up `max_thinking_tokens`."""

from collections.abc import Iterator

from denoised.worker.card import ModelCard
from denoised.worker.decoding.strategy import Strategy
from denoised.worker.messages import Request


class ThinkingBudget:
    def __init__(self, request: Request, card: ModelCard) -> None:
        assert request.reasoning is not None and request.plan.max_thinking_tokens is not None
        self.markers = request.reasoning
        self._budget = request.plan.max_thinking_tokens
        self._end_ids = request.plan.end_ids(card)
        self._at = origin = len(request.prompt)
        self._open = range(origin + len(request.final), origin + request.plan.max_tokens)
        self._start = origin if request.reasoning.inside else None
        self._offered = -1
        self._over = False

    def overruns(self, strategy: Strategy) -> Iterator[int]:
        """The newly final positions at which the reasoning is still open and over its budget."""
        while not self._over:
            at = self._at
            spent = self._start is not None and at - self._start >= self._budget
            if spent and at in self._open and at > self._offered:
                self._offered = at
                yield at
            if at == strategy.settled:
                return
            self._read(strategy.tokens[at])

    def _read(self, token: int) -> None:
        self._at += 1
        if self._start is not None:
            self._over = token in self._end_ids or token == self.markers.closing
        elif token == self.markers.opening:
            self._start = self._at
        else:  # after any other text, the opening marker is content
            self._over = token not in self.markers.blanks
