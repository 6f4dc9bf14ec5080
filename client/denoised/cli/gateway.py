"""The `gateway` command. `serve` runs this module as a child process."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import Flags
from denoised.gateway.settings import GatewaySettings
from denoised.runtime.channel import ChannelClosed
from denoised.runtime.children import connect_to_parent
from denoised.runtime.extras import require_extra
from denoised.runtime.logs import LogFormat, LogLevel, configure_logging, logger
from denoised.store.errors import StoreError

CANNOT_START = 3  # the exit code of the child, as when a port is taken


class GatewayCommandSettings(GatewaySettings):
    log_level: LogLevel = Field(default="info", description="The lowest level to log.")
    log_format: LogFormat = Field(
        default="auto", description="auto is console on a terminal, and JSON otherwise."
    )


def gateway(settings: Annotated[GatewayCommandSettings, Flags()]) -> None:
    """Serve the OpenAI, Diffulex and TGIS APIs.

    One gateway serves every queue that has workers, and any number may run. A request that names
    no model gets that of --queue.
    """
    require_extra("gateway")
    settings = settings.located()
    require_keys_off_loopback(settings)
    _run(settings)


def require_keys_off_loopback(settings: GatewaySettings) -> None:
    """Raise UsageError if others could reach the gateway, and no key has been made for it."""
    from denoised.gateway.auth import has_had_keys

    try:
        if not settings.needs_tenant_keys or asyncio.run(has_had_keys(settings)):
            return
        otherwise = "Keys from `denoised keys create` will do too."
    except StoreError as error:
        otherwise = f"Keys in Redis would do too, but they cannot be read: {error}"
    raise UsageError(
        "--host is not a loopback address, so anyone who reaches it could run jobs. "
        f"Set DENOISED_API_KEY, or give --no-auth. {otherwise}"
    )


def _run(settings: GatewayCommandSettings) -> None:
    from denoised.gateway.errors import CannotStart
    from denoised.gateway.run import run_gateway

    configure_logging(settings.log_level, settings.log_format)
    try:
        run_gateway(settings)
    except CannotStart as error:
        raise CommandError(str(error)) from None


def _run_as_child() -> None:
    """The settings come over the channel, so that no key shows in a command line."""
    parent = connect_to_parent(on_close=lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        _run(parent.receive_one())
    except CommandError as error:
        logger().error(str(error))
        sys.exit(CANNOT_START)


if __name__ == "__main__":
    with suppress(ChannelClosed):
        _run_as_child()
