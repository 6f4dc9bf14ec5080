"""The process of a worker that has a supervisor, at the other end of the socket in argv."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

import structlog

from denoised.protocol.outage import ServerFault
from denoised.worker.errors import LoadError
from denoised.worker.service.errors import EngineFailure, WorkerFailure
from denoised.worker.service.life import Life
from denoised.worker.service.link import Link
from denoised.worker.service.logs import configure_logging
from denoised.worker.service.loop import run_loop
from denoised.worker.service.pipe import frame
from denoised.worker.service.signals import StopSignals, race
from denoised.worker.service.tether import Farewell, Start, Stop, messages

_REPORT_S = 1.0


async def main(descriptor: int) -> None:
    signals = StopSignals()
    os.set_inheritable(descriptor, False)  # or our engine would hold it open, and hide our death
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    orders = messages(reader)
    start = await anext(orders, None)
    if not isinstance(start, Start):
        return
    configure_logging(start.settings.log_level, start.settings.log_format)
    structlog.contextvars.bind_contextvars(worker=start.name)
    async with aclosing(Link(start.settings)) as link:
        life = Life(start.settings, start.name, link, start.engine_module)
        living = asyncio.create_task(_live(life, link, signals))
        await race(living, _obey(orders, signals), _report(life, writer))
        last_words = frame(life.reports()[0]) + frame(living.result())
    with suppress(OSError):
        writer.write(last_words)
        writer.close()
        await writer.wait_closed()


async def _live(life: Life, link: Link, signals: StopSignals) -> Farewell:
    try:
        # The supervisor has reached this server, so an outage is one to wait out.
        await race(link.run("status"), signals.first.wait())
        await life.run(signals)
    except (LoadError, ServerFault, WorkerFailure) as error:
        took_shutdown = life.reports()[0].state == "draining" and not signals.first.is_set()
        return Farewell(str(error), took_shutdown, refused=not isinstance(error, EngineFailure))
    if signals.first.is_set():
        return Farewell("A signal stopped it.")
    return Farewell("Its work is done.", retired=True)


async def _obey(orders: AsyncIterator[object], signals: StopSignals) -> None:
    async for order in orders:
        assert isinstance(order, Stop)
        signals.stop(now=order.now)
    signals.stop(now=True)  # the supervisor was killed, and its successor will need the device
    await asyncio.Future()


async def _report(life: Life, writer: asyncio.StreamWriter) -> None:
    while True:
        if not writer.is_closing() and not writer.transport.get_write_buffer_size():
            writer.write(frame(life.reports()[0]))
        pause = asyncio.sleep(_REPORT_S)
        await (pause if life.joined.is_set() else race(pause, life.joined.wait()))


if __name__ == "__main__":
    run_loop(main(int(sys.argv[1])))
