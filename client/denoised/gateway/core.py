"""Submits, follows and cleans up a request's jobs. Every API uses it, over HTTP or gRPC."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

import structlog

from denoised.client import DenoisedError, Reply
from denoised.client.connection import Connection
from denoised.client.status import HELD_BACK
from denoised.gateway.auth import ApiKeys
from denoised.gateway.caller import Caller
from denoised.gateway.errors import GatewayError, TooManyRequests, no_worker, timed_out, translate
from denoised.gateway.group import JobGroup, JobRequest
from denoised.gateway.limits import check_bounds
from denoised.gateway.memory import MemoryBudget, charged, offload
from denoised.gateway.queue import RECONNECT_S, Queue, promptly
from denoised.gateway.registry import Model, ModelRegistry
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tenants import LimitsReader, TenantLimits

_SETTLE_S = 1.0
_DEADLINE_CHECK_S = 0.25
_CLEANUP_S = 5.0
_EXPLAIN_S = 0.2  # how long a request that has timed out waits to be told why

log = structlog.get_logger()
_T = TypeVar("_T")


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.keys = ApiKeys(settings)
        self.registry = ModelRegistry(settings)
        in_no_queue = settings.model_copy(update={"queue": settings.keys.shared.queue})
        self.shared = Connection(in_no_queue, RECONNECT_S)  # for files, batches and the like
        self.memory = MemoryBudget(settings.max_buffer_bytes)
        self.stopping = asyncio.Event()  # set when the drain begins
        self._limits = LimitsReader(settings)
        self._groups: set[JobGroup] = set()
        self._maybe_unstarted: set[JobGroup] = set()
        self._loops: list[asyncio.Task[None]] = []
        self._background: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self.keys.read()
        loops = (self.registry.watch(), self.keys.watch(), self._enforce_deadlines())
        self._loops = [*map(asyncio.create_task, loops)]
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=_CLEANUP_S)
        tasks = [*self._loops, *self._background]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.registry.close()
        await self.shared.close()
        await self.keys.close()
        await self._limits.close()

    @property
    def open_requests(self) -> int:
        return len(self._groups)

    async def call_promptly(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Make an idempotent call to the shared keys, which does not wait out an outage."""
        return await promptly(self.shared.call(attempt))

    async def limits(self, tenant: str, queue: Queue | None = None) -> TenantLimits:
        """A tenant's limits as they are now. Its models need no `queue`. Raises GatewayError."""
        return await self._limits.read(tenant, queue.name if queue else None)

    async def find(self, caller: Caller, name: str | None, *, may_wait: bool = False) -> Model:
        """Route a request to a model that the caller's tenant may use. Raises GatewayError."""
        limits = await self.limits(caller.tenant)
        if name:
            limits.check_model(name)
        try:
            model = await self.registry.find(name, may_wait=may_wait)
        except GatewayError as error:
            if error.param == "model" and limits.settings.models is not None:
                # The registry's message lists models that are not this tenant's to see.
                cause = f"{name} is not being served" if name else "Name a model"
                error = GatewayError(error.code, f"{cause}. {limits.choices}", "model")
            raise error from None
        limits.check_model(model.name)
        return model

    async def default_priority(self, caller: Caller, model: Model) -> int:
        """The priority of a request that names none, and has found its model."""
        limits = await self._limits.read(caller.tenant, model.queue.name, again=True)
        return limits.default_priority

    @asynccontextmanager
    async def run(
        self,
        model: Model,
        caller: Caller,
        job_requests: Sequence[JobRequest],
        *,
        keep: bool = False,
    ) -> AsyncIterator[JobGroup]:
        """Submit jobs and follow them. Leaving, however that comes about, aborts the unfinished.

        The jobs are then erased from Redis, each as it ends, unless `keep`.
        """
        job_requests = await self.admit(model, caller, job_requests)
        check = partial(check_bounds, job_requests, model.info, self.settings.max_body_bytes)
        await offload(check, charged() * len(job_requests))
        async with self._open_group(model.queue, _ids(job_requests)) as group:
            await self._send(model.queue, job_requests)
            self._maybe_unstarted.add(group)
            try:
                yield group
            finally:
                self._maybe_unstarted.discard(group)
                self.spawn(_clean_up(group, forget=not (keep or self.settings.keep_replies)))

    async def submit(self, model: Model, caller: Caller, job_request: JobRequest) -> None:
        """Submit a job that outlives its request. Raises GatewayError."""
        await self._send(model.queue, await self.admit(model, caller, [job_request]))

    @asynccontextmanager
    async def follow(self, queue: Queue, rid: str) -> AsyncIterator[JobGroup]:
        """Follow a job from its start. Leaving does nothing to it."""
        async with self._open_group(queue, [rid]) as group:
            yield group

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start work that outlives a cancelled request. The gateway waits for it as it stops."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def interrupt(self) -> None:
        """Fail the requests that the drain has not finished, so that each gets a proper ending."""
        for group in self._groups:
            group.fail(GatewayError("unavailable", "The gateway is stopping. Try again."))

    async def admit(
        self, model: Model, caller: Caller, job_requests: Sequence[JobRequest]
    ) -> list[JobRequest]:
        """Give the jobs their model and caller, and check them against the tenant's limits."""
        limits = await self._limits.read(caller.tenant, model.queue.name, again=True)
        limits.check_count(len(job_requests))
        job_requests = [
            with_caller(job_request.on(model.info.name, model.adapter), caller)
            for job_request in job_requests
        ]
        for options in (job_request.options for job_request in job_requests):
            priority = options.setdefault("priority", limits.default_priority)
            limits.check(options.get("adapter_id") or model.name, priority)
        return job_requests

    @asynccontextmanager
    async def _open_group(self, queue: Queue, ids: list[str]) -> AsyncIterator[JobGroup]:
        if len(self._groups) >= (limit := self.settings.max_requests):
            message = f"This gateway has {limit} open requests, the limit (max_requests)."
            raise TooManyRequests("overloaded", message)
        group = JobGroup(queue, ids)
        self._groups.add(group)
        try:
            yield group
        finally:
            self._groups.discard(group)
            await group.close()

    async def _send(self, queue: Queue, job_requests: Sequence[JobRequest]) -> None:
        """Submit all of the jobs, or abort those that may have arrived."""
        tried: list[str] = []

        async def send() -> None:
            # In turn, so that other callers are served between them and a refusal stops the rest.
            for rid, job_request in zip(_ids(job_requests), job_requests, strict=True):
                # The first job answers for all, so a tenant's limit refuses a request whole.
                room, admitted = len(job_requests) - len(tried), bool(tried)
                tried.append(rid)
                submission = await offload(job_request.submission)
                await queue.submit(submission, room=room, admitted=admitted)

        async def undo() -> None:
            # An abort that overtook its job would miss it.
            (error,) = await asyncio.gather(sending, return_exceptions=True)
            code = translate(error).code if isinstance(error, Exception) else None
            await _abort(queue, tried if code in (None, "unavailable") else tried[:-1])
            if code == "unavailable":  # a Redis that hung reads its connections in any order
                await asyncio.sleep(_SETTLE_S)
                await _abort(queue, tried[-1:])
            if not self.settings.keep_replies:
                await _forget(queue, tried)

        sending = self.spawn(send())
        try:
            await asyncio.wait([sending])
            sending.result()
        except BaseException as error:
            self.spawn(undo())
            if isinstance(error, Exception):
                raise translate(error) from None
            raise

    async def _enforce_deadlines(self) -> None:
        """Fail the requests that are past `max_request_s`, or whose queue has no worker."""
        limit_s, wait_s = self.settings.max_request_s, self.settings.worker_wait_s
        while True:
            await asyncio.sleep(_DEADLINE_CHECK_S)
            now = time.monotonic()
            for group in self._groups:
                queue, open_s = group.queue, now - group.opened_at
                if open_s > limit_s:
                    self.spawn(_time_out(group, limit_s))
                elif queue.is_silent and min(queue.silent_s, open_s) > wait_s:
                    message = f"No worker has run for {wait_s:g} s, the limit (worker_wait_s)."
                    group.fail(GatewayError("unavailable", message))
            for group in [group for group in self._maybe_unstarted if group.queue.is_silent]:
                self._maybe_unstarted.remove(group)
                self.spawn(_refuse_unless_started(group))


