"""A mixture of experts: routing, and grouped matmuls with the gather, gate and scatter fused in.

PyTorch's `grouped_mm` reads the group sizes back to the host below compute capability 9.0 and in
float32, which a CUDA graph cannot do.

A pair is one row with one of the experts that it chose.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.fp8_linear import add_product, block_steps, quantize
from denoised.worker.kernels.cuda.int4_linear import kernel_arguments, load_int4, rotated
from denoised.worker.kernels.cuda.rowwise import activate, normed, row_block, shared_memory
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.fp8 import Fp8Tensor
from denoised.worker.kernels.reference.int4 import Int4Tensor
from denoised.worker.kernels.reference.rowwise import Activation


@triton.jit
def _route(
    logits: tl.tensor,  # [rows, SIZE]
    scales: tl.tensor,  # [SIZE] or None
    chosen: tl.tensor,  # [rows, COUNT]
    shares: tl.tensor,  # [rows, COUNT]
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
    parts: tl.tensor,  # [rows, COUNT, SIZE]
    chosen: tl.tensor,  # [rows, COUNT]
    outs: tl.tensor,  # [rows, SIZE]
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(COUNT):
        written = tl.load(chosen + row * COUNT + part) < EXPERTS
        at = parts + (row * COUNT + part) * SIZE + columns
        total += tl.load(at, (columns < SIZE) & written, 0)
    tl.store(outs + row * SIZE + columns, total, columns < SIZE)


@triton.jit(do_not_specialize_on_alignment=["roles"])
def _blend(
    xs: tl.tensor,  # [rows, SIZE], as are the next two and `outs`
    denses: tl.tensor,
    routeds: tl.tensor,
    weights: tl.tensor,  # [3, SIZE]
    scalars: tl.tensor,  # [2]
    roles: tl.tensor,  # [rows]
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


def add_up(parts: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """Sum [rows, count, size] to [rows, size], without the pairs of other ranks' experts."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _add_up[rows, triton.cdiv(size, 1024)](parts, chosen, out, experts, count, size, 1024)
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


