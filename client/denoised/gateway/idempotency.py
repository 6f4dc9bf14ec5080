"""The header `Idempotency-Key`, which makes a repeated request for background work the same one.

The first request with a key reserves an id for its work. Each request with that key then creates
the work under that id, unless it exists. So a retry finishes what a killed gateway had begun.
"""

import hashlib
import json
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pydantic import BaseModel
from starlette.requests import Request

from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.memory import offload
from denoised.gateway.queue import promptly
from denoised.gateway.web.request import IDEMPOTENCY_KEY, get_context
from denoised.gateway.web.response import sorted_pieces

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
    name: str  # in Redis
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
        return cls(gateway, gateway.shared.keys.idempotency(scoped), await offload(digest))

    async def earlier(self) -> Made | None:
        """What an earlier request with this key has reserved."""
        return self._checked(await self._call("GET", self.name))

    async def reserve(self, made: Made) -> Made:
        """Tie the key to `made`, and return that. If another request was first, return its own."""
        text = self._text(made)
        before = await self._call("SET", self.name, text, "NX", "GET", "EX", _KEPT_S)
        return self._checked(before) or made

    async def confirm(self, made: Made) -> None:
        text = self._text(made.model_copy(update={"is_confirmed": True}))
        await self._call("SET", self.name, text, "XX", "KEEPTTL")

    def _text(self, made: Made) -> str:
        return made.model_copy(update={"digest": self.digest}).model_dump_json()

    def _checked(self, stored: bytes | None) -> Made | None:
        if stored is None:
            return None
        if (made := Made.model_validate_json(stored)).digest != self.digest:
            message = "This Idempotency-Key was used for a request with another body."
            raise GatewayError("conflict", f"{message} Give each request a key of its own.")
        return made

    def _call(self, *command: str | int) -> Awaitable[Any]:
        shared = self.gateway.shared
        return promptly(shared.call(partial(shared.store.call, *command)))
