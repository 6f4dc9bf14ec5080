"""Diffulex's HTTP API: the JSON of its events, and POST /generate."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from denoised.client import Delta, Error, Reply, ServingEvent, Snapshot
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError
from denoised.gateway.group import JobRequest, Output
from denoised.gateway.memory import offload
from denoised.gateway.web.request import RequestContext, get_context, request_docs
from denoised.gateway.web.response import DONE, EventStream, json_response, response_docs
from denoised.gateway.web.sampling import SamplingRequest, read_request
from denoised.protocol.records import Count, Items

_METRICS = ("engine_decode_time_s", "engine_decode_tokens", "engine_decode_tps")
_OUTPUT = ("text", "token_ids", "nfe")


def to_diffulex_json(event: ServingEvent) -> dict[str, Any]:
    """Convert an event to Diffulex's JSON, leaving out the fields that Diffulex lacks."""
    if isinstance(event, Error):
        return {"event": "error", "id": event.rid, "message": event.message}
    if isinstance(event, Reply):
        fields = _pick(event, *_OUTPUT, "finish_reason")
        fields["full_text"] = event.text if event.full_text is None else event.full_text
        full_ids = event.full_token_ids
        fields["full_token_ids"] = event.token_ids if full_ids is None else full_ids
    elif isinstance(event, Delta):
        fields = {"event": "append"} | _pick(event, "token_offset", *_OUTPUT, "finished")
    else:
        window = ("token_offset", "absolute_start", "absolute_end")
        fields = {"event": "buffer_snapshot"} | _pick(event, *window, *_OUTPUT, "finished")
    return fields | {
        name: value for name in _METRICS if (value := getattr(event, name)) is not None
    }


def generate_sse(event: ServingEvent) -> str:
    """Format an event as the SSE frame that `POST /generate` streams."""
    fields = to_diffulex_json(event)
    fields.setdefault("event", "final")
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n"


def _pick(event: ServingEvent, *names: str) -> dict[str, Any]:
    return {"id": event.rid} | {name: getattr(event, name) for name in names}


class DiffulexFilter:
    """Filters a job's events down to those that Diffulex would stream.

    It drops the empty opening delta and, in a stream of drafts, each delta that a draft already
    shows. Such a job still publishes deltas, because a worker that takes over resumes from them.
    """

    def __init__(self, *, drafts: bool) -> None:
        self._drafts = drafts
        self._prompt_tokens = 0
        self._final_tokens = 0
        self._pending: list[Output] = []

    def shown(self, event: Output) -> list[Output]:
        """Take the job's next event, and return the events to send now."""
        pending, self._pending = self._pending, []
        if isinstance(event, Delta):
            self._final_tokens += len(event.token_ids)
            self._prompt_tokens = event.usage.prompt_tokens if event.usage else self._prompt_tokens
            if not self._drafts:
                return [event] if event.token_ids or event.text else []
            if pending or not event.token_ids:
                return [draft.model_copy(update={"finished": event.finished}) for draft in pending]
            return [self._as_snapshot(event)]
        if isinstance(event, Snapshot) and (event.final_count or 0) > self._final_tokens:
            self._pending = [event]  # its delta follows at once, and says if the job finished
            return pending
        return [*pending, event]

    def _as_snapshot(self, delta: Delta) -> Snapshot:
        """Present a delta as a snapshot, so its text need not wait for the next whole draft."""
        start = self._prompt_tokens + delta.token_offset
        shared = {name: value for name, value in delta if name in Snapshot.model_fields}
        window = {"absolute_start": start, "absolute_end": start + len(delta.token_ids)}
        return Snapshot.model_validate(shared | window | {"type": "buffer_snapshot"})


class GenerateRequest(SamplingRequest):
    """The body of Diffulex's /generate. `logprobs` and `prompt_logprobs` have no effect here."""

    prompt: str | Items[Count] = Field(
        examples=["The sky is"], description="The text to continue, or its token ids."
    )
    suffix: str | None = Field(
        default=None,
        description="Text that follows the output. The model fills the gap before it (infill).",
    )
    stream_mode: Literal["block_append", "denoise"] = Field(
        default="denoise",
        description="What a stream holds: `denoise` sends each step's draft, and `block_append` "
        "only text that is final.",
    )

    def job_request(self, ctx: RequestContext) -> JobRequest:
        options = self.options(ctx)
        options["rid"], options["stream"] = f"diffulex-{ctx.id}", self.stream
        options["suffix"] = self.suffix or None
        if self.stream:
            drafts = self.stream_mode == "denoise"
            options["stream_mode"], options["with_deltas"] = self.stream_mode, drafts
        # Diffulex's responses have no field for logprobs.
        ctx.ignore(name for name in ("logprobs", "prompt_logprobs") if name in options)
        options.pop("logprobs", None)
        options.pop("prompt_logprobs", None)
        return JobRequest(self.prompt, options)


class GenerateResponse(BaseModel):
    """The final output of /generate."""

    id: str = Field(description="The job's id.")
    text: str = Field(description="The output.")
    token_ids: list[int] = Field(description="The output's token ids.")
    nfe: int = Field(description="The number of forward passes that the model ran.")
    finish_reason: str | None = Field(
        description="The exact cause of the end, such as `eos_token_generated`."
    )
    full_text: str = Field(description="The text of `full_token_ids`.")
    full_token_ids: list[int] = Field(
        description="All tokens that the model wrote, even any after the output's end."
    )
    engine_decode_time_s: float = Field(default=0, description="Seconds spent decoding.")
    engine_decode_tokens: int = Field(default=0, description="Tokens decoded in that time.")
    engine_decode_tps: float = Field(default=0, description="Tokens decoded for each second.")


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Diffulex"])

    @routes.post(
        "/generate",
        openapi_extra=request_docs(GenerateRequest),
        responses=response_docs(GenerateResponse, streams=True),
    )
    async def generate(request: Request) -> Response:
        """Continue a prompt. A stream holds each step's draft, or the final tokens."""
        ctx = get_context(request)
        body = await offload(lambda: read_request(ctx, GenerateRequest))
        job_request = await offload(lambda: body.job_request(ctx))
        model = await gateway.find(ctx.caller, body.model)

        async def events() -> AsyncGenerator[Output, None]:
            async with gateway.run(model, ctx.caller, [job_request]) as group:
                async for _, event in group:
                    ctx.ignore(() if isinstance(event, Snapshot) else event.warnings)
                    yield event

        async def frames() -> AsyncGenerator[bytes, None]:
            view = DiffulexFilter(drafts=body.stream_mode == "denoise")
            async with aclosing(events()) as stream:
                async for event in stream:
                    yield b"".join(map(_frame, view.shown(event)))
            yield DONE

        def failure(error: GatewayError) -> bytes:
            event = Error(rid=str(job_request.options["rid"]), message=error.message)
            return _frame(event) + DONE

        if body.stream:
            return EventStream(frames(), gateway.settings.keep_alive_s, on_error=failure)
        (reply,) = [event async for event in events() if isinstance(event, Reply)]
        return await json_response(lambda: to_diffulex_json(reply))

    return routes


def _frame(event: ServingEvent) -> bytes:
    text = generate_sse(event)
    for line_break in "\x85\u2028\u2029":  # line breaks to some clients, such as httpx
        text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    return text.encode()
