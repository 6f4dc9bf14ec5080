"""A job's strategy together with its controls: penalties, scores, grammar and thinking budget."""

from dataclasses import replace
from typing import Any

from denoised.worker.card import ModelCard
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.grammar.captures import Captures
from denoised.worker.decoding.grammar.compiler import Compiler
from denoised.worker.decoding.grammar.guide import Guide
from denoised.worker.decoding.grammar.matcher import Matcher, failure
from denoised.worker.decoding.grammar.work import Work
from denoised.worker.decoding.logprobs import Ledger
from denoised.worker.decoding.start import start_guide, start_strategy
from denoised.worker.decoding.steering import Steering, needs_steering
from denoised.worker.decoding.strategy import Decision, Feed
from denoised.worker.decoding.thinking import ThinkingBudget
from denoised.worker.messages import Request

_MOST_OVERRUNS = 64  # tokens by which a grammar may put off the end of reasoning


class Decoder:
    """`start` and `apply` return the work that a grammar still has to do, if there is one."""

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        plan = request.plan
        self.strategy = start_strategy(request, card, draws)
        self.ledger = Ledger(plan.logprobs, request.nfe)
        self.guide: Guide[Any] | None = None
        self.captures: Captures | None = None
        self._request, self._card, self._draws = request, card, draws
        self._steering = Steering(request, card) if needs_steering(plan) else None
        budgeted = request.reasoning is not None and plan.max_thinking_tokens is not None
        self._thinking = ThinkingBudget(request, card) if budgeted else None
        self._overruns = 0

    def start(self, compiler: Compiler) -> Work[None] | None:
        if self._request.grammar is not None:
            return self._start_guide(compiler, self._request.grammar)
        self._close_reasoning(cached=0)
        return None

    def feed(self, chunk: int) -> Feed:
        feed = self.strategy.feed(chunk)
        if self.guide and feed.choices:
            feed = self.guide.constrain(feed)
        return self._steering.attach(feed, self.strategy) if self._steering else feed

    def apply(self, feed: Feed, decisions: list[Decision]) -> Work[None] | None:
        cached = self.strategy.cached
        self.ledger.step += 1
        if self.ledger.alternatives is not None:
            self.ledger.note_pass(feed, decisions, self.strategy)
        if self.guide and feed.choices:
            return self._apply_guided(self.guide, feed, decisions, cached)
        self.strategy.apply(feed, decisions)
        if self._thinking:
            self._close_reasoning(cached)
        return None

    def _start_guide(self, compiler: Compiler, grammar: str) -> Work[None]:
        plan, compiled = self._request.plan, (yield from compiler.compile(grammar))
        matcher = Matcher(compiled, compiler, plan)
        if "capture" in grammar:
            end_id = compiler.lexicon.tokenizer.eos_token
            self.captures = Captures(compiled.matcher, end_id, by_token=bool(plan.stop))
        if matcher.consume(self._request.final) < len(self._request.final):
            raise failure("it refuses the tokens that the job's last worker wrote")
        self.guide = start_guide(self.strategy, matcher, self.ledger)
        yield from self.guide.prepare()
        if self._close_reasoning(cached=0):
            yield from self.guide.prepare()

    def _apply_guided(
        self, guide: Guide[Any], feed: Feed, decisions: list[Decision], cached: int
    ) -> Work[None]:
        guide.matcher.begin_step()
        yield from guide.apply(feed, decisions)
        if self._close_reasoning(cached):
            assert self.guide is not None
            yield from self.guide.prepare()

    def _close_reasoning(self, cached: int) -> bool:
        """Write the closing marker where the budget ends, and go on as after a takeover.

        `cached` is from before the last pass: what that stored may lie beyond the marker.
        """
        if self._thinking is None:
            return False
        old, marker = self.strategy, [self._thinking.markers.closing]
        for at in self._thinking.overruns(old):
            final = old.tokens[old.origin : at] + marker
            matcher = self.guide.matcher.restarted() if self.guide else None
            if matcher and matcher.consume(final) < len(final):  # as in mid-character
                self._overruns += 1
                if self._overruns > _MOST_OVERRUNS:
                    raise failure("it does not let the reasoning close at max_thinking_tokens")
                continue
            request = replace(self._request, final=final)
            self.strategy = start_strategy(request, self._card, self._draws)
            self.strategy.cached = min(cached, old.cached)
            self.guide = start_guide(self.strategy, matcher, self.ledger) if matcher else None
            self.ledger.note_forced(at, marker)
            self._thinking = None
            return True
        return False
