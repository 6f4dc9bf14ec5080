"""The jobs that this worker holds: into the engine, and their events out to the server."""

import asyncio
from collections import deque
from collections.abc import Sequence

import structlog

from denoised.protocol.codec import decode_command
from denoised.protocol.commands import Generate
from denoised.protocol.events import Error, ServingEvent
from denoised.protocol.faults import RecordError
from denoised.protocol.limits import DEPTH_CEILING
from denoised.worker.card import ModelCard
from denoised.worker.errors import JobError
from denoised.worker.messages import Failure, Progress
from denoised.worker.service.child import EngineChild
from denoised.worker.service.claim import Claim
from denoised.worker.service.closing import aborted_reply, refusal
from denoised.worker.service.job import Job
from denoised.worker.service.journal import Journal
from denoised.worker.service.link import Link, to_ms
from denoised.worker.service.meter import Meter
from denoised.worker.service.pipe import AbortJob, DropJob
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.text.frontend import Frontend
from denoised.worker.text.transcript import Transcript, error_event

log = structlog.get_logger()

_SHORT_COMMAND_BYTES = 32_768
_FIRST_CLAIM, _RECENT_PASSES = 4, 8


class Batch:
    def __init__(
        self, settings: WorkerSettings, name: str, card: ModelCard, engine: EngineChild, link: Link
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.changed = asyncio.Event()  # there may be room, or something to claim
        self.meter = Meter()
        self.journal = Journal(settings.queue, name, card)
        self._settings = settings
        self._engine = engine
        self._link = link
        self._frontend = Frontend(card, name)
        self._short: asyncio.Queue[Job] = asyncio.Queue()
        self._long: asyncio.Queue[Job] = asyncio.Queue()
        self._unsent: dict[str, Job] = {}
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        self._engine_full = False
        self._pass_sizes = deque([0], maxlen=_RECENT_PASSES)

    @property
    def load(self) -> int:
        return sum(job.claim.verdict is None for job in self.jobs.values())

    @property
    def room(self) -> int:
        if self._engine_full and self.in_engine:
            return 0
        return max(0, self._settings.max_batch - self.load)

    @property
    def reach(self) -> int:
        """How much of the room to fill now.

        Only a step tells whether jobs fit. So the batch grows by doubling, and leaves most of a
        backlog to other workers if the engine turns out to be full long before `max_batch`.
        """
        return max(0, max(_FIRST_CLAIM, 2 * max(self._pass_sizes)) - self.load)

    @property
    def in_engine(self) -> bool:
        return any(job.transcript for job in self.jobs.values())

    @property
    def has_retried_job(self) -> bool:
        return any(job.claim.retried and not job.claim.verdict for job in self.jobs.values())

    def add(self, claim: Claim) -> None:
        job = Job(claim, self._settings.max_snapshots)
        self.jobs[claim.key] = job
        (self._long if len(claim.data) > _SHORT_COMMAND_BYTES else self._short).put_nowait(job)

    def abort(self, key: str) -> None:
        job = self.jobs.get(key)
        if job is not None and not job.aborting:
            job.aborting = True
            if job.transcript is not None:
                self._engine.send(AbortJob(key))

    def obey(self, job: Job, state: bytes) -> None:
        """Act on what the server says about a job."""
        if state == b"abort":
            self.abort(job.claim.key)
        elif state == b"lost" and self._remove(job):
            self.journal.lost(job.claim)
            self._engine.send(DropJob(job.claim.key))

    async def open_short_jobs(self) -> None:
        """Jobs start in the order of their claims, except that none waits for a huge prompt."""
        while True:
            await self._start(await self._short.get())

    async def open_long_jobs(self) -> None:
        while True:
            await self._start(await self._long.get())

    async def read_engine(self) -> None:
        while True:
            report = await self._engine.report()
            self.meter.add(report)
            self.journal.stepped(report)
            could_take = min(self.room, self.reach)
            self._engine_full = report.waiting > 0
            if report.jobs:
                self._pass_sizes.append(report.jobs)
            if min(self.room, self.reach) > could_take:
                self.changed.set()
            for update in report.updates:
                self._apply(update)
            await asyncio.sleep(0)  # buffered reports would otherwise starve the other tasks

    async def publish(self) -> None:
        """One write at a time, with everything that has come since the last."""
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            jobs, self._unsent = list(self._unsent.values()), {}
            await self._write(jobs)
            if not self._unsent:
                self._all_sent.set()

    async def flush(self) -> None:
        await self._all_sent.wait()

    async def _start(self, job: Job) -> None:
        claim = job.claim
        if claim.verdict not in (None, "aborted"):
            self._emit(job, [refusal(claim)])
            return
        opened = (
            None if claim.verdict or job.aborting else await asyncio.to_thread(self._open, claim)
        )
        if opened is None or job.aborting:
            self._emit(job, [await aborted_reply(claim, self._link)])
        elif isinstance(opened, Error):
            self._emit(job, [opened])
        elif claim.key in self.jobs:
            job.transcript = opened
            self._engine.send(opened.request)
            self._emit(job, opened.opening())
            self.journal.started(claim, opened.request)

    def _open(self, claim: Claim) -> Transcript | Error:
        try:
            # Intake has applied the limits.
            command = decode_command(claim.data, max_bytes=len(claim.data), max_depth=DEPTH_CEILING)
            assert isinstance(command, Generate)
            return self._frontend.open(
                command, key=claim.key, arrived_s=claim.arrived_s, resume=claim.checkpoint
            )
        except RecordError as error:  # it was taken in by a worker of another version
            return error_event(claim.rid, JobError("invalid_request", error.message, error.param))
        except JobError as error:
            return error_event(claim.rid, error)
        except Exception:
            return _internal_error(claim.rid)

    def _apply(self, update: Progress | Failure) -> None:
        job = self.jobs.get(update.key)
        if job is None or job.transcript is None:
            return
        try:
            self._emit(job, job.transcript.apply(update))
        except Exception:
            self._engine.send(DropJob(update.key))
            self._emit(job, [_internal_error(job.claim.rid)])

    def _emit(self, job: Job, events: Sequence[ServingEvent]) -> None:
        if not events or job.claim.key not in self.jobs:
            return
        try:
            job.add(events)
        except (ValueError, TypeError, OverflowError):  # an event that cannot be encoded
            self._engine.send(DropJob(job.claim.key))
            job.add([_internal_error(job.claim.rid)])
        if job.ending is not None:
            job.transcript = None
        self._unsent[job.claim.key] = job
        self._has_unsent.set()
        self._all_sent.clear()

    async def _write(self, jobs: list[Job]) -> None:
        writes = [job.next_write() for job in jobs]
        states = await self._link.run(
            "publish",
            writes=writes,
            reply_ttl_ms=to_ms(self._settings.reply_ttl_s),
            snapshot_ttl_ms=to_ms(self._settings.snapshot_ttl_s),
            max_snapshots=self._settings.max_snapshots,
        )
        for job, write, state in zip(jobs, writes, states, strict=True):
            if "status" in write and state != b"lost":
                self._remove(job)
                self.journal.ended(job.claim, job.ending)
            else:
                self.obey(job, state)

    def _remove(self, job: Job) -> bool:
        self._unsent.pop(job.claim.key, None)
        self.changed.set()
        return self.jobs.pop(job.claim.key, None) is not None


def _internal_error(rid: str) -> Error:
    """A bug that one job has met must not take its batch mates with it."""
    log.exception("job hit a bug", rid=rid)
    return Error(rid=rid, message="The worker failed on this job. Its log has the cause.")
