"""Time jobs that stream through a real server and worker, beside the in-process engine.

    python -m benchmarks.through_queue

The server, the worker's two processes and the client all share the engine's cores.
With --neighbour, the jobs also stream while one busy process shares them.
"""

import argparse
import asyncio
import contextlib
import io
import signal
import statistics
import subprocess
import sys
from functools import partial

from benchmarks import workloads
from benchmarks.turns import machine, ratio, seconds_of, take_turns
from benchmarks.workloads import DECODING, MASK, OUTPUT, PER_STEP, TYPES
from denoised.client import AsyncClient, Delta
from tests.support.server import RedisServer
from tests.support.workers import Fleet

LOCAL, QUEUED, BESIDE = "in process", "through the queue", "with a neighbour"


async def stream(client, prompts, params):
    async def read(prompt):
        job = await client.submit(prompt, **params)
        return [t async for e in job.events() if isinstance(e, Delta) for t in e.token_ids]

    return await asyncio.gather(*map(read, prompts))


def beside_a_busy_process(timed):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return timed()
        finally:
            neighbour.kill()


def measure(workload, args):
    prompts, options, tokens = workload.prompts(args.jobs), TYPES[args.type], {}
    params = DECODING | {"cache_mode": args.cache_mode, "max_nfe": args.steps}
    engine = workload.engine(**options)
    with (
        contextlib.redirect_stdout(io.StringIO()),  # the fleet prints its workers' logs
        RedisServer("--appendonly", "yes") as server,
        Fleet(server.url, "bench", workload.folder) as fleet,
        asyncio.Runner() as loop,
    ):
        fleet.start(workload.folder / "ours", threads=args.threads, mask_token_id=MASK, **options)
        client = AsyncClient(server.url, "bench")

        def queued(params):
            tokens["queue"] = loop.run(stream(client, prompts, params))

        def local(params):
            tokens["local"] = [reply.token_ids for reply in engine.generate(prompts, **params)]

        sides = {LOCAL: local, QUEUED: queued}
        for side in sides.values():
            side(params | {"max_nfe": 1})
        timed = {name: partial(seconds_of, side, params) for name, side in sides.items()}
        if args.neighbour:
            timed[BESIDE] = partial(beside_a_busy_process, timed[QUEUED])
        times = take_turns(timed, args.rounds)
        loop.run(client.close())
    return times, tokens["queue"] == tokens["local"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--type", choices=TYPES, default="int8")
    parser.add_argument("--cache-mode", choices=["none", "prefix", "dual"], default="dual")
    parser.add_argument("--steps", type=int, default=OUTPUT // PER_STEP)
    parser.add_argument("--neighbour", action="store_true")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker is ended too
    with workloads.chosen(args) as workload:
        times, same = measure(workload, args)
    print(f"{args.model}, {args.jobs} at once, {args.type}, cache {args.cache_mode}; {machine()}")
    for name, seconds in times.items():
        print(f"{name:18}{statistics.median(seconds):7.2f} s")
    share = ratio(times[LOCAL], times[QUEUED])
    print(f"share of the engine's speed: {share}; the same tokens: {same}")
    if args.neighbour:
        print(f"times slower with a neighbour: {ratio(times[BESIDE], times[QUEUED])}")


if __name__ == "__main__":
    main()
