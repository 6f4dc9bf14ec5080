"""The `Strategy` interface, and the registry of strategies."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.config.registry import Registry
from denoised.worker.errors import JobError
from denoised.worker.messages import PromptImage, Request
from denoised.worker.sampling.step import Decision, Span, StepInput

if TYPE_CHECKING:
    from denoised.worker.grammar.matcher import Matcher
    from denoised.worker.grammar.work import Work
    from denoised.worker.sampling.draws import Draws
    from denoised.worker.strategies.guide import Guide
    from denoised.worker.strategies.logprobs import ScoreTracker


class Strategy(ABC):
    """One job's decoding. It starts from a prompt plus the tokens that are already final."""

    traits: ClassVar[Traits]
    max_draft_width = 0  # the most guesses that a network can draft for it in one round
    draft_width = 0  # the guesses to draft in the next round. The engine may lower it

    def __init__(self, request: Request, card: ModelCard, draws: "Draws") -> None:
        self.params, self.decoding, self.draws = request.params, card.decoding, draws
        self.shift = int(card.decoding.shifted)  # row i predicts position i + shift
        self.origin = len(request.prompt)  # the output's first position
        self.tokens = request.prompt + request.final
        self.images = request.images
        self.settled = len(self.tokens)  # the positions before this one are final
        self.cached = 0  # the positions before this one have exact keys and values in the cache

    @classmethod
    def create(cls, request: Request, card: ModelCard, draws: "Draws") -> "Strategy":
        """Start a job. Override this to pick a subclass by the job's parameters."""
        return cls(request, card, draws)

    @abstractmethod
    def step_input(self, chunk: int) -> StepInput:
        """Describe the next pass, splitting a long prompt into chunks of about `chunk` rows."""

    @abstractmethod
    def apply(self, step_input: StepInput, decisions: list[Decision]) -> None:
        """Take in the pass: one decision for each `Candidates`. Advance `settled` and `cached`."""

    @abstractmethod
    def canvas(self) -> list[int]:
        """The output as it stands, with masks or guesses where it is not final."""

    def advance(
        self, step_input: StepInput, decisions: list[Decision], score_tracker: "ScoreTracker"
    ) -> "Work[None] | None":
        """Call `apply`. Override this to return work that redraws tokens or moves their scores."""
        self.apply(step_input, decisions)
        return None

    def reusable(self) -> int:
        """How many leading positions could be taken from another job's cache."""
        return 0

    def sees(self, position: int) -> int:
        """The end of the positions that a cached position attends to."""
        return position + 1

    def image_across(self, position: int) -> PromptImage | None:
        """The image that a cut before this position would split. A pass reads an image whole."""
        for image in self.images:
            if image.start < position < image.stop:
                return image
        return None

    def can_recompute(self) -> bool:
        """Whether losing the cache now would leave the tokens unchanged."""
        return True

    def written(self) -> list[int]:
        """The canvas without its placeholders."""
        return self.tokens[self.origin :]

    def provisional(self) -> dict[int, int]:
        """The tokens that are decided and not yet final, by position."""
        return {}

    def draft(self) -> list[int]:
        """The guesses that the next pass will verify."""
        return []

    def scoring_span(self, position: int, chunk: int) -> tuple[Span, range]:
        """A span that predicts prompt tokens from `position` on, each from only those before it.

        Also returns their positions. A strategy whose traits offer `prompt_scoring` implements it.
        """
        raise NotImplementedError

    def cache_scored(self, span: Span, position: int) -> None:
        """After a pass over that span, advance `cached` over the keys that decoding can reuse."""
        return

    def make_guide(self, matcher: "Matcher", score_tracker: "ScoreTracker") -> "Guide[Any]":
        """The guide that decodes this job under a grammar."""
        message = "This model's strategy cannot follow a grammar, as constraints and tools need."
        raise JobError("unsupported", message, "structured_outputs")

    def prefix_span(self, stop: int) -> Span:
        """Everything from the end of the cache up to `stop`."""
        ends = [self.sees(position) for position in range(self.cached, stop)]
        return Span(self.cached, self.tokens[self.cached : stop], ends)


def _is_strategy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Strategy) and hasattr(value, "traits")


STRATEGIES = Registry[type[Strategy]](
    "denoised.worker.strategies", "denoised.strategies", _is_strategy
)
