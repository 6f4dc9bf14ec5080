"""Kernels that treat each row by itself, and the helpers that the other Triton kernels share.

With `fp8`, an operation also quantizes its output, which saves the next layer a launch.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.reference import int4
from denoised.worker.kernels.reference.fp8 import FP8, LARGEST, SMALLEST_SCALE, Fp8Tensor
from denoised.worker.kernels.reference.fused import Fp8Input, Input
from denoised.worker.kernels.reference.rowwise import Activation

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST), tl.constexpr(SMALLEST_SCALE)
_LEAST_SHARED_MEMORY = 99 << 10  # of any device since Ampere


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may use."""
    if device.type != "cuda" or not torch.cuda.is_available():  # Triton's interpreter, or a trace
        return _LEAST_SHARED_MEMORY
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    # Tanh-approximated GELU is SiLU's formula with a cubic inside the sigmoid.
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x)


@triton.jit
def normed(
    x: tl.tensor, weights: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The RMS norm of one row, [BLOCK], whose first SIZE values are real."""
    columns, weight = tl.arange(0, BLOCK), 1.0
    if weights is not None:  # first, so that the load is under way during the sum
        weight = tl.load(weights + columns, columns < SIZE, 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + EPS) * weight


@triton.jit
def store_row(
    x: tl.tensor,  # [BLOCK]: this program's row, which is zero where it is not `inside`
    at: tl.tensor,  # [BLOCK]: where it goes
    inside: tl.tensor,
    outs: tl.tensor,  # [rows, size] or None
    values: tl.tensor,  # FP8 [rows, size] or None
    scales: tl.tensor,  # [rows], with `values`
) -> tl.tensor:
    """Store a row, and its FP8 form. Returns it as a later kernel would read it from `outs`."""
    if outs is not None:
        x = x.to(outs.dtype.element_ty)
        tl.store(outs + at, x, inside)
        x = x.to(tl.float32)
    if values is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / _LARGEST, _SMALLEST_SCALE)
        tl.store(scales + tl.program_id(0), scale)
        tl.store(values + at, (x / scale).to(tl.float8e4nv), inside)
    return x


@triton.jit
def _quantize(
    xs: tl.tensor, values: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    store_row(tl.load(xs + at, inside, 0).to(tl.float32), at, inside, None, values, scales)


@triton.jit
def _norm(
    xs: tl.tensor,  # [rows, SIZE], as are `deltas` and `sums`
    deltas: tl.tensor,  # None for a norm alone
    weights: tl.tensor,  # [SIZE] or None
    sums: tl.tensor,
    outs: tl.tensor,  # these three as for `store_row`
    values: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    if deltas is not None:
        x += tl.load(deltas + at, inside, 0).to(tl.float32)
        x = store_row(x, at, inside, sums, None, None)
    store_row(normed(x, weights, EPS, SIZE, BLOCK), at, inside, outs, values, scales)


@triton.jit
def _gate(
    xs: tl.tensor,  # [rows, 2 * SIZE]
    outs: tl.tensor,  # these three as for `store_row`. With FP8, a block must hold a whole row
    values: tl.tensor,
    scales: tl.tensor,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    gates = tl.load(xs + row * 2 * SIZE + columns, inside, 0).to(tl.float32)
    ups = tl.load(xs + (row * 2 + 1) * SIZE + columns, inside, 0).to(tl.float32)
    store_row(activate(gates, GELU) * ups, row * SIZE + columns, inside, outs, values, scales)


@triton.jit
def _rotate(
    xs: tl.tensor,  # [rows, SIZE]
    factors: tl.tensor,  # [SIZE]
    hadamard: tl.tensor,  # [SIDE, SIDE]
    outs: tl.tensor,  # [rows, PADDED]
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)
    columns = (tl.program_id(1) * 16 + tl.arange(0, 16))[:, None] * SIDE + lanes[None, :]
    x = tl.load(xs + row * SIZE + columns, columns < SIZE, 0).to(tl.float32)
    x *= tl.load(factors + columns, columns < SIZE, 0)
    signs = tl.load(hadamard + lanes[:, None] * SIDE + lanes[None, :])
    out = tl.dot(x, signs, input_precision="ieee")
    tl.store(outs + row * PADDED + columns, out, columns < PADDED)


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _norm[(len(x),)](x, None, weight, None, *pointers(out), eps, **row_block(x.shape[1]))
    return out


def add_norm(
    x: Tensor, delta: Tensor, weight: Tensor, eps: float, fp8: bool = False
) -> tuple[Tensor, Input]:
    total, out = torch.empty_like(x), new_input(x, x.shape[1], fp8)
    _norm[(len(x),)](x, delta, weight, total, *pointers(out), eps, **row_block(x.shape[1]))
    return total, out


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, gelu = gate_up.new_empty(rows, width), activation == "gelu"
    _gate[rows, triton.cdiv(width, 1024)](gate_up, *pointers(out), gelu, width, 1024)
    return out


def fp8_gate(gate_up: Tensor, activation: Activation) -> Input:
    width = gate_up.shape[1] // 2
    out = new_input(gate_up, width, fp8=True)
    _gate[len(gate_up), 1](gate_up, *pointers(out), activation == "gelu", **row_block(width))
    return out


def quantize(x: Tensor) -> Fp8Tensor:
    """Quantize [rows, columns], with a scale for each row."""
    rounded = _new_fp8(x)
    _quantize[(len(x),)](x, rounded.values, rounded.scales, **row_block(x.shape[1]))
    return rounded


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """`int4.rotate` of [rows, inputs], in the input's type."""
    (rows, size), side = x.shape, int4.ROTATED
    out = x.new_empty(rows, padded := triton.cdiv(size, side) * side)
    grid = rows, triton.cdiv(padded, 16 * side)
    _rotate[grid](x, factors, int4.hadamard(x.device), out, size, padded, side)
    return out


def row_block(size: int) -> dict[str, int]:
    """Launch settings for a kernel that holds a whole row."""
    block = triton.next_power_of_2(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


def new_input(like: Tensor, size: int, fp8: bool) -> Input:
    """Room for a layer's input of [len(like), size], and with `fp8` for its FP8 form too."""
    out = like.new_empty(len(like), size)
    return Fp8Input(out, _new_fp8(out)) if fp8 else out


def pointers(out: Input) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The last three arguments of `store_row`."""
    if isinstance(out, Fp8Input):
        return out.exact, out.rounded.values, out.rounded.scales
    return out, None, None


def _new_fp8(like: Tensor) -> Fp8Tensor:
    scales = like.new_empty(len(like), 1, dtype=torch.float32)
    return Fp8Tensor(torch.empty_like(like, dtype=FP8), scales)
