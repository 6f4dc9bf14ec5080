"""Wait on any number of streams over a few connections."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from denoised.protocol.outage import ServerFault
from denoised.protocol.streams import Entry, entries, id_order

if TYPE_CHECKING:
    from denoised.protocol.server import Server

_CONNECTIONS = 4
_COUNT = 256


@dataclass(frozen=True)
class _Wait:
    key: str
    cursor: str
    result: asyncio.Future[list[Entry]]


class Reader:
    """A free connection takes every wait that has none, and holds them for one blocked read.

    When all are blocked, a nudge ends their reads, so that they pool their waits and make room.
    """

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._id = uuid.uuid4().hex
        self._nudge_key = server.keys.nudge(self._id)
        self._nudge_cursor = "0-0"
        self._unassigned: list[_Wait] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._reading = 0
        self._dispatching = False
        self._nudged = False
        self._closed = False

    async def read(self, key: str, cursor: str, wait_s: float) -> list[Entry]:
        if wait_s <= 0:
            reply = await self._server.call("XREAD", "COUNT", _COUNT, "STREAMS", key, cursor)
            return entries(reply[0][1]) if reply else []
        wait = _Wait(key, cursor, asyncio.get_running_loop().create_future())
        self._offer([wait])
        try:
            async with asyncio.timeout(wait_s):
                return await wait.result
        except TimeoutError:
            return []

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._offer(self._unassigned)

    def _offer(self, waits: list[_Wait]) -> None:
        waits = [wait for wait in waits if not wait.result.done()]
        if self._closed:
            for wait in waits:
                wait.result.set_result([])
            return
        self._unassigned += waits
        if self._unassigned and not self._dispatching:
            self._dispatching = True
            task = asyncio.create_task(self._dispatch())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _dispatch(self) -> None:
        if self._reading == _CONNECTIONS and not self._nudged:
            self._nudged = True
            with suppress(ServerFault):  # the reads soon end by themselves, and report any fault
                await self._server.run("nudge", client=self._id)
        self._dispatching = False
        if self._reading < _CONNECTIONS:
            waits, self._unassigned, self._nudged = self._unassigned, [], False
            await self._serve(waits)

    async def _serve(self, waits: list[_Wait]) -> None:
        self._reading += 1
        try:
            self._deliver(waits, await self._server.read(self._cursors(waits), _COUNT))
        except ServerFault as fault:
            for wait in waits:
                if not wait.result.done():
                    wait.result.set_exception(fault)
        finally:
            self._reading -= 1
            self._offer(waits)

    def _cursors(self, waits: list[_Wait]) -> dict[str, str]:
        cursors = {self._nudge_key: self._nudge_cursor}
        for wait in waits:
            other = cursors.get(wait.key)
            if other is None or id_order(wait.cursor) < id_order(other):
                cursors[wait.key] = wait.cursor
        return cursors

    def _deliver(self, waits: list[_Wait], found: dict[str, list[Entry]]) -> None:
        if nudges := found.get(self._nudge_key):
            self._nudge_cursor = nudges[-1].id
        for wait in waits:
            if wait.key in found and not wait.result.done():
                after = id_order(wait.cursor)
                if fresh := [entry for entry in found[wait.key] if id_order(entry.id) > after]:
                    wait.result.set_result(fresh)
