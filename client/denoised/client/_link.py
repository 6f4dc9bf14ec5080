"""A client's way to its queue: settings, retries, and the translation of faults."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from denoised.client._batcher import Batcher
from denoised.client._errors import InvalidRequest, Overloaded, ServerError, ServerUnavailable
from denoised.client._reader import Reader
from denoised.protocol.faults import explain
from denoised.protocol.keys import commands_pattern, queue_of
from denoised.protocol.outage import ServerDown, ServerFault, persist
from denoised.protocol.streams import Entry

# redis and pydantic-settings take longer to import than all the rest, so they wait for a client.
if TYPE_CHECKING:
    from denoised.protocol.settings import QueueSettings

_T = TypeVar("_T")


def queue_settings(url: str | None, queue: str | None, key_prefix: str | None) -> "QueueSettings":
    from denoised.protocol.place import Place

    given: dict[str, Any] = {"redis_url": url, "queue": queue, "key_prefix": key_prefix}
    try:
        place = Place(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        fault = explain(error, dict.fromkeys(Place.model_fields))
        raise InvalidRequest(fault.message, fault.param) from None
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"Cannot read .env: {error}.") from None
    return place.located()


class Link:
    def __init__(self, settings: "QueueSettings", reconnect_s: float) -> None:
        from denoised.protocol.server import Server

        self.keys = settings.keys
        self._server = Server(settings.redis_url, self.keys)
        self._reader = Reader(self._server)
        self._batcher = Batcher(self._server)
        self._reconnect_s = reconnect_s
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        await self._reader.close()
        await self._batcher.close()
        await self._server.close()

    async def run(self, script: str, deadline: float = math.inf, /, **arguments: Any) -> Any:
        return await self._persist(lambda: self._server.run(script, **arguments), deadline)

    async def batched(self, script: str, deadline: float = math.inf, /, **item: Any) -> Any:
        """Like `run`, for a script that takes the items of many callers at once."""
        return await self._persist(lambda: self._batcher.run(script, item), deadline)

    async def call(self, *command: str | bytes | int) -> Any:
        return await self._persist(lambda: self._server.call(*command))

    async def find_queues(self, on_name: Callable[[str], None]) -> None:
        """Give each queue's name as it is found, perhaps twice. Raises if a shard is down."""

        def on_key(key: bytes) -> None:
            if name := queue_of(self.keys.prefix, key.decode(errors="replace")):
                on_name(name)

        pattern = commands_pattern(self.keys.prefix)
        await self._persist(lambda: self._server.scan(pattern, on_key))

    async def read(self, key: str, cursor: str, wait_s: float, deadline: float) -> list[Entry]:
        """Entries after the cursor, or none if `wait_s` or the deadline passes first."""

        def attempt() -> Awaitable[list[Entry]]:
            return self._reader.read(key, cursor, min(wait_s, deadline - time.monotonic()))

        return await self._persist(attempt, deadline, is_read=True)

    async def _persist(
        self, call: Callable[[], Awaitable[_T]], deadline: float = math.inf, is_read: bool = False
    ) -> _T:
        down_since: float | None = None

        def go_on(_: ServerDown) -> bool:
            nonlocal down_since
            now = time.monotonic()
            # One read may wait through several outages, and each has its own time.
            if down_since is None or (is_read and down_since < self._reader.answered_at):
                down_since = now
            # A server that has never answered is more likely a wrong URL than a restart.
            return self._server.reached and now < min(deadline, down_since + self._reconnect_s)

        def checked() -> Awaitable[_T]:
            if self._closed:
                raise InvalidRequest("This client is closed.")
            return call()

        try:
            return await persist(checked, go_on)
        except ServerDown as fault:
            raise ServerUnavailable(str(fault)) from None
        except ServerFault as fault:
            raise (Overloaded if fault.code == "OOM" else ServerError)(str(fault)) from None
