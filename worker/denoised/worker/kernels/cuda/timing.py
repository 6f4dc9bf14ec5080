"""What the autotuner needs from a GPU: a timer, and the facts that its timings depend on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from triton.testing import do_bench


def setup(device: torch.device) -> str:
    """The kind of GPU, the versions, and the kernels' source. A MIG slice has fewer processors."""
    gpu: Any = torch.cuda.get_device_properties(device)
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = str(torch.__version__), torch.version.cuda, triton.__version__
    return repr([gpu.name, gpu.multi_processor_count, versions, sources])


class GraphTimer:
    """Times work as a step runs it: replayed from a CUDA graph, with its weights not in cache."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # one for all, as each gets a cuBLAS workspace

    def __call__(self, work: Callable[[], object]) -> float:
        """The median time of the work, in microseconds."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # whatever it compiles or sets up must not happen during the capture
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                work()
        # It clears the L2 cache before each call. `warmup` and `rep` are in milliseconds.
        return 1000 * float(do_bench(graph.replay, warmup=5, rep=15, return_mode="median"))
