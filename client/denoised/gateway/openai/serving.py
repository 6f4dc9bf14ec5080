"""What chat and completions share: running a request's jobs, streaming chunks, and logprobs."""

import codecs
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any

from denoised.client import Delta, Reply, Snapshot, SubmitOptions
from denoised.client.options import Prompt
from denoised.gateway.core import Gateway
from denoised.gateway.errors import invalid
from denoised.gateway.events import size_of
from denoised.gateway.group import JobRequest, Output
from denoised.gateway.memory import offload
from denoised.gateway.openai.protocol import MAX_CHOICES, GenerationRequest
from denoised.gateway.registry import Model
from denoised.gateway.web.request import RequestContext
from denoised.gateway.web.response import DONE, EventStream, JsonArray, dumps, frame
from denoised.protocol.events import TokenDetail, Usage

_MIN_LOGPROB = -9999.0
_ROWS_AT_ONCE = 64

Events = AsyncGenerator[tuple[int, Output], None]

LENGTH_REASONS = (
    *("max_new_tokens_reached", "max_model_len_reached", "max_nfe_reached"),
    *("max_repetition_run_reached", "time_limit_reached"),
)


def expand_jobs(
    ctx: RequestContext, body: GenerationRequest, prompts: Sequence[Prompt], options: SubmitOptions
) -> list[JobRequest]:
    """Build `best_of` or `n` jobs for each prompt, in order. Raises GatewayError.

    Each job's id starts with the request's id.
    """
    count = len(prompts) * body.jobs_per_prompt
    if count > MAX_CHOICES:
        raise invalid(f"The request asks for {count} outputs; the limit is {MAX_CHOICES}.", "n")
    job_requests = []
    for index in range(count):
        prompt, attempt = divmod(index, body.jobs_per_prompt)
        own: SubmitOptions = {**options, "rid": f"{ctx.id}-{index}" if count > 1 else ctx.id}
        if (seed := options.get("seed")) is not None:
            own["seed"] = (seed + attempt) % 2**64
        if body.jobs_per_prompt > body.n:
            own.setdefault("logprobs", 0)
        job_requests.append(JobRequest(prompts[prompt], own))
    return job_requests


def was_cut_short(reply: Reply) -> bool:
    return reply.finish_reason in LENGTH_REASONS


def finish_fields(reply: Reply) -> dict[str, Any]:
    """Build the `finish_reason` and `diffusion` keys of a finished choice."""
    reason = "tool_calls" if reply.chat and reply.chat.tool_calls else "stop"
    return {
        "finish_reason": "length" if was_cut_short(reply) else reason,
        "diffusion": {"finish_reason": reply.finish_reason, "nfe": reply.nfe},
    }


