"""`denoised serve` on the GPU: whether it is right, and what the queue costs."""

import asyncio
import json
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks import full_size, random_release, shapes
from benchmarks.gpu_check import card, speed
from benchmarks.gpu_check.card import expect, expect_none
from benchmarks.gpu_check.tiny import ON_CPU
from denoised.client import AsyncClient, Client, Delta, Snapshot
from denoised.store.settings import private_url
from denoised.worker import Engine
from tests.support import tiny_models
from tests.support.waiting import wait_for
from tests.support.workers import has_ended, records_of

EVERY_GPU, ONE_GPU = ["--gpus", "all"], ["--gpus", "0"]
RELEASE = full_size.NAMED[full_size.DEFAULT]
ROUNDS, ABORTS, ABORTED_TOKENS = 3, 9, 256
_GREEDY = {"temperature": 0, "accept_threshold": 1, "ignore_eos": True, "cache_mode": "dual"}
# A block in each step: only at the edge of a block does a takeover leave the tokens the same.
_LONG_JOB = _GREEDY | {"max_tokens": 768, "block_size": 2, "max_denoising_steps": 1}
_STEPS_BEFORE_ABORT = 6


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def logged(self, event):
        return records_of(self.log.read_text(), event)


@contextmanager
def _serving(model, flags):
    with tempfile.TemporaryDirectory() as name:
        server = Server(private_url(Path(name, "data")), Path(name, "serve.log"))
        try:
            with full_size.serving(model, flags, Path(name)):
                yield server
        finally:  # into the part's log, where the runner looks for warnings
            lines = server.log.read_text().splitlines()
            print(*(line for line in lines if '"event": "job ' not in line), sep="\n", flush=True)


def check():
    model = tiny_models.build_masked_model(Path(tempfile.mkdtemp()), chats=True)
    chats = [[{"role": "user", "content": text}] for text in tiny_models.CORPUS]
    params = _GREEDY | {"max_tokens": 48}
    wanted = Engine(model, **ON_CPU).generate(chats, **params)
    flags = [*EVERY_GPU, "--dtype", "float32", "--max-model-len", "2048", "--lease-s", "4"]
    with _serving(model, flags) as server, Client(server.url, "default") as client:
        loaded = server.logged("model loaded")[0] | server.logged("kernels chosen")[0]
        yield expect("device", loaded["device"], loaded["device"][:3] == shapes.DEVICE[:3])
        yield expect("tuned", loaded["tuned"], "attend" in loaded["tuned"])
        jobs = [client.submit(chat, stream_mode="denoise", **params) for chat in chats]
        for number, (job, expected) in enumerate(zip(jobs, wanted, strict=True)):
            events = list(job.events())
            ids, drafts = _streamed(events), sum(isinstance(e, Snapshot) for e in events)
            yield expect(f"stream {number}", ids, ids == expected.token_ids)
            yield expect(f"snapshots {number}", drafts, drafts > 0)
        text = _chat_over_http(server, chats[0], params)
        yield expect("over HTTP", text, text == wanted[0].text)

        whole = client.submit(chats[0], **_LONG_JOB).result().token_ids
        job = client.submit(chats[0], **_LONG_JOB)
        _first_tokens(job)
        job.abort()
        reply = job.result()
        yield expect("aborted as", reply.finish_reason, reply.finish_reason == "aborted")
        count = len(reply.token_ids)
        yield expect("tokens at the abort", count, count and reply.token_ids == whole[:count])
        yield from _kill_a_worker(server, partial(client.submit, chats[0], **_LONG_JOB), whole)


def _streamed(events):
    return [token for event in events if isinstance(event, Delta) for token in event.token_ids]


def _first_tokens(job):
    next(event for event in job.events() if isinstance(event, Delta) and event.token_ids)


def _chat_over_http(server, chat, params):
    url = wait_for(lambda: server.logged("gateway ready"))[0]["url"]
    name = server.logged("model loaded")[0]["model"]
    body = json.dumps({"model": name, "messages": chat, "stream": True} | params).encode()
    request = Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as answer:
        chunks = [json.loads(line[6:]) for line in answer if line.startswith(b"data: {")]
    return "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"])


