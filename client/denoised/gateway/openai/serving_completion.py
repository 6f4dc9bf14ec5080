"""POST /v1/completions: its request, its response and its stream."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from denoised.client import Delta, Reply, Snapshot, SubmitOptions
from denoised.client.options import Prompt
from denoised.gateway.core import Gateway
from denoised.gateway.errors import invalid
from denoised.gateway.group import JobRequest, Output
from denoised.gateway.memory import offload
from denoised.gateway.openai.protocol import GenerationRequest
from denoised.gateway.openai.response_models import CompletionResponse
from denoised.gateway.openai.serving import (
    ChunkStream,
    CompletionLogprobsBuilder,
    RequestState,
    expand_jobs,
    finish_fields,
    prompt_logprobs_json,
)
from denoised.gateway.web.request import RequestContext, get_context, request_docs
from denoised.gateway.web.response import json_response, response_docs
from denoised.gateway.web.sampling import read_request
from denoised.protocol.records import Count, Items

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationRequest):
    """A request for a text completion. `max_tokens` is 16 by default."""

    prompt: str | Items[str] | Items[Count] | Items[Items[Count]] = Field(
        examples=["The sky is"],
        description="The text to continue, or its token ids. A list of either is several prompts.",
    )
    suffix: str | None = Field(
        default=None,
        description="Text that follows the output. The model fills the gap before it (infill).",
    )
    echo: bool = Field(
        default=False,
        description="Put the prompt before the output. With `logprobs`, score it too.",
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=20,
        description="Score each output token, and list this many alternatives.",
    )

    def job_requests(self, ctx: RequestContext) -> list[JobRequest]:
        """Build the request's jobs. Raises GatewayError."""
        return expand_jobs(ctx, self, self._prompts(), self._job_options(ctx))

    def to_response(self, state: RequestState) -> dict[str, Any]:
        """Build the non-streaming response, once every job has its reply."""
        choices = [
            {"index": index} | _ChoiceBuilder(self).fields(reply) | finish_fields(reply)
            for index, reply in enumerate(state.chosen())
        ]
        return state.head("cmpl", "text_completion") | {"choices": choices} | state.tail()

    def _prompts(self) -> Sequence[Prompt]:
        given: Any = self.nvext.token_data or self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        if not all(prompt or (prompt == "" and self.suffix) for prompt in prompts):
            raise invalid("A prompt is empty.", "prompt")
        return prompts

    def _job_options(self, ctx: RequestContext) -> SubmitOptions:
        options = self.options(ctx)
        options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        options["suffix"] = self.suffix or None
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise invalid("max_tokens should be at least 1, except with echo.", "max_tokens")
        if self.echo:
            options["return_prompt"] = True
            if self.logprobs is not None or self.max_tokens == 0:
                options["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
        return options


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])

    @routes.post(
        "/v1/completions",
        openapi_extra=request_docs(CompletionRequest),
        responses=response_docs(CompletionResponse, streams=True),
    )
    async def create_completion(request: Request) -> Response:
        """Continue prompts, fill the gap before a suffix, or score text."""
        ctx = get_context(request)
        body = await offload(lambda: read_request(ctx, CompletionRequest))
        job_requests = await offload(lambda: body.job_requests(ctx))
        model = await gateway.find(ctx.caller, body.model)
        body.resolve_tier(await gateway.default_priority(ctx.caller, model))
        state = RequestState(ctx, body, model.name, job_requests)
        if body.stream:
            chunks = _CompletionStream(state, body)
            return chunks.response(state.events(gateway, model), gateway.settings.keep_alive_s)
        await state.run(gateway, model)
        return await json_response(lambda: body.to_response(state))

    return routes


class _ChoiceBuilder:
    """Builds one choice's text and logprobs, from each event of a stream or from a whole reply."""

    def __init__(self, body: CompletionRequest) -> None:
        self._body = body
        self._columns = CompletionLogprobsBuilder()
        self._opened = False

    def fields(self, event: Delta | Reply) -> dict[str, Any]:
        body, text, more = self._body, "", {}
        if not self._opened and event.prompt_logprobs:
            self._opened = True
            if body.echo:
                text = event.prompt_text or ""
                self._columns.add_prompt(event.prompt_logprobs, text)
            if body.prompt_logprobs is not None:
                more["prompt_logprobs"] = prompt_logprobs_json(event.prompt_logprobs)
        if isinstance(event, Delta) or not body.stream:
            text += event.text
            self._columns.add(event.logprobs or ())
        # Evaluation harnesses generate one token after the text that they score, and drop the last
        # entry. So an end token needs an entry too.
        if isinstance(event, Reply) and event.end_token and body.echo:
            self._columns.add([event.end_token])
        columns = self._columns.take()
        has_scores = body.logprobs is not None and (columns["tokens"] or not body.stream)
        return {"text": text, "logprobs": columns if has_scores else None, **more}


class _CompletionStream(ChunkStream):
    """Builds `text_completion` frames."""

    def __init__(self, state: RequestState, body: CompletionRequest) -> None:
        super().__init__(state, state.head("cmpl", "text_completion"))
        self._choices = [_ChoiceBuilder(body) for _ in state.job_requests]

    def translate(self, index: int, event: Output) -> Iterator[bytes]:
        assert not isinstance(event, Snapshot)
        fields = self._choices[index].fields(event)
        if isinstance(event, Reply):
            yield self.chunk(index, fields | finish_fields(event), **self.state.nvext(event))
        elif any(fields.values()):
            yield self.chunk(index, fields)

    def empty_chunk(self, index: int) -> bytes:
        return self.chunk(index, self.text_choice(""))

    def text_choice(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def text_only(self, delta: Delta) -> str | None:
        return None if delta.logprobs or delta.prompt_logprobs else delta.text
