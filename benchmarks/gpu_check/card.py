"""What the parts share: the card itself, and how they state a result."""

import gc
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version

import torch
from torch import cuda

from benchmarks import shapes

SQUARE = 8192  # the side of the matmul that measures the card


def describe():
    if not cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")
    yield {
        "name": cuda.get_device_name(),
        "capability": cuda.get_device_capability(),
        "count": cuda.device_count(),
        "free_gb": cuda.mem_get_info()[0] / 1e9,
        "versions": {name: version(name) for name in ("torch", "transformers")},
        **rates(),
    }


def rates():
    """The two ceilings: bytes a second through a large copy, and a large matmul's FLOP/s."""
    source = torch.randn(8 * SQUARE**2, device=shapes.DEVICE, dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[: SQUARE**2].view(SQUARE, SQUARE)
    return {
        "tb_per_s": 2 * source.nbytes / least_s(lambda: target.copy_(source), 10) / 1e12,
        "tflop_per_s": 2 * SQUARE**3 / least_s(lambda: square @ square.T, 10) / 1e12,
    }


def least_s(work, repeats=1, rounds=3):
    """The time of one call in the fastest round, which leaves out warming up."""
    times = []
    for _ in range(rounds):
        cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return min(times)


def free_memory():
    gc.collect()
    cuda.empty_cache()


@contextmanager
def only_free(size):
    free_memory()
    ballast = torch.empty(cuda.mem_get_info()[0] - size, dtype=torch.uint8, device=shapes.DEVICE)
    yield
    del ballast


def expect(name, value, is_right):
    """A figure, and a fault if it is wrong. The part goes on, so that one run shows every fault."""
    return {name: value, "faults": [] if is_right else [f"{name}: {value}"]}


def expect_under(name, error, tolerance):
    return expect(name, float(error), error < tolerance)  # which NaN is not


def expect_none(name, wrong):
    return expect(name, wrong, not wrong)


def expect_tuned(label, core, *operations):
    """That the steps run as graphs, and these operations on tuned kernels."""
    missing = [name for name in ("step", *operations) if name not in core.card.kernels]
    return expect_none(f"{label} not tuned".strip(), missing)


def row_errors(got, wanted):
    """Each row's relative error. A near tie in a router can make a few rows' large."""
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1)
