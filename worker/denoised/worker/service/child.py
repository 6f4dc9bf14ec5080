"""The service's end of the engine process."""

import asyncio
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from denoised.worker.card import ModelCard
from denoised.worker.errors import LoadError
from denoised.worker.messages import Request, StepReport
from denoised.worker.service.errors import EngineFailure
from denoised.worker.service.pipe import AbortJob, DropJob, Load, LoadFailed, frame, read_frame

ENGINE_MODULE = "denoised.worker.engine.process"


class EngineChild:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._unsent: list[object] | None = None

    def send(self, message: Load | Request | AbortJob | DropJob) -> None:
        """The first message of an event loop turn goes at once, and the rest in one frame."""
        if self._unsent is None:
            self._write(frame(message))
            self._unsent = []
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            self._unsent.append(message)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, None
        if messages:
            self._write(frame(messages))  # as one pickle they share the names of their fields

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def load(self, order: Load) -> ModelCard:
        self.send(order)
        answer = await self._receive()
        if isinstance(answer, LoadFailed):
            raise LoadError(answer.message)
        assert isinstance(answer, ModelCard)
        return answer

    async def report(self) -> StepReport:
        report = await self._receive()
        if isinstance(report, LoadFailed):
            raise EngineFailure(report.message)
        assert isinstance(report, StepReport)
        return report

    async def _receive(self) -> object:
        try:
            return await read_frame(self._reader)
        except (asyncio.IncompleteReadError, OSError):
            raise EngineFailure(_obituary(await self._process.wait())) from None


@asynccontextmanager
async def engine_child(module: str) -> AsyncIterator[EngineChild]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: a file in the working directory must not stand in for one of our imports.
        command = (sys.executable, "-P", "-m", module, str(theirs.fileno()))
        process = await asyncio.create_subprocess_exec(
            *command, pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield EngineChild(process, reader, writer)
    finally:
        writer.transport.abort()  # the engine exits when the socket closes
        try:
            await asyncio.wait_for(process.wait(), 2)
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _obituary(code: int) -> str:
    if code == -signal.SIGKILL:
        return "The engine was killed (SIGKILL), perhaps because the machine ran out of memory."
    if code < 0:
        return f"The engine died of signal {-code} ({signal.strsignal(-code)})."
    return f"The engine failed with exit code {code}. The log above has the cause."
