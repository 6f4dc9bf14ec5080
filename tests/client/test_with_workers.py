"""Polling, following and feeds, against a worker."""

import asyncio
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from denoised.client import Client, JobFailed, JobLost, Reply, WaitTimeout
from tests.support.bare import key
from tests.support.checks import check_stream, stalled
from tests.support.scripted import STALL_AFTER, letters
from tests.support.waiting import wait_for
from tests.support.workers import Fleet


@pytest.fixture(scope="module")
def queue(redis_url, tmp_path_factory):
    """One queue and one worker for the whole file."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    with Fleet(redis_url, name, tmp_path_factory.mktemp("workers")) as fleet:
        fleet.start(max_batch=16)
        yield name


def test_a_job_is_followed_and_aborted_from_another_process(client, redis_url, queue):
    job = stalled(client)
    script = f"""
from denoised.client import Client
with Client({redis_url!r}, {queue!r}) as client:
    job = client.job({job.id!r})
    print(job.info().state)
    job.abort()
    print(job.result().text)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"running", b"abc"]
    assert job.info().state == "aborted"


def test_reading_resumes_after_any_cursor(client):
    job = client.submit("go", max_tokens=4)
    seen = [(event, job.cursor) for event in job.events()]

    assert len(seen) == 6
    for index, (_, cursor) in enumerate(seen, 1):
        rest = list(client.job(job.id).events(after=cursor, timeout=0))
        assert rest == [event for event, _ in seen[index:]]
    with pytest.raises(JobLost, match="another job's"):
        list(job.events(after="99999999999999-0", timeout=0))


def test_info_and_status_follow_a_job(client):
    job = stalled(client)
    info, status = job.info(), client.status()
    assert (info.state, info.attempt, info.worker) == ("running", 1, "w0")
    assert (status.running, status.waiting) == (1, 0)
    assert (status.model.name, status.model.context_length) == ("scripted", 4096)
    assert [(worker.name, worker.max_batch) for worker in status.workers] == [("w0", 16)]
    wait_for(lambda: client.status().tokens_per_s > 0)
    job.abort()
    assert len(job.result().token_ids) == job.info().final_tokens == STALL_AFTER


def test_a_timeout_says_where_the_job_stands(client):
    running = [stalled(client) for _ in range(16)]
    waiting = [client.submit("go", max_tokens=1) for _ in range(3)]
    with pytest.raises(WaitTimeout, match="running on w0, with 3 tokens"):
        list(running[0].events(timeout=0.05))
    with pytest.raises(WaitTimeout, match="waiting behind 2 jobs"):
        waiting[-1].result(timeout=0.05)

    for job in running:
        job.abort()
    assert {job.result().text for job in running + waiting} == {"abc", "a"}


def test_an_error_is_an_event_and_result_raises_it(client):
    job = client.submit("go", model="other")
    [error] = job.events()
    with pytest.raises(JobFailed) as failure:
        job.result()
    assert (failure.value.event, failure.value.code) == (error, "model_not_found")
    assert job.info().state == "failed"


def test_forget_erases_a_job(bare, client, queue):
    job = client.submit("go", max_tokens=3, stream_mode="denoise")
    job.result()
    job.forget()
    assert bare.keys(key(queue, f"*{job.id}")) == []
    assert job.info().state == "unknown"


def test_a_feed_goes_on_after_a_restart_with_the_ending_in_hand(redis_url, queue, client):
    user = "Ann\n{*}"
    jobs = [client.submit("go", max_tokens=1, notify="bills", user=user)]
    jobs[-1].result()
    jobs.append(client.submit("go", notify="bills", model="other"))
    list(jobs[-1].events())
    jobs.append(stalled(client, notify="bills"))
    jobs[-1].abort()

    first, second = islice(client.endings("bills"), 2)
    with Client(redis_url, queue) as restarted:
        again, third = islice(restarted.endings("bills"), 2)
    assert again == second
    assert [(ended.rid, ended.status, ended.user) for ended in (first, second, third)] == [
        (jobs[0].id, "finished", user),
        (jobs[1].id, "failed", None),
        (jobs[2].id, "aborted", None),
    ]
    assert list(islice(client.endings("bills", after="0"), 3)) == [first, second, third]
    assert next(client.endings("bills")) == third


def test_threads_share_a_client(client):
    def run(count):
        return check_stream(client.submit("go", max_tokens=count)).text

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run, range(1, 37))) == [letters(count) for count in range(1, 37)]


async def test_the_async_client_does_the_same(async_client):
    job = await async_client.submit("wait", max_tokens=9, notify="async")
    texts = []
    async for event in job.events():
        texts.append(event.text)
        if event.text == "c":
            await job.abort()

    assert texts == ["", "a", "b", "c", "abc"] and isinstance(event, Reply)
    async for ended in async_client.endings("async"):
        assert (ended.rid, ended.status) == (job.id, "aborted")
        break
    await job.forget()
    assert (await job.info()).state == "unknown"


async def test_a_thousand_open_jobs_share_a_few_connections(bare, async_client):
    async def run(number):
        job = await async_client.submit("go", max_tokens=1 + number % 3)
        return (await job.result()).text

    before = bare.info("stats")["total_connections_received"]
    texts = await asyncio.gather(*map(run, range(1000)))
    assert texts == [letters(1 + number % 3) for number in range(1000)]
    assert bare.info("stats")["total_connections_received"] - before <= 24


async def test_readers_of_one_job_at_different_cursors_each_get_their_own(async_client):
    job = await async_client.submit("slow", max_tokens=8)

    async def text_after(skipped):
        handle = async_client.job(job.id)
        events = handle.events()
        for _ in range(skipped):
            await anext(events)
        return "".join([event.text async for event in handle.events(after=handle.cursor)][:-1])

    texts = await asyncio.gather(*map(text_after, range(1, 9)))
    assert texts == [letters(8)[start:] for start in range(8)]
