"""A bounded window of jobs in flight, whose outcomes come back in the order of the file."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from denoised.batch.options import BatchError, JobsAborted, RunOptions
from denoised.batch.requests import Fault, JobSpec, RowRequest
from denoised.batch.resume import Checkpoint, ModelGuard, Totals
from denoised.batch.rows import Record
from denoised.batch.threads import in_thread
from denoised.client import (
    AsyncClient,
    AsyncJob,
    DenoisedError,
    InvalidRequest,
    JobFailed,
    JobLost,
    Overloaded,
    Reply,
)
from denoised.client.connection import NEAR_EVICTION
from denoised.client.status import HELD_BACK

_LONGEST_PAUSE_S = 8.0
_LONGEST_WAIT_FOR_ROOM_S = 1.0
_ABORT_WAIT_S = 5.0
_STALL_S = 3.0  # with no row written for this long, we look for the cause
_ROWS_AT_ONCE = 32  # starting more in one turn would hold up the event loop


@dataclass(frozen=True)
class Outcome:
    """How a row ended: a reply for each of its jobs, or a fault."""

    request: RowRequest
    rids: list[str]
    replies: list[Reply]
    fault: Fault | None

    @property
    def cut_by(self) -> str | None:
        """The finish reason, if a limit cut one of its outputs short."""
        reasons = (reply.finish_reason for reply in self.replies)
        return None if self.fault else next(filter(self.request.is_cut, reasons), None)

    def record(self) -> Record:
        """What the output holds for this row."""
        if self.fault:
            return self.request.error_record(self.fault)
        return self.request.reply_record(self.replies)


def rids_of(outcomes: Sequence[Outcome]) -> list[str]:
    return [rid for outcome in outcomes for rid in outcome.rids]


def add_up(before: Totals, outcomes: Sequence[Outcome]) -> Totals:
    replies = [reply for outcome in outcomes for reply in outcome.replies]
    return Totals(
        rows=before.rows + len(outcomes),
        failed=before.failed + sum(outcome.fault is not None for outcome in outcomes),
        tokens=before.tokens + sum(len(reply.token_ids) for reply in replies),
        passes=before.passes + sum(reply.nfe for reply in replies),
        cut=before.cut + sum(outcome.cut_by is not None for outcome in outcomes),
    )


@dataclass(frozen=True)
class _InFlightRow:
    request: RowRequest
    tasks: dict[str, asyncio.Task[Reply | Fault]]  # by id
    size: int

    def outcome(self) -> Outcome:
        ended = [task.result() for task in self.tasks.values()]
        faults = (ending for ending in ended if not isinstance(ending, Reply))
        replies = [ending for ending in ended if isinstance(ending, Reply)]
        return Outcome(self.request, list(self.tasks), replies, next(faults, self.request.fault))


async def abort_quietly(jobs: Collection[AsyncJob]) -> None:
    """Abort jobs while a run stops. An outage of Redis must not hold that up."""
    with suppress(DenoisedError, TimeoutError):
        async with asyncio.timeout(_ABORT_WAIT_S):
            await asyncio.gather(*(job.abort() for job in jobs))


def _slots(request: RowRequest) -> int:
    return max(1, len(request.jobs))


def _size(request: RowRequest) -> int:
    return request.reply_bytes + sum(len(repr(tuple(spec))) for spec in request.jobs)


class InFlightWindow:
    """Submits rows ahead of the output, up to a number of jobs and of bytes.

    `requests` are the rows from the checkpoint's on, and are read on a thread. A row's job ids
    follow from its position, so a resumed run finds the jobs that it left. With no `guard`, rows
    may be answered by any weights.

    With `give_up`, nothing is submitted. A row keeps the endings that an earlier run's jobs have
    reached, and gets that fault otherwise.
    """

    def __init__(
        self,
        client: AsyncClient,
        requests: Iterator[RowRequest],
        state: Checkpoint,
        options: RunOptions,
        *,
        guard: ModelGuard | None = None,
        max_bytes: int = 2**28,
        give_up: Fault | None = None,
    ) -> None:
        self._client, self._requests, self._guard, self._give_up = client, requests, guard, give_up
        self._run_name = state.run
        self._shared_options = options.model_dump(include={"priority", "tenant"}, exclude_none=True)
        self._free_slots, self._free_bytes = options.window, max_bytes
        self._rows: deque[_InFlightRow] = deque()
        self._retry_reasons: dict[str, str] = {}  # by id, for jobs that are not yet queued again
        self._turn = asyncio.Lock()  # held by the job that waits for room in the queue
        self._refusal = ""  # why the queue last had no room
        self._erased: set[str] = set()  # jobs deleted from Redis before their rows were written
        self._unforgotten = state.unforgotten
        self._next_row = state.totals.rows
        self._earlier_reach = state.reach  # rows before it may have jobs of an earlier run

    async def run(
        self,
        commit: Callable[[list[Outcome]], Awaitable[None]],
        pause_s: float,
        on_waiting: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Give all outcomes to `commit`, in order, with at least `pause_s` between its calls.

        Its first call has none: it must record how far the window reaches, before any job starts.
        """
        await self._forget_all(self._unforgotten)
        await commit([])
        await self._fill()
        while self._rows:
            if outcomes := await self._collect():
                await commit(outcomes)
                await self._fill()
                await self._forget_all(rids_of(outcomes))
                await asyncio.sleep(pause_s if self._rows else 0)
            elif cause := await self._unblock():
                on_waiting(cause)

    async def close(self, *, abort: bool) -> None:
        """Stop following the jobs, and perhaps abort the unended. The rest stay for a later run."""
        tasks = {rid: task for row in self._rows for rid, task in row.tasks.items()}
        unended = [rid for rid, task in tasks.items() if task.cancel()]
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        if abort:
            await abort_quietly([self._client.job(rid) for rid in unended])

    async def _fill(self) -> None:
        """Start rows until the window is full, or the input ends."""
        follow = self._run if self._give_up is None else partial(self._salvage, self._give_up)
        while read := await in_thread(self._read_rows):
            for request, size in read:
                tasks, left_over = {}, self._next_row < self._earlier_reach
                for number, spec in enumerate(request.jobs):
                    rid = f"batch-{self._run_name}-{self._next_row}-{number}"
                    tasks[rid] = asyncio.create_task(follow(rid, spec, left_over))
                self._rows.append(_InFlightRow(request, tasks, size))
                self._next_row += 1

    def _read_rows(self) -> list[tuple[RowRequest, int]]:
        """Take room for the next few rows, and return them with their sizes."""
        read: list[tuple[RowRequest, int]] = []
        while (
            len(read) < _ROWS_AT_ONCE
            and min(self._free_slots, self._free_bytes) > 0
            and (request := next(self._requests, None))
        ):
            read.append((request, size := _size(request)))
            self._free_slots -= _slots(request)
            self._free_bytes -= size
        return read

    async def _collect(self) -> list[Outcome]:
        """The leading rows that have ended. Empty if the first does not end soon."""
        if first := self._rows[0].tasks.values():
            await asyncio.wait(first, timeout=_STALL_S)
        outcomes = []
        while self._rows and all(task.done() for task in self._rows[0].tasks.values()):
            try:
                outcomes.append(self._rows[0].outcome())
            except (BatchError, DenoisedError):
                if outcomes:  # these are written first, and the next call raises
                    break
                raise
            row = self._rows.popleft()
            self._free_slots += _slots(row.request)
            self._free_bytes += row.size
            self._erased.difference_update(row.tasks)
        return outcomes

    async def _unblock(self) -> str | None:
        """Make room if Redis is full. Returns why the first row waits, unless it is running."""
        status, queue = await self._client.status(), self._client.queue
        waiting = [rid for rid, task in self._rows[0].tasks.items() if not task.done()]
        reason = next(filter(None, map(self._retry_reasons.get, waiting)), None)
        is_full = NEAR_EVICTION in status.warnings
        if is_full or "maxmemory" in (reason or ""):
            # Later rows' replies may be what fills it. We have them, and a rerun is harmless.
            ended = {rid for row in self._rows for rid, task in row.tasks.items() if task.done()}
            await self._forget_all(ended - self._erased)
            self._erased |= ended
        if reason:
            return f"a row is tried again until it runs. {reason}"
        job = await self._client.job(waiting[0]).info() if waiting else None
        if job and job.waits_for in HELD_BACK and (status.workers or job.waits_for == "paused"):
            return f"a row cannot start, because {HELD_BACK[job.waits_for]}"
        if not status.workers:
            return f"no worker is alive on queue {queue}."
        if job and job.state == "queued":
            return NEAR_EVICTION if is_full else f"other jobs are ahead in queue {queue}."
        return None

    async def _run(self, rid: str, spec: JobSpec, left_over: bool) -> Reply | Fault:
        """Run one job, again if need be. `left_over` says that an earlier run may have sent it."""
        (prompt, options), guard, pause_s = spec, self._guard, 0.25
        options = options | self._shared_options | {"rid": rid, "stream": False}
        adapter = options.get("adapter_id")
        # A guarded run may have stopped over such a job, or aborted it as it stopped.
        is_suspect = left_over and guard is not None
        while True:
            try:
                job = await self.submit(rid, prompt, options)
                reply: Reply = await job.result(timeout=None)
            except InvalidRequest as error:
                return error
            except JobFailed as error:
                if error.code not in ("overloaded", "expired") and not is_suspect:
                    if guard and guard.is_gone(error, adapter):
                        raise BatchError(f"The model has changed. {error}") from None
                    return error
                self._retry_reasons[rid] = str(error)
            except Overloaded as error:
                self._retry_reasons[rid] = str(error)
            except JobLost:
                self._retry_reasons[rid] = "Redis has lost its job."
            else:
                problem = self._reason_to_stop(reply, adapter)
                if problem and not is_suspect:  # a left-over job with one is run again
                    raise problem
                # A fresh reply from another setup goes to the caller, which says what differs.
                if not problem and not (is_suspect and guard and guard.refuses(reply.setup_hash)):
                    return reply
            await self._forget(rid)
            await asyncio.sleep(0 if is_suspect else pause_s)
            is_suspect, pause_s = False, min(2 * pause_s, _LONGEST_PAUSE_S)

    async def submit(self, rid: str, prompt: Any, options: dict[str, Any]) -> AsyncJob:
        """Submit a job. While the queue or the tenant is at a limit, jobs try one at a time."""

        async def attempt() -> AsyncJob | None:
            try:
                job: AsyncJob = await self._client.submit(prompt, **options)
            except Overloaded as error:
                self._retry_reasons[rid] = self._refusal = str(error)
                return None
            return job

        try:
            if not self._turn.locked() and (job := await attempt()):
                return job
            self._retry_reasons[rid], pause_s = self._refusal, 0.02
            async with self._turn:
                while not (job := await attempt()):
                    await asyncio.sleep(pause_s)
                    pause_s = min(2 * pause_s, _LONGEST_WAIT_FOR_ROOM_S)
            return job
        finally:
            self._retry_reasons.pop(rid, None)

    async def _salvage(self, fault: Fault, rid: str, _: JobSpec, left_over: bool) -> Reply | Fault:
        """The ending that an earlier run's job has reached. If there is none, abort the job."""
        if not left_over:
            return fault
        job = self._client.job(rid)
        state = (await job.info()).state
        if state in ("finished", "failed"):
            try:
                return await job.result(timeout=None)
            except JobFailed as error:
                return error
            except JobLost:
                return fault
        if state in ("queued", "running"):
            await job.abort()
            await job.forget(when_ended=True)
        return fault

    def _reason_to_stop(self, reply: Reply, adapter: str | None) -> BatchError | None:
        if reply.finish_reason == "aborted":
            return JobsAborted("The batch's jobs were aborted from elsewhere.")
        message = self._guard and self._guard.other_weights(reply, adapter)
        return BatchError(message) if message else None

    async def _forget_all(self, rids: Iterable[str]) -> None:
        await asyncio.gather(*(self._forget(rid) for rid in rids))

    async def _forget(self, rid: str) -> None:
        with suppress(InvalidRequest):  # it has not ended, so submitting it again finds it
            await self._client.job(rid).forget()
