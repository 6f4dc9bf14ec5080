"""The gateway of `serve`, in a process of its own. Its settings, keys included, come by stdin."""

import errno
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog

from denoised.cli.children import Process, running
from denoised.cli.gateway import PlacedGateway
from denoised.worker.service.logs import configure_logging

log = structlog.get_logger()

_DRAIN_S = 1.0  # the workers have drained by then, so its open requests have little to wait for


@contextmanager
def sidecar(settings: PlacedGateway) -> Iterator[Process]:
    command = [sys.executable, "-P", "-m", "denoised.cli.sidecar"]
    with running(command, grace_s=10, stdin=subprocess.PIPE) as process:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            pickle.dump(settings.model_copy(update={"drain_s": _DRAIN_S}), process.stdin)
        yield process


def _main() -> int:
    from denoised.gateway.errors import CannotStart
    from denoised.gateway.run import run_gateway

    settings: PlacedGateway = pickle.load(sys.stdin.buffer)
    configure_logging(settings.log_level, settings.log_format)
    # Twice: another `serve` may take a port between our look and our bind.
    with suppress(CannotStart):
        run_gateway(_on_free_ports(settings))
        return 0
    try:
        run_gateway(_on_free_ports(settings))
    except CannotStart as error:
        log.error(str(error))
        return 1
    return 0


def _on_free_ports(settings: PlacedGateway) -> PlacedGateway:
    """A default port that is taken gives way to any free one. A chosen port does not."""
    for name in ("port", "grpc_port") if settings.grpc else ("port",):
        port = getattr(settings, name)
        if name not in settings.model_fields_set and _is_taken(settings.host, port):
            log.warning("a default port is taken, so the gateway uses another", **{name: port})
            settings = settings.model_copy(update={name: 0})
    return settings


def _is_taken(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


if __name__ == "__main__":
    sys.exit(_main())
