"""A job's final tokens, up to the earliest cut."""

from denoised.protocol.events import FinishReason
from denoised.worker.card import ModelCard
from denoised.worker.plan import Plan


class Output:
    def __init__(self, plan: Plan, card: ModelCard) -> None:
        self.tokens: list[int] = []
        self.reason: FinishReason | None = None
        self.end_token: int | None = None
        self._plan = plan
        self._end_ids = plan.end_ids(card)
        self._run = 0

    def extend(self, final: list[int], *, complete: bool, nfe: int) -> None:
        """Take newly final tokens, up to a cut. `complete`: a grammar ends with them."""
        plan, tokens, sent = self._plan, self.tokens, len(self.tokens)
        for token in final:
            if token in self._end_ids:
                self.reason, self.end_token = "eos_token_generated", token
                break
            self._run = self._run + 1 if tokens[-1:] == [token] else 1
            tokens.append(token)
            if len(tokens) >= plan.max_tokens or self._run == plan.max_repetition_run:
                break
        self.reason = self.reason or self._limit(complete and len(tokens) == sent + len(final), nfe)

    def _limit(self, complete: bool, nfe: int) -> FinishReason | None:
        plan = self._plan
        if complete:
            return "grammar_completed"
        if len(self.tokens) >= plan.max_tokens:
            return plan.length_reason
        if self._run == plan.max_repetition_run:
            return "max_repetition_run_reached"
        return "max_nfe_reached" if plan.max_nfe is not None and nfe >= plan.max_nfe else None
