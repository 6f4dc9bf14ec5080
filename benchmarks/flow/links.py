"""Slow links, a frozen server and long streams. The model is a script that costs nothing."""

import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from denoised.client import Client, Snapshot
from tests.support.bare import key
from tests.support.proxy import LossyProxy
from tests.support.server import RedisServer
from tests.support.waiting import wait_for
from tests.support.workers import Fleet

QUEUE, STREAMS, LONGEST = "flow", 64, 32_000
MB = 1e6


@contextmanager
def queue():
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as server,
        LossyProxy(server.socket) as link,
        Fleet(server.url, QUEUE, Path(folder)) as fleet,
        Client(server.url, QUEUE, key_prefix="denoised") as client,
    ):

        def start(**settings):
            return fleet.start(max_batch=STREAMS, max_model_len=LONGEST + 100, **settings)

        yield SimpleNamespace(server=server, link=link, start=start, client=client)


def streams(client, prompt, past):
    jobs = [
        client.submit(prompt, stream_mode="denoise", max_tokens=LONGEST) for _ in range(STREAMS)
    ]
    wait_for(lambda: jobs[-1].info().final_tokens > past)
    return jobs


def processes(worker):
    service = psutil.Process(worker.process.pid)
    return [service, *service.children()]


def resident_mb(worker):
    return sum(process.memory_info().rss for process in processes(worker)) / MB


def peak_mb(worker, seconds):
    peak, until = 0, time.monotonic() + seconds
    while time.monotonic() < until:
        peak = max(peak, resident_mb(worker))
        time.sleep(0.05)
    return peak


def seconds_until(action):
    started = time.monotonic()
    action()
    return time.monotonic() - started


def abort(job):
    job.abort()
    assert job.result(120).finish_reason == "aborted"


def cut_then_slow_link():
    with queue() as it:
        it.start(redis_url=it.link.url)
        jobs = streams(it.client, "slow", 500)
        it.start()
        with it.link.dropping():
            time.sleep(8)
            it.link.bytes_per_s = 0.5 * MB
        before = [job.info().final_tokens for job in jobs]

        def all_go_on():
            return all(j.info().final_tokens > n for j, n in zip(jobs, before, strict=True))

        on_s = seconds_until(lambda: wait_for(all_go_on, 120))
        abort_s = seconds_until(lambda: abort(jobs[0]))
    case = "64 `denoise` streams; the worker's link is cut for 8 s, and then carries 0.5 MB/s"
    measured = f"All have new tokens after {on_s:.1f} s. An abort then takes {abort_s:.1f} s"
    return [(case, measured, "They go on or move, and aborts work", on_s < 30 and abort_s < 15)]


def frozen_server():
    with queue() as it:
        worker = it.start()
        jobs = streams(it.client, "slow", 800)
        before = resident_mb(worker)
        it.server.signal(signal.SIGSTOP)
        try:
            peak = peak_mb(worker, 20)
        finally:
            it.server.signal(signal.SIGCONT)
        more = max(peak, peak_mb(worker, 5)) - before
        abort(jobs[0])
    case = "Redis freezes for 20 s under 64 long `denoise` streams"
    return [(case, f"The worker takes {more:.0f} MB more", "200 MB", more <= 200)]


def abort_among_streams():
    """A job's tokens are counted in Redis, in the transaction that queues its abort."""
    with queue() as it, it.server.connect() as bare:
        worker = it.start()
        jobs = streams(it.client, "slow", 100)
        before, further = resident_mb(worker), []
        for number, job in enumerate(jobs[:9], 1):
            wait_for(lambda: job.info().final_tokens > 100 * number)  # noqa: B023
            with bare.pipeline() as both:
                both.hget(key(QUEUE, f"job:{job.id}"), "final")
                both.xadd(key(QUEUE, "commands"), {"data": f'{{"type":"abort","rid":"{job.id}"}}'})
                published = int(both.execute()[0])
            further.append(len(job.result(60).token_ids) - published)
        more = resident_mb(worker) - before
    case = "One of 64 `denoise` streams is aborted, at 10 ms a step"
    usual = statistics.median(further)
    measured = f"It gets {usual} more tokens (median of 9; at most {max(further)})"
    return [
        (case, measured, "Two steps", usual <= 2),
        ("The same, over 800 steps", f"The worker takes {more:.0f} MB more", "Level", more <= 50),
    ]


def long_stream():
    with queue() as it, it.server.connect() as bare:
        worker = it.start(max_snapshots=LONGEST)

        def cost(tokens):
            def cpu_s():
                return sum(sum(process.cpu_times()[:2]) for process in processes(worker))

            started_s = cpu_s()
            job = it.client.submit("slow", stream_mode="denoise", max_tokens=tokens)
            steps = sum(isinstance(event, Snapshot) for event in job.events())
            stored = bare.xrange(key(QUEUE, f"reply:{job.id}"))
            return steps, sum(len(entry[b"data"]) for _, entry in stored), cpu_s() - started_s

        (steps, size, cpu_s), (_, long_size, long_cpu_s) = cost(1024), cost(10_240)
    ratios = long_size / size, long_cpu_s / cpu_s
    measured = "{:.1f} times the bytes, and {:.1f} times the CPU".format(*ratios)
    return [
        ("One `denoise` stream of 1,024 steps", f"{steps:,} snapshots", "All", steps == 1024),
        ("The same with ten times the output", measured, "12 times", max(ratios) <= 12),
    ]


def large_command():
    return [_on_a_slow_link(megabytes) for megabytes in (7, 16)]


def _on_a_slow_link(megabytes):
    with queue() as it:
        it.link.bytes_per_s = 1 * MB
        it.start(redis_url=it.link.url)
        large = it.client.submit("go " * (megabytes * 333_000), truncate_prompt_tokens=10)
        small = [it.client.submit("go") for _ in range(10)]
        small_s = seconds_until(lambda: [job.result(120) for job in small])
        abort_s = seconds_until(lambda: abort(large))
    case = f"A {megabytes} MB command on a link of 1 MB/s, and then ten small jobs"
    measured = f"They end after {small_s:.1f} s. Its abort then takes {abort_s:.1f} s"
    met = small_s < 7 and abort_s < 2 * megabytes + 1  # it may have to cross the link twice
    return case, measured, "They run, and it can be aborted", met


ROWS = [cut_then_slow_link, frozen_server, abort_among_streams, long_stream, large_command]
