"""Runs a CPU worker on fewer threads while other processes use its cores.

The threads meet at a barrier hundreds of times in a step, so one that waits for a core stalls all.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_WINDOW_S = 0.25  # of steps, between two decisions
_TOLERATED = 0.4  # threads waiting for a core, on average. Above it, one thread fewer is faster
_FREE = 0.7  # a core that is idle for this share of the time is worth a thread
_RETRY_WINDOWS = 32  # a process of low priority leaves no core idle, but would give way


class Usage(NamedTuple):
    """Totals so far, in seconds."""

    waited: float  # by this process's threads, for a core
    idle: float  # of the cores that it may use
    elapsed: float


class ThreadCount:
    """Starts from torch's number of threads, and never exceeds it."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._usage, self._seconds, self._windows = read_usage(), 0.0, 0

    def after_step(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds < _WINDOW_S:
            return
        before, self._usage = self._usage, read_usage()
        threads = wanted = torch.get_num_threads()
        waiting = (self._usage.waited - before.waited) / self._seconds
        elapsed = self._usage.elapsed - before.elapsed
        # Between jobs our own cores are idle, which does not show that a neighbour has left.
        idle = (self._usage.idle - before.idle - threads * (elapsed - self._seconds)) / elapsed
        self._seconds, self._windows = 0.0, self._windows + 1
        # Cut only from the most. On a full machine, each cut would invite another.
        if threads == self._most:
            wanted, self._windows = max(1, threads - max(0, int(waiting + 1 - _TOLERATED))), 0
        elif idle > _FREE or self._windows >= _RETRY_WINDOWS:
            wanted = self._most
        if wanted != threads:
            torch.set_num_threads(wanted)


def read_usage() -> Usage:
    """Only Linux says how long threads wait. Elsewhere the number of threads never changes."""
    waited_ns = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            waited_ns += int(path.read_text().split()[1])
    cores = os.sched_getaffinity(0) if waited_ns else ()
    times = enumerate(psutil.cpu_times(percpu=True))
    idle = sum(each.idle for core, each in times if core in cores)
    return Usage(waited_ns / 1e9, idle, time.perf_counter())
