"""Runs a gateway: the HTTP and gRPC listeners on one event loop, until a signal drains them."""

import asyncio
import gc
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from denoised.gateway import tgis
from denoised.gateway.app import build_app
from denoised.gateway.batches.scheduler import BatchScheduler
from denoised.gateway.core import Gateway
from denoised.gateway.errors import ERROR_GRACE_S, CannotStart
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.webhooks import WebhookSender
from denoised.runtime.event_loop import race
from denoised.runtime.logs import relay_logs
from denoised.runtime.machine import is_loopback

_BACKLOG = 4096
_MAX_HEADER_BYTES = 2**16
# While a thread computes, the event loop waits this long for the GIL at every callback.
_SWITCH_S = 0.00025
_IDLE_S = 75  # longer than a balancer's usual 60, or it would reuse a connection as we close it

log = structlog.get_logger()


class _Connection(HttpToolsProtocol):
    """Limits the time and size of a request's headers. uvicorn has no option for either."""

    _header_bytes: int | None = None
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_IDLE_S, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_headers()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        before = self._header_bytes
        super().data_received(data)
        # Count only reads that hold nothing but headers. Others may hold part of a body.
        if before is not None and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The headers have more than {_MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0
        self._timer = self._timer or self.loop.call_later(_IDLE_S, self.transport.close)

    def on_headers_complete(self) -> None:
        self._end_headers()
        super().on_headers_complete()

    def _end_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._header_bytes = self._timer = None


class HttpListener(uvicorn.Server):
    """The HTTP server. The constructor binds its port, and raises CannotStart."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        super().__init__(_config(app, settings))
        relay_logs("uvicorn", "http server", tracebacks=True)
        _allow_many_files()
        self._socket = _bind(settings)
        self.address, self.port = self._socket.getsockname()[:2]
        host = f"[{self.address}]" if ":" in self.address else self.address
        self.url = f"{'https' if settings.tls_cert else 'http'}://{host}:{self.port}"

    def start(self) -> None:
        self._serving = asyncio.create_task(self.serve([self._socket]))

    async def stop(self) -> None:
        """Take no more connections, and wait for the open requests."""
        self.should_exit = True
        await asyncio.shield(self._serving)

    async def cut(self) -> None:
        """Abort the connections that are still open."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self.stop()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them, for gRPC too


def _config(app: ASGIApp, settings: GatewaySettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        http=_Connection,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_S,
    )
    config.load()
    if settings.tls_cert:
        config.ssl = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # With no password at all, OpenSSL would ask for one on the terminal.
            config.ssl.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                cause = "they should be a PEM certificate and its unencrypted PEM key"
            raise CannotStart(f"Cannot use --tls-cert and --tls-key: {cause}.") from None
    return config


def _bind(settings: GatewaySettings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise CannotStart(
            f"Cannot listen on {host}:{port}: {cause}. See --host and --port."
        ) from None
    # Connections inherit these. The last two close one whose caller has vanished or never reads.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        stuck_ms = int(1000 * max(settings.max_request_s, _IDLE_S))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stuck_ms)
    return listener


def _allow_many_files() -> None:
    """Raise the soft limit on open files. The usual 1,024 would limit the open streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**20 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def run_gateway(settings: GatewaySettings) -> None:
    """Serve until SIGTERM or SIGINT. A second signal cuts the drain short. Raises CannotStart."""
    # libuv looks up two host names at a time, so a webhook's dead name server would stall all.
    os.environ.setdefault("UV_THREADPOOL_SIZE", "256")
    uvloop.run(_serve(settings))


async def _serve(settings: GatewaySettings) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async with (
        Gateway(settings) as gateway,
        WebhookSender(settings, gateway.registry),
        BatchScheduler(gateway) as batches,
    ):
        http = HttpListener(build_app(gateway, batches), settings)
        grpc = await tgis.start(gateway, http.address) if settings.grpc else None
        listeners: list[HttpListener | tgis.GrpcListener] = [http, grpc] if grpc else [http]
        http.start()
        _tune_gc()
        sys.setswitchinterval(_SWITCH_S)
        if not is_loopback(http.address) and not gateway.keys.required:
            log.warning("--no-auth: anyone who can reach this address can run jobs")
        log.info("gateway ready", url=http.url, port=http.port, grpc_port=grpc and grpc.port)

        await signals.get()
        log.info("gateway draining", requests=gateway.open_requests)
        gateway.stopping.set()
        stopped = asyncio.gather(*(listener.stop() for listener in listeners))
        await race(asyncio.shield(stopped), signals.get(), asyncio.sleep(settings.drain_s))
        gateway.interrupt()
        await asyncio.wait([stopped], timeout=ERROR_GRACE_S)
        await asyncio.gather(stopped, *(listener.cut() for listener in listeners))
    log.info("gateway stopped")


def _tune_gc() -> None:
    """Make full collections rare: each stalls every stream, by default every few seconds."""
    gc.freeze()
    gc.set_threshold(20_000, 4, 100)
