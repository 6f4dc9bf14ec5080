"""Runs a batch's file work off the event loop, which a gateway shares with its callers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

# Few, since each one that parses rows competes with the event loop for the GIL.
_THREADS = ThreadPoolExecutor(4, "denoised-batch")


async def in_thread(work: Callable[[], _T]) -> _T:
    """Run `work` on a thread. A cancelled call waits for it, so that no file is closed under it."""
    queued = _THREADS.submit(work)
    running = asyncio.wrap_future(queued)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        queued.cancel()
        await asyncio.gather(running, return_exceptions=True)
        raise
