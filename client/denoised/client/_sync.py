"""The blocking client. It has no logic of its own: it runs an AsyncClient on a thread."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import CancelledError
from contextlib import aclosing
from datetime import date
from functools import partial
from typing import Generic, Self, TypeVar, Unpack, overload

from denoised.client._async_client import DEFAULT_RECONNECT_S, AsyncClient
from denoised.client._async_job import (
    DEFAULT_TIMEOUT_S,
    AsyncJob,
    Model,
    ParsedReply,
    checked_model,
    parse_reply,
    with_schema,
)
from denoised.client._errors import InvalidRequest, checked_name, checked_seconds
from denoised.client.connection import queue_settings
from denoised.client.options import Prompt, SubmitOptions
from denoised.client.status import DeadLetter, Ended, JobInfo, OpenJob, QueueStatus, UsageTotal
from denoised.protocol.events import Reply, ServingEvent
from denoised.store.types import OpenState

_T = TypeVar("_T")
_CLOSED = "This client is closed."


class Job:
    """A job, from `Client.submit` or `Client.job`.

    `id` finds it again in any process. `cursor` marks the last event that `events` gave out.
    """

    def __init__(
        self, runner: "_Runner", rid: str, *, recorded: bool, digest: str | None = None
    ) -> None:
        self.id = rid
        self.cursor: str | None = None
        self._runner = runner
        self._recorded = recorded
        self._digest = digest
        self._async: AsyncJob | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def info(self) -> JobInfo:
        """The job's current state and progress."""
        return self._runner.call(lambda client: self._async_job(client).info())

    def events(
        self, after: str | None = None, *, timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> Generator[ServingEvent, None, None]:
        """The job's events from the start or after a cursor, up to its Reply or Error.

        `timeout` is the longest wait for the next event.
        """

        async def follow(
            client: AsyncClient,
        ) -> AsyncGenerator[tuple[str | None, ServingEvent], None]:
            job = self._async_job(client)
            async with aclosing(job.events(after, timeout=timeout)) as events:
                async for event in events:
                    yield job.cursor, event

        for cursor, event in self._runner.iterate(follow):
            self.cursor = cursor
            yield event

    def result(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> Reply:
        """Wait for the reply, which an aborted job has too. Raises JobFailed on an error."""
        return self._runner.call(lambda client: self._async_job(client).result(timeout))

    def abort(self) -> None:
        """Queue an abort, and return at once. It does nothing to a job that has ended."""
        self._runner.call(lambda client: self._async_job(client).abort())

    def forget(self, *, when_ended: bool = False) -> None:
        """Erase an ended job with its events and its dead letter, which also frees its id.

        With `when_ended`, a job that has not ended is not refused, but erased as it ends.
        """
        self._runner.call(lambda client: self._async_job(client).forget(when_ended=when_ended))

    def _async_job(self, client: AsyncClient) -> AsyncJob:
        """The async handle, kept since it remembers that Redis has had the job.

        A forked process has a new connection, and so needs a new handle.
        """
        if self._async is None or self._async._connection is not client._connection:
            self._async = AsyncJob(
                client._connection, self.id, recorded=self._recorded, digest=self._digest
            )
        return self._async


class TypedJob(Job, Generic[Model]):
    """A job with a `response_model`."""

    def __init__(
        self,
        runner: "_Runner",
        rid: str,
        model: type[Model],
        *,
        recorded: bool,
        digest: str | None = None,
    ) -> None:
        super().__init__(runner, rid, recorded=recorded, digest=digest)
        self._model = checked_model(model)

    def result(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> ParsedReply[Model]:
        """The reply, with the instance as `parsed`. Raises UnparsedOutput if there is none."""
        return parse_reply(super().result(timeout), self._model)


class Client:
    """A queue's producer side. Threads may share it, and it survives a fork.

    Arguments left out come from `DENOISED_REDIS_URL`, `DENOISED_QUEUE` and `DENOISED_KEY_PREFIX`.
    With no URL at all it uses the Redis of a running `denoised serve`, else localhost:6379.
    Once Redis has answered, a call rides out an outage of up to `reconnect_s`.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        queue: str | None = None,
        *,
        key_prefix: str | None = None,
        reconnect_s: float | None = DEFAULT_RECONNECT_S,
    ) -> None:
        checked_seconds(reconnect_s, "reconnect_s")
        self._settings = settings = queue_settings(redis_url, queue, key_prefix)
        connect = partial(AsyncClient, key_prefix=settings.key_prefix, reconnect_s=reconnect_s)
        self._runner = _Runner(partial(connect, settings.redis_url, settings.queue))

    @property
    def queue(self) -> str:
        return self._settings.queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        self._runner.close()

    @overload
    def submit(
        self, prompt: Prompt, *, response_model: None = None, **options: Unpack[SubmitOptions]
    ) -> Job: ...
    @overload
    def submit(
        self, prompt: Prompt, *, response_model: type[Model], **options: Unpack[SubmitOptions]
    ) -> TypedJob[Model]: ...
    def submit(
        self,
        prompt: Prompt,
        *,
        response_model: type[Model] | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queue a job for text, token ids or chat messages. A known `rid` gives that same job.

        Raises Conflict if that job has another input, parameters, model or user.
        With a `response_model`, the output follows its schema and `result().parsed` is an instance.
        """
        given = options if response_model is None else with_schema(options, response_model)
        job = self._runner.call(lambda client: client.submit(prompt, **given))
        if response_model is None:
            return Job(self._runner, job.id, recorded=True, digest=job._digest)
        return TypedJob(self._runner, job.id, response_model, recorded=True, digest=job._digest)

    @overload
    def job(self, rid: str, response_model: None = None) -> Job: ...
    @overload
    def job(self, rid: str, response_model: type[Model]) -> TypedJob[Model]: ...
    def job(self, rid: str, response_model: type[Model] | None = None) -> Job:
        """A handle on a job that any process has submitted."""
        if response_model is None:
            return Job(self._runner, checked_name(rid, "rid"), recorded=False)
        return TypedJob(self._runner, checked_name(rid, "rid"), response_model, recorded=False)

    def endings(
        self, name: str, after: str | None = None, *, timeout: float | None = None
    ) -> Generator[Ended, None, None]:
        """The endings of jobs submitted with `notify=name`, as they come.

        Redis remembers how far the feed has been read: an ending counts as read when the
        loop asks for the next. With `after`, the caller keeps the position instead.
        `timeout` is the longest wait for the next ending. Raises FeedGap if some were dropped.
        """
        return self._runner.iterate(lambda client: client.endings(name, after, timeout=timeout))

    def status(self) -> QueueStatus:
        """The queue's backlog, workers, speed and model. It needs no live worker."""
        return self._runner.call(AsyncClient.status)

    def jobs(
        self,
        *,
        user: str | None = None,
        older_than_s: float = 0.0,
        state: OpenState | None = None,
        tenant: str | None = None,
    ) -> Generator[OpenJob, None, None]:
        """The queued and running jobs, each once and in no set order. It needs no live worker."""
        return self._runner.iterate(
            lambda client: client.jobs(
                user=user, older_than_s=older_than_s, state=state, tenant=tenant
            )
        )

    def usage(
        self, *, tenant: str | None = None, since: date | None = None, until: date | None = None
    ) -> list[UsageTotal]:
        """This queue's totals by day (UTC), tenant and model. Both bounds are included."""
        return self._runner.call(
            lambda client: client.usage(tenant=tenant, since=since, until=until)
        )

    def dead_letters(self) -> Generator[DeadLetter, None, None]:
        """The dead letters, oldest first."""
        return self._runner.iterate(AsyncClient.dead_letters)

    def retry(self, letter_id: str) -> Job:
        """Submit a dead letter's command as a job with a new id, and remove the letter."""
        job = self._runner.call(lambda client: client.retry(letter_id))
        return Job(self._runner, job.id, recorded=True)

    def queues(self) -> list[str]:
        """The names of all queues under this key prefix."""
        return self._runner.call(AsyncClient.queues)


class _Runner:
    """Runs an AsyncClient on a thread, which starts on first use and again after a fork."""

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
    """One process's event loop and client."""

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
        with asyncio.Runner(loop_factory=lambda: loop) as loop_runner:
            loop_runner.run(self._stopping.wait())
            loop_runner.run(self._client.close())
