"""One queue on one server. Every call and every Redis error passes through here."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import msgpack
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis

from denoised.protocol.keys import Keys
from denoised.protocol.outage import ServerDown, ServerFault
from denoised.protocol.streams import Entry, entries
from denoised.protocol.url import address, connection_options

# Error wording differs between servers, so only the code word is matched.
_PASSING_CODES = ("UNBLOCKED", "BUSY", "MISCONF", "NOREPLICAS")
_PASSING = (
    OSError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.TryAgainError,
)


class Server:
    def __init__(self, url: str, keys: Keys, connections: int = 16) -> None:
        options: dict[str, Any] = {"max_connections": connections, "timeout": None}
        options |= connection_options(url)
        self.keys = keys
        self.address = address(options)
        self.reached = False
        # The socket timeout also ends a blocked read, and is what notices a dead link.
        self._block_ms = max(1, int(min(1.0, options["socket_timeout"] / 2) * 1000))
        # A pool made this way never retries: only our callers know what is safe to repeat.
        self._redis = Redis.from_pool(BlockingConnectionPool(**options))
        self._redis.response_callbacks.clear()

    async def close(self) -> None:
        await self._redis.aclose()

    async def call(self, *command: str | bytes | int) -> Any:
        """Send one command and return its reply, unparsed. Raises ServerFault."""
        try:
            reply = await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except (exceptions.RedisError, OSError) as error:
            raise self._fault(error) from None
        self.reached = True
        return reply

    async def run(self, script: str, /, **arguments: Any) -> Any:
        """Run `lua/<script>.lua`, which sees the arguments as the table `args`."""
        source, digest = _load(script)
        # The server's msgpack has no bin type, and its strings hold any bytes.
        tail = (1, self.keys.commands, msgpack.packb(arguments, use_bin_type=False))
        try:
            return await self.call("EVALSHA", digest, *tail)
        except ServerFault as fault:
            if fault.code != "NOSCRIPT":
                raise
        return await self.call("EVAL", source, *tail)

    async def read(self, cursors: Mapping[str, str], count: int) -> dict[str, list[Entry]]:
        """Entries after each stream's cursor. Waits up to a second for the first."""
        streams = ("STREAMS", *cursors, *cursors.values())
        reply = await self.call("XREAD", "COUNT", count, "BLOCK", self._block_ms, *streams)
        return {key.decode(): entries(found) for key, found in reply or ()}

    async def read_group(self, key: str, group: str, count: int, block: bool) -> list[Entry]:
        """Entries that no reader has had. All share one consumer, so none is left behind."""
        wait = ("BLOCK", self._block_ms) if block else ()
        reader = ("GROUP", group, group, "COUNT", count)
        reply = await self.call("XREADGROUP", *reader, *wait, "STREAMS", key, ">")
        return entries(reply[0][1]) if reply else []

    def _fault(self, error: Exception) -> ServerFault:
        server = f"The server at {self.address}"
        code = str(error).partition(" ")[0]
        if isinstance(error, exceptions.AuthenticationError) or "AUTH" in str(error).split():
            return ServerFault(f"{server} refused the login. Check the URL's user and password.")
        if isinstance(error, exceptions.NoScriptError):
            return ServerFault(str(error), "NOSCRIPT")
        if isinstance(error, exceptions.OutOfMemoryError):
            return ServerFault(f"{server} is out of memory (maxmemory).", "OOM")
        if isinstance(error, _PASSING) or code in _PASSING_CODES:
            return ServerDown(
                f"Cannot reach the server at {self.address} ({_cause(error)}). "
                "Start it, or `denoised serve`, or check the URL (--redis-url, DENOISED_REDIS_URL)."
            )
        if isinstance(error, exceptions.InvalidResponse):
            return ServerFault(f"{server} does not answer like Redis or Valkey.")
        if code == "LAYOUT":
            return ServerFault(f"Queue {self.keys.queue} {str(error).partition(' ')[2]}", code)
        # A server that does not know a command echoes its arguments, which may be a password.
        answer = str(error).partition(", with args")[0]
        return ServerFault(f"{server} refused a call: {answer}", code)


def _cause(error: Exception) -> str:
    if isinstance(error, exceptions.TimeoutError):
        return "it did not answer in time"
    if isinstance(error.__context__, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error.__context__, FileNotFoundError):
        return "no such file"
    return str(error).rstrip(".")


@cache
def _load(script: str) -> tuple[str, str]:
    """A script is its flags line, then the shared parts that it requires, then its body."""
    folder = files("denoised.protocol") / "lua"
    flags, *lines = (folder / f"{script}.lua").read_text("utf-8").splitlines()
    parts = ["layout", *(line.split()[-1] for line in lines if line.startswith("-- requires "))]
    shared = [(folder / f"{part}.lua").read_text("utf-8") for part in parts]
    source = "\n".join([flags, *shared, *lines])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
