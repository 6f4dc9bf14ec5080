"""The event loop of a worker's process."""

import gc
from collections.abc import Coroutine

import uvloop


def run_loop(main: Coroutine[object, object, None]) -> None:
    # Jobs make few cycles but many objects, and by default each 700 of those start a collection.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(main)  # its round trips take less CPU than asyncio's
