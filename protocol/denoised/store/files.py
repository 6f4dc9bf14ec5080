"""The records of uploaded files and of batches. `lua/files.lua` describes their keys.

Each class takes the store of the shared keys. Its methods raise as that store's do, and may be
repeated. What a record says is the gateway's affair, so it passes through as JSON.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict, cast

from denoised.store.queue import QueueStore
from denoised.store.types import parse_text

PAGE = 256  # the most entries that one call gives

Stop = Literal["cancelled", "expired"]  # why no more of a batch's rows may start
BatchEnding = Literal["completed", "failed", "cancelled", "expired"]
Creation = Literal["ok", "no_input", "too_many"]
QuotaLimit = Literal["bytes", "files"]


class NewFile(TypedDict):
    id: str
    record: str
    ttl_ms: int
    bytes: int


class Quota(TypedDict):
    """The most that one tenant may store."""

    bytes: int
    files: int


class DueRemoval(NamedTuple):
    name: str
    is_in_use: bool  # an open batch reads it
    is_overdue: bool  # for so long that its bytes are probably gone


class BatchRecord(NamedTuple):
    tenant: str
    request: bytes
    progress: bytes | None
    stop: Stop | None
    is_overdue: bool  # it expired so long ago that no gateway is likely to reach its files
    cancelled_at: int | None  # Unix seconds, as is `ended_at`
    ended_as: BatchEnding | None
    ended_at: int | None


class DueBatch(NamedTuple):
    """An open batch that no gateway holds."""

    id: str
    tenant: str
    input: str
    stop: Stop | None
    needs_files: bool  # if not, any gateway can end it


class BatchLease(TypedDict):
    id: str
    lease: str  # a random token
    lease_ms: int


class FileStore:
    def __init__(self, shared: QueueStore) -> None:
        self._shared = shared

    async def reserve(self, file_id: str) -> None:
        """Call it before writing a file's bytes. They are due in a day, unless it is added."""
        await self._shared.run("reserve_file", id=file_id)

    async def check(self, tenant: str, size: int, quota: Quota) -> QuotaLimit | None:
        """The limit that one more file of this size would pass."""
        limit = await self._shared.run(
            "file", action="check", tenant=tenant, bytes=size, quota=quota
        )
        return cast(QuotaLimit | None, parse_text(limit))

    async def add(self, tenant: str, file: NewFile, quota: Quota) -> QuotaLimit | None:
        """Store a file's record, or else return the limit that it would pass."""
        limit = await self._shared.run("file", action="add", tenant=tenant, file=file, quota=quota)
        return cast(QuotaLimit | None, parse_text(limit))

    async def read(self, tenant: str, file_id: str) -> bytes | None:
        record: bytes | None = await self._shared.run(
            "file", action="read", tenant=tenant, id=file_id
        )
        return record

    async def page(
        self, tenant: str, after: str | None, *, ascending: bool
    ) -> list[tuple[str, bytes | None]]:
        """The ids that follow `after`, each with its record unless that has expired."""
        rows = await self._shared.run(
            "file", action="list", tenant=tenant, after=after, ascending=ascending, count=PAGE
        )
        return [(name.decode(), record) for name, record in rows]

    async def delete(self, tenant: str, file_id: str) -> None:
        """Hide a file, and make its bytes due for removal."""
        await self._shared.run("file", action="delete", tenant=tenant, id=file_id)

    async def due(self, offset: int) -> list[DueRemoval]:
        """A page of the names in the storage whose time has come."""
        rows = await self._shared.run("file", action="due", offset=offset, count=PAGE)
        return [DueRemoval(name.decode(), bool(used), bool(late)) for name, used, late in rows]

    async def drop(self, name: str) -> None:
        """Forget a name whose bytes have been removed."""
        await self._shared.run("file", action="drop", id=name)


class BatchStore:
    def __init__(self, shared: QueueStore) -> None:
        self._shared = shared

    async def create(
        self, tenant: str, batch_id: str, input_id: str, request: str, window_s: int, max_open: int
    ) -> Creation:
        outcome = await self._shared.run(
            "create_batch",
            tenant=tenant,
            id=batch_id,
            input=input_id,
            request=request,
            window_ms=1000 * window_s,
            max_open=max_open,
        )
        return cast(Creation, outcome.decode())

    async def read(self, tenant: str, batch_id: str) -> BatchRecord | None:
        return _record(await self._shared.run("batch", action="read", tenant=tenant, id=batch_id))

    async def page(self, tenant: str, after: str | None) -> list[tuple[str, BatchRecord | None]]:
        """The ids before `after`, newest first, each with its record unless that has expired."""
        rows = await self._shared.run(
            "batch", action="list", tenant=tenant, after=after, count=PAGE
        )
        return [(name.decode(), _record(record)) for name, record in rows]

    async def cancel(self, tenant: str, batch_id: str) -> BatchRecord | None:
        """Ask for a batch to stop. It then ends as cancelled, unless it has ended already."""
        return _record(await self._shared.run("batch", action="cancel", tenant=tenant, id=batch_id))

    async def due(self, offset: int) -> list[DueBatch]:
        """A page of the batches that a gateway may take, those that have waited longest first."""
        rows = await self._shared.run("batch", action="due", offset=offset, count=PAGE)
        return [
            DueBatch(name.decode(), tenant.decode(), source.decode(), _stop(stop), bool(needs))
            for name, tenant, source, stop, needs in filter(None, rows)
        ]

    async def lease(self, lease: BatchLease) -> BatchRecord | None:
        """Take a batch. None if another gateway holds it, or it has ended."""
        return _record(await self._shared.run("batch", action="lease", **lease))

    async def renew(
        self, lease: BatchLease, progress: str | None = None
    ) -> Stop | Literal["lost"] | None:
        """Keep a lease, and store any progress, unless another gateway has taken the batch."""
        answer = await self._shared.run("batch", action="renew", **lease, progress=progress)
        return cast(Stop | Literal["lost"] | None, parse_text(answer))

    async def release(self, lease: BatchLease) -> bool:
        """Give a lease up, if it is still held. Returns whether the batch has ended."""
        return bool(await self._shared.run("batch", action="release", **lease))

    async def finish(
        self, lease: BatchLease, ended_as: BatchEnding, progress: str, files: Sequence[NewFile]
    ) -> None:
        """End a batch, add its files and announce it, unless the lease has been lost."""
        await self._shared.run(
            "batch", action="finish", **lease, ended_as=ended_as, progress=progress, files=files
        )


def _stop(value: bytes | None) -> Stop | None:
    return cast(Stop | None, parse_text(value))


def _seconds(ms: bytes | None) -> int | None:
    return None if ms is None else int(ms) // 1000


def _record(row: list[Any] | None) -> BatchRecord | None:
    if row is None:
        return None
    tenant, request, progress, stop, is_overdue, cancelled_at, ended_as, ended_at = row
    return BatchRecord(
        tenant.decode(),
        request,
        progress,
        _stop(stop),
        bool(is_overdue),
        _seconds(cancelled_at),
        cast(BatchEnding | None, parse_text(ended_as)),
        _seconds(ended_at),
    )
