"""Runs a command with a client, and lets it clean up when a signal interrupts it."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Protocol, TypeVar

import typer

from denoised.cli.errors import UsageError
from denoised.cli.flags import Flags
from denoised.cli.screen import note
from denoised.client import AsyncClient, AsyncJob, DenoisedError
from denoised.client.connection import connection_of, reconnect_limit
from denoised.protocol.records import NAME_RULE, is_name
from denoised.runtime.children import STOP_SIGNALS
from denoised.store.keys import Keys
from denoised.store.settings import ConnectionSettings, QueueSettings

_ABORT_WAIT_S = 5.0
_SILENCE_S = 3.0
_T = TypeVar("_T")

Where = Annotated[ConnectionSettings, Flags()]


class _Closable(Protocol):
    async def close(self) -> None: ...


_Store = TypeVar("_Store", bound=_Closable)


def check_name(name: str, argument: str) -> None:
    if not is_name(name):
        raise UsageError(f"{argument} should be {NAME_RULE}.")


def connect(settings: QueueSettings) -> AsyncClient:
    return AsyncClient(settings.redis_url, settings.queue, key_prefix=settings.key_prefix)


def run_with(settings: QueueSettings, work: Callable[[AsyncClient], Awaitable[_T]]) -> _T:
    """Run `work` with a new client. Ctrl-C, SIGTERM or SIGHUP cancels it and ends the command."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    received: list[int] = []

    async def session() -> _T:
        task = asyncio.current_task()
        assert task is not None

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()

        for number, handler in handlers.items():
            if handler is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        async with connect(settings) as client:
            with explaining_silence(client):
                return await work(client)

    try:
        return asyncio.run(session())
    except asyncio.CancelledError:
        raise typer.Exit(128 + received[0]) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_on_store(
    connection: ConnectionSettings,
    kind: Callable[[str, Keys], _Store],
    work: Callable[[_Store], Awaitable[_T]],
) -> _T:
    """Run `work` once with a store that belongs to no queue. It raises as a client would."""
    settings = connection.located()

    async def with_store(client: AsyncClient) -> _T:
        store = kind(settings.redis_url, settings.keys)
        try:
            with reconnect_limit(0):
                return await connection_of(client).call(lambda: work(store))
        finally:
            await store.close()

    return run_with(settings, with_store)


@contextmanager
def explaining_silence(client: AsyncClient) -> Iterator[None]:
    """Print a note, once for each outage, when Redis leaves the client waiting."""

    async def watch() -> None:
        connection, told = connection_of(client), False
        while True:
            await asyncio.sleep(_SILENCE_S / 6)
            is_silent = connection.silent_s > _SILENCE_S
            if is_silent and not told:
                address = connection.store.address
                note(f"Waiting: Redis at {address} has not answered yet.", "yellow")
            told = is_silent

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()


async def abort_all(jobs: Collection[AsyncJob], wait_s: float = _ABORT_WAIT_S) -> bool:
    """Abort jobs as a command exits, within `wait_s`. False if they may still be running."""
    try:
        async with asyncio.timeout(wait_s):
            await asyncio.gather(*(job.abort() for job in jobs))
    except (DenoisedError, TimeoutError):
        return False
    return True
