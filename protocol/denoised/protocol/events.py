"""ServingEvent: what a worker publishes to a job's reply stream."""

from typing import Any, Literal

from denoised.protocol.fields import Count, Record, added

ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "unsupported",
    "model_not_found",
    "adapter_not_found",
    "overloaded",
    "expired",
    "internal",
]
FinishReason = Literal[
    "eos_token_generated",
    "max_new_tokens_reached",
    "max_model_len_reached",
    "max_nfe_reached",
    "max_repetition_run_reached",
    "aborted",
]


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
    bytes: bytes


class TokenDetail(Token):
    logprob: float | None = added()
    rank: Count | None = added()
    step: Count | None = added()
    top: list["TokenDetail"] | None = added()


class Reply(Record):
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
    settings: dict[str, Any] | None = added()
    timing: Timing | None = added()
    end_token: TokenDetail | None = added()
    prompt_logprobs: list[TokenDetail] | None = added()
    prompt_text: str | None = added()
    warnings: list[str] = added([])


class Delta(Record):
    type: Literal["delta"] = "delta"
    rid: str
    token_offset: Count
    text: str
    token_ids: list[Count]
    nfe: Count
    engine_decode_time_s: float | None = added()
    engine_decode_tokens: Count | None = added()
    engine_decode_tps: float | None = added()
    finished: bool = False

    usage: Usage | None = added()
    seed: int | None = added()
    worker: str | None = added()
    fingerprint: str | None = added()
    prompt_logprobs: list[TokenDetail] | None = added()
    prompt_text: str | None = added()
    warnings: list[str] = added([])


class Snapshot(Record):
    type: Literal["buffer_snapshot"] = "buffer_snapshot"
    rid: str
    token_offset: Count
    absolute_start: Count
    absolute_end: Count
    text: str
    token_ids: list[Count]
    nfe: Count
    engine_decode_time_s: float | None = added()
    engine_decode_tokens: Count | None = added()
    engine_decode_tps: float | None = added()
    finished: bool = False

    final_count: Count | None = added()
    draft_text: str | None = added()


class Error(Record):
    type: Literal["error"] = "error"
    rid: str
    message: str

    code: ErrorCode = added("internal")
    param: str | None = added()
    usage: Usage | None = added()


ServingEvent = Reply | Delta | Snapshot | Error
