"""A stored response in Redis: the record of its request, and its job's events."""

import json
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import to_json

from denoised.client import Error, Reply, ServingEvent
from denoised.gateway.caller import Caller
from denoised.gateway.errors import GatewayError
from denoised.gateway.events import EventReader
from denoised.gateway.memory import COPIES, charge, offload
from denoised.gateway.queue import Queue, promptly
from denoised.gateway.registry import ModelRegistry
from denoised.protocol.records import is_name, quoted
from denoised.store.types import ResponseAction, ResponseState

# Raise it with any change to the record, or to the events that `ResponseEventBuilder` makes of it.
VERSION = 1

# The first part is the job's rid. The second lets any gateway find it without a search.
_ID = re.compile(r"(resp_[0-9a-f]{32})_(.+)")


@dataclass(frozen=True, kw_only=True)
class ResponseRecord:
    version: int = VERSION
    owner: str  # `Caller.owner`
    created_at: int = field(default_factory=lambda: int(time.time()))
    settings: dict[str, Any]  # the keys of the response that never change
    messages: list[dict[str, Any]]  # with all earlier turns, which may expire first


@dataclass(frozen=True)
class StoredResponse:
    queue: Queue
    rid: str
    record: ResponseRecord

    @property
    def id(self) -> str:
        return f"{self.rid}_{self.queue.name}"

    @property
    def background(self) -> bool:
        return bool(self.record.settings["background"])

    async def save(self) -> None:
        """Store the record. The job must have been submitted."""
        text = await offload(lambda: to_json(vars(self.record)))
        await _run(self.queue, "save", self.rid, text)

    async def mark_cancelled(self) -> bool:
        """Mark the response as cancelled. False if its job has already ended."""
        return (await _run(self.queue, "cancel", self.rid)).cancelled

    async def is_cancelled(self) -> bool:
        return self.background and (await _run(self.queue, "check", self.rid)).cancelled

    async def erase(self) -> None:
        """Erase the record, and leave the job."""
        await _run(self.queue, "erase", self.rid)

    async def forget(self) -> None:
        """Erase the record and the job. Raises InvalidRequest if the job has not ended."""
        await promptly(self.queue.client.job(self.rid).forget())

    async def events_so_far(self) -> AsyncIterator[ServingEvent]:
        connection, start = self.queue.connection, "-"
        key = connection.keys.reply(self.rid)
        reader = EventReader()
        while page := await promptly(connection.page(key, start)):
            for entry in page:
                yield (event := await reader.read(entry.fields[b"data"]))
                if isinstance(event, Reply | Error):
                    return
            start = f"({page[-1].id}"


async def load(
    registry: ModelRegistry, caller: Caller, response_id: str, param: str | None = None
) -> StoredResponse:
    """Find a response by its id. Raises GatewayError, as not found if another tenant owns it."""
    parts, stored = _ID.fullmatch(response_id), None
    if parts and is_name(parts[2]) and (queue := await registry.queue(parts[2])):
        stored = await read(queue, caller, parts[1], param)
    if stored is None:
        message = f"There is no response {quoted(response_id, 240)}. It may have expired."
        raise GatewayError("not_found", message, param)
    return stored


async def read(queue: Queue, caller: Caller, rid: str, param: str | None) -> StoredResponse | None:
    """The caller's response with this job id, if the queue has one. Raises GatewayError."""
    text = (await _run(queue, "read", rid)).record
    if not text:
        return None
    charge(COPIES * len(text))
    # The hook lets other threads run between messages.
    fields = await offload(lambda: json.loads(text, object_hook=lambda found: found))
    if not caller.owns(fields["owner"]):
        return None
    if fields["version"] != VERSION:
        message = "The response was stored by another version of the gateway. Ask that one."
        raise GatewayError("unavailable", message, param)
    return StoredResponse(queue, rid, ResponseRecord(**fields))


async def _run(
    queue: Queue, action: ResponseAction, rid: str, record: bytes | None = None
) -> ResponseState:
    call = partial(queue.connection.store.response, action, rid, record)
    return await promptly(queue.connection.call(call), len(record or b""))
