"""Builds a response object, and its numbered stream, from a job's events.

Nothing here may depend on a clock, on chance or on how the events were batched: every gateway that
replays a job must give the same numbers, ids and contents.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from denoised.client import Delta, Error, Reply, ServingEvent
from denoised.gateway.errors import GatewayError, from_event
from denoised.gateway.events import size_of
from denoised.gateway.group import JobGroup
from denoised.gateway.memory import charge, charged, offload
from denoised.gateway.openai.serving import token_logprobs, was_cut_short
from denoised.gateway.openai.serving_chat import chat_output
from denoised.gateway.responses.store import ResponseRecord, StoredResponse
from denoised.gateway.web.request import RequestContext
from denoised.gateway.web.response import EventStream, JsonArray, error_body, frame
from denoised.protocol.events import TokenDetail, Usage

Event = tuple[str, dict[str, Any]]  # the type without its `response.` prefix, and the other keys

_SERVER_ERRORS = ("internal", "overloaded", "expired")

Following = AbstractAsyncContextManager[JobGroup]


class OutputItem(ABC):
    """One item of a response's `output`. `open`, `add` and `close` return its stream events."""

    prefix: str

    def __init__(self, id_stem: str, index: int) -> None:
        self._name = f"{id_stem}{index:02x}"
        self._index = index
        self._pieces: list[str] = []
        self._status = "in_progress"
        self._at = {"item_id": f"{self.prefix}_{self._name}", "output_index": index}

    def to_dict(self) -> dict[str, Any]:
        """Return the item's JSON, with its text so far."""
        return {"id": self._at["item_id"], "status": self._status} | self._fields()

    def open(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.to_dict()})]

    def add(self, text: str) -> Event:
        self._pieces.append(text)
        return self._delta(text)

    def close(self, status: str) -> list[Event]:
        self._status = status
        done = {"output_index": self._index, "item": self.to_dict()}
        return [*self._done(), ("output_item.done", done)]

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, text: str) -> Event: ...

    @abstractmethod
    def _done(self) -> list[Event]: ...


class ReasoningItem(OutputItem):
    prefix = "rs"

    def _fields(self) -> dict[str, Any]:
        content = [{"type": "reasoning_text", "text": self._text}]
        return {"type": "reasoning", "summary": [], "content": content}

    def _delta(self, text: str) -> Event:
        return "reasoning_text.delta", self._at | {"content_index": 0, "delta": text}

    def _done(self) -> list[Event]:
        return [("reasoning_text.done", self._at | {"content_index": 0, "text": self._text})]


class FunctionCallItem(OutputItem):
    prefix = "fc"

    def __init__(self, id_stem: str, index: int, function: str) -> None:
        super().__init__(id_stem, index)
        self._function = function

    def _fields(self) -> dict[str, Any]:
        call = {"call_id": f"call_{self._name}", "name": self._function, "arguments": self._text}
        return {"type": "function_call"} | call

    def _delta(self, text: str) -> Event:
        return "function_call_arguments.delta", self._at | {"delta": text}

    def _done(self) -> list[Event]:
        call = {"name": self._function, "arguments": self._text}
        return [("function_call_arguments.done", self._at | call)]


class MessageItem(OutputItem):
    prefix = "msg"

    def __init__(self, id_stem: str, index: int) -> None:
        super().__init__(id_stem, index)
        self._at["content_index"] = 0
        self._scores = JsonArray()

    def open(self) -> list[Event]:
        added = {"output_index": self._index, "item": self.to_dict() | {"content": []}}
        return [("output_item.added", added), ("content_part.added", self._at | self._part())]

    def add(self, text: str, tokens: Iterable[TokenDetail] = ()) -> Event:
        scores = token_logprobs(tokens, no_bytes=[])  # here it may not be null
        self._scores.extend(scores)
        kind, fields = super().add(text)
        return kind, fields | {"logprobs": scores or []}

    def _fields(self) -> dict[str, Any]:
        return {"type": "message", "role": "assistant", "content": [self._part()["part"]]}

    def _delta(self, text: str) -> Event:
        return "output_text.delta", self._at | {"delta": text}

    def _done(self) -> list[Event]:
        whole = self._at | {"text": self._text, "logprobs": self._scores}
        return [("output_text.done", whole), ("content_part.done", self._at | self._part())]

    def _part(self) -> dict[str, Any]:
        text = {"text": self._text, "annotations": [], "logprobs": self._scores.copy()}
        return {"part": {"type": "output_text"} | text}


