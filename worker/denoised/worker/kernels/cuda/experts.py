"""A mixture of experts: routing, and grouped matmuls with the gather, gate and scatter fused in.

A pair is one row with one of the experts that it chose.
"""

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
from denoised.worker.kernels.cuda.rowwise import gate, row_block
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference.fp8 import Fp8Tensor
from denoised.worker.kernels.reference.fused import FusedExperts, Input, exact
from denoised.worker.kernels.reference.int4 import Int4Tensor
from denoised.worker.kernels.reference.rowwise import Activation

_LIBRARY_PAIRS = 32  # for each expert. With fewer, PyTorch's extra passes cannot pay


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
    outs: tl.tensor,  # [pairs, OUTPUTS]
    order: tl.tensor,  # [pairs], from `_group`
    counts: tl.tensor,  # [EXPERTS], from `_group`
    shares: tl.tensor,  # [pairs]: the routing weights
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    xs: tl.tensor,  # [rows, INPUTS] under a gate, else [pairs, INPUTS]
    x_scales: tl.tensor,  # this and the rest as for `multiply_tile`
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
    """Multiply one tile of one expert's pairs: by gate and up under a GATE, and else by down."""
    GATED: tl.constexpr = GATE is not None
    columns: tl.constexpr = (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK
    tile, column = tl.program_id(0) // columns, tl.program_id(0) % columns
    every = tl.arange(0, EXPERT_BLOCK)
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    spans = tl.cdiv(sizes, ROW_BLOCK)
    earlier = tl.cumsum(spans) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, spans, 0))) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    size = tl.load(counts + expert)
    pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + tl.minimum(places, size - 1))
    pairs = pairs.to(tl.int64)
    rows = pairs // CHOICES if GATED else pairs
    outputs = column * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    lines = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + outputs % OUTPUTS
    out = multiply_tile(
        rows, lines, xs, x_scales, weights, scales, zeros, row_scales, None,
        GATE, OUTPUTS, INPUTS, HEIGHT, WIDTH, GROUP, FP4, TILED, INPUT_BLOCK,
    )  # fmt: skip
    if not GATED:
        out *= tl.load(shares + pairs)[None, :]
    wanted = (outputs < OUTPUTS)[:, None] & (places < size)[None, :]
    tl.store(outs + pairs[None, :] * OUTPUTS + outputs[:, None], out, wanted)


