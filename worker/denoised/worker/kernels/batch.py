"""One flat batch as the kernels see it: rows laid end to end, and pages of keys and values."""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from torch import Tensor

PAGE = 16  # positions
TILE = 64  # rows
FEW_QUERIES = 2048  # rows times heads, up to which attention is spread thinly to fill a GPU


@dataclass(frozen=True)
class Segment:
    """A span of rows that read one sequence's pages."""

    rows: slice
    keys: int  # how many positions its furthest row sees
    first_page: int  # where the sequence's page numbers start in `Batch.pages`
    pattern: Literal["full", "causal", "mixed"]
    whole: bool  # its own rows are all that it sees
    adapter: int = 0  # an `adapter_key`, or 0 for the model as it is


@cache
def adapter_key(name: str) -> int:
    """A number for a LoRA adapter's name. It is even, so that a row's role can be added."""
    return 2 + 2 * int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def tiles_of(segments: list[Segment]) -> list[int]:
    """The segments for a kernel: a count, then each tile's first row, rows and first page."""
    tiles = [0]
    for segment in segments:
        for row in range(segment.rows.start, segment.rows.stop, TILE):
            tiles += row, min(TILE, segment.rows.stop - row), segment.first_page
            tiles[0] += 1
    return tiles


@dataclass
class Batch:
    """Tensors are per row, except for `tiles` and `pages`."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where the row's key and value are stored
    ends: Tensor  # the row sees the positions before this
    anchors: Tensor  # a sliding window reaches back from here
    roles: Tensor  # 1 for DiffusionGemma's decoder
    memories: Tensor  # the row of the model's memory to take in; row 0 is all zeros
    tiles: Tensor  # see `tiles_of`
    pages: Tensor
    segments: list[Segment]
    store: bool  # some pass, this one or a later one, reads the pages
    adapters: Tensor | None = None  # the segment's adapter plus the row's role
    shared: dict[object, Tensor] = field(default_factory=dict)  # made once for all layers

    def __post_init__(self) -> None:
        if not any(segment.adapter for segment in self.segments):
            self.adapters = None  # the pass then skips LoRA altogether

    def adapters_at(self, rows: Tensor | slice) -> Tensor | None:
        return None if self.adapters is None else self.adapters[rows]


@dataclass(frozen=True)
class Heads:
    """One layer's attention, apart from its projections."""

    queries: int
    keys: int
    size: int
    scale: float
    frequencies: Tensor  # float32, one for each pair of dimensions that rotates
    eps: float
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    window: int | None = None
    value_norm: bool = False
    values_from_keys: bool = False  # there is no value projection
