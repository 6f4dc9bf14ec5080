"""Check the CUDA path on this machine's GPU, then time it. Needs no network."""

import argparse
import json
import math
import random
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from structlog.testing import capture_logs

from benchmarks import full_size, gpu_cases, plain_loop, shapes
from benchmarks.gpu_cases import has_graphs, in_fp8, release_then
from denoised.worker.kernels.self_test import relative_error
from denoised.worker.messages import Failure
from tests.support import cores

PROMPT, PROMPT_IDS = 128, range(1000, 100_000)
ONE_GPU_TWICE = "cuda:0,cuda:0"  # ranks that share a GPU use gloo
SQUARE = 8192  # the side of the matmul that measures the card
LLADA_JOB = {"temperature": 0, "max_tokens": 128, "max_denoising_steps": 16, "accept_threshold": 1}
LOGITS_TOLERANCE = 0.3  # between two bfloat16 passes through 32 random layers; a wrong one gives 1


def clock(work, repeats=1):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def prompt(seed):
    return random.Random(seed).choices(PROMPT_IDS, k=PROMPT)


def measure_card():
    """The two ceilings: bytes a second through a large copy, and a large matmul's FLOP/s."""
    source = torch.randn(8 * SQUARE**2, device=shapes.DEVICE, dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[: SQUARE**2].view(SQUARE, SQUARE)
    copies = [clock(lambda: target.copy_(source), 10) for _ in range(3)]
    products = [clock(lambda: square @ square.T, 10) for _ in range(3)]
    return {
        "name": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tb_per_s": 2 * source.nbytes / min(copies) / 1e12,
        "tflop_per_s": 2 * SQUARE**3 / min(products) / 1e12,
    }


def run_steps(core, jobs, **params):
    """The report of every step of these jobs. Its time covers the host's work too."""
    for job in range(jobs):
        core.add(cores.request(core, job, prompt(job), ignore_eos=True, snapshots=False, **params))
    reports = []
    while core.busy:
        reports.append(core.step())
    failures = [u.message for report in reports for u in report.updates if isinstance(u, Failure)]
    assert not failures, failures[0]
    return reports


def median_ms(reports, rows):
    return 1000 * statistics.median(report.seconds for report in reports if report.rows == rows)


@contextmanager
def only_free(size):
    free = release_then(torch.cuda.mem_get_info)[0]
    ballast = torch.empty(free - size, dtype=torch.uint8, device=shapes.DEVICE)
    yield
    del ballast


def rows_when_short_of_memory(core):
    """A real out-of-memory: 64 jobs must all finish in smaller passes."""
    with only_free(400 << 20), capture_logs() as logs:
        run_steps(core, 64, **LLADA_JOB | {"max_tokens": 32, "max_denoising_steps": 2})
    halved = [log["rows"] // 2 for log in logs if log["event"].startswith("out of memory")]
    assert halved, "memory never ran out"
    return min(halved)


def llada_part(card):
    shape = shapes.llada_8b()
    core = shape.core()
    kernels, graphs = core.card.kernels, has_graphs(core)
    sizes = {name: math.prod(size) for name, size in shape.shapes.items()}
    head = sizes["model.transformer.ff_out.weight"]
    layers = sum(size for name, size in sizes.items() if ".blocks." in name)
    run_steps(core, 1, **LLADA_JOB)
    cached = run_steps(core, 1, **LLADA_JOB)
    uncached = run_steps(core, 1, cache_mode="none", **LLADA_JOB)
    read_ms = 2 * (layers + head) / card["tb_per_s"] / 1e9
    yield {
        "kernels": kernels,
        "cached_step_ms": median_ms(cached, 32),
        "weights_read_ms": read_ms,
        "cached_step_over_read": median_ms(cached, 32) / read_ms,
    }
    batch_ms = median_ms(run_steps(core, 64, **LLADA_JOB), 2048)
    # Each row passes the layers and attends to 256 keys; 16 rows in 32 reach the head, on average.
    flop = 2048 * (2 * layers + 32 * 4 * 256 * 4096 + 2 * head * 16 / 32)
    yield {
        "full_batch_step_ms": batch_ms,
        "full_batch_share_of_matmul": flop / batch_ms / 1e9 / card["tflop_per_s"],
    }
    logits = cores.logits(core, prompt(0), [PROMPT] * PROMPT)
    del core
    peer = release_then(shape.peer)
    with torch.inference_mode():
        wanted = peer(torch.tensor([prompt(0)], device=peer.device)).logits[0].cpu()
    loop = partial(plain_loop.denoise, peer, prompt(0), shapes.LLADA_MASK, 128, 32, 2)
    yield {
        "logits_error": (error := float(relative_error(logits, wanted))),
        "job_s": {
            "dual_cache": sum(report.seconds for report in cached),
            "no_cache": sum(report.seconds for report in uncached),
            "transformers_loop": min(clock(loop) for _ in range(2)),
        },
    }
    assert error < LOGITS_TOLERANCE, f"the logits differ from transformers' by {error:.2g}"
    assert graphs, "no graphs"


def llada_blocks_part():
    core = shapes.llada_8b().in_fp8_blocks().core()
    run_steps(core, 1, **LLADA_JOB)
    yield {"cached_step_ms": median_ms(run_steps(core, 1, **LLADA_JOB), 32)}
    yield {"full_batch_step_ms": median_ms(run_steps(core, 64, **LLADA_JOB), 2048)}
    assert in_fp8(core) and has_graphs(core), "FP8 blocks were widened, or have no graphs"


def memory_part():
    yield {"rows_when_short_of_memory": rows_when_short_of_memory(shapes.llada_8b(2).core())}


def full_size_part():
    if not any(map(shutil.which, ("valkey-server", "redis-server"))):
        yield {"skipped": "needs Redis or Valkey on PATH"}
        return
    with tempfile.TemporaryDirectory(dir=".") as folder:
        release = full_size.NAMED[full_size.DEFAULT]
        yield full_size.measure(release, Path(folder), ["--device", shapes.DEVICE], jobs=4)


def gemma_part(quantize):
    core = shapes.diffusion_gemma().core(quantize=quantize)
    params = {"max_tokens": 256, "max_denoising_steps": 24, "diffusion_eb_confidence": 1e-30}
    run_steps(core, 1, **params)
    name = "bfloat16" if quantize == "none" else quantize
    step_ms = median_ms(run_steps(core, 1, **params), 256)
    yield {f"{name}_kernels": core.card.kernels, f"{name}_step_ms": step_ms}
    assert has_graphs(core), f"no graphs in {name}"


def gemma_peer_part():
    peer = shapes.diffusion_gemma().peer()
    ids = torch.tensor([prompt(0)], device=peer.device)
    generate = partial(
        peer.generate, ids, max_new_tokens=256, max_denoising_steps=24, confidence_threshold=1e-30
    )
    # The step's time depends on how many experts the random routers reach.
    starts, used = [], []
    hooks = [
        layer.router.register_forward_hook(lambda _, __, out: used.append(len(out[2].unique())))
        for layer in peer.model.decoder.layers
    ]
    generate()
    for hook in hooks:
        hook.remove()
    # Its loop waits for the device after each step. As with ours, the prompt is left out.
    peer.model.decoder.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    generate()
    yield {
        "transformers_bfloat16_step_ms": 1000
        * statistics.median(b - a for a, b in pairwise(starts)),
        "experts_used_of_128": statistics.mean(used),
    }


def run_part(part, gigabytes):
    """Returns the part's figures and its fault, if any. A failed part keeps its earlier figures."""
    figures = {}
    try:
        if release_then(torch.cuda.mem_get_info)[0] < gigabytes * 1e9:
            return {"skipped": f"needs {gigabytes} GB free"}, None
        for more in part():
            figures |= more
    except Exception as error:
        traceback.print_exc()
        return figures, f"{error!r:.500}"
    return figures, None


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")
    started, card = time.perf_counter(), measure_card()
    report = {"card": card, "faults": []}
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    has_two = torch.cuda.device_count() > 1
    # A fault can break the CUDA context, so the figures that have goals come early.
    parts = [  # a key of the report, its work, and the gigabytes that it needs
        ("kernels", gpu_cases.kernels_part, 0),
        ("golden", gpu_cases.golden_part, 0),
        ("llada_8b", partial(llada_part, card), 36),
        has_fp8 and ("diffusion_gemma", partial(gemma_part, "fp8"), 45),
        ("diffusion_gemma", partial(gemma_part, "none"), 70),
        ("diffusion_gemma", gemma_peer_part, 70),
        ("sampling", gpu_cases.sampling_part, 0),
        ("lora", gpu_cases.lora_part, 0),
        has_fp8 and ("fp8", gpu_cases.fp8_part, 0),
        ("int4", gpu_cases.int4_part, 0),
        ("diffusion_gemma", partial(gemma_part, "int4"), 22),
        has_fp8 and ("llada_8b_fp8_blocks", llada_blocks_part, 30),
        ("two_ranks_gloo", partial(gpu_cases.ranks_part, ONE_GPU_TWICE), 0),
        has_two and ("two_ranks_nccl", partial(gpu_cases.ranks_part, "cuda:0,cuda:1"), 0),
        ("full_size", full_size_part, 20),
        ("memory", memory_part, 16),
    ]
    for name, part, gigabytes in filter(None, parts):
        figures, fault = run_part(part, gigabytes)
        report[name] = report.get(name, {}) | figures
        report["faults"] += [f"{name}: {fault}"] if fault else []
        report["seconds"] = time.perf_counter() - started
        out.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{report['seconds']:4.0f} s  {name}: {json.dumps(figures)}", flush=True)
    if report["faults"]:
        sys.exit(f"Failed: {'; '.join(report['faults'])}. See {out}.")
    print(f"Every check passed. The figures are in {out}.")


if __name__ == "__main__":
    main()
