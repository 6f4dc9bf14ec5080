"""A job's logprobs: those of its output, kept until their tokens are final, and its prompt's."""

from denoised.worker.messages import Score
from denoised.worker.sampling.logprobs import as_score
from denoised.worker.sampling.step import Candidates, Controls, Decision, StepInput
from denoised.worker.strategies.base import Strategy


class ScoreTracker:
    """For each position of a job, the score from the step that last wrote it."""

    def __init__(self, alternatives: int | None, step: int, *, traced: bool = False) -> None:
        self.alternatives = alternatives  # None: the job wants no scores
        self.step = step  # the job's `nfe`: its passes so far, counted even without scores
        self._rows: dict[int, tuple[list[float], int]] = {}
        self.traced = traced  # it also keeps confidences
        self._written: dict[int, tuple[int, float]] = {}  # a token, and its confidence
        self._guessed: dict[int, float] = {}  # at the last pass, accepted or not

    def note_pass(
        self, step_input: StepInput, decisions: list[Decision], strategy: Strategy
    ) -> None:
        """Record the scores of the tokens that a pass writes. Call it before `Strategy.apply`."""
        provisional, self._guessed = strategy.provisional(), {}
        for candidates, decision in zip(step_input.candidates, decisions, strict=True):
            if self.traced:
                self._guessed.update(zip(candidates.positions, decision.confidences, strict=True))
            for index, at in enumerate(candidates.positions):
                # A canvas of random tokens is rewritten as a whole at every step.
                writes = decision.accepted[index] or candidates.entropy_bound
                if (
                    writes
                    and at >= strategy.settled
                    and provisional.get(at) != decision.tokens[index]
                ):
                    self.note(at, decision, index)

    def note(self, position: int, decision: Decision, index: int = 0, step: int = 0) -> None:
        """Record a token's score. Give `step` if an earlier pass wrote the token."""
        if decision.scores:
            self._rows[position] = decision.scores[index], step or self.step
        if self.traced:
            self._written[position] = decision.tokens[index], decision.confidences[index]

    def note_forced(self, position: int, tokens: list[int]) -> None:
        """Record tokens that were written without a pass as certain."""
        if self.alternatives is not None:
            for at, token in enumerate(tokens, position):
                self._rows[at] = [0.0, 1, token, 0.0], self.step
        if self.traced:
            self._written |= {at: (token, 1.0) for at, token in enumerate(tokens, position)}

    def confidences(self, canvas: list[int], first: int, mask: int | None) -> list[float | None]:
        """Each token's confidence when it was written, and at a mask that of the last guess.

        None where no pass drew what the canvas holds, as for a causal model's draft.
        """
        found: list[float | None] = []
        for at, token in enumerate(canvas, first):
            written, confidence = self._written.get(at, (None, None))
            if token == mask:
                found.append(self._guessed.get(at))
            else:
                found.append(confidence if written == token else None)
        return found

    def take(self, position: int) -> Score:
        assert self.alternatives is not None
        row, step = self._rows.pop(position)
        return as_score(row, self.alternatives, step)


_MAX_POSITIONS = 64  # positions in one `Candidates`: the sampler pads all of a pass's to the widest
_ROW_COST = 4  # a row costs the host as much as this many alternatives


class PromptScorer:
    """Computes `prompt_logprobs` from the spans that the strategy describes."""

    def __init__(self, alternatives: int, strategy: Strategy) -> None:
        self._scored = 1
        self._new: list[Score | None] = [None]
        self._alternatives = alternatives
        self._prompt = strategy.tokens[: strategy.origin]

    @property
    def done(self) -> bool:
        return self._scored == len(self._prompt)

    def take(self) -> list[Score | None]:
        """The scores since the last call. The first token's None is held until the second's."""
        if self._scored == 1 and not self.done:
            return []
        new, self._new = self._new, []
        return new

    def step_input(self, strategy: Strategy, chunk: int) -> StepInput:
        rows = max(1, chunk * _ROW_COST // (_ROW_COST + self._alternatives))
        span, positions = strategy.scoring_span(self._scored, rows)
        shift = span.start + strategy.shift
        candidates = []
        for first in range(0, len(positions), _MAX_POSITIONS):
            some = positions[first : first + _MAX_POSITIONS]
            given = self._prompt[some.start : some.stop]
            controls = Controls(alternatives=self._alternatives, given=given)
            own = range(some.start - shift, some.stop - shift)
            candidates.append(Candidates(some, own, quota=0, controls=controls))
        return StepInput([span], span.stop, candidates)

    def apply(self, strategy: Strategy, step_input: StepInput, decisions: list[Decision]) -> None:
        strategy.cache_scored(step_input.spans[0], self._scored)
        for decision in decisions:
            self._new += [as_score(row, self._alternatives, 0) for row in decision.scores]
            self._scored += len(decision.scores)
