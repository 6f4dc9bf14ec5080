"""FP8 linear layers: one kernel rounds the rows, and PyTorch multiplies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.rowwise import row_block
from denoised.worker.kernels.fp8 import FP8, LARGEST, SMALLEST_SCALE, Scaled
from denoised.worker.kernels.plain import Linear

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST), tl.constexpr(SMALLEST_SCALE)


@triton.jit
def _quantize(
    xs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(xs + row * SIZE + columns, columns < SIZE, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)) / _LARGEST, _SMALLEST_SCALE)
    tl.store(scales + row, scale)
    tl.store(values + row * SIZE + columns, (x / scale).to(tl.float8e4nv), columns < SIZE)


def quantize(x: Tensor) -> Scaled:
    rounded = Scaled(torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32))
    _quantize[(len(x),)](x, rounded.values, rounded.scales, **row_block(x.shape[1]))
    return rounded


def linear(weight: Scaled, bias: Tensor | None) -> Linear:
    values, scales = weight.values.T, weight.scales.view(1, -1)

    def run(x: Tensor) -> Tensor:
        rounded = quantize(x)
        return torch._scaled_mm(
            rounded.values, values, rounded.scales, scales, bias, None, x.dtype, use_fast_accum=True
        )

    return run
