"""The messages between the service and the engine. They hold token ids, and no text to tokenize."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from denoised.protocol.events import ErrorCode, FinishReason
from denoised.runtime.logs import LogFormat, LogLevel
from denoised.worker.config.options import EngineOptions
from denoised.worker.config.params import ResolvedParams

MOST_GRAMMAR_CHARS = 2**20
TOOL_COMMENT = " // tool "  # in a Lark grammar, between a tool's schema and its name
# In a Lark grammar, a rule's header up to its temperature, and that number.
RULE_TEMPERATURE = re.compile(
    r"^([ \t]*[?!]?[\w-]+[ \t]*\[.*?\btemperature[ \t]*=[ \t]*)"
    r"([0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?)",
    re.MULTILINE,
)


def is_snapshot_due(nfe: int, final_tokens: int) -> bool:
    """Whether to send a snapshot after this step.

    A snapshot holds the whole output, so one at every step would cost the length squared. Past
    1,024 tokens they are spaced out, to cost 128 to 256 tokens a step on average.
    """
    if final_tokens <= 1024:
        return True
    return nfe % (1 << ((final_tokens // 128).bit_length() - 1)) == 0


@dataclass(frozen=True)
class Reasoning:
    """How the model marks its reasoning, for `max_thinking_tokens`."""

    opening: int
    closing: int
    inside: bool = False  # the prompt ends after the opening marker
    blanks: frozenset[int] = frozenset()  # the tokens that may stand before the opening marker


@dataclass(frozen=True)
class PromptImage:
    """An image, resized for the model, and the positions of its placeholders in the prompt."""

    start: int
    stop: int
    width: int
    height: int
    pixels: bytes = field(repr=False)  # RGB, row by row
    digest: bytes  # of the size and the pixels


@dataclass(frozen=True)
class Request:
    """Start a job, or resume one after the tokens that are already `final`."""

    key: str  # unique among this engine's jobs
    prompt: list[int]
    params: ResolvedParams
    suffix: list[int] = field(default_factory=list)  # tokens after the output, for infilling
    final: list[int] = field(default_factory=list)
    nfe: int = 0  # "number of function evaluations": the forward passes that `final` took
    snapshots: bool = False  # report the canvas after each step for which `is_snapshot_due`
    traced: bool = False  # snapshots come at every step, with confidences
    grammar: str | None = None  # as llguidance's LLMatcher takes it; it covers all the output
    reasoning: Reasoning | None = None  # None if the model will not reason
    deadline_s: float | None = None  # Unix time at which `time_limit_ms` runs out
    prompt_scored: bool = False  # an earlier worker has published the prompt's scores
    cache_salt: str | None = None  # only jobs with the same one share cached prefixes
    images: Sequence[PromptImage] = ()  # in the order of their positions


@dataclass(frozen=True)
class Score:
    """A token's logprob and rank under the raw logits of the pass that last wrote it."""

    logprob: float
    rank: int  # 1 is best
    step: int  # the job's `nfe` at that pass; 0 for a prompt token
    top: tuple[tuple[int, float], ...] = ()  # ids and their logprobs, best first


@dataclass(frozen=True)
class Ending:
    """Why and how a job's output ended."""

    reason: FinishReason
    end_token: int | None  # the end token that finished the output
    full_ids: list[int]  # the whole canvas without masks
    end_score: Score | None = None  # of the end token, with `logprobs`


@dataclass(frozen=True)
class Capture:
    """The text that a Lark rule captured. A later capture of the same name replaces it."""

    name: str
    text: str
    length: int  # it is valid once the output has this many tokens


@dataclass  # never changed, but a frozen one is slow to make
class Progress:
    """One job after a step. It is sent if it has tokens, a canvas, scores or an ending.

    An empty one says that the job's grammar has compiled.
    """

    key: str
    tokens: list[int]  # newly final, already cut at the end token and the limits
    nfe: int
    canvas: list[int] | None = None
    final_count: int = 0  # the leading tokens of the canvas that can no longer change
    cached_tokens: int = 0
    decode_time_s: float = 0.0  # running totals that leave out prefill steps
    decode_tokens: int = 0
    ending: Ending | None = None
    scores: list[Score] | None = None  # with `logprobs`, one for each of `tokens`
    # With `prompt_logprobs`, the scores of the prompt's next tokens; the first token has none.
    # All of them arrive no later than the first output token.
    prompt_scores: list[Score | None] | None = None
    captures: Sequence[Capture] = ()  # those that are new
    confidences: list[float | None] | None = None  # of the canvas, if the job is `traced`


@dataclass(frozen=True)
class Failure:
    """One job has failed and left the engine. Its batch mates go on."""

    key: str
    code: ErrorCode
    message: str
    param: str | None = None


@dataclass
class StepReport:
    """The outcome of one engine step."""

    updates: list[Progress | Failure]
    seconds: float = 0.0
    jobs: int = 0  # that took part in the pass
    rows: int = 0  # positions fed to the model
    waiting: int = 0  # jobs that wait for KV pages or rows; if any, the service claims no more
    kv_used: float = 0.0  # the share of the pool
    drafter: bool = False  # the pass was the drafter's, and not the model's
    draft_tokens: int = 0  # guesses that the pass verified
    accepted_draft_tokens: int = 0

    @property
    def job_passes(self) -> int:
        """How many jobs had a pass of the model."""
        return 0 if self.drafter else self.jobs


@dataclass(frozen=True)
class Load:
    """The first message to the engine. It answers with a ModelCard or a LoadFailed."""

    options: EngineOptions
    log_level: LogLevel
    log_format: LogFormat
    worker_name: str


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class AbortJob:
    """End a job with the tokens that are final so far."""

    key: str


@dataclass(frozen=True)
class DropJob:
    """Remove a job and report nothing more for it."""

    key: str


@dataclass(frozen=True)
class Ack:
    """The service has applied one more StepReport, and has room for another."""