class Recorded(Protocol):
    """A response's names and its record. One that answers a batch's line is not stored."""

    @property
    def id(self) -> str: ...
    @property
    def rid(self) -> str: ...
    @property
    def record(self) -> ResponseRecord: ...
    @property
    def background(self) -> bool: ...


class ResponseEventBuilder:
    """Builds a response object, and its numbered stream events, from its job's events."""

    def __init__(self, stored: Recorded) -> None:
        self.ended = False
        self.cancelled = False  # set it before the job's ending is passed to `apply`
        self._stored = stored
        self._id_stem = stored.rid.removeprefix("resp_")
        self._status = "queued" if stored.background else "in_progress"
        self._outcome: dict[str, Any] = {}
        self._count = 0
        self._started = False
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._held = ""  # text not yet sent: white space alone opens no message
        self._tokens: list[TokenDetail] = []  # logprobs whose text is not yet sent

    def response(self) -> dict[str, Any]:
        """Return the response object as it is now."""
        record = self._stored.record
        return {
            "id": self._stored.id,
            "object": "response",
            "created_at": record.created_at,
            "status": "cancelled" if self.cancelled else self._status,
            "output": [item.to_dict() for item in self._items],
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at")),
            **record.settings,
            **self._outcome,
        }

    def opening(self) -> list[dict[str, Any]]:
        """Return the stream events that come before the job's first event."""
        kinds = ("created", "queued") if self._stored.background else ("created",)
        return self._numbered([(kind, {"response": self.response()}) for kind in kinds])

    def apply(self, event: ServingEvent) -> list[dict[str, Any]]:
        """Apply the job's next event, and return the stream events that it causes."""
        if isinstance(event, Reply | Error):
            return self._numbered(self._end(event))
        return self._numbered(self._advance(event)) if isinstance(event, Delta) else []

    def _numbered(self, events: list[Event]) -> list[dict[str, Any]]:
        first, self._count = self._count, self._count + len(events)
        return [
            {"type": f"response.{kind}", "sequence_number": number} | fields
            for number, (kind, fields) in enumerate(events, first)
        ]

    def _advance(self, delta: Delta) -> list[Event]:
        events: list[Event] = []
        if not self._started:
            self._started, self._status = True, "in_progress"
            events.append(("in_progress", {"response": self.response()}))
        output = chat_output(delta)
        self._tokens += delta.logprobs or []
        if output.reasoning:
            if not isinstance(self._open, ReasoningItem):
                events += self._begin(ReasoningItem(self._id_stem, len(self._items)))
            events.append(self._items[-1].add(output.reasoning))
        if output.content:
            self._held += output.content
            if isinstance(self._open, MessageItem) or not self._held.isspace():
                events += self._write()
        elif output.reasoning or output.tool_calls:
            self._tokens = []
        for call in output.tool_calls:
            item = FunctionCallItem(self._id_stem, len(self._items), call.name)
            events += [*self._begin(item), item.add(call.arguments), *self._close("completed")]
        return events

    def _write(self) -> list[Event]:
        """Send the held text, opening a message item if none is open."""
        events: list[Event] = []
        if not isinstance(item := self._open, MessageItem):
            events += self._begin(item := MessageItem(self._id_stem, len(self._items)))
        if self._held:
            events.append(item.add(self._held, self._tokens))
        self._held, self._tokens = "", []
        return events

    def _begin(self, item: OutputItem) -> list[Event]:
        events = [*self._close("completed"), *item.open()]
        self._items.append(item)
        self._open = item
        return events

    def _close(self, status: str) -> list[Event]:
        item, self._open = self._open, None
        return item.close(status) if item else []

    def _end(self, ending: Reply | Error) -> list[Event]:
        self.ended = True
        self._status, self._outcome = self._final_status(ending)
        completed, events = self._status == "completed", list[Event]()
        if (completed or self._held) and all(isinstance(i, ReasoningItem) for i in self._items):
            events += self._write()  # every output has a call or a message, even an empty one
        events += self._close("completed" if completed else "incomplete")
        kind = "incomplete" if self._status == "cancelled" else self._status
        return [*events, (kind, {"response": self.response()})]

    def _final_status(self, ending: Reply | Error) -> tuple[str, dict[str, Any]]:
        """Return the final status, and the keys that the response gains with it."""
        if isinstance(ending, Error):
            code = "server_error" if ending.code in _SERVER_ERRORS else "invalid_prompt"
            error = {"error": {"code": code, "message": ending.message}}
            return ("cancelled", {}) if self.cancelled else ("failed", error)
        outcome: dict[str, Any] = {"usage": _usage(ending.usage or Usage(prompt_tokens=0))}
        used = ending.settings or {}  # includes the model's defaults
        outcome |= {name: used[name] for name in ("temperature", "top_p") if name in used}
        if self.cancelled or ending.finish_reason == "aborted":
            return "cancelled", outcome
        if was_cut_short(ending):
            return "incomplete", outcome | {"incomplete_details": {"reason": "max_output_tokens"}}
        took_s = int(ending.timing.total_ms / 1000) if ending.timing else 0
        return "completed", outcome | {"completed_at": self._stored.record.created_at + took_s}


