"""Time a step of Denoised, OpenVINO and llama.cpp, each in its fastest type on this CPU.

    python -m benchmarks.peers --openvino path/to/packages --llama-cpp path/to/bin

A job's first step has 256 rows. With the dual cache, its next ones have 32.
docs/performance.md has the method.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.open_vino import LENGTH, QUANTIZED_TYPES, OpenVino
from benchmarks.turns import machine, ratio, take_turns
from benchmarks.workloads import BLOCK, DECODING, MASK, OUTPUT, PROMPT
from denoised.worker.kernels.self_test import relative_error
from tests.support import cores, in_4_bits

OURS = ("float32", "bfloat16", "int8", "int4", "NVFP4")
CACHED_STEPS = 3
CACHED_MASKS = 30  # the mean over those steps, when each decides one token


class Side(NamedTuple):
    engine: str
    kind: str
    rows: int
    seconds: Callable[[], float]  # runs a step


def load(workload, kind):
    """The 4-bit types have the same head as int8."""
    folder = workload.folder / "ours"
    if kind == "NVFP4":
        plain, folder = folder, workload.folder / "nvfp4"
        if not (folder / "config.json").exists():
            in_4_bits.store(plain, folder, "nvfp4")
    if "float" in kind:
        return cores.load(folder, mask_token_id=MASK, dtype=kind)
    quantize = "int4" if kind == "int4" else "int8"
    return cores.load(folder, mask_token_id=MASK, dtype="auto", quantize=quantize)


def our_seconds(core, prompt, rows):
    """A whole step: scheduling, the pass, and choosing tokens."""
    params = DECODING | {"max_nfe": 1, "max_denoising_steps": BLOCK}
    if rows == BLOCK:
        params |= {"cache_mode": "dual", "max_nfe": 1 + CACHED_STEPS}
    core.add(cores.request(core, 0, prompt, snapshots=False, **params))
    reports = [core.step() for _ in range(params["max_nfe"])][-CACHED_STEPS:]
    assert not core.busy and {report.rows for report in reports} == {rows}
    return statistics.median(report.seconds for report in reports)


def our_sides(workload, prompt, kinds):
    for kind in kinds:
        core = load(workload, kind)
        for rows in (LENGTH, BLOCK):
            seconds = partial(our_seconds, core, prompt, rows)
            seconds()  # to warm up
            yield Side("Denoised", kind, rows, seconds)


def openvino_sides(workload, prompt, packages):
    peer = OpenVino(packages, workload, prompt, CACHED_MASKS)
    exact = cores.logits(load(workload, "float32"), prompt + [MASK] * OUTPUT, [LENGTH] * LENGTH)
    error = relative_error(peer.compile("float32", LENGTH)()[0], exact[PROMPT : PROMPT + BLOCK])
    assert error < 1e-3, f"OpenVINO's graph is another pass than ours: it is off by {error}"

    def side(kind, rows):
        step, count = peer.compile(kind, rows), CACHED_STEPS if rows == BLOCK else 1
        step()  # to warm up

        def seconds():
            return statistics.median(step()[1] for _ in range(count))

        return Side(f"OpenVINO {peer.version}", kind, rows, seconds)

    for rows in (LENGTH, BLOCK):
        for kinds in (peer.float_types, QUANTIZED_TYPES):
            yield fastest(side(kind, rows) for kind in kinds)


def llama_cpp_sides(workload, prompt, programs):
    from benchmarks import llama_cpp

    def side(kind, flash_attention):
        model = llama_cpp.convert(programs, workload, kind)
        words = llama_cpp.command(programs, model, prompt, flash_attention)
        seconds = partial(llama_cpp.step_seconds, words, 1)
        name = f"{kind}, flash attention {flash_attention}"
        return Side("llama.cpp", name, LENGTH, seconds)

    best = fastest(side(kind, "on") for kind in llama_cpp.TYPES)
    yield fastest([best, side(best.kind.partition(",")[0], "off")])


def fastest(sides):
    """Only the best so far is kept, since each may hold a copy of the weights."""

    def tried(side):
        seconds = min(side.seconds() for _ in range(2))
        print(f"tried {side.engine} {side.kind}, {side.rows} rows: {1e3 * seconds:.1f} ms")
        return seconds

    return min(sides, key=tried)


def report(figures):
    for side, seconds in sorted(figures.items(), key=lambda each: -each[0].rows):
        middle = 1e3 * statistics.median(seconds)
        print(f"{side.rows} rows, {side.engine} {side.kind}: {middle:.1f} ms")
        for other in figures if side.engine == "Denoised" else ():
            if other.rows == side.rows and other.engine != side.engine:
                speed_up = ratio(figures[other], seconds)
                print(f"    over {other.engine} {other.kind}: {speed_up}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    add = parser.add_argument
    add("--types", nargs="+", choices=OURS, default=OURS[:4], help="ours")
    add("--openvino", metavar="FOLDER", help="where openvino and nncf are installed")
    add("--llama-cpp", metavar="FOLDER", help="with llama-diffusion-cli and llama-quantize")
    args = parser.parse_args()
    with workloads.chosen(args) as workload:
        if args.openvino and workload.config.model_type != "llama":
            parser.error("--openvino needs a dense model: our graphs cannot choose experts")
        (prompt,), sides = workload.prompts(1), []
        if args.openvino:
            sides += openvino_sides(workload, prompt, args.openvino)
        if args.llama_cpp:
            sides += llama_cpp_sides(workload, prompt, args.llama_cpp)
        sides += our_sides(workload, prompt, args.types)
        figures = take_turns({side: side.seconds for side in sides}, args.rounds)
    print(f"{args.model}; {machine()}")
    report(figures)


if __name__ == "__main__":
    main()
