"""What passes between the engine and its host. Token ids only: text stays outside the step."""

from dataclasses import dataclass, field

from denoised.protocol.events import ErrorCode, FinishReason
from denoised.worker.plan import Plan


@dataclass(frozen=True)
class Request:
    """Start a job, or go on with one after the tokens that are already final."""

    key: str  # unique among this engine's jobs
    prompt: list[int]
    plan: Plan
    suffix: list[int] = field(default_factory=list)
    final: list[int] = field(default_factory=list)
    nfe: int = 0
    snapshots: bool = False  # report the canvas after every step


@dataclass(frozen=True)
class Ending:
    reason: FinishReason
    end_token: int | None  # the end token that finished the output
    full_ids: list[int]  # the whole canvas without masks


@dataclass(frozen=True)
class Progress:
    """One job after a step. It is sent if it has tokens, a canvas or an ending."""

    key: str
    tokens: list[int]  # newly final, already cut at the end token and the limits
    nfe: int
    canvas: list[int] | None = None
    final_count: int = 0  # the leading tokens of the canvas that can no longer change
    cached_tokens: int = 0
    decode_time_s: float = 0.0  # running totals that leave out prefill steps
    decode_tokens: int = 0
    ending: Ending | None = None


@dataclass(frozen=True)
class Failure:
    """One job has failed and left the engine. Its batch mates go on."""

    key: str
    code: ErrorCode
    message: str


@dataclass(frozen=True)
class StepReport:
    updates: list[Progress | Failure]
    seconds: float = 0.0
    jobs: int = 0  # that took part in the pass
    rows: int = 0
    waiting: int = 0  # jobs held back for want of KV pages or rows: the host should claim no more
    kv_used: float = 0.0  # the share of the pool
