"""A job's state for logit bias and penalties, kept on the host between passes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.messages import Request
from denoised.worker.sampling.step import (
    Candidates,
    Controls,
    StepInput,
    TokenField,
    has_min_p_or_typical_p,
    has_penalty,
)
from denoised.worker.strategies.base import Strategy

# For a position: the columns whose counts differ there from the table's, and by how much.
Recounts = dict[int, list[tuple[int, int]]]


def needs_controls(params: ResolvedParams) -> bool:
    by_token = (
        has_penalty(params) or params.logit_bias or params.min_tokens or params.length_penalty
    )
    return bool(by_token or has_min_p_or_typical_p(params) or params.logprobs is not None)


class ControlState:
    """Keeps a job's table up to date, and attaches it to the job's candidates."""

    def __init__(self, request: Request, card: ModelCard) -> None:
        params = self._params = request.params
        self._origin = self._counted = len(request.prompt)
        self._uncounted = {card.mask_id, *card.end_ids, *params.stop_token_ids}  # used as padding
        self._columns: dict[int, int] = {}
        self._table = np.zeros((len(TokenField), 64), np.float32)
        self._add(TokenField.BIAS, map(int, params.logit_bias), list(params.logit_bias.values()))
        self._add(TokenField.IS_END, params.end_ids(card))
        if params.repetition_penalty != 1:
            self._add(TokenField.IN_PROMPT, {*request.prompt, *request.suffix} - self._uncounted)

    def attach(self, step_input: StepInput, strategy: Strategy) -> StepInput:
        if not step_input.candidates:
            return step_input
        table = self._table[:, : len(self._columns)]
        recounts: Recounts = {}
        if has_penalty(self._params):
            table, recounts = self._count(strategy)
        logprobs = None if step_input.drafts_with else self._params.logprobs
        attached = [self._attach(each, table, recounts, logprobs) for each in step_input.candidates]
        return replace(step_input, candidates=attached)

    def _attach(
        self,
        candidates: Candidates,
        table: NDArray[np.float32],
        recounts: Recounts,
        logprobs: int | None,
    ) -> Candidates:
        controls = replace(
            candidates.controls or Controls(),
            origin=self._origin,
            table=table,
            recounts=recounts,
            alternatives=logprobs,
        )
        return replace(candidates, controls=controls)

    def _count(self, strategy: Strategy) -> tuple[NDArray[np.float32], Recounts]:
        """The table with every decided token, and how single positions' counts differ from it."""
        tokens, settled = strategy.tokens, strategy.settled
        self._add(
            TokenField.COUNT,
            (t for t in tokens[self._counted : settled] if t not in self._uncounted),
        )
        self._counted = settled
        decided = {
            at: self._column(token)
            for at, token in strategy.provisional().items()
            if token not in self._uncounted
        }
        # A token that may be edited does not count against itself.
        recounts = {at: [(column, -1)] for at, column in decided.items()}
        # A row of a draft is kept only if the guesses before it are, so it counts them.
        guessed: Counter[int] = Counter()
        for at, token in enumerate(strategy.draft(), settled + 1):
            if token not in self._uncounted:
                guessed[self._column(token)] += 1
            recounts[at] = list(guessed.items())
        table = self._table[:, : len(self._columns)].copy()
        np.add.at(table[TokenField.COUNT], list(decided.values()), 1)
        return table, recounts

    def _add(
        self, field: TokenField, tokens: Iterable[int], amounts: list[float] | int = 1
    ) -> None:
        columns = list(map(self._column, tokens))  # this may replace the table, so it goes first
        np.add.at(self._table[field], columns, amounts)

    def _column(self, token: int) -> int:
        if token not in self._columns:
            column = self._columns[token] = len(self._columns)
            if column == self._table.shape[1]:
                self._table = np.pad(self._table, ((0, 0), (0, column)))
            self._table[TokenField.ID, column] = token
        return self._columns[token]
