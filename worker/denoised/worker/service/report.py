"""How a worker is doing, for its own probes or for its supervisor's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

State = Literal["starting", "ready", "server down", "draining", "restarting", "failed"]


@dataclass(frozen=True)
class Report:
    name: str
    state: State
    metrics: list[Metric] = field(default_factory=list)
    restarts: int = 0


def merged_metrics(queue: str, reports: Iterable[Report]) -> list[Metric]:
    """One family for each name, with every worker's samples under its label."""
    merged: dict[str, Metric] = {}
    for report in reports:
        labels = {"queue": queue, "worker": report.name}
        for family in _families(report):
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                into.add_sample(sample.name, labels | sample.labels, sample.value)
    return list(merged.values())


def _families(report: Report) -> Iterator[Metric]:
    ready = int(report.state == "ready")
    yield GaugeMetricFamily("denoised_worker_ready", "1 while the worker takes jobs.", ready)
    yield CounterMetricFamily(
        "denoised_worker_restarts", "Restarts by the supervisor.", report.restarts
    )
    yield from report.metrics
