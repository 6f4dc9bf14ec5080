"""A job's times, all counted from its creation."""

import time

from denoised.protocol.commands import Generate
from denoised.protocol.events import Timing
from denoised.worker.text.checkpoint import Checkpoint


def created_s(command: Generate, arrived_s: float) -> float:
    return arrived_s if command.created_time is None else command.created_time


def age_ms(created_s: float) -> float:
    # `created_time` is from the producer's clock, which may be ahead of ours, or absurd.
    now_s = time.time()
    return round(1000 * min(max(now_s - created_s, 0.0), now_s), 3)


class Stopwatch:
    def __init__(self, created_s: float, resume: Checkpoint | None) -> None:
        self._created_s = created_s
        self.queue_ms = resume.queue_ms if resume else age_ms(created_s)
        self.ttft_ms = resume.ttft_ms if resume and resume.tokens else None

    def note_token(self) -> None:
        if self.ttft_ms is None:
            self.ttft_ms = age_ms(self._created_s)

    def timing(self) -> Timing:
        total_ms = age_ms(self._created_s)
        return Timing(queue_ms=self.queue_ms, ttft_ms=self.ttft_ms, total_ms=total_ms)
