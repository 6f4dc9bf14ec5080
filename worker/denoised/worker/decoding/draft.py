"""Draft and verify for causal models.

A pass feeds the last token and a canvas of guesses after it. A guess stands if it is the token
that the model draws there, and draws depend only on the seed and the position. So the text is
what one-token decoding gives, greedy or sampled.
"""

from denoised.worker.card import ModelCard
from denoised.worker.decoding.strategy import Choice, Decision, Feed, Span, Strategy
from denoised.worker.messages import Request

_WIDEST = 32
_MATCH_LENGTHS = (4, 2, 1)


class DraftAndVerify(Strategy):
    def __init__(self, request: Request, card: ModelCard) -> None:
        super().__init__(request, card)
        self._stop = self.origin + self.plan.max_tokens
        self._width = 3
        self.allowance = _WIDEST  # a grammar lowers it to the guesses that it would take
        self._followers: dict[tuple[int, ...], int] = {}  # an n-gram -> where it last went on
        self._indexed = 1
        self._guesses: list[int] = []

    def feed(self, chunk: int) -> Feed:
        if self.settled - self.cached > chunk:
            self._index(self.cached + chunk)  # spread over the prefill, to keep steps short
            return Feed([self._prefix_span(self.cached + chunk)], self.settled)
        draft = self.draft()
        stop = self.settled + len(draft)
        tokens = self.tokens[self.cached :] + draft
        span = Span(self.cached, tokens, range(self.cached + 1, stop + 1))
        rows = range(len(tokens) - len(draft) - 1, len(tokens))
        return Feed([span], stop, [Choice(range(self.settled, stop + 1), rows, len(rows))])

    def apply(self, feed: Feed, decisions: list[Decision]) -> None:
        if not decisions:
            self.cached = feed.spans[0].stop
            return
        drawn, draft = decisions[0].tokens, self.draft()
        hits = next((i for i, guess in enumerate(draft) if guess != drawn[i]), len(draft))
        self._resize(hits, len(draft), drawn[0])
        self.tokens += drawn[: hits + 1]
        self.settled = len(self.tokens)
        self.cached, self.allowance = self.settled - 1, _WIDEST
        self._guesses = self._look_up() or drawn[hits + 1 :]

    def canvas(self) -> list[int]:
        return self.tokens[self.origin :] + self.draft()

    def reusable(self) -> int:
        return self.settled - 1

    def extend(self, tokens: list[int]) -> None:
        """Make tokens final without a pass."""
        self.tokens += tokens
        self.settled = len(self.tokens)
        self._guesses = self._look_up()

    def draft(self) -> list[int]:
        room = self._stop - self.settled - 1
        return self._guesses[: max(0, min(self._width, self.allowance, room))]

    def _resize(self, hits: int, tried: int, first: int) -> None:
        """Follow what is being accepted. At width 0 a guess is still checked, at no cost."""
        if hits < tried:
            self._width = (self._width + hits) // 2
        elif self._guesses[:1] == [first]:
            self._width = min(_WIDEST, 2 * self._width + 1)

    def _look_up(self) -> list[int]:
        """What followed the last few tokens when they stood earlier in the text."""
        self._index(self.settled)
        for length in _MATCH_LENGTHS:
            if at := self._followers.get(tuple(self.tokens[-length:])):
                seen = self.tokens[at : at + _WIDEST]
                return (seen * _WIDEST)[:_WIDEST]  # a match near the end means a loop
        return []

    def _index(self, stop: int) -> None:
        for at in range(self._indexed, stop):
            for length in _MATCH_LENGTHS:
                self._followers[tuple(self.tokens[max(0, at - length) : at])] = at
        self._indexed = max(self._indexed, stop)