class RequestState:
    """Runs the jobs of one chat or completion request, and collects their replies and usage."""

    def __init__(
        self,
        ctx: RequestContext,
        body: GenerationRequest,
        model_name: str,
        job_requests: list[JobRequest],
    ) -> None:
        self.ctx = ctx
        self.body = body
        self.job_requests = job_requests
        self.replies: dict[int, Reply] = {}
        self._model_name = model_name
        self._began_s = time.time()
        self._usages: dict[int, Usage] = {}
        self._output_tokens = [0] * len(job_requests)

    def head(self, prefix: str, kind: str) -> dict[str, Any]:
        """Build the keys that begin a response and each of its chunks."""
        return {
            "id": f"{prefix}-{self.ctx.id}",
            "object": kind,
            "created": int(self._began_s),
            "model": self._model_name,
            **self.body.tier(),
        }

    async def events(self, gateway: Gateway, model: Model) -> Events:
        """Submit the jobs, and yield each event with the index of its job."""
        async with gateway.run(model, self.ctx.caller, self.job_requests) as group:
            async for index, event in group:
                if not isinstance(event, Snapshot):
                    self.record(index, event)
                yield index, event

    async def run(self, gateway: Gateway, model: Model) -> None:
        """Submit the jobs, and wait for all replies."""
        async for _ in self.events(gateway, model):
            pass

    def chosen(self) -> list[Reply]:
        """Return the best `n` replies for each prompt. All replies must have arrived."""
        body, best = self.body, []
        for first in range(0, len(self.job_requests), body.jobs_per_prompt):
            replies = [self.replies[first + attempt] for attempt in range(body.jobs_per_prompt)]
            if body.jobs_per_prompt > body.n:
                replies.sort(key=mean_logprob, reverse=True)
            best += replies[: body.n]
        return best

    def tail(self) -> dict[str, Any]:
        """Build the keys that follow the choices in a non-streaming response."""
        first = self.replies[0]
        return {"usage": self.usage(), "system_fingerprint": first.fingerprint} | self.nvext(first)

    def usage(self) -> dict[str, Any]:
        """Return the usage so far. A prompt counts once, however many jobs it has."""
        by_prompt: dict[int, Usage] = {}
        for index in sorted(self._usages):
            by_prompt.setdefault(index // self.body.jobs_per_prompt, self._usages[index])
        prompt = sum(usage.prompt_tokens for usage in by_prompt.values())
        cached = sum(usage.cached_tokens or 0 for usage in by_prompt.values())
        reasoning = sum(usage.reasoning_tokens or 0 for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sum(self._output_tokens),
            "total_tokens": prompt + sum(self._output_tokens),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def nvext(self, reply: Reply) -> dict[str, Any]:
        """Build the `nvext` key of a response, if the request asks for one."""
        if not (wanted := self.body.nvext.extra_fields):
            return {}
        # Dynamo's worker ids are integers. 48 bits fit in a JavaScript number.
        worker = int.from_bytes(hashlib.sha256((reply.worker or "").encode()).digest()[:6])
        fields = {
            "timing": {
                "request_received_ms": int(1000 * self._began_s),
                "ttft_ms": reply.timing.ttft_ms if reply.timing else None,
                "total_time_ms": round(1000 * (time.time() - self._began_s), 3),
            },
            "worker_id": {"prefill_worker_id": worker, "decode_worker_id": worker},
        }
        return {"nvext": {name: value for name, value in fields.items() if name in wanted}}

    def record(self, index: int, event: Delta | Reply) -> None:
        """Take note of one job's event: its warnings, its usage, and the reply itself."""
        if event.warnings:
            self.ctx.ignore(event.warnings)
        if event.usage:
            self._usages[index] = event.usage
        if isinstance(event, Delta):
            self._output_tokens[index] += len(event.token_ids)
        else:
            self.replies[index] = event
            counted = event.usage and event.usage.completion_tokens
            self._output_tokens[index] = counted or len(event.token_ids)


class ChunkStream(ABC):
    """Turns the events of a request's jobs into a stream of SSE chunks."""

    def __init__(self, state: RequestState, head: dict[str, Any]) -> None:
        self.state = state
        self.usage_on_finish = False  # put usage on the finishing chunk, as Diffulex does
        self._head = head
        self._usage = state.body.stream_options
        self._annotations = state.body.annotations
        # Most chunks of a choice differ only in their text, so cache the bytes before and after it.
        self._envelopes: dict[int, tuple[bytes, bytes]] = {}

    @abstractmethod
    def translate(self, index: int, event: Output) -> Iterator[bytes]:
        """Yield the chunks for an event of the choice `index`."""

    @abstractmethod
    def empty_chunk(self, index: int) -> bytes:
        """Build a valid chunk that adds nothing to an open choice, as a keep-alive."""

    @abstractmethod
    def text_choice(self, text: str) -> dict[str, Any]:
        """Build the choice of a chunk that adds this text."""

    @abstractmethod
    def text_only(self, delta: Delta) -> str | None:
        """Return the delta's text if `translate` would only put that in one chunk, else None."""

    def opening(self) -> Iterator[bytes]:
        """Yield the chunks that must come first, unless they have been sent."""
        return iter(())

    def response(self, events: Events, keep_alive_s: float) -> EventStream:
        return EventStream(self._frames(events), keep_alive_s, keep_alive=self._keep_alive)

    def chunk(self, index: int, choice: dict[str, Any], **more: Any) -> bytes:
        if self._usage.continuous_usage_stats or (
            self.usage_on_finish and "finish_reason" in choice
        ):
            more["usage"] = self.state.usage()
        elif self._usage.include_usage:
            more["usage"] = None
        choice = {"index": index, "logprobs": None, "finish_reason": None, **choice}
        return frame({**self._head, "choices": [choice], **more})

    async def _frames(self, events: Events) -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            async for index, event in events:
                envelope = self._envelopes.get(index)
                if envelope and type(event) is Delta and (text := self.text_only(event)):
                    yield dumps(text).join(envelope)
                    continue
                size = size_of(event)
                if self._annotations:
                    yield await offload(partial(b"".join, self._annotate(event)), size)
                # Not on a thread, because a keep-alive calls `opening` too, and would race with it.
                if opening := b"".join(self.opening()):
                    yield opening
                yield await offload(partial(b"".join, self.translate(index, event)), size)
                if index not in self._envelopes and not self._usage.continuous_usage_stats:
                    before, _, after = self.chunk(index, self.text_choice("")).rpartition(b'""')
                    self._envelopes[index] = before, after
        last = {**self._head, "choices": [], "usage": self.state.usage()}
        yield (frame(last) if self._usage.include_usage else b"") + DONE

    def _keep_alive(self) -> bytes:
        waiting = (n for n in range(len(self.state.job_requests)) if n not in self.state.replies)
        return b"" if (index := next(waiting, None)) is None else self.empty_chunk(index)

    def _annotate(self, event: Output) -> Iterator[bytes]:
        """Yield Dynamo's annotation frames, once. Each holds a comment and no data."""
        if self._annotations and isinstance(event, Delta) and event.prompt_logprobs:
            ids = [token.id for token in event.prompt_logprobs]
            values = {"formatted_prompt": event.prompt_text, "token_ids": ids}
            for name in self._annotations:
                yield b"event: %b\n: %b\n\n" % (name.encode(), dumps(values[name]))
            self._annotations = []


def logprob_of(token: TokenDetail) -> float:
    """Return a token's logprob as a finite number, which JSON requires."""
    return _MIN_LOGPROB if token.logprob is None else max(token.logprob, _MIN_LOGPROB)


def mean_logprob(reply: Reply) -> float:
    """Return a reply's mean logprob, by which `best_of` ranks it."""
    tokens = chain(reply.logprobs or (), filter(None, [reply.end_token]))
    scores = [logprob_of(token) for token in tokens]
    return sum(scores) / len(scores) if scores else _MIN_LOGPROB


def chat_logprobs(tokens: Iterable[TokenDetail] | None) -> dict[str, Any]:
    return {"content": token_logprobs(tokens or (), no_bytes=None), "refusal": None}


def token_logprobs(tokens: Iterable[TokenDetail], *, no_bytes: list[int] | None) -> JsonArray:
    """Build the logprobs of chat and of responses. A token without bytes gets `no_bytes`."""

    def entry(token: TokenDetail) -> dict[str, Any]:
        spelling = list(token.bytes) or no_bytes
        return {"token": _token_text(token), "logprob": logprob_of(token), "bytes": spelling}

    return JsonArray(
        entry(token) | {"top_logprobs": [*map(entry, _with_chosen(token) if token.top else ())]}
        for token in tokens
    )


def prompt_logprobs_json(tokens: Iterable[TokenDetail] | None) -> JsonArray:
    """Build vLLM's `prompt_logprobs`."""

    def position(chosen: TokenDetail) -> dict[str, Any]:
        ranks = {token.id: n for n, token in enumerate(chosen.top or (), 1)}
        ranked = ranks | {chosen.id: chosen.rank}
        return {
            str(token.id): {
                "logprob": logprob_of(token),
                "rank": ranked[token.id],
                "decoded_token": _token_text(token),
            }
            for token in _with_chosen(chosen)
        }

    return JsonArray(None if token.logprob is None else position(token) for token in tokens or ())


class CompletionLogprobsBuilder:
    """Builds the parallel lists in a completion's `logprobs`. Offsets continue across chunks."""

    def __init__(self) -> None:
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._columns = _empty_columns()
        self._rows: list[tuple[object, ...]] = []  # not yet in the columns

    def add_prompt(self, tokens: Iterable[TokenDetail], text: str) -> None:
        for token in tokens:
            self._add_row(token)
            piece = self._characters.decode(token.bytes)
            # The text lacks a start token, and perhaps the space that the tokenizer put first.
            found = (p for p in (piece, piece.lstrip(" ")) if text.startswith(p, self._offset))
            self._offset += len(next(found, ""))
        self._offset = len(text)

    def add(self, tokens: Iterable[TokenDetail]) -> None:
        for token in tokens:
            self._add_row(token)
            self._offset += len(self._characters.decode(token.bytes))

    def take(self) -> dict[str, JsonArray]:
        """Return the entries added since the last call."""
        self._encode_rows()
        columns, self._columns = self._columns, _empty_columns()
        return columns

    def _add_row(self, token: TokenDetail) -> None:
        scores = (
            (None, None) if token.logprob is None else (logprob_of(token), _alternatives(token))
        )
        self._rows.append((_token_key(token), *scores, self._offset))
        if len(self._rows) == _ROWS_AT_ONCE:
            self._encode_rows()

    def _encode_rows(self) -> None:
        for index, column in enumerate(self._columns.values()):
            column.add([row[index] for row in self._rows])
        self._rows = []


def _empty_columns() -> dict[str, JsonArray]:
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {name: JsonArray() for name in names}


def _alternatives(chosen: TokenDetail) -> dict[str, float]:
    found: dict[str, float] = {}
    for token in _with_chosen(chosen):
        found.setdefault(_token_key(token), logprob_of(token))
    return found


def _with_chosen(chosen: TokenDetail) -> list[TokenDetail]:
    """Return the top alternatives, with the chosen token added if it is not among them."""
    top = chosen.top or []
    return top if any(token.id == chosen.id for token in top) else [*top, chosen]


def _token_text(token: TokenDetail) -> str:
    return token.bytes.decode(errors="replace")


def _token_key(token: TokenDetail) -> str:
    """Return a token's text. Partial characters use OpenAI's `bytes:` form, to stay distinct."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
