"""What one worker counts for Prometheus. The labels that name the worker are added on reading."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LONG_SECONDS = (*_SECONDS, 300, 900, 3600)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_RATES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 16, 32, 64)


class Histogram:
    """Only the event loop touches it, so it needs none of the locks of the library's own."""

    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self) -> Metric:
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(edges, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"denoised_{self._name}", self._meaning, buckets, self._sum)


class Metrics:
    def __init__(self) -> None:
        self.queue_wait = Histogram(
            "job_wait_seconds", "From a job's arrival to its start.", _LONG_SECONDS
        )
        self.first_token = Histogram(
            "job_first_token_seconds", "From a job's arrival to its first token.", _LONG_SECONDS
        )
        self.duration = Histogram(
            "job_duration_seconds", "From a job's arrival to its ending.", _LONG_SECONDS
        )
        self.tokens_per_pass = Histogram(
            "job_tokens_per_pass", "A job's tokens over its forward passes.", _RATES
        )
        self.step_time = Histogram("step_seconds", "The time of one step.", _SECONDS)
        self.batch_size = Histogram("step_batch_size", "Jobs in one step.", _SIZES)
        self.endings: Counter[tuple[str, str]] = Counter()
        self.prompt_tokens = 0
        self.takeovers = 0
        self.leases_lost = 0

    def read(self, *, jobs: int, tokens: int, kv_used: float) -> list[Metric]:
        endings = CounterMetricFamily(
            "denoised_job_endings", "Jobs that ended here.", labels=["status", "reason"]
        )
        for labels, count in self.endings.items():
            endings.add_metric(labels, count)
        counters = (
            ("job_takeovers", "Jobs claimed here after they lost a worker.", self.takeovers),
            ("job_leases_lost", "Jobs that were taken away from this worker.", self.leases_lost),
            ("prompt_tokens", "Prompt tokens of the jobs started here.", self.prompt_tokens),
            ("output_tokens", "Tokens made final here.", tokens),
        )
        return [
            *(each.read() for each in vars(self).values() if isinstance(each, Histogram)),
            endings,
            *(CounterMetricFamily(f"denoised_{name}", text, n) for name, text, n in counters),
            GaugeMetricFamily("denoised_worker_jobs", "Jobs that the worker holds.", jobs),
            GaugeMetricFamily("denoised_kv_used_ratio", "The share of KV pages in use.", kv_used),
        ]
