"""The matmul that linear layers and experts share, for weights in 16, 8 or 4 bits.

The weights are the left operand, so that a handful of rows still fills the tensor cores, and so
that a 4-bit tile goes to them straight from the registers in which it was widened.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.rowwise import activate, quantize, rotate, shared_memory
from denoised.worker.kernels.reference.fp8 import FP8, Fp8Tensor
from denoised.worker.kernels.reference.fused import Fp8Input, Input, exact
from denoised.worker.kernels.reference.int4 import Int4Tensor

LIBRARY = "PyTorch"  # the choice of its kernel, in place of a tile of ours

Weight = Tensor | Fp8Tensor | Int4Tensor


@triton.jit
def _load_int4(
    codes: tl.tensor,  # int32 [all lines, INPUTS / 8], or with TILED as PyTorch packs them
    scales: tl.tensor,  # [all lines, groups]; FP8 comes as bytes. With TILED, as PyTorch takes them
    zeros: tl.tensor,  # [all lines, groups], or None
    lines: tl.tensor,  # [outputs]: the rows to load
    start: tl.tensor,  # a scalar: the first column to load
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,  # the number of all lines, for PyTorch's layout, or else None
    INPUT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile of a weight, [outputs, INPUT_BLOCK] in float32, without its rows' own scales."""
    OUTPUTS: tl.constexpr = lines.shape[0]
    # Spare words repeat the last one. The input is zero there.
    words = start // 8 + tl.arange(0, INPUT_BLOCK // 8)[None, :]
    if INPUTS % INPUT_BLOCK:
        words = tl.minimum(words, INPUTS // 8 - 1)
    lines = lines[:, None]
    groups = lines * ((INPUTS + GROUP - 1) // GROUP) + words // (GROUP // 8)
    if TILED is None:
        packed = tl.load(codes + lines * (INPUTS // 8) + words)
        scale = tl.load(scales + groups)
    else:
        packed = tl.load(codes + lines // 8 * INPUTS + words // 4 * 32 + lines % 8 * 4 + words % 4)
        scale = tl.load(scales + (words // (GROUP // 8) * TILED + lines) * 2)
    nibbles = (packed[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
    if FP4:
        # Ampere has no FP8 casts. Moved into a float16, a code gives 2^-14 of its value, and a
        # scale 2^-8.
        values = _as_half((nibbles & 7) << 9 | (nibbles & 8) << 12)
        bits = scale.to(tl.int32)
        scale = _as_half((bits & 127) << 7 | (bits & 128) << 8) * 4194304.0
    elif zeros is None:
        values = (nibbles - 8).to(tl.float32)
    else:
        values = (nibbles - tl.load(zeros + groups).to(tl.int32)[:, :, None]).to(tl.float32)
    values *= scale.to(tl.float32)[:, :, None]
    if TILED is not None:  # of 32 columns, word j has column 8q + 2j + e in nibble 4e + q
        values = tl.permute(tl.reshape(values, OUTPUTS, INPUT_BLOCK // 32, 4, 2, 4), 0, 1, 4, 2, 3)
    return tl.reshape(values, OUTPUTS, INPUT_BLOCK)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _add_product(
    total: tl.tensor,  # [outputs, rows]
    x: tl.tensor,  # [INPUT_BLOCK, rows]
    inside: tl.tensor,  # [INPUT_BLOCK]: which of these inputs exist
    start: tl.tensor,  # a scalar: the first of them
    lines: tl.tensor,  # this and the rest as for `multiply_tile`
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Add one step of the matmul to `total`."""
    if GROUP is None:
        at = weights + lines[:, None].to(tl.int64) * INPUTS + tl.arange(0, INPUT_BLOCK)[None, :]
        weight = tl.load(at + start, inside[None, :], 0.0)
    else:
        weight = _load_int4(
            weights, scales, zeros, lines, start, INPUTS, GROUP, FP4, TILED, INPUT_BLOCK
        ).to(x.dtype)
    if WIDTH is None:
        total = tl.dot(weight, x, total, "ieee")
    else:
        across: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
        scale = tl.load(scales + lines // HEIGHT * across + start // WIDTH)
        total += tl.dot(weight, x) * scale[:, None]
    return total


@triton.jit
def _scaled(
    total: tl.tensor,
    rows: tl.tensor,
    lines: tl.tensor,
    x_scales: tl.tensor,
    row_scales: tl.tensor,
    biases: tl.tensor,
) -> tl.tensor:
    if x_scales is not None:
        total *= tl.load(x_scales + rows)[None, :]
    if row_scales is not None:
        total *= tl.load(row_scales + lines)[:, None]
    if biases is not None:
        total += tl.load(biases + lines).to(tl.float32)[:, None]
    return total


@triton.jit
def multiply_tile(
    rows: tl.tensor,  # int64 [rows]: which rows of `xs` to multiply
    lines: tl.tensor,  # [outputs]: by which rows of `weights`
    xs: tl.tensor,  # [all rows, INPUTS]
    x_scales: tl.tensor,  # [all rows] in FP8, else None
    weights: tl.tensor,  # [all lines, INPUTS], or with a GROUP the codes for `_load_int4`
    scales: tl.tensor,  # one for each HEIGHT x WIDTH block of FP8, or for `_load_int4`, or None
    zeros: tl.tensor,  # for `_load_int4`
    row_scales: tl.tensor,  # [all lines] or None
    biases: tl.tensor,  # [all lines] or None
    GATE: tl.constexpr,  # an activation, or None. With one, the up projection is OUTPUTS lines on
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """One tile of a layer's output, transposed: [outputs, rows] in float32."""
    steps = tl.arange(0, INPUT_BLOCK)
    x_at = xs + rows[None, :] * INPUTS + steps[:, None]
    out = tl.zeros([lines.shape[0], rows.shape[0]], tl.float32)
    up = tl.zeros([lines.shape[0], rows.shape[0]], tl.float32)
    for start in range(0, INPUTS, INPUT_BLOCK):
        inside = (steps < INPUTS - start) | (INPUTS % INPUT_BLOCK == 0)
        x = tl.load(x_at + start, inside[:, None], 0.0)
        out = _add_product(
            out, x, inside, start, lines, weights, scales, zeros,
            INPUTS, HEIGHT, WIDTH, GROUP, FP4, TILED, INPUT_BLOCK,
        )  # fmt: skip
        if GATE is not None:
            up = _add_product(
                up, x, inside, start, lines + OUTPUTS, weights, scales, zeros,
                INPUTS, HEIGHT, WIDTH, GROUP, FP4, TILED, INPUT_BLOCK,
            )  # fmt: skip
    out = _scaled(out, rows, lines, x_scales, row_scales, biases)
    if GATE is not None:
        up = _scaled(up, rows, lines + OUTPUTS, x_scales, row_scales, biases)
        out = activate(out, GATE == "gelu") * up
    return out


class Tile(NamedTuple):
    """The work of one program, and how Triton is to compile it."""

    rows: int
    lines: int  # rows of the weight. Under a gate, half are the gate's and half the up projection's
    depth: int = 128  # bytes of a row of input in each step
    warps: int = 4
    stages: int = 4

    def fitted(self, device: torch.device) -> "Tile":
        """This tile, with no more stages than the device's shared memory holds."""
        most = shared_memory(device) // ((self.rows + self.lines) * self.depth)
        return self._replace(stages=min(self.stages, most))


class Matrix:
    """A weight, or a stack of them, as `multiply_tile` takes it."""

    def __init__(self, weight: Weight) -> None:
        self.is_fp8, self.balance = isinstance(weight, Fp8Tensor), None
        optional = "scales", "zeros", "row_scales", "HEIGHT", "WIDTH", "GROUP", "FP4", "TILED"
        self.arguments: dict[str, Any] = dict.fromkeys(optional)
        if isinstance(weight, Int4Tensor):
            scales, scheme, self.balance = weight.scales, weight.scheme, weight.balance
            self.arguments |= {
                "weights": weight.codes.view(torch.int32),
                "scales": scales.view(torch.uint8) if scales.dtype == FP8 else scales,
                "zeros": weight.zeros,
                "row_scales": weight.row_scales,
                "GROUP": scheme.group,
                "FP4": scheme.kind == "nvfp4",
            }
            shape, self.inputs, form = weight.shape, weight.inputs, f"{scheme} {scales.dtype}"
        elif isinstance(weight, Fp8Tensor):
            height, width = weight.block or (None, None)
            if width and width % 32:
                raise ValueError(
                    f"the matrix unit takes FP8 in steps of 32, but blocks are {width}"
                )
            self.arguments |= {"weights": weight.values, "HEIGHT": height, "WIDTH": width}
            self.arguments["scales" if width else "row_scales"] = weight.scales
            shape, self.inputs = weight.values.shape, weight.values.shape[-1]
            form = f"FP8 in blocks of {weight.block}" if width else "FP8"
        else:
            self.arguments["weights"] = weight
            shape, self.inputs, form = weight.shape, weight.shape[-1], str(weight.dtype)
        self.outputs, self.name = shape[-2], f"{form} {list(shape)}"
        self.device: torch.device = self.arguments["weights"].device

    @property
    def has_blocks(self) -> bool:
        """Block scales need registers for a second accumulator, so they take smaller tiles."""
        return self.arguments["WIDTH"] is not None

    def prepare(self, x: Input) -> tuple[Tensor, Tensor | None]:
        """The input as this weight takes it, [rows, inputs], and in FP8 its scales."""
        if self.is_fp8:
            rounded = x.rounded if isinstance(x, Fp8Input) else quantize(x)
            return rounded.values, rounded.scales
        rows = exact(x).contiguous().view(-1, self.inputs)
        return (rows if self.balance is None else rotate(rows, self.balance)), None

    def settings(self, x: Input, tile: Tile, gate: str | None) -> dict[str, Any]:
        """The arguments that the kernels around `multiply_tile` have in common."""
        xs, x_scales = self.prepare(x)
        halves, depth = 2 if gate else 1, tile.depth // xs.element_size()
        return self.arguments | {
            "xs": xs,
            "x_scales": x_scales,
            "GATE": gate,
            "OUTPUTS": self.outputs // halves,
            "INPUTS": xs.shape[1],
            "ROW_BLOCK": tile.rows,
            "OUTPUT_BLOCK": tile.lines // halves,
            "INPUT_BLOCK": math.gcd(self.arguments["WIDTH"] or 0, depth),  # within one block
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def usable(self, tiles: Iterable[Tile]) -> list[Tile]:
        """Fit these tiles to the device, and drop those that are too large for it."""
        most_each = 64 if self.has_blocks else 128  # values of the accumulator, for each thread
        fitted = (tile.fitted(self.device) for tile in tiles)
        return [t for t in fitted if t.stages > 1 and t.rows * t.lines <= most_each * 32 * t.warps]
