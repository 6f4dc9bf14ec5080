"""How a step's time grows beside its FLOPs, with ten times the jobs or the context.

python -m benchmarks.scaling
"""

import argparse
from functools import partial

from benchmarks import workloads
from benchmarks.turns import machine, ratio, seconds_of, take_turns
from benchmarks.workloads import BLOCK, DECODING, OUTPUT, PROMPT, TYPES

LENGTH = PROMPT + OUTPUT
CASES = {"base": (1, LENGTH), "10 jobs": (10, LENGTH), "10 times the context": (1, 10 * LENGTH)}


def step_seconds(engine, prompts, repeats):
    def work():
        for _ in range(repeats):
            engine.generate(prompts, **DECODING, max_nfe=1)

    return seconds_of(work) / repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    parser.add_argument("--type", choices=TYPES, default="float32")
    args = parser.parse_args()
    with workloads.chosen(args) as workload:
        engine, sides, flops = workload.engine(**TYPES[args.type]), {}, {}
        for name, (jobs, length) in CASES.items():
            prompts = workload.prompts(1, length - OUTPUT) * jobs
            sides[name] = partial(step_seconds, engine, prompts, 4 if name == "base" else 1)
            flops[name] = jobs * workload.step_flops(length, BLOCK)
    sides["base"]()
    times = take_turns(sides, args.rounds)
    print(f"{args.model}, {args.type}, no cache; {machine()}")
    for name in list(CASES)[1:]:
        growth = ratio(times[name], times["base"])
        print(f"{name}: time {growth}, FLOPs {flops[name] / flops['base']:.2f}")


if __name__ == "__main__":
    main()
