"""Paged attention for a whole batch: one kernel rotates and stores, and a second attends.

PyTorch's `varlen_attn` and FlashAttention 2 need pages of 256 positions and heads of at most 256
dimensions, and they and FlashAttention 3 take one causal flag a call. Here each row has its own
range of keys, so causal, block-causal and full rows share the call.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.autotune import (
    Autotuner,
    Choices,
    Problem,
    Trial,
    Tunable,
    Workload,
    chosen_for,
)
from denoised.worker.kernels.batch import FEW_QUERIES, PAGE, TILE, Batch, Heads, Segment
from denoised.worker.kernels.cuda.rowwise import shared_memory
from denoised.worker.kernels.reference import attention as reference
from denoised.worker.kernels.self_test import make_batch, projections

_PAGE = tl.constexpr(PAGE)
_PROGRAMS = 1024  # enough to fill a device; more tiles than that are taken in turn
_TRIAL_JOBS, _TRIAL_CONTEXT = 64, 512  # in a timed batch: the most jobs, and their earlier keys


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    present: tl.tensor,
    norms: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load the heads at the pointers `heads`, [n, 1], and apply the norm and RoPE: [n, BLOCK]."""
    own = tl.arange(0, BLOCK)[None, :]
    rotates, inside = own < 2 * PAIRS, own < SIZE
    other = tl.where(own < PAIRS, own + PAIRS, own - PAIRS)
    x = tl.load(heads + own, present & inside, 0).to(tl.float32)
    partner = tl.load(heads + other, present & rotates, 0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPS)
        x *= scale * tl.load(norms + own, inside, 0).to(tl.float32)
        partner *= scale * tl.load(norms + other, rotates, 0).to(tl.float32)
    sine = tl.load(sines + own % PAIRS, rotates, 0)
    return x * tl.load(cosines + own % PAIRS, rotates, 1) + partner * tl.where(
        own < PAIRS, -sine, sine
    )


