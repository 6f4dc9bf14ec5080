"""Files: a record in Redis and bytes in the storage, kept in step through kills and outages."""

import re
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, TypeVar

from denoised.client import DenoisedError
from denoised.gateway.batches.protocol import FILE_PREFIX, FileObject, new_id
from denoised.gateway.batches.storage import Storage, StorageError
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.protocol.records import quoted
from denoised.store.files import PAGE, FileStore, Quota, QuotaLimit

_MAX_FILES = 100_000  # of one tenant
_LOOK_AGAIN_S = 600.0  # for bytes that were not in this gateway's storage

_T = TypeVar("_T")


def is_id(text: str, prefix: str) -> bool:
    return bool(re.fullmatch(prefix + "[0-9a-f]{32}", text))


def no_file(file_id: str, param: str | None = None) -> GatewayError:
    message = f"There is no file {quoted(file_id)}. It may have expired."
    return GatewayError("not_found", message, param)


async def all_pages(read: Callable[[int], Awaitable[Sequence[_T]]]) -> AsyncIterator[_T]:
    """The entries of a list that is read by offset. If it changes meanwhile, some are missed."""
    offset = 0
    while True:
        for entry in (page := await read(offset)):
            yield entry
        if len(page) < PAGE:
            return
        offset += PAGE


class Files:
    """Its methods raise GatewayError or DenoisedError."""

    def __init__(self, gateway: Gateway) -> None:
        self.storage = Storage(gateway.settings.files_location)
        self.store = FileStore(gateway.shared.store)
        self._gateway = gateway
        self._call = gateway.shared.call
        self._quota = Quota(bytes=gateway.settings.max_stored_bytes, files=_MAX_FILES)
        self._not_found_at: dict[str, float] = {}  # of the names that are due

    async def write(
        self,
        pieces: AsyncIterable[bytes],
        filename: str,
        purpose: Literal["batch", "batch_output"],
        ttl_s: int,
    ) -> FileObject:
        """Store a new file's bytes. They are removed within a day, unless its record is added."""
        file_id = new_id(FILE_PREFIX)
        await self._gateway.call_promptly(partial(self.store.reserve, file_id))
        try:
            size = await self.storage.write(file_id, pieces)
        except BaseException:
            self._gateway.spawn(self.discard(file_id))
            raise
        now = int(time.time())
        return FileObject(
            id=file_id,
            bytes=size,
            created_at=now,
            expires_at=now + ttl_s,
            filename=filename,
            purpose=purpose,
        )

    async def check_room(self, tenant: str, size: int) -> None:
        """Raise unless the tenant may store one more file of this size."""
        if limit := await self._gateway.call_promptly(
            partial(self.store.check, tenant, size, self._quota)
        ):
            raise self._no_room(limit)

    async def add(self, tenant: str, file: FileObject) -> None:
        """Record an upload, unless others have taken its room meanwhile."""
        add = partial(self.store.add, tenant, file.for_store(), self._quota)
        if limit := await self._gateway.call_promptly(add):
            self._gateway.spawn(self.discard(file.id))
            raise self._no_room(limit)

    async def find(self, tenant: str, file_id: str, param: str | None = None) -> FileObject:
        """A tenant's file. Another tenant's is reported as not found."""
        if is_id(file_id, FILE_PREFIX):
            read = partial(self.store.read, tenant, file_id)
            if record := await self._gateway.call_promptly(read):
                return FileObject.model_validate_json(record)
        raise no_file(file_id, param)

    async def delete(self, tenant: str, file_id: str) -> None:
        """Hide a file at once. Its bytes go as soon as no open batch reads them."""
        await self.find(tenant, file_id)
        await self._gateway.call_promptly(partial(self.store.delete, tenant, file_id))

    async def discard(self, name: str) -> None:
        """Remove bytes that nothing refers to. If that fails, a sweep removes them later."""
        with suppress(DenoisedError):
            if await self._try_to_remove(name):
                await self._call(partial(self.store.drop, name))

    async def sweep(self) -> None:
        """Remove the bytes that are due. Those that are not here are left to another gateway."""
        not_found_at, now = {}, time.monotonic()
        async for due in all_pages(lambda offset: self._call(partial(self.store.due, offset))):
            if due.is_in_use:
                continue
            if now < self._not_found_at.get(due.name, -_LOOK_AGAIN_S) + _LOOK_AGAIN_S:
                not_found_at[due.name] = self._not_found_at[due.name]
            elif await self._try_to_remove(due.name) or due.is_overdue:
                await self._call(partial(self.store.drop, due.name))
            else:
                not_found_at[due.name] = now
        self._not_found_at = not_found_at

    def _no_room(self, limit: QuotaLimit) -> GatewayError:
        name = " (max_stored_bytes)" if limit == "bytes" else ""
        cause = f"This tenant may store {self._quota[limit]} {limit}, the limit{name}."
        return invalid(f"{cause} Delete some files.")

    async def _try_to_remove(self, name: str) -> bool:
        try:
            return await self.storage.remove(name)
        except StorageError:  # one that cannot be removed must not hold up the others
            return False
