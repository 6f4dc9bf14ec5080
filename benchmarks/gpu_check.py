"""Check the CUDA path on this machine's GPU, then time it. Needs no network and no server."""

import argparse
import gc
import json
import random
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks import plain_loop, shapes
from denoised.worker.kernels.choose import choose_backend
from tests.support import cores, golden

PROMPT = 128


def clock(work, repeats=1):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def prompt(seed):
    return random.Random(seed).choices(range(1000, 100_000), k=PROMPT)


def measure_card():
    """The two ceilings: bytes a second through a large copy, and a large matmul's FLOP/s."""
    source = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[: 1 << 26].view(8192, 8192)
    copies = [clock(lambda: target.copy_(source), 10) for _ in range(3)]
    products = [clock(lambda: square @ square.T, 10) for _ in range(3)]
    return {
        "name": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tb_per_s": 2 * source.nbytes / min(copies) / 1e12,
        "tflop_per_s": 2 * 8192**3 / min(products) / 1e12,
    }


def check_kernels():
    backends = {dtype: choose_backend("cuda", dtype) for dtype in ("float32", "bfloat16")}
    return {dtype: [vars(check) for check in b.checks.values()] for dtype, b in backends.items()}


def check_golden():
    """Float32 through the tuned kernels and the graphs: each case alone, then all together."""
    report = {"cases": 0, "failed": [], "without_graphs": []}
    for family in golden.FAMILIES:
        core = cores.load(**golden.options(family), device="cuda", max_step_tokens=64)
        cases = golden.cases(family)
        jobs = [(case.prompt, case.params) for case in cases]
        for case, job, mixed in zip(cases, jobs, cores.run(core, jobs), strict=True):
            (alone,) = cores.run(core, [job])
            if not (alone.tokens == mixed.tokens == case.tokens and alone.nfe <= case.passes):
                report["failed"].append(f"{family}/{case.name}")
        report["cases"] += len(cases)
        if core.card.kernels.get("step") != "cuda-graph":
            report["without_graphs"].append(family)
    return report


def run_steps(core, jobs, **params):
    """The report of every step of these jobs. Its time covers the host's work too."""
    for job in range(jobs):
        core.add(cores.request(core, job, prompt(job), ignore_eos=True, snapshots=False, **params))
    reports = []
    while core.busy:
        reports.append(core.step())
    return reports


def median_ms(reports, rows):
    return 1000 * statistics.median(report.seconds for report in reports if report.rows == rows)


def time_llada(card):
    shape = shapes.llada_8b()
    core = shape.core()
    params = {"temperature": 0, "max_tokens": 128, "max_denoising_steps": 16, "accept_threshold": 1}
    run_steps(core, 1, **params)
    cached, uncached = run_steps(core, 1, **params), run_steps(core, 1, cache_mode="none", **params)
    batch = run_steps(core, 64, **params)
    kernels = core.card.kernels
    del core
    peer = release_then(shape.peer)
    loop = [
        clock(lambda: plain_loop.denoise(peer, prompt(0), shapes.LLADA_MASK, 128, 32, 2))
        for _ in range(2)
    ]
    head = peer.lm_head.weight.numel()
    layers = sum(tensor.numel() for tensor in peer.model.layers.parameters())
    read_ms = 2 * (layers + head) / card["tb_per_s"] / 1e9
    # Each row passes the layers and attends to 256 keys; 17 rows in 32 reach the head, on average.
    flop = 2048 * (2 * layers + 32 * 4 * 256 * 4096 + 2 * head * 17 / 32)
    return {
        "kernels": kernels,
        "cached_step_ms": median_ms(cached, 32),
        "weights_read_ms": read_ms,
        "cached_step_over_read": median_ms(cached, 32) / read_ms,
        "full_batch_step_ms": median_ms(batch, 2048),
        "full_batch_share_of_matmul": flop / median_ms(batch, 2048) / 1e9 / card["tflop_per_s"],
        "job_s": {
            "dual_cache": sum(report.seconds for report in cached),
            "no_cache": sum(report.seconds for report in uncached),
            "transformers_loop": min(loop),
        },
    }


def time_gemma(_card):
    shape, steps, report = shapes.diffusion_gemma(), 24, {}
    params = {"max_tokens": 256, "max_denoising_steps": steps, "diffusion_eb_confidence": 1e-30}
    for quantize in ("fp8", "none"):
        core = release_then(lambda quantize=quantize: shape.core(quantize=quantize))
        run_steps(core, 1, **params)
        name = "fp8" if quantize == "fp8" else "bfloat16"
        report[f"{name}_step_ms"] = median_ms(run_steps(core, 1, **params), 256)
        del core
    peer, ids = release_then(shape.peer), torch.tensor([prompt(0)], device="cuda")
    passes, used = [], []
    peer.model.decoder.register_forward_hook(lambda *_: passes.append(1))

    def generate():
        passes.clear()
        peer.generate(
            ids, max_new_tokens=256, max_denoising_steps=steps, confidence_threshold=1e-30
        )

    # The step's time depends on how many experts the random routers reach.
    hooks = [
        layer.router.register_forward_hook(lambda _, __, out: used.append(len(out[2].unique())))
        for layer in peer.model.decoder.layers
    ]
    generate()
    for hook in hooks:
        hook.remove()
    report["transformers_bfloat16_step_ms"] = 1000 * clock(generate) / len(passes)
    return report | {"experts_used_of_128": statistics.mean(used)}


def release_then(work):
    gc.collect()
    torch.cuda.empty_cache()
    return work()


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")
    started, card = time.perf_counter(), measure_card()
    report = {"card": card}
    # With the gigabytes that each needs.
    for name, part, memory in (
        ("kernels", lambda _: check_kernels(), 0),
        ("golden", lambda _: check_golden(), 0),
        ("llada_8b", time_llada, 36),
        ("diffusion_gemma", time_gemma, 70),
    ):
        free = release_then(torch.cuda.mem_get_info)[0] / 1e9
        report[name] = part(card) if free > memory else f"skipped: needs {memory} GB free"
        report["seconds"] = time.perf_counter() - started
        out.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{report['seconds']:4.0f} s  {name}: {json.dumps(report[name])}", flush=True)
    faults = report["golden"]["failed"] + [
        check["failure"] for checks in report["kernels"].values() for check in checks
    ]
    faults += [f"no graphs for {family}" for family in report["golden"]["without_graphs"]]
    if faults := [fault for fault in faults if fault]:
        sys.exit(f"Failed: {'; '.join(faults)}. See {out}.")
    print(f"Every check passed. The figures are in {out}.")


if __name__ == "__main__":
    main()
