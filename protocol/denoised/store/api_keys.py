"""Tenants' API keys in Redis. Only a key's hash is stored.

The hash `keys` maps each key's id to a `StoredKey` as JSON. Its field `required` is set with the
first key and never removed, so that revoking the last key leaves the gateways closed.
"""

import hashlib
import hmac
import re
import secrets
import time

from pydantic import BaseModel

from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from denoised.store.types import parse_map

NOTICE_S = 1.0  # within this time, a gateway that needs no key notices the first one

_KEY = re.compile(r"dnk_[0-9a-f]{48}")
_REQUIRED = "required"


class StoredKey(BaseModel, frozen=True):
    tenant: str
    hash: str
    created_at: float  # Unix seconds

    @property
    def id(self) -> str:
        return key_id(self.hash)


def hash_key(key: str) -> str:
    return hashlib.sha256(b"denoised api key\0" + key.encode(errors="replace")).hexdigest()


def key_id(key_hash: str) -> str:
    """A key's name in logs and listings."""
    return f"key-{key_hash[:8]}"


def is_tenant_key(text: str) -> bool:
    """Whether the text has the form of a key from `KeyStore.create`."""
    return bool(_KEY.fullmatch(text))


class KeyStore:
    """Every method raises StoreError, or StoreUnavailable if trying again may help."""

    def __init__(self, url: str, keys: Keys) -> None:
        self._redis = QueueStore(url, keys.shared)
        self._name = keys.shared.api_keys

    async def close(self) -> None:
        await self._redis.close()

    async def require_keys(self) -> bool:
        """Make every gateway ask for a key from now on. False if they do so already."""
        return bool(await self._redis.call("HSET", self._name, _REQUIRED, 1))

    async def are_required(self) -> bool:
        return bool(await self._redis.call("HGET", self._name, _REQUIRED))

    async def create(self, tenant: str) -> tuple[str, StoredKey]:
        """Make a key, and return it with what is stored of it. Call `require_keys` first."""
        while True:  # until its short id is free
            key = f"dnk_{secrets.token_hex(24)}"
            stored = StoredKey(tenant=tenant, hash=hash_key(key), created_at=time.time())
            if await self._redis.call("HSETNX", self._name, stored.id, stored.model_dump_json()):
                return key, stored

    async def get(self, stored_id: str) -> StoredKey | None:
        text = stored_id != _REQUIRED and await self._redis.call("HGET", self._name, stored_id)
        return StoredKey.model_validate_json(text) if text else None

    async def find(self, key: str) -> StoredKey | None:
        """The record of exactly this key, unless it has been revoked."""
        key_hash = hash_key(key)
        stored = await self.get(key_id(key_hash))
        return stored if stored and hmac.compare_digest(stored.hash, key_hash) else None

    async def revoke(self, stored: StoredKey) -> None:
        await self._redis.call("HDEL", self._name, stored.id)

    async def all(self) -> list[StoredKey]:
        """Every key, by tenant and then by age."""
        found: dict[bytes, bytes] = {}
        cursor = None
        while cursor != b"0":
            page = ("MATCH", "key-*", "COUNT", 1000)
            cursor, flat = await self._redis.call("HSCAN", self._name, cursor or 0, *page)
            found.update(parse_map(flat))
        keys = map(StoredKey.model_validate_json, found.values())
        return sorted(keys, key=lambda key: (key.tenant, key.created_at))
