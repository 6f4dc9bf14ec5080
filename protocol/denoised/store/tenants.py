"""Tenants' settings.

The records are among the shared keys. In a Cluster a script reaches only its own queue's keys, so
each queue has a copy of what its scripts enforce. A change is copied to every queue that exists,
and a worker copies all records as it joins, which covers queues that are made later.
"""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from pydantic import BaseModel

from denoised.protocol.status import TenantSettings
from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from denoised.store.types import SettingsCopy, parse_map

_ENFORCED_BY_SCRIPTS = {"weight", "max_running", "max_waiting", "tokens_per_minute"}
_PAGE = 500


class TenantRecord(BaseModel):
    """The settings that were given for a tenant."""

    version: int = 0  # rises with every change, so that an older copy never replaces a newer
    everywhere: dict[str, Any] = {}
    by_queue: dict[str, dict[str, Any]] = {}

    def settings(self, queue: str | None = None) -> TenantSettings:
        return TenantSettings(**self.everywhere | self.by_queue.get(queue or "", {}))

    def copy_for(self, tenant: str, queue: str) -> SettingsCopy:
        enforced = self.settings(queue).model_dump(include=_ENFORCED_BY_SCRIPTS, exclude_none=True)
        text = json.dumps(enforced | {"version": self.version}, separators=(",", ":"))
        return {"tenant": tenant, "version": self.version, "settings": text}


class TenantStore:
    """Every method raises StoreError or StoreUnavailable, and may be repeated."""

    def __init__(self, url: str, keys: Keys) -> None:
        self._url = url
        self._keys = keys
        self._shared = QueueStore(url, keys.shared)

    async def close(self) -> None:
        await self._shared.close()

    async def get(self, tenant: str, queue: str | None = None) -> TenantSettings:
        """A tenant's settings in one queue, or those that hold unless a queue has its own."""
        return (await self.record(tenant)).settings(queue)

    async def record(self, tenant: str) -> TenantRecord:
        return _parse(await self._read(tenant))

    async def all(self) -> dict[str, TenantRecord]:
        """The tenants that have settings, by name."""
        records = {name: record async for page in self._pages() for name, record in page.items()}
        return {
            name: one for name, one in sorted(records.items()) if one.everywhere or one.by_queue
        }

    async def update(
        self, tenant: str, changes: Mapping[str, Any], queue: str | None = None
    ) -> TenantRecord:
        """Change some settings, in every queue or in one. Raises ValidationError for a bad one."""
        checked = TenantSettings(**changes).model_dump(mode="json", exclude_unset=True)

        def change(record: TenantRecord) -> None:
            for name, value in checked.items():
                # A queue serves one model, so a list of models is about all queues.
                if queue is None or name == "models":
                    record.everywhere[name] = value
                else:
                    record.by_queue.setdefault(queue, {})[name] = value

        return await self._change(tenant, change, queue)

    async def reset(self, tenant: str, queue: str | None = None) -> TenantRecord:
        """Drop all of a tenant's settings, or only those that it has for one queue."""

        def change(record: TenantRecord) -> None:
            if queue is None:
                record.everywhere, record.by_queue = {}, {}
            else:
                record.by_queue.pop(queue, None)

        return await self._change(tenant, change, queue)

    async def copy_all(self, store: QueueStore) -> None:
        """Bring one queue's copies up to date."""
        async for page in self._pages():
            queue = store.keys.queue
            if page:
                await store.copy_settings([one.copy_for(name, queue) for name, one in page.items()])

    async def _change(
        self, tenant: str, change: Callable[[TenantRecord], None], queue: str | None
    ) -> TenantRecord:
        while True:
            record = _parse(before := await self._read(tenant))
            queues = {self._keys.queue, queue or self._keys.queue, *record.by_queue}
            change(record)
            # From the clock, so that it also passes copies whose record Redis has lost.
            record.version = max(record.version + 1, await self._shared.time_ms())
            text = record.model_dump_json()
            if await self._shared.run("save_settings", tenant=tenant, before=before, record=text):
                break
        await self._shared.find_queues(queues.add)
        for name in sorted(queues):
            store = QueueStore(self._url, Keys(self._keys.prefix, name))
            try:
                await store.copy_settings([record.copy_for(tenant, name)])
            finally:
                await store.close()
        return record

    async def _read(self, tenant: str) -> bytes | None:
        text: bytes | None = await self._shared.call("HGET", self._shared.keys.settings, tenant)
        return text

    async def _pages(self) -> AsyncIterator[dict[str, TenantRecord]]:
        cursor, key = None, self._shared.keys.settings
        while cursor != b"0":
            cursor, flat = await self._shared.call("HSCAN", key, cursor or 0, "COUNT", _PAGE)
            yield {name.decode(): _parse(text) for name, text in parse_map(flat).items()}


def _parse(text: bytes | None) -> TenantRecord:
    return TenantRecord.model_validate_json(text) if text else TenantRecord()
