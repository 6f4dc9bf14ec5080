"""Linear layers in 16, 8 and 4 bits. Each runs PyTorch's matmul or ours, as autotuning chose.

The built-in choice is PyTorch's wherever it has one. For FP8 with block scales it has one only on
Hopper, with cuBLAS 12.9 and blocks of 128. Its int4 matmul takes integer codes with bfloat16
scales, and reads the weight again for every 16 rows. Ours reads that same packed copy.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.autotune import (
    Autotuner,
    Choice,
    Choices,
    Problem,
    Trial,
    Tunable,
    Workload,
    chosen_for,
)
from denoised.worker.kernels.cuda.matmul import LIBRARY, Matrix, Tile, Weight, multiply_tile
from denoised.worker.kernels.cuda.rowwise import gate
from denoised.worker.kernels.reference import fp8, int4, rowwise
from denoised.worker.kernels.reference.fp8 import Fp8Tensor
from denoised.worker.kernels.reference.fused import Fp8Linear, Input, exact
from denoised.worker.kernels.reference.int4 import Int4Tensor
from denoised.worker.kernels.reference.rowwise import Activation, FusedGateLinear

_APART = "matmul, then gate"  # the choice of two kernels, in place of a tile that does both
_FEW_ROWS = 128  # up to this many, small tiles spread a matmul over more of the device
_INT4_GROUPS = (32, 64, 128, 256)  # that PyTorch takes
_INT4_DEVICES = ("cuda",)  # its form for CPUs has another layout
_INT4_ROWS, _MOST_INT4_ROWS = 16, 64  # the most that go to it: built in, and if it is measured


@triton.jit(do_not_specialize=["count"])
def _linear(
    outs: tl.tensor,  # [count, OUTPUTS]
    count: tl.tensor,  # a scalar
    biases: tl.tensor,  # this and the rest as for `multiply_tile`
    xs: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    GATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    outputs = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    # Spare lanes repeat real ones, so they need no mask until the store.
    rows = tl.minimum(places, count - 1).to(tl.int64)
    out = multiply_tile(
        rows, outputs % OUTPUTS, xs, x_scales, weights, scales, zeros, row_scales, biases,
        GATE, OUTPUTS, INPUTS, HEIGHT, WIDTH, GROUP, FP4, TILED, INPUT_BLOCK,
    )  # fmt: skip
    wanted = (outputs < OUTPUTS)[:, None] & (places < count)[None, :]
    tl.store(outs + rows[None, :] * OUTPUTS + outputs[:, None], out, wanted)


def _tiles(rows: int) -> list[Tile]:
    """The tiles to try. With few rows, what counts is to have many loads under way everywhere."""
    if rows <= 64:
        tall = max(32, rows)
        return [Tile(tall, 32, 512), Tile(tall, 64, 256, stages=5), Tile(tall, 128, stages=5)]
    if rows <= 512:
        return [Tile(64, 64, 256), Tile(64, 128), Tile(128, 64), Tile(128, 128, warps=8)]
    return [Tile(128, 128, stages=3), Tile(128, 256, warps=8), Tile(256, 128, warps=8)]


class _Linear(Tunable):
    """What the formats share. Each adds its library call and its reference kernel."""

    operation: str

    def __init__(self, tuner: Autotuner, weight: Weight, bias: Tensor | None) -> None:
        self._tuner, self._matrix, self._bias = tuner, Matrix(weight), bias
        self._choices: Choices = {}

    def __call__(self, x: Input) -> Tensor:
        given = exact(x)
        rows = given.numel() // self._matrix.inputs
        choice = chosen_for(self._choices, rows) or self._built_in(rows, given.element_size())
        return self._run(x, choice)

    def mark(self) -> None:
        self._choices = self._tuner.add(self._problem(None))

    def _problem(self, activation: Activation | None) -> Problem:
        matrix = self._matrix
        name = f"linear, {matrix.name}, bias {self._bias is not None}, gate {activation}"
        size, trial = matrix.outputs * matrix.inputs, partial(self._trial, activation)
        return Problem(name, self.operation, size, partial(self._candidates, activation), trial)

    def _candidates(self, activation: Activation | None, rows: int) -> list[Choice]:
        tiles = self._matrix.usable(_tiles(rows))
        return [_APART, *tiles] if activation else [self._built_in(rows), *tiles]

    def _trial(self, activation: Activation | None, workload: Workload, rows: int) -> Trial:
        x = workload.normal(rows, self._matrix.inputs)

        def reference() -> Tensor:
            out = self._reference(x)
            return rowwise.gate(out, activation) if activation else out

        return Trial(partial(self._run, x, activation=activation), reference)

    def _run(self, x: Input, choice: Choice, activation: Activation | None = None) -> Tensor:
        if choice == LIBRARY:
            return self._library(x)
        if choice == _APART and activation:
            return gate(self(x), activation)
        settings = self._matrix.settings(x, choice, activation)
        given, rows = exact(x), len(settings["xs"])
        out = given.new_empty(*given.shape[:-1], settings["OUTPUTS"])
        grid = triton.cdiv(rows, choice.rows), triton.cdiv(self._matrix.outputs, choice.lines)
        _linear[grid](out, rows, self._bias, **settings)
        return out

    def _own_tile(self, rows: int, tall: int) -> Tile:
        tile = Tile(32, 64) if rows <= _FEW_ROWS else Tile(tall, 128, warps=8)
        return tile.fitted(self._matrix.device)

    @abstractmethod
    def _built_in(self, rows: int, element_size: int = 2) -> Choice: ...

    @abstractmethod
    def _library(self, x: Input) -> Tensor: ...

    @abstractmethod
    def _reference(self, x: Tensor) -> Tensor: ...


class _GatedLinear(_Linear, FusedGateLinear):
    """FP8 layers have no use for this: their gate shares a kernel with the next quantization."""

    def __init__(self, tuner: Autotuner, weight: Weight, bias: Tensor | None) -> None:
        super().__init__(tuner, weight, bias)
        self._gated_choices: Choices = {}

    def mark(self, activation: Activation | None = None) -> None:
        """With an activation, the layer's outputs go through a gate."""
        super().mark()
        if activation:
            self._gated_choices = self._tuner.add(self._problem(activation))

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._run(x, chosen_for(self._gated_choices, len(x)) or _APART, activation)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return gate(gate_up, activation)


