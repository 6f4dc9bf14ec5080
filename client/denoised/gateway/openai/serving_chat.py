"""POST /v1/chat/completions: its request, its response and its stream."""

import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from denoised.client import Delta, Reply, Snapshot, SubmitOptions
from denoised.client.options import Prompt
from denoised.gateway.core import Gateway
from denoised.gateway.diffulex import DiffulexFilter, to_diffulex_json
from denoised.gateway.errors import invalid
from denoised.gateway.group import JobRequest, Output
from denoised.gateway.memory import offload
from denoised.gateway.openai.protocol import (
    ChatTemplateFields,
    GenerationRequest,
    Messages,
    refuse_images,
    thinking_for,
)
from denoised.gateway.openai.response_models import ChatCompletionResponse
from denoised.gateway.openai.serving import (
    ChunkStream,
    Events,
    RequestState,
    chat_logprobs,
    expand_jobs,
    finish_fields,
    prompt_logprobs_json,
)
from denoised.gateway.web.request import RequestContext, get_context, request_docs
from denoised.gateway.web.response import DONE, EventStream, frame, json_response, response_docs
from denoised.gateway.web.sampling import read_request
from denoised.protocol.events import ChatOutput, ToolCall

# The request field that asks for a stream to show drafts.
DraftView = Literal["diffusing", "diffusion_visual", "stream_mode"]


