"""A worker with no process and no clock: the real scripts, called one step at a time."""

import itertools
import json

from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from denoised.store.types import ClaimedJob
from denoised.worker.service.queue.intake import classify
from denoised.worker.service.settings import WorkerSettings

_DAY_MS = 86_400_000
_RETENTION = dict.fromkeys(("reply_ttl_ms", "snapshot_ttl_ms", "usage_ttl_ms"), _DAY_MS)


class StoreWorker:
    def __init__(self, url: str, keys: Keys, name: str = "stepped", lease_ms: int = 600_000):
        self.store = QueueStore(url, keys)
        self.held: dict[str, str] = {}  # each job's claim
        self._name, self._lease_ms = name, lease_ms
        self._claims = (f"{name}/{number}" for number in itertools.count())
        self._settings = WorkerSettings(model="stepped")

    async def __aenter__(self):
        await self.join()
        return self

    async def __aexit__(self, *_):
        await self.store.close()

    async def join(self) -> None:
        speeds = dict.fromkeys(
            ("running", "max_batch", "tokens_per_s", "steps_per_s", "kv_used"), 0
        )
        info = dict.fromkeys(("name", "device", "dtype", "fingerprint"), self._name) | speeds
        presence = {
            "worker": self._name,
            "lease_ms": self._lease_ms,
            "profile": "0",
            "weights": '{"": "stepped"}',
        }
        presence["info"] = json.dumps(info | {"draining": False, "context_length": 4096})
        model = {"name": "scripted", "card": "", "tokenizer": "", "tokenizer_hash": ""}
        limits = {"max_command_bytes": 2**20, "max_waiting": 10**6}
        limits |= {"reply_ttl_ms": _DAY_MS, "dead_letter_ttl_ms": _DAY_MS}
        assert await self.store.join(presence, model, limits, load=0, room=0) is None

    async def leave(self, max_attempts: int | None = None) -> None:
        await self.store.leave(self._name, max_attempts)
        self.held.clear()

    async def index_lanes(self) -> str:
        return await self.store.index_lanes(self._name, self._lease_ms, was_blocked=False)

    async def take_in(self) -> None:
        while entries := (await self.store.new_commands(step=64)).entries:
            items = classify(entries, self._settings, context_length=4096)
            limits = {"max_waiting": 10**6, "max_waiting_per_user": None}
            await self.store.intake({"items": items, "early_aborts": []} | limits)

    async def claim(self, room: int) -> list[ClaimedJob]:
        token = next(self._claims)
        request = {"worker": self._name, "name": self._name, "profile": "0", "settings": "{}"}
        request |= {"claim": token, "intake": None, "lease_ms": self._lease_ms, "max_attempts": 99}
        request |= {"load": len(self.held), "room": room, "max_new": room, "max_retried": room}
        request |= {"reserved": 0, "retried": 0, "takes_endings": True, "greedy": True}
        request |= dict.fromkeys(("repeated", "draining", "burst"), False)
        jobs = (await self.store.claim(request)).jobs
        self.held |= {job["rid"]: token for job in jobs}
        return jobs

    async def reroute(self, rid: str) -> None:
        """Move a job to the lane of this worker's own profile."""
        lease = {"rid": rid, "claim": self.held.pop(rid)}
        needs = {"adapter": "", "fingerprint": None, "context": 0}
        assert await self.store.reroute(self._name, lease, needs)

    async def end(self, tokens: dict[str, int], status: str = "finished") -> None:
        """End these jobs, each with that many completion tokens."""
        ending = {"sequence": "1", "events": [(b"", False)], "status": status, "reason": ""}
        writes = [
            ending | {"rid": rid, "claim": self.held.pop(rid), "final": "0", "usage": (0, count, 0)}
            for rid, count in tokens.items()
        ]
        assert "lost" not in await self.store.publish(writes, _RETENTION | {"max_snapshots": 1})