@triton.jit(do_not_specialize=["pairs"])
def _group(
    chosen: tl.tensor,  # [pairs]: each pair's expert
    order: tl.tensor,  # [pairs]: gets the pairs, sorted by expert
    counts: tl.tensor,  # [experts]: gets each expert's number of pairs
    pairs: tl.tensor,  # a scalar: rows times choices
    BLOCK: tl.constexpr,
) -> None:
    """Sort the pairs by expert. Each program places one expert's pairs."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first = 0
    for start in range(0, pairs, BLOCK):
        ids = tl.load(chosen + start + lanes, start + lanes < pairs, expert)
        first += tl.sum((ids < expert).to(tl.int32))
    count = 0
    for start in range(0, pairs, BLOCK):
        mine = (tl.load(chosen + start + lanes, start + lanes < pairs, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(mine) - 1, start + lanes, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _multiply(
    xs: tl.tensor,  # [rows, INPUTS] for gate and up, [pairs, INPUTS] for down
    x_scales: tl.tensor,  # one for each row of `xs` in FP8, else None
    weights: tl.tensor,  # [EXPERTS, 2 * OUTPUTS or OUTPUTS, INPUTS], or None in 4 bits
    weight_scales: tl.tensor,  # one for each output or HEIGHT x WIDTH block in FP8, else None
    outs: tl.tensor,  # [pairs, OUTPUTS]
    order: tl.tensor,  # [pairs], from `_group`
    counts: tl.tensor,  # [EXPERTS], from `_group`
    shares: tl.tensor,  # [pairs]: the routing weights for down, else None
    GELU: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    codes: tl.tensor = None,  # these are for 4-bit weights: see `load_int4`
    scales: tl.tensor = None,
    zeros: tl.tensor = None,
    row_scales: tl.tensor = None,
    GROUP: tl.constexpr = None,
    FP4: tl.constexpr = None,
) -> None:
    """Multiply one tile of one expert's pairs: by gate and up if `shares` is None, else by down.

    The weights are the left operand, so that a handful of pairs still fills the tensor cores.
    """
    GATED: tl.constexpr = shares is None
    columns: tl.constexpr = (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK
    tile, column = tl.program_id(0) // columns, tl.program_id(0) % columns
    every = tl.arange(0, EXPERT_BLOCK)
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    spans = tl.cdiv(sizes, PAIR_BLOCK)
    earlier = tl.cumsum(spans) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, spans, 0))) * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK)
    size = tl.load(counts + expert)
    pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + tl.minimum(places, size - 1))
    pairs = pairs.to(tl.int64)
    rows = pairs // CHOICES if GATED else pairs
    outputs = column * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    lines = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + outputs % OUTPUTS

    steps = tl.arange(0, INPUT_BLOCK)
    x_at = xs + rows[None, :] * INPUTS + steps[:, None]
    if codes is None:
        weight_at = weights + lines[:, None] * INPUTS + steps[None, :]
    out = tl.zeros([OUTPUT_BLOCK, PAIR_BLOCK], tl.float32)
    up = tl.zeros([OUTPUT_BLOCK, PAIR_BLOCK], tl.float32)
    for start in range(0, INPUTS, INPUT_BLOCK):
        inside = (steps < INPUTS - start) | (INPUTS % INPUT_BLOCK == 0)
        x = tl.load(x_at + start, inside[:, None], 0.0)
        if codes is None:
            weight = tl.load(weight_at + start, inside[None, :], 0.0)
        else:
            weight = load_int4(
                codes, scales, zeros, lines, start, INPUTS, GROUP, FP4, None, INPUT_BLOCK
            ).to(x.dtype)
        out = add_product(out, weight, x, weight_scales, lines, start, INPUTS, HEIGHT, WIDTH)
        if GATED:
            later = lines + OUTPUTS
            if codes is None:
                ups = tl.load(weight_at + OUTPUTS * INPUTS + start, inside[None, :], 0.0)
            else:
                ups = load_int4(
                    codes, scales, zeros, later, start, INPUTS, GROUP, FP4, None, INPUT_BLOCK
                ).to(x.dtype)
            up = add_product(up, ups, x, weight_scales, later, start, INPUTS, HEIGHT, WIDTH)
    if WIDTH is not None:
        x_scale = tl.load(x_scales + rows)[None, :]
        out, up = out * x_scale, up * x_scale
    elif x_scales is not None:
        x_scale = tl.load(x_scales + rows)[None, :]
        out *= x_scale * tl.load(weight_scales + lines)[:, None]
        if GATED:
            up *= x_scale * tl.load(weight_scales + OUTPUTS + lines)[:, None]
    elif row_scales is not None:
        out *= tl.load(row_scales + lines)[:, None]
        if GATED:
            up *= tl.load(row_scales + OUTPUTS + lines)[:, None]
    if GATED:
        out = activate(out, GELU) * up
    else:
        out *= tl.load(shares + pairs)[None, :]
    wanted = (outputs < OUTPUTS)[:, None] & (places < size)[None, :]
    tl.store(outs + pairs[None, :] * OUTPUTS + outputs[:, None], out, wanted)


Stack = Tensor | Fp8Tensor | Int4Tensor


def experts(gate_up: Stack, down: Stack, activation: Activation) -> Experts:
    count, hidden, width = (down.values if isinstance(down, Fp8Tensor) else down).shape
    if isinstance(down, Int4Tensor):
        width = down.inputs

    def run(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        pairs = chosen.numel()
        order, counts = (x.new_empty(size, dtype=torch.int32) for size in (pairs, count))
        _group[(count,)](chosen, order, counts, pairs, 2048, num_warps=8)

        def multiply(x: Tensor, weight: Stack, size: int, shares: Tensor | None) -> Tensor:
            out = x.new_empty(pairs, size)
            operands: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
            if isinstance(weight, Fp8Tensor):
                rounded = quantize(x)
                operands = rounded.values, rounded.scales, weight.values, weight.scales
                steps = block_steps(weight)
            elif isinstance(weight, Int4Tensor):
                x = rotated(x, weight.balance)
                operands, steps = (x, None, None, None), block_steps(x) | kernel_arguments(weight)
            else:
                operands, steps = (x, None, weight, None), block_steps(weight)
            tuning = _tuning(pairs / count, x, gated=shares is None, blocks=bool(steps["WIDTH"]))
            tiles = pairs // tuning["PAIR_BLOCK"] + min(pairs, count)
            _multiply[(tiles * triton.cdiv(size, tuning["OUTPUT_BLOCK"]),)](
                *(*operands, out, order, counts, shares),
                GELU=activation == "gelu",
                CHOICES=chosen.shape[1],
                EXPERTS=count,
                EXPERT_BLOCK=triton.next_power_of_2(count),
                OUTPUTS=size,
                INPUTS=x.shape[1],
                **steps,
                **tuning,
            )
            return out

        outputs = multiply(multiply(x, gate_up, width, None), down, hidden, shares)
        return add_up(outputs.view(*chosen.shape, hidden), chosen, count)

    return run


def _tuning(pairs_each: float, like: Tensor, *, gated: bool, blocks: bool) -> dict[str, int]:
    """Choose the tiles from the mean number of pairs for each expert."""
    most = 64 if blocks else 128  # block scales need registers for a second accumulator
    pair_block = 16 if pairs_each <= 8 else 32 if pairs_each <= 32 else most
    output_block = 64 if gated else 128
    stage_bytes = (128 + pair_block) * 128
    return {
        "PAIR_BLOCK": pair_block,
        "OUTPUT_BLOCK": output_block,
        "num_warps": 4,
        "num_stages": min(4 if gated else 3, shared_memory(like.device) // stage_bytes),
    }
