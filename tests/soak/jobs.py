"""The mix of jobs, and what must be true of each when it has ended."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import redis

from denoised.client import AsyncClient, Client, Delta, DenoisedError, Overloaded
from tests.soak.rig import QUEUE
from tests.support.bare import add, generate
from tests.support.scripted import STALL_AFTER, letters

FEED = "soak"
TENANTS = ("default", "heavy", "limited")
SETTINGS = {"heavy": {"weight": 3}, "limited": {"max_running": 6}}
_MODES = [{}, {}, {"stream_mode": "denoise"}, {"stream": False}]
_ERRORS = {"fail": "The script says so", "crash": "max_attempts", "too many values": "values"}


@dataclass
class ResolvedParams:
    rid: str
    prompt: str  # it steers the scripted model
    tokens: int
    delay_s: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)
    tenant: str = "default"
    bare: str | None = None  # the encoding, if it is added by XADD
    padded: Any = None  # what a bare command has in place of `prompt`
    sampling: dict[str, Any] = field(default_factory=dict)  # of a bare command
    abort_after_s: float | None = None
    heard: str | None = None  # the text that a reader got while the faults struck

    @classmethod
    def draw(cls, rid: str, dice: random.Random) -> "ResolvedParams":
        prompt = dice.choices(["slow", "go", "fail", "wait"], [70, 22, 3, 5])[0]
        plan = cls(rid, prompt, dice.randint(STALL_AFTER + 1, 80), dice.uniform(0, 0.5))
        if dice.random() < 0.15:
            plan.bare = dice.choice(["json", "msgpack"])
        else:
            sender = {"priority": dice.choice([-1, 0, 0, 1]), "user": f"user{dice.randrange(5)}"}
            plan.options = dice.choice(_MODES) | sender
        if prompt == "wait" or dice.random() < 0.12:
            plan.abort_after_s = dice.uniform(0, 0.6)
        plan.tenant = TENANTS[plan.tokens % len(TENANTS)]
        return plan


async def live(plan: ResolvedParams, client: AsyncClient, bare: redis.Redis) -> str | None:
    """Submit a job, perhaps abort it, and follow it to its ending. Returns a violation, if any."""
    await asyncio.sleep(plan.delay_s)
    job = await _submit(plan, client, bare)

    async def abort() -> None:
        if plan.abort_after_s is not None:
            await asyncio.sleep(plan.abort_after_s)
            await job.abort()

    async def follow() -> None:
        events = [event async for event in job.events(timeout=120)]
        plan.heard = "".join(event.text for event in events if isinstance(event, Delta))

    for outcome in await asyncio.gather(follow(), abort(), return_exceptions=True):
        if isinstance(outcome, DenoisedError):
            return f"reader of {plan.rid}: {outcome}"
        if outcome is not None:
            raise outcome
    return None


async def _submit(plan: ResolvedParams, client: AsyncClient, bare: redis.Redis):
    command = generate(
        plan.rid, plan.padded or plan.prompt, max_tokens=plan.tokens, **plan.sampling
    )
    sender = {"notify": FEED} | ({} if plan.tenant == "default" else {"tenant": plan.tenant})
    command |= sender
    options = {"rid": plan.rid, "max_tokens": plan.tokens} | sender | plan.options
    while True:
        try:
            if not plan.bare:
                return await client.submit(plan.prompt, **options)
            data = json.dumps(command) if plan.bare == "json" else command
            await asyncio.to_thread(add, bare, QUEUE, data)
            return client.job(plan.rid)
        except (Overloaded, redis.ConnectionError, redis.TimeoutError, redis.OutOfMemoryError):
            await asyncio.sleep(0.1)


def audit(plan: ResolvedParams, events: list[dict[str, Any]], notices: int) -> Iterator[str]:
    endings = [at for at, event in enumerate(events) if event["type"] in ("reply", "error")]
    if endings != [len(events) - 1] or notices != 1:
        yield f"endings at {endings} of {len(events)} events, and {notices} notices in its feed"
        return
    ending, deltas = events[-1], [event for event in events if event["type"] == "delta"]
    if ending.get("tenant", "default") != plan.tenant:
        yield f"its ending has the tenant {ending.get('tenant')}"
    tokens: list[int] = []
    for delta in deltas:
        if delta["token_offset"] != len(tokens):
            yield f"a delta starts at token {delta['token_offset']}, not {len(tokens)}"
        tokens += delta["token_ids"]
    text = "".join(delta["text"] for delta in deltas)
    if text != letters(len(tokens)):
        yield f"its deltas spell {text!r}"
    if plan.heard not in (None, text):
        yield f"its reader got {plan.heard!r}, but the server has {text!r}"
    if ending["type"] == "error":
        if plan.prompt not in _ERRORS or _ERRORS[plan.prompt] not in ending["message"]:
            yield f"an innocent job failed: {ending['message']}"
        return
    is_streamed = not plan.bare and plan.options.get("stream", True)
    if (deltas or is_streamed) and (text, tokens) != (ending["text"], ending["token_ids"]):
        yield "its deltas do not add up to its reply"
    is_aborted = ending["finish_reason"] == "aborted"
    if is_aborted and plan.abort_after_s is None:
        yield "it was aborted unasked"
    if not is_aborted and plan.prompt not in ("slow", "go"):
        yield "it finished, though it could not"
    if ending["text"] != letters(len(ending["token_ids"]) if is_aborted else plan.tokens):
        yield f"its reply is {ending['text']!r}"


def usage_of(tenant: str, ending: dict[str, Any]) -> Counter:
    """What a job's ending should have added to its tenant's totals."""
    status = "aborted" if ending.get("finish_reason") == "aborted" else "finished"
    counts = {"failed" if ending["type"] == "error" else status: 1}
    if "completion_tokens" in ending.get("usage", {}):  # a length error has none, and costs nothing
        counts |= {name: ending["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    return Counter({(tenant, name): count for name, count in counts.items()})


def stored_usage(client: Client) -> Counter:
    totals = Counter()
    for row in client.usage():
        for name in ("finished", "failed", "aborted", "prompt_tokens", "completion_tokens"):
            totals[row.tenant, name] += getattr(row, name)
    return totals
