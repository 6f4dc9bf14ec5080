"""The inputs of a forward pass, as the kernels receive them.

All sequences' tokens lie end to end with no padding, one to a row. Their keys and values are in a
paged KV cache.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from torch import Tensor

from denoised.worker.messages import PromptImage

PAGE = 16  # positions in a page of the KV cache
KEY_BLOCK = 64  # attention reads keys from a multiple of this, and masks those before a window
TILE = 64  # rows in a tile of the Triton attention kernel
FEW_QUERIES = 2048  # up to this many rows times heads, attention uses small tiles to fill a GPU
DRAFTING = 1 << 60  # added to a row's `adapter_key` if it also goes through the drafting adapter


@dataclass(frozen=True)
class Segment:
    """Consecutive rows that belong to one sequence, and share its page table."""

    rows: slice
    keys: int  # the most positions that any of its rows attends to
    first_page: int  # where the sequence's page table starts in `Batch.pages`
    pattern: Literal["full", "causal", "mixed"]  # of its attention mask
    whole: bool  # it attends only to its own rows, so it need not read the cache
    adapter: int = 0  # an `adapter_key`, or 0 for the base model
    start: int = 0  # no row's anchor is before this position
    window_offset: int = 0  # from `first_page` to the page table of its sliding layers


@dataclass(frozen=True)
class ImageRows:
    """An image, whose embeddings replace those of the placeholders from `row` on."""

    row: int
    image: PromptImage
    adapter: int  # as in `Segment`


@cache
def adapter_key(name: str) -> int:
    """Hash a LoRA adapter's name to an id. The id is even, so that a row's role can be added."""
    return 2 + 2 * int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def tiles_of(segments: list[Segment]) -> list[int]:
    """Cut the segments into tiles of up to `TILE` rows, for the Triton attention kernel.

    Returns a flat list: the number of tiles, then each tile's first row, row count and first page.
    """
    tiles = [0]
    for segment in segments:
        for row in range(segment.rows.start, segment.rows.stop, TILE):
            tiles += row, min(TILE, segment.rows.stop - row), segment.first_page
            tiles[0] += 1
    return tiles


@dataclass
class Batch:
    """One forward pass. Its tensors are int64, on the model's device."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]: in the row's own sequence
    slots: Tensor  # [rows]: where in the KV cache the row's key and value are stored
    ends: Tensor  # [rows]: the row attends to the positions before this one
    anchors: Tensor  # [rows]: a sliding window reaches back from this position
    roles: Tensor  # [rows]: 1 for DiffusionGemma's decoder, else 0
    memories: Tensor  # [rows]: the row of the self-conditioning buffer to add. Row 0 is all zeros
    tiles: Tensor  # [1 + 3 * tiles]: see `tiles_of`
    pages: Tensor  # the page tables of all sequences, end to end
    segments: list[Segment]
    store: bool  # whether this pass or a later one reads the KV cache
    drafter: bool = False  # the pass runs the model's drafter, and not the model
    adapters: Tensor | None = None  # [rows]: the segment's adapter plus the row's role
    shared: dict[object, Tensor] = field(default_factory=dict)  # computed once, for all layers
    sliding: "Batch | None" = None  # the pass for sliding layers, if they have pages of their own
    images: Sequence[ImageRows] = ()

    def __post_init__(self) -> None:
        if not any(segment.adapter for segment in self.segments):
            self.adapters = None  # the pass then skips LoRA altogether

    def adapters_at(self, rows: Tensor | slice) -> Tensor | None:
        return None if self.adapters is None else self.adapters[rows]


@dataclass(frozen=True)
class Heads:
    """The settings of one layer's attention, apart from its projections."""

    queries: int  # query heads
    keys: int  # KV heads
    size: int  # dimensions of one head
    scale: float  # multiplies the scores before the softmax
    frequencies: Tensor  # float32 [pairs]: one for each pair of dimensions that RoPE rotates
    eps: float  # of the norms below
    query_norm: Tensor | None = None  # [size]: the weight of an RMS norm on each head
    key_norm: Tensor | None = None  # [size]
    window: int | None = None  # positions in a sliding window
    value_norm: bool = False  # values get an RMS norm with no weight
    values_from_keys: bool = False  # the key projection also gives the values
    amplitude: float = 1.0  # multiplies RoPE's cosines and sines
