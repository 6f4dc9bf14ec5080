"""A client's connection to its queue: retries, deadlines, batching, and the client's errors.

The gateway and the CLI use this module too. It is not part of the public API.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from denoised.client._errors import (
    Conflict,
    InvalidRequest,
    NoAnswer,
    Overloaded,
    RateLimited,
    ServerError,
    ServerUnavailable,
    checked_seconds,
)
from denoised.client._multiplex import FEW_ENTRIES, Batcher, StreamReader
from denoised.client.options import Submission
from denoised.protocol.codec import encode, reread_command, too_large
from denoised.protocol.commands import Abort, Generate
from denoised.protocol.records import explain
from denoised.store.errors import StoreError, StoreUnavailable, retry
from denoised.store.types import Entry, ForgetItem, JobRecord, PageRequest, SubmitItem

# redis and pydantic-settings take longer to import than all the rest, so they wait for a client.
if TYPE_CHECKING:
    from denoised.client._async_client import AsyncClient
    from denoised.store.settings import QueueSettings

_T = TypeVar("_T")

NEAR_EVICTION = (
    "Redis is close to its maxmemory, where it would evict replies, so new jobs are refused. "
    "Forget ended jobs, lower reply_ttl_s, or give it more memory."
)

_MAX_SENDING_BYTES = 2**25
_LONGEST_PAUSE_S = 0.5  # between attempts, so that none begins long after a deadline
# A wait that runs out asks Redis once more. With a timeout of 0, it may have to connect first.
_GRACE_S, _LEAST_S = 0.5, 1.0
_STALL_S = 0.2  # a timer that is this late shows that the event loop was held up
_RECHECK_S = 0.25
_BUSY_SHARE = 0.2  # our thread counts as busy if it computes for this share of a wait

_reconnect_s: ContextVar[float] = ContextVar("reconnect_s")


@contextmanager
def reconnect_limit(seconds: float) -> Iterator[None]:
    """Within this block, calls ride out an outage for `seconds` instead of `reconnect_s`."""
    token = _reconnect_s.set(seconds)
    try:
        yield
    finally:
        _reconnect_s.reset(token)


def connection_of(client: "AsyncClient") -> "Connection":
    return client._connection


def queue_settings(url: str | None, queue: str | None, key_prefix: str | None) -> "QueueSettings":
    """A client's settings, from its arguments and the environment. Raises InvalidRequest."""
    from denoised.store.settings import ConnectionSettings

    given: dict[str, Any] = {"redis_url": url, "queue": queue, "key_prefix": key_prefix}
    try:
        settings = ConnectionSettings(
            **{name: value for name, value in given.items() if value is not None}
        )
    except ValidationError as error:
        fault = explain(error, dict.fromkeys(ConnectionSettings.model_fields))
        raise InvalidRequest(fault.message, fault.param) from None
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"Cannot read .env: {error}.") from None
    return settings.located()