def has_grouped_mm(device: torch.device) -> bool:
    """Elsewhere, PyTorch's reads the group sizes back to the host, which a CUDA graph cannot do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))


class GroupedExperts(FusedExperts, Tunable):
    """A choice is PyTorch's `grouped_mm`, or two tiles: for gate and up, and for down."""

    def __init__(
        self, tuner: Autotuner, gate_up: Weight, down: Weight, activation: Activation
    ) -> None:
        self._tuner, self._stacks = tuner, (gate_up, down)
        self._gate_up, self._down = Matrix(gate_up), Matrix(down)
        self._activation: Activation = activation
        self._count, self.takes_fp8 = len(self._down.arguments["weights"]), self._gate_up.is_fp8
        self._choices: Choices = {}

    def __call__(self, x: Input, chosen: Tensor, shares: Tensor) -> Tensor:
        return add_up(self.unsummed(x, chosen, shares), chosen, self._count)

    def unsummed(self, x: Input, chosen: Tensor, shares: Tensor) -> Tensor:
        choice = chosen_for(self._choices, len(chosen)) or self._built_in(chosen.numel())
        return self._run(x, chosen, shares, choice)

    def mark(self, each_row: int, among: int) -> None:
        """A row chooses `each_row` experts, `among` those of all ranks."""
        name = f"experts, {self._gate_up.name}, {self._activation}, {each_row} of {among}"
        prefix = {Fp8Tensor: "fp8_", Int4Tensor: "int4_"}.get(type(self._stacks[0]), "")
        size = 3 * each_row * self._down.outputs * self._down.inputs
        candidates = partial(self._candidates, each_row)
        trial = partial(self._trial, f"{prefix}experts", each_row, among)
        self._choices = self._tuner.add(Problem(name, f"{prefix}experts", size, candidates, trial))

    def _built_in(self, pairs: int) -> tuple[Tile, Tile]:
        each, most = pairs / self._count, 64 if self._down.has_blocks else 128
        tile, device = Tile(16 if each <= 8 else 32 if each <= 32 else most, 128), self._down.device
        return tile.fitted(device), tile._replace(stages=3).fitted(device)

    def _candidates(self, each_row: int, rows: int) -> list[Choice]:
        pairs = rows * each_row
        built_in = self._built_in(pairs)
        tall = built_in[0].rows
        other = 64 if tall == 128 or pairs >= 32 * self._count else 48 - tall  # the next height
        tiles = Tile(other, 128), Tile(tall, 64, 256), Tile(tall, 256, warps=8, stages=3)
        found: list[Choice] = [built_in, *((tile, tile) for tile in self._down.usable(tiles))]
        in_16_bits = isinstance(self._stacks[0], Tensor)
        if in_16_bits and pairs >= _LIBRARY_PAIRS * self._count:
            found += [LIBRARY] * has_grouped_mm(self._down.device)
        return found

    def _trial(
        self, operation: str, each_row: int, among: int, workload: Workload, rows: int
    ) -> Trial:
        x = workload.normal(rows, self._gate_up.inputs)
        logits = workload.normal(rows, among).float()
        logits[:, 1:2] = -torch.inf  # as in a real step, some expert gets no row
        shares, chosen = logits.softmax(1).topk(each_row)
        chosen.clamp_(max=self._count)  # the others are on other ranks

        def run(choice: Choice) -> Tensor:
            return add_up(self._run(x, chosen, shares, choice), chosen, self._count)

        def reference() -> Tensor:
            build = Kernels().backend(operation).run
            out: Tensor = build(*self._stacks, self._activation)(x, chosen, shares)
            return out

        return Trial(run, reference)

    def _run(self, x: Input, chosen: Tensor, shares: Tensor, choice: Choice) -> Tensor:
        given, count, pairs = exact(x), self._count, chosen.numel()
        if choice == LIBRARY:
            return self._library(given, chosen, shares)
        order, counts = (given.new_empty(size, dtype=torch.int32) for size in (pairs, count))
        _group[(count,)](chosen, order, counts, pairs, 2048, num_warps=8)
        shape = chosen.shape[1], count, triton.next_power_of_2(count)

        def multiply(x: Input, matrix: Matrix, tile: Tile, gate: Activation | None) -> Tensor:
            settings = matrix.settings(x, tile, gate)
            out, tiles = given.new_empty(pairs, settings["OUTPUTS"]), pairs // tile.rows
            programs = (tiles + min(pairs, count)) * triton.cdiv(matrix.outputs, tile.lines)
            _multiply[(programs,)](out, order, counts, shares, *shape, **settings)
            return out

        hidden = multiply(x, self._gate_up, choice[0], self._activation)
        return multiply(hidden, self._down, choice[1], None).view(*chosen.shape, -1)

    def _library(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = (matrix.arguments["weights"].mT for matrix in (self._gate_up, self._down))
        ids, order = chosen.flatten().sort()
        every = torch.arange(self._count, device=x.device)
        ends = torch.searchsorted(ids, every, right=True, out_int32=True)
        rows = x[F.pad(order // chosen.shape[1], (0, 1))]  # it asks for a row after the last group
        hidden = gate(F.grouped_mm(rows, gate_up, offs=ends), self._activation)
        outputs = F.grouped_mm(hidden, down, offs=ends)[:-1]
        unsorted = torch.empty_like(outputs).index_copy_(0, order, outputs)
        return unsorted.view(*chosen.shape, -1).mul_(shares[:, :, None])
