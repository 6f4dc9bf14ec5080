"""Reads new commands, checks them, and moves their jobs into the queue's lanes.

Intake runs however busy the engine is, which is how an abort overtakes a backlog.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import structlog

from denoised.protocol.codec import decode_command, encoding_of
from denoised.protocol.commands import Abort, Generate, ServingCommand, Shutdown
from denoised.protocol.records import RecordError
from denoised.protocol.scan import Sender, sender_of
from denoised.runtime.event_loop import race
from denoised.store.errors import StoreError
from denoised.store.types import START, Entry, IntakeBatch, IntakeItem, id_order
from denoised.worker.service.queue.claimer import Claimer
from denoised.worker.service.queue.connection import QueueConnection, to_ms
from denoised.worker.service.settings import WorkerSettings

log = structlog.get_logger()

# Entries in one read. It is small, as XREADGROUP cannot limit bytes and any command may be huge.
_READ_COUNT = 4
_SMALL_BYTES = 65_536  # more than this is checked off the event loop
_LETTER_BYTES = 4096  # what a dead letter keeps of a refused command
_MAX_TRACEPARENT = 512
_STRANDED_MS = 1000
_STUCK_S, _RECHECK_S = 1.5, 0.25  # a read that finds nothing takes a second

# Bytes for each token: in a reply, as a delta of its own, in one snapshot, and as one scored token.
_REPLY, _DELTA, _SNAPSHOT, _SCORE = 30, 270, 12, 100
# Deleted snapshots that still take memory: Redis frees a short entry only with those around it.
_UNFREED_SNAPSHOTS = 170
_DEFAULT_TOKENS, _TEMPLATE_TOKENS = 4096, 256


class Intake:
    """To "take in" a command is to apply it and delete it from the `commands` stream."""

    def __init__(
        self,
        settings: WorkerSettings,
        context_length: int,
        connection: QueueConnection,
        rejoin: Callable[[], Awaitable[None]],
        claimer: Claimer,
    ) -> None:
        self.caught_up = asyncio.Event()  # with the commands that were there when it joined
        self._settings = settings
        self._context_length = context_length
        self._connection = connection
        self._rejoin = rejoin
        self._claimer = claimer
        self._is_busy = False  # the last read found more than a few
        self._is_behind = False  # it left some unread
        self._read_at = time.monotonic()
        self._abort_cursor = START
        self._oldest: Entry | None = None

    async def run(self) -> None:
        await race(self._take_in_order(), self._overtake_large_commands())

    async def _take_in_order(self) -> None:
        await self._catch_up()
        self.caught_up.set()
        while True:
            until = time.monotonic() + _STRANDED_MS / 1000
            while time.monotonic() < until:
                await self._take_in(lambda: self._new(block=True))
            while await self._take_in(lambda: self._stranded(_STRANDED_MS)):
                pass
            await self._take_in(self._skipped)

    async def _catch_up(self) -> None:
        """Take in the whole stream before the first claim, so that no aborted job runs."""
        now_ms = await self._connection.retry(self._connection.store.time_ms)
        # Applying an entry twice is harmless, so there is no need to wait for its reader.
        for read in (lambda: self._stranded(0), lambda: self._new(block=False)):
            while (taken := await self._take_in(read)) and id_order(taken[-1].id)[0] <= now_ms:
                pass

    async def _overtake_large_commands(self) -> None:
        """While large commands are slow to arrive, take in the small ones around them."""
        store, cursor, after_shutdown = self._connection.store, START, False
        while True:
            if time.monotonic() - self._read_at < _STUCK_S:
                cursor, after_shutdown = START, False
                await asyncio.sleep(_RECHECK_S)
                continue
            page = await self._connection.retry(partial(store.small_commands, cursor, _SMALL_BYTES))
            cursor, items = page.cursor, []
            for item in await self._classify(page.entries):
                # A shutdown keeps its place: after the jobs before it, and before the others.
                after_shutdown |= item["action"] == "shutdown"
                if item["action"] == "abort" or not after_shutdown:
                    items.append(item)
            if items:
                await self._connection.retry(partial(store.intake, self._intake_batch(items, [])))
            if not page.has_more:
                self.caught_up.set()  # every abort has been taken in, at least
                await asyncio.sleep(_RECHECK_S)

    async def _new(self, block: bool) -> list[Entry]:
        store, found = self._connection.store, []
        if block and not self._is_busy:
            found = await store.wait_for_commands(_READ_COUNT)
            if len(found) < _READ_COUNT:
                return found
        page = await store.new_commands(step=_READ_COUNT)
        self._is_behind = page.has_more
        self._is_busy = page.has_more or len(page.entries) >= _READ_COUNT
        return found + page.entries

    async def _stranded(self, idle_ms: int) -> list[Entry]:
        """Entries that were read, but whose reader died or never got the reply."""
        return await self._connection.store.stranded_commands(idle_ms, _READ_COUNT)

    async def _skipped(self) -> list[Entry]:
        """The oldest entry, if it was the oldest at the last check too.

        A replayed append-only file can put one behind the group's position, where no read finds it.
        """
        before, self._oldest = self._oldest, await self._connection.store.oldest_command()
        return [before] if before and before == self._oldest else []

    async def _take_in(self, read: Callable[[], Awaitable[list[Entry]]]) -> list[Entry]:
        """Read a batch of commands, apply it, and return it."""
        self._read_at = time.monotonic()
        batch = await self._connection.retry(lambda: self._read(read))
        if not batch:
            return batch
        items = await self._classify(batch)
        intake = self._intake_batch(items, await self._early_aborts() if self._is_behind else [])
        # A burst is taken in first, so that its aborts and priorities count before any claim.
        may_claim = not self._is_behind and self.caught_up.is_set()
        if may_claim and await self._claimer.take_in(intake):
            await asyncio.sleep(0)  # its jobs go to the engine before the next read goes out
        else:
            await self._connection.retry(partial(self._connection.store.intake, intake))
        return batch

    async def _classify(self, batch: list[Entry]) -> list[IntakeItem]:
        if sum(len(value) for entry in batch for value in entry.fields.values()) < _SMALL_BYTES:
            return classify(batch, self._settings, self._context_length)
        return await asyncio.to_thread(classify, batch, self._settings, self._context_length)

    def _intake_batch(self, items: list[IntakeItem], early_aborts: list[IntakeItem]) -> IntakeBatch:
        return {
            "items": items,
            "early_aborts": early_aborts,
            "max_waiting": self._settings.max_waiting,
            "max_waiting_per_user": self._settings.max_waiting_per_user,
        }

    async def _early_aborts(self) -> list[IntakeItem]:
        """Aborts among the newest commands, so that none waits for a whole burst to be read."""
        page = await self._connection.retry(
            partial(self._connection.store.newest_aborts, self._abort_cursor, _READ_COUNT)
        )
        self._abort_cursor = page.cursor
        return _aborts_among(page.entries, self._settings)

    async def _read(self, read: Callable[[], Awaitable[list[Entry]]]) -> list[Entry]:
        try:
            return await read()
        except StoreError as error:
            if error.code != "NOGROUP":
                raise
        await self._rejoin()  # Redis has lost the stream
        return []


def classify(batch: list[Entry], settings: WorkerSettings, context_length: int) -> list[IntakeItem]:
    """Check each command, and say what `lua/commands.lua` is to do with it."""
    return [_item(entry, settings, context_length) for entry in batch]


def _aborts_among(batch: list[Entry], settings: WorkerSettings) -> list[IntakeItem]:
    aborts: list[IntakeItem] = []
    for entry in batch:
        with suppress(RecordError):  # it is refused in its turn
            if isinstance(command := _decode(entry.fields[b"data"], settings), Abort):
                aborts.append({"entry": entry.id, "action": "abort", "rid": command.rid})
    return aborts


def _item(entry: Entry, settings: WorkerSettings, context_length: int) -> IntakeItem:
    data = entry.fields.get(b"data")
    if data is None:
        return _refusal(entry.id, b"", RecordError("The entry has no field named data."))
    try:
        command = _decode(data, settings)
    except RecordError as error:
        return _refusal(entry.id, data, error)
    except Exception:
        # The entry would come back to every worker in turn, and stop the whole queue.
        log.exception("command hit a bug", entry=entry.id)
        return _refusal(entry.id, data, RecordError("The command could not be read."))
    match command:
        case Generate():
            item = _job_item(entry.id, command, data, settings.max_wait_s)
            item["event_bytes"] = str(event_bytes(command, len(data), settings, context_length))
            item["estimate"] = str(min(command.estimated_tokens(), context_length))
            return item
        case Abort():
            return {"entry": entry.id, "action": "abort", "rid": command.rid}
        case Shutdown():
            return {"entry": entry.id, "action": "shutdown"}
    log.info("command ignored", type=command.type)
    return {"entry": entry.id, "action": "ignore"}


def _decode(data: bytes, limits: WorkerSettings) -> ServingCommand:
    return decode_command(data, max_bytes=limits.max_command_bytes, max_depth=limits.max_depth)


def _job_item(
    entry_id: str, command: Generate, data: bytes, max_wait_s: float | None
) -> IntakeItem:
    item = _item_with_sender(entry_id, "generate", command, data)
    item["digest"] = command.digest()
    item["created"] = None if command.created_time is None else repr(command.created_time)
    item["lane"] = command.lane
    limits = [] if command.expires_ms is None else [(command.expires_ms, "expires_ms")]
    if max_wait_s is not None:
        limits.append((to_ms(max_wait_s), "max_wait_s"))
    if limits:
        wait_ms, name = min(limits)
        item["expires_ms"] = wait_ms
        item["expiry_message"] = f"The job was not started within {wait_ms} ms, the limit ({name})."
    return item


def _refusal(entry_id: str, data: bytes, error: RecordError) -> IntakeItem:
    sender = sender_of(data)
    log.warning("command refused", entry=entry_id, rid=sender.rid, reason=error.message)
    item = _item_with_sender(entry_id, "refuse", sender, data)
    item["message"], item["param"] = error.message, error.param
    if len(data) > _SMALL_BYTES:  # a dead letter keeps only the start, so no script need read more
        item["head"] = data[:_LETTER_BYTES]
    return item


def _item_with_sender(
    entry_id: str, action: Literal["generate", "refuse"], sender: Generate | Sender, data: bytes
) -> IntakeItem:
    """An item with the fields that say where and how its job is answered."""
    traceparent = sender.traceparent
    return {
        "entry": entry_id,
        "action": action,
        "rid": sender.rid,
        "encoding": encoding_of(data),
        "user": sender.user,
        "notify": sender.notify,
        "tenant": sender.tenant,
        # One that is too long is cut, but stays too long to be valid.
        "traceparent": traceparent[: _MAX_TRACEPARENT + 1] if traceparent else None,
    }


def event_bytes(command: Generate, size: int, settings: WorkerSettings, context_length: int) -> int:
    """An upper estimate of the Redis memory that a job's events take, at its full `max_tokens`.

    `size` is the length of its command in bytes.
    """
    params = command.sampling_params
    given = {name: getattr(params, name) for name in params.model_fields_set}
    values = settings.defaults | {name: value for name, value in given.items() if value is not None}
    wanted = values.get("max_tokens", params.max_tokens)
    if wanted is None:
        wanted = settings.default_max_tokens or _DEFAULT_TOKENS
    copies = 1 + command.stream
    per_token = _REPLY + _DELTA * command.stream
    if command.stream and command.stream_mode == "denoise":
        per_token += _SNAPSHOT * (settings.max_snapshots + _UNFREED_SNAPSHOTS)
    if (alternatives := values.get("logprobs")) is not None:
        per_token += copies * _SCORE * (1 + alternatives)
    total = per_token * min(wanted, settings.max_output_tokens or context_length, context_length)
    if (alternatives := values.get("prompt_logprobs")) is not None:
        kept = values.get("truncate_prompt_tokens") or -1
        prompt_tokens = min(
            size + _TEMPLATE_TOKENS, kept if kept > 0 else context_length, context_length
        )
        total += _SCORE * (1 + alternatives) * prompt_tokens
    return int(total)
