"""The int8 format, and the reference kernels for layers that use it.

A weight has a scale for each output. An input is quantized in the forward pass, with a scale for
each row. Real models have a few channels far larger than the rest, which would leave the others
almost no levels. So the same Hadamard rotation is first applied to both. That keeps their product,
spreads each outlier over up to 256 channels, and needs no calibration text.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.cpu import instructions
from denoised.worker.kernels.reference.experts import Experts, grouped
from denoised.worker.kernels.reference.rowwise import Activation, Linear

_MIN_BLOCK, _MAX_BLOCK = 64, 256  # channels that are rotated together
_PIECE = 1 << 20  # values of a weight that are quantized at once, to bound memory
_TINY = 1e-30


@dataclass(frozen=True)
class Int8Weight:
    """A weight that has been centred, balanced, rotated and rounded, in that order."""

    values: Tensor  # int8, [outputs, inputs padded to whole blocks]
    scales: Tensor  # [outputs]
    mean: Tensor  # [inputs]: the weight's mean row, which is subtracted and multiplied exactly
    balance: Tensor  # [inputs]: the weight is divided by this, and the input multiplied
    levels: int  # the largest magnitude of a value in the input

    def split(self, count: int) -> list["Int8Weight"]:
        """Split the outputs into `count` equal matrices."""
        parts = zip(self.values.chunk(count), self.scales.chunk(count), strict=True)
        return [replace(self, values=values, scales=scales) for values, scales in parts]


def levels() -> int:
    """The largest magnitude of a quantized input on this CPU.

    Without VNNI, the inputs and the weights share the 16 bits of a sum: see `run_limit`.
    """
    return 90 if _sums_in_16_bits() else 127


def run_limit() -> int:
    """The most that the positive or the negative weights of a run may add up to, or 0 for no limit.

    Without VNNI, the products of a run of four weights share a 16-bit sum. Inputs are shifted to
    lie between 0 and 2 * levels, so under this limit none can overflow it.
    """
    rounding = 2  # each of the four may be rounded up by a half
    return (2**15 - 1) // (2 * levels()) - rounding if _sums_in_16_bits() else 0


def _sums_in_16_bits() -> bool:
    found = instructions.detect()
    return found is not None and not found.vnni


def quantize(weight: Tensor) -> Int8Weight:
    """Quantize [..., outputs, inputs]. A stack of matrices is treated as one tall matrix."""
    weight = weight.flatten(0, -2)
    count, inputs = weight.shape
    pieces = weight.split(max(1, _PIECE // inputs))
    mean = torch.stack([piece.float().sum(0) for piece in pieces]).sum(0) / count
    variance = torch.stack([(piece - mean).square_().sum(0) for piece in pieces]).sum(0) / count
    balance = balance_of(variance)
    values = torch.empty(count, inputs + -inputs % _MIN_BLOCK, dtype=torch.int8)
    scales, start = torch.empty(count), 0
    for piece in pieces:
        rows = slice(start, start := start + len(piece))
        values[rows], scales[rows] = _round((piece - mean).div_(balance), 127, run_limit())
    return Int8Weight(values, scales / block_size(values.shape[1]), mean, balance, levels())


def balance_of(variance: Tensor) -> Tensor:
    """The factor for each input channel, from the variance of the weight's columns, [inputs]."""
    # Random signs keep an input with a common offset from piling up in one channel.
    signs = torch.randint(2, variance.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return variance.clamp(min=_TINY) ** 0.25 * signs.to(variance.device)


def round_input(x: Tensor, weight: Int8Weight) -> tuple[Tensor, Tensor]:
    """Quantize [rows, inputs]. Returns whole numbers in float32, and each row's scale."""
    return _round(x * weight.balance, weight.levels)


def restore(product: Tensor, x: Tensor, scales: Tensor, weight: Int8Weight) -> Tensor:
    """Compute the layer's output from `product`, the quantized input times the scaled weight.

    This applies the input's `scales`, and adds back the product of `x` with the weight's mean row.
    """
    return torch.addcmul((x.float() @ weight.mean)[..., None], product, scales[..., None])


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(_multiply, weight=quantize(weight), bias=bias)


def experts(gate_up: Tensor, down: Tensor, activation: Activation) -> Experts:
    def each(stack: Tensor) -> list[Linear]:
        parts = quantize(stack).split(len(stack))
        return [partial(_multiply, weight=part, bias=None) for part in parts]

    return grouped(each(gate_up), each(down), activation)


def _multiply(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    rounded, scales = round_input(x, weight)
    output = restore(rounded @ weight.values.float().T * weight.scales, x, scales, weight)
    return (output if bias is None else output + bias).to(x.dtype)


def _round(x: Tensor, levels: int, run_limit: int = 0) -> tuple[Tensor, Tensor]:
    """Pad and rotate each row, and round it to within `levels`. Returns it with its scale."""
    if spare := -x.shape[-1] % _MIN_BLOCK:
        x = F.pad(x, (0, spare))
    block = block_size(x.shape[-1])
    rotated = (x.unflatten(-1, (-1, block)) @ hadamard(block)).flatten(-2)
    scales = rotated.abs().amax(-1).clamp_(min=_TINY) / levels
    if run_limit:  # of every eight channels, 0, 1, 4 and 5 are one run, and the rest another
        runs = rotated.unflatten(-1, (-1, 2, 2, 2)).transpose(-3, -2).flatten(-2)
        largest = (runs.abs().sum(-1) + runs.sum(-1).abs()).amax((-2, -1)) / 2
        scales = scales.maximum(largest / run_limit)
    return rotated.div_(scales[..., None]).round_(), scales


def block_size(padded: int) -> int:
    """How many channels are rotated together, in a row of this length."""
    return min(_MAX_BLOCK, padded & -padded)


@cache
def hadamard(size: int) -> Tensor:
    """A Hadamard matrix of ones and minus ones, so its square is `size` times the identity."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard(size // 2))
