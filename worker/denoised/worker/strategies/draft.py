"""Draft and verify for causal models.

A pass feeds the last token and a draft of guesses after it. A guess is kept if it is the token
that the model draws there, and draws depend only on the seed and the position. So the text is
what one-token decoding gives, greedy or sampled.
"""

from dataclasses import replace

from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.errors import JobError
from denoised.worker.grammar.matcher import Allowed, Matcher
from denoised.worker.grammar.work import Work
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Candidates, Decision, Mask, Span, StepInput, mask_of
from denoised.worker.strategies.base import STRATEGIES, Strategy
from denoised.worker.strategies.guide import Guide, under_masks
from denoised.worker.strategies.logprobs import ScoreTracker

_MAX_DRAFT = 32
_MATCH_LENGTHS = (4, 2, 1)


def count_hits(guesses: list[int], drawn: list[int]) -> int:
    """How many leading guesses are the tokens that the model drew."""
    return next((i for i, guess in enumerate(guesses) if guess != drawn[i]), len(guesses))


class CausalPrompt(Strategy):
    """A strategy that reads the prompt causally, so that one pass can score a chunk of it."""

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        self.shift = 1

    def scoring_span(self, position: int, chunk: int) -> tuple[Span, range]:
        stop = min(self.cached + chunk, self.origin - 1)
        return self.prefix_span(stop), range(position, stop + 1)

    def cache_scored(self, span: Span, position: int) -> None:
        self.cached = span.stop


class DraftAndVerify(CausalPrompt):
    """Drafts by n-gram lookup in the job's own text, or else from the last pass's rejected rows."""

    traits = Traits(causal=True, prompt_scoring="chunked", with_drafter="dflash")

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        super().__init__(request, card, draws)
        self._stop = self.origin + self.params.max_tokens
        self._width = 3
        self.max_draft = self._stop  # a grammar lowers it to the guesses that it would take
        self._followers: dict[
            tuple[int, ...], int
        ] = {}  # n-gram -> the position after its last use
        self._indexed = 1
        self._guesses: list[int] = []

    @property
    def room(self) -> int:
        """The most guesses that `max_tokens` has a use for."""
        return self._stop - self.settled - 1

    def step_input(self, chunk: int) -> StepInput:
        if self.settled - self.cached > chunk:
            self._index(self.cached + chunk)  # spread over the prefill, to keep steps short
            return StepInput([self.prefix_span(self.cached + chunk)], self.settled)
        draft = self.draft()
        stop = self.settled + len(draft)
        tokens = self.tokens[self.cached :] + draft
        span = Span(self.cached, tokens, range(self.cached + 1, stop + 1))
        rows = range(len(tokens) - len(draft) - 1, len(tokens))
        return StepInput([span], stop, [Candidates(range(self.settled, stop + 1), rows, len(rows))])

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> None:
        (span,) = step_input.spans
        if not decisions:
            self.cached = span.stop
            return
        drawn, draft = decisions[0].tokens, span.tokens[self.settled - span.start :]
        hits = count_hits(draft, drawn)
        self._resize(hits, len(draft), drawn[0])
        self.tokens += drawn[: hits + 1]
        self.settled = len(self.tokens)
        self.cached, self.max_draft = self.settled - 1, self._stop
        self._guesses = self._look_up() or drawn[hits + 1 :]

    def canvas(self) -> list[int]:
        return self.tokens[self.origin :] + self.draft()

    def reusable(self) -> int:
        return self.settled - 1

    def make_guide(self, matcher: Matcher, score_tracker: ScoreTracker) -> "DraftGuide":
        return DraftGuide(self, matcher, score_tracker)

    def extend(self, tokens: list[int]) -> None:
        """Make tokens final without a pass."""
        self.tokens += tokens
        self.settled = len(self.tokens)
        self._guesses = self._look_up()

    def draft(self) -> list[int]:
        return self._guesses[: max(0, min(self._width, self.max_draft, self.room))]

    def _resize(self, hits: int, tried: int, first: int) -> None:
        """Fit the draft's width to the acceptance rate. At width 0, one guess is still compared."""
        if hits < tried:
            self._width = (self._width + hits) // 2
        elif self._guesses[:1] == [first]:
            self._width = min(_MAX_DRAFT, 2 * self._width + 1)

    def _look_up(self) -> list[int]:
        """The tokens that followed the last few tokens where those occurred earlier in the text."""
        self._index(self.settled)
        for length in _MATCH_LENGTHS:
            if at := self._followers.get(tuple(self.tokens[-length:])):
                seen = self.tokens[at : at + _MAX_DRAFT]
                return (seen * _MAX_DRAFT)[:_MAX_DRAFT]  # a match near the end means a loop
        return []

    def _index(self, stop: int) -> None:
        for at in range(self._indexed, stop):
            for length in _MATCH_LENGTHS:
                self._followers[tuple(self.tokens[max(0, at - length) : at])] = at
        self._indexed = max(self._indexed, stop)


class DraftGuide(Guide[DraftAndVerify]):
    """Draws every row under the mask that one-token decoding would use, so the text is the same.

    The masks are found before the pass, by walking a copy of the matcher along the draft.
    """

    _masks: dict[int, Mask]
    _forced: dict[int, list[int]]  # the draft's runs of forced tokens, by their first position

    def prepare(self) -> Work[None]:
        strategy = self.strategy
        while (allowed := (yield from self.allowed_at(strategy.settled))) and allowed.forced:
            strategy.extend(self.force(strategy.settled, allowed.forced))
        if allowed:
            strategy.max_draft, self._forced = strategy.room, {}
            masks = yield from self._look_ahead(allowed)
            self._masks = dict(enumerate(masks, strategy.settled))
            strategy.max_draft = len(masks) - 1

    def constrain(self, step_input: StepInput) -> StepInput:
        masks, frontier = self._masks, self.strategy.settled
        if step_input.drafts_with:  # the later masks follow other guesses
            masks = {frontier: masks[frontier]}
        return replace(step_input, candidates=[under_masks(step_input.candidates[0], masks)])

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None]:
        frontier = self.strategy.settled
        self.strategy.apply(step_input, decisions)
        self.matcher.consume_all(self.strategy.tokens[frontier:])
        for at, tokens in self._forced.items():
            if at < self.strategy.settled:
                self.score_tracker.note_forced(at, tokens)
        return self.prepare()

    def _look_ahead(self, allowed: Allowed) -> Work[list[Mask]]:
        """A mask for the frontier, and one after each guess, as far as the grammar takes them."""
        masks, draft = (
            [allowed.mask],
            [] if self.matcher.sets_temperature else self.strategy.draft(),
        )
        if not draft or draft[0] not in allowed:
            return masks
        fork = self.matcher.fork()
        while guesses := draft[len(masks) - 1 :]:
            if guesses[0] not in allowed or guesses[0] in fork.end_ids:
                break
            run, taken = guesses[:1], 0
            try:
                # Forced tokens are passed over if the draft has them too.
                while run and run == guesses[taken : taken + len(run)]:
                    fork.consume_all(run)
                    allowed = yield from fork.allowed()
                    run, taken = allowed.forced, taken + len(run)
            except JobError:  # only the draft broke the grammar, and it may never be accepted
                break
            if run or allowed.complete:
                break
            if forced := guesses[1:taken]:
                self._forced[self.strategy.settled + len(masks)] = forced
                masks += [mask_of([token], 64 * len(allowed.mask)) for token in forced]
            masks.append(allowed.mask)
        return masks


STRATEGIES.register("draft", DraftAndVerify)
