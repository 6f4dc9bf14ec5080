"""Sending responses: JSON, OpenAI-style errors, and streams of server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from denoised.gateway.errors import Code, GatewayError, TenantAtLimit
from denoised.gateway.memory import is_in_thread, offload

# The most that one call encodes, since it holds the GIL.
_SLICE_CHARS, _SLICE_NUMBERS, _SLICE_OBJECTS = 2**17, 2**14, 32

# ASCII only, because some SSE clients also break lines at U+0085 and U+2028.
_to_json = partial(to_json, ensure_ascii=True, inf_nan_mode="null")

PIECE_BYTES = 2**18  # the most in one write to the socket
NO_STORE = {"cache-control": "no-store"}

_STATUS: dict[Code, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unsupported": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "adapter_not_found": 404,
    "not_found": 404,
    "conflict": 409,
    "overloaded": 429,
    "internal": 500,
    "aborted": 500,
    "expired": 503,
    "weights_changed": 503,
    "unavailable": 503,
    "timeout": 504,
}
RESPONSE_HEADERS = {
    "x-request-id": "The request's id, which the gateway's log also has.",
    "x-ignored-params": "The request's fields that had no effect, if there were any.",
    "retry-after": "With 429 and 503: the seconds to wait before trying again.",
    "x-should-retry": "With 409, 500 and 504: `false`, so that OpenAI's SDK does not retry.",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
    # OpenAI's SDK would retry these twice, and a job that crashes a worker would crash more.
    409: {"x-should-retry": "false"},
    500: {"x-should-retry": "false"},
    504: {"x-should-retry": "false"},
}
# Clients recognize a context overflow by its wording: LiteLLM by the first six words, and LangChain
# by the code or, in a stream, by "exceeds the context window".
_OVERFLOW = (
    "This model's maximum context length is too short: "
    "the input exceeds the context window (context_length_exceeded). "
)

DONE = b"data: [DONE]\n\n"
# No blank line follows: that would make a frame without data, on which OpenAI's SDK raises.
_KEEP_ALIVE_COMMENT = b": keep-alive\n"

_BODY = "http.response.body"
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class JsonResponse(JSONResponse):
    """A JSON response that may hold a `JsonArray`, and is sent in pieces."""

    def render(self, content: Any) -> bytes:
        return dumps(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        await send_body(send, bytes(self.body), more=False)


async def json_response(
    make: Callable[[], object], headers: dict[str, str] | None = None
) -> JsonResponse:
    """Build and encode a response body, on a thread if the request is large."""
    return await offload(lambda: JsonResponse(make(), headers=headers))


async def send_body(send: Send, data: bytes, *, more: bool) -> None:
    """Send a body in pieces, or uvicorn would block the loop to copy and encrypt all of it."""
    for start in range(0, len(data) or 1, PIECE_BYTES):
        if start:
            await asyncio.sleep(0)
        end = start + PIECE_BYTES
        piece = {"body": data[start:end], "more_body": more or end < len(data)}
        await send({"type": "http.response.body", **piece})


class HttpError(GatewayError):
    """An invalid request that has a more specific HTTP status than 400."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__("invalid_request", message)
        self.status = status
        self.headers = headers or {}


class ErrorInfo(BaseModel):
    message: str = Field(description="What went wrong, for a person to read.")
    type: str = Field(description="`invalid_request_error`, `rate_limit_error` or `server_error`.")
    param: str | None = Field(description="The request's field that is at fault, if one is.")
    code: Code = Field(description="The cause, for a program to test.")


class ErrorResponse(BaseModel):
    error: ErrorInfo = Field(description="Why the request failed.")
    detail: str = Field(default="", description="The message again. Only `/generate` sends it.")


def response_docs(model: object, *, streams: bool = False) -> dict[int | str, dict[str, Any]]:
    """Build a route's `responses` argument, for the OpenAPI document."""
    success = {"model": model, "headers": _header_docs("x-request-id", "x-ignored-params")}
    if streams:
        success["description"] = "One JSON object or, with `stream`, server-sent events."
        success["content"] = {"text/event-stream": {}}
    headers = _header_docs("x-request-id", "retry-after", "x-should-retry")
    failure = {"model": ErrorResponse, "headers": headers}
    return {
        200: success,
        "4XX": failure | {"description": "The request is refused."},
        "5XX": failure | {"description": "No answer can be given now."},
    }


def _header_docs(*names: str) -> dict[str, Any]:
    return {
        name: {"description": RESPONSE_HEADERS[name], "schema": {"type": "string"}}
        for name in names
    }


