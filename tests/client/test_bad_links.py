"""Timeouts on links that are dead or slow, and the bytes that the client keeps."""

import asyncio
import signal
import time
from contextlib import ExitStack

import pytest
import redis

from denoised.client import AsyncClient, Overloaded, ServerUnavailable, Snapshot, WaitTimeout
from denoised.client.connection import connection_of
from denoised.client.options import Submission, generate_command
from denoised.store.connection import NodePool
from denoised.store.queue import QueueStore
from denoised.store.url import read_url
from tests.support.proxy import DOWN, UP, LossyProxy
from tests.support.scripted import letters
from tests.support.server import RedisServer


@pytest.fixture
def link():
    with RedisServer() as server, LossyProxy(server.socket) as link:
        yield link


@pytest.mark.parametrize("ways", [(UP, DOWN), (UP,), (DOWN,), None], ids=str)
async def test_every_wait_ends_although_no_call_does(link, ways):
    """The socket's own timeout is an hour, so only the wait's can end it."""
    async with AsyncClient(f"{link.url}?socket_timeout=3600", "q") as client:
        job = await client.submit("a")
        with ExitStack() as stack:
            if ways:
                stack.enter_context(link.dropping(*ways))
            else:
                link.bytes_per_s = 100
            waits = [job.result(0), job.result(0.6), anext(job.events(timeout=0.1))]
            waits += [anext(client.endings("feed", after, timeout=0.1)) for after in (None, "0")]
            async with asyncio.timeout(60):
                errors = await asyncio.gather(*waits, return_exceptions=True)
            link.bytes_per_s = None
    assert all(isinstance(error, WaitTimeout) for error in errors)
    assert isinstance(errors[0], ServerUnavailable) and "cannot be reached" in str(errors[0])


async def test_the_rest_of_an_interrupted_request_is_never_run_as_commands():
    with RedisServer() as server, redis.Redis.from_url(server.url) as bare:
        pool = NodePool(read_url(server.url).options, connections=1)
        await pool.call(("PING",))
        server.signal(signal.SIGSTOP)
        call = asyncio.create_task(pool.call(("SET", "text", b"INCR leaked\r\n" * 500_000)))
        await asyncio.sleep(0.2)  # it fills the socket, and waits between two pieces
        await pool.close()  # as in a failover
        server.signal(signal.SIGCONT)
        with pytest.raises(redis.ConnectionError):
            await call
        assert bare.keys() == []


async def test_a_pause_of_the_callers_event_loop_is_not_blamed_on_the_server(
    async_client, start_worker
):
    start_worker()
    job = await async_client.submit("a", max_tokens=2)
    await job.result()
    waits = asyncio.gather(job.result(0), job.result(0.5))
    await asyncio.sleep(0)
    time.sleep(1.5)  # noqa: ASYNC251
    assert [reply.text for reply in await waits] == ["ab", "ab"]


@pytest.fixture
def replies(monkeypatch):
    """The bytes of each of the server's replies."""
    sizes, call = [], QueueStore.call

    def size_of(reply):
        if isinstance(reply, list):
            return sum(map(size_of, reply))
        return len(reply) if isinstance(reply, bytes) else 0

    async def counted(self, *command):
        sizes.append(size_of(reply := await call(self, *command)))
        return reply

    monkeypatch.setattr(QueueStore, "call", counted)
    return sizes


async def test_readers_far_behind_get_every_step_in_bounded_reads(
    async_client, start_worker, replies
):
    start_worker(max_snapshots=1000)
    job = await async_client.submit("a", max_tokens=1000, stream_mode="denoise")
    await job.result()

    for timeout in (0, 60):
        replies.clear()
        assert (await job.result(timeout)).text == letters(1000)
        assert sum(replies) < 10_000  # little but the reply, of over a megabyte of events

    async def steps():
        events = async_client.job(job.id).events(timeout=0)
        return [event.nfe async for event in events if isinstance(event, Snapshot)]

    replies.clear()
    assert await steps() == [*range(1, 1001)]
    assert sum(replies) > 10**6 and max(replies) < 2**17 + 10_000

    replies.clear()
    assert await asyncio.gather(*(steps() for _ in range(20))) == [[*range(1, 1001)]] * 20
    assert max(replies) < 2**20 + 20 * 10_000


async def test_a_gather_of_large_submits_encodes_only_a_few_ahead(link, monkeypatch):
    encoded = []

    def counted(prompt, options):
        encoded.append(options["rid"])
        return generate_command(prompt, options)

    monkeypatch.setattr("denoised.client._async_client.generate_command", counted)
    prompt, rids = "a" * 2**22, [f"n{number:02}" for number in range(20)]
    async with AsyncClient(link.url, "q") as client:
        submits = asyncio.gather(*(client.submit(prompt, rid=rid) for rid in rids))
        await asyncio.sleep(0)
        assert len(encoded) == 8  # 32 MiB
        assert [job.id for job in await submits] == encoded == rids


async def test_a_submit_that_the_server_has_no_room_for_is_refused_alone(monkeypatch):
    sent, submit = [], QueueStore.submit

    async def counted(self, items):
        sent.append([item["rid"] for item in items])
        return await submit(self, items)

    monkeypatch.setattr(QueueStore, "submit", counted)
    prompts = {"before": "a", "large": "a" * 7_000_000, "after": "a"}
    with RedisServer("--maxmemory", "6000000") as server:
        async with AsyncClient(server.url, "q") as client:
            submits = [client.submit(prompt, rid=rid) for rid, prompt in prompts.items()]
            before, large, _ = await asyncio.gather(*submits, return_exceptions=True)
    assert before.id == "before" and isinstance(large, Overloaded)
    assert sent == [["before"], ["large"], ["after"]]


async def test_a_bulk_submit_holds_up_no_other_submit_and_no_abort(link):
    command, data = generate_command("a" * 4_000_000, {})
    async with AsyncClient(link.url, "q") as client:
        link.bytes_per_s = 100_000
        submission = Submission.of(command, data, None)
        bulk = asyncio.create_task(connection_of(client).submit(submission, bulk=True))
        await asyncio.sleep(0.1)
        await (await client.submit("a")).abort()
        assert not bulk.done()
        link.bytes_per_s = None
        await bulk
        assert (await client.job(command.rid).info()).state == "queued"