class ChatCompletionRequest(ChatTemplateFields, GenerationRequest):
    """A request for a chat completion."""

    messages: Messages = Field(
        examples=[[{"role": "user", "content": "Why is the sky blue?"}]],
        description="The conversation so far, oldest first.",
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The same as `max_completion_tokens`, which is used if both are given.",
    )
    max_completion_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most tokens to write. It is lowered to what fits the context.",
    )
    logprobs: bool = Field(default=False, description="Return each output token's log probability.")
    top_logprobs: int = Field(
        default=0,
        ge=0,
        le=20,
        description="How many alternatives to list for each output token. It needs `logprobs`.",
    )
    reasoning_effort: str | None = Field(
        default=None,
        description="`none`, `minimal` and `instant` turn reasoning off, and any other value "
        "turns it on. `thinking` is used if both are given.",
    )
    diffusing: bool = Field(
        default=False,
        description="In a stream, each chunk's content is the whole draft, and replaces the last.",
    )
    diffusion_visual: bool = Field(
        default=False,
        description="In a stream, extra chunks hold each step's draft, in `diffusion`.",
    )
    stream_mode: Literal["block_append", "denoise"] | None = Field(
        default=None,
        description="In a stream, `denoise` sends events like those of `/generate` in place of "
        "chunks. `block_append` sends the usual chunks.",
    )

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def view(self, ctx: RequestContext) -> DraftView | None:
        """Return how the stream should show drafts, if at all. Raises GatewayError."""
        ways: dict[DraftView, bool] = {
            "diffusing": self.diffusing,
            "diffusion_visual": self.diffusion_visual,
            "stream_mode": self.stream_mode == "denoise",
        }
        asked = [name for name, wanted in ways.items() if wanted]
        if not self.stream or not asked:
            ctx.ignore(["stream_mode"] if self.stream_mode and not self.stream else [])
            ctx.ignore(asked)
            return None
        if len(asked) > 1:
            raise invalid(f"Choose one form of stream, not {' and '.join(asked)}.", asked[1])
        if self.logprobs and asked != ["diffusion_visual"]:
            raise invalid(f"With this {asked[0]}, a stream cannot hold logprobs.", "logprobs")
        if self.n > 1 and asked == ["stream_mode"]:
            raise invalid("With stream_mode denoise, n should be 1.", "n")
        return asked[0]

    def job_requests(self, ctx: RequestContext) -> list[JobRequest]:
        """Build the request's jobs. Raises GatewayError."""
        prompt, options = self._job(ctx)
        if self.view(ctx):
            options["stream_mode"], options["with_deltas"] = "denoise", True
        job_requests = expand_jobs(ctx, self, [prompt], options)
        # Prompt logprobs are costly, and the same for every choice.
        for job_request in job_requests[1:]:
            job_request.options.pop("prompt_logprobs", None)
        return job_requests

    def to_response(self, state: RequestState) -> dict[str, Any]:
        """Build the non-streaming response, once every job has its reply."""
        choices = [
            {
                "index": index,
                "message": assistant_message(reply),
                "logprobs": chat_logprobs(reply.logprobs) if self.logprobs else None,
                **finish_fields(reply),
            }
            for index, reply in enumerate(state.chosen())
        ]
        answer = state.head("chatcmpl", "chat.completion") | {"choices": choices} | state.tail()
        if self.prompt_logprobs is not None:
            answer["prompt_logprobs"] = prompt_logprobs_json(state.replies[0].prompt_logprobs)
        return answer

    def _job(self, ctx: RequestContext) -> tuple[Prompt, SubmitOptions]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs: true.", "top_logprobs")
        thinking = thinking_for(self.reasoning_effort, self.chat_template_kwargs)
        options = thinking | self.options(ctx)
        # None means the model's default; absent would mean Diffulex's.
        options.setdefault("max_tokens", None)
        options.pop("logprobs", None)
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        messages = [message.record() for message in self.messages]
        if not self.nvext.is_raw:
            idle = () if self.tools else ("tool_choice", "parallel_tool_calls")
            ctx.ignore(name for name in idle if name in self.model_fields_set)
            return messages, options | self.template_options()
        if self.tools:
            raise invalid("tools need the chat template, which nvext turns off.", "tools")
        refuse_images(messages, "that needs the chat template, which nvext turns off")
        ctx.ignore(sorted(self.model_fields_set & ChatTemplateFields.model_fields.keys()))
        return self.nvext.token_data or "".join(m["content"] for m in messages), options


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])

    @routes.post(
        "/v1/chat/completions",
        openapi_extra=request_docs(ChatCompletionRequest),
        responses=response_docs(ChatCompletionResponse, streams=True),
    )
    async def create_chat_completion(request: Request) -> Response:
        """Answer a conversation."""
        ctx = get_context(request)
        body = await offload(lambda: read_request(ctx, ChatCompletionRequest))
        view, job_requests = body.view(ctx), await offload(lambda: body.job_requests(ctx))
        model = await gateway.find(ctx.caller, body.model)
        body.resolve_tier(await gateway.default_priority(ctx.caller, model))
        state, keep_alive_s = (
            RequestState(ctx, body, model.name, job_requests),
            gateway.settings.keep_alive_s,
        )
        if not body.stream:
            await state.run(gateway, model)
            return await json_response(lambda: body.to_response(state))
        events = state.events(gateway, model)
        if view == "stream_mode":
            return EventStream(_diffulex_frames(state, events), keep_alive_s)
        scored_prompt = body.prompt_logprobs is not None
        chunks = _ChatStream(state, view, scores=body.logprobs, scored_prompt=scored_prompt)
        chunks.usage_on_finish = body.stream_mode is not None
        return chunks.response(events, keep_alive_s)

    return routes


def chat_output(event: Delta | Reply) -> ChatOutput:
    """Return an event's content, reasoning and tool calls. A raw prompt's text is all content."""
    return event.chat or ChatOutput(content=event.text)


def assistant_message(reply: Reply) -> dict[str, Any]:
    output = chat_output(reply)
    content = output.content or (None if output.tool_calls else "")
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if output.reasoning:
        message |= _reasoning(output.reasoning)
    if output.tool_calls:
        message["tool_calls"] = [_tool_call(call) for call in output.tool_calls]
    return message


