"""Time 4-bit weights beside our int8 and llama.cpp's Q4_0: same weights, rows and threads.

    python -m benchmarks.int4 --model dense-1b --llama-cpp path/to/llama-diffusion-cli

A job's first step has 256 rows. With the dual cache, its next ones have 32.
"""

import argparse
import shlex
import statistics
from functools import partial

from benchmarks import workloads
from benchmarks.turns import machine, ratio, take_turns
from benchmarks.workloads import BLOCK, DECODING, MASK, OUTPUT, PROMPT
from tests.support import cores, in_4_bits

LLAMA, CACHED_STEPS = "llama.cpp Q4_0", 5


def load_ours(workload):
    """int8, `--quantize int4`, and a checkpoint in NVFP4. All three have the same int8 head."""
    plain, packed = workload.folder / "ours", workload.folder / "nvfp4"
    if not (packed / "config.json").exists():
        in_4_bits.store(plain, packed, "nvfp4")
    load = partial(cores.load, mask_token_id=MASK)
    return {
        "int8": load(plain, quantize="int8"),
        "int4": load(plain, quantize="int4"),
        "NVFP4": load(packed, quantize="int8"),
    }


def step_seconds(core, prompt):
    """The time of the first step, and the median of the cached ones."""
    params = DECODING | {"cache_mode": "dual", "max_nfe": 1 + CACHED_STEPS}
    core.add(cores.request(core, 0, prompt, snapshots=False, **params))
    first, *cached = [core.step() for _ in range(1 + CACHED_STEPS)]
    assert not core.busy and first.rows == PROMPT + OUTPUT
    assert {report.rows for report in cached} == {BLOCK}
    return first.seconds, statistics.median(report.seconds for report in cached)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    parser.add_argument("--llama-cpp", metavar="COMMAND", help="llama-diffusion-cli's path")
    args = parser.parse_args()
    with workloads.chosen(args) as workload:
        prompts, ours = workload.prompts(1), load_ours(workload)
        sides = {name: partial(step_seconds, core, *prompts) for name, core in ours.items()}
        take_turns(sides, 1)  # to warm up
        if args.llama_cpp:
            from benchmarks import llama_cpp

            given = shlex.split(args.llama_cpp), llama_cpp.convert(workload, "Q4_0"), prompts, 1
            sides[LLAMA] = partial(llama_cpp.step_seconds, *given)
        figures = take_turns(sides, args.rounds)
    print(f"{args.model}; {machine()}")
    if theirs := figures.pop(LLAMA, None):
        print(f"{LLAMA}, 256 rows: {1e3 * statistics.median(theirs):.0f} ms")
    int8_cached = [cached for _, cached in figures["int8"]]
    for name, rounds in figures.items():
        whole, cached = zip(*rounds, strict=True)
        speed_up = f", {ratio(theirs, whole)} times llama.cpp's speed" if theirs else ""
        print(f"{name}, 256 rows: {1e3 * statistics.median(whole):.0f} ms{speed_up}")
        print(
            f"{name}, 32 rows: {1e3 * statistics.median(cached):.1f} ms, "
            f"{ratio(cached, int8_cached)} times int8's time"
        )


if __name__ == "__main__":
    main()
