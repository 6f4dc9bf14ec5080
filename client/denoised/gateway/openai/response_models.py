"""The responses of the models, chat and completions routes.

Routes build plain dicts, which is faster. These models describe them in the OpenAPI document, and
the tests validate real responses against that.
"""

from typing import Literal

from pydantic import BaseModel, Field

FinishReason = Literal["stop", "length", "tool_calls"]


class ModelCard(BaseModel):
    id: str = Field(description="The name to send as `model`.")
    object: Literal["model"] = Field(description="The kind of this object.")
    created: int = Field(description="When this gateway started, in Unix seconds.")
    owned_by: str = Field(description="Always `denoised`.")
    max_model_len: int = Field(
        description="The most tokens that a prompt and its output can have together."
    )
    parent: str | None = Field(description="For an adapter, the name of its base model.")
    input_modalities: list[Literal["text", "image"]] = Field(
        description="What its messages can hold."
    )


class ModelList(BaseModel):
    object: Literal["list"] = Field(description="The kind of this object.")
    data: list[ModelCard] = Field(description="The models and adapters.")


class UsageInfo(BaseModel):
    prompt_tokens: int = Field(
        description="Tokens in the prompts. A prompt with several choices counts once."
    )
    completion_tokens: int = Field(
        description="Tokens in all outputs, even those that `best_of` dropped."
    )
    total_tokens: int = Field(description="The sum of prompt and completion tokens.")
    prompt_tokens_details: dict[Literal["cached_tokens"], int] = Field(
        description="`cached_tokens` counts those that were read from the prefix cache."
    )
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] = Field(
        description="`reasoning_tokens` counts those spent on reasoning."
    )


class DiffusionInfo(BaseModel):
    """What OpenAI's format has no field for."""

    finish_reason: str | None = Field(
        description="The exact cause of the end, such as `eos_token_generated`."
    )
    nfe: int = Field(description="The number of forward passes that the model ran.")


class TopLogprob(BaseModel):
    token: str = Field(description="The token's text.")
    logprob: float = Field(description="The natural logarithm of the token's probability.")
    bytes: list[int] | None = Field(
        description="The token's UTF-8 bytes, which may be only part of a character."
    )


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob] = Field(
        description="The likeliest tokens here, and the chosen one. It is empty unless the "
        "request has `top_logprobs`."
    )


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob] = Field(description="One entry for each output token.")
    refusal: None = Field(description="Always null.")


class CompletionLogprobs(BaseModel):
    tokens: list[str] = Field(
        description="Each token's text. With `echo`, the prompt's tokens come first."
    )
    token_logprobs: list[float | None] = Field(
        description="Each token's log probability, or null if it has none."
    )
    top_logprobs: list[dict[str, float] | None] = Field(
        description="For each token, the log probabilities of it and its alternatives."
    )
    text_offset: list[int] = Field(description="Where each token starts in `text`, in characters.")


class PromptLogprob(BaseModel):
    logprob: float = Field(description="The natural logarithm of the token's probability.")
    rank: int | None = Field(description="The token's place by probability. 1 is the likeliest.")
    decoded_token: str = Field(description="The token's text.")


class ResponseToolCall(BaseModel):
    id: str = Field(description="Send it back as `tool_call_id`, with the call's result.")
    type: Literal["function"] = Field(description="The kind of tool.")
    function: dict[Literal["name", "arguments"], str] = Field(
        description="The function's `name`, and its `arguments` as JSON text."
    )


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = Field(description="Who speaks.")
    content: str | None = Field(description="The answer. It is null if there are only tool calls.")
    refusal: None = Field(description="Always null.")
    reasoning: str = Field(default="", description="The model's reasoning, if it wrote any.")
    reasoning_content: str = Field(default="", description="The same as `reasoning`.")
    tool_calls: list[ResponseToolCall] = Field(
        default=[], description="The calls that the model made, if any."
    )


class _Choice(BaseModel):
    index: int = Field(description="The choice's place in the list, from 0.")
    finish_reason: FinishReason = Field(
        description="Why the output ended. `length` means a limit on tokens, steps or time."
    )
    diffusion: DiffusionInfo = Field(description="More about how the output was written.")


class ChatChoice(_Choice):
    message: AssistantMessage = Field(description="The model's message.")
    logprobs: ChatLogprobs | None = Field(
        description="The tokens' scores, if the request has `logprobs`."
    )


class CompletionChoice(_Choice):
    text: str = Field(description="The output. With `echo`, the prompt comes first.")
    logprobs: CompletionLogprobs | None = Field(
        description="The tokens' scores, if the request has `logprobs`."
    )
    prompt_logprobs: list[dict[str, PromptLogprob] | None] = Field(
        default=[],
        description="For each prompt token, its score and its alternatives, by token id. It is "
        "null for a token without a score. Sent if `prompt_logprobs` was given.",
    )


class _Response(BaseModel):
    id: str = Field(description="The completion's id.")
    created: int = Field(description="When the request began, in Unix seconds.")
    model: str = Field(description="The model or adapter that answered.")
    system_fingerprint: str | None = Field(description="A hash of the model's weights.")
    service_tier: Literal["flex", "default", "priority"] | None = Field(
        default=None, description="The tier that was used, if the request named one."
    )
    usage: UsageInfo = Field(description="The request's token counts.")
    nvext: dict[Literal["timing", "worker_id"], dict[str, float | None]] = Field(
        default={}, description="What the request's `nvext.extra_fields` asked for."
    )


class ChatCompletionResponse(_Response):
    object: Literal["chat.completion"] = Field(description="The kind of this object.")
    choices: list[ChatChoice] = Field(description="The `n` answers.")
    prompt_logprobs: list[dict[str, PromptLogprob] | None] = Field(
        default=[],
        description="For each prompt token, its score and its alternatives, by token id. It is "
        "null for a token without a score. Sent if `prompt_logprobs` was given.",
    )


class CompletionResponse(_Response):
    object: Literal["text_completion"] = Field(description="The kind of this object.")
    choices: list[CompletionChoice] = Field(
        description="The `n` outputs of each prompt, in the prompts' order."
    )
