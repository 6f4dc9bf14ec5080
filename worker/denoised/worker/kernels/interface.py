"""The operations that a model is built from, and what a backend for one of them declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from denoised.worker.kernels.batch import Batch, Heads
from denoised.worker.kernels.reference import attention, fp8, fused, int4, int8, rowwise, scores
from denoised.worker.kernels.reference import experts as moe
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.fp8 import Fp8Tensor
from denoised.worker.kernels.reference.fused import Blend, Input
from denoised.worker.kernels.reference.int4 import Int4Tensor
from denoised.worker.kernels.reference.rowwise import Activation, Linear
from denoised.worker.kernels.reference.scores import Scores

REFERENCE = "reference"  # the name that is shown for a reference kernel


class FusedLayer(Protocol):
    """A transformer layer that runs in one call."""

    has_mlp: bool  # if not, the call stops before the MLP

    def __call__(
        self, x: Tensor, delta: Tensor | None, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Run the layer on `x + delta`, each [rows, hidden], and overwrite both.

        The output is the sum of the two results. Without `has_mlp`, the second is the MLP's input.
        """


AllocateCache = Callable[[int, Heads, torch.device, torch.dtype], Tensor]
# Takes a layer's heads, the weights of its two norms, and its linear layers.
FuseLayer = Callable[[Heads, Sequence[Tensor], Sequence[Linear]], FusedLayer | None]
_Branch = Callable[[Tensor, Tensor, Sequence[Tensor], float], tuple[Tensor, Input, Tensor, Input]]


@dataclass(frozen=True)
class KernelBackend:
    """One implementation of one operation, and its capabilities."""

    name: str  # shown in logs and by `denoised doctor`. No choice may depend on it
    run: Callable[..., Any]  # has the signature of the operation's field in `Kernels`
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)  # of the models it can serve
    graph_safe: bool = False  # a CUDA graph can replay it: only tensors tell it about the batch

    # For linear layers and experts.
    packs_weights: bool = False  # copies weights to its own layout, so it takes a `StoredWeight`
    quantizes: bool = False  # rounds the weights that it is given
    native_bfloat16: bool = False  # uses the CPU's bfloat16 instructions

    # For attention.
    allocate_cache: AllocateCache = attention.allocate_cache  # sets the KV pages' type and layout
    fuse_layer: FuseLayer | None = None  # builds a whole layer around this attention


@dataclass(frozen=True)
class Kernels:
    """The function that runs each operation. The defaults, the reference kernels, document them."""

    # These take weights, and build a layer.
    linear: Callable[[Tensor, Tensor | None], Linear] = rowwise.linear
    tied_linear: Callable[[Tensor, Tensor | None], Linear] = rowwise.linear  # makes no copy
    experts: Callable[[Tensor, Tensor, Activation], Experts] = moe.experts
    fp8_linear: Callable[[Fp8Tensor, Tensor | None], Linear] = fp8.linear
    fp8_experts: Callable[[Fp8Tensor, Fp8Tensor, Activation], Experts] = fp8.experts
    int8_linear: Callable[[Tensor, Tensor | None], Linear] = int8.linear
    int8_experts: Callable[[Tensor, Tensor, Activation], Experts] = int8.experts
    int4_linear: Callable[[Int4Tensor, Tensor | None], Linear] = int4.linear
    int4_experts: Callable[[Int4Tensor, Int4Tensor, Activation], Experts] = int4.experts
    w4a8_linear: Callable[[Int4Tensor, Tensor | None], Linear] = int4.w4a8_linear
    w4a8_experts: Callable[[Int4Tensor, Int4Tensor, Activation], Experts] = int4.w4a8_experts

    # This quantizes a weight's rows as they load.
    int4_round: int4.RoundRows = int4.round_rows

    # These run in the forward pass.
    route: Callable[[Tensor, int, bool, Tensor | None], tuple[Tensor, Tensor]] = moe.route
    blend: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], Tensor] = moe.blend
    norm: Callable[[Tensor, Tensor | None, float], Tensor] = rowwise.norm
    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = rowwise.add_norm
    gate: Callable[[Tensor, Activation], Tensor] = rowwise.gate
    attend: Callable[[Tensor, Heads, Tensor, Batch], Tensor] = attention.attend
    int16_attend: Callable[[Tensor, Heads, Tensor, Batch], Tensor] = attention.attend

    # These join several of those. Without a backend of its own, each runs its parts' backends.
    branch: _Branch = fused.branch
    blend_norm: Callable[[Tensor, Blend, Tensor, float], tuple[Tensor, Tensor]] = fused.blend_norm
    fp8_branch: _Branch = fused.fp8_branch
    fp8_blend_norm: Callable[..., tuple[Tensor, Input]] = fused.fp8_blend_norm
    fp8_add_norm: Callable[..., tuple[Tensor, Input]] = fused.fp8_add_norm
    fp8_gate: Callable[[Tensor, Activation], Input] = fused.fp8_gate

    # The sampler runs these over the logits.
    summarise: Callable[[Scores, bool], tuple[Tensor, Tensor, Tensor | None]] = scores.summarise
    probabilities: Callable[[Scores, Tensor], Tensor] = scores.probabilities
    floor: Callable[[Scores, Tensor, Tensor, Tensor], Tensor] = scores.floor

    # Self-conditioning: probabilities, [rows, vocabulary], times embeddings, [vocabulary, hidden].
    expectation: Callable[[Tensor, Tensor], Tensor] = torch.matmul

    tuned: Mapping[str, KernelBackend] = field(default_factory=dict)  # by operation

    @classmethod
    def from_backends(cls, tuned: Mapping[str, KernelBackend]) -> "Kernels":
        """Use these backends, by operation, and the reference kernels for the other operations."""
        runs = {operation: each.run for operation, each in tuned.items()}
        own = cls(tuned=tuned, **runs)
        runs.setdefault("branch", partial(fused.branch, norm=own.norm, add_norm=own.add_norm))
        runs.setdefault("blend_norm", partial(fused.blend_norm, blend=own.blend, norm=own.norm))
        for plain in ("branch", "blend_norm", "add_norm", "gate"):  # the layer then quantizes
            runs.setdefault(f"fp8_{plain}", runs.get(plain, getattr(own, plain)))
        return cls(tuned=tuned, **runs)

    def backend(self, operation: str) -> KernelBackend:
        return self.tuned.get(operation) or KernelBackend(REFERENCE, getattr(self, operation))

    @property
    def graph_safe(self) -> bool:
        """Whether a CUDA graph can capture the layers.

        Of their reference kernels, only attention and experts depend on values on the host.
        """
        return self.backend("attend").graph_safe and self.backend("experts").graph_safe


OPERATIONS = tuple(each.name for each in fields(Kernels) if each.name != "tuned")
INT4_OPERATIONS = tuple(name for name in OPERATIONS if name.startswith(("int4_", "w4a8_")))
