"""One queue as the gateway sees it: its client, its last status, and its model's tokenizer."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import structlog

from denoised.client import AsyncClient, ModelInfo, QueueStatus, ServerError, ServerUnavailable
from denoised.client.connection import connection_of, reconnect_limit
from denoised.client.options import Submission
from denoised.gateway.errors import GatewayError, unsupported
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tokenizer import ModelTokenizer

_OVERDUE_S = 2.0  # how long a caller waits for a poll
_HANG_S = 5.0  # how long a new request waits for a Redis that does not answer
_FAIL_FAST_S, RECONNECT_S = 0.25, 60.0  # how long calls retry: of new requests, and of open ones
_LARGE_BYTES, _SLOWEST_BYTES_PER_S = 2**16, 2**17
_WATCHED_GAP_S = 1.5  # a longer gap between reads is an outage, which silences workers too
_UNREAD = ServerUnavailable("It has not been read yet.")

log = structlog.get_logger()
_T = TypeVar("_T")


class Poller:
    """A repeated read from Redis, one at a time. It keeps its last error, and logs changes."""

    def __init__(self, subject: str, read: Callable[[], Awaitable[None]]) -> None:
        self.error: Exception | None = _UNREAD  # of the last read that ended
        self.began_at = -math.inf
        self._subject = subject
        self._read = read
        self._task: asyncio.Task[None] | None = None

    @property
    def is_down(self) -> bool:
        return isinstance(self.error, ServerUnavailable)

    @property
    def is_current(self) -> bool:
        return self.error is None and self._task is not None and self._task.done()

    def start(self) -> asyncio.Task[None]:
        """Begin a read, unless one is under way."""
        if self._task is None or self._task.done():
            self.began_at, self._task = time.monotonic(), asyncio.create_task(self._attempt())
        return self._task

    async def run(self) -> None:
        """Begin a read as `start` does, and wait until it ends or is overdue."""
        task = self.start()
        await asyncio.wait([task], timeout=self.began_at + _OVERDUE_S - time.monotonic())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _attempt(self) -> None:
        was_failing = self.error not in (None, _UNREAD)
        try:
            with reconnect_limit(_FAIL_FAST_S):
                await self._read()
        except Exception as error:
            self.error = error
            if not was_failing:
                log.warning("cannot read", subject=self._subject, cause=str(error))
        else:
            self.error = None
            if was_failing:
                log.info("can read again", subject=self._subject)


async def promptly(call: Awaitable[_T], size: int = 0) -> _T:
    """Await a call that fails at once if Redis is down, and within seconds if it hangs.

    A large `size` adds time for sending: the call's own bytes, and those that wait before it.
    """
    sending_s = size / _SLOWEST_BYTES_PER_S if size > _LARGE_BYTES else 0
    with reconnect_limit(_FAIL_FAST_S):
        async with asyncio.timeout(_HANG_S + sending_s):
            return await call


class Queue:
    """Its client rides out an outage of Redis, for the sake of requests that were accepted.

    A call that a new request waits for goes through `promptly` instead.
    """

    def __init__(self, settings: GatewaySettings, name: str) -> None:
        url, prefix = settings.redis_url, settings.key_prefix
        self.name = name
        self.client = AsyncClient(url, name, key_prefix=prefix, reconnect_s=RECONNECT_S)
        self.connection = connection_of(self.client)
        self.poller = Poller(f"queue {name}", self._read)
        self.status: QueueStatus | None = None  # the last that could be read
        self.silent_s = 0.0  # how long we have watched it without seeing a worker's heartbeat
        self._store = self.connection.store
        self._max_silent_s = settings.worker_silence_s
        self._expiries: dict[str, float] = {}
        self._checked_at = time.monotonic()
        self._tokenizer: tuple[bytes, ModelTokenizer] | None = None
        self._loading = asyncio.Lock()

    async def close(self) -> None:
        await self.poller.close()
        await self.client.close()

    async def submit(
        self, submission: Submission, *, room: int = 1, admitted: bool = False
    ) -> None:
        """Submit one job. A large one is sent apart, so that it holds up no small one."""
        bulk = len(submission.data) > _LARGE_BYTES
        size = self.connection.sending_bytes(bulk=bulk) + len(submission.data)
        sending = self.connection.submit(submission, bulk=bulk, room=room, admitted=admitted)
        await promptly(sending, size)

    async def find_queues(self, on_name: Callable[[str], None]) -> None:
        """Report every queue under the key prefix, as each is found."""
        await self.connection.call(partial(self._store.find_queues, on_name))

    async def _read(self) -> None:
        status = await self.client.status()
        await self._check_heartbeats(status)
        self.status = status

    async def _check_heartbeats(self, status: QueueStatus) -> None:
        """Update `silent_s`. A killed worker stays listed for a whole lease, but stops renewing."""
        expiries = await self.connection.call(self._store.worker_expiries) if status.workers else {}
        now, has_beaten = time.monotonic(), bool(expiries) and expiries != self._expiries
        gap_s = min(now - self._checked_at, _WATCHED_GAP_S)
        self.silent_s = 0.0 if has_beaten else self.silent_s + gap_s
        self._expiries, self._checked_at = expiries, now

    @property
    def is_silent(self) -> bool:
        """Whether no worker has sent a heartbeat for `worker_silence_s`."""
        return self.silent_s > self._max_silent_s

    async def key_count(self) -> int:
        """How many keys its Redis node holds, or 0 if our user may not ask."""
        try:
            return await self.connection.call(self._store.key_count)
        except ServerError as error:
            if isinstance(error, ServerUnavailable):
                raise
            return 0

    @property
    def slots(self) -> int:
        """How many jobs its workers can hold, leaving out those that take no more."""
        if not self.status or self.poller.error or self.is_silent:
            return 0
        return sum(worker.max_batch for worker in self.status.workers if not worker.draining)

    async def tokenizer(self, model: ModelInfo) -> ModelTokenizer:
        if not model.has_tokenizer:
            raise unsupported(f"{model.name} has no tokenizer: it takes token ids only.", "model")
        digest = await self._read_model(partial(self._store.tokenizer_hash, model.name))
        async with self._loading:
            if self._tokenizer is None or self._tokenizer[0] != digest:
                files = await self._read_model(partial(self._store.tokenizer_files, digest))
                self._tokenizer = digest, await asyncio.to_thread(_load, files, model.mask_id)
            return self._tokenizer[1]

    async def _read_model(self, read: Callable[[], Awaitable[bytes | None]]) -> bytes:
        value = await promptly(self.connection.call(read))
        if value is None:  # another model may have just replaced it
            raise GatewayError("unavailable", f"Queue {self.name} has lost its model. Try again.")
        return value


def _load(files: bytes, mask_id: int | None) -> ModelTokenizer:
    return ModelTokenizer(json.loads(files), mask_id)
