"""Finds the queues and the models that they serve, and routes each request to one.

It reads Redis every second, and again when a request names a model that it does not know.
"""

import asyncio
import math
import random
import time
from collections import Counter
from dataclasses import dataclass

from denoised.client import ModelInfo, QueueStatus
from denoised.gateway.errors import GatewayError, invalid, no_worker, redis_unavailable
from denoised.gateway.queue import Poller, Queue
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tokenizer import ModelTokenizer
from denoised.protocol.records import quoted

_REFRESH_S = 1.0
# Finding queues reads every key in Redis, so the more it has, the longer the gap between.
_SCANNED_KEYS_PER_S = 50_000
_MIN_GAP_S, _MAX_GAP_S = 0.05, 60.0
_SHORT_GAP_S = 0.5  # a miss waits out a gap up to this. Past it, scans run on their own


@dataclass(frozen=True)
class Model:
    """A name that callers may ask for, and a queue that serves it."""

    name: str
    info: ModelInfo
    queue: Queue
    adapter: str | None = None  # set if `name` is a LoRA adapter's

    async def tokenizer(self) -> ModelTokenizer:
        return await self.queue.tokenizer(self.info)


class ModelRegistry:
    """Each queue is polled separately, since a Cluster may lose one shard and keep the others."""

    def __init__(self, settings: GatewaySettings) -> None:
        # Requests that found no worker, by queue. An autoscaler uses this to scale up from zero.
        self.turned_away = Counter({settings.queue: 0})
        self._settings = settings
        self._default_queue = Queue(settings, settings.queue)
        self._queues = {settings.queue: self._default_queue}
        self._listed: set[str] = set()
        self._key_count = Poller("the number of keys", self._update_scan_gap)
        self._listing = Poller("the list of queues", self._scan)
        self._reading = asyncio.Lock()
        self._read_at = -math.inf  # when the last finished read began
        self._gap_s = _MIN_GAP_S

    async def close(self) -> None:
        await self._key_count.close()
        await self._listing.close()
        for queue in self._queues.values():
            await queue.close()

    async def watch(self) -> None:
        while True:
            await self._read_since(time.monotonic())
            await asyncio.sleep(_REFRESH_S)

    async def refresh(self) -> None:
        """Read Redis now. Raises GatewayError if no shard answers promptly."""
        await self._read_since(time.monotonic())
        asked = self._listed if self._listing.error else self._listed | {self._default_queue.name}
        if not any(self._queues[name].poller.is_current for name in asked):
            raise redis_unavailable()

    @property
    def all_shards_up(self) -> bool:
        """Whether every shard answered when it was last asked."""
        is_down = (
            self._queues[name].poller.is_down for name in self._listed | {self._default_queue.name}
        )
        return not self._listing.error and not any(is_down)

    def statuses(self) -> list[QueueStatus]:
        """Every queue that answers, by name, with or without workers, as last read."""
        return [queue.status for queue in self.queues() if queue.status]

    def backlogs(self) -> list[QueueStatus]:
        """The same, and the default queue even before Redis has a key of it."""
        default = self._default_queue
        is_new = default.name not in self._listed and not default.poller.error
        return self.statuses() + ([default.status] if is_new and default.status else [])

    def models(self) -> list[Model]:
        """The models and adapters that have workers, as last read: the default, then by queue."""
        served = {model.name: model for model in self._known() if model.queue.slots}
        return sorted(served.values(), key=lambda model: model.name != self._default_queue_model())

    async def live_models(self) -> list[Model]:
        """The same, but read again if there are none. Raises GatewayError."""
        if not self.models():
            await self.refresh()
        return self.models()

    def queues(self) -> list[Queue]:
        """Every queue that answers, with or without workers."""
        queues = (self._queues[name] for name in sorted(self._listed))
        return [queue for queue in queues if queue.status and not queue.poller.error]

    def base_models(self) -> list[str]:
        """The names of the queues' models, with or without workers, and without adapters."""
        return list(dict.fromkeys(model.info.name for model in self._known()))

    async def find(self, name: str | None, *, may_wait: bool = False) -> Model:
        """Route a request. No name means the default model. Raises GatewayError.

        Work that `may_wait` also goes to a queue that has had workers, and has none now.
        """
        if not (found := self._serving(name)):
            await self.refresh()
            if not (found := self._serving(name)):
                if may_wait and (idle := self._without_workers(name)):
                    return idle
                raise self._refusal(name or self._default_name())
        return random.choices(found, [_routing_weight(model.queue) for model in found])[0]

    async def queue(self, name: str) -> Queue | None:
        """A queue that exists, with or without workers. Raises GatewayError."""
        if name not in self._listed:
            await self.refresh()
            if name not in self._listed and not self.all_shards_up:
                raise redis_unavailable()
        return self._queues[name] if name in self._listed else None

    def queue_named(self, name: str) -> Queue:
        """A queue that stored work names, whether or not it has been found yet."""
        if name not in self._queues:
            self._queues[name] = Queue(self._settings, name)
        return self._queues[name]

    def _known(self) -> list[Model]:
        models = []
        for queue in (self._queues[name] for name in sorted(self._listed)):
            if queue.status and (info := queue.status.model):
                models.append(Model(info.name, info, queue))
                models += [Model(name, info, queue, name) for name in info.adapters]
        return models

    def _default_queue_model(self) -> str | None:
        status = self._default_queue.status
        return status.model.name if status and status.model else None

    def _default_name(self) -> str | None:
        # The default queue's model stays the default while its workers or its shard are down.
        # Otherwise a restart would send its callers to another model.
        if self._default_queue_model() or not self.all_shards_up:
            return self._default_queue_model()
        names = self.base_models()
        return names[0] if len(names) == 1 else None

    def _serving(self, name: str | None) -> list[Model]:
        name = name or self._default_name()
        return [model for model in self._known() if model.name == name and model.queue.slots]

    def _without_workers(self, name: str | None) -> Model | None:
        """Always the same queue, so that waiting work wakes one fleet. The default one is first."""
        name = name or self._default_name()
        known = [one for one in self._known() if one.name == name and not one.queue.poller.error]
        return min(known, key=lambda model: model.queue is not self._default_queue, default=None)

    def _refusal(self, name: str | None) -> GatewayError:
        """Why no queue can serve this model. It counts the request in `turned_away`."""
        if name is None and self.all_shards_up and len(names := self.base_models()) > 1:
            return invalid(
                f"There is no default model. Name one of: {_comma_list(names)}.", "model"
            )
        known = {model.queue for model in self._known() if model.name == name}
        # A queue that no worker has joined yet may be meant, too.
        wanted = known or (set() if self._default_queue_model() else {self._default_queue})
        idle = [queue.name for queue in wanted if not queue.poller.is_down]
        self.turned_away.update(idle)
        may_be_on_a_lost_shard = not idle if known else not self.all_shards_up
        if may_be_on_a_lost_shard:
            return redis_unavailable()
        served = [model.name for model in self.models()]
        if name is None or not served:
            return no_worker()
        others = f"These are served: {_comma_list(served)}."
        if known:
            return GatewayError("unavailable", f"No worker of {name} is running. {others}", "model")
        message = f"There is no model {quoted(name)}. {others}"
        return GatewayError("model_not_found", message, "model")

    async def _read_since(self, moment: float) -> None:
        """Read every queue, unless a read has begun since `moment`."""
        async with self._reading:
            if self._read_at >= moment:
                return
            gap_s = min(self._gap_s, _SHORT_GAP_S)
            await asyncio.sleep(max(0.0, self._read_at + gap_s - time.monotonic()))
            began, names = time.monotonic(), self._listed | {self._default_queue.name}
            pollers = [self._key_count, *(self._queues[name].poller for name in names)]
            if self._gap_s <= _SHORT_GAP_S or (self._listing.is_down and not self.models()):
                pollers.append(self._listing)
            elif began - self._listing.began_at >= self._gap_s:
                self._listing.start()
            await asyncio.gather(*(poller.run() for poller in pollers))
            await asyncio.gather(
                *(self._queues[name].poller.run() for name in self._listed - names)
            )
            self._read_at = began

    async def _update_scan_gap(self) -> None:
        keys = await self._default_queue.key_count()
        self._gap_s = min(max(keys / _SCANNED_KEYS_PER_S, _MIN_GAP_S), _MAX_GAP_S)

    async def _scan(self) -> None:
        found: set[str] = set()

        def note(name: str) -> None:
            self.queue_named(name)
            self._listed.add(name)
            found.add(name)

        await self._default_queue.find_queues(note)
        self._listed = found  # only a scan of every shard shows that a queue is gone


def _comma_list(names: list[str]) -> str:
    return ", ".join(names[:20])


def _routing_weight(queue: Queue) -> float:
    """A queue's share of random picks.

    Picking the shortest queue would send it every request until the next read.
    """
    return queue.slots / (1 + (queue.status.waiting if queue.status else 0))
