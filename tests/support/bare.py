"""The public protocol with none of our code, as a producer in another language would speak it."""

import json
from typing import Any

import msgpack
import redis

from tests.support.waiting import wait_for


def key(queue: str, name: str) -> str:
    return f"denoised:{{{queue}}}:{name}"


def generate(rid: str, prompt: Any = "go", **sampling: Any) -> dict[str, Any]:
    return {
        "type": "generate",
        "rid": rid,
        "input": {"type": "prompt", "prompt": prompt},
        "sampling_params": {"max_tokens": 2} | sampling,
    }


def add(connection: redis.Redis, queue: str, command: dict[str, Any] | str | bytes) -> Any:
    data = msgpack.packb(command) if isinstance(command, dict) else command
    return connection.xadd(key(queue, "commands"), {"data": data})


def add_all(connection: redis.Redis, queue: str, commands: list[Any]) -> None:
    """In one transaction, so that a worker finds them all at once."""
    with connection.pipeline() as pipe:
        for command in commands:
            add(pipe, queue, command)
        pipe.execute()


def stored_events(connection: redis.Redis, queue: str, rid: str) -> list[dict[str, Any]]:
    found = [fields[b"data"] for _, fields in connection.xrange(key(queue, f"reply:{rid}"))]
    return [json.loads(data) if data[:1] == b"{" else msgpack.unpackb(data) for data in found]


def read_events(connection: redis.Redis, queue: str, rid: str) -> list[dict[str, Any]]:
    """All of a job's events, once it has ended."""

    def whole_stream() -> list[dict[str, Any]] | None:
        events = stored_events(connection, queue, rid)
        return events if any(event["type"] in ("reply", "error") for event in events) else None

    return wait_for(whole_stream)
