"""What one worker counts for Prometheus. The labels that name the worker are added on reading."""

import time
from bisect import bisect_left
from collections import Counter, deque
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from denoised.worker.messages import Progress, StepReport

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LONG_SECONDS = (*_SECONDS, 300, 900, 3600)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_RATES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 16, 32, 64)


class Histogram:
    """Cheaper than prometheus_client's: only the event loop uses it, so it has no lock."""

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
            "job_wait_seconds",
            "The time from a job's arrival to its start. Takeovers are left out.",
            _LONG_SECONDS,
        )
        self.first_token = Histogram(
            "job_first_token_seconds",
            "The time from a job's arrival to its first final token.",
            _LONG_SECONDS,
        )
        self.duration = Histogram(
            "job_duration_seconds", "The time from a job's arrival to its ending.", _LONG_SECONDS
        )
        self.tokens_per_pass = Histogram(
            "job_tokens_per_pass", "A job's output tokens divided by its forward passes.", _RATES
        )
        self.step_time = Histogram("step_seconds", "The time of one step.", _SECONDS)
        self.batch_size = Histogram("step_batch_size", "Jobs in one step.", _SIZES)
        self.endings: Counter[tuple[str, str]] = Counter()
        self.prompt_tokens = 0
        self.job_passes = self.draft_tokens = self.accepted_draft_tokens = 0
        self.takeovers = 0
        self.leases_lost = 0

    def read(self, *, jobs: int, tokens: int, kv_used: float) -> list[Metric]:
        endings = CounterMetricFamily(
            "denoised_job_endings",
            "Jobs that ended here, by `status` (finished, aborted or failed) and "
            "`reason` (the finish reason or the error code).",
            labels=["status", "reason"],
        )
        for labels, count in self.endings.items():
            endings.add_metric(labels, count)
        counters = (
            ("job_takeovers", "Jobs claimed here after they lost a worker.", self.takeovers),
            ("job_leases_lost", "Jobs that were taken away from this worker.", self.leases_lost),
            ("prompt_tokens", "Prompt tokens of the jobs started here.", self.prompt_tokens),
            ("output_tokens", "Tokens made final here.", tokens),
            (
                "job_passes",
                "Forward passes, counted once for each job in them. A drafter's are left out.",
                self.job_passes,
            ),
            ("draft_tokens", "Draft tokens that the model has checked.", self.draft_tokens),
            (
                "accepted_draft_tokens",
                "Draft tokens that the model accepted.",
                self.accepted_draft_tokens,
            ),
        )
        return [
            *(each.read() for each in vars(self).values() if isinstance(each, Histogram)),
            endings,
            *(CounterMetricFamily(f"denoised_{name}", text, n) for name, text, n in counters),
            GaugeMetricFamily("denoised_worker_jobs", "Jobs that the worker holds.", jobs),
            GaugeMetricFamily(
                "denoised_kv_used_ratio", "The share of the KV pool in use.", kv_used
            ),
        ]


_WINDOW_S = 5.0
_RECENT_PASSES, _JUST_NOW_S = 8, 0.05


class Meter:
    """The engine's recent speed and batch size, for heartbeats and for sizing claims."""

    def __init__(self, max_batch: int) -> None:
        self.steps = 0
        self.kv_used = 0.0
        self.tokens = 0
        self._job_passes = 0
        self._samples = deque([(time.monotonic(), 0, 0, 0)])
        self._pass_sizes = deque([0], maxlen=_RECENT_PASSES)
        self._ended_at: deque[float] = deque(maxlen=max_batch)

    def add(self, report: StepReport) -> None:
        self.steps += 1
        self.kv_used = report.kv_used
        self.tokens += sum(len(u.tokens) for u in report.updates if isinstance(u, Progress))
        self._job_passes += report.job_passes
        if report.jobs:
            self._pass_sizes.append(report.jobs)

    def add_ending(self) -> None:
        self._ended_at.append(time.monotonic())

    def largest_pass(self) -> int:
        """The largest batch of the last few passes.

        Jobs that end in their first pass never fill a batch, so those just ended count as one.
        """
        while self._ended_at and self._ended_at[0] < time.monotonic() - _JUST_NOW_S:
            self._ended_at.popleft()
        return max(len(self._ended_at), *self._pass_sizes)

    def sample(self) -> tuple[float, float, float]:
        """Final tokens a second, steps a second and a job's tokens a pass, of late."""
        now = time.monotonic()
        while len(self._samples) > 1 and self._samples[0][0] < now - _WINDOW_S:
            self._samples.popleft()
        then, tokens, steps, passes = self._samples[0]
        self._samples.append((now, self.tokens, self.steps, self._job_passes))
        span_s, tokens, passes = (
            max(now - then, 1e-3),
            self.tokens - tokens,
            self._job_passes - passes,
        )
        per_pass = round(tokens / passes, 2) if passes else 0.0
        return round(tokens / span_s, 1), round((self.steps - steps) / span_s, 1), per_pass
