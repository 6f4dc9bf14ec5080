"""The 4-bit formats, and the reference kernels for layers that use them.

One tensor class holds NVFP4, int4 and what `--quantize int4` makes. A weight stays in 4 bits, and a
kernel widens only the part that it is multiplying. The `w4a8` kernels also round their input to
int8, with a scale for every 32 values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.reference import int8
from denoised.worker.kernels.reference.experts import Experts, grouped
from denoised.worker.kernels.reference.rowwise import Activation, Linear

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # by code
GROUP = 32  # values that share a scale, in a rounded input and under `--quantize int4`
ROTATED = 64  # channels that are rotated together
# The whole numbers that a group's most extreme value is tried at. Beyond -8, it is clipped.
_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)
_STRONGER = 1.6  # than int8's balance, as here the weight is far coarser than the input
_PIECE = 1 << 20  # values that are quantized at once, to bound memory
_TINY = 1e-30


@dataclass(frozen=True)
class Int4Scheme:
    """A way to store a weight in 4 bits. `rotated` is that of `--quantize int4`."""

    kind: Literal["nvfp4", "symmetric", "asymmetric", "rotated"]
    group: int  # columns that share a scale: a multiple of 16


OWN_SCHEME = Int4Scheme("rotated", GROUP)


@dataclass(frozen=True)
class Int4Tensor:
    """A weight, or a stack of them: each code's value, times its group's and its row's scales.

    A code's value is `FP4_VALUES[code]` in NVFP4. Otherwise it is the code less its zero point.
    """

    scheme: Int4Scheme
    codes: Tensor  # uint8 [..., rows, columns / 2]: a byte's low half is the even column
    scales: Tensor  # [..., rows, groups], in any floating type or int8
    zeros: Tensor | None = None  # uint8 [..., rows, groups]: the zero points, if they are not 8
    row_scales: Tensor | None = None  # float32 [..., rows]
    balance: Tensor | None = None  # float32 [inputs], if the input must pass through `rotate`

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], 2 * self.codes.shape[-1]

    @property
    def inputs(self) -> int:
        """The columns, less any that pad a rotated weight."""
        return self.shape[-1] if self.balance is None else len(self.balance)

    @property
    def by_row(self) -> dict[str, Tensor]:
        """The fields that have an entry for each row."""
        names = ("codes", "scales", "zeros", "row_scales")
        return {name: each for name in names if (each := vars(self)[name]) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Int4Tensor":
        """Apply a function to each field in `by_row`."""
        return self.replace({name: change(each) for name, each in self.by_row.items()})

    def replace(self, fields: dict[str, Any]) -> "Int4Tensor":
        return replace(self, **fields)

    def stacked(self, count: int) -> "Int4Tensor":
        """Split the rows into a stack of `count` equal matrices."""
        return self.map(lambda each: each.unflatten(0, (count, -1)))

    def part(self, rows: slice, columns: slice = slice(None)) -> "Int4Tensor":
        """A view of part of a stored matrix. The columns must start where a group does."""
        (start, stop, _), group = columns.indices(self.shape[1]), self.scheme.group
        assert start % group == 0 and stop % 8 == 0 and self.balance is None
        some, groups = self.map(lambda each: each[rows]), slice(start // group, -(-stop // group))
        return replace(
            some,
            codes=some.codes[:, start // 2 : stop // 2],
            scales=some.scales[:, groups],
            zeros=None if some.zeros is None else some.zeros[:, groups],
        )

    def dequantize(self) -> Tensor:
        """Return the values in float32. Those of a rotated weight are still rotated."""

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.scheme.group, -1)[..., : self.shape[-1]]

        codes, scales = unpack(self.codes), self.scales.float()
        if self.scheme.kind == "nvfp4":
            values = scales.new_tensor(FP4_VALUES)[codes.int()]
        else:
            values = codes.float() - (8 if self.zeros is None else by_column(self.zeros))
        if self.row_scales is not None:
            scales = scales * self.row_scales[..., None]
        return values.mul_(by_column(scales))


def unpack(codes: Tensor) -> Tensor:
    """Split each byte of [..., size] into its low and high half: [..., 2 * size]."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def can_join(parts: Sequence[Int4Tensor]) -> bool:
    return len({(part.scheme, part.scales.dtype) for part in parts}) == 1


def join(parts: Sequence[Int4Tensor], device: torch.device) -> Int4Tensor:
    """Copy matrices to the device, end to end along their rows."""
    heights, fields = [len(part.codes) for part in parts], {}
    for name, first in parts[0].by_row.items():
        fields[name] = torch.empty(sum(heights), *first.shape[1:], dtype=first.dtype, device=device)
        for part, place in zip(parts, fields[name].split(heights), strict=True):
            place.copy_(vars(part)[name])
    return parts[0].replace(fields)