def status_of(error: GatewayError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUS[error.code]


def error_body(error: GatewayError) -> dict[str, Any]:
    """Build the body of an OpenAI-style error."""
    status = status_of(error)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    message = (
        _OVERFLOW + error.message if error.code == "context_length_exceeded" else error.message
    )
    fields = {"message": message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def error_response(error: GatewayError, path: str) -> Response:
    body = error_body(error)
    if path == "/generate":
        body["detail"] = error.message  # where Diffulex's clients look
    status = status_of(error)
    if isinstance(error, HttpError | TenantAtLimit):
        return JsonResponse(body, status, error.headers)
    return JsonResponse(body, status, _HEADERS.get(status))


def frame(data: object, event: str | None = None) -> bytes:
    """Encode one server-sent event."""
    head = f"event: {event}\n".encode() if event else b""
    return b"".join((head, b"data: ", dumps(data), b"\n\n"))


def error_frames(error: GatewayError) -> bytes:
    return frame(error_body(error)) + DONE


class EventStream(Response):
    """Streams the server-sent events that `frames` yields, with keep-alives while it is silent.

    The status line is held back until the first frame, even an empty one, or the first keep-alive.
    An exception before that becomes an ordinary error response. After it, the stream ends with the
    frames from `on_error`.
    """

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        keep_alive_s: float,
        *,
        keep_alive: Callable[[], bytes] = lambda: _KEEP_ALIVE_COMMENT,
        on_error: Callable[[GatewayError], bytes] = error_frames,
    ) -> None:
        super().__init__()
        self._frames = frames
        self._keep_alive_s = keep_alive_s
        self._keep_alive = keep_alive
        self._on_error = on_error
        self._started = False
        self._sent_at = time.monotonic()
        self._write_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Use a separate task, or every event would resume the coroutines of all the middleware.
        await asyncio.create_task(self._stream(scope, send))

    async def _stream(self, scope: Scope, send: Send) -> None:
        keep_alives, last = asyncio.create_task(self._send_keep_alives(send)), b""
        direct: Send = scope["send"]  # uvicorn's own: middleware needs only the status line
        try:
            async with aclosing(self._frames) as frames:
                async for data in frames:
                    if not self._started or self._write_lock.locked() or len(data) > PIECE_BYTES:
                        await self._write(send, data)
                    elif data:
                        await direct({"type": _BODY, "body": data, "more_body": True})
                        self._sent_at = time.monotonic()
        except Exception as error:
            if not self._started:
                raise
            last = self._on_error(scope["context"].fail(error))
        finally:
            keep_alives.cancel()
        await self._write(send, last, more=False)

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            if (left_s := self._sent_at + self._keep_alive_s - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            else:
                await self._write(send, self._keep_alive())
                self._sent_at = time.monotonic()

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        async with self._write_lock:
            if not self._started:
                await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                self._started = True
            if data or not more:
                await send_body(send, data, more=more)
                self._sent_at = time.monotonic()


class JsonArray:
    """A list that stores its items already encoded as JSON, in a tenth of the memory."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._runs: list[bytes] = []
        items = iter(items)
        while some := list(islice(items, _SLICE_OBJECTS)):
            self.add(some)

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, items: list[Any]) -> int:
        """Append a short list's items. Returns the bytes that they take."""
        if run := _to_json(items)[1:-1]:
            self._runs.append(run)
        return len(run)

    def extend(self, other: "JsonArray") -> None:
        self._runs += other._runs

    def copy(self) -> "JsonArray":
        copy = JsonArray()
        copy.extend(self)
        return copy

    def pieces(self) -> Iterator[bytes]:
        return _enclosed(b"[", ([run] for run in self._runs), b"]")


def dumps(value: object) -> bytes:
    """Encode JSON. On a worker thread it encodes in slices, so that the event loop gets the GIL."""
    if is_in_thread.get():
        return b"".join(_pieces(value))
    return _to_json(value, fallback=_as_list)


def sorted_pieces(value: object) -> Iterator[str]:
    """Yield `json.dumps(value, sort_keys=True, default=repr)` in slices, for a command's digest."""
    if isinstance(value, dict):
        yield "{"
        for index, name in enumerate(sorted(value)):
            yield ", " if index else ""
            yield from sorted_pieces(name)
            yield ": "
            yield from sorted_pieces(value[name])
        yield "}"
    elif isinstance(value, list) and not _is_ids(value):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from sorted_pieces(item)
        yield "]"
    elif isinstance(value, str | list):
        is_text = isinstance(value, str)
        step = _SLICE_CHARS if is_text else _SLICE_NUMBERS
        yield '"' if is_text else "["
        for start in range(0, len(value), step):
            yield ", " if start and not is_text else ""
            yield json.dumps(value[start : start + step])[1:-1]
        yield '"' if is_text else "]"
    else:
        yield json.dumps(value, default=repr)


def _is_ids(items: list[Any]) -> bool:
    return all(type(item) is int for item in items)


def _as_list(array: JsonArray) -> Any:
    return from_json(b"".join(array.pieces()))


def _pieces(value: object) -> Iterable[bytes]:
    if isinstance(value, JsonArray):
        return value.pieces()
    if isinstance(value, dict):
        return _enclosed(b"{", (_member(*member) for member in value.items()), b"}")
    if isinstance(value, list) and _is_ids(value):
        return _enclosed(b"[", ([run] for run in _runs(value, _SLICE_NUMBERS)), b"]")
    if isinstance(value, list):
        return _enclosed(b"[", map(_pieces, value), b"]")
    if isinstance(value, str) and len(value) > _SLICE_CHARS:
        return [b'"', *_runs(value, _SLICE_CHARS), b'"']
    return [_to_json(value)]


def _runs(value: str | list[int], step: int) -> Iterator[bytes]:
    """Yield the JSON of each slice, without its quotes or brackets."""
    return (_to_json(value[start : start + step])[1:-1] for start in range(0, len(value), step))


def _member(name: str, value: object) -> Iterator[bytes]:
    yield from _pieces(name)
    yield b":"
    yield from _pieces(value)


def _enclosed(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for index, pieces in enumerate(items):
        if index:
            yield b","
        yield from pieces
    yield closing
