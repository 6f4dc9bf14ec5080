"""Gives each request its `Call`, and records how it went: headers, a log line and metrics."""

import time

import structlog
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.gateway.web.call import Call

_GONE = 499  # as nginx logs a caller that left before the answer
_BUCKETS_S = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600)

log = structlog.get_logger()


class Ledger:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "denoised_gateway_requests",
            "HTTP requests that have ended.",
            ["route", "status", "error"],
            registry=registry,
        )
        self._seconds = Histogram(
            "denoised_gateway_request_seconds",
            "The time from an HTTP request to the end of its answer.",
            ["route"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["call"], scope["send"] = (call := Call()), send
        began, status = time.monotonic(), _GONE

        async def stamping(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *call.headers()]
            await send(message)

        try:
            await self._app(scope, receive, stamping)
        finally:
            self._record(scope, call, status, time.monotonic() - began)

    def _record(self, scope: Scope, call: Call, status: int, seconds: float) -> None:
        # Never the path as sent: a caller could put a secret in it, or make labels without end.
        route = getattr(scope.get("route"), "path", "")
        self._requests.labels(route, status, call.failure or "").inc()
        self._seconds.labels(route).observe(seconds)
        routine = route == "/health" or (scope["method"] == "GET" and status < 400)
        (log.debug if routine else log.info)(
            "request",
            id=call.id,
            method=scope["method"],
            route=route,
            status=status,
            error=call.failure,
            caller=call.caller.name,
            ms=round(1000 * seconds, 1),
        )
