"""The commands that run a model: `worker` and `serve`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field

from denoised.cli.flags import Flags, flag_of
from denoised.cli.gateway import CANNOT_START, GatewayCommandSettings, require_keys_off_loopback
from denoised.cli.screen import note
from denoised.runtime.channel import ChannelClosed
from denoised.runtime.children import (
    Child,
    last_log_line,
    uninterrupted,
    unwind_on_signals,
    watching,
)
from denoised.runtime.extras import MissingExtra, require_extra
from denoised.runtime.private_redis import LOG_NAME, private_redis
from denoised.store.settings import ConnectionSettings, private_socket
from denoised.worker.service.settings import WorkerSettings

_GATEWAY_DRAIN_S = 1.0  # the workers have drained by then, so open requests have little to wait for


class WorkerCommandSettings(ConnectionSettings, WorkerSettings):
    pass


class ServeSettings(WorkerCommandSettings, GatewayCommandSettings):
    gateway: bool | None = Field(
        default=None,
        description="Run the gateway. By default it runs if its extra is installed, except in a "
        "--burst.",
    )

    @property
    def gateway_flags(self) -> list[str]:
        """The flags that were given and that only a gateway reads."""
        own = GatewayCommandSettings.model_fields.keys() - WorkerCommandSettings.model_fields.keys()
        return sorted(map(flag_of, own & self.model_fields_set))

    @property
    def needs_gateway(self) -> bool:
        return bool(self.gateway_flags) if self.gateway is None else self.gateway

    @property
    def runs_gateway(self) -> bool:
        return self.needs_gateway or not (self.gateway is False or self.burst)


def worker(settings: Annotated[WorkerCommandSettings, Flags()]) -> None:
    """Run a worker, or one for each GPU. Any number may share a queue."""
    require_extra("worker")
    raise typer.Exit(_run(settings.located()))


def serve(settings: Annotated[ServeSettings, Flags()]) -> None:
    """Run Redis, workers and the gateway together.

    Redis is a private one, unless --redis-url names another.
    """
    require_extra("worker")
    has_gateway = _has_gateway(settings)
    unwind_on_signals()
    with ExitStack() as stack:
        if not settings.has_url:
            settings = settings.private()
            stack.enter_context(_running_redis(settings.data_dir))
            note(f"Started a private Redis at {settings.redis_url}")
        if has_gateway:
            require_keys_off_loopback(settings)
            stack.enter_context(_running_gateway(settings))
        status = _run(settings)
        unwind_on_signals()  # again: the event loop has put back the handlers that end us at once
    raise typer.Exit(status)


def _has_gateway(settings: ServeSettings) -> bool:
    if settings.gateway is False and settings.gateway_flags:
        note(f"The gateway is off, so this has no effect: {', '.join(settings.gateway_flags)}")
    if not settings.runs_gateway:
        return False
    try:
        require_extra("gateway")
    except MissingExtra as error:
        if settings.needs_gateway:
            raise
        advice = f"For them, install the gateway extra:\n  {error.command}"
        note(f"Serving without HTTP and gRPC. {advice}")
        return False
    return True


def _run(settings: WorkerSettings) -> int:
    from denoised.worker.service.run import run_worker  # needs the worker extra

    return run_worker(settings)


@contextmanager
def _running_redis(folder: Path) -> Iterator[None]:
    """If Redis stops, so does the command: nobody would restart it, and the workers would wait."""

    def on_exit(_: int) -> str:
        return f"The private Redis stopped: {last_log_line(folder / LOG_NAME)}"

    with private_redis(private_socket(folder)) as process, watching(process, on_exit):
        yield


@contextmanager
def _running_gateway(settings: ServeSettings) -> Iterator[None]:
    """If the gateway fails, so does the command, unless nobody asked for a gateway."""

    def on_exit(code: int) -> str | None:
        if code == 0:  # a service manager has signalled every process, and the workers now drain
            return None
        cause = f"It died of signal {-code}." if code < 0 else "The log above has the cause."
        # If its port is taken, our callers would reach whoever has it.
        if settings.needs_gateway or code == CANNOT_START:
            return f"The gateway stopped. {cause}"
        note(f"The gateway stopped. {cause} The workers go on without it.", "red")
        return None

    gateway = Child("denoised.cli.gateway", own_session=True)
    try:
        with suppress(ChannelClosed):  # `on_exit` reports its death
            gateway.channel.send(settings.model_copy(update={"drain_s": _GATEWAY_DRAIN_S}))
        with watching(gateway.process, on_exit):
            yield
    finally:
        with uninterrupted():
            gateway.stop(grace_s=10)
