"""The header `Idempotency-Key`, which makes a repeated request for background work the same one.

The first request with a key reserves an id for its work. Each request with that key then creates
the work under that id, unless it exists. So a retry finishes what a killed gateway had begun.
"""

import hashlib
import json
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pydantic import BaseModel
from starlette.requests import Request

from denoised.client import DenoisedError, InvalidRequest, Overloaded
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.memory import offload
from denoised.gateway.web.request import IDEMPOTENCY_KEY, get_context
from denoised.gateway.web.response import sorted_pieces
from denoised.store.idempotency import IdempotencyStore

_KEPT_S = 86_400
_KEY = r"[ -~]{1,255}"

# A route's `openapi_extra`.
KEY_DOCS = {
    "parameters": [
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "For a day, a request for background work with this key and the same "
            "body gives the same response or batch. Another body gets a 409.",
            "schema": {"type": "string", "pattern": f"^{_KEY}$"},
        }
    ]
}


class Made(BaseModel):
    """What a key stands for. The field names are stored, so they must not change."""

    id: str
    created_at: int
    queue: str = ""  # a response's
    is_confirmed: bool = False  # it has existed, so it must not be made again once it is deleted
    digest: str = ""  # of the request's route and body


@dataclass(frozen=True)
class Idempotency:
    """One request's key. The methods raise GatewayError if it was used with another body."""

    gateway: Gateway
    name: str  # a hash of the tenant and the key
    digest: str

    @classmethod
    async def of(cls, gateway: Gateway, request: Request, body: dict[str, Any]) -> Self | None:
        """None if the request has no key. Raises GatewayError."""
        ctx, key = get_context(request), request.headers.get(IDEMPOTENCY_KEY)
        if key is None:
            return None
        if not re.fullmatch(_KEY, key):
            raise invalid("Idempotency-Key should have 1 to 255 printable ASCII characters.")

        def digest() -> str:
            hashed = hashlib.sha256(request.scope["path"].encode())
            for piece in sorted_pieces(body):
                hashed.update(piece.encode())
            return hashed.hexdigest()

        scoped = hashlib.sha256(json.dumps([ctx.caller.tenant, key]).encode()).hexdigest()
        return cls(gateway, scoped, await offload(digest))

    async def earlier(self) -> Made | None:
        """What an earlier request with this key has reserved."""
        return self._checked(await self.gateway.call_promptly(partial(self._store.read, self.name)))

    @asynccontextmanager
    async def reserved(self, made: Made) -> AsyncIterator[Made]:
        """Tie the key to `made`, and give that. If another request was first, give its own.

        The block queues the work. If that is refused, the key is free again, unless another
        request with it may have queued the work. After an outage nobody knows, so the key stays.
        """
        call, holder = self.gateway.call_promptly, secrets.token_hex(8)
        reserve = partial(self._store.reserve, self.name, self._text(made), holder, _KEPT_S)
        made = self._checked(await call(reserve)) or made
        try:
            yield made
        except (GatewayError, InvalidRequest, Overloaded):
            with suppress(DenoisedError, TimeoutError):  # the refusal is what the caller needs
                await call(partial(self._store.release, self.name, holder))
            raise

    async def confirm(self, made: Made) -> None:
        text = self._text(made.model_copy(update={"is_confirmed": True}))
        await self.gateway.call_promptly(partial(self._store.confirm, self.name, text))

    @property
    def _store(self) -> IdempotencyStore:
        return IdempotencyStore(self.gateway.shared.store)

    def _text(self, made: Made) -> str:
        return made.model_copy(update={"digest": self.digest}).model_dump_json()

    def _checked(self, stored: bytes | None) -> Made | None:
        if stored is None:
            return None
        if (made := Made.model_validate_json(stored)).digest != self.digest:
            message = "This Idempotency-Key was used for a request with another body."
            raise GatewayError("conflict", f"{message} Give each request a key of its own.")
        return made
