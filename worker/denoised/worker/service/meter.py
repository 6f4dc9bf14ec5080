"""The engine's recent speed."""

import time
from collections import deque

from denoised.worker.messages import Progress, StepReport

_WINDOW_S = 5.0


class Meter:
    def __init__(self) -> None:
        self.steps = 0
        self.kv_used = 0.0
        self.tokens = 0
        self._samples = deque([(time.monotonic(), 0, 0)])

    def add(self, report: StepReport) -> None:
        self.steps += 1
        self.kv_used = report.kv_used
        self.tokens += sum(len(u.tokens) for u in report.updates if isinstance(u, Progress))

    def sample(self) -> tuple[float, float]:
        """Final tokens and steps a second, since a sample of a few seconds ago."""
        now = time.monotonic()
        while len(self._samples) > 1 and self._samples[0][0] < now - _WINDOW_S:
            self._samples.popleft()
        then, tokens, steps = self._samples[0]
        self._samples.append((now, self.tokens, self.steps))
        span_s = max(now - then, 1e-3)
        return round((self.tokens - tokens) / span_s, 1), round((self.steps - steps) / span_s, 1)
