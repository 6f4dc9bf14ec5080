"""One soak: a calm start that sets the base, two stages of faults, and the checks."""

import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from denoised.client import AsyncClient, Client
from denoised.store.keys import Keys
from denoised.store.tenants import TenantStore
from tests.soak.costly import MODEL_QUEUE, make_costly, run_on_a_model
from tests.soak.jobs import FEED, SETTINGS, ResolvedParams, audit, live, stored_usage, usage_of
from tests.soak.residue import Residue, measure
from tests.soak.rig import FATAL, FAULTS, QUEUE, Rig, kill_engine
from tests.support.bare import key, stored_events

_JOBS_PER_POISON, _MAX_OPEN, _WARM_UP = 500, 100, 32
_JOBS_PER_COSTLY, _ROUNDS_PER_MODEL_ROUND = 125, 4


async def soak(
    jobs: int, faults: int, seed: int, server: str | None = None, plant: bool = False
) -> dict[str, Any]:
    """The first quarter has the costly jobs, and those that kill workers.

    After it the first worker is spared from death, so that its memory shows what is left behind.
    """
    dice, started = random.Random(seed), time.monotonic()
    plans = [ResolvedParams.draw(f"job-{number}", dice) for number in range(jobs)]
    deck = _deal(faults, dice)
    rounds = [(fault, plans[at::faults], dice.random()) for at, fault in enumerate(deck)]
    early, late = rounds[: faults // 4], rounds[faults // 4 :]
    for _, some, _ in early[: jobs // _JOBS_PER_POISON]:
        some[0].prompt, some[0].abort_after_s = "crash", None
    costly = [plan for _, some, _ in early for plan in some[1:]]
    costly = dice.sample(costly, min(len(costly), jobs // _JOBS_PER_COSTLY))
    for number, plan in enumerate(costly):
        make_costly(plan, number)

    with Rig(server, "tests.soak.planted" if plant else "") as rig:
        await asyncio.to_thread(rig.start)
        if costly:
            await asyncio.to_thread(rig.start_model, MODEL_QUEUE)
        run = _Run(rig)
        await run.set_tenants()
        base = await run.warm_up("first")
        await run.stage(early, spared=0)
        if early:
            base.worker_bytes = (await run.warm_up("second")).worker_bytes
        spared = rig.slots[0].worker
        await run.stage(late, spared=1)
        left = await run.measure()
        logs = {worker.name: worker.output for worker in rig.workers}
        starts = [start for worker in rig.workers for start in worker.logged("job started")]
        version = rig.server.call("HELLO", 2)[1:4:2]
        violations = [*run.violations, *left.growth(base), *_tracebacks(logs)]
        rig.note_peaks()
        violations += rig.peaks.excesses()
        if rig.slots[0].worker is not spared:
            violations.append(f"a spared worker exited: {spared.output[-1000:]}")
        return {
            "server": b" ".join(version).decode(),
            "seed": seed,
            "seconds": round(time.monotonic() - started),
            "endings": dict(run.endings),
            "tokens": run.tokens,
            "faults": dict(Counter(fault.__name__ for fault in deck)),
            "workers_started": len(logs),
            "connections_cut": sum(slot.proxy.losses for slot in rig.slots),
            "streams_resumed": sum("resumed_after" in start for start in starts),
            "costly_jobs": len(costly) + 2 * run.model_rounds,
            "peak_mib": dict(rig.peaks),
            "base": vars(base),
            "left": vars(left),
            "violations": violations,
        }


def _deal(count: int, dice: random.Random) -> list[Any]:
    """Each kind as often as any other. Even the shortest run has a takeover."""
    deck = [
        kill_engine,
        *dice.sample([fault for fault in FAULTS if fault is not kill_engine], len(FAULTS) - 1),
    ]
    return dice.sample([deck[at % len(deck)] for at in range(count)], count)


def _tracebacks(logs: dict[str, str]) -> Iterator[str]:
    for name, log in logs.items():
        if (at := log.find("Traceback")) >= 0:
            yield f"worker {name} logged {log[at : at + 2000]}"


class _Run:
    def __init__(self, rig: Rig) -> None:
        self.violations: list[str] = []
        self.endings: Counter[str] = Counter()
        self.model_rounds = 0
        self.tokens = 0
        self._usage = Counter()  # the sum over the jobs' endings, since the totals last expired
        self._rig = rig

    async def set_tenants(self) -> None:
        tenants = TenantStore(self._rig.server.url, Keys("denoised", QUEUE))
        for name, settings in SETTINGS.items():
            await tenants.update(name, settings)
        await tenants.close()

    async def measure(self) -> Residue:
        """Check the usage totals first, since measuring makes them expire."""
        with Client(self._rig.server.url, QUEUE, key_prefix="denoised") as client:
            stored = await asyncio.to_thread(stored_usage, client)
        if stored != self._usage:
            more, less = dict(stored - self._usage), dict(self._usage - stored)
            self.violations.append(f"usage totals have {more} more and {less} less than the jobs")
        self.tokens += sum(count for (_, name), count in stored.items() if "tokens" in name)
        self._usage.clear()
        return await asyncio.to_thread(measure, self._rig)

    async def warm_up(self, name: str):
        await asyncio.to_thread(self._rig.wait_until_whole)
        dice = random.Random(name)
        await self.stage(
            [(None, [ResolvedParams.draw(f"{name}-{n}", dice) for n in range(_WARM_UP)], 0)], 0
        )
        return await self.measure()

    async def stage(self, rounds: list[Any], spared: int) -> None:
        """Each round's fault strikes while its jobs, and those of earlier rounds, are open."""
        rig, tasks, on_model = self._rig, [], []
        with rig.server.connect(socket_timeout=30) as bare:
            async with (
                AsyncClient(rig.server.url, QUEUE, key_prefix="denoised") as client,
                AsyncClient(rig.server.url, MODEL_QUEUE, key_prefix="model") as model,
            ):
                for at, (fault, plans, seed) in enumerate(rounds):
                    if rig.model_worker and fault and at % _ROUNDS_PER_MODEL_ROUND == 0:
                        self.model_rounds += 1
                        on_model += [asyncio.create_task(run_on_a_model(model, self.model_rounds))]
                    while len(still := [task for task in tasks if not task.done()]) > _MAX_OPEN:
                        await asyncio.wait(still, return_when=asyncio.FIRST_COMPLETED)
                    tasks += [asyncio.create_task(live(plan, client, bare)) for plan in plans]
                    if fault is not None:
                        await asyncio.to_thread(
                            self._strike, fault, plans, spared, random.Random(seed)
                        )
                self.violations += filter(None, await asyncio.gather(*tasks))
                self.violations += chain(*await asyncio.gather(*on_model))
            # A worker that has yet to wake could still write after an ending.
            await asyncio.to_thread(rig.wait_until_whole)
            notices = Counter(entry[b"rid"] for _, entry in bare.xrange(key(QUEUE, f"done:{FEED}")))
            for fault, plans, _ in rounds:
                for plan in plans:
                    events = stored_events(bare, QUEUE, plan.rid)
                    found = audit(plan, events, notices[plan.rid.encode()])
                    self.violations += [f"{plan.rid}: {violation}" for violation in found]
                    if events:
                        self._usage += usage_of(plan.tenant, events[-1])
                    if fault is not None and events:
                        self.endings[events[-1].get("finish_reason", events[-1]["type"])] += 1

    def _strike(
        self, fault: Any, plans: list[ResolvedParams], spared: int, dice: random.Random
    ) -> None:
        slots = self._rig.slots[spared if fault in FATAL else 0 :]
        lasting = [plan for plan in plans if plan.prompt == "slow" and plan.abort_after_s is None]
        lengths = {plan.rid: plan.tokens for plan in lasting}
        slot = self._rig.victim(dice.sample(slots, len(slots)), lengths)
        print(fault.__name__, slot.worker.name, file=sys.stderr)
        fault(self._rig, slot, dice)
