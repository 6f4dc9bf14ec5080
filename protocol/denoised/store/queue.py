"""One queue in Redis, with a typed method for each Lua script and for each plain command."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, cast

import msgpack
from redis import exceptions

from denoised.protocol.commands import DEFAULT_TENANT
from denoised.protocol.limits import MAX_COMMAND_BYTES, MAX_WAITING
from denoised.protocol.scan import sender_of
from denoised.store.connection import Command, NodePool, translate
from denoised.store.errors import StoreError, StoreUnavailable
from denoised.store.keys import Keys
from denoised.store.routing import router_for
from denoised.store.types import (
    START,
    ClaimRequest,
    ClaimResult,
    Entry,
    EntryPage,
    ForgetItem,
    HeartbeatResult,
    Indexing,
    IntakeBatch,
    JobPage,
    JobRecord,
    Lease,
    LeaseState,
    Letter,
    LetterPage,
    ListedJob,
    Needs,
    PageRequest,
    Presence,
    QueueLimits,
    QueueState,
    Removal,
    ResponseAction,
    ResponseState,
    Retention,
    ServedModel,
    SettingsCopy,
    SubmitItem,
    SubmitResult,
    UnreadCount,
    UsagePage,
    Write,
    parse_entries,
    parse_map,
    parse_text,
)
from denoised.store.url import read_url

_MAX_REDIRECTS = 4
_STAGED_BYTES = 2**18
# The consumer group of the command stream. All workers share one consumer of the same name, so a
# worker that has gone leaves nothing behind.
_GROUP = "workers"
_UNDECLARED = "refuses scripts that use undeclared keys, as Denoised's do. See docs/servers.md."
_LEASE_STATES: dict[bytes, LeaseState] = {b"ok": "ok", b"abort": "abort", b"lost": "lost"}


class QueueStore:
    """Every method raises StoreError, or StoreUnavailable if trying again may help.

    A method that is named after a file in `lua/` runs that script. One that takes a sequence gives
    one result for each item, so that callers can batch.
    """

    def __init__(self, url: str, keys: Keys, connections: int = 16) -> None:
        self._url = parsed = read_url(url)
        self.keys = keys
        self.address = parsed.address
        self.reached = False  # whether anything at this URL has ever answered
        # The socket timeout also ends a blocked read, and is what notices a dead connection.
        self._block_ms = max(1, int(min(1.0, parsed.options["socket_timeout"] / 2) * 1000))
        self._router = router_for(parsed, connections, keys.commands)
        # While a slot moves, a script would fail halfway, at the first key that is not there. With
        # a declared key that never exists, a cluster refuses the whole script until it has moved.
        self._declared = (2, keys.commands, f"{keys.commands}:absent")  # numkeys, then KEYS

    async def close(self) -> None:
        await self._router.close()

    # Producers

    async def submit(self, items: Sequence[SubmitItem]) -> list[SubmitResult]:
        """Add `generate` commands and record their jobs."""
        # These limits hold until a worker has joined and stored its own.
        replies = await self.run(
            "submit", items=items, max_command_bytes=MAX_COMMAND_BYTES, max_waiting=MAX_WAITING
        )
        return [SubmitResult(outcome.decode(), *details) for outcome, *details in replies]

    async def abort(self, commands: Sequence[bytes]) -> list[str]:
        """Add encoded `abort` commands, even if Redis is full. Returns their entry ids."""
        return [entry_id.decode() for entry_id in await self.run("abort", commands=commands)]

    async def forget(self, items: Sequence[ForgetItem]) -> list[bool]:
        """Erase jobs. False for one that has not ended, unless it is to be erased `when_ended`."""
        return [bool(done) for done in await self.run("forget", items=items)]

    async def inspect(self, rids: Sequence[str]) -> list[JobRecord]:
        return [_job_record(*row) for row in await self.run("inspect", rids=rids)]

    async def status(self, unread_count: UnreadCount | None = None) -> QueueState:
        """The backlog and the workers. A call counts one more page of the unread commands."""
        reply = await self.run("status", unread_count=unread_count)
        *figures, count, is_exact, aof_enabled, near_eviction, waits_for_memory = reply
        waiting, held_back, running, dead, oldest_wait_ms, model, workers = figures
        return QueueState(
            waiting=waiting,
            held_back=held_back,
            running=running,
            dead=dead,
            oldest_wait_ms=oldest_wait_ms,
            model=model,
            workers=workers,
            unread_count=UnreadCount(*count),
            is_exact=bool(is_exact),
            append_only=aof_enabled != b"0" if aof_enabled else None,
            near_eviction=bool(near_eviction),
            waits_for_memory=bool(waits_for_memory),
        )

    async def list_jobs(self, source: str, cursor: bytes | None, user: str | None) -> JobPage:
        """One page of open jobs. `source` is "unread", "running" or the name of a lane."""
        owner = None if user is None else user.encode(errors="surrogatepass")
        reply = await self.run("list_jobs", source=source, cursor=cursor, user=owner)
        cursor, now_ms, rows, lanes = reply
        jobs = [_unread_job(*row) if source == "unread" else _listed_job(*row) for row in rows]
        wanted = [job for job in jobs if job and user in (None, job.user)]
        return JobPage(wanted, cursor, now_ms, [lane.decode() for lane in lanes])

    async def dead_letters(self, after: str = START, *, only_id: str | None = None) -> LetterPage:
        """One page of dead letters, oldest first."""
        page = _entry_page(await self.run("dead_letters", after=after, id=only_id))
        letters = [
            Letter(letter_id, fields[b"rid"].decode(), fields[b"reason"].decode(), fields[b"data"])
            for letter_id, fields in page.entries
        ]
        return LetterPage(letters, page.cursor, page.has_more)

    async def remove_letter(self, letter_id: str) -> None:
        await self.run("remove_letter", id=letter_id)

    async def bookmark(self, feed: str, cursor: str | None = None) -> str:
        """How far a feed of endings has been read, after moving that forward to `cursor`."""
        position: bytes = await self.run("bookmark", name=feed, cursor=cursor)
        return position.decode()

    async def copy_settings(self, items: Sequence[SettingsCopy]) -> None:
        """Store this queue's copies of tenants' settings. `tenants.py` has the records."""
        await self.run("copy_settings", items=items)

    async def read_usage(self, day: int, last_day: int, cursor: bytes | None) -> UsagePage | None:
        """One page of the totals of the first of these days that has any."""
        reply = await self.run("read_usage", day=day, last_day=last_day, cursor=cursor)
        if reply is None:
            return None
        day, cursor, flat = reply
        rows = {}
        for field, row in parse_map(flat).items():
            tenant, _, model = field.decode().partition(" ")
            rows[tenant, model] = msgpack.unpackb(row)
        return UsagePage(day, None if cursor == b"0" else cursor, rows)

    async def remove_queue(self) -> Removal:
        """Delete an empty queue, except for what expires by itself."""
        while (outcome := (await self.run("remove_queue")).decode()) == "more":
            pass
        return cast(Removal, outcome)

    async def find_queues(self, on_name: Callable[[str], None], having: str = "commands") -> None:
        """Report each queue that has a key of this name as it is found, perhaps twice.

        All shards are scanned at once, so one that is down hides no other's. It raises afterwards.
        """

        async def scan(node: NodePool) -> None:
            cursor, pattern = None, self.keys.in_any_queue(having)
            while cursor != b"0":
                command: Command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 2000)
                try:
                    cursor, keys = await node.call(command)
                except (exceptions.RedisError, OSError) as error:
                    raise self._failure(error, node) from None
                self.reached = True
                for key in keys:
                    if name := self.keys.queue_of(key.decode(errors="replace"), having):
                        on_name(name)

        scans = map(scan, await self._router.primaries())
        for error in await asyncio.gather(*scans, return_exceptions=True):
            if error:
                raise error

    # Reading streams

    async def read(
        self, cursors: Mapping[str, str], count: int, *, block: bool = True
    ) -> dict[str, list[Entry]]:
        """Entries after each stream's cursor. With `block`, wait up to a second for the first."""
        wait = ("BLOCK", self._block_ms) if block else ()
        streams = ("STREAMS", *cursors, *cursors.values())
        reply = await self.call("XREAD", "COUNT", count, *wait, *streams)
        return {key.decode(): parse_entries(found) for key, found in reply or ()}

    async def read_pages(self, requests: Sequence[PageRequest]) -> list[list[Entry] | None]:
        """A bounded number of bytes of each stream. None if earlier pages have filled the reply."""
        pages = await self.run("read_pages", items=requests)
        return [None if page is None else parse_entries(page) for page in pages]

    async def unblock(self, reader: str) -> None:
        """End a blocked `read` that includes the stream `keys.unblock(reader)`."""
        await self.run("unblock", reader=reader)

    # The gateway

    async def response(
        self, action: ResponseAction, rid: str, record: bytes | None = None
    ) -> ResponseState:
        """Act on what the Responses API keeps beside a job. Only "save" takes a `record`."""
        stored, cancelled = await self.run("response", action=action, rid=rid, record=record)
        return ResponseState(stored, bool(cancelled))

    async def worker_expiries(self) -> dict[str, float]:
        """When each worker counts as gone, by its id. Every heartbeat moves that time."""
        flat = await self.call("ZRANGE", self.keys.workers, 0, -1, "WITHSCORES")
        return {name.decode(): float(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}

    async def tokenizer_hash(self, model: str) -> bytes | None:
        """None unless the queue serves this model."""
        name, digest = await self.call("HMGET", self.keys.model, "name", "tokenizer_hash")
        return digest if name == model.encode() else None

    async def tokenizer_files(self, digest: bytes) -> bytes | None:
        """The tokenizer's files as JSON. None unless they still have this hash."""
        stored, text = await self.call("HMGET", self.keys.model, "tokenizer_hash", "tokenizer")
        return text if stored == digest else None

    async def key_count(self) -> int:
        """How many keys the Redis node that holds this queue has in all."""
        return int(await self.call("DBSIZE"))

    # Workers: membership

    async def join(
        self, presence: Presence, model: ServedModel, limits: QueueLimits, *, load: int, room: int
    ) -> str | None:
        """Add a worker to the queue. If live workers serve another model, return its name."""
        other = await self.run(
            "join", **presence, model=model, **limits, load=load, room=room, group=_GROUP
        )
        return parse_text(other)

    async def heartbeat(
        self, presence: Presence, leases: Sequence[Lease], *, renew: bool, max_attempts: int
    ) -> HeartbeatResult:
        """Keep a worker alive, `renew` its leases, and take back the jobs of lost workers."""
        is_member, taken_back, states = await self.run(
            "heartbeat", **presence, leases=leases, renew=renew, max_attempts=max_attempts
        )
        return HeartbeatResult(bool(is_member), taken_back, [_LEASE_STATES[s] for s in states])

    async def leave(self, worker: str, max_attempts: int | None) -> int:
        """Hand back a worker's jobs, and count them. With `max_attempts`, each loses an attempt."""
        return int(await self.run("leave", worker=worker, max_attempts=max_attempts))

    async def sweep(self) -> bool:
        """Remove a few expired snapshots and dead letters. Returns whether more are due."""
        return bool(await self.run("sweep"))

    async def index_lanes(self, worker: str, lease_ms: int, *, was_blocked: bool) -> Indexing:
        """Do one more page of the migration from layout 1, or of the check after a restart."""
        reply = await self.run(
            "index_lanes", worker=worker, lease_ms=lease_ms, was_blocked=was_blocked
        )
        return cast(Indexing, reply.decode())

    # Workers: reading commands

    async def wait_for_commands(self, count: int) -> list[Entry]:
        """Commands that no worker has read. Waits up to a second for the first."""
        reader = ("GROUP", _GROUP, _GROUP, "COUNT", count, "BLOCK", self._block_ms)
        reply = await self.call("XREADGROUP", *reader, "STREAMS", self.keys.commands, ">")
        return parse_entries(reply[0][1]) if reply else []

    async def new_commands(self, step: int) -> EntryPage:
        """Many more of those, `step` at a time, up to a limit in bytes. It does not wait."""
        return _entry_page(await self.run("new_commands", group=_GROUP, step=step))

    async def small_commands(self, after: str, max_bytes: int) -> EntryPage:
        """The small commands after a cursor, whether or not a worker has read them."""
        return _entry_page(await self.run("small_commands", after=after, max_bytes=max_bytes))

    async def newest_aborts(self, after: str, step: int) -> EntryPage:
        """What looks like an abort among the newest commands after a cursor."""
        return _entry_page(await self.run("newest_aborts", after=after, step=step))

    async def stranded_commands(self, idle_ms: int, count: int) -> list[Entry]:
        """Commands that were read at least `idle_ms` ago, but never taken in."""
        command, cursor = ("XAUTOCLAIM", self.keys.commands, _GROUP, _GROUP, idle_ms), b"0-0"
        while True:
            cursor, found, *_ = await self.call(*command, cursor, "COUNT", count)
            if found or cursor == b"0-0":
                return parse_entries(found)

    async def oldest_command(self) -> Entry | None:
        found = parse_entries(await self.call("XRANGE", self.keys.commands, "-", "+", "COUNT", 1))
        return found[0] if found else None

    async def time_ms(self) -> int:
        """Redis's clock, which entry ids follow."""
        seconds, micros = await self.call("TIME")
        return int(seconds) * 1000 + int(micros) // 1000

    # Workers: jobs

    async def intake(self, batch: IntakeBatch) -> None:
        """Apply commands that a worker has read and checked, and delete them from the stream."""
        await self.run("intake", intake=batch, group=_GROUP)

    async def claim(self, request: ClaimRequest) -> ClaimResult:
        """Lease a worker its share of the waiting jobs."""
        reply = await self.run("claim", **request, group=_GROUP)
        jobs, commands, now_ms, shutdown, held_back, waiting, open_jobs = reply
        return ClaimResult(
            msgpack.unpackb(jobs), commands, now_ms, shutdown > 0, held_back > 0, waiting, open_jobs
        )

    async def publish(
        self, writes: Sequence[Write], retention: Retention, padding_bytes: int = 0
    ) -> list[LeaseState]:
        """Store jobs' new events. `padding_bytes` only makes the request larger."""
        writes = [await self._stage(write) if _starts_large(write) else write for write in writes]
        states = await self.run("publish", writes=writes, padding=bytes(padding_bytes), **retention)
        return [_LEASE_STATES[state] for state in states]

    async def _stage(self, write: Write) -> Write:
        """Send a write's first event ahead, and return the rest. If refused, return it whole.

        Redis stores a large value in a tenth of the time if it does not pass through Lua. That
        works only for a job's first event, which is the one that has a prompt's scores.
        """
        (event, _), *rest = write["events"]
        try:
            key = await self.run("stage", rid=write["rid"], claim=write["claim"])
            added = key and await self.call(
                "XADD", key, "NOMKSTREAM", "MAXLEN", 1, "*", "data", event
            )
        except StoreUnavailable:
            raise
        except StoreError:
            return write  # `publish` may write even when Redis is full
        if not added:
            return write
        return write | {"events": rest, "staged": {"key": key.decode(), "id": added.decode()}}

    async def reroute(self, worker: str, lease: Lease, needs: Needs) -> bool:
        """Hand a job to workers that meet its needs. False if no live one does."""
        return bool(await self.run("reroute", worker=worker, **lease, **needs))

    async def read_command(self, rid: str) -> bytes | None:
        """A job's command, which `claim` leaves out if it is long."""
        command: bytes | None = await self.call("HGET", self.keys.job(rid), "data")
        return command

    async def read_events(self, rid: str) -> list[Entry]:
        """A job's whole reply stream."""
        return parse_entries(await self.call("XRANGE", self.keys.reply(rid), "-", "+"))

    # Sending

    async def check_undeclared_keys(self) -> None:
        """Raise unless a script may write to a key that its call does not declare."""
        absent = f"{self.keys.commands}:absent"  # so nothing is changed
        try:
            await self.call("EVAL", "redis.call('UNLINK', KEYS[1])", 1, absent)
        except StoreUnavailable:
            raise
        except StoreError:
            return  # refused for another reason, such as the ACL of a user who only reads
        try:
            await self.call("EVAL", "redis.call('UNLINK', ARGV[1])", 1, self.keys.commands, absent)
        except StoreUnavailable:
            raise
        except StoreError:
            raise StoreError(f"Redis at {self.address} {_UNDECLARED}") from None

    async def call(self, *command: str | bytes | int) -> Any:
        """Send one command to the node that holds the queue, and return its raw reply."""
        redirects = 0
        while True:
            node = await self._router.node()
            try:
                reply = await node.call(command)
            except exceptions.MovedError as moved:  # so it was not carried out
                redirects += 1
                if redirects > _MAX_REDIRECTS or not self._router.redirect(node, moved.node_addr):
                    raise self._failure(moved, node) from None
            except (exceptions.RedisError, OSError) as error:
                raise self._failure(error, node) from None
            else:
                self.reached = True
                return reply

    async def run(self, script: str, /, **arguments: Any) -> Any:
        """Run `lua/<script>.lua`, which sees the arguments as the table `args`."""
        source, digest = _load(script)
        # Redis's msgpack has no bin type, and its strings hold any bytes.
        tail = (*self._declared, msgpack.packb(arguments, use_bin_type=False))
        try:
            return await self.call("EVALSHA", digest, *tail)
        except StoreError as error:
            if error.code != "NOSCRIPT":
                raise
        return await self.call("EVAL", source, *tail)

    def _failure(self, error: Exception, node: NodePool) -> StoreError:
        if str(error).startswith("LAYOUT "):
            return StoreError(f"Queue {self.keys.queue} {str(error).partition(' ')[2]}", "LAYOUT")
        failure = translate(error, self._url, node.address)
        if isinstance(failure, StoreUnavailable):
            self._router.invalidate(node)
            # The URL is right if Redis, a Sentinel or a cluster's node has answered.
            answered = isinstance(error, exceptions.ResponseError | exceptions.BusyLoadingError)
            self.reached |= answered or self._url.topology != "single"
        return failure


@cache
def _load(script: str) -> tuple[str, str]:
    """A script's source and SHA-1: its flags line, `layout.lua`, what it requires, and its body."""
    texts: dict[str, str] = {}  # each after what it requires

    def include(part: str) -> None:
        if part not in texts:
            text = (files("denoised.store") / "lua" / f"{part}.lua").read_text("utf-8")
            for required in re.findall(r"^-- requires (\w+)$", text, re.MULTILINE):
                include(required)
            texts[part] = text

    include("layout")
    include(script)
    flags, _, body = texts.pop(script).partition("\n")
    source = "\n".join([flags, *texts.values(), body])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _starts_large(write: Write) -> bool:
    event, is_snapshot = write["events"][0]
    return write["sequence"] == "1" and len(event) >= _STAGED_BYTES and not is_snapshot


def _entry_page(reply: list[Any]) -> EntryPage:
    entries, cursor, has_more = reply
    return EntryPage(parse_entries(entries), cursor.decode(), bool(has_more))


def _job_record(*row: Any) -> JobRecord:
    state, ahead, final_tokens, attempt, worker, ending_id, unread, digest, *details = row
    tenant, lane, waits_for, progress_ms = details
    digest = None if digest == b"malformed" else parse_text(digest)
    return JobRecord(
        state.decode(),
        ahead,
        final_tokens,
        attempt,
        parse_text(worker),
        parse_text(ending_id),
        unread,
        digest,
        parse_text(tenant),
        lane and lane.decode(),
        waits_for and waits_for.decode(),
        progress_ms,
    )


def _listed_job(*row: Any) -> ListedJob:
    entry_id, rid, state, user, attempt, worker, tenant = row
    return ListedJob(
        entry_id.decode(),
        rid.decode(),
        state.decode(),
        parse_text(user),
        attempt,
        parse_text(worker),
        tenant.decode(),
    )


def _unread_job(entry_id: bytes, data: bytes) -> ListedJob | None:
    sender = sender_of(data)
    if sender.rid is None:
        return None
    tenant = sender.tenant or DEFAULT_TENANT
    return ListedJob(entry_id.decode(), sender.rid, "queued", sender.user, 0, None, tenant)
