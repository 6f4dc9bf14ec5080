"""FP8 weights, and the plain forms of the layers that use them.

Weights have one scale an output, and activations one scale a row, found as they pass.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from denoised.worker.kernels.experts import Experts, grouped
from denoised.worker.kernels.plain import Activation, Linear

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Scaled:
    values: Tensor  # FP8, [..., rows, columns]
    scales: Tensor  # float32, [..., rows, 1]

    def stacked(self, count: int) -> "Scaled":
        """As `count` equal matrices."""
        return Scaled(self.values.unflatten(0, (count, -1)), self.scales.unflatten(0, (count, -1)))


def quantize(x: Tensor) -> Scaled:
    scales = (x.abs().amax(-1, keepdim=True).float() / LARGEST).clamp(min=SMALLEST_SCALE)
    return Scaled((x / scales).clamp(-LARGEST, LARGEST).to(FP8), scales)


def linear(weight: Scaled, bias: Tensor | None) -> Linear:
    return partial(_multiply, weight=weight, bias=bias)


def experts(gate_up: Scaled, down: Scaled, activation: Activation) -> Experts:
    def each(stack: Scaled) -> list[Linear]:
        return [linear(Scaled(*one), None) for one in zip(stack.values, stack.scales, strict=True)]

    return grouped(each(gate_up), each(down), activation)


def _multiply(x: Tensor, weight: Scaled, bias: Tensor | None) -> Tensor:
    rounded = quantize(x)
    product = rounded.values.float() @ weight.values.float().T * rounded.scales * weight.scales.T
    return (product if bias is None else product + bias).to(x.dtype)