# ---- `--quantize int4` ----

# Takes some of a weight's rows, and a factor for each column. See `round_rows`.
RoundRows = Callable[[Tensor, Tensor], Int4Tensor]


def quantize(parts: Sequence[Tensor], device: torch.device, round_rows: RoundRows) -> Int4Tensor:
    """Quantize the matrix that joins these parts, each [..., rows, inputs], along their rows.

    As in int8, its columns are balanced and rotated first, and the input undoes that. Without it,
    even the best scales are no better than plain rounding, since they clip the weights that matter.
    """
    inputs = parts[0].shape[-1]
    height = max(1, _PIECE // inputs) * (1 if device.type == "cpu" else 8)
    pieces = [piece for part in parts for piece in part.flatten(0, -2).split(height)]
    squares = torch.zeros(inputs, device=device)
    for piece in pieces:  # rows count alike, or Q and K would drown out V's smaller weights
        own = piece.to(device, torch.float32, copy=True).square_()
        squares += own.mean(1).clamp_(min=_TINY).reciprocal_() @ own
    balance = int8.balance_of((squares / sum(map(len, pieces))) ** _STRONGER)
    factors = 1 / (balance * ROTATED)  # rotating both sides multiplies their product by ROTATED
    rounded = [round_rows(piece.to(device), factors) for piece in pieces]
    return replace(join(rounded, device), balance=balance)


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply [..., inputs] by `factors`, pad it to whole blocks, and rotate each, in float32."""
    x = x * factors
    if spare := -x.shape[-1] % ROTATED:
        x = F.pad(x, (0, spare))
    return (x.view(-1, ROTATED) @ hadamard(x.device)).view(x.shape)


@cache
def hadamard(device: torch.device) -> Tensor:
    return int8.hadamard(ROTATED).to(device)


def round_rows(rows: Tensor, factors: Tensor) -> Int4Tensor:
    """Rotate [rows, inputs] and round it. Each group takes the scale with the least squared error.

    A scale may be negative, so that the code for -8 serves whichever side reaches further. The
    scales are themselves rounded to int8, which makes 4.25 bits a weight.
    """
    groups = rotate(rows.float(), factors).unflatten(1, (-1, GROUP))
    extremes = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    relative = groups / torch.where(extremes == 0, 1, extremes)
    best = scales = torch.zeros_like(extremes)
    for extreme in _EXTREMES:
        values = (relative * extreme).round_().clamp_(-8, 7)
        product = (values * relative).sum(2, keepdim=True)
        fitted = product / values.square_().sum(2, keepdim=True).clamp_(min=1)
        gain = fitted * product  # by how much the squared error is below the group's energy
        best, scales = best.maximum(gain), torch.where(gain > best, fitted * extremes, scales)
    row_scales = scales.abs().amax(1, keepdim=True).clamp_(min=_TINY) / 127
    steps = (scales / row_scales).round_()
    steps = torch.where(steps == 0, 1, steps)
    codes = (groups / (steps * row_scales)).round_().clamp_(-8, 7).add_(8).flatten(1).byte()
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return Int4Tensor(OWN_SCHEME, packed, steps[..., 0].char(), row_scales=row_scales.flatten())


# ---- The kernels ----


def linear(weight: Int4Tensor, bias: Tensor | None, rounds_input: bool = False) -> Linear:
    return partial(_multiply, weight=weight, bias=bias, rounds_input=rounds_input)


def experts(
    gate_up: Int4Tensor, down: Int4Tensor, activation: Activation, rounds_input: bool = False
) -> Experts:
    def each(stack: Int4Tensor) -> list[Linear]:
        matrices = (stack.map(itemgetter(expert)) for expert in range(len(stack.codes)))
        return [linear(matrix, None, rounds_input) for matrix in matrices]

    return grouped(each(gate_up), each(down), activation)


def w4a8_linear(weight: Int4Tensor, bias: Tensor | None) -> Linear:
    return linear(weight, bias, rounds_input=True)


def w4a8_experts(gate_up: Int4Tensor, down: Int4Tensor, activation: Activation) -> Experts:
    return experts(gate_up, down, activation, rounds_input=True)


def _multiply(x: Tensor, weight: Int4Tensor, bias: Tensor | None, rounds_input: bool) -> Tensor:
    given = x.float() if weight.balance is None else rotate(x, weight.balance)
    product = F.linear(_round_input(given) if rounds_input else given, weight.dequantize())
    return (product if bias is None else product + bias).to(x.dtype)


def _round_input(x: Tensor) -> Tensor:
    groups = F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    peaks = groups.abs().amax(-1, keepdim=True).clamp_(min=_TINY)
    rounded: Tensor = (groups * (127 / peaks)).round_() * (peaks / 127)
    return rounded.flatten(-2)[..., : x.shape[-1]]
