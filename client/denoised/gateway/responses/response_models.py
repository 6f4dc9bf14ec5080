"""The objects that /v1/responses returns. They only describe them in the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from denoised.gateway.openai.response_models import TokenLogprob

_ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"] = Field(
        description="Whether this is the answer or reasoning."
    )
    text: str = Field(description="The text so far.")
    annotations: list[None] = Field(default=[], description="Always empty.")
    logprobs: list[TokenLogprob] = Field(
        default=[], description="The answer's scores, if the request asked for them."
    )


class ContentItem(BaseModel):
    type: Literal["message", "reasoning"] = Field(
        description="Whether this is the answer or reasoning."
    )
    id: str = Field(description="The item's id, for an `item_reference`.")
    status: _ItemStatus = Field(
        description="Whether the item is still being written, is whole, or was cut short."
    )
    content: list[OutputPart] = Field(description="The item's text, as one part.")
    role: Literal["assistant"] = Field(default="assistant", description="Who speaks, in a message.")
    summary: list[None] = Field(default=[], description="Always empty: reasoning is in `content`.")


class CallItem(BaseModel):
    type: Literal["function_call"] = Field(description="The kind of this item.")
    id: str = Field(description="The item's id, for an `item_reference`.")
    status: _ItemStatus = Field(
        description="Whether the item is still being written, is whole, or was cut short."
    )
    call_id: str = Field(
        description="Send it back in the `function_call_output` that has the call's result."
    )
    name: str = Field(description="The function to call.")
    arguments: str = Field(description="Its arguments, as JSON text.")


class ResponseError(BaseModel):
    code: Literal["server_error", "invalid_prompt"] = Field(
        description="`invalid_prompt`: a worker refused the job. `server_error`: the job failed "
        "or expired."
    )
    message: str = Field(description="What went wrong, for a person to read.")


class ResponseUsage(BaseModel):
    input_tokens: int = Field(description="Tokens in the input.")
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int] = Field(
        description="`cached_tokens` counts those that were read from the prefix cache. "
        "`cache_write_tokens` is always 0."
    )
    output_tokens: int = Field(description="Tokens in the output.")
    output_tokens_details: dict[Literal["reasoning_tokens"], int] = Field(
        description="`reasoning_tokens` counts those spent on reasoning."
    )
    total_tokens: int = Field(description="The sum of input and output tokens.")


class ResponseObject(BaseModel):
    """A response, with the settings of its request."""

    id: str = Field(description="The response's id.")
    object: Literal["response"] = Field(description="The kind of this object.")
    created_at: int = Field(description="When it was created, in Unix seconds.")
    completed_at: int | None = Field(description="When it was completed, in Unix seconds.")
    model: str = Field(description="The model or adapter that answers.")
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"] = (
        Field(
            description="`queued` waits for a worker, and `in_progress` is running. The others are "
            "final. `incomplete` means that a limit cut the output."
        )
    )
    background: bool = Field(description="Whether it was started in the background.")
    output: list[ContentItem | CallItem] = Field(
        description="The reasoning, messages and tool calls so far, in order."
    )
    error: ResponseError | None = Field(description="Why it failed, if it did.")
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None = Field(
        description="Set if it is `incomplete`. The reason is the same for every limit."
    )
    usage: ResponseUsage | None = Field(
        description="The token counts, once its job has ended without an error."
    )
    tools: list[dict[str, Any]] = Field(description="The request's `tools`.")
    tool_choice: str | dict[str, Any] = Field(description="The request's `tool_choice`.")
    parallel_tool_calls: bool = Field(description="Whether the model may make several tool calls.")
    instructions: str | None = Field(description="The request's `instructions`.")
    previous_response_id: str | None = Field(description="The response that this one continues.")
    store: bool = Field(description="Whether it is kept, to be read again or continued.")
    max_output_tokens: int | None = Field(description="The request's `max_output_tokens`.")
    temperature: float | None = Field(description="The request's, and at the end the one used.")
    top_p: float | None = Field(description="The request's, and at the end the one used.")
    top_logprobs: int = Field(description="The request's `top_logprobs`.")
    truncation: Literal["auto", "disabled"] = Field(description="The request's `truncation`.")
    text: dict[str, Any] = Field(description="The form of the output, in `format`.")
    reasoning: dict[str, Any] = Field(description="The request's `reasoning.effort`, in `effort`.")
    metadata: dict[str, str] = Field(description="The request's `metadata`.")
    user: str | None = Field(description="The request's `user`.")
    service_tier: Literal["flex", "default", "priority"] | None = Field(
        default=None, description="The tier that was used, if the request named one."
    )


class DeletedResponse(BaseModel):
    id: str = Field(description="The response's id.")
    object: Literal["response"] = Field(description="The kind of this object.")
    deleted: Literal[True] = Field(description="Always true.")