@triton.jit
def _prepare(
    fused: tl.tensor,  # [rows, query, key and any value heads, SIZE]
    queries: tl.tensor,  # [rows, KEYS, GROUP, SIZE]
    cache: tl.tensor,  # [slots, 2, KEYS, SIZE]
    slots: tl.tensor,  # [rows]
    cosines: tl.tensor,  # [rows, PAIRS]
    sines: tl.tensor,  # [rows, PAIRS]
    query_norms: tl.tensor,  # [SIZE] or None
    key_norms: tl.tensor,  # [SIZE] or None
    EPS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one row and KV head, write its query heads to `queries` and its key and value to `cache`.

    The grid is (rows, KEYS). KEYS counts the KV heads, and GROUP the query heads that share one.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    fused += row * (KEYS * (GROUP + 1 + HAS_VALUES) * SIZE)
    cosines, sines = cosines + row * PAIRS, sines + row * PAIRS
    columns, members = tl.arange(0, BLOCK)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    inside = columns < SIZE

    at = (head * GROUP + members) * SIZE
    query = _norm_and_rotate(
        fused + at, members < GROUP, query_norms, cosines, sines, EPS, SIZE, PAIRS, BLOCK
    )
    tl.store(
        queries + row * (KEYS * GROUP * SIZE) + at + columns, query, inside & (members < GROUP)
    )

    one = tl.arange(0, 1)[:, None]
    keys = fused + (KEYS * GROUP + head + one) * SIZE
    key = _norm_and_rotate(keys, one == 0, key_norms, cosines, sines, EPS, SIZE, PAIRS, BLOCK)
    value = tl.load(keys + HAS_VALUES * KEYS * SIZE + columns, inside, 0).to(tl.float32)
    if VALUE_NORM:
        value *= tl.rsqrt(tl.sum(value * value) / SIZE + EPS)
    address = cache + (tl.load(slots + row) * 2 * KEYS + head) * SIZE + columns
    tl.store(address, key, inside)
    tl.store(address + KEYS * SIZE, value, inside)


# Without graphs a step is not padded, and an odd number of rows must cause no recompile.
@triton.jit(do_not_specialize_on_alignment=["ends", "anchors"])
def _attend(
    queries: tl.tensor,  # [rows, KEYS, GROUP, SIZE]
    cache: tl.tensor,  # [slots, 2, KEYS, SIZE]
    outs: tl.tensor,  # as `queries`
    tiles: tl.tensor,  # this and the next three are fields of `Batch`
    pages: tl.tensor,
    ends: tl.tensor,
    anchors: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Attend with an online softmax. Query heads that share a KV head are stacked, to read it once.

    The grid is (blocks of a tile's stacked queries, KEYS, tiles at once).
    """
    first_query, head = tl.program_id(0) * QUERY_BLOCK, tl.program_id(1)
    stacked, columns = first_query + tl.arange(0, QUERY_BLOCK), tl.arange(0, BLOCK)[None, :]
    inside = columns < SIZE
    for tile in range(tl.program_id(2), tl.load(tiles).to(tl.int32), tl.num_programs(2)):
        # A tile is its first row, its row count and its first page: see `tiles_of`.
        count = tl.load(tiles + 3 * tile + 2)
        if first_query < count * GROUP:
            table = pages + tl.load(tiles + 3 * tile + 3)
            # Spare lanes repeat the last row, so they need no mask until the store.
            rows = tl.load(tiles + 3 * tile + 1) + tl.minimum(stacked // GROUP, count - 1)
            at = ((rows * KEYS + head) * GROUP + stacked % GROUP)[:, None] * SIZE + columns
            query = tl.load(queries + at, inside, 0)
            end = tl.load(ends + rows).to(tl.int32)
            begin = tl.zeros_like(end)
            if WINDOW is not None:
                begin = tl.maximum(tl.load(anchors + rows).to(tl.int32) - WINDOW + 1, 0)
            last = tl.max(end)
            peak = tl.full([QUERY_BLOCK], -1e30, tl.float32)
            total = tl.zeros([QUERY_BLOCK], tl.float32)
            out = tl.zeros([QUERY_BLOCK, BLOCK], tl.float32)
            for start in range(tl.min(begin) // KEY_BLOCK * KEY_BLOCK, last, KEY_BLOCK):
                positions = start + tl.arange(0, KEY_BLOCK)
                slots = tl.load(table + positions // _PAGE, positions < last, 0) * _PAGE
                addresses = cache + ((slots + positions % _PAGE) * 2 * KEYS + head)[:, None] * SIZE
                written = (positions < last)[:, None] & inside
                key = tl.load(addresses + columns, written, 0)
                value = tl.load(addresses + KEYS * SIZE + columns, written, 0)
                score = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
                seen = positions[None, :] < end[:, None]
                if WINDOW is not None:
                    seen &= positions[None, :] >= begin[:, None]
                score = tl.where(seen, score, -float("inf"))
                higher = tl.maximum(peak, tl.max(score, 1))
                weight, rescale = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
                total, peak = total * rescale + tl.sum(weight, 1), higher
                out = tl.dot(weight.to(value.dtype), value, out * rescale[:, None], "ieee")
            tl.store(outs + at, out / total[:, None], inside & (stacked < count * GROUP)[:, None])


class Tile(NamedTuple):
    """The work of one program, and how Triton is to compile it."""

    queries: int
    keys: int  # in each step
    warps: int
    stages: int


class PagedAttention(Tunable):
    def __init__(self, tuner: Autotuner) -> None:
        self._tuner = tuner
        self._choices: dict[str, Choices] = {}  # by problem

    def __call__(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        tile = chosen_for(self._choices.get(_name(heads), {}), len(qkv))
        tile = tile or _built_in(heads, len(qkv), qkv.element_size())
        return _run(qkv, heads, cache, batch, tile)

    def mark(self, heads: Heads) -> None:
        name, size = _name(heads), 8 * _TRIAL_CONTEXT * heads.queries * heads.size
        problem = Problem(name, "attend", size, partial(_candidates, heads), partial(_trial, heads))
        self._choices[name] = self._tuner.add(problem)


def _name(heads: Heads) -> str:
    return (
        f"attention, {heads.queries} heads on {heads.keys} of {heads.size}, window {heads.window}"
    )


def _run(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, tile: Tile) -> Tensor:
    rows, group, block = len(qkv), heads.queries // heads.keys, _block(heads)
    shape = {"KEYS": heads.keys, "GROUP": group, "SIZE": heads.size, "BLOCK": block}
    queries = qkv.new_empty(rows, heads.queries * heads.size)
    cosines, sines = reference.rotation(heads, batch, torch.float32)
    group_block = triton.next_power_of_2(group)
    _prepare[rows, heads.keys](
        *(qkv, queries, cache, batch.slots, cosines, sines, heads.query_norm, heads.key_norm),
        EPS=heads.eps,
        VALUE_NORM=heads.value_norm,
        HAS_VALUES=int(not heads.values_from_keys),
        PAIRS=len(heads.frequencies),
        GROUP_BLOCK=group_block,
        num_warps=min(4, max(1, group_block * block // 256)),
        **shape,
    )
    parts = triton.cdiv(min(rows, TILE) * group, tile.queries)
    at_once = min(rows, max(triton.cdiv(rows, TILE), _PROGRAMS // (parts * heads.keys)))
    out = torch.empty_like(queries)
    _attend[parts, heads.keys, at_once](
        *(queries, cache, out, batch.tiles, batch.pages, batch.ends, batch.anchors),
        SCALE=heads.scale * math.log2(math.e),
        WINDOW=heads.window,
        QUERY_BLOCK=tile.queries,
        KEY_BLOCK=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shape,
    )
    return out


def _block(heads: Heads) -> int:
    return int(max(16, triton.next_power_of_2(heads.size)))


def _built_in(heads: Heads, rows: int, element_size: int = 2) -> Tile:
    """Small tiles for few queries."""
    few = rows * heads.queries <= FEW_QUERIES
    return _fitted(heads, 16 if few else 32 if _block(heads) > 256 else 64, element_size)


def _fitted(heads: Heads, queries: int, element_size: int = 2) -> Tile:
    """A tile of this many queries, with as many keys as shared memory allows."""
    block = _block(heads)
    room = shared_memory(heads.frequencies.device) // (block * element_size) - queries
    keys = next((n for n in (64, 32) if 5 * n <= room), 16)
    return Tile(queries, keys, 8 if block > 128 else 4, 3 if 5 * keys <= room else 1)


def _candidates(heads: Heads, rows: int) -> list[Tile]:
    built_in, stacked = _built_in(heads, rows), min(rows, TILE) * heads.queries // heads.keys
    most = min(stacked, 128 * 128 // _block(heads))  # the output must fit in registers
    found = [built_in, *(_fitted(heads, n) for n in (16, 32, 64) if n <= most)]
    found += [_fitted(heads, 128)._replace(warps=8)] * (most >= 128)
    found.append(built_in._replace(keys=max(16, built_in.keys // 2)))
    # The page table's load takes stages of its own, so five are needed for two buffers of keys.
    return found + [built_in._replace(stages=5)] * (built_in.stages > 1)


def _trial(heads: Heads, workload: Workload, rows: int) -> Trial:
    if heads.query_norm is not None:  # larger scores would magnify the reference's own rounding
        ones, factor = torch.ones_like(heads.query_norm), heads.size**-0.5 / heads.scale
        heads = replace(heads, query_norm=ones * factor, key_norm=ones)
    batch = _trial_batch(workload, rows)
    qkv = projections(workload, heads, batch)
    cache = workload.normal(len(batch.pages) * PAGE, 2, heads.keys, heads.size)
    return Trial(
        partial(_run, qkv, heads, cache, batch),
        lambda: reference.attend(qkv.clone(), heads, cache.clone(), replace(batch, shared={})),
    )


def _trial_batch(workload: Workload, rows: int) -> Batch:
    """Jobs that each feed a block. In a batch of many, a quarter of the rows are a new prompt."""
    prompt = rows // 4 if rows > 4 * workload.block_size else 0
    length = max(workload.block_size, triton.cdiv(rows - prompt, _TRIAL_JOBS))
    spans, ends, segments, pages = [], [], [], 0
    if prompt:
        spans, ends = [range(prompt)], list(range(1, prompt + 1))
        segments = [Segment(slice(0, prompt), prompt, 0, "causal", whole=True)]
        pages = triton.cdiv(prompt, PAGE)
    for first in range(prompt, rows, length):
        own = slice(first, min(first + length, rows))
        spans.append(span := range(_TRIAL_CONTEXT, _TRIAL_CONTEXT + own.stop - first))
        ends += [span.stop] * len(span)
        segments.append(Segment(own, span.stop, pages, "full", whole=False))
        pages += triton.cdiv(span.stop, PAGE)
    return make_batch(workload, segments, spans, ends, list(range(pages)))
