"""Holds the claimed jobs: sends each to the engine, and its events to the publisher."""

import asyncio
import time
from collections.abc import Sequence
from typing import Literal

from denoised.protocol.commands import Generate
from denoised.protocol.events import Error, ServingEvent
from denoised.runtime.event_loop import race
from denoised.store.types import LeaseState
from denoised.worker.config.card import ModelCard
from denoised.worker.messages import AbortJob, Ack, DropJob, Failure, Progress
from denoised.worker.service.engine_client import EngineClient
from denoised.worker.service.queue.claim import Claim
from denoised.worker.service.queue.connection import QueueConnection
from denoised.worker.service.queue.opening import (
    Opener,
    aborted_reply,
    has_grammar,
    internal_error,
    is_long,
    refusal,
)
from denoised.worker.service.queue.publisher import HeldJob, Publisher
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.service.telemetry.jobs import JobTelemetry
from denoised.worker.service.telemetry.metrics import Meter
from denoised.worker.text.output_processor import OutputProcessor

_FIRST_CLAIM_JOBS = 4
_LONG_OPENERS = 4
_MAX_ENDING_ONLY = 1024  # jobs that only need their ending
_OPENING_S, _APPLYING_S = 0.005, 0.002  # how long each may keep the event loop


class RunningJobs:
    """A job goes through `add`, `_open_job`, `_apply` for each engine update, and `_remove`.

    To open a job is to decode and tokenize it. A job that "only needs its ending" was aborted,
    refused or expired while it waited. It never runs, and takes no slot of `max_batch`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        name: str,
        card: ModelCard,
        engine: EngineClient,
        connection: QueueConnection,
    ) -> None:
        self.jobs: dict[str, HeldJob] = {}  # by `Claim.key`
        self.retried: dict[str, Claim] = {}  # those that run again after losing a worker
        self.reserved_bytes = 0  # of Redis's memory, for their events
        self.changed = asyncio.Event()  # there may be room, or something to claim
        self.meter = Meter(settings.max_batch)
        self.telemetry = JobTelemetry(settings.queue, name, card)
        self.publisher = Publisher(settings, connection, self.apply_state)
        self._settings = settings
        self._engine = engine
        self._connection = connection
        self._opener = Opener(card, name, connection)
        self._ending_only: set[str] = set()  # the jobs that only need their ending
        self._last_attempt: str | None = None
        # Jobs to open. A long one's command was too large to come with its claim.
        self._short: asyncio.Queue[HeldJob] = asyncio.Queue()
        self._long: asyncio.Queue[HeldJob] = asyncio.Queue()
        self._with_grammar: asyncio.Queue[HeldJob] = asyncio.Queue()
        self._engine_full = False

    @property
    def load(self) -> int:
        return len(self.jobs) - len(self._ending_only)

    @property
    def room(self) -> int:
        """Free slots. There are none while writes fail, or a last attempt runs alone."""
        if self.publisher.is_failing or self._last_attempt in self.jobs:
            return 0
        if self._engine_full and self.in_engine:
            return 0
        return max(0, self._settings.max_batch - self.load)

    @property
    def takes_endings(self) -> bool:
        """Whether it has room for jobs that only need their ending."""
        return not self.publisher.is_failing and len(self._ending_only) < _MAX_ENDING_ONLY

    @property
    def max_new(self) -> int:
        """How many more jobs to claim now, if there is room.

        Only a step tells whether jobs fit. So the batch grows by doubling, and leaves most of a
        backlog to other workers if the engine turns out to be full long before `max_batch`.
        """
        return max(0, max(_FIRST_CLAIM_JOBS, 2 * self.meter.largest_pass()) - self.load)

    @property
    def in_engine(self) -> bool:
        return any(job.processor for job in self.jobs.values())

    @property
    def kv_used(self) -> float:
        """The share of the KV cache in use. An idle engine sends no report, so that counts as 0."""
        return self.meter.kv_used if self.in_engine else 0.0

    def add(self, claim: Claim) -> None:
        job = self.jobs[claim.key] = HeldJob(claim)
        self.reserved_bytes += claim.event_bytes
        if claim.end_as:
            self._ending_only.add(claim.key)
        elif claim.retried:
            self.retried[claim.key] = claim
        if claim.is_last_attempt:
            self._last_attempt = claim.key
        (self._long if is_long(claim) else self._short).put_nowait(job)

    def abort(self, key: str) -> None:
        job = self.jobs.get(key)
        if job is not None and not job.aborting:
            job.aborting = True
            if job.processor is not None:
                self._engine.send(AbortJob(key))
            else:
                self._short.put_nowait(job)  # its ending need not wait for a long opening

    def apply_state(self, job: HeldJob, state: LeaseState | Literal["ended"]) -> None:
        """Act on what Redis says about a job."""
        if state == "ended":
            self._remove(job)
            self.telemetry.ended(job.claim, job.ending)
        elif state == "abort":
            self.abort(job.claim.key)
        elif state == "lost" and self._remove(job):
            self.telemetry.lost(job.claim)
            self._engine.send(DropJob(job.claim.key))

    async def open_short_jobs(self) -> None:
        """Open jobs in order. A long command, an image or a grammar goes to `open_long_jobs`."""
        while True:
            job = await self._short.get()
            until = time.monotonic() + _OPENING_S
            await self._open_job(job, may_take_long=False)
            while not self._short.empty() and time.monotonic() < until:
                await self._open_job(self._short.get_nowait(), may_take_long=False)
            await asyncio.sleep(0)

    async def open_long_jobs(self) -> None:
        """Open slow jobs, in two queues, so that a grammar waits for no long command to arrive."""

        async def open_each(jobs: asyncio.Queue[HeldJob]) -> None:
            while True:
                await self._open_job(await jobs.get(), may_take_long=True)
                await self._engine.drain()

        await race(*map(open_each, [self._long, self._with_grammar] * _LONG_OPENERS))

    async def read_engine(self) -> None:
        """Turn each step's report into events, and acknowledge it once there is room for more."""
        while True:
            report = await self._engine.report()
            room_before, max_new_before = self.room, self.max_new
            self.meter.add(report)
            self.telemetry.stepped(report)
            self._engine_full = report.waiting > 0
            # Others leave this worker its share until they hear that it is full.
            room = self.room
            can_take_more = min(room, self.max_new) > min(room_before, max_new_before)
            if can_take_more or (room_before and not room):
                self.changed.set()
            await self._apply_all(report.updates)
            await self.publisher.wait_for_room()
            self._engine.send(Ack())

    async def _apply_all(self, updates: list[Progress | Failure]) -> None:
        """Apply a report, and yield often: an abort needs several turns of the event loop."""
        until = time.monotonic() + _APPLYING_S
        for update in updates:
            self._apply(update)
            if time.monotonic() > until:
                await asyncio.sleep(0)
                until = time.monotonic() + _APPLYING_S
        await asyncio.sleep(0)

    async def _open_job(self, job: HeldJob, *, may_take_long: bool) -> None:
        """Decode and tokenize a job and send it to the engine, or else publish its ending."""
        claim = job.claim
        if not self._is_unfinished(job):
            return
        if claim.end_as not in (None, "aborted"):
            self._emit(job, [refusal(claim)])
            return
        opened: Generate | OutputProcessor | Error | None = None
        if not (claim.end_as or job.aborting):
            if (data := await self._command_of(job)) is None:
                return
            opened = await self._opener.decode(claim, data)
            del data  # it may be megabytes
        if isinstance(opened, Generate):
            if opened.has_images and not may_take_long:  # a tiny file can be slow to decode
                self._long.put_nowait(job)
                return
            if has_grammar(opened) and not may_take_long:
                self._with_grammar.put_nowait(job)
                return
            opened = await self._opener.open(claim, opened)
            if opened is None:  # it was handed to another worker
                self._remove(job)
                return
        if opened is None or job.aborting:
            self._emit(job, [await aborted_reply(claim, self._connection)])
        elif isinstance(opened, Error):
            self._emit(job, [opened])
        elif self._is_unfinished(job):
            job.processor = opened
            self._engine.send(opened.request)
            self._emit(job, opened.opening())
            self.telemetry.started(claim, opened.request)

    async def _command_of(self, job: HeldJob) -> bytes | None:
        """The job's command, fetched if it is long. None if the job has gone meanwhile."""
        if job.claim.data is not None:
            return job.claim.data
        job.fetch = fetch = asyncio.create_task(self._opener.fetch(job.claim))
        try:
            await asyncio.wait([fetch])
        finally:
            job.fetch = None
            fetch.cancel()  # if this task was cancelled
        return None if fetch.cancelled() else fetch.result()

    def _is_unfinished(self, job: HeldJob) -> bool:
        return job.ending is None and job.claim.key in self.jobs

    def _apply(self, update: Progress | Failure) -> None:
        job = self.jobs.get(update.key)
        if job is None or job.processor is None:
            return
        try:
            self._emit(job, job.processor.apply(update))
        except Exception:
            self._emit(job, [internal_error(job.claim.rid)])
        if job.ending is not None and isinstance(update, Progress):
            if update.ending is None:
                self._engine.send(DropJob(update.key))  # it was ended here, as by a stop string
            elif update.ending.reason != "aborted":
                self.meter.add_ending()

    def _emit(self, job: HeldJob, events: Sequence[ServingEvent]) -> None:
        if not events or not self._is_unfinished(job):
            return
        try:
            self.publisher.add(job, events)
        except (ValueError, TypeError, OverflowError):  # an event that cannot be encoded
            self._engine.send(DropJob(job.claim.key))
            self.publisher.add(job, [internal_error(job.claim.rid)])
        if job.ending is not None:
            job.processor = None

    def _remove(self, job: HeldJob) -> bool:
        if job.fetch:
            job.fetch.cancel()
        self.publisher.discard(job)
        self._ending_only.discard(job.claim.key)
        self.changed.set()
        if self.jobs.pop(job.claim.key, None) is None:
            return False
        self.retried.pop(job.claim.key, None)
        self.reserved_bytes -= job.claim.event_bytes
        return True
