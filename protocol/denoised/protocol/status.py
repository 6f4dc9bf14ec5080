"""What Redis holds about workers, their model and tenants, for readers that have no torch."""

from pydantic import BaseModel, ConfigDict, Field

NO_PERSISTENCE = (
    "appendonly is off, so a restart of Redis loses every job since its last snapshot, "
    "or all of them if it takes none. Set appendonly yes."
)


class _Info(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class WorkerInfo(_Info):
    """One live worker. Its speeds cover the last few seconds."""

    name: str
    device: str
    dtype: str
    fingerprint: str
    running: int
    max_batch: int
    draining: bool
    tokens_per_s: float
    steps_per_s: float
    kv_used: float
    tokens_per_pass: float = 0.0  # that one job gains from one pass of the model
    setup: dict[str, str] = {}  # what shapes its results besides the weights
    setup_hash: str | None = None  # as on its replies
    context_length: int | None = None  # None from a worker of the first release
    input_modalities: tuple[str, ...] = ("text",)  # with "image" if its messages may have images
    image_tokens: int = 0  # the most tokens that one image adds to a prompt
    adapters: dict[str, str] = {}  # each LoRA adapter's name, and a hash of its weights


class ModelInfo(_Info):
    """The model of the worker that joined last, with every live worker's context and adapters."""

    name: str
    family: str
    fingerprint: str
    vocab_size: int
    context_length: int
    mask_id: int | None
    end_ids: tuple[int, ...]
    default_max_tokens: int
    max_output_tokens: int | None
    has_tokenizer: bool
    has_chat_template: bool
    fills_gaps: bool = False  # whether it takes a `suffix`
    greedy: bool = False  # whether a job that gives no temperature takes the best token
    output_block: int = 1  # an output takes room in whole blocks of this many tokens
    input_modalities: tuple[str, ...] = ("text",)  # with "image" if any live worker takes images
    image_tokens: int = 0  # the most tokens that one image adds to a prompt
    adapters: dict[str, str] = {}  # each LoRA adapter's name, and a hash of its weights


class TenantSettings(_Info):
    """A tenant's share and limits. Each queue counts for itself, and None is no limit."""

    weight: float = Field(default=1.0, ge=0.01, le=1000)
    max_running: int | None = Field(default=None, ge=0, le=10**9)
    max_waiting: int | None = Field(default=None, ge=0, le=10**9)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**12)
    # Only gateways check these two.
    models: tuple[str, ...] | None = None
    max_priority: int | None = Field(default=None, ge=-(2**63), lt=2**63)
