"""DiffusionGemma's seven norms in two kernels: one after attention, and one after the MLPs.

`reference/fused.py` says what each returns. With `fp8`, they also quantize the inputs of layers.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.rowwise import new_input, normed, pointers, row_block, store_row
from denoised.worker.kernels.reference.fused import Blend, Input


@triton.jit
def _branch(
    xs: tl.tensor,  # [rows, SIZE], as are the next three
    attendeds: tl.tensor,
    sums: tl.tensor,
    for_router: tl.tensor,
    attended_weights: tl.tensor,  # [SIZE], as are the next three
    dense_weights: tl.tensor,
    router_weights: tl.tensor,
    expert_weights: tl.tensor,
    for_dense: tl.tensor,  # these three as for `store_row`
    dense_values: tl.tensor,
    dense_scales: tl.tensor,
    for_experts: tl.tensor,  # and these three
    expert_values: tl.tensor,
    expert_scales: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    attended = tl.load(attendeds + at, inside, 0).to(tl.float32)
    x += normed(attended, attended_weights, EPS, SIZE, BLOCK)
    unit = normed(store_row(x, at, inside, sums, None, None), None, EPS, SIZE, BLOCK)
    dense = unit * tl.load(dense_weights + columns, inside, 0).to(tl.float32)
    router = unit * tl.load(router_weights + columns, inside, 0).to(tl.float32)
    expert = unit * tl.load(expert_weights + columns, inside, 0).to(tl.float32)
    tl.store(for_router + at, router, inside)
    store_row(dense, at, inside, for_dense, dense_values, dense_scales)
    store_row(expert, at, inside, for_experts, expert_values, expert_scales)


@triton.jit(do_not_specialize_on_alignment=["roles"])
def _blend_norm(
    xs: tl.tensor,  # [rows, SIZE], as are `denses` and `sums`
    denses: tl.tensor,
    routeds: tl.tensor,  # [rows, PARTS, SIZE]
    weights: tl.tensor,  # [3, SIZE]
    scalars: tl.tensor,  # [2]
    roles: tl.tensor,  # [rows]
    next_weights: tl.tensor,  # [SIZE]
    sums: tl.tensor,
    outs: tl.tensor,  # these three as for `store_row`
    values: tl.tensor,
    scales: tl.tensor,
    PARTS: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * SIZE + columns, columns < SIZE
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    dense = tl.load(denses + at, inside, 0).to(tl.float32)
    routed = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        routed += tl.load(routeds + (row * PARTS + part) * SIZE + columns, inside, 0)
    scalar = tl.load(scalars + tl.load(roles + row)).to(tl.float32)
    both = normed(dense, weights, EPS, SIZE, BLOCK)
    both += normed(routed, weights + SIZE, EPS, SIZE, BLOCK)
    x = (x + normed(both, weights + 2 * SIZE, EPS, SIZE, BLOCK)) * scalar
    x = store_row(x, at, inside, sums, None, None)
    store_row(normed(x, next_weights, EPS, SIZE, BLOCK), at, inside, outs, values, scales)


def branch(
    x: Tensor, attended: Tensor, weights: Sequence[Tensor], eps: float, fp8: bool = False
) -> tuple[Tensor, Input, Tensor, Input]:
    total, for_router, size = torch.empty_like(x), torch.empty_like(x), x.shape[1]
    for_dense, for_experts = new_input(x, size, fp8), new_input(x, size, fp8)
    _branch[(len(x),)](
        *(x, attended, total, for_router, *weights, *pointers(for_dense), *pointers(for_experts)),
        EPS=eps,
        **row_block(size),
    )
    return total, for_dense, for_router, for_experts


def blend_norm(
    x: Tensor, parts: Blend, weight: Tensor, eps: float, fp8: bool = False
) -> tuple[Tensor, Input]:
    total, out = torch.empty_like(x), new_input(x, x.shape[1], fp8)
    _blend_norm[(len(x),)](
        *(x, parts.dense, parts.routed, parts.weights, parts.scalars, parts.roles, weight),
        *(total, *pointers(out)),
        PARTS=parts.routed.numel() // x.numel(),
        EPS=eps,
        **row_block(x.shape[1]),
    )
    return total, out
