"""Send the new events of all of a worker's jobs to the server, in one write at a time."""

import asyncio
from collections.abc import Callable

from denoised.worker.service.job import Job
from denoised.worker.service.link import Link, to_ms
from denoised.worker.service.settings import WorkerSettings


class Publisher:
    """`on_state` hears how each job stands after its write: ok, abort, lost or ended."""

    def __init__(
        self, settings: WorkerSettings, link: Link, on_state: Callable[[Job, bytes], None]
    ) -> None:
        self._link = link
        self._on_state = on_state
        self._retention = {
            "reply_ttl_ms": to_ms(settings.reply_ttl_s),
            "snapshot_ttl_ms": to_ms(settings.snapshot_ttl_s),
            "max_snapshots": settings.max_snapshots,
        }
        self._unsent: dict[str, Job] = {}
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()

    def add(self, job: Job) -> None:
        self._unsent[job.claim.key] = job
        self._has_unsent.set()
        self._all_sent.clear()

    def discard(self, job: Job) -> None:
        self._unsent.pop(job.claim.key, None)

    async def run(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            jobs, self._unsent = list(self._unsent.values()), {}
            writes = [job.next_write() for job in jobs]
            states = await self._link.run("publish", writes=writes, **self._retention)
            for job, write, state in zip(jobs, writes, states, strict=True):
                self._on_state(job, b"ended" if "status" in write and state != b"lost" else state)
            if not self._unsent:
                self._all_sent.set()

    async def flush(self) -> None:
        await self._all_sent.wait()
