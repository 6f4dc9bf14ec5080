"""A job's strategy together with its controls: penalties, scores, grammar and thinking budget."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from denoised.worker.config.card import ModelCard
from denoised.worker.grammar.compiler import Compiler
from denoised.worker.grammar.matcher import Captures, Matcher, failure
from denoised.worker.grammar.work import Work
from denoised.worker.messages import Request
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Decision, StepInput
from denoised.worker.strategies.base import STRATEGIES, Strategy
from denoised.worker.strategies.controls import ControlState, needs_controls
from denoised.worker.strategies.guide import Guide
from denoised.worker.strategies.logprobs import ScoreTracker

_MAX_OVERRUNS = 64  # tokens by which a grammar may put off the end of reasoning


class ThinkingBudget:
    """Follows a job's final tokens to find where its reasoning passes `max_thinking_tokens`."""

    def __init__(self, request: Request, card: ModelCard) -> None:
        assert request.reasoning is not None and request.params.max_thinking_tokens is not None
        self.markers = request.reasoning
        self._budget = request.params.max_thinking_tokens
        self._end_ids = request.params.end_ids(card)
        self._at = origin = len(request.prompt)
        self._open = range(origin + len(request.final), origin + request.params.max_tokens)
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


class Decoder:
    """What the engine calls to decode one job.

    `start` and `apply` may return work, as under a grammar. It must finish before the next pass.
    """

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        params = request.params
        self._request, self._card, self._draws = request, card, draws
        self.strategy = self._start_strategy(request)
        self.score_tracker = ScoreTracker(params.logprobs, request.nfe, traced=request.traced)
        self.guide: Guide[Any] | None = None
        self.captures: Captures | None = None
        self._controls = ControlState(request, card) if needs_controls(params) else None
        budgeted = request.reasoning is not None and params.max_thinking_tokens is not None
        self._thinking = ThinkingBudget(request, card) if budgeted else None
        self._overruns = 0

    def start(self, compiler: Compiler) -> Work[None] | None:
        if self._request.grammar is not None:
            return self._start_guide(compiler, self._request.grammar)
        self._close_reasoning(cached=0)
        return None

    def step_input(self, chunk: int) -> StepInput:
        step_input = self.strategy.step_input(chunk)
        if self.guide and step_input.candidates:
            step_input = self.guide.constrain(step_input)
        return self._controls.attach(step_input, self.strategy) if self._controls else step_input

    def apply(self, step_input: StepInput, decisions: list[Decision]) -> Work[None] | None:
        cached = self.strategy.cached
        self.score_tracker.step += step_input.drafts_with != "drafter"  # only the model's count
        if decisions and (self.score_tracker.alternatives is not None or self.score_tracker.traced):
            self.score_tracker.note_pass(step_input, decisions, self.strategy)
        if self.guide and step_input.candidates:
            return self._apply_guided(self.guide, step_input, decisions, cached)
        if work := self.strategy.advance(step_input, decisions, self.score_tracker):
            return self._finish_step(work, cached)
        if self._thinking:
            self._close_reasoning(cached)
        return None

    def _finish_step(self, work: Work[None], cached: int) -> Work[None]:
        yield from work
        self._close_reasoning(cached)

    def _start_strategy(self, request: Request) -> Strategy:
        return STRATEGIES[self._card.decoding.strategy].create(request, self._card, self._draws)

    def _start_guide(self, compiler: Compiler, grammar: str) -> Work[None]:
        params, compiled = self._request.params, (yield from compiler.compile(grammar))
        matcher = Matcher(compiled, compiler, params)
        if "capture" in grammar:
            end_id = compiler.vocab.tokenizer.eos_token
            self.captures = Captures(compiled.matcher, end_id, by_token=bool(params.stop))
        if matcher.consume(self._request.final) < len(self._request.final):
            raise failure("it refuses the tokens that the job's last worker wrote")
        self.guide = self.strategy.make_guide(matcher, self.score_tracker)
        yield from self.guide.prepare()
        if self._close_reasoning(cached=0):
            yield from self.guide.prepare()

    def _apply_guided(
        self, guide: Guide[Any], step_input: StepInput, decisions: list[Decision], cached: int
    ) -> Work[None]:
        guide.matcher.begin_step()
        yield from guide.apply(step_input, decisions)
        if self._close_reasoning(cached):
            assert self.guide is not None
            yield from self.guide.prepare()

    def _close_reasoning(self, cached: int) -> bool:
        """If the budget is spent, write the closing marker and restart the strategy after it.

        `cached` is from before the last pass, which may have stored keys beyond the marker.
        """
        if self._thinking is None:
            return False
        old, marker = self.strategy, [self._thinking.markers.closing]
        for at in self._thinking.overruns(old):
            final = old.tokens[old.origin : at] + marker
            matcher = self.guide.matcher.restarted() if self.guide else None
            if matcher and matcher.consume(final) < len(final):  # such as inside a character
                self._overruns += 1
                if self._overruns > _MAX_OVERRUNS:
                    raise failure("it does not let the reasoning close at max_thinking_tokens")
                continue
            request = replace(self._request, final=final)
            self.strategy = self._start_strategy(request)
            self.strategy.cached = min(cached, old.cached)
            self.guide = self.strategy.make_guide(matcher, self.score_tracker) if matcher else None
            self.score_tracker.note_forced(at, marker)
            self._thinking = None
            return True
        return False
