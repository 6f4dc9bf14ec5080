"""One queue at one setting, in that queue's own environment. It prints its figures as JSON.

A module of `queues/` has `work(url, **setting)`, which serves for ever, and an async context
`producer(url, **setting)`. That gives `submit(count)`, which returns handles, and
`results(handles)`, which returns their texts. Each does its job in its fastest way.
"""

import asyncio
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib import import_module

import uvloop

PROMPT, ANSWER = "go", "a"
POLL_S = 0.001
PAUSE_S = 0.003  # enough for every process to fall asleep


async def in_parallel(call, items, width):
    """`call` on each item, with `width` of them under way."""
    answers, numbered = [None] * len(items), enumerate(items)

    async def run():
        for index, item in numbered:
            answers[index] = await call(item)

    await asyncio.gather(*(run() for _ in range(min(width, len(items)))))
    return answers


async def last_first(result, handles, width=32):
    """Once the last of 256 jobs has ended, the others need one look each and no waiting."""
    texts = []
    for start in range(0, len(handles), 256):
        *others, last = handles[start : start + 256]
        text = await result(last)
        texts += [*await in_parallel(result, others, width), text]
    return texts


async def collect(producer, handles):
    texts = await producer.results(handles)
    assert texts == [ANSWER] * len(handles), "A job has given a wrong result."


async def end_to_end(producer, jobs):
    started = time.perf_counter()
    await collect(producer, await producer.submit(jobs))
    return jobs / (time.perf_counter() - started)


async def drain(producer, jobs, worker):
    """The worker alone. It is frozen while the backlog is added, so its start-up is left out."""
    os.killpg(worker.pid, signal.SIGSTOP)
    handles = await producer.submit(jobs)
    started = time.perf_counter()
    os.killpg(worker.pid, signal.SIGCONT)
    await collect(producer, handles[-1:])
    rate = jobs / (time.perf_counter() - started)
    await collect(producer, handles[-200:])
    return rate


async def idle_ms(producer, pause_s):
    """One job at a time."""
    times = []
    for _ in range(100):
        await asyncio.sleep(pause_s)
        started = time.perf_counter()
        await collect(producer, await producer.submit(1))
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


@contextmanager
def working(arguments):
    command = [sys.executable, "-m", "benchmarks.scale.trial", *arguments, "work"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **quiet) as worker:
        try:
            yield worker
        finally:
            os.killpg(worker.pid, signal.SIGKILL)


async def measure(module, url, setting, jobs, worker):
    async with asyncio.timeout(30 + jobs / 20), module.producer(url, **setting) as producer:
        await end_to_end(producer, 200)  # connections, scripts and validators
        return {
            "back_to_back": await idle_ms(producer, 0),
            "after_a_pause": await idle_ms(producer, PAUSE_S),
            "end_to_end": await end_to_end(producer, jobs),
            "drain": await drain(producer, jobs, worker),
        }


def main():
    name, url, setting, role = sys.argv[1:]
    module, setting = import_module(f"benchmarks.scale.queues.with_{name}"), json.loads(setting)
    if role == "work":
        module.work(url, **setting)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with working(sys.argv[1:4]) as worker:
        print(json.dumps(uvloop.run(measure(module, url, setting, int(role), worker))))


if __name__ == "__main__":
    main()
