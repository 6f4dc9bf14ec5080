"""The ASGI middleware that every HTTP request passes: the access log, then admission."""

import asyncio
import io
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.gateway.core import Gateway
from denoised.gateway.errors import ERROR_GRACE_S, GatewayError, timed_out
from denoised.gateway.memory import COPIES, charge, offload
from denoised.gateway.web.images import take_images
from denoised.gateway.web.request import IDEMPOTENCY_KEY, RequestContext
from denoised.gateway.web.response import HttpError, error_response
from denoised.runtime.machine import is_allowed_host

_PROBES = ("/health", "/live")
# These need no key. They reveal no model or queue, and a browser sends no key for a page.
_PUBLIC_PATHS = (*_PROBES, "/", "/docs", "/openapi.json", "/favicon.ico")
_PUBLIC_FOLDER = "/static/"

_BODY_SILENCE_S = 30.0
_FORM_BYTES = 2**16  # what an upload's body may have besides its file
_DISCONNECTED_DEADLINE = 0.0  # the deadline that a request gets when its caller disconnects

_DISCONNECTED_STATUS = 499  # nginx's status for a caller that disconnected before the response
_BUCKETS_S = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600)


class AccessLog:
    """Creates each `RequestContext`, adds the response headers, and logs and counts the request."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "denoised_gateway_requests",
            "HTTP requests that have ended, by `route`, `status` and `error` code. The "
            "status 499 means that the caller left before the answer began.",
            ["route", "status", "error"],
            registry=registry,
        )
        self._seconds = Histogram(
            "denoised_gateway_request_seconds",
            "The time from an HTTP request to the end of its answer, by `route`.",
            ["route"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["context"], scope["send"] = (ctx := RequestContext()), send
        status = _DISCONNECTED_STATUS

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *ctx.headers()]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            self._record(scope, ctx, status)
            # uvicorn's scope is in a reference cycle, and would keep the body alive.
            ctx.body, ctx.images, ctx.request_field_name = b"", {}, str

    def _record(self, scope: Scope, ctx: RequestContext, status: int) -> None:
        # Use the route's template. The raw path could hold a secret, or make unbounded labels.
        route = getattr(scope.get("route"), "path", "")
        self._requests.labels(route, status, ctx.failure or "").inc()
        self._seconds.labels(route).observe(time.monotonic() - ctx.began_at)
        routine = route == "/health" or (scope["method"] == "GET" and status < 400)
        ctx.log(routine=routine, method=scope["method"], route=route, status=status)


class _Disconnected(Exception):
    pass


class AdmissionMiddleware:
    """Checks a request's host, origin, key and size, and reads its body into its context.

    It cancels the route if the caller disconnects or the deadline passes, and turns exceptions into
    error responses.
    """

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        self._settings = gateway.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._gateway.memory.account():
            await self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        ctx: RequestContext = scope["context"]
        started = False

        async def send_and_note(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        limit_s = self._settings.max_request_s
        try:
            async with asyncio.timeout(limit_s + ERROR_GRACE_S) as limit:
                await self._admit(scope, receive, ctx)
                if _is_upload(scope):  # too large to hold, so its route reads it
                    await self._app(scope, self._upload(scope, receive), send_and_note)
                    return
                watcher = asyncio.create_task(_expire_on_disconnect(receive, limit))
                try:
                    await self._app(scope, _receive_nothing, send_and_note)
                finally:
                    watcher.cancel()
        except _Disconnected:
            pass
        except Exception as error:
            if not started and limit.when() != _DISCONNECTED_DEADLINE:
                fault = ctx.fail(timed_out(limit_s) if limit.expired() else error)
                await error_response(fault, scope["path"])(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, ctx: RequestContext) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        only_reads = scope["method"] in ("GET", "HEAD")
        needs_key = not (only_reads and is_public(path))
        if needs_key:  # first, since it may learn that there are keys
            ctx.caller = await self._gateway.keys.identify(headers.get("authorization"))
        if not (only_reads and path in _PROBES):
            self._check_host(headers)
        if needs_key:
            self._check_origin(headers)
            if IDEMPOTENCY_KEY in headers:  # a route that honours it takes this back
                ctx.ignore([IDEMPOTENCY_KEY])
            if not _is_upload(scope):
                ctx.body, ctx.images = await self._read_body(headers, receive)
            ctx.trace(headers.get("traceparent"))

    def _check_host(self, headers: Headers) -> None:
        """Without keys, only this stops a web site from reaching us by DNS rebinding."""
        host = ",".join(headers.getlist("host"))
        if not (self._gateway.keys.required or is_allowed_host(host, self._settings.allowed_host)):
            raise GatewayError(
                "forbidden",
                "This gateway has no API key, so the Host header should be an IP address, "
                "localhost, or a name in --allowed-host.",
            )

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the response. Without this, any page could run jobs on localhost."""
        origin, allowed = headers.get("origin", "").lower(), self._settings.cors_origin
        if not origin or origin in allowed or "*" in allowed or self._gateway.keys.required:
            return
        if origin.partition("://")[2] != headers["host"].lower():
            raise GatewayError("forbidden", "Pages of this origin may not call (cors_origin).")

    async def _read_body(self, headers: Headers, receive: Receive) -> tuple[bytes, dict[str, str]]:
        """The body, and the images that were taken out of it if it is too large with them."""
        limit, for_images = self._settings.max_body_bytes, self._settings.max_image_bytes
        refusal = (
            f"The body has more than {limit} bytes, the limit (max_body_bytes). "
            f"Only images may add to that, and at most {for_images} bytes (max_image_bytes)."
        )
        receive, buffer = _limited(receive, headers, limit + for_images, refusal), io.BytesIO()
        more = True
        while more:
            message = await receive()
            charge(COPIES * buffer.write(message.get("body", b"")))
            more = message.get("more_body", False)
        if len(body := buffer.getvalue()) <= limit:
            return body, {}
        rest, images = await offload(lambda: take_images(body))
        if len(rest) > limit:
            raise HttpError(413, refusal)
        return rest, images

    def _upload(self, scope: Scope, receive: Receive) -> Receive:
        limit = self._settings.max_file_bytes
        return _limited(receive, Headers(scope=scope), limit + _FORM_BYTES, too_large(limit))


def too_large(max_file_bytes: int) -> str:
    return f"The file has more than {max_file_bytes} bytes, the limit (max_file_bytes)."


def _is_upload(scope: Scope) -> bool:
    return (scope["method"], scope["path"]) == ("POST", "/v1/files")


def _limited(receive: Receive, headers: Headers, max_bytes: int, refusal: str) -> Receive:
    """A `receive` for a body, which raises if that is too large, stalls or is broken off."""
    length, size = headers.get("content-length", ""), 0
    if length.isdecimal() and int(length) > max_bytes:
        raise HttpError(413, refusal)

    async def receive_within_limits() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout(_BODY_SILENCE_S):
                message = await receive()
        except TimeoutError:
            raise HttpError(408, "The body stopped short.", {"connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise _Disconnected
        if (size := size + len(message.get("body", b""))) > max_bytes:
            raise HttpError(413, refusal)
        return message

    return receive_within_limits


def is_public(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith(_PUBLIC_FOLDER)


async def _expire_on_disconnect(receive: Receive, limit: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not limit.expired():
        limit.reschedule(_DISCONNECTED_DEADLINE)


async def _receive_nothing() -> Message:
    """The routes' `receive`. It never returns: the middleware reads bodies and disconnects."""
    return await asyncio.Future[Message]()
