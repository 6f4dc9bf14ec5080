"""The supervisor's end of one worker process."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress

import structlog

from denoised.worker.service.fanout import Share
from denoised.worker.service.pipe import frame
from denoised.worker.service.report import Report
from denoised.worker.service.signals import StopSignals, race
from denoised.worker.service.tether import Farewell, Start, Stop, messages

log = structlog.get_logger()

_MODULE = "denoised.worker.service.supervised"
_GRACE_S = 15.0  # after its drain, for a worker's last writes
_IMPORTS_S = 60  # before its first report, on a busy machine


class Ward:
    def __init__(self, share: Share, engine_module: str) -> None:
        self.report = Report(share.name, "starting")
        self._share = share
        self._start = Start(share.settings, share.name, engine_module)
        self._farewell: Farewell | None = None
        self._silent_s = -_IMPORTS_S

    @property
    def has_joined(self) -> bool:
        return self.report.state != "starting"

    async def run(self, signals: StopSignals) -> Farewell:
        """Run the process to its end, and say why it ended."""
        ours, theirs = socket.socketpair()
        try:
            process = await self._spawn(theirs)
        except OSError as error:  # such as no memory: it must not take the other workers with it
            ours.close()
            return Farewell(f"Its process could not be made: {error}.")
        log.info("worker started", worker=self._share.name, pid=process.pid)
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            writer.write(frame(self._start))
            await race(self._listen(reader, process), self._pass_on(signals, writer), self._watch())
        finally:
            writer.transport.abort()
            # Even after its death: an engine that is stuck would keep the device from the next.
            with suppress(ProcessLookupError, PermissionError):  # the second on macOS, for zombies
                os.killpg(process.pid, signal.SIGKILL)
            code = await process.wait()
        return self._farewell or Farewell(_obituary(code))

    async def _spawn(self, tether: socket.socket) -> asyncio.subprocess.Process:
        with tether:
            # In its own session it misses the terminal's signals, and hears of them from us.
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", _MODULE, str(tether.fileno())),
                pass_fds=[tether.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                env=os.environ | self._share.variables,
                start_new_session=True,
            )

    async def _listen(
        self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process
    ) -> None:
        async for message in messages(reader):
            self._silent_s = 0
            if isinstance(message, Report):
                self.report = message
            elif isinstance(message, Farewell):
                self._farewell = message
        await process.wait()

    async def _pass_on(self, signals: StopSignals, writer: asyncio.StreamWriter) -> None:
        await signals.first.wait()
        writer.write(frame(Stop(now=False)))
        await race(signals.second.wait(), asyncio.sleep(self._share.settings.drain_s))
        writer.write(frame(Stop(now=True)))
        await asyncio.sleep(_GRACE_S)
        log.warning("killing a worker that does not stop", worker=self._share.name)

    async def _watch(self) -> None:
        """A worker watches its engine, and we watch the worker. Our own freeze is not counted."""
        settings = self._share.settings
        while self._silent_s < settings.watchdog_s + settings.lease_s:
            await asyncio.sleep(1)
            self._silent_s += 1
        self._farewell = self._farewell or Farewell("It was silent past its watchdog_s.")


def _obituary(code: int) -> str:
    if code < 0:
        return f"It died of signal {-code} ({signal.strsignal(-code)})."
    return f"It failed with exit code {code}. The log above has the cause."
