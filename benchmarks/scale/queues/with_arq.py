"""arq, polling every millisecond in place of every half second."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import uvloop
from arq import Worker, create_pool, func
from arq.connections import RedisSettings

from benchmarks.scale.trial import ANSWER, POLL_S, PROMPT, in_parallel, last_first


async def answer(_context, _prompt):
    return ANSWER


def work(url, max_jobs):
    async def serve():
        await Worker(
            [func(answer, name="answer")],
            redis_settings=RedisSettings.from_dsn(url),
            max_jobs=max_jobs,
            poll_delay=POLL_S,
            log_results=False,
        ).async_run()

    uvloop.run(serve())


@asynccontextmanager
async def producer(url, **_):
    async def submit(_):
        return await pool.enqueue_job("answer", PROMPT)

    async def result(job):
        return await job.result(poll_delay=POLL_S)

    async with await create_pool(RedisSettings.from_dsn(url)) as pool:
        yield SimpleNamespace(
            submit=lambda count: in_parallel(submit, range(count), 32),
            results=lambda jobs: last_first(result, jobs),
        )
