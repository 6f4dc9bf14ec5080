"""One HTTP request, once it is through the door."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request

from denoised.gateway.access import Caller

_MAX_IGNORED = 32


@dataclass
class Call:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    caller: Caller = field(default_factory=Caller)
    body: bytes = b""
    traceparent: str | None = None
    ignored: dict[str, None] = field(default_factory=dict)
    failure: str | None = None  # the code of the error that it ended with

    def ignore(self, names: Iterable[str]) -> None:
        """Report parameters that had no effect. It works until the status line is sent."""
        for name in names:
            if len(self.ignored) < _MAX_IGNORED:
                self.ignored[name[:64]] = None

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self.id.encode()), (b"x-content-type-options", b"nosniff")]
        if self.ignored:
            names = (quote(name, safe="[]")[:64] or "%00" for name in self.ignored)
            headers.append((b"x-ignored-params", ", ".join(names).encode()))
        return headers

    def trace(self, header: str | None) -> None:
        if header and re.fullmatch(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}", header):
            self.traceparent = header


def call_of(request: Request) -> Call:
    call: Call = request.scope["call"]
    return call
