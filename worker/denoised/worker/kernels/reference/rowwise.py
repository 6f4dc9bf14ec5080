"""Reference kernels that treat each row by itself: linear layers, RMS norms and the MLP's gate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu"]
Linear = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]

_WIDENED_ROWS = 1024


@dataclass(frozen=True)
class StoredWeight:
    """A weight, or a stack of them, as the checkpoint holds it: `parts` joined along the rows."""

    parts: list[Tensor]  # in any floating type, and perhaps views of a file
    shape: tuple[int, ...]
    dtype: torch.dtype  # the model's


class FusedGateLinear(ABC):
    """A linear layer that can apply `gate` to its outputs before they are written to memory."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Apply the layer and then the gate, in one call."""

    @abstractmethod
    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Apply the gate alone, to give on a CPU exactly the bits of `gated`.

        A batch with a LoRA job takes this path, which must not change the other jobs' results.
        """


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Build a layer from a weight of [outputs, inputs] and a bias of [outputs]."""
    return partial(F.linear, weight=weight, bias=bias)


def in_float32(
    build: Callable[[Tensor, Tensor | None], Linear], weight: Tensor, bias: Tensor | None
) -> Linear:
    """A layer that keeps a 16-bit weight as it is, and gives `build` a float32 piece at a time."""

    def run(x: Tensor) -> Tensor:
        out, wide = x.new_empty(*x.shape[:-1], len(weight)), x.float()
        for some, piece in widened(weight):
            out[..., some] = build(piece, None if bias is None else bias[some].float())(wide)
        return out

    return run


def widened(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the weight's rows in float32, a few at a time."""
    for start in range(0, len(weight), _WIDENED_ROWS):
        some = slice(start, start + _WIDENED_ROWS)
        yield some, weight[some].float()


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """RMS norm over the last dimension of `x`, [..., size]. `weight` is [size]."""
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def add_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `x + delta` and its RMS norm, all [rows, size]."""
    x = x + delta
    return x, norm(x, weight, eps)


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    """Activate the first half of [rows, 2 * width], and multiply it by the second half."""
    gates, ups = gate_up.chunk(2, dim=-1)
    active = F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")
    return active.mul_(ups)