class FloatLayer(_GatedLinear):
    operation = "linear"

    def _built_in(self, rows: int, element_size: int = 2) -> Choice:
        return LIBRARY

    def _library(self, x: Input) -> Tensor:
        return F.linear(exact(x), self._matrix.arguments["weights"], self._bias)

    def _reference(self, x: Tensor) -> Tensor:
        return self._library(x)


class Fp8Layer(_Linear, Fp8Linear):
    operation = "fp8_linear"

    def __init__(self, tuner: Autotuner, weight: Fp8Tensor, bias: Tensor | None) -> None:
        super().__init__(tuner, weight, bias)
        self._weight = weight

    def _built_in(self, rows: int, element_size: int = 2) -> Choice:
        return self._own_tile(rows, 128) if self._weight.block else LIBRARY

    def _library(self, x: Input) -> Tensor:
        (xs, x_scales), weight = self._matrix.prepare(x), self._weight
        assert x_scales is not None
        # Private. The public `F.scaled_mm` is another operator, which in torch 2.11 cannot run on
        # the CPU, where this layer is tested.
        return torch._scaled_mm(
            *(xs, weight.values.T, x_scales, weight.scales.view(1, -1), self._bias),
            out_dtype=exact(x).dtype,
            use_fast_accum=True,
        )

    def _reference(self, x: Tensor) -> Tensor:
        return fp8.linear(self._weight, self._bias)(x)


class Int4Layer(_GatedLinear):
    operation = "int4_linear"

    def __init__(self, tuner: Autotuner, weight: Int4Tensor, bias: Tensor | None) -> None:
        super().__init__(tuner, weight, bias)
        self._weight, self._packed = weight, _fits_torch(weight)
        if self._packed:
            self._weight = packed = _pack_for_torch(weight)
            own = {"weights": packed.codes, "scales": packed.scales, "TILED": len(weight.scales)}
            self._matrix.arguments |= own

    def _built_in(self, rows: int, element_size: int = 2) -> Choice:
        if self._packed and rows <= _INT4_ROWS and element_size == 2:
            return LIBRARY
        return self._own_tile(rows, 256 // element_size)

    def _candidates(self, activation: Activation | None, rows: int) -> list[Choice]:
        found = super()._candidates(activation, rows)
        if self._packed and rows <= _MOST_INT4_ROWS and not activation:
            found += [LIBRARY, self._own_tile(rows, 128)]
        return found

    def _library(self, x: Input) -> Tensor:
        (xs, _), weight = self._matrix.prepare(x), self._weight
        out = torch._weight_int4pack_mm(xs, weight.codes, weight.scheme.group, weight.scales)
        return (out if self._bias is None else out.add_(self._bias)).view(*exact(x).shape[:-1], -1)

    def _reference(self, x: Tensor) -> Tensor:
        weight = _unpack_from_torch(self._weight) if self._packed else self._weight
        return int4.linear(weight, self._bias)(x)


def _fits_torch(weight: Int4Tensor) -> bool:
    """Whether PyTorch's int4 matmul takes the weight as it is."""
    (outputs, inputs), group = weight.shape, weight.scheme.group
    fits = group in _INT4_GROUPS and inputs % group == 0 and outputs % 8 == 0
    return (
        fits and weight.scales.dtype == torch.bfloat16 and weight.codes.device.type in _INT4_DEVICES
    )


def _pack_for_torch(weight: Int4Tensor) -> Int4Tensor:
    """Lay out the codes and scales for PyTorch, which computes (code - 8) * scale + offset."""
    scales, swapped = weight.scales, weight.codes << 4 | weight.codes >> 4
    offsets = scales * (0 if weight.zeros is None else 8 - weight.zeros.to(scales.dtype))
    # This operator and the matmul are private, but torch has no public 4-bit matmul. The self-test
    # guards both, and the layout that `_load_int4` assumes.
    codes = torch._convert_weight_to_int4pack(swapped, 2)
    return replace(weight, codes=codes, scales=torch.stack([scales.T, offsets.T], 2).contiguous())


def _unpack_from_torch(packed: Int4Tensor) -> Int4Tensor:
    """The weight as it was, of which no copy is kept. `_load_int4` describes the layout."""
    scales = packed.scales[:, :, 0].T
    nibbles = int4.unpack(packed.codes.flatten().view(torch.uint8))
    pairs = nibbles.view(len(scales) // 8, -1, 8, 4, 2, 4).permute(0, 2, 1, 5, 3, 4)
    codes = pairs[..., 0] | pairs[..., 1] << 4
    return replace(packed, codes=codes.reshape(len(scales), -1), scales=scales)
