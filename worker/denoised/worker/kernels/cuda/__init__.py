"""Tuned backends for CUDA, in Triton. None reads from the device, so a pass fits in a CUDA graph.

Importing this package imports Triton, so do it only once a GPU has been chosen. It imports
`kernels.batch`, `kernels.interface` and `kernels.reference`.
"""

from functools import partial

from denoised.worker.kernels.cuda import (
    attention,
    expectation,
    experts,
    fp8_linear,
    int4_linear,
    rowwise,
    scores,
)
from denoised.worker.kernels.interface import KernelBackend


def list_backends(fp8: bool) -> dict[str, KernelBackend]:
    """The backends by operation. `fp8` includes those that need FP8 hardware."""
    backend = partial(KernelBackend, graph_safe=True)
    found = {
        "experts": backend("triton-grouped", experts.experts),
        "int4_linear": backend("triton", int4_linear.linear),
        "int4_experts": backend("triton-grouped", experts.experts),
        "route": backend("triton", experts.route),
        "blend": backend("triton", experts.blend),
        "norm": backend("triton", rowwise.norm),
        "add_norm": backend("triton", rowwise.add_norm),
        "gate": backend("triton", rowwise.gate),
        "attend": backend("triton-paged", attention.attend),
        "summarise": backend("triton", scores.summarise),
        "probabilities": backend("triton", scores.probabilities),
        "floor": backend("triton-bisection", scores.floor),
        "expectation": backend("triton-sparse", expectation.expectation),
    }
    if fp8:
        found["fp8_linear"] = backend("scaled-matmul", fp8_linear.linear)
        found["fp8_experts"] = backend("triton-grouped", experts.experts)
    return found
