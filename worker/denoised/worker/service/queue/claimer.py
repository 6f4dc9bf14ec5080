"""Claims jobs whenever the worker has room, and passes on aborts of the jobs that it holds."""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial
from itertools import count

import structlog

from denoised.store.types import START, ClaimRequest, ClaimResult, IntakeBatch
from denoised.worker.config.card import ModelCard
from denoised.worker.service.queue.claim import job_key, parse_claims
from denoised.worker.service.queue.connection import QueueConnection, to_ms
from denoised.worker.service.queue.routing import fixed_settings, profile_of
from denoised.worker.service.queue.running import RunningJobs
from denoised.worker.service.settings import WorkerSettings

log = structlog.get_logger()

# How long jobs are left for less loaded workers, whose engines may be stuck, and how often this
# worker checks meanwhile whether they have died or filled up.
_HOLD_BACK_S, _RECHECK_S = 3.0, 0.1
# With no job waiting, a claim only reports this worker's load, so it is put off by this long.
_IDLE_DELAY_S = 0.02


class Claimer:
    def __init__(
        self,
        settings: WorkerSettings,
        name: str,
        card: ModelCard,
        connection: QueueConnection,
        running: RunningJobs,
    ) -> None:
        self.draining = False
        self._settings = settings
        self._name = name
        self._profile = profile_of(card)
        self._fixed_settings = fixed_settings(card)
        self._connection = connection
        self._running = running
        self._claim_tokens = (f"{connection.worker_id}/{number}" for number in count())
        self._claiming = asyncio.Lock()
        self._has_work = asyncio.Event()  # there may be something to claim
        self._aborts: list[str] = []  # keys of aborted jobs whose claim has not come back yet
        self._held_back_since: float | None = None  # leaving jobs for less loaded workers

    @property
    def room(self) -> int:
        return 0 if self.draining else self._running.room

    def drain(self) -> None:
        self.draining = True
        self._wake_up()

    async def run(self) -> None:
        """Claim until the worker holds no job and will take no more."""
        while True:
            self._running.changed.clear()
            self._has_work.clear()
            open_jobs = await self._claim()
            done = self.draining or (self._settings.burst and not open_jobs)
            if done and not self._running.jobs:
                return
            await self._pause()

    async def take_in(self, intake: IntakeBatch) -> bool:
        """Apply new commands and claim in one round trip. False if it cannot claim now."""
        if self._claiming.locked() or not self.room or self._settings.burst:
            return False
        await self._claim(intake)
        if self._held_back_since is not None or self.draining:
            self._wake_up()
        return True

    async def listen(self) -> None:
        """Follow the wake stream, which announces new work and aborts of running jobs."""
        wake, cursor = self._connection.keys.wake, START
        while True:
            found = await self._connection.retry(
                partial(self._connection.store.read, {wake: cursor}, 1000)
            )
            for entry in found.get(wake, []):
                cursor = entry.id
                self._on_wake(entry.fields)

    def _on_wake(self, wake: dict[bytes, bytes]) -> None:
        if wake[b"kind"] == b"abort":
            token = wake[b"claim"].decode()
            if not token.startswith(self._connection.worker_id):
                return
            key = job_key(wake[b"rid"].decode(), token)
            if key in self._running.jobs:
                self._running.abort(key)
                return
            self._aborts.append(key)
        elif wake[b"kind"] == b"work" and not self.room:
            self._has_work.set()
            return
        self._wake_up()

    def _wake_up(self) -> None:
        self._has_work.set()
        self._running.changed.set()

    async def _pause(self) -> None:
        # The timer is for what no wake announces: jobs that expire, and a burst's end.
        pause_s = self._settings.beat_s if self._held_back_since is None else _RECHECK_S
        await _wait(self._running.changed, pause_s)
        await _wait(self._has_work, _IDLE_DELAY_S)

    async def _claim(self, intake: IntakeBatch | None = None) -> int:
        """Claim once. With `burst`, returns how many jobs the whole queue has open."""
        token, tries = next(self._claim_tokens), count()

        def attempt() -> Awaitable[ClaimResult]:
            return self._connection.store.claim(
                self._request(token, intake, repeated=next(tries) > 0)
            )

        async with self._claiming:
            result = await self._connection.retry(attempt)
        if result.waiting:
            self._has_work.set()
        for claim in parse_claims(token, result):
            self._running.add(claim)
        # An abort can arrive before the reply to the claim that it belongs to.
        while self._aborts:
            self._running.abort(self._aborts.pop())
        if result.took_shutdown and not self.draining:
            log.info("draining", cause="shutdown command", jobs=self._running.load)
            self.draining = True
        since = self._held_back_since
        self._held_back_since = (since or time.monotonic()) if result.held_back else None
        return result.open_jobs

    def _request(self, token: str, intake: IntakeBatch | None, *, repeated: bool) -> ClaimRequest:
        running, room, since = self._running, self.room, self._held_back_since
        retried = running.retried.values()
        return {
            "worker": self._connection.worker_id,
            "name": self._name,
            "profile": self._profile,
            "settings": self._fixed_settings,
            "claim": token,
            "repeated": repeated,
            "intake": intake,
            "lease_ms": to_ms(self._settings.lease_s),
            "max_attempts": self._settings.max_attempts,
            "load": running.load,
            "room": room,
            "max_new": running.max_new,
            "reserved": running.reserved_bytes,
            "retried": len(retried),
            "max_retried": min((claim.max_retried for claim in retried), default=room),
            "takes_endings": running.takes_endings,
            "draining": self.draining,
            "greedy": since is not None and time.monotonic() - since >= _HOLD_BACK_S,
            "burst": self._settings.burst,
        }


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    if event.is_set():
        return
    timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
