"""Tuned backends for CUDA, in Triton. None reads from the device, so a pass fits in a CUDA graph.

Importing this package imports Triton, so do it only once a GPU has been chosen. It imports the
rest of `kernels`, but for `platform` and `cpu`.
"""

from functools import partial

from denoised.worker.kernels.autotune import Autotuner
from denoised.worker.kernels.cuda import (
    attention,
    expectation,
    experts,
    fused,
    linear,
    rowwise,
    scores,
)
from denoised.worker.kernels.interface import KernelBackend


def list_backends(fp8: bool, tuner: Autotuner | None = None) -> dict[str, KernelBackend]:
    """The backends by operation. `fp8` includes those that need FP8 hardware."""
    backend, tuner = partial(KernelBackend, graph_safe=True), tuner or Autotuner()
    grouped = backend("triton-grouped", partial(experts.GroupedExperts, tuner))
    found = {
        "linear": backend("cublas-or-triton", partial(linear.FloatLayer, tuner)),
        "experts": grouped,
        "int4_linear": backend("triton", partial(linear.Int4Layer, tuner)),
        "int4_experts": grouped,
        "route": backend("triton", experts.route),
        "branch": backend("triton", fused.branch),
        "blend_norm": backend("triton", fused.blend_norm),
        "norm": backend("triton", rowwise.norm),
        "add_norm": backend("triton", rowwise.add_norm),
        "gate": backend("triton", rowwise.gate),
        "attend": backend("triton-paged", attention.PagedAttention(tuner)),
        "summarise": backend("triton", scores.summarise),
        "probabilities": backend("triton", scores.probabilities),
        "floor": backend("triton-bisection", scores.floor),
        "expectation": backend("triton-sparse", expectation.expectation),
    }
    if fp8:
        found["fp8_linear"] = backend("scaled-matmul", partial(linear.Fp8Layer, tuner))
        found["fp8_experts"] = grouped
        found["fp8_gate"] = backend("triton", rowwise.fp8_gate)
        for operation in ("add_norm", "branch", "blend_norm"):
            found[f"fp8_{operation}"] = backend("triton", partial(found[operation].run, fp8=True))
    return found
