"""The answers, for the OpenAPI document. The tests hold real answers to them."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length", "tool_calls"]


class ModelObject(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelObject]


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class Denoising(BaseModel):
    finish_reason: str | None
    nfe: int


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ScoredToken]
    refusal: None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptScore(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


class MadeCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[MadeCall] = []


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason
    diffusion: Denoising


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: list[dict[str, PromptScore] | None] = []


class _Answer(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str | None
    usage: TokenUsage
    nvext: dict[Literal["timing", "worker_id"], dict[str, float | None]] = {}


class ChatCompletion(_Answer):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: list[dict[str, PromptScore] | None] = []


class Completion(_Answer):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
