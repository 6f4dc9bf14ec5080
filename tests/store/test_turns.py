"""Fair turns and tenants' limits, in the real scripts, with a worker that is stepped by hand."""

import asyncio
import random
from collections import Counter
from itertools import count

import msgpack
import pytest

from denoised.client import AsyncClient, Conflict, RateLimited, WaitTimeout
from denoised.store.keys import Keys
from denoised.store.tenants import TenantStore
from tests.support.bare import generate
from tests.support.store_worker import StoreWorker


class Rig:
    """One queue under a key prefix of its own, since settings are shared by a prefix's queues."""

    def __init__(self, bare, keys, client, worker, tenants):
        self.bare, self.keys, self.client, self.worker = bare, keys, client, worker
        self.tenants = tenants
        self._numbers = count()

    def key(self, name):
        return self.keys.commands.removesuffix("commands") + name

    async def add(self, tenant, jobs=1, max_tokens=8, **fields):
        rids = [f"{tenant}.{next(self._numbers)}" for _ in range(jobs)]
        commands = [generate(rid, "", max_tokens=max_tokens) | {"tenant": tenant} for rid in rids]
        await self.send(*(command | fields for command in commands))
        return rids

    async def send(self, *commands):
        with self.bare.pipeline(transaction=False) as pipe:
            for command in commands:
                pipe.xadd(self.keys.commands, {"data": msgpack.packb(command)})
            pipe.execute()
        await self.worker.take_in()

    async def starts(self, room):
        return [job["tenant"] for job in await self.worker.claim(room)]

    async def serve(self, lengths, tokens, batch=16):
        """Each job writes a token a step, for its tenant's length. Returns the tokens written."""
        left, written = {}, Counter()
        while written.total() < tokens:
            for job in await self.worker.claim(batch - len(left)):
                left[job["rid"]] = lengths[job["tenant"]]
            steps = min(left.values())
            left = {rid: due - steps for rid, due in left.items()}
            for rid in left:
                written[tenant_of(rid)] += steps
            await self.worker.end({rid: lengths[tenant_of(rid)] for rid in left if not left[rid]})
            left = {rid: due for rid, due in left.items() if due}
        await self.worker.end({rid: lengths[tenant_of(rid)] - due for rid, due in left.items()})
        return written


def tenant_of(rid):
    return rid.partition(".")[0]


@pytest.fixture
async def rig(redis_url, bare, queue):
    keys = Keys(queue, "q")
    tenants = TenantStore(redis_url, keys)
    async with (
        AsyncClient(redis_url, "q", key_prefix=queue) as client,
        StoreWorker(redis_url, keys) as worker,
    ):
        yield Rig(bare, keys, client, worker, tenants)
    await tenants.close()


@pytest.mark.parametrize("max_tokens", [8, 4000])
async def test_a_new_tenant_is_among_the_next_two(rig, max_tokens):
    """Also when the flood's jobs end far short of their estimates, and others have come between."""
    flood = await rig.add("flood", 300, max_tokens)
    await rig.worker.claim(16)
    for tenant in ("aaa", "zzz", "mmm"):
        for _ in range(3):
            [rid] = await rig.add(tenant)
            if rid not in [job["rid"] for job in await rig.worker.claim(1)]:
                break
            await rig.worker.end({rid: 500})
        [first] = await rig.add(f"new-{tenant}")
        assert (await rig.client.job(first).info()).ahead <= 2
        await rig.worker.end(dict.fromkeys(set(flood) & rig.worker.held.keys(), 8))
        assert f"new-{tenant}" in [name for name in await rig.starts(3) if name != tenant][:2]


