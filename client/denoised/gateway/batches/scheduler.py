"""Takes the batches that no gateway holds, and removes the files that are due."""

import asyncio
import secrets
import time
from contextlib import suppress
from functools import partial
from typing import Self

import structlog

from denoised.client import DenoisedError
from denoised.client.connection import reconnect_limit
from denoised.gateway.batches.files import Files, all_pages
from denoised.gateway.batches.run import BatchRun, LeaseLost, is_outage
from denoised.gateway.batches.storage import StorageError
from denoised.gateway.core import Gateway
from denoised.gateway.queue import RECONNECT_S, Poller
from denoised.store.files import BatchLease, BatchStore, DueBatch

# Batches that one gateway runs at once. As many again may be winding up after a cancel or expiry.
_MAX_RUNNING, _MAX_RUNNING_PER_TENANT = 64, 8
_POLL_S = 1.0

log = structlog.get_logger()


class BatchScheduler:
    """Works in the background while its `async with` block lasts. It raises CannotStart."""

    def __init__(self, gateway: Gateway) -> None:
        self.files = Files(gateway)
        self.store = BatchStore(gateway.shared.store)
        self._gateway = gateway
        self._call = gateway.shared.call
        self._lease_s = gateway.settings.batch_lease_s
        self._running: dict[str, tuple[DueBatch, asyncio.Task[None]]] = {}
        self._left_until: dict[str, float] = {}  # batches that this gateway could not go on with
        self._taking = Poller("the waiting batches", self._take_due)
        self._sweeping = Poller("the files that are due", self.files.sweep)
        self._has_news = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.create_task(self._poll())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Hand the batches back, so that another gateway goes on at once."""
        self._loop.cancel()
        await self._taking.close()
        await self._sweeping.close()
        tasks = [task for _, task in self._running.values() if task.cancel()]
        await asyncio.gather(self._loop, *tasks, return_exceptions=True)

    def wake(self) -> None:
        """Look for work now, since this gateway has just made some."""
        self._has_news.set()

    async def _poll(self) -> None:
        while True:
            self._has_news.clear()
            self._sweeping.start()
            await asyncio.wait([self._taking.start()])
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._has_news.wait()

    async def _take_due(self) -> None:
        now = time.monotonic()
        self._left_until = {name: at for name, at in self._left_until.items() if at > now}
        async for due in all_pages(lambda offset: self._call(partial(self.store.due, offset))):
            is_left = due.id in self._left_until and due.needs_files
            if due.id not in self._running and not is_left and self._has_room_for(due):
                self._running[due.id] = due, asyncio.create_task(self._take_turn(due))

    def _has_room_for(self, due: DueBatch) -> bool:
        alike = [one for one, _ in self._running.values() if bool(one.stop) == bool(due.stop)]
        own = sum(one.tenant == due.tenant for one in alike)
        # A batch may hold its place for a day, so half of the places are for tenants with none.
        most = _MAX_RUNNING // 2 if own else _MAX_RUNNING
        return len(alike) < most and own < _MAX_RUNNING_PER_TENANT

    async def _take_turn(self, due: DueBatch) -> None:
        try:
            with reconnect_limit(RECONNECT_S):  # the poller's own limit is far shorter
                if due.needs_files and not await self.files.storage.exists(due.input):
                    raise StorageError
                await self._hold(due.id)
        except LeaseLost:
            log.info("batch taken over", batch=due.id)
        except Exception as error:
            # Longer than a poll, so that every other gateway gets its chance.
            self._left_until[due.id] = time.monotonic() + max(self._lease_s, 2 * _POLL_S)
            facts = {"cause": str(error), "exc_info": None if is_outage(error) else error}
            log.warning("batch left to another gateway", batch=due.id, **facts)
        finally:
            del self._running[due.id]
        if due.id not in self._left_until:
            self.wake()

    async def _hold(self, batch_id: str) -> None:
        lease_ms = int(1000 * self._lease_s)
        lease: BatchLease = {"id": batch_id, "lease": secrets.token_hex(8), "lease_ms": lease_ms}
        if not (record := await self._call(partial(self.store.lease, lease))):
            return
        log.info("batch taken", batch=batch_id, tenant=record.tenant)
        try:
            await BatchRun(self._gateway, self.files, lease, record).run()
        finally:
            with suppress(DenoisedError, TimeoutError):  # the lease runs out anyway
                if await self._gateway.call_promptly(partial(self.store.release, lease)):
                    await self.files.discard(batch_id)
