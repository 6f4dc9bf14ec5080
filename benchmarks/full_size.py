"""Serve a release at full size with random weights: load time, memory, step time and abort time.

    python -m benchmarks.full_size --quantize int8
    python -m benchmarks.full_size --device cuda
    python -m benchmarks.full_size --release google/diffusiongemma-26B-A4B-it --nvfp4 --steps 3

It starts `denoised serve` on a cold page cache, streams chats through the queue, and aborts one.
It needs Linux, Redis or Valkey on PATH, and room on disk for the weights.
"""

import argparse
import asyncio
import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks import random_release
from benchmarks.resident import resident_bytes
from denoised.client import AsyncClient, Snapshot
from denoised.store.settings import private_url
from tests.support.in_4_bits import as_nvidia
from tests.support.released import RELEASES
from tests.support.waiting import wait_for
from tests.support.workers import command_line, records_of

NAMED = {name: release for release in RELEASES for name in release.names}
DEFAULT = "GSAI-ML/LLaDA-8B-Instruct"
PROMPT_WORDS, MAX_TOKENS, STEPS_BEFORE_ABORT = 32, 32, 4
LOAD_GOAL, PEAK_GOAL, LONGEST_S = 2.5, 1.15, 1800
FROM_THE_LOG = ("device", "dtype", "context_length", "kv_tokens", "gpu_peak_gb", "tuned")


def evict(paths):
    """From the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_read_s(paths):
    evict(paths)
    started, buffer = time.perf_counter(), bytearray(8 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


@contextmanager
def serving(model, flags, folder):
    """Yields the engine's process and its `model loaded` record, once the worker is ready."""
    # Its own folder and ports, so that it cannot meet another `serve` on this machine.
    addresses = ["--data-dir", folder / "data", "--port", "0", "--grpc-port", "0"]
    command = [sys.executable, "-m", "denoised.cli", "serve", "--model", model, *addresses, *flags]
    env = {name: value for name, value in os.environ.items() if not name.startswith("DENOISED_")}
    env["PYTHONPATH"] = os.pathsep.join(os.path.realpath(entry) for entry in sys.path)
    env["DENOISED_LOG_LEVEL"] = "debug"  # for `kernels chosen`
    log = folder / "serve.log"
    with log.open("wb") as file:
        serve = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
    try:
        wait_for(lambda: serve.poll() is not None or "worker ready" in log.read_text(), LONGEST_S)
        if serve.poll() is not None:
            raise RuntimeError(f"denoised serve stopped:\n{log.read_text()[-3000:]}")
        children = psutil.Process(serve.pid).children(recursive=True)
        engine = next(child for child in children if "engine.process" in command_line(child))
        text = log.read_text()
        yield engine, records_of(text, "kernels chosen")[0] | records_of(text, "model loaded")[0]
    finally:
        serve.send_signal(signal.SIGTERM)
        serve.wait(LONGEST_S)


def memory_gb(process, field):
    return resident_bytes(process.pid, field) / 1e9


def beside(engine):
    """The rest of `denoised serve`: the service, the gateway and Redis."""
    return [other for other in psutil.Process().children(recursive=True) if other != engine]


async def run_jobs(url, count, steps):
    """One job alone, then `count` together with one more that is aborted."""
    limit = {"max_denoising_steps": steps} if steps else {}

    async def submit(number, **params):
        words = " ".join(f"w{1000 + 100 * number + n}" for n in range(PROMPT_WORDS))
        chat = [{"role": "user", "content": words}]
        return await client.submit(
            chat, stream_mode="denoise", max_tokens=MAX_TOKENS, **params | limit
        )

    async def follow(job):
        steps = [time.perf_counter() async for e in job.events() if isinstance(e, Snapshot)]
        return [later - earlier for earlier, later in pairwise(steps)], await job.result()

    async def abort(job):
        async for event in job.events():
            if isinstance(event, Snapshot) and event.nfe >= (1 if steps else STEPS_BEFORE_ABORT):
                break
        asked = time.perf_counter()
        await job.abort()
        reply = await job.result()
        assert reply.finish_reason == "aborted", reply.finish_reason
        return time.perf_counter() - asked

    async with AsyncClient(url, "default") as client:
        alone, _ = await follow(await submit(0, ignore_eos=True))
        jobs = [await submit(number + 1, ignore_eos=True) for number in range(count + 1)]
        abort_s, *followed = await asyncio.gather(abort(jobs[0]), *map(follow, jobs[1:]))
    assert {len(reply.token_ids) for _, reply in followed} == {MAX_TOKENS}
    return {
        "step_ms_one_job": 1000 * statistics.median(alone),
        "step_ms_all_jobs": 1000 * statistics.median(followed[0][0]),
        "abort_ms": 1000 * abort_s,
    }


def measure(release, weights, flags, jobs, steps=None):
    """The figures. `weights` is the folder for the checkpoint."""
    shards = random_release.write(release, weights)
    ctypes.CDLL(None).malloc_trim(0)  # or this process keeps a shard's worth of small tensors
    read_s = cold_read_s(shards)
    evict(shards)
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(weights.resolve(), flags, Path(folder)) as (engine, loaded),
    ):
        load_s = time.perf_counter() - started
        resident, peak = memory_gb(engine, "VmRSS"), memory_gb(engine, "VmHWM")
        figures = {
            "files_gb": sum(shard.stat().st_size for shard in shards) / 1e9,
            "cold_read_s": read_s,
            "load_s": load_s,
            "load_over_read": load_s / read_s,
            "resident_gb": resident,
            "peak_gb": peak,
            "peak_over_resident": peak / resident,
            **asyncio.run(run_jobs(private_url(Path(folder, "data")), jobs, steps)),
            "peak_gb_after_jobs": memory_gb(engine, "VmHWM"),
            "other_processes_gb": sum(memory_gb(other, "VmHWM") for other in beside(engine)),
        }
    assert loaded["tuned"].get("attend"), "the tuned kernels were not used"
    return figures | {name: value for name, value in loaded.items() if name in FROM_THE_LOG}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--release", choices=NAMED, default=DEFAULT, metavar="HUB_NAME")
    parser.add_argument("--device", help="for `denoised serve`")
    parser.add_argument("--quantize", help="for `denoised serve`")
    parser.add_argument("--jobs", type=int, default=4, help="that run beside the one to abort")
    parser.add_argument("--steps", type=int, help="for each block, at least 3. Fewer end sooner")
    parser.add_argument("--nvfp4", action="store_true", help="DiffusionGemma as nvidia stores it")
    parser.add_argument("--keep", type=Path, help="a folder to keep the weights in, between runs")
    args = parser.parse_args()
    release = NAMED[args.release]
    if args.nvfp4 and release.family != "diffusion_gemma":
        parser.error("--nvfp4 is for DiffusionGemma's --release")
    given = {"--device": args.device, "--quantize": args.quantize}
    flags = [word for pair in given.items() if pair[1] for word in pair]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `serve` is ended too
    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=".") as passing:
        weights = (args.keep or Path(passing)) / (args.release + "-NVFP4" * args.nvfp4)
        release = as_nvidia(release) if args.nvfp4 else release
        figures = measure(release, weights, flags, args.jobs, args.steps)
    for name, value in figures.items():
        print(f"{name:20}{f'{value:.2f}' if isinstance(value, float) else json.dumps(value)}")
    print(f"Goals on a CPU: load_over_read {LOAD_GOAL}, and peak_over_resident {PEAK_GOAL}.")


if __name__ == "__main__":
    main()