async def _diffulex_frames(state: RequestState, events: Events) -> AsyncGenerator[bytes, None]:
    """Stream a chat in Diffulex's frames, for `stream_mode: "denoise"`."""
    head = state.head("chatcmpl", "diffulex.chat.completion.denoise")
    view = DiffulexFilter(drafts=True)
    async with aclosing(events):
        async for _, event in events:
            payloads = (
                {"event": "final"} | to_diffulex_json(shown) | head for shown in view.shown(event)
            )
            yield b"".join(map(frame, payloads))
    yield DONE


@dataclass
class _ChoiceState:
    """What one choice has streamed so far: its number of tool calls, and its last draft."""

    calls: int = 0
    draft: str = ""


class _ChatStream(ChunkStream):
    """Builds `chat.completion.chunk` frames."""

    def __init__(
        self, state: RequestState, view: DraftView | None, *, scores: bool, scored_prompt: bool
    ) -> None:
        super().__init__(state, state.head("chatcmpl", "chat.completion.chunk"))
        self._view = view
        self._scores = scores
        self._scored_prompt = scored_prompt
        self._sent: list[_ChoiceState] = []

    def translate(self, index: int, event: Output) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield from self._new_output(index, event)
        elif isinstance(event, Snapshot):
            yield from self._draft(index, event)
        else:
            if self._view == "diffusing":
                yield self.chunk(index, self.text_choice(chat_output(event).content or ""))
            ending: dict[str, Any] = {"delta": {}, **finish_fields(event)}
            yield self.chunk(index, ending, **self._prompt(index, event), **self.state.nvext(event))

    def empty_chunk(self, index: int) -> bytes:
        return b"".join(self.opening()) or self.chunk(index, {"delta": {}})

    def text_choice(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def text_only(self, delta: Delta) -> str | None:
        chat = delta.chat
        if self._view == "diffusing" or delta.logprobs or delta.prompt_logprobs:
            return None
        if chat is None:
            return delta.text
        return None if chat.reasoning or chat.tool_calls else chat.content

    def opening(self) -> Iterator[bytes]:
        """Send all the roles first and in order, as OpenAI's SDK indexes choices by arrival."""
        for index in range(len(self._sent), len(self.state.job_requests)):
            self._sent.append(_ChoiceState())
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _new_output(self, index: int, event: Delta) -> Iterator[bytes]:
        output, sent = chat_output(event), self._sent[index]
        deltas: list[dict[str, Any]] = []
        if output.reasoning:
            deltas.append(_reasoning(output.reasoning))
        if output.content and self._view != "diffusing":
            deltas.append({"content": output.content})
        for call in output.tool_calls:
            deltas.append({"tool_calls": [{"index": sent.calls} | _tool_call(call)]})
            sent.calls += 1
        choices: list[dict[str, Any]] = [{"delta": delta} for delta in deltas]
        if self._scores and event.logprobs:  # sent even while their text is held back
            choices = choices or [{"delta": {}}]
            choices[-1]["logprobs"] = chat_logprobs(event.logprobs)
        if prompt := self._prompt(index, event):
            yield self.chunk(index, {"delta": {}}, **prompt)
        yield from (self.chunk(index, choice) for choice in choices)

    def _draft(self, index: int, event: Snapshot) -> Iterator[bytes]:
        text, sent = event.draft_text or "", self._sent[index]
        if self._view == "diffusion_visual":
            picture = {"text": text, "nfe": event.nfe, "final_count": event.final_count}
            yield self.chunk(index, {"delta": {}}, diffusion=picture)
        elif text != sent.draft:
            sent.draft = text
            yield self.chunk(index, self.text_choice(text))

    def _prompt(self, index: int, event: Delta | Reply) -> dict[str, Any]:
        tokens = event.prompt_logprobs if self._scored_prompt and index == 0 else None
        return {"prompt_logprobs": prompt_logprobs_json(tokens)} if tokens else {}


def _reasoning(text: str) -> dict[str, Any]:
    return {"reasoning_content": text, "reasoning": text}  # Dynamo's name, and vLLM's


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
