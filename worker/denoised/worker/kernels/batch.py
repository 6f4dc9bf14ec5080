"""One flat batch as the kernels see it: rows laid end to end, and pages of keys and values."""

from dataclasses import dataclass, field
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
    shared: dict[object, Tensor] = field(default_factory=dict)  # made once for all layers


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
