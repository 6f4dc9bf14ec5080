"""Run the async client on a thread of its own, for callers that block."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import CancelledError
from typing import TypeVar

from denoised.client._async_client import AsyncClient
from denoised.client._errors import InvalidRequest

_T = TypeVar("_T")
_CLOSED = "This client is closed."


class Portal:
    """Starts its thread on first use, and again in a forked child, where threads do not live on."""

    def __init__(self, connect: Callable[[], AsyncClient]) -> None:
        self._connect = connect
        self._threads: dict[int, _LoopThread] = {}  # by process id
        self._closed = False

    def call(self, work: Callable[[AsyncClient], Awaitable[_T]]) -> _T:
        if self._closed:
            raise InvalidRequest(_CLOSED)
        thread = self._threads.get(os.getpid())
        if thread is None:
            thread = self._threads.setdefault(os.getpid(), _LoopThread(self._connect()))
            weakref.finalize(self, thread.stop)
        return thread.call(work)

    def iterate(
        self, start: Callable[[AsyncClient], AsyncGenerator[_T, None]]
    ) -> Generator[_T, None, None]:
        items: AsyncGenerator[_T, None] | None = None

        def step(client: AsyncClient) -> Awaitable[_T | None]:
            nonlocal items
            items = items or start(client)
            return anext(items, None)

        while (item := self.call(step)) is not None:
            yield item

    def close(self) -> None:
        self._closed = True
        if thread := self._threads.get(os.getpid()):
            thread.stop()
            thread.join()


class _LoopThread:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="denoised-client", daemon=True)
        self._stopping = asyncio.Event()
        self._stopped = False

    def call(self, work: Callable[[AsyncClient], Awaitable[_T]]) -> _T:
        async def run() -> _T:
            return await work(self._client)

        with self._lock:
            if self._stopped:
                raise InvalidRequest(_CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise InvalidRequest(_CLOSED) from None
        finally:
            future.cancel()  # after Ctrl-C

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not touch its parent's sockets
        with self._lock:
            if self._loop is not None and not self._stopped:
                self._loop.call_soon_threadsafe(self._stopping.set)
            self._stopped = True

    def join(self) -> None:
        if self._loop is not None:
            self._thread.join()

    def _run(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._stopping.wait())
            runner.run(self._client.close())
