"""Reference kernels for operations that join several others, so that a GPU launches fewer kernels.

Each is written in terms of its parts. A device with no backend for the whole uses its own backends
for the parts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from denoised.worker.kernels.reference import experts, rowwise
from denoised.worker.kernels.reference.fp8 import Fp8Tensor, quantize
from denoised.worker.kernels.reference.rowwise import Activation

_Norm = Callable[[Tensor, Tensor | None, float], Tensor]


@dataclass(frozen=True)
class Fp8Input:
    """An activation, [rows, size], that was also quantized by the kernel that computed it."""

    exact: Tensor
    rounded: Fp8Tensor


Input = Tensor | Fp8Input


def exact(x: Input) -> Tensor:
    return x.exact if isinstance(x, Fp8Input) else x


class Fp8Linear(ABC):
    """A linear layer that need not quantize its input if it is given an `Fp8Input`."""

    @abstractmethod
    def __call__(self, x: Input) -> Tensor: ...


class FusedExperts(ABC):
    """Experts that can take an `Fp8Input`, and can leave their last sum to `blend_norm`."""

    takes_fp8: bool

    @abstractmethod
    def __call__(self, x: Input, chosen: Tensor, shares: Tensor) -> Tensor: ...

    @abstractmethod
    def unsummed(self, x: Input, chosen: Tensor, shares: Tensor) -> Tensor:
        """Each chosen expert's weighted output, [rows, k, hidden]. All must be on this rank."""


@dataclass(frozen=True)
class Blend:
    """The end of a DiffusionGemma layer, left to the next norm. See `experts.blend`."""

    dense: Tensor
    routed: Tensor  # [rows, hidden], or [rows, k, hidden] if the experts are yet to be summed
    weights: Tensor
    scalars: Tensor
    roles: Tensor


def branch(
    x: Tensor,
    attended: Tensor,
    weights: Sequence[Tensor],
    eps: float,
    norm: _Norm = rowwise.norm,
    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = rowwise.add_norm,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Add a DiffusionGemma layer's normed attention to the residual `x`. All are [rows, hidden].

    Returns the sum, and its norms for the dense MLP, the router and the experts. `weights` are
    those of the attention's norm, and then of these three.
    """
    x, for_dense = add_norm(x, norm(attended, weights[0], eps), weights[1], eps)
    return x, for_dense, norm(x, weights[2], eps), norm(x, weights[3], eps)


def blend_norm(
    x: Tensor,
    parts: Blend,
    weight: Tensor,
    eps: float,
    blend: Callable[..., Tensor] = experts.blend,
    norm: _Norm = rowwise.norm,
) -> tuple[Tensor, Tensor]:
    """Return the output of `blend`, and its RMS norm."""
    routed = parts.routed.sum(1) if parts.routed.dim() == 3 else parts.routed
    x = blend(x, parts.dense, routed, parts.weights, parts.scalars, parts.roles, eps)
    return x, norm(x, weight, eps)


# ---- The same operations, with the outputs that go to FP8 layers quantized too ----


def fp8_add_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Input]:
    x, normed = rowwise.add_norm(x, delta, weight, eps)
    return x, _quantized(normed)


def fp8_gate(gate_up: Tensor, activation: Activation) -> Input:
    return _quantized(rowwise.gate(gate_up, activation))


def fp8_branch(
    x: Tensor, attended: Tensor, weights: Sequence[Tensor], eps: float
) -> tuple[Tensor, Input, Tensor, Input]:
    x, for_dense, for_router, for_experts = branch(x, attended, weights, eps)
    return x, _quantized(for_dense), for_router, _quantized(for_experts)


def fp8_blend_norm(x: Tensor, parts: Blend, weight: Tensor, eps: float) -> tuple[Tensor, Input]:
    x, normed = blend_norm(x, parts, weight, eps)
    return x, _quantized(normed)


def _quantized(x: Tensor) -> Fp8Input:
    return Fp8Input(x, quantize(x))