class Deadline:
    """When a wait ends. Calls that are under way then have until `cutoff`."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout_s = checked_seconds(timeout, "timeout")
        now = time.monotonic()
        self._at = now + self.timeout_s
        self.cutoff = max(self._at + _GRACE_S, now + _LEAST_S)

    def extend_after_stall(self, due: float) -> bool:
        """Move the cutoff if `due` is long past: the event loop stalled, so no call could end."""
        now = time.monotonic()
        if has_stalled := now > due + _STALL_S:
            self.cutoff = max(self.cutoff, now + _GRACE_S)
        return has_stalled

    @property
    def left_s(self) -> float:
        return self._at - time.monotonic()

    @property
    def has_passed(self) -> bool:
        return self.left_s <= 0


NEVER = Deadline(math.inf)


class Connection:
    """Wraps a QueueStore. Every method retries through an outage, and raises DenoisedError."""

    def __init__(self, settings: "QueueSettings", reconnect_s: float) -> None:
        from denoised.store.queue import QueueStore

        self.keys = settings.keys
        self.store = store = QueueStore(settings.redis_url, self.keys)
        self._reader = StreamReader(store)
        # A submit goes on when its caller is cancelled, and an abort must not overtake it.
        in_order = asyncio.Lock()
        self._submits = Batcher(store.submit, in_order)
        self._aborts = Batcher(store.abort, in_order)
        self._bulk_submits = Batcher(store.submit)
        self._forgets = Batcher(store.forget)
        self._inspections = Batcher(store.inspect)
        self._pages = Batcher(store.read_pages)
        self._sending_bytes = {False: 0, True: 0}  # of submits under way, by `bulk`
        self._sent = asyncio.Event()
        self._room_lock = asyncio.Lock()
        self._reconnect_s = reconnect_s
        self._closed = False
        self._calls = 0  # under way
        self._asked_at = -math.inf  # when the first of those began
        self._answered_at = -math.inf

    @property
    def silent_s(self) -> float:
        """How long calls have been under way with no answer to any."""
        since = max(self._asked_at, self._answered_at, self._reader.answered_at)
        return time.monotonic() - since if self._calls else 0.0

    async def close(self) -> None:
        self._closed = True
        await self._reader.close()
        for writes in (self._submits, self._aborts, self._bulk_submits, self._forgets):
            await writes.close()
        await self._inspections.close()
        await self._pages.close()
        await self.store.close()

    def sending_bytes(self, *, bulk: bool) -> int:
        """The bytes that a new submit would wait behind."""
        return self._sending_bytes[bulk]

    async def wait_for_room(self) -> None:
        """Wait before encoding a submit, or a large `gather` would copy all its prompts at once."""
        async with self._room_lock:
            while self._sending_bytes[False] >= _MAX_SENDING_BYTES:
                self._sent.clear()
                await self._sent.wait()

    async def submit(
        self, submission: Submission, *, bulk: bool = False, room: int = 1, admitted: bool = False
    ) -> bool:
        """Queue an encoded `generate`. Returns whether an unread command may have the same rid.

        A `bulk` submit holds up no ordinary submit and no abort, and so keeps no order with them.
        So that a tenant's limits refuse all of n jobs or none, send the first with `room=n` and
        the others as `admitted`.
        """
        rid, data, digest, tenant, lane, tokens = submission
        item: SubmitItem = {
            "rid": rid,
            "data": data,
            "digest": digest,
            "call": secrets.token_hex(8),
            "tenant": tenant,
            "lane": lane,
            "tokens": tokens,
            "room": room,
            "admitted": admitted,
        }
        batcher, size = self._bulk_submits if bulk else self._submits, len(data)
        self._sending_bytes[bulk] += size
        try:
            result = await self._retry(lambda: batcher.call(item, size), NEVER)
        finally:
            self._sending_bytes[bulk] -= size
            self._sent.set()
        match result.outcome:
            case "conflict":
                raise Conflict.for_rid(rid)
            case "compare" if result.stored_command:
                stored = reread_command(result.stored_command)
                if isinstance(stored, Generate) and stored.digest() != digest:
                    raise Conflict.for_rid(rid)
            case "memory":
                raise Overloaded(NEAR_EVICTION)
            case "too_large":
                raise InvalidRequest(too_large(size, result.limit).message)
            case "overloaded":
                backlog = f"Queue {self.keys.queue} has {result.limit} waiting jobs"
                raise Overloaded(f"{backlog}, the limit (max_waiting).")
            case "max_waiting" | "tokens_per_minute" as limit:
                amount = "waiting jobs" if limit == "max_waiting" else "tokens a minute"
                message = f"This tenant may have {result.limit} {amount}, the limit ({limit})."
                if not result.limit:
                    message = f"This tenant may not queue jobs: its {limit} is 0."
                raise RateLimited(message, limit, result.retry_after_ms / 1000)
        return result.unread > 0

    async def abort(self, rid: str) -> None:
        command = encode(Abort(rid=rid))
        await self._retry(lambda: self._aborts.call(command), NEVER)

    async def forget(self, rid: str, *, when_ended: bool, keep_letters: bool = False) -> bool:
        """Erase a job. False if it has not ended, unless it is to be erased `when_ended`."""
        item: ForgetItem = {"rid": rid, "when_ended": when_ended, "keep_letters": keep_letters}
        return await self._retry(lambda: self._forgets.call(item), NEVER)

    async def inspect(self, rid: str, deadline: Deadline = NEVER) -> JobRecord:
        return await self.call(lambda: self._inspections.call(rid), deadline)

    async def read(
        self, key: str, cursor: str, wait_s: float, deadline: Deadline = NEVER, last_count: int = 0
    ) -> list[Entry]:
        """Entries after the cursor, or none if `wait_s` or the deadline passes first.

        `last_count` is the number of entries that the caller's previous read gave.
        """
        if last_count >= FEW_ENTRIES and (page := await self.page(key, f"({cursor}", deadline)):
            return page

        def wait() -> Awaitable[list[Entry] | None]:
            return self._reader.wait(key, cursor, min(wait_s, deadline.left_s))

        # A wait keeps the deadline itself, and a second timer would slow every event.
        found = None if deadline.has_passed else await self._retry(wait, deadline, is_read=True)
        if found is None:
            return await self.call(lambda: self._reader.read_now(key, cursor), deadline)
        return found

    async def page(self, key: str, start: str, deadline: Deadline = NEVER) -> list[Entry]:
        """A bounded number of bytes of a stream, from `start` as XRANGE takes it."""
        request: PageRequest = {"key": key, "start": start}
        while (page := await self.call(lambda: self._pages.call(request), deadline)) is None:
            pass  # other callers' pages have filled the reply
        return page

    @asynccontextmanager
    async def enforce(self, deadline: Deadline) -> AsyncIterator[None]:
        """Raise NoAnswer in the block at the deadline's cutoff, even if a call is hanging."""
        if deadline.cutoff == math.inf:
            yield
            return
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def check_at(due: float, is_first: bool) -> None:
            nonlocal timer
            now = time.monotonic()
            timer = loop.call_later(due - now, check, due, now, time.thread_time(), is_first)

        def check(due: float, since: float, cpu_s: float, is_first: bool) -> None:
            now = time.monotonic()
            # If thousands of waits end together, our own CPU is the delay, and not Redis.
            is_busy = time.thread_time() - cpu_s > _BUSY_SHARE * (now - since)
            if is_first and deadline.extend_after_stall(due):
                check_at(deadline.cutoff, False)
            elif is_busy and (is_first or self._answered_at > since):
                check_at(now + _RECHECK_S, False)
            else:
                limit.reschedule(0)

        deadline.extend_after_stall(deadline.cutoff)
        check_at(deadline.cutoff, True)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            cause = f"Redis at {self.store.address} cannot be reached, or is too slow"
            raise NoAnswer(f"Gave up after {deadline.timeout_s:g} s: {cause}.") from None
        finally:
            timer.cancel()

    async def call(self, attempt: Callable[[], Awaitable[_T]], deadline: Deadline = NEVER) -> _T:
        """Make an idempotent call to `store`, and repeat it while Redis is unavailable."""
        if deadline.cutoff == math.inf:
            return await self._retry(attempt, deadline)
        async with self.enforce(deadline):
            return await self._retry(attempt, deadline)

    async def _retry(
        self, attempt: Callable[[], Awaitable[_T]], deadline: Deadline, is_read: bool = False
    ) -> _T:
        down_since: float | None = None

        def should_retry(_: StoreUnavailable) -> bool:
            nonlocal down_since
            now = time.monotonic()
            # One read may wait through several outages, and each has its own time.
            if down_since is None or (is_read and down_since < self._reader.answered_at):
                down_since = now
            limit_s = _reconnect_s.get(self._reconnect_s)
            in_time = not deadline.has_passed and now < down_since + limit_s
            # A Redis that has never answered is more likely a wrong URL than a restart.
            return self.store.reached and in_time

        def checked() -> Awaitable[_T]:
            if self._closed:
                raise InvalidRequest("This client is closed.")
            return attempt()

        if not self._calls:
            self._asked_at = time.monotonic()
        self._calls += 1
        try:
            answer = await retry(checked, should_retry, _LONGEST_PAUSE_S)
        except StoreUnavailable as error:
            raise ServerUnavailable(str(error)) from None
        except StoreError as error:
            raise (Overloaded if error.code == "OOM" else ServerError)(str(error)) from None
        finally:
            self._calls -= 1
        if not is_read:  # a read also ends when its time is up
            self._answered_at = time.monotonic()
        return answer
