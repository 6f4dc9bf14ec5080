"""The events that a worker publishes to a job's reply stream."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationInfo

from denoised.protocol.commands import DEFAULT_TENANT
from denoised.protocol.records import Count, Record, added

ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "unsupported",
    "model_not_found",
    "adapter_not_found",
    "overloaded",
    "expired",
    "weights_changed",
    "internal",
]
FinishReason = Literal[
    "eos_token_generated",
    "max_new_tokens_reached",
    "max_model_len_reached",
    "max_nfe_reached",
    "max_repetition_run_reached",
    "aborted",
    "stop_sequence_matched",
    "time_limit_reached",
    "grammar_completed",
]


def _bytes_from_json(value: object, info: ValidationInfo) -> object:
    if info.context == "json" and isinstance(value, list) and all(type(v) is int for v in value):
        return bytes(value)
    return value


_Bytes = Annotated[bytes, BeforeValidator(_bytes_from_json)]  # JSON spells them as numbers


class Usage(Record):
    prompt_tokens: Count
    completion_tokens: Count | None = added()
    reasoning_tokens: Count | None = added()
    cached_tokens: Count | None = added()


class Timing(Record):
    queue_ms: float
    ttft_ms: float | None = added()
    total_ms: float


class Token(Record):
    id: Count
    token: str
    bytes: _Bytes


class TokenDetail(Token):
    logprob: float | None = added()
    rank: Count | None = added()
    step: Count | None = added()
    top: list["TokenDetail"] | None = added()


class ToolCall(Record):
    name: str
    arguments: str


class ChatOutput(Record):
    content: str | None = added()
    reasoning: str | None = added()
    tool_calls: list[ToolCall] = added([])


class Reply(Record):
    """The ending of a job that ran or was aborted."""

    type: Literal["reply"] = "reply"
    rid: str
    text: str
    token_ids: list[Count]
    nfe: Count
    finish_reason: str | None = None
    full_text: str | None = None
    full_token_ids: list[Count] | None = None
    engine_decode_time_s: float | None = added()
    engine_decode_tokens: Count | None = added()
    engine_decode_tps: float | None = added()
    finished: bool = True

    usage: Usage | None = added()
    seed: int | None = added()
    worker: str | None = added()
    fingerprint: str | None = added()
    setup_hash: str | None = added()
    settings: dict[str, Any] | None = added()
    timing: Timing | None = added()
    stop_sequence: str | None = added()
    end_token: TokenDetail | None = added()
    logprobs: list[TokenDetail] | None = added()
    prompt_logprobs: list[TokenDetail] | None = added()
    prompt_text: str | None = added()
    chat: ChatOutput | None = added()
    captures: dict[str, str] | None = added()
    warnings: list[str] = added([])
    tenant: str = added(DEFAULT_TENANT)


class Delta(Record):
    """Newly final tokens. A job's deltas add up to its reply."""

    type: Literal["delta"] = "delta"
    rid: str
    token_offset: Count
    text: str
    token_ids: list[Count]
    nfe: Count
    finished: bool = False
    engine_decode_time_s: float | None = added()
    engine_decode_tokens: Count | None = added()
    engine_decode_tps: float | None = added()

    usage: Usage | None = added()
    seed: int | None = added()
    worker: str | None = added()
    fingerprint: str | None = added()
    logprobs: list[TokenDetail] | None = added()
    prompt_logprobs: list[TokenDetail] | None = added()
    prompt_text: str | None = added()
    chat: ChatOutput | None = added()
    warnings: list[str] = added([])


class Snapshot(Record):
    """A draft that replaces a window of the output."""

    type: Literal["buffer_snapshot"] = "buffer_snapshot"
    rid: str
    token_offset: Count
    absolute_start: Count
    absolute_end: Count
    text: str
    token_ids: list[Count]
    nfe: Count
    finished: bool = False
    engine_decode_time_s: float | None = added()
    engine_decode_tokens: Count | None = added()
    engine_decode_tps: float | None = added()

    final_count: Count | None = added()
    draft_text: str | None = added()


class Error(Record):
    """The ending of a job that was refused or has failed."""

    type: Literal["error"] = "error"
    rid: str
    message: str

    code: ErrorCode = added("internal")
    param: str | None = added()
    usage: Usage | None = added()
    tenant: str = added(DEFAULT_TENANT)


ServingEvent = Reply | Delta | Snapshot | Error


def joined(deltas: Sequence[Delta]) -> dict[str, Any]:
    """The `text`, `logprobs` and `chat` of a reply that ends after these deltas."""
    scored = [delta.logprobs for delta in deltas if delta.logprobs is not None]
    parts = [delta.chat for delta in deltas if delta.chat is not None]
    chat = whole_chat(
        "".join(part.content or "" for part in parts),
        "".join(part.reasoning or "" for part in parts),
        [call for part in parts for call in part.tool_calls],
    )
    return {
        "text": "".join(delta.text for delta in deltas),
        "logprobs": [detail for details in scored for detail in details] if scored else None,
        "chat": chat if parts else None,
    }


def whole_chat(content: str, reasoning: str, calls: list[ToolCall]) -> ChatOutput:
    """Build a reply's `chat`. Its `content` is None only if it is empty and there are calls."""
    return ChatOutput(
        content=content or (None if calls else ""), reasoning=reasoning or None, tool_calls=calls
    )
