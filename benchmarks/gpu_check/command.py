"""Check the CUDA path on this machine's GPU, then time it. It needs no network."""

import argparse
from pathlib import Path

from benchmarks.gpu_check import parts, targets
from benchmarks.gpu_check.runner import Report, Runner
from denoised.runtime.children import unwind_on_signals

FAILED, UNFINISHED = 1, 3  # exit codes


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add, seconds = parser.add_argument, {"type": positive, "metavar": "SECONDS"}
    add("only", nargs="*", metavar="PART", help="a part, a group such as golden, or a stage")
    add("--skip", action="append", default=[], metavar="PART", help="leave these out")
    add("--list", action="store_true", help="show the parts, and run none")
    add("--out", type=Path, default=Path("gpu-check.json"), help="the log goes beside it")
    add("--resume", action="store_true", help="keep the parts that have passed in --out")
    add("--time-limit", **seconds, help="stop after this long, and leave the rest for --resume")
    add("--part-limit", **seconds, default=420, help="a part that takes longer fails")
    add("--jobs", type=positive, help="how many checks of tiny models share the card")
    add("--rehearse", action="store_true", help="run this script on the CPU, at tiny sizes")
    args = parser.parse_args()
    try:
        chosen = parts.choose(args.only, args.skip)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for part in chosen:
            needs = ", ".join([*part.needs, *[f"{part.gb} GB"] * (part.gb > 0)])
            print(f"{part.stage:9}{part.name:28}{needs:15}{part.about}")
        return 0
    if args.out.suffix != ".json":
        parser.error("--out should name a .json file")
    try:
        report = Report(args.out, rehearsal=args.rehearse, resume=args.resume)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot use {args.out} as a report: {error!r}")
    unwind_on_signals()
    limits = {"part_limit_s": args.part_limit, "time_limit_s": args.time_limit}
    Runner(report, **limits, jobs=args.jobs).run(chosen)
    return summarise(report)


def summarise(report):
    card = report.data["card"]
    print(f"\n{card['name']}: {card['tb_per_s']:.3g} TB/s, {card['tflop_per_s']:.3g} TFLOP/s")
    print(*targets.as_text(report.data["targets"]), sep="\n")
    print(f"\n{len(report.with_status('passed'))} passed. See {report.path} and {report.log}.")
    for name in report.with_status("skipped"):
        print(f"Skipped {name}, which {report.results[name]['reason']}.")
    failed, unfinished = report.with_status("failed"), report.with_status("unfinished")
    if unfinished:
        print(f"Left for --resume: {' '.join(unfinished)}")
    if failed:
        print(f"Failed: {' '.join(failed)}")
    return FAILED if failed else UNFINISHED if unfinished else 0
