"""A small, awkward input for each operation, on which a tuned form must match the plain one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from denoised.worker.kernels.set import Kernels


class Inputs:
    """Random tensors that are the same each time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)


def _linear(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    for rows, bias in ((1, None), (37, inputs.normal(80))):
        yield form(inputs.normal(80, 96, scale=0.1), bias)(inputs.normal(rows, 96))


def _experts(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    for rows, activation in ((1, "silu"), (75, "gelu")):
        gate_up, down = inputs.normal(6, 96, 80, scale=0.1), inputs.normal(6, 80, 48, scale=0.1)
        shares, chosen = inputs.normal(rows, 5).float().softmax(1).topk(2)  # one is never chosen
        yield form(gate_up, down, activation)(inputs.normal(rows, 80), chosen, shares)


_PROBES: dict[str, Callable[[Any, Inputs], Iterator[Tensor]]] = {
    "linear": _linear,
    "experts": _experts,
}


@torch.inference_mode()
def measure_error(operation: str, tuned: Any, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the tuned form's outputs."""
    probe, plain = _PROBES[operation], getattr(Kernels(), operation)
    pairs = zip(
        probe(tuned, Inputs(device, dtype)), probe(plain, Inputs(device, dtype)), strict=True
    )
    errors = [(got.double() - want.double()).norm() / want.double().norm() for got, want in pairs]
    return float(torch.stack(errors).max())