@pytest.mark.parametrize(
    ("light", "heavy"),
    [((8, 8), (200, 200)), ((200, 200), (8, 8)), ((4000, 10), (50, 50)), ((50, 50), (4000, 20))],
)
async def test_tokens_follow_the_weights_whatever_the_lengths(rig, light, heavy):
    """Each pair is a tenant's `max_tokens`, and the length at which its jobs really end."""
    await rig.tenants.update("heavy", {"weight": 3})
    total, lengths = 12_000, {"light": light[1], "heavy": heavy[1]}
    await rig.add("light", total // 3 // light[1] + 16, light[0])
    await rig.add("heavy", total // heavy[1], heavy[0])
    written = await rig.serve(lengths, total, batch=8)
    assert written["heavy"] / written["light"] == pytest.approx(3, rel=0.1)


async def test_an_idle_tenants_share_goes_to_others_and_earns_it_nothing(rig):
    await rig.add("idle", 1)
    await rig.add("busy", 200)
    assert await rig.serve({"idle": 8, "busy": 8}, 800, batch=4) == {"idle": 8, "busy": 792}
    await rig.add("idle", 100)
    written = await rig.serve({"idle": 8, "busy": 8}, 640, batch=4)
    assert abs(written["idle"] - written["busy"]) <= 4 * 8


async def test_a_routed_lane_that_has_emptied_holds_no_old_service_against_a_tenant(rig):
    async def add_routed(**counts):
        rids = [rid for tenant, jobs in counts.items() for rid in await rig.add(tenant, jobs)]
        await rig.worker.claim(len(rids))
        for rid in rids:
            await rig.worker.reroute(rid)

    await add_routed(old=30)
    await rig.serve({"old": 8}, 240, batch=1)
    assert await rig.starts(1) == []
    await add_routed(new=20, old=20)
    written = await rig.serve({"old": 8, "new": 8}, 160, batch=1)
    assert abs(written["old"] - written["new"]) <= 2 * 8


async def test_one_job_at_a_time_gains_no_extra_turns(rig):
    await rig.add("flood", 100)
    served = Counter()
    while served["flood"] < 640:
        if not rig.bare.exists(rig.key("waiting:sly")):
            await rig.add("sly", max_tokens=80)
        [job] = await rig.worker.claim(1)
        served[job["tenant"]] += (tokens := 80 if job["tenant"] == "sly" else 8)
        await rig.worker.end({job["rid"]: tokens})
    assert abs(served["sly"] - 640) <= 80


async def test_lanes_come_before_tenants_and_arrival_decides_the_rest(rig):
    low = await rig.add("a", priority=-1)
    normal = [rid for tenant in "zyx" for rid in await rig.add(tenant)]
    high = await rig.add("z", 3, priority=1)
    assert [job["rid"] for job in await rig.worker.claim(9)] == high + normal + low


async def test_max_running_holds_over_lanes_and_crashes_and_can_be_raised(rig):
    await rig.tenants.update("capped", {"max_running": 2})
    first, second, third = await rig.add("capped", 3, priority=1)
    await rig.add("capped", 3)
    await rig.add("other", 2)
    assert await rig.starts(9) == ["capped", "capped", "other", "other"]
    assert (await rig.client.job(third).info()).waits_for == "max_running"

    await rig.worker.leave(max_attempts=9)
    await rig.worker.join()
    assert [job["rid"] for job in await rig.worker.claim(9)] == [first, second]
    assert await rig.starts(9) == ["other", "other"]  # retried jobs start in small groups
    await rig.worker.end({first: 8})
    assert [job["rid"] for job in await rig.worker.claim(9)] == [third]

    rig.bare.delete(rig.keys.job(second))  # it will never end
    await rig.add("capped")
    assert await rig.starts(9) == ["capped"]
    await rig.tenants.update("capped", {"max_running": None})
    assert await rig.starts(9) == ["capped"] * 3


async def test_a_new_max_running_counts_the_jobs_that_already_run(rig):
    first, second, retried, *_ = await rig.add("t", 6)
    await rig.worker.claim(3)
    await rig.worker.leave(max_attempts=9)
    await rig.worker.join()
    while len(rig.worker.held) < 2:
        await rig.worker.claim(1)
    await rig.tenants.update("t", {"max_running": 2})
    await rig.worker.end({first: 8})
    assert [job["rid"] for job in await rig.worker.claim(9)] == [retried]
    assert await rig.starts(9) == []
    await rig.worker.end({second: 8})
    assert await rig.starts(9) == ["t"]


async def test_the_backlog_leaves_out_what_max_running_holds_back(rig):
    async def backlog():
        status = await rig.client.status()
        return status.waiting, status.held_back, status.running

    first, *_ = await rig.add("capped", 3)
    await rig.add("capped", 3, priority=-1)
    await rig.tenants.update("capped", {"max_running": 2})
    await rig.add("other", 1, priority=-1)
    assert await backlog() == (3, 4, 0)
    await rig.worker.claim(9)
    assert await backlog() == (0, 4, 3)
    await rig.worker.end({first: 8})
    assert await backlog() == (1, 3, 2)

    rig.bare.delete(rig.key("capped"))  # as in a queue that was stored before this index
    await rig.tenants.copy_all(rig.worker.store)  # as a worker does when it joins
    assert await backlog() == (1, 3, 2)
    await rig.tenants.update("capped", {"max_running": None})
    assert await backlog() == (4, 0, 2)


async def test_a_paused_tenant_needs_a_worker_only_to_read_abort_or_expire_its_jobs(rig):
    async def backlog():
        status = await rig.client.status()
        return status.waiting, status.held_back

    await rig.tenants.update("default", {"max_running": 0})
    jobs = [await rig.client.submit("a") for _ in range(5)]
    assert await backlog() == (1, 4)
    await rig.worker.take_in()
    assert await backlog() == (0, 5)
    with pytest.raises(WaitTimeout, match="its tenant is paused"):
        await jobs[0].result(timeout=0.05)
    await jobs[0].abort()
    assert await backlog() == (1, 4)
    await rig.worker.take_in()
    await rig.worker.end({job["rid"]: 0 for job in await rig.worker.claim(9)}, "aborted")
    assert await backlog() == (0, 4)
    await rig.add("default", expires_ms=1)
    await asyncio.sleep(0.01)
    assert await backlog() == (1, 4)

    await rig.tenants.update("default", {"max_waiting": 0})
    with pytest.raises(RateLimited, match="may not queue jobs"):
        await rig.client.submit("a")


async def test_a_shutdown_waits_for_older_jobs_of_every_tenant_but_not_for_paused_ones(rig):
    await rig.tenants.update("paused", {"max_running": 0})
    await rig.add("paused")
    older = await rig.add("flood", 3)
    await rig.send({"type": "shutdown"})
    await rig.add("late")
    assert [job["rid"] for job in await rig.worker.claim(9)] == older
    assert not rig.bare.exists(rig.key("lane:shutdown"))


async def test_max_waiting_counts_unread_jobs_and_holds_for_concurrent_submits(rig):
    await rig.tenants.update("t", {"max_waiting": 5})
    submits = (rig.client.submit("a", rid=f"t.{n}x", tenant="t") for n in range(9))
    outcomes = await asyncio.gather(*submits, return_exceptions=True)
    assert [type(outcome) is RateLimited for outcome in outcomes] == [False] * 5 + [True] * 4
    assert (outcomes[-1].limit, outcomes[-1].retry_after_s) == ("max_waiting", 1)
    await rig.client.submit("a", rid="t.0x", tenant="t")  # a repeat is no new job
    with pytest.raises(Conflict):
        await rig.client.submit("a", rid="t.0x", tenant="other")

    [plain] = await rig.add("t")
    refused, *_ = [job for job in await rig.worker.claim(1) if job["rid"] == plain]
    assert (refused["verdict"], "(max_waiting)" in refused["message"]) == ("overloaded", True)
    await rig.client.submit("a", tenant="t")
    with pytest.raises(RateLimited):
        await rig.client.submit("a", tenant="t")
    rig.bare.xtrim(rig.keys.commands, 0, approximate=False)  # a deleted command holds no place
    await rig.client.submit("a", tenant="t")


async def test_tokens_per_minute_takes_the_estimate_and_settles_to_the_real_count(rig):
    async def submit(max_tokens):
        return (await rig.client.submit("", tenant="t", max_tokens=max_tokens)).id

    async def wait_s(max_tokens):
        with pytest.raises(RateLimited, match="60 tokens a minute") as refusal:
            await submit(max_tokens)
        assert refusal.value.limit == "tokens_per_minute"
        return refusal.value.retry_after_s

    await rig.tenants.update("t", {"tokens_per_minute": 60})
    huge = await submit(4000)  # larger than the bucket, so it needs a full one
    assert 25 < await wait_s(30) <= 30
    await rig.worker.take_in()
    await rig.worker.claim(1)
    await rig.worker.end({huge: 10})
    small = await submit(45)
    await rig.worker.take_in()
    await rig.worker.claim(1)
    await rig.worker.end({small: 650})
    assert 600 < await wait_s(10) <= 610
    await rig.add("t")
    assert "tokens_per_minute" in (await rig.worker.claim(1))[0]["message"]
    await rig.client.submit("", tenant="other", max_tokens=4000)


async def test_random_traffic_loses_no_job_and_leaves_nothing_behind(rig):
    dice, worker, added, ended = random.Random(0), rig.worker, [], Counter()
    limits = {"a": 1, "b": 3}
    for name, limit in limits.items():
        await rig.tenants.update(name, {"max_running": limit, "weight": 1 / limit})
    running = set()

    async def claim(room):
        running.update(job["rid"] for job in await worker.claim(room) if "verdict" not in job)
        held = Counter(map(tenant_of, running))
        assert all(held[name] <= limit for name, limit in limits.items())

    async def end(rids):
        running.difference_update(rids)
        ended.update(rids)
        await worker.end(dict.fromkeys(rids, 5))

    for _ in range(400):
        match dice.choices(["add", "claim", "end", "abort", "leave"], [4, 4, 4, 2, 1])[0]:
            case "add":
                added += await rig.add(dice.choice("abcd"), 3, priority=dice.randint(-1, 1))
            case "claim":
                await claim(dice.randint(0, 6))
            case "end":
                await end([rid for rid in worker.held if dice.random() < 0.5])
            case "abort" if added:
                await rig.send({"type": "abort", "rid": dice.choice(added)})
            case "leave":
                await worker.leave(dice.choice([None, 99]))
                running.clear()
                await worker.join()
    await claim(50)
    while worker.held:
        await end(list(worker.held))
        await claim(50)

    assert ended == Counter(added)
    totals = Counter()
    for row in await rig.client.usage():
        totals[row.tenant] += row.completion_tokens
    assert totals == Counter(map(tenant_of, added * 5))
    kinds = ("waiting", "running", "turns", "lane")
    assert [name for kind in kinds for name in rig.bare.keys(rig.key(f"{kind}:*"))] == []
    assert not rig.bare.exists(rig.key("capped"))
    assert all(rig.bare.ttl(name) > 0 for name in rig.bare.keys(rig.key("tenant:*")))
