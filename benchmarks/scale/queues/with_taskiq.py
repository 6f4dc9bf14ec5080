"""taskiq-redis, with orjson and no parameter checks. Its list broker loses a dead worker's jobs."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import uvloop
from taskiq.receiver import Receiver
from taskiq.serializers import ORJSONSerializer
from taskiq_redis import ListQueueBroker, RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.scale.trial import ANSWER, POLL_S, PROMPT, in_parallel, last_first


def build(url, broker, tasks):
    pool = {"socket_timeout": None, "max_connection_pool_size": 2 * tasks + 64}
    made = (
        RedisStreamBroker(url, consumer_id="0", xread_count=max(tasks, 100), **pool)
        if broker == "stream"
        else ListQueueBroker(url, **pool)
    )
    backend = RedisAsyncResultBackend(url, **pool)
    made = made.with_result_backend(backend).with_serializer(ORJSONSerializer())

    @made.task("answer")
    async def answer(_prompt):
        return ANSWER

    return made, answer


def work(url, broker, tasks):
    async def serve():
        made, _ = build(url, broker, tasks)
        made.is_worker_process = True
        receiver = Receiver(made, validate_params=False, max_async_tasks=tasks, max_prefetch=tasks)
        await receiver.listen(asyncio.Event())

    uvloop.run(serve())


@asynccontextmanager
async def producer(url, broker, tasks):
    made, answer = build(url, broker, tasks)

    async def result(task):
        return (await task.wait_result(check_interval=POLL_S)).return_value

    await made.startup()
    try:
        yield SimpleNamespace(
            submit=lambda count: in_parallel(lambda _: answer.kiq(PROMPT), range(count), 32),
            results=lambda handles: last_first(result, handles),
        )
    finally:
        await made.shutdown()
