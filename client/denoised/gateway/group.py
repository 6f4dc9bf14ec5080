"""The jobs of one request, followed as one."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from denoised.client import AsyncJob, Delta, Error, Reply, ServingEvent, Snapshot, SubmitOptions
from denoised.client.options import Prompt, Submission, generate_command
from denoised.gateway.errors import GatewayError, aborted, from_event, invalid, translate
from denoised.gateway.events import EventReader
from denoised.gateway.queue import Queue
from denoised.gateway.web.response import sorted_pieces

Output = Delta | Snapshot | Reply
_Events = AsyncGenerator[ServingEvent, None]

_ENDINGS = (Reply, Error)
_LARGE_BYTES = 2**17
_READ_AHEAD = 8  # events, besides each job's page. The rest wait in Redis


@dataclass(frozen=True)
class JobRequest:
    """The arguments of one `AsyncClient.submit`. A `rid` is chosen unless it has one."""

    prompt: Prompt
    options: SubmitOptions

    def on(self, model: str, adapter: str | None) -> "JobRequest":
        """A copy that only this model will run. Raises GatewayError."""
        options: SubmitOptions = {**self.options, "model": model}
        if adapter and options.setdefault("adapter_id", adapter) != adapter:
            raise invalid("model and adapter_id name different adapters.", "adapter_id")
        return JobRequest(self.prompt, options)

    def submission(self) -> Submission:
        """Check and encode the command. Raises InvalidRequest."""
        command, data = generate_command(self.prompt, self.options)
        digest = command.digest(sorted_pieces if len(data) > _LARGE_BYTES else None)
        return Submission.of(command, data, digest)


class JobGroup:
    """Iterate it for `(index, event)` until every job has its reply.

    A job's `error` or abort, the request's deadline and the gateway's stop all raise GatewayError.
    After that, or a cancelled wait, it gives no more.
    """

    def __init__(self, queue: Queue, ids: Sequence[str]) -> None:
        self.queue = queue
        self.ids = list(ids)
        self.opened_at = time.monotonic()
        self.ended: dict[str, Reply | Error] = {}
        jobs = [_follow(queue, rid) for rid in ids]
        self._indexes = {rid: index for index, rid in enumerate(ids)}
        # A lone job needs no task and no queue, which saves every event a turn of the loop.
        self._events = jobs[0] if len(jobs) == 1 else _merged(jobs)
        self._error: GatewayError | None = None
        self._waiter: asyncio.Task[object] | None = None
        self._interrupted = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Output]:
        if len(self.ended) == len(self.ids):
            raise StopAsyncIteration
        if self._error:
            raise self._error
        # `fail` cancels this task. An `asyncio.timeout` here would cost as much as the decoding.
        self._waiter = waiter = asyncio.current_task()
        try:
            event = await anext(self._events)
        except asyncio.CancelledError:
            if self._error and self._interrupted and waiter and not waiter.uncancel():
                raise self._error from None
            raise
        except Exception as error:
            raise self._error or translate(error) from None
        finally:
            self._waiter = None
        if isinstance(event, _ENDINGS):
            self.ended[event.rid] = event
            if isinstance(event, Error):
                raise from_event(event)
            if event.finish_reason == "aborted":
                raise aborted()
        return self._indexes[event.rid], event

    async def replies(self) -> list[Reply]:
        """Wait for all replies, and give them in the order of the jobs."""
        found = {index: event async for index, event in self if isinstance(event, Reply)}
        return [found[index] for index in sorted(found)]

    def fail(self, error: GatewayError) -> None:
        """End the iteration with this error, ahead of any events."""
        self._error = error
        if self._waiter and not self._interrupted:
            self._interrupted = self._waiter.cancel()

    async def close(self) -> None:
        await self._events.aclose()


def _follow(queue: Queue, rid: str) -> _Events:
    job = AsyncJob(queue.connection, rid, recorded=False, decoder=EventReader().read)
    return job.events(timeout=None)


async def _merged(jobs: Sequence[_Events]) -> _Events:
    """The events of several jobs, as they come."""
    ready: asyncio.Queue[ServingEvent | Exception] = asyncio.Queue(_READ_AHEAD)

    async def read(events: _Events) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await ready.put(event)
        except Exception as error:
            await ready.put(error)

    readers = [asyncio.create_task(read(events)) for events in jobs]
    try:
        while not isinstance(item := await ready.get(), Exception):
            yield item
        raise item
    finally:
        for reader in readers:
            reader.cancel()
