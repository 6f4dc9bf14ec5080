"""Read a server's URL. No message here quotes it: it may hold a password."""

import math
import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import ConnectionPool, parse_url
from redis.exceptions import RedisError

_DEFAULTS = {"socket_timeout": 5.0, "socket_connect_timeout": 5.0}
# A URL shared with other programs may set these. We read one shape of reply, and retry ourselves.
_FIXED = {"protocol": 2, "decode_responses": False, "retry_on_timeout": False}


def connection_options(url: str) -> dict[str, Any]:
    """The arguments for a connection pool. Raises ValueError."""
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("should start with redis://, rediss:// or unix://")
    try:
        parts = urlsplit(url)
        options: dict[str, Any] = _DEFAULTS | dict(parse_url(url)) | _FIXED
    except ValueError:
        raise ValueError(
            "has a bad port or option; in a password, write / ? # @ as %2F %3F %23 %40"
        ) from None
    if not all(0 < options[name] < math.inf for name in _DEFAULTS):
        raise ValueError("should have timeouts above 0")
    if parts.scheme == "unix":
        if not parts.path:
            raise ValueError("should name a socket, as in unix:///run/redis.sock")
    elif not re.fullmatch(r"/?[0-9]*", parts.path) or parts.fragment or _cut_short(parts.query):
        raise ValueError(
            "may have only a database number after the host; "
            "in a password, write / ? # @ as %2F %3F %23 %40"
        )
    try:
        ConnectionPool(**options).make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, ValueError, RedisError):
        raise ValueError("has an option that the Redis client does not take") from None
    return options


def address(options: dict[str, Any]) -> str:
    """Where the server is, for messages."""
    if "path" in options:
        return str(options["path"])
    return f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"


def _cut_short(query: str) -> bool:
    """Whether a bare `?` in a password has turned the rest of the URL into a query."""
    return any("@" in option.partition("=")[0] for option in query.split("&"))