def _kill_a_worker(server, submit, whole):
    """The job must end with the same tokens, and the worker must come back."""
    ours = {process.pid: process for process in psutil.Process().children(recursive=True)}
    workers = {line["worker"]: ours[line["pid"]] for line in server.logged("worker started")}
    children = {name: worker.children() for name, worker in workers.items()}
    _first_tokens(job := submit())  # only now, since a GPU ends the job in a fraction of a second
    name = job.info().worker
    engines, killed = children[name], time.perf_counter()
    workers[name].kill()
    ids = _streamed(job.events(timeout=300))
    yield {"s_from_the_kill_to_the_reply": time.perf_counter() - killed}
    yield expect("same tokens after a kill", ids == whole, ids == whole)
    resumed = [line.get("resumed_after") for line in server.logged("job started")][-1]
    yield expect("resumed after", resumed, resumed)
    wait_for(lambda: len(server.logged("worker ready")) > len(workers), 300)
    yield expect_none("engines left", [each.pid for each in engines if not has_ended(each)])


def measure():
    """The engine in process takes its fastest way, `generate`, which streams nothing."""
    folder = Path(tempfile.mkdtemp())
    random_release.write(RELEASE, folder)
    batches = {"one_job": 1, "many_jobs": speed.MODELS["llada_8b"].batch}
    prompts = {name: [*map(speed.prompt, range(jobs))] for name, jobs in batches.items()}
    local_s = _in_process(folder, prompts)
    card.free_memory()
    started = time.perf_counter()
    with _serving(folder, ONE_GPU) as server, asyncio.Runner() as loop:
        yield {"start_s": time.perf_counter() - started}
        client = AsyncClient(server.url, "default")

        def queued_s(prompts, mode):
            return _median_s(lambda: loop.run(_stream_all(client, prompts, mode)))

        for name, batch in prompts.items():
            seconds = queued_s(batch, "block_append")
            yield {f"in_process_s_{name}": local_s[name], f"share_{name}": local_s[name] / seconds}
            yield {f"share_with_snapshots_{name}": local_s[name] / queued_s(batch, "denoise")}
        for name, jobs in batches.items():
            figures = loop.run(_time_aborts(client, jobs))
            yield {f"{key}_{name}": value for key, value in figures.items()}
        loop.run(client.close())


def _in_process(folder, prompts):
    engine = Engine(folder, device=shapes.DEVICE)
    return {
        name: _median_s(lambda batch=batch: engine.generate(batch, **speed.LLADA_JOB))
        for name, batch in prompts.items()
    }


def _median_s(work):
    times = []
    for _ in range(1 + ROUNDS):  # the first warms up
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


async def _stream_all(client, prompts, mode):
    async def read(prompt):
        job = await client.submit(prompt, stream_mode=mode, **speed.LLADA_JOB)
        count = len(_streamed([event async for event in job.events()]))
        assert count == speed.LLADA_JOB["max_tokens"], f"a job streamed {count} tokens"

    await asyncio.gather(*map(read, prompts))


async def _time_aborts(client, jobs):
    """Each abort is sent as a snapshot arrives, so a whole step has just begun."""
    params = speed.LLADA_JOB | {"max_tokens": ABORTED_TOKENS, "max_denoising_steps": 32}
    others = [await client.submit(speed.prompt(n), **params) for n in range(1, jobs)]
    steps, aborts = [], []
    for _ in range(ABORTS):
        job, seen = await client.submit(speed.prompt(0), stream_mode="denoise", **params), []
        async for event in job.events():
            if isinstance(event, Snapshot) and len(seen) < _STEPS_BEFORE_ABORT:
                seen.append(time.perf_counter())
                if len(seen) == _STEPS_BEFORE_ABORT:
                    await job.abort()
            arrived = time.perf_counter()
        assert event.finish_reason == "aborted", event
        aborts.append(1000 * (arrived - seen[-1]))
        steps += [1000 * (later - earlier) for earlier, later in pairwise(seen)]
    await asyncio.gather(*(job.abort() for job in others))
    reasons = {(await job.result()).finish_reason for job in others}
    assert reasons <= {"aborted"}, "the other jobs ended before the aborts did"
    step_ms, abort_ms = statistics.median(steps), statistics.median(aborts)
    return {
        "step_ms": step_ms,
        "abort_ms": abort_ms,
        "slowest_abort_ms": max(aborts),
        "abort_less_step_ms": abort_ms - step_ms,
    }
