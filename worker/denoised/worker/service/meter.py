"""The engine's recent speed and batch size."""

import time
from collections import deque

from denoised.worker.messages import Progress, StepReport

_WINDOW_S = 5.0
_RECENT_PASSES, _JUST_NOW_S = 8, 0.05


class Meter:
    def __init__(self, max_batch: int) -> None:
        self.steps = 0
        self.kv_used = 0.0
        self.tokens = 0
        self._samples = deque([(time.monotonic(), 0, 0)])
        self._pass_sizes = deque([0], maxlen=_RECENT_PASSES)
        self._ended_at: deque[float] = deque(maxlen=max_batch)

    def add(self, report: StepReport) -> None:
        self.steps += 1
        self.kv_used = report.kv_used
        self.tokens += sum(len(u.tokens) for u in report.updates if isinstance(u, Progress))
        if report.jobs:
            self._pass_sizes.append(report.jobs)

    def add_ending(self) -> None:
        self._ended_at.append(time.monotonic())

    def largest_pass(self) -> int:
        """Of late. Jobs that end at once never fill one, so those that just ended count as one."""
        while self._ended_at and self._ended_at[0] < time.monotonic() - _JUST_NOW_S:
            self._ended_at.popleft()
        return max(len(self._ended_at), *self._pass_sizes)

    def sample(self) -> tuple[float, float]:
        """Final tokens and steps a second, since a sample of a few seconds ago."""
        now = time.monotonic()
        while len(self._samples) > 1 and self._samples[0][0] < now - _WINDOW_S:
            self._samples.popleft()
        then, tokens, steps = self._samples[0]
        self._samples.append((now, self.tokens, self.steps))
        span_s = max(now - then, 1e-3)
        return round((self.tokens - tokens) / span_s, 1), round((self.steps - steps) / span_s, 1)
