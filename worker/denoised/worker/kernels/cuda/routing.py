"""The small steps before and after the experts, each in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.rowwise import normed, row_block


@triton.jit
def _route(
    logits: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(logits + row * SIZE + experts, experts < SIZE, -float("inf")).to(tl.float32)
    # Even a row of NaN must choose real and distinct experts.
    left = tl.where(values > -1e38, values, tl.where(experts < SIZE, -1e38, -float("inf")))
    places = tl.full([BLOCK], -1, tl.int32)
    for place in tl.static_range(COUNT):
        best = experts == tl.argmax(left, 0)
        places, left = tl.where(best, place, places), tl.where(best, -float("inf"), left)
    taken, weights = places >= 0, tl.exp(values - tl.max(values))
    weights /= tl.sum(tl.where(taken, weights, 0) if RENORMALISE else weights)
    if scales is not None:
        weights *= tl.load(scales + experts, taken, 0).to(tl.float32)
    tl.store(chosen + row * COUNT + places, experts, taken)
    tl.store(shares + row * COUNT + places, weights, taken)


@triton.jit
def _add_up(
    parts: tl.tensor,
    outs: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(COUNT):
        total += tl.load(parts + (row * COUNT + part) * SIZE + columns, columns < SIZE, 0)
    tl.store(outs + row * SIZE + columns, total, columns < SIZE)


@triton.jit(do_not_specialize_on_alignment=["roles"])
def _blend(
    xs: tl.tensor,
    denses: tl.tensor,
    routeds: tl.tensor,
    weights: tl.tensor,
    scalars: tl.tensor,
    roles: tl.tensor,
    outs: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * SIZE + columns, columns < SIZE
    x = tl.load(xs + at, inside, 0).to(tl.float32)
    dense = tl.load(denses + at, inside, 0).to(tl.float32)
    routed = tl.load(routeds + at, inside, 0).to(tl.float32)
    scalar = tl.load(scalars + tl.load(roles + row)).to(tl.float32)
    both = normed(dense, weights, EPS, SIZE, BLOCK)
    both += normed(routed, weights + SIZE, EPS, SIZE, BLOCK)
    tl.store(outs + at, (x + normed(both, weights + 2 * SIZE, EPS, SIZE, BLOCK)) * scalar, inside)


def route(
    logits: Tensor, count: int, renormalise: bool, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen, shares = (logits.new_empty(rows, count, dtype=t) for t in (torch.long, torch.float32))
    _route[(rows,)](logits, scales, chosen, shares, count, renormalise, **row_block(experts))
    return chosen, shares


def add_up(parts: Tensor) -> Tensor:
    """[rows, count, size] to [rows, size]."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _add_up[rows, triton.cdiv(size, 1024)](parts, out, count, size, 1024)
    return out


def blend(
    x: Tensor,
    dense: Tensor,
    routed: Tensor,
    weights: Tensor,
    scalars: Tensor,
    roles: Tensor,
    eps: float,
) -> Tensor:
    out = torch.empty_like(x)
    _blend[(len(x),)](x, dense, routed, weights, scalars, roles, out, eps, **row_block(x.shape[1]))
    return out
