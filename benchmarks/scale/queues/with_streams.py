"""Bare streams on redis-py: no leases, records, limits or checks. The floor for any queue."""

import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgpack
import uvloop
from redis.asyncio import Redis

from benchmarks.scale.trial import ANSWER, PROMPT


async def serve(url, count):
    redis = Redis.from_url(url, socket_timeout=None)
    await redis.xgroup_create("jobs", "all", "0", mkstream=True)
    while True:
        for _, found in await redis.xreadgroup("all", "one", {"jobs": ">"}, count, block=0):
            pipe, ids = redis.pipeline(transaction=False), [entry for entry, _ in found]
            for _, fields in found:
                rid = msgpack.unpackb(fields[b"data"])["rid"]
                pipe.xadd(f"reply:{rid}", {"data": msgpack.packb({"text": ANSWER})})
            await pipe.xack("jobs", "all", *ids).xdel("jobs", *ids).execute()


def work(url, count):
    uvloop.run(serve(url, count))


@asynccontextmanager
async def producer(url, **_):
    async def send(calls):
        """One call goes by itself, and more as a pipeline."""
        if len(calls) == 1:
            return [await calls[0](redis)]
        pipe = redis.pipeline(transaction=False)
        for call in calls:
            call(pipe)
        return await pipe.execute()

    def add(rid):
        return lambda to: to.xadd("jobs", {"data": msgpack.packb({"rid": rid, "prompt": PROMPT})})

    def read(rid):
        return lambda to: to.xread({f"reply:{rid}": "0"}, block=0)

    async def submit(count):
        rids = [uuid.uuid4().hex for _ in range(count)]
        for start in range(0, count, 256):
            await send([add(rid) for rid in rids[start : start + 256]])
        return rids

    async def results(rids):
        replies = await send([read(rid) for rid in rids])
        return [msgpack.unpackb(fields[b"data"])["text"] for [(_, [(_, fields)])] in replies]

    async with Redis.from_url(url, socket_timeout=None) as redis:
        yield SimpleNamespace(submit=submit, results=results)
