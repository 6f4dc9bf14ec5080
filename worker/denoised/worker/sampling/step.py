"""What a job asks of a step, and what the sampler answers. Host data only: no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from denoised.worker.config.params import ResolvedParams
from denoised.worker.messages import PromptImage

Mask = NDArray[np.int64]  # a bit for each token, lowest first: 1 allows it
# What fills a draft's masks: the model, the model through its drafting adapter, or `--drafter`.
DraftNetwork = Literal["model", "adapter", "drafter"]

_NO_TABLE = np.zeros((1, 0), np.float32)


@dataclass(slots=True)  # these records are made at every step, and frozen ones are slow to make
class Span:
    """Consecutive positions of one sequence, each fed to the model as one row."""

    start: int
    tokens: list[int]
    ends: Sequence[int]  # each row sees the positions before its end
    sequence: int = 0  # which page table: 1 for classifier-free guidance's copy without the prompt
    keep: bool = True  # a later pass will read these keys and values
    canvas: bool = False  # the rows run as DiffusionGemma's decoder, not its encoder
    conditioned: bool = False  # self-conditioning: they also read the last pass's probabilities
    # Positions that the pass leaves out. They have no row and no KV slot, so `stop` and `ends` do
    # not count them, but the rows after them keep their own positions in RoPE.
    skipped: range = range(0)
    images: Sequence[PromptImage] = ()  # whose placeholders are all among its rows
    anchors: Sequence[int] = ()  # where each row's sliding window reaches back from, if not itself
    stop: int = field(init=False)

    def __post_init__(self) -> None:
        self.stop = self.start + len(self.tokens)


@dataclass(frozen=True)
class Controls:
    """The inputs of the logits processor for one `Candidates`. Mappings are keyed by position."""

    origin: int = 0  # the output's first position
    # [TokenField, tokens]: a column for each token with a bias or a penalty, or that ends the job.
    table: NDArray[np.float32] = field(default_factory=lambda: _NO_TABLE)
    # Where a position's token counts differ from the table's: pairs of a column and a change.
    recounts: Mapping[int, list[tuple[int, int]]] = field(default_factory=dict)
    masks: Mapping[int, Mask] = field(default_factory=dict)  # from a grammar
    pinned: Sequence[int] = ()  # the tokens that its leading positions must keep
    alternatives: int | None = None  # score each position, with this many of the best tokens
    given: Sequence[int] = ()  # the tokens to score, in place of those decided


@dataclass(slots=True)
class Candidates:
    """Positions that compete to be decided in one step.

    The sampler ranks them by the job's unmask order, such as most probable first. It accepts the
    first `quota`, and all above `threshold`.
    """

    positions: Sequence[int]
    rows: Sequence[int]  # the row that predicts each, counted within the job's spans
    quota: int  # the fewest positions to accept
    threshold: float = 1.0  # on the drawn token's probability
    factor: float | None = None  # of Fast-dLLM's rule, which can raise the quota
    entropy_bound: float | None = None  # replaces the quota and the job's unmask order
    step: int = 0  # keys the random draws
    temperature: float | None = None  # the model's own. The job's multiplies it for the draw
    controls: Controls | None = None
    greedy: bool = False  # take the best token, whatever the job's temperature


@dataclass(slots=True)
class StepInput:
    """One job's part of a pass. With no candidates, it is a prefill."""

    spans: list[Span]
    reach: int  # the positions before this need KV slots, now or by the next pass that decides
    candidates: list[Candidates] = field(default_factory=list)
    drafts_with: DraftNetwork | None = None  # if its tokens are guesses for a later pass to verify
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows = sum([len(span.tokens) for span in self.spans])

    @property
    def logit_rows(self) -> int:
        """The rows that pass through the head, doubled under classifier-free guidance."""
        return sum([len(each.rows) for each in self.candidates]) * (1 + self.spans[-1].sequence)


@dataclass(slots=True)
class Decision:
    """The sampler's answer to one `Candidates`. The lists follow its positions."""

    tokens: list[int]
    accepted: list[bool]
    best: list[int]  # the most likely token, whatever was drawn
    mean_entropy: float  # under an entropy bound, else 0
    row: int = 0  # its first row among the pass's logits
    scores: Sequence[list[float]] = ()  # with `logprobs`, a packed row for each position
    confidences: Sequence[float] = ()  # the probability of each token drawn


class TokenField(IntEnum):
    """The rows of a job's table. It has a column for each token with a bias or a penalty."""

    ID = 0
    BIAS = 1
    IN_PROMPT = 2
    COUNT = 3  # in the output
    IS_END = 4


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    """The mask that allows only these tokens."""
    bits = np.zeros(vocab_size + -vocab_size % 64, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int64)


def has_penalty(params: ResolvedParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def has_min_p_or_typical_p(params: ResolvedParams) -> bool:
    return params.min_p > 0 or params.typical_p < 1
