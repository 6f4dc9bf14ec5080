"""Self-conditioning's `probabilities @ table`, without the tokens that cannot affect it.

The vocabulary is cut into tiles. Each row gives up its lightest tiles, as long as they add up to no
more than a rounding error of its dtype. A block of rows then multiplies only the tiles that one of
its rows has kept. Their list stays on the device, so every shape is static.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = 64  # in a tile
_TOKENS = tl.constexpr(TOKENS)
_TILES_AT_ONCE = 64
# A canvas has too few outputs to fill a GPU, so each output is summed in this many parts. It is
# fixed, and a block of rows divides a canvas, so a job's result does not depend on its batch.
_PARTS = 3


@triton.jit
def _weigh_tiles(
    probabilities: tl.tensor,  # [rows, size]
    masses: tl.tensor,  # [rows, tiles]
    size: tl.tensor,  # a scalar
    BLOCK: tl.constexpr,
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(size, _TOKENS)
    tiles = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ids = tiles[:, None] * _TOKENS + tl.arange(0, _TOKENS)[None, :]
    values = tl.load(probabilities + row * size + ids, ids < size, 0).to(tl.float32)
    tl.store(masses + row * count + tiles, tl.sum(values, 1), tiles < count)


@triton.jit
def _keep_tiles(
    masses: tl.tensor,  # [rows, TILES]
    kept: tl.tensor,  # [blocks of rows, TILES], all 0
    ERROR: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write 1 for each tile that this program's row needs."""
    row, tiles = tl.program_id(0), tl.arange(0, BLOCK)
    mass = tl.load(masses + row * TILES + tiles, tiles < TILES, 0)
    cutoff = tl.full([], ERROR / TILES, tl.float32)  # which is low enough for any row
    for _ in range(6):
        fits = tl.sum(tl.where(mass < 4 * cutoff, mass, 0)) <= ERROR
        cutoff = tl.where(fits, 4 * cutoff, cutoff)
    needed = ~(mass < cutoff)  # so a NaN is kept
    tl.store(kept + row // ROW_BLOCK * TILES + tiles, 1, needed & (tiles < TILES))


@triton.jit
def _list_tiles(
    kept: tl.tensor,  # [blocks of rows, TILES]
    lists: tl.tensor,  # [blocks of rows, 1 + TILES]: a count, and then the tiles in order
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, tiles = tl.program_id(0), tl.arange(0, BLOCK)
    flags, own = tl.load(kept + block * TILES + tiles, tiles < TILES, 0), block * (1 + TILES)
    tl.store(lists + own, tl.sum(flags))
    tl.store(lists + own + tl.cumsum(flags, 0), tiles, flags > 0)


@triton.jit(do_not_specialize=["count"])
def _multiply_tiles(
    probabilities: tl.tensor,  # [count, size]
    table: tl.tensor,  # [size, HIDDEN]
    lists: tl.tensor,  # from `_list_tiles`
    parts: tl.tensor,  # float32 [PARTS, count, HIDDEN]
    count: tl.tensor,  # a scalar, as is `size`
    size: tl.tensor,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (blocks of columns, blocks of rows, PARTS). A part takes every PARTS-th tile."""
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, part = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.program_id(2)
    # Spare lanes repeat the last row, so they need no mask until the store.
    rows = tl.minimum(places, count - 1).to(tl.int64)
    own = lists + tl.program_id(1) * (1 + tl.cdiv(size, _TOKENS))
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for index in range(part, tl.load(own), PARTS):
        ids = tl.load(own + 1 + index) * _TOKENS + tl.arange(0, _TOKENS)
        weights = tl.load(probabilities + rows * size + ids[None, :], ids[None, :] < size, 0)
        inside = (ids[:, None] < size) & (columns < HIDDEN)
        embeddings = tl.load(table + ids[:, None].to(tl.int64) * HIDDEN + columns, inside, 0)
        total = tl.dot(weights, embeddings, total, "ieee")
    wanted = (places < count) & (columns < HIDDEN)
    tl.store(parts + (part * count + rows) * HIDDEN + columns, total, wanted)


def expectation(probabilities: Tensor, table: Tensor) -> Tensor:
    (rows, size), hidden = probabilities.shape, table.shape[1]
    block = 256 // table.element_size()
    tiles, blocks = triton.cdiv(size, TOKENS), triton.cdiv(rows, block)
    all_tiles = {"TILES": tiles, "BLOCK": triton.next_power_of_2(tiles)}
    masses = table.new_empty(rows, tiles, dtype=torch.float32)
    kept = table.new_zeros(blocks, tiles, dtype=torch.int32)
    lists = table.new_empty(blocks, 1 + tiles, dtype=torch.int32)
    parts = table.new_empty(_PARTS, rows, hidden, dtype=torch.float32)
    _weigh_tiles[rows, triton.cdiv(tiles, _TILES_AT_ONCE)](
        probabilities, masses, size, _TILES_AT_ONCE
    )
    _keep_tiles[(rows,)](masses, kept, torch.finfo(table.dtype).eps / 2, block, **all_tiles)
    _list_tiles[(blocks,)](kept, lists, **all_tiles)
    _multiply_tiles[triton.cdiv(hidden, block), blocks, _PARTS](
        *(probabilities, table, lists, parts, rows, size, hidden, _PARTS, block),
        num_warps=8,
        num_stages=5,  # two of them go to loading each tile's index
    )
    return parts.sum(0).to(table.dtype)
