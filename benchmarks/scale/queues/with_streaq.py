"""streaq, with its pipelined enqueue, and results read straight from their keys."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from streaq import Worker

from benchmarks.scale.trial import ANSWER, POLL_S, PROMPT, last_first


def build(url, concurrency):
    worker = Worker(url, concurrency=concurrency, anyio_kwargs={"use_uvloop": True})

    @worker.task(name="answer")
    async def answer(_prompt):
        return ANSWER

    return worker, answer


def work(url, concurrency):
    build(url, concurrency)[0].run_sync()


@asynccontextmanager
async def producer(url, concurrency):
    worker, answer = build(url, concurrency)

    async def submit(count):
        tasks = [answer.enqueue(PROMPT) for _ in range(count)]
        for start in range(0, count, 256):
            await worker.enqueue_many(tasks[start : start + 256])
        return tasks

    async def result(task):
        # `task.result()` subscribes to a channel each time, which takes 100 ms.
        while not (stored := await worker.redis.get(worker.results_key + task.id)):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        return (await worker.deserialize(stored))["r"]

    async with worker:
        yield SimpleNamespace(submit=submit, results=lambda tasks: last_first(result, tasks))
