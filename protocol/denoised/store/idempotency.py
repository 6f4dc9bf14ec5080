"""What each `Idempotency-Key` stands for. `lua/idempotency.lua` describes the record."""

from typing import Any

from denoised.store.queue import QueueStore


class IdempotencyStore:
    """It takes the store of the shared keys. Its methods raise as that one's do, and may repeat."""

    def __init__(self, shared: QueueStore) -> None:
        self._shared = shared

    async def read(self, name: str) -> bytes | None:
        stored: bytes | None = await self._run("read", name)
        return stored

    async def reserve(self, name: str, record: str, holder: str, ttl_s: int) -> bytes | None:
        """Store a record, or else return the one that is there. `holder` is a request's token."""
        stored: bytes | None = await self._run(
            "reserve", name, record=record, holder=holder, ttl_s=ttl_s
        )
        return stored

    async def confirm(self, name: str, record: str) -> None:
        """Replace the record with one that no release can delete."""
        await self._run("confirm", name, record=record)

    async def release(self, name: str, holder: str) -> None:
        """Say that a holder has queued nothing. The last one to do so deletes the record."""
        await self._run("release", name, holder=holder)

    async def _run(self, action: str, name: str, **more: Any) -> Any:
        return await self._shared.run("idempotency", action=action, name=name, **more)
