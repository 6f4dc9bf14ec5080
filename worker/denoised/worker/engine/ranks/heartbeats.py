"""Notices a frozen rank, whether the group is busy or idle. No torch."""

import mmap
import time
from collections.abc import Iterable

_IMPORTS_S = 120  # more for a rank's first beat, which comes once it has imported torch


class Heartbeats:
    """One byte for each rank in shared memory, which a thread of that rank keeps changing.

    Silence is counted in ticks, so that time in which this rank was itself frozen is left out.
    """

    def __init__(
        self, descriptor: int, rank: int, watched: Iterable[int], timeout_s: float
    ) -> None:
        self.tick_s = min(1.0, timeout_s / 4)
        self._beats = mmap.mmap(descriptor, 0)
        self._rank, self._timeout_s = rank, timeout_s
        self._seen = dict.fromkeys(watched, 0)
        self._silent_s = dict.fromkeys(self._seen, -float(_IMPORTS_S))

    def tick(self) -> str | None:
        """Beat, and sleep for a tick. Returns a message if a watched rank is silent too long."""
        self._beats[self._rank] = self._beats[self._rank] % 255 + 1
        time.sleep(self.tick_s)
        for rank, before in self._seen.items():
            self._seen[rank] = beat = self._beats[rank]
            self._silent_s[rank] = self._silent_s[rank] + self.tick_s if beat == before else 0
            if self._silent_s[rank] >= self._timeout_s:
                limit = f"{self._timeout_s:g} s, the limit (rank_timeout_s)"
                return f"Rank {rank} has been frozen for {limit}."
        return None
