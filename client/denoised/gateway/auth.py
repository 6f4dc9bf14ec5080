"""Checks API keys, and names the tenant that each belongs to."""

import asyncio
import hashlib
import hmac
import os
from pathlib import Path

import structlog

from denoised.gateway.caller import Caller
from denoised.gateway.errors import GatewayError, redis_unavailable
from denoised.gateway.queue import Poller, promptly
from denoised.gateway.settings import GatewaySettings
from denoised.store.api_keys import NOTICE_S, KeyStore, hash_key, is_tenant_key, key_id
from denoised.store.errors import StoreError
from denoised.store.url import read_url

log = structlog.get_logger()


class ApiKeys:
    """The keys in `--api-key`, and tenants' keys, which are looked up in Redis for each request.

    A gateway needs no key only while it has read that Redis has never had one. Once it has seen a
    key there, it stays closed, and leaves a file in its data folder so that a restart does too.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._hashes = [hash_key(key.get_secret_value()) for key in settings.api_key]
        self._store = KeyStore(settings.redis_url, settings.keys)
        self._poller = Poller("whether there are keys", self._read)
        self._marker = _marker_file(settings)
        # None until Redis has been read.
        self._has_tenant_keys: bool | None = os.access(self._marker, os.F_OK) or None
        self._is_exposed = settings.needs_tenant_keys

    async def close(self) -> None:
        await self._poller.close()
        await self._store.close()

    @property
    def required(self) -> bool:
        return bool(self._hashes or self._is_exposed or self._has_tenant_keys)

    async def read(self) -> None:
        """Ask Redis whether it has keys, and wait a moment for the answer."""
        if self._has_tenant_keys:
            log.info("keys are required, since this Redis has had some", file=str(self._marker))
        else:
            await self._poller.run()

    async def watch(self) -> None:
        while not self._has_tenant_keys:
            self._poller.start()
            await asyncio.sleep(NOTICE_S / 2)

    async def identify(self, authorization: str | None) -> Caller:
        """Check the value of an `Authorization` header. Raises GatewayError."""
        scheme, _, key = (authorization or "").strip().partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        # Compare every hash, each in constant time, so that timing reveals nothing.
        given = hash_key(key)
        if sum(hmac.compare_digest(given, known) for known in self._hashes):
            return Caller(key_id(given), key_id(given), given)
        # Even where no key is needed, or a tenant's work would run as the default tenant's.
        if is_tenant_key(key):
            return await self._look_up(key)
        if not self.required and self._has_tenant_keys is None:
            await self._poller.run()
        if self.required:
            missing = "Send an API key: `Authorization: Bearer KEY`."
            raise GatewayError("invalid_api_key", "The API key is wrong." if key else missing)
        if self._has_tenant_keys is None:
            raise redis_unavailable()
        return Caller()

    async def _look_up(self, key: str) -> Caller:
        try:
            stored = await promptly(self._store.find(key))
        except (StoreError, TimeoutError):
            raise redis_unavailable() from None
        if stored is None:
            raise GatewayError("invalid_api_key", "The API key is wrong, or has been revoked.")
        self._stay_closed()
        return Caller(stored.tenant, stored.id)

    async def _read(self) -> None:
        if await self._store.are_required():
            self._stay_closed()
        elif self._has_tenant_keys is None:
            self._has_tenant_keys = False

    def _stay_closed(self) -> None:
        if self._has_tenant_keys:
            return
        self._has_tenant_keys = True
        try:
            self._marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._marker.touch()
        except OSError as error:
            log.warning("cannot record that keys are required", cause=str(error))


async def has_had_keys(settings: GatewaySettings) -> bool:
    """Whether `keys create` has ever run on this Redis. Raises StoreError."""
    store = KeyStore(settings.redis_url, settings.keys)
    try:
        return os.access(_marker_file(settings), os.F_OK) or await store.are_required()
    finally:
        await store.close()


def _marker_file(settings: GatewaySettings) -> Path:
    """One for each Redis and key prefix, since several may share a data folder."""
    url = read_url(settings.redis_url)
    place = f"{url.address} {url.options.get('db', 0)} {settings.key_prefix}"
    return settings.data_dir / f"keys-required-{hashlib.sha256(place.encode()).hexdigest()[:16]}"
