"""Serves /metrics, /livez and /readyz for Prometheus and an orchestrator.

prometheus_client's own server answers every path with the metrics, so its WSGI app runs on wsgiref,
behind our probes.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from socketserver import TCPServer, ThreadingMixIn
from typing import Literal, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import structlog
from prometheus_client import make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from denoised.runtime.gauges import Backlog, queue_gauges
from denoised.runtime.machine import is_allowed_host, is_loopback
from denoised.store.errors import StoreError
from denoised.worker.errors import WorkerFailure
from denoised.worker.service.queue.connection import QueueConnection
from denoised.worker.service.settings import WorkerSettings

log = structlog.get_logger()

_BACKLOG_S = 2.0  # well within a scraper's timeout
_REQUEST_S = 10.0
_T = TypeVar("_T")

State = Literal["starting", "ready", "server down", "draining", "restarting", "failed"]


@dataclass(frozen=True)
class Report:
    """One worker's state and metrics."""

    name: str
    state: State
    metrics: list[Metric] = field(default_factory=list)
    restarts: int = 0


Reports = Callable[[], list[Report]]


def merged_metrics(queue: str, reports: Iterable[Report]) -> list[Metric]:
    """One family for each name, with every worker's samples under its label."""
    merged: dict[str, Metric] = {}
    for report in reports:
        labels = {"queue": queue, "worker": report.name}
        for family in _families(report):
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                into.add_sample(sample.name, labels | sample.labels, sample.value)
    return list(merged.values())


def _families(report: Report) -> Iterator[Metric]:
    ready = int(report.state == "ready")
    yield GaugeMetricFamily("denoised_worker_ready", "1 while the worker takes jobs.", ready)
    yield CounterMetricFamily(
        "denoised_worker_restarts", "Restarts by the supervisor.", report.restarts
    )
    yield from report.metrics


@contextmanager
def serving_probes(
    settings: WorkerSettings, connection: QueueConnection, reports: Reports
) -> Iterator[None]:
    if settings.metrics_port is None:
        if "metrics_host" in settings.model_fields_set:
            log.warning("--metrics-host has no effect without --metrics-port")
        yield
        return
    host, port = settings.metrics_host, settings.metrics_port
    try:
        server = _Server(host, port)
    except (OSError, TypeError, UnicodeError) as error:  # the last two: a host that is no name
        raise WorkerFailure(
            f"Cannot serve metrics on {host}, port {port}: {error}. "
            "Check --metrics-host and --metrics-port."
        ) from None
    with server:
        is_local = is_loopback(str(server.server_address[0]))
        server.set_app(_App(settings.queue, connection, reports, is_local))
        loop = asyncio.get_running_loop()
        loop.add_reader(server, server.handle_request)
        log.info("serving metrics and probes", host=host, port=server.server_address[1])
        try:
            yield
        finally:
            loop.remove_reader(server)


class _App(Collector):
    """The WSGI app. It reads all state on the event loop, so an answer shows that the loop runs."""

    def __init__(
        self, queue: str, connection: QueueConnection, reports: Reports, is_local: bool
    ) -> None:
        self._queue, self._connection, self._reports, self._is_local = (
            queue,
            connection,
            reports,
            is_local,
        )
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        self._metrics_app: WSGIApplication = make_wsgi_app(registry)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        try:
            if path != "/metrics":
                status, text = self._on_loop(self._probe(path))
            elif self._is_local and not is_allowed_host(environ.get("HTTP_HOST", "")):
                status, text = "403 Forbidden", "Host should be an IP address or localhost.\n"
            else:
                return self._metrics_app(environ, start_response)
        except (CancelledError, TimeoutError):
            status, text = "503 Service Unavailable", "The worker is stuck, or is exiting.\n"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [text.encode()]

    def collect(self) -> list[Metric]:
        return self._on_loop(self._metrics())

    def _on_loop(self, work: Coroutine[None, None, _T]) -> _T:
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # the loop has closed
            work.close()
            raise CancelledError from None
        return future.result(_REQUEST_S)

    async def _probe(self, path: str) -> tuple[str, str]:
        if path == "/livez":
            return "200 OK", "alive\n"
        if path == "/readyz":
            reports = self._reports()
            ready = bool(reports) and all(report.state == "ready" for report in reports)
            lines = "".join(f"{report.name}: {report.state}\n" for report in reports)
            return "200 OK" if ready else "503 Service Unavailable", lines
        return "404 Not Found", "This port has /metrics, /livez and /readyz.\n"

    async def _metrics(self) -> list[Metric]:
        return [*await self._backlog(), *merged_metrics(self._queue, self._reports())]

    async def _backlog(self) -> list[Metric]:
        try:
            async with asyncio.timeout(_BACKLOG_S):
                state = await self._connection.store.status()
        except (StoreError, TimeoutError):
            return []  # zeros would tell an autoscaler that there is no work
        oldest_s = state.oldest_wait_ms / 1000
        backlog = Backlog(
            state.waiting, state.held_back, state.running, state.dead, oldest_s, len(state.workers)
        )
        return [*queue_gauges({self._queue: backlog})]


class _Server(ThreadingMixIn, WSGIServer):
    """Each caller has a thread, so that a slow one holds up no job."""

    daemon_threads = True
    request_queue_size = 64
    timeout = 0  # `handle_request` runs on the event loop

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        """Skip HTTPServer's reverse DNS look-up, which would block the event loop."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: object) -> None:
        """A caller has left or timed out. The default prints a traceback into our JSON log."""


class _Handler(WSGIRequestHandler):
    timeout = _REQUEST_S

    def log_message(self, *_: object) -> None:
        pass
