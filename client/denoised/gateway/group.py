"""The jobs of one request, followed as one."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from denoised.client import Delta, Error, Reply, Snapshot, SubmitOptions
from denoised.client._options import Prompt
from denoised.gateway.errors import GatewayError, from_event, invalid, translate
from denoised.gateway.queue import Queue

Output = Delta | Snapshot | Reply

_READ_AHEAD = 8  # events. The rest wait on the server, so a slow caller costs no memory


@dataclass(frozen=True)
class Order:
    """One job, in the terms of `AsyncClient.submit`. A `rid` is chosen unless it has one."""

    prompt: Prompt
    options: SubmitOptions

    def on(self, model: str, adapter: str | None) -> "Order":
        """A copy that only this model will run. Raises GatewayError."""
        options: SubmitOptions = {**self.options, "model": model}
        if adapter and options.setdefault("adapter_id", adapter) != adapter:
            raise invalid("model and adapter_id name different adapters.", "adapter_id")
        return Order(self.prompt, options)


class Group:
    """Iterate it for `(index, event)` until every job has its reply.

    A job's `error`, the request's deadline and the gateway's stop all raise GatewayError.
    """

    def __init__(self, queue: Queue, ids: Sequence[str], deadline: float) -> None:
        self.queue = queue
        self.ids = list(ids)
        self.deadline = deadline
        self.ended: dict[str, Reply | Error] = {}
        self._open = len(ids)
        self._fault: GatewayError | None = None
        self._events: asyncio.Queue[tuple[int, Output] | GatewayError] = asyncio.Queue(_READ_AHEAD)
        self._readers: list[asyncio.Task[None]] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Output]:
        if not self._open:
            raise StopAsyncIteration
        item = self._fault or await self._events.get()
        if isinstance(item, GatewayError):
            raise item
        self._open -= isinstance(item[1], Reply)
        return item

    async def replies(self) -> list[Reply]:
        """Wait for all replies, and give them in the order of the jobs."""
        found = {index: event async for index, event in self if isinstance(event, Reply)}
        return [found[index] for index in sorted(found)]

    def start(self) -> None:
        self._readers = [asyncio.create_task(self._read(*job)) for job in enumerate(self.ids)]

    def stop(self) -> None:
        for reader in self._readers:
            reader.cancel()

    def fail(self, fault: GatewayError) -> None:
        """End the iteration with this error, ahead of any events."""
        self._fault = fault
        if not self._events.full():
            self._events.put_nowait(fault)

    async def _read(self, index: int, rid: str) -> None:
        try:
            async with aclosing(self.queue.patient.job(rid).events(timeout=None)) as events:
                async for event in events:
                    if isinstance(event, Reply | Error):
                        self.ended[rid] = event
                    item = from_event(event) if isinstance(event, Error) else (index, event)
                    await self._events.put(item)
        except Exception as error:
            await self._events.put(translate(error))
