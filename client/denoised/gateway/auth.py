"""API keys, the caller that a key identifies, and each caller's prefix cache salt."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from pydantic import SecretStr

from denoised.gateway.errors import GatewayError


@dataclass(frozen=True)
class Caller:
    """Who sent a request.

    `id` is a hash of the API key, so it is the same on every gateway and safe to store and log. It
    is empty if the gateway has no keys.
    """

    tenant: str = "default"
    id: str = ""

    def label(self, user: str | None) -> str | None:
        """Return a job's `user`. It starts with the key's name, so no key can pose as another."""
        if not self.id:
            return user
        return f"{self.name}/{user}" if user else self.name

    @property
    def name(self) -> str | None:
        return f"key-{self.id[:8]}" if self.id else None


class ApiKeys:
    """The accepted API keys. Only their digests are kept."""

    def __init__(self, keys: Iterable[SecretStr]) -> None:
        self._digests = [_digest(key.get_secret_value()) for key in keys]

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def identify(self, authorization: str | None) -> Caller:
        """Check the value of an `Authorization` header. Raises GatewayError."""
        if not self.required:
            return Caller()
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise GatewayError("invalid_api_key", "Send an API key: `Authorization: Bearer KEY`.")
        # Compare every digest, each in constant time, so that timing reveals nothing.
        given = _digest(key.strip())
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            raise GatewayError("invalid_api_key", "The API key is wrong.")
        return Caller(f"key-{given.hex()[:8]}", given.hex()[:32])


def _digest(key: str) -> bytes:
    return hashlib.sha256(b"denoised api key\0" + key.encode(errors="replace")).digest()


def salt_for(caller: Caller, asked: str | None) -> str | None:
    """Derive a job's prefix cache salt from the caller's key and the salt that it asked for.

    The result is the same on every gateway, and no request can obtain another key's salt.
    """
    if not caller.id and asked is None:
        return None
    return hmac.digest(_secret(caller.id), (asked or "").encode(), "sha256")[:16].hex()


@cache  # bounded, since only accepted keys get here
def _secret(caller_id: str) -> bytes:
    """Stretch a caller id with scrypt, so that a salt in Redis is no fast way to guess keys."""
    return hashlib.scrypt(caller_id.encode(), salt=b"denoised cache salt", n=2**14, r=8, p=1)