def _usage(usage: Usage) -> dict[str, Any]:
    written = usage.completion_tokens or 0
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + written,
    }


async def read_so_far(stored: StoredResponse) -> ResponseEventBuilder:
    """Rebuild a response from the events that its job has published so far."""
    builder = ResponseEventBuilder(stored)
    async for event in stored.events_so_far():
        await _apply_event(builder, stored, event)
    if not builder.ended:
        builder.cancelled = await stored.is_cancelled()
    return builder


async def read_to_end(
    stored: StoredResponse, following: Following, ctx: RequestContext
) -> ResponseEventBuilder:
    """Follow a job to its end, and build its response. Raises GatewayError if the job fails."""
    builder = ResponseEventBuilder(stored)
    async with following as group:
        async for _, event in group:
            await _apply_event(builder, stored, event, ctx.ignore)
    return builder


class ResponseStream:
    """Streams the response's events whose sequence number is above `after`.

    It always reads the job's events from the first, so that the numbers are the same every time.
    """

    def __init__(self, stored: StoredResponse, ctx: RequestContext, after: int = -1) -> None:
        self._stored = stored
        self._ctx = ctx
        self._sent = after
        self._builder = ResponseEventBuilder(stored)
        self._unsent = self._builder.opening()

    def has_begun(self) -> bool:
        return self._sent >= 0

    def stream(self, following: Following, keep_alive_s: float, *, foreground: bool) -> EventStream:
        """Build the HTTP response.

        In the `foreground`, nothing is sent until a worker has accepted the job. An abort is then
        an error, since the caller cannot have asked for it.
        """
        frames = self._frames(following, foreground)
        return EventStream(frames, keep_alive_s, on_error=self._error_frames)

    async def _frames(self, following: Following, foreground: bool) -> AsyncGenerator[bytes, None]:
        holds_back = foreground
        async with following as group:
            if not holds_back:
                yield await offload(self._flush)
            async for event in _with_endings(group, aborts=not foreground):
                self._unsent += await _apply_event(
                    self._builder, self._stored, event, self._ctx.ignore
                )
                if holds_back and isinstance(event, Error):
                    raise from_event(event)
                holds_back = False
                # Events other than deltas are large: they repeat the settings, or all the output.
                only_adds = all(unsent["type"].endswith(".delta") for unsent in self._unsent)
                yield await offload(self._flush, size_of(event) if only_adds else charged())

    def _flush(self) -> bytes:
        events = [event for event in self._unsent if event["sequence_number"] > self._sent]
        self._sent, self._unsent = events[-1]["sequence_number"] if events else self._sent, []
        return b"".join([frame(event, event["type"]) for event in events])

    def _error_frames(self, error: GatewayError) -> bytes:
        """Build the frames that end the stream after an error."""
        if self._builder.ended:  # a refusal that came after a keep-alive
            return self._flush()
        # The stream failed, not the response, so this event takes no new sequence number.
        body = error_body(error)
        fields = body["error"] | {"type": "error", "sequence_number": self._sent}
        return frame(fields | body, "error")


async def _with_endings(group: JobGroup, *, aborts: bool) -> AsyncIterator[ServingEvent]:
    """Yield a job's events, including its error and, with `aborts`, its aborted reply."""
    try:
        async for _, event in group:
            yield event
    except GatewayError as error:
        if error.event is None and not (aborts and error.code == "aborted"):
            raise
        yield group.ended[group.ids[0]]


async def _apply_event(
    builder: ResponseEventBuilder,
    stored: StoredResponse,
    event: ServingEvent,
    ignore: Callable[[list[str]], None] | None = None,
) -> list[dict[str, Any]]:
    """Pass an event to the builder, charging its memory. Its warnings go to `ignore`."""
    if ignore and isinstance(event, Delta):
        ignore(event.warnings)
    if isinstance(event, Reply | Error):
        builder.cancelled = await stored.is_cancelled()  # final, now that the job has ended
        return builder.apply(event)
    charge(size := size_of(event))  # the builder keeps the text and the logprobs
    return await offload(lambda: builder.apply(event), size)
