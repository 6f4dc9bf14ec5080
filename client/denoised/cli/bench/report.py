"""The figures of a run, and their table."""

import math
from collections import Counter
from typing import Any

from rich.table import Table

from denoised.cli.bench.traffic import Failure, Sample
from denoised.cli.screen import count, out, plain

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TIMES = {"queue_ms": "Queue wait", "first_token_ms": "First token", "total_ms": "Total"}


def summarise(samples: list[Sample], failures: list[Failure], seconds: float) -> dict[str, Any]:
    """Jobs that failed count in no rate and no percentile."""
    tokens, passes = sum(s.output_tokens for s in samples), sum(s.passes for s in samples)
    messages = {failure.code: failure.message for failure in reversed(failures)}
    codes = Counter(failure.code for failure in failures).most_common()
    return {
        "finished": len(samples),
        "failed": len(failures),
        "seconds": seconds,
        "prompt_tokens": sum(sample.prompt_tokens for sample in samples),
        "output_tokens": tokens,
        "jobs_per_s": len(samples) / seconds,
        "tokens_per_s": tokens / seconds,
        "tokens_per_pass": tokens / passes if passes else None,
        **{name: _percentiles([getattr(sample, name) for sample in samples]) for name in _TIMES},
        "errors": [{"code": code, "jobs": n, "message": messages[code]} for code, n in codes],
    }


def _percentiles(values: list[float | None]) -> dict[str, float] | None:
    """By nearest rank, so each is a time that some job took."""
    ranked = sorted(value for value in values if value is not None)
    ranks = {name: math.ceil(len(ranked) * share / 100) for name, share in _PERCENTILES.items()}
    return {name: ranked[rank - 1] for name, rank in ranks.items()} if ranked else None


def show(report: dict[str, Any]) -> None:
    rate, workers = report["rate"], count(report["workers"], "worker")
    load = f"{rate:g} jobs/s offered" if rate else f"{report['concurrency']:,} in flight"
    title = plain(f"Queue {report['queue']}", "bold")
    out.print(title + plain(f": {report['model']}, {workers}, {load}"), soft_wrap=True)
    figures = [
        f"{count(report['finished'], 'job')} in {report['seconds']:,.1f} s",
        f"{report['jobs_per_s']:,.2f} jobs/s",
        f"{report['tokens_per_s']:,.1f} tokens/s",
    ]
    if report["tokens_per_pass"] is not None:
        figures.append(f"{report['tokens_per_pass']:.2f} tokens a pass")
    out.print(" · ".join(figures), soft_wrap=True)
    table = Table("ms", box=None, pad_edge=False, header_style="dim")
    for name in _PERCENTILES:
        table.add_column(name, justify="right", overflow="fold")
    for name, label in _TIMES.items():
        if report[name]:
            table.add_row(label, *(f"{ms:,.1f}" for ms in report[name].values()))
    if table.rows:
        out.print(table)
    for error in report["errors"]:
        line = f"{count(error['jobs'], 'job')} failed ({error['code']}): {error['message']}"
        out.print(plain(line, "red"), soft_wrap=True)
