"""Turns endings into webhook events, and posts them as Standard Webhooks.

Every gateway does this, under leases, so any can carry on another's work. `store/webhooks.py`
describes the steps.
"""

import asyncio
import hashlib
import json
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, Self

import httpx2
import structlog
from standardwebhooks import Webhook

from denoised.gateway.openai.serving import LENGTH_REASONS
from denoised.gateway.queue import Poller
from denoised.gateway.registry import ModelRegistry
from denoised.gateway.settings import GatewaySettings
from denoised.protocol.commands import WEBHOOKS_ONLY
from denoised.store.errors import StoreError
from denoised.store.types import Entry, id_order
from denoised.store.webhooks import EndingStore, EventItem, PostResult, Round, WebhookStore

_POLL_S = 0.5
_POST_S = 10  # well within a lease
_MAX_ROUNDS = 128  # at once, of answering webhooks and again of silent ones
_CLOSE_S = 2.0

log = structlog.get_logger()


class WebhookSender:
    """Works in the background for as long as its `async with` block lasts."""

    def __init__(self, settings: GatewaySettings, registry: ModelRegistry) -> None:
        self._registry = registry
        self._store = WebhookStore(settings.redis_url, settings.keys)
        self._leasing = Poller("webhooks", self._start_rounds)
        self._shared = self._reader(settings.keys.shared.queue, self._store.endings)
        self._readers: dict[str, Poller] = {}  # one for each queue, since a shard may hang
        self._rounds: dict[asyncio.Task[None], Round] = {}
        self._may_have_work = False

    async def __aenter__(self) -> Self:
        self._loop = asyncio.create_task(self._poll())
        self._is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        """Give the posts under way a moment. The rest are repeated once their leases run out."""
        self._is_open = False
        self._loop.cancel()
        for poller in (self._shared, *self._readers.values()):
            await poller.close()
        if self._rounds:
            await asyncio.wait(self._rounds, timeout=_CLOSE_S)
        await self._leasing.close()
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(self._loop, *self._rounds, return_exceptions=True)
        await self._store.close()

    async def _poll(self) -> None:
        while True:
            for queue in self._registry.queues():
                if queue.name not in self._readers:
                    endings = EndingStore(queue.connection.store)
                    self._readers[queue.name] = self._reader(queue.name, endings)
                self._readers[queue.name].start()
            self._shared.start()
            self._look_for_rounds()
            await asyncio.sleep(_POLL_S)

    def _reader(self, queue: str, endings: EndingStore) -> Poller:
        return Poller(f"the endings of {queue}", partial(self._read_endings, queue, endings))

    async def _read_endings(self, queue: str, endings: EndingStore) -> None:
        while entries := await endings.lease_endings():
            await self._store.add_events([event_of(queue, entry) for entry in entries])
            await endings.delete_endings(entries)
            self._look_for_rounds()

    def _look_for_rounds(self) -> None:
        if self._is_open:
            self._may_have_work = True
            self._leasing.start()

    async def _start_rounds(self) -> None:
        while self._may_have_work:
            self._may_have_work = False
            silent = sum(leased.is_silent for leased in self._rounds.values())
            room = _MAX_ROUNDS - (len(self._rounds) - silent), _MAX_ROUNDS - silent
            for leased in await self._store.lease_rounds(*room):
                task = asyncio.create_task(self._run_round(leased))
                self._rounds[task] = leased
                task.add_done_callback(self._on_round_done)

    def _on_round_done(self, task: asyncio.Task[None]) -> None:
        del self._rounds[task]
        self._look_for_rounds()

    async def _run_round(self, leased: Round) -> None:
        results = await asyncio.gather(*(_post(leased, event_id) for event_id in leased.bodies))
        errors = [result["error"] for result in results if result["error"]]
        if errors and not leased.is_silent:  # not the URL, which may hold a secret
            log.warning("webhook failed", id=leased.webhook_id, events=len(errors), cause=errors[0])
        try:
            await self._store.end_round(leased, results)
        except StoreError as error:  # the lease runs out, and the round is repeated
            log.warning("cannot record a webhook's posts", id=leased.webhook_id, cause=str(error))


async def _post(leased: Round, event_id: str) -> PostResult:
    body, now = leased.bodies[event_id], datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "user-agent": "denoised",
        "webhook-id": event_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(leased.secret).sign(event_id, now, body),
    }
    try:
        # A client of its own shares no pool and no cookies. The answer's body is never read.
        async with (
            asyncio.timeout(_POST_S),
            httpx2.AsyncClient(verify=_tls(), timeout=None, follow_redirects=False) as client,
            client.stream("POST", leased.url, content=body, headers=headers) as answer,
        ):
            error = None if answer.is_success else f"HTTP {answer.status_code}"
            return {"event_id": event_id, "error": error, "answered": True}
    except TimeoutError:
        error = f"No answer in {_POST_S} s"
    except Exception as fault:  # a bad host name or proxy raises more than httpx's own errors
        error = f"{type(fault).__name__}: {fault}".removesuffix(": ")[:200]
    return {"event_id": event_id, "error": error, "answered": False}


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def event_of(queue: str, entry: Entry) -> EventItem:
    """Build the event for an entry of a stream `endings`. The same ending gives the same id."""
    fields = {name.decode(): value.decode(errors="replace") for name, value in entry.fields.items()}
    kind, data = _describe(queue, fields)
    # `entry` tells apart two jobs that have had the same rid.
    identity = json.dumps([queue, kind, data["id"], fields.get("entry")])
    event_id = f"evt_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    at_ms, _ = id_order(entry.id)
    body = {"id": event_id, "object": "event", "type": kind, "created_at": at_ms // 1000}
    text = json.dumps(body | {"data": data})
    return {"id": event_id, "tenant": fields["tenant"], "at_ms": at_ms, "body": text}


def _describe(queue: str, fields: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    """An event's `type` and `data`."""
    if "type" in fields:  # from `lua/announce.lua`
        return fields["type"], {"id": fields["id"]}
    rid = fields["rid"]
    if fields["notify"] == WEBHOOKS_ONLY and rid.startswith("resp_"):
        return f"response.{_response_status(fields)}", {"id": f"{rid}_{queue}"}
    texts = {name: fields[name] or None for name in ("tenant", "user", "notify", "model", "reason")}
    usage = {name: int(fields[name]) for name in ("prompt_tokens", "completion_tokens")}
    return f"job.{fields['status']}", {"id": rid, "queue": queue, **texts, "usage": usage}


def _response_status(fields: Mapping[str, str]) -> str:
    """The status that `ResponseEventBuilder` gives the same ending."""
    if fields.get("cancelled") == "1" or fields["status"] == "aborted":
        return "cancelled"
    if fields["status"] == "failed":
        return "failed"
    return "incomplete" if fields["reason"] in LENGTH_REASONS else "completed"
