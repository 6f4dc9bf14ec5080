"""Messages to and from another process of ours, over a socket pair."""

import asyncio
import pickle
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, Self

from denoised.worker.service.pipe import HEADER, frame


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    @property
    def is_clear(self) -> bool:
        """Whether the socket has taken all that was sent."""
        return not self._writer.is_closing() and not self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        """Nothing happens once the other end has gone."""
        if not self._writer.is_closing():  # uvloop would raise
            self._writer.write(frame(message))

    async def receive(self) -> object:
        """None once the other end has gone."""
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None

    async def close(self) -> None:
        """After all that was sent has left."""
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def abort(self) -> None:
        self._writer.transport.abort()


async def spawn(module: str, **options: Any) -> tuple[asyncio.subprocess.Process, Channel]:
    """Run a module, with the descriptor of its end of the channel as its one argument."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # -P: a file in the working directory must not stand in for one of our imports.
        command = (sys.executable, "-P", "-m", module, str(theirs.fileno()))
        process = await asyncio.create_subprocess_exec(
            *command, pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL, **options
        )
        return process, await Channel.open(ours.dup())


def cause_of_exit(subject: str, code: int) -> str:
    if code == -signal.SIGKILL:
        return f"{subject} was killed (SIGKILL), perhaps because the machine ran out of memory."
    if code < 0:
        return f"{subject} died of signal {-code} ({signal.strsignal(-code)})."
    return f"{subject} failed with exit code {code}. The log above has the cause."
