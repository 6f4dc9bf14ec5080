"""Time Denoised's steps beside the CPU's best matmul rate, and beside a transformers loop.

    python -m benchmarks.denoise

The text is junk, but the arithmetic is real. docs/performance.md has the method.
"""

import argparse
import statistics
from functools import cache, partial

import torch

from benchmarks import matmul_rate, plain_loop, workloads
from benchmarks.turns import machine, ratio, seconds_of, take_turns
from benchmarks.workloads import BLOCK, BLOCK_STEPS, DECODING, MASK, OUTPUT, PER_STEP, TYPES

DUAL = "int8, dual cache"
COMPARISONS = (("float32", "loop float32"), ("bfloat16", "loop bfloat16"), (DUAL, "int8"))


class Run:
    """Each contender is a method that returns the seconds that one step of every job takes."""

    def __init__(self, workload, jobs, steps):
        self.prompts, self.steps, self.tokens = workload.prompts(jobs), steps, {}
        self._peer = cache(lambda kind: workload.peer(getattr(torch, kind)))
        self._engine = cache(lambda kind: workload.engine(**TYPES[kind]))

    def warm_up(self, kind):
        self._engine(kind).generate(self.prompts[:1], **DECODING, max_nfe=1)
        if kind != "int8":
            self._denoise(kind, self.prompts[0], 1)

    def loop(self, kind):
        def each():  # in turn, so that none is padded
            self.tokens[f"loop {kind}"] = [self._denoise(kind, p, self.steps) for p in self.prompts]

        return seconds_of(each) / self.steps

    def ours(self, kind, cache_mode="none"):
        # A block's first step fills the cache, so only whole blocks give a fair mean.
        steps = self.steps + (-self.steps % BLOCK_STEPS if cache_mode == "dual" else 0)
        params = DECODING | {"max_nfe": steps, "cache_mode": cache_mode}

        def together():
            replies = self._engine(kind).generate(self.prompts, **params)
            assert {reply.nfe for reply in replies} == {steps}
            self.tokens[kind] = [reply.token_ids for reply in replies]

        return seconds_of(together) / steps

    def _denoise(self, kind, prompt, steps):
        return plain_loop.denoise(self._peer(kind), prompt, MASK, OUTPUT, BLOCK, PER_STEP, steps)


def measure(workload, args):
    run, sides = Run(workload, args.jobs, args.steps), {}
    for kind in args.types:
        run.warm_up(kind)
        if kind != "int8":
            sides[f"loop {kind}"] = partial(run.loop, kind)
        sides |= {kind: partial(run.ours, kind), f"matmul {kind}": matmul_rate.meter(kind)}
    if "int8" in args.types:
        sides[DUAL] = partial(run.ours, "int8", "dual")
    return run, take_turns(sides, args.rounds)


def report(workload, run, figures):
    for name, values in figures.items():
        middle = statistics.median(values)
        figure = f"{middle / 1e9:9.0f} GFLOP/s" if "matmul" in name else f"{1e3 * middle:9.1f} ms"
        print(f"{name:18}{figure}")
    for ours, peer in COMPARISONS:
        if ours in figures and peer in figures:
            print(f"{ours} against {peer}: {ratio(figures[peer], figures[ours])}")
    masks = statistics.mean(BLOCK - step % BLOCK_STEPS * PER_STEP for step in range(run.steps))
    flops = sum(workload.step_flops(len(prompt) + OUTPUT, masks) for prompt in run.prompts)
    for kind in (kind for kind in TYPES if kind in figures):
        rates = [flops / seconds for seconds in figures[kind]]
        print(f"{kind}, share of the matmul rate: {ratio(rates, figures[f'matmul {kind}'])}")
    if "float32" in figures:
        jobs = zip(run.tokens["float32"], run.tokens["loop float32"], strict=True)
        same = [a == b for ours, theirs in jobs for a, b in zip(ours, theirs, strict=False)]
        if same:  # no token is final before its block is
            print(f"float32: {sum(same)} of {len(same)} final tokens are the loop's")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    add = parser.add_argument
    add("--jobs", type=int, default=1, help="several have prompts of mixed lengths")
    add("--types", nargs="+", choices=TYPES, default=["float32", "int8"])
    add("--steps", type=int, default=BLOCK_STEPS, help="how many of a job's 64 to time")
    args = parser.parse_args()
    if not 0 < args.steps <= OUTPUT // PER_STEP:
        parser.error(f"--steps should be from 1 to {OUTPUT // PER_STEP}")
    with workloads.chosen(args) as workload:
        run, figures = measure(workload, args)
        print(f"{args.model}, {args.jobs} at once, {args.steps} steps; {machine()}")
        report(workload, run, figures)


if __name__ == "__main__":
    main()
