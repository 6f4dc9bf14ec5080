"""A CPU worker's number of threads, beside other processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from denoised.worker.engine import threads
from denoised.worker.engine.threads import ThreadCount, Usage


@pytest.fixture
def counts(monkeypatch):
    """Runs steps of a second, each with its waiting threads and idle cores, from eight threads."""
    totals = [Usage(0, 0, 0)]
    monkeypatch.setattr(threads, "read_usage", lambda: totals[-1])
    torch.set_num_threads(8)
    count = ThreadCount()

    def step(waiting, idle, pause_s=0):
        added = waiting, idle, 1 + pause_s
        totals.append(Usage(*map(sum, zip(totals[-1], added, strict=True))))
        count.after_step(1.0)
        return torch.get_num_threads()

    yield lambda *steps: [step(*each) for each in steps]
    torch.set_num_threads(1)


def test_light_neighbours_cost_no_thread(counts):
    assert counts((0, 0), (0.3, 0), (-50, 0), (0, 40)) == [8] * 4  # a thread's end lowers the sum


def test_a_busy_neighbour_costs_one_thread_until_it_leaves(counts):
    assert counts((0.5, 0), (0, 0.1), (0, 0.1), (0, 1), (0, 0)) == [7, 7, 7, 8, 8]


def test_a_pause_between_jobs_is_not_taken_for_the_neighbour_s_leaving(counts):
    beside_it, alone = (0, 7 * 5, 5), (0, 8 * 5 + 1, 5)
    assert counts((0.5, 0), beside_it, beside_it, alone) == [7, 7, 7, 8]


def test_a_full_machine_does_not_take_every_thread(counts):
    assert counts((4, 0), (1.3, 0), (1.3, 0)) == [4, 4, 4]


def test_one_thread_is_always_left(counts):
    assert counts((7.9, 0)) == [1]


def test_all_threads_are_tried_again_though_no_core_is_idle(counts):
    assert counts((1, 0), *[(0, 0)] * 40)[-1] == 8


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's statistics")
def test_waiting_for_a_core_is_seen():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # the neighbour inherits it
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            before, end = threads.read_usage(), time.thread_time() + 0.2
            while time.thread_time() < end:
                pass
            after = threads.read_usage()
        finally:
            neighbour.kill()
            os.sched_setaffinity(0, cores)
    assert after.waited - before.waited > 0.05 and after.idle - before.idle < 0.05
