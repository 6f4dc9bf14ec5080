"""A repeated read of the server, which may fail or hang without holding up the others."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import structlog

from denoised.client import ServerUnavailable

_OVERDUE_S = 2.0
_UNREAD = ServerUnavailable("It has not been read yet.")

log = structlog.get_logger()


class Poll:
    def __init__(self, subject: str, read: Callable[[], Awaitable[None]]) -> None:
        self.fault: Exception | None = _UNREAD  # of the last read that ended
        self.began_at = -math.inf
        self._subject = subject
        self._read = read
        self._task: asyncio.Task[None] | None = None

    @property
    def is_down(self) -> bool:
        return isinstance(self.fault, ServerUnavailable)

    @property
    def is_current(self) -> bool:
        return self.fault is None and self._task is not None and self._task.done()

    def start(self) -> asyncio.Task[None]:
        """Begin a read, unless one is under way."""
        if self._task is None or self._task.done():
            self.began_at, self._task = time.monotonic(), asyncio.create_task(self._attempt())
        return self._task

    async def run(self) -> None:
        """Also wait for that read, until it is overdue."""
        task = self.start()
        await asyncio.wait([task], timeout=self.began_at + _OVERDUE_S - time.monotonic())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _attempt(self) -> None:
        was_failing = self.fault not in (None, _UNREAD)
        try:
            await self._read()
        except Exception as error:
            self.fault = error
            if not was_failing:
                log.warning("cannot read", subject=self._subject, cause=str(error))
        else:
            self.fault = None
            if was_failing:
                log.info("can read again", subject=self._subject)