async def _clean_up(group: JobGroup, *, forget: bool) -> None:
    """Abort the jobs that have not ended. With `forget`, erase the jobs too."""
    await _abort(group.queue, [rid for rid in group.ids if rid not in group.ended])
    if forget:
        codes = {rid: end.code for rid, end in group.ended.items() if not isinstance(end, Reply)}
        # A refusal holds no output, and stays for the operator to look up.
        failed = {rid for rid, code in codes.items() if code in ("internal", "weights_changed")}
        await _forget(group.queue, [*(set(group.ids) - codes.keys() | failed)], failed)


async def _forget(queue: Queue, ids: Sequence[str], failed: Container[str] = ()) -> None:
    """Erase each job as it ends. The operator keeps the dead letters of the `failed`."""
    erase = partial(queue.connection.forget, when_ended=True)
    with suppress(DenoisedError):  # they expire anyway
        await asyncio.gather(*(erase(rid, keep_letters=rid in failed) for rid in ids))


async def _abort(queue: Queue, ids: Sequence[str]) -> None:
    try:  # the client sends concurrent calls as one
        await asyncio.gather(*(queue.connection.abort(rid) for rid in ids))
    except DenoisedError as error:
        log.warning("cannot abort jobs", queue=queue.name, jobs=len(ids), cause=str(error))


async def _time_out(group: JobGroup, limit_s: float) -> None:
    """Fail a request. If its tenant's limit has held it back, say so."""
    cause = None
    if unended := [rid for rid in group.ids if rid not in group.ended]:
        with suppress(DenoisedError, TimeoutError):
            async with asyncio.timeout(_EXPLAIN_S):
                cause = HELD_BACK.get((await group.queue.connection.inspect(unended[-1])).waits_for)
    group.fail(timed_out(limit_s, cause))


async def _refuse_unless_started(group: JobGroup) -> None:
    """Fail a request on a queue with no worker, if none of its jobs has started.

    Its caller loses nothing by asking again, and could be served elsewhere meanwhile.
    """
    with suppress(DenoisedError):  # worker_wait_s still holds
        jobs = await asyncio.gather(*(group.queue.connection.inspect(rid) for rid in group.ids))
        if all(job.state == "queued" and not job.attempt for job in jobs):
            group.fail(no_worker())


def with_caller(job_request: JobRequest, caller: Caller) -> JobRequest:
    """A copy with a rid, and the caller's tenant and label."""
    job_request = JobRequest(job_request.prompt, job_request.options.copy())
    job_request.options["rid"] = job_request.options.get("rid") or uuid.uuid4().hex
    job_request.options["user"] = caller.label(job_request.options.get("user"))
    job_request.options["tenant"] = caller.tenant
    return job_request


def _ids(job_requests: Sequence[JobRequest]) -> list[str]:
    return [str(job_request.options["rid"]) for job_request in job_requests]
