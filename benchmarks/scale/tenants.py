"""Fair turns: a new tenant's wait, the shares by weight, and a claim's cost with many tenants."""

import random
import statistics
import time
from collections import Counter

import redis
import uvloop

from benchmarks.scale.rig import QUEUE, rig
from denoised.store.keys import Keys
from denoised.store.tenants import TenantStore
from tests.support.bare import add_all, generate
from tests.support.store_worker import StoreWorker
from tests.support.waiting import wait_for

KEYS, BACKLOG, BATCH = Keys("denoised", QUEUE), 10_000, 64


async def update(url, tenant, **settings):
    tenants = TenantStore(url, KEYS)
    await tenants.update(tenant, settings)
    await tenants.close()


def newcomer(url, _):
    """The place of a new tenant's job among those that start after it has been taken in."""
    with rig(url) as here:
        worker = here.start_worker(max_batch=1, log_level="info")
        flood = [generate(f"n{n}", "wait", max_tokens=9) | {"tenant": "a"} for n in range(BACKLOG)]
        add_all(here.bare, QUEUE, flood)

        def started():
            return [line["rid"] for line in worker.logged("job started")]

        places = []
        for number in range(20):
            running = f"n{number}"
            wait_for(lambda rid=running: rid in started())
            job = here.client.submit("go", tenant=f"new{number}", max_tokens=1)
            here.wait_for_intake()
            here.client.job(running).abort()
            job.result(20)
            places.append(started().index(job.id) - started().index(running))
    print(f"Behind {BACKLOG:,} jobs, 20 new tenants started in the places {dict(Counter(places))}")


def weights(url, jobs):
    """Tokens from the totals, while both tenants have a backlog. Lengths are drawn from a range."""
    dice, tokens = random.Random(0), 50 * jobs
    print("| Lengths at weight 1 | At weight 3 | Tokens | Ratio |\n|---|---|---|---|")
    for lengths in (((8, 8), (400, 400)), ((400, 400), (8, 8)), ((1, 400), (1, 400))):
        with rig(url) as here:
            uvloop.run(update(url, "3", weight=3))
            for tenant, (least, most) in zip("13", lengths, strict=True):
                count = BATCH + 2 * tokens * int(tenant) // 3 // (least + most)
                sizes = (dice.randint(least, most) for _ in range(count))
                commands = (
                    generate(f"{tenant}.{n}", max_tokens=size) for n, size in enumerate(sizes)
                )
                add_all(here.bare, QUEUE, [command | {"tenant": tenant} for command in commands])
            here.start_worker(max_batch=16)
            while (used := tokens_by_tenant(here.client)).total() < tokens:
                time.sleep(0.01)
            assert all(here.bare.exists(f"denoised:{{{QUEUE}}}:waiting:{name}") for name in used)
        spelled = " | ".join(f"{a}" if a == b else f"{a} to {b}" for a, b in lengths)
        print(f"| {spelled} | {used.total():,} | {used['3'] / used['1']:.2f} |", flush=True)


def tokens_by_tenant(client):
    totals = Counter()
    for row in client.usage():
        totals[row.tenant] += row.prompt_tokens + row.completion_tokens
    return totals


def claims(url, jobs):
    """Redis's own time in the scripts, with the same backlog spread over more and more tenants."""

    async def timed(bare, call):
        bare.config_resetstat()
        await call
        return bare.info("commandstats")["cmdstat_evalsha"]["usec"]

    async def run(bare, tenants):
        bare.flushall()
        commands = [generate(f"n{n}") | {"tenant": f"t{n % tenants}"} for n in range(2 * BACKLOG)]
        add_all(bare, QUEUE, commands)
        times = {1: [], BATCH: [], "end": []}
        async with StoreWorker(url, KEYS) as worker:
            await worker.take_in()
            for _ in range(max(3, min(jobs, BACKLOG) // BATCH)):
                for room in (1, BATCH):
                    times[room].append(await timed(bare, worker.claim(room)) / room)
                ending = worker.end(dict.fromkeys(worker.held, 2))
                times["end"].append(await timed(bare, ending) / (1 + BATCH))
        return " | ".join(f"{statistics.median(some):.0f}" for some in times.values())

    print(f"| Tenants | A claim of one job, us | Of {BATCH}, us a job | An ending, us a job |")
    print("|---|---|---|---|")
    with redis.Redis.from_url(url) as bare:
        for tenants in (1, 100, 10_000):
            print(f"| {tenants:,} | {uvloop.run(run(bare, tenants))} |", flush=True)
