"""Webhooks in Redis, and the endings that become their events. `lua/webhooks.lua` has the keys.

A worker may write only to its own queue, so an ending first goes to that queue's stream `endings`.
A gateway leases it there, copies its event to each of the tenant's webhooks, and then deletes it.
Posts are made in rounds: one gateway leases a webhook, and posts a few of its events at once.
"""

import base64
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from denoised.store.types import Entry, parse_entries

MAX_WEBHOOKS = 16  # of one tenant
MAX_PENDING = 100_000  # events of one webhook
ROUND_SIZE = 16
LEASE_S = 15

_ENDINGS_PAGE, _LIST_PAGE = 128, 32


class EventItem(TypedDict):
    id: str
    tenant: str
    at_ms: int  # when it happened. A webhook that was added later does not get it
    body: str


class PostResult(TypedDict):
    event_id: str
    error: str | None  # None if it was delivered
    answered: bool  # whether the receiver sent any HTTP status


class Round(NamedTuple):
    webhook_id: str
    url: str
    secret: str
    is_silent: bool  # the webhook's last round got no answer
    bodies: dict[str, str]  # by event id
    lease: str


@dataclass(frozen=True)
class Failure:
    event: dict[str, Any]
    attempts: int
    error: str
    given_up: bool


@dataclass(frozen=True)
class WebhookStatus:
    id: str
    tenant: str
    url: str
    delivered: int
    pending: int
    failed: int  # events that were given up
    failures: list[Failure]  # the next to be retried, then the latest that were given up


class EndingStore:
    """The stream `endings` of one queue, or of the shared slot. It raises as `QueueStore` does."""

    def __init__(self, redis: QueueStore) -> None:
        self._redis = redis
        self._lease = secrets.token_hex(8)

    async def lease_endings(self) -> list[Entry]:
        """The oldest few, or none while another reader has them."""
        lease = {"lease": self._lease, "lease_ms": 1000 * LEASE_S}
        return parse_entries(await self._redis.run("lease_endings", count=_ENDINGS_PAGE, **lease))

    async def delete_endings(self, entries: Sequence[Entry]) -> None:
        ids = [entry.id for entry in entries]
        await self._redis.run("delete_endings", ids=ids, lease=self._lease)


class WebhookStore:
    """Every method raises StoreError, or StoreUnavailable if trying again may help."""

    def __init__(self, url: str, keys: Keys) -> None:
        self._redis = QueueStore(url, keys.shared)
        self.endings = EndingStore(self._redis)  # those of `lua/announce.lua`

    async def close(self) -> None:
        await self._redis.close()

    # The operator

    async def add_webhook(self, tenant: str, url: str) -> tuple[str, str] | None:
        """Return the new webhook's id and secret, or None if the tenant has `MAX_WEBHOOKS`."""
        webhook_id = f"wh-{secrets.token_hex(8)}"
        secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        fields = {"id": webhook_id, "tenant": tenant, "url": url, "secret": secret}
        is_added = await self._redis.run("add_webhook", **fields, limit=MAX_WEBHOOKS)
        return (webhook_id, secret) if is_added else None

    async def remove_webhook(self, webhook_id: str) -> int | None:
        """Return how many undelivered events went with it, or None if it is unknown."""
        pending: int | None = await self._redis.run("remove_webhook", id=webhook_id)
        return pending

    async def list_webhooks(self, tenant: str | None = None) -> list[WebhookStatus]:
        found: list[WebhookStatus] = []
        page = {"tenant": tenant, "count": _LIST_PAGE}
        while rows := await self._redis.run("list_webhooks", **page, start=len(found)):
            found += [_status(*row) for row in rows]
        return found

    # Gateways

    async def add_events(self, items: Sequence[EventItem]) -> None:
        await self._redis.run("add_events", items=items, max_pending=MAX_PENDING)

    async def lease_rounds(self, room: int, silent_room: int) -> list[Round]:
        """Lease up to `room` webhooks that have events due, and `silent_room` silent ones."""
        lease, sizes = secrets.token_hex(8), {"room": room, "silent_room": silent_room}
        rows = await self._redis.run(
            "lease_rounds", lease=lease, lease_ms=1000 * LEASE_S, size=ROUND_SIZE, **sizes
        )
        return [_round(lease, *row) for row in rows]

    async def end_round(self, ended: Round, results: Sequence[PostResult]) -> None:
        await self._redis.run("end_round", id=ended.webhook_id, lease=ended.lease, results=results)


def _round(lease: str, *row: Any) -> Round:
    webhook_id, url, secret, is_silent, events = row
    bodies = {event_id.decode(): body.decode() for event_id, body in events}
    return Round(webhook_id.decode(), url.decode(), secret.decode(), bool(is_silent), bodies, lease)


def _status(*row: Any) -> WebhookStatus:
    webhook_id, tenant, url, delivered, failed, pending, waiting, given_up = row
    failures = [
        Failure(json.loads(event["body"]), event["attempts"], event["error"], is_given_up)
        for texts, is_given_up in ((waiting, False), (given_up, True))
        for event in map(json.loads, texts)
        if "error" in event
    ]
    names = webhook_id.decode(), tenant.decode(), url.decode()
    return WebhookStatus(*names, delivered, pending, failed, failures)
