"""Where a DiffusionGemma step's time goes in int8, and its share of the CPU's int8 matmul rate.

    python -m benchmarks.gemma_pass

The layers have their released width, and random weights. Twelve take 12 GB.
"""

import argparse
import statistics
import time
from collections import Counter
from functools import partial
from unittest.mock import patch

import torch

from benchmarks import matmul_rate, shapes
from benchmarks.random_release import POOL, windows
from benchmarks.turns import machine, ratio, take_turns
from denoised.worker.kernels.cpu.build import Library
from denoised.worker.kernels.cpu.layers import Matrix
from tests.support import cores

PARTS = {"linear": "dense matmuls", "experts": "experts", "attend": "attention"}
PARTS |= dict.fromkeys(("summarise", "probabilities"), "softmax")


def load(layers):
    shape, pool = shapes.diffusion_gemma(layers), (torch.randn(POOL) * 0.02).bfloat16()

    def read(name):
        if len(size := shape.shapes[name]) > 1:
            return windows(pool, name, size)
        # A weak attention keeps positions unlike each other, as in `Shape.read`.
        return torch.full(size, 0.1 if "post_attention_layernorm" in name else 1.0).bfloat16()

    shape.read = read
    return shape.core(device="cpu", dtype="auto", quantize="int8", max_batch=1, images=False)


def flops_of(name, arguments):
    """Of one call of a C kernel. Attention's, which are about 2%, are left out."""

    def weights(address):
        matrix = Matrix.from_address(address)
        return matrix.inputs * matrix.outputs

    if name == "linear":
        return 2 * arguments[2] * weights(arguments[1])
    if name == "experts":
        return 2 * arguments[5] * arguments[6] * (weights(arguments[1]) + weights(arguments[2]))
    return 0


def profile(core):
    """One step's FLOPs, and its seconds in each kind of kernel."""
    spent, flops, call = Counter(), [], Library.call

    def timed(library, name, *arguments):
        started = time.perf_counter()
        call(library, name, *arguments)
        spent[PARTS.get(name, "norms and routing")] += time.perf_counter() - started
        flops.append(flops_of(name, arguments))

    with patch.object(Library, "call", timed):
        report = core.step()
    assert report.rows == 256
    rest = report.seconds - spent.total()
    return sum(flops), {"step": report.seconds, **spent, "Python and torch": rest}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    core = load(args.layers)
    prompt = torch.randint(100, 200_000, (128,)).tolist()
    core.add(cores.request(core, 0, prompt, snapshots=False, max_tokens=256, ignore_eos=True))
    for _ in range(2):  # the prompt, and a step with nothing to condition on
        core.step()
    sides = {"step": partial(profile, core), "rate": matmul_rate.meter("int8")}
    figures = take_turns(sides, args.rounds)
    flops, runs = zip(*figures["step"], strict=True)
    print(f"{args.layers} layers, {statistics.median(flops) / 1e9:.0f} GFLOP a step; {machine()}")
    for part in runs[0]:
        print(f"{part}: {1e3 * statistics.median(run[part] for run in runs):.0f} ms")
    rates = [count / run["step"] for count, run in figures["step"]]
    best = statistics.median(figures["rate"]) / 1e9
    print(f"share of the matmul rate, {best:.0f} GFLOP/s: {ratio(rates, figures['rate'])}")


if __name__ == "__main__":
    main()
