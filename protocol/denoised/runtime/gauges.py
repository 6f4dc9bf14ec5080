"""A queue's state as Prometheus gauges, the same on workers and gateways."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily


class Backlog(NamedTuple):
    waiting: int
    held_back: int
    running: int
    dead_letters: int
    oldest_wait_seconds: float
    workers: int


_MEANINGS = {
    "waiting": "Jobs that wait for a worker.",
    "held_back": "Other queued jobs, which their tenant's `--max-running` holds back.",
    "running": "Jobs that a worker holds.",
    "dead_letters": "Entries in the dead-letter list.",
    "oldest_wait_seconds": "The age of the oldest queued job.",
    "workers": "Live workers.",
}


def queue_gauges(queues: Mapping[str, Backlog]) -> list[GaugeMetricFamily]:
    gauges = []
    for name, meaning in _MEANINGS.items():
        gauges.append(GaugeMetricFamily(f"denoised_queue_{name}", meaning, labels=["queue"]))
        for queue, backlog in queues.items():
            gauges[-1].add_metric([queue], getattr(backlog, name))
    return gauges
