"""The real worker and client, with an engine that costs nothing."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from benchmarks.scale.trial import PROMPT, in_parallel, last_first
from denoised.client import AsyncClient


def work(url, max_batch, log_level="warning", stream=False):
    from denoised.worker.service.run import run_worker
    from denoised.worker.service.settings import WorkerSettings

    given = {"redis_url": url, "queue": "scale", "max_batch": max_batch, "log_level": log_level}
    run_worker(WorkerSettings(model="scripted", **given), engine_module="tests.support.scripted")


@asynccontextmanager
async def producer(url, stream=False, **_):
    async def submit(_):
        return await client.submit(PROMPT, max_tokens=1, stream=stream)

    async def result(job):
        return (await job.result()).text

    async with AsyncClient(url, "scale") as client:
        yield SimpleNamespace(
            submit=lambda count: in_parallel(submit, range(count), 256),
            results=lambda jobs: last_first(result, jobs, 256),
        )
