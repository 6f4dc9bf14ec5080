"""Parts for the GPU check's runner that go wrong in each way. They need no torch."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

from denoised.runtime.logs import logger


def card(name="H100", tb_per_s=3.0):
    rates = {"tb_per_s": tb_per_s, "tflop_per_s": 800}
    yield {"name": name, "capability": [8, 0], "count": 1, "free_gb": 24} | rates


def gives(figures):
    yield figures
    yield {"pid": os.getpid()}


def raises():
    yield {"first": 1}
    raise RuntimeError("CUDA error: misaligned address")


def crashes():
    yield {"first": 1}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def hangs():
    yield {"child": subprocess.Popen(["sleep", "600"]).pid}
    time.sleep(600)


def falls_back():
    logger().warning("falling back to the reference kernel", operation="attend")
    yield {}


def overspends():
    logger().info("model loaded", graph_gb=1.5, graph_planned_gb=1.2)
    yield {}


def reads(report):
    """It ends only once its own first figure is in the report."""
    yield {"first": "saved at once"}
    while "saved at once" not in Path(report).read_text():
        time.sleep(0.01)


def spans():
    yield {"start": time.monotonic()}
    time.sleep(0.1)
    yield {"end": time.monotonic()}
