"""Which queues there are and what they serve: read every second, and again on a miss."""

import asyncio
import math
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import structlog

from denoised.client import DenoisedError, ModelInfo, QueueStatus, ServerUnavailable
from denoised.gateway.errors import GatewayError, translate
from denoised.gateway.queue import Queue
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tokenizer import ModelTokenizer
from denoised.protocol.fields import quoted

_REFRESH_S = 1.0
_MISS_WAIT_S = 2.0
# Finding queues reads every key of the server, so the more it has, the longer the gap between.
_SCANNED_KEYS_PER_S = 50_000
_MIN_GAP_S, _MAX_GAP_S = 0.05, 60.0
_SHORT_GAP_S = 0.5  # a miss waits out a gap up to this. Past it, scans run on their own

log = structlog.get_logger()


@dataclass(frozen=True)
class Model:
    """A name that callers may ask for, and a queue that serves it."""

    name: str
    info: ModelInfo
    queue: Queue
    adapter: str | None = None  # the name again, if it is an adapter's

    async def tokenizer(self) -> ModelTokenizer:
        return await self.queue.tokenizer(self.info)


class Directory:
    def __init__(self, settings: GatewaySettings) -> None:
        # By queue, the requests that found no worker: what wakes a fleet that has scaled to zero.
        self.turned_away = Counter({settings.queue: 0})
        self._settings = settings
        self._home = Queue(settings, settings.queue)
        self._queues = {settings.queue: self._home}
        self._listed: set[str] = set()
        self._fault: Exception | None = None
        self._reading = asyncio.Lock()
        self._read_at = -math.inf  # when the last finished read began
        self._gap_s = _MIN_GAP_S

    async def close(self) -> None:
        for queue in self._queues.values():
            await queue.close()

    async def watch(self) -> None:
        while True:
            await self._read_since(time.monotonic())
            await asyncio.sleep(_REFRESH_S)

    async def watch_large_server(self) -> None:
        while True:
            if self._gap_s > _SHORT_GAP_S:
                with suppress(DenoisedError):  # `watch` reports it
                    await self._scan()
            await asyncio.sleep(max(self._gap_s, _SHORT_GAP_S))

    async def refresh(self) -> None:
        """See the server as it is now. Raises GatewayError if it does not answer promptly."""
        try:
            async with asyncio.timeout(_MISS_WAIT_S):
                await asyncio.shield(self._read_since(time.monotonic()))
        except TimeoutError as error:
            raise translate(error) from None
        if self._fault:
            raise translate(self._fault)

    def statuses(self) -> list[QueueStatus]:
        """Every queue by name, with or without workers, as last read."""
        queues = (self._queues[name] for name in sorted(self._listed))
        return [] if self._fault else [queue.status for queue in queues if queue.status]

    def models(self) -> list[Model]:
        """The models and adapters that have workers, as last read: the default, then by queue."""
        served = {model.name: model for model in self._known() if model.queue.seats}
        return sorted(served.values(), key=lambda model: model.name != self._home_name())

    async def find(self, name: str | None) -> Model:
        """Route a request. No name means the default model. Raises GatewayError."""
        if not (found := self._serving(name)):
            await self.refresh()
            if not (found := self._serving(name)):
                self.turned_away.update(self._wanted(name))
                raise self._refusal(name)
        return random.choices(found, [_appeal(model.queue) for model in found])[0]

    async def queue(self, name: str) -> Queue | None:
        """A queue that exists, with or without workers. Raises GatewayError."""
        if self._fault or name not in self._listed:
            await self.refresh()
        return self._queues[name] if name in self._listed else None

    def _known(self) -> list[Model]:
        models = []
        for status in self.statuses():
            if info := status.model:
                queue = self._queues[status.queue]
                models.append(Model(info.name, info, queue))
                models += [Model(name, info, queue, name) for name in info.adapters]
        return models

    def _home_name(self) -> str | None:
        status = self._home.status
        return status.model.name if status and status.model else None

    def _default_name(self) -> str | None:
        # Even while it has no workers: a restart must not send its callers to another model.
        return self._home_name() or next((model.name for model in self.models()), None)

    def _serving(self, name: str | None) -> list[Model]:
        name = name or self._default_name()
        return [model for model in self._known() if model.name == name and model.queue.seats]

    def _wanted(self, name: str | None) -> set[str]:
        """The queues that have served it. One that no worker has joined yet may be meant, too."""
        name = name or self._default_name()
        known = {model.queue.name for model in self._known() if model.name == name}
        return known or (set() if self._home_name() else {self._home.name})

    def _refusal(self, name: str | None) -> GatewayError:
        name, served = name or self._default_name(), [model.name for model in self.models()]
        if name is None or not served:
            return GatewayError("unavailable", "No worker is running. Try again later.")
        others = f"These are served: {', '.join(served[:20])}."
        if any(model.name == name for model in self._known()):
            return GatewayError("unavailable", f"No worker of {name} is running. {others}", "model")
        return GatewayError(
            "model_not_found", f"There is no model {quoted(name)}. {others}", "model"
        )

    async def _read_since(self, moment: float) -> None:
        async with self._reading:
            if self._read_at >= moment:
                return
            gap_s = min(self._gap_s, _SHORT_GAP_S)
            await asyncio.sleep(max(0.0, self._read_at + gap_s - time.monotonic()))
            began, fault = time.monotonic(), None
            try:
                keys = await self._home.server_keys()
                self._gap_s = min(max(keys / _SCANNED_KEYS_PER_S, _MIN_GAP_S), _MAX_GAP_S)
                if self._gap_s <= _SHORT_GAP_S or self._read_at == -math.inf:
                    await self._scan()
                await self._read_statuses()
            except DenoisedError as error:
                fault = error
            if fault and not self._fault:
                log.warning("cannot read the queues", cause=str(fault))
            elif self._fault and not fault:
                log.info("the queues can be read again")
            self._read_at, self._fault = began, fault

    async def _scan(self) -> None:
        names = await self._home.client.queues()
        self._queues |= {n: Queue(self._settings, n) for n in names if n not in self._queues}
        self._listed = set(names)

    async def _read_statuses(self) -> None:
        queues = [self._queues[name] for name in self._listed | {self._home.name}]
        faults = await asyncio.gather(*(q.refresh() for q in queues), return_exceptions=True)
        for queue, fault in zip(queues, faults, strict=True):
            if isinstance(fault, ServerUnavailable):
                raise fault
            if fault:  # such as another version's layout, which must not stop the other queues
                if queue.status:
                    log.warning("cannot read a queue", queue=queue.name, cause=str(fault))
                queue.status = None


def _appeal(queue: Queue) -> float:
    """Drawn by lot, since all requests between two reads see the same backlogs."""
    return queue.seats / (1 + (queue.status.waiting if queue.status else 0))
