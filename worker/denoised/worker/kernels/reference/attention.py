"""Reference attention: head norms, RoPE, the write to the KV cache, then SDPA for each segment."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.batch import PAGE, Batch, Heads, Segment
from denoised.worker.kernels.reference.rowwise import norm

# Attention scores in one call. With a mask and grouped heads, PyTorch materializes them on a GPU.
_MOST_SCORES = 2**25


def allocate_cache(slots: int, heads: Heads, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Allocate one layer's KV cache, as [slots, 2, KV heads, head size]."""
    return torch.empty(slots, 2, heads.keys, heads.size, device=device, dtype=dtype)


def attend(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
    """Store the rows' keys and values in `cache`, and attend. It may overwrite `qkv`.

    `qkv` is [rows, heads * head size]: the query heads, the key heads, then any value heads.
    `cache` comes from the backend's `allocate_cache`. Returns [rows, query heads * head size].
    """
    fused = qkv.view(len(qkv), -1, heads.size)
    both = heads.queries + heads.keys
    query, key = fused[:, : heads.queries], fused[:, heads.queries : both]
    value = key if heads.values_from_keys else fused[:, both:]
    if heads.value_norm:
        value = norm(value, None, heads.eps)
    if heads.query_norm is not None:
        query.copy_(norm(query, heads.query_norm, heads.eps))
        key.copy_(norm(key, heads.key_norm, heads.eps))
    _rotate(fused[:, :both], heads, batch)
    if batch.store:
        cache.index_copy_(0, batch.slots, torch.stack([key, value], 1))
    outputs = []
    for segment in batch.segments:
        rows = segment.rows
        seen = (key[rows], value[rows]) if segment.whole else _gather(cache, heads, segment, batch)
        for piece in _split_rows(segment, heads):
            outputs.append(_attend_segment(query[piece.rows], *seen, heads, piece, batch))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1)


def rotation(heads: Heads, batch: Batch, dtype: torch.dtype) -> Tensor:
    """The cosines and the sines of each row's RoPE angles, as [2, rows, 1, pairs]."""
    if (name := id(heads.frequencies)) not in batch.shared:
        angles = batch.positions[:, None, None] * heads.frequencies
        waves = torch.stack([angles.cos(), angles.sin()])
        batch.shared[name] = (waves if heads.amplitude == 1 else waves * heads.amplitude).to(dtype)
    return batch.shared[name]


def _rotate(x: Tensor, heads: Heads, batch: Batch) -> None:
    """Apply RoPE in place to [rows, heads, head size], pairing dimension j with j + pairs."""
    cos, sin = rotation(heads, batch, x.dtype)
    pairs = cos.shape[-1]
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    rotated = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(rotated, second, cos, out=second)


def _first_key(segment: Segment, window: int | None) -> int:
    """The start of the first page that a segment attends to. Earlier ones may have been freed."""
    return 0 if window is None else max(0, segment.start - window + 1) // PAGE * PAGE


def _gather(cache: Tensor, heads: Heads, segment: Segment, batch: Batch) -> tuple[Tensor, Tensor]:
    """Copy a segment's keys and values out of its pages, each as [positions, KV heads, size]."""
    first = _first_key(segment, heads.window)
    start, count = segment.first_page + first // PAGE, segment.keys - first
    pages = batch.pages[start : start - (-count // PAGE)]
    held = cache.view(-1, PAGE, *cache.shape[1:]).index_select(0, pages).flatten(0, 1)
    return held[:count, 0], held[:count, 1]


def _split_rows(segment: Segment, heads: Heads) -> list[Segment]:
    """Split a segment so that no part has more than `_MOST_SCORES` attention scores."""
    rows, height = segment.rows, max(1, _MOST_SCORES // (heads.queries * segment.keys))
    if rows.stop - rows.start <= height:
        return [segment]
    return [
        replace(segment, rows=slice(first, min(first + height, rows.stop)), whole=False)
        for first in range(rows.start, rows.stop, height)
    ]


def _attend_segment(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, segment: Segment, batch: Batch
) -> Tensor:
    slides = heads.window is not None and segment.keys > heads.window
    causal = segment.pattern == "causal" and segment.whole and not slides
    unmasked = segment.pattern == "full" and not slides
    output = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        attn_mask=None if causal or unmasked else _mask(segment, heads.window, batch),
        is_causal=causal,
        scale=heads.scale,
        enable_gqa=heads.queries != heads.keys,
    )
    return output[0].transpose(0, 1)


def _mask(segment: Segment, window: int | None, batch: Batch) -> Tensor:
    """Which positions each row attends to, as bool [rows, positions]."""
    if (name := (segment.rows.start, window)) not in batch.shared:
        positions = torch.arange(
            _first_key(segment, window), segment.keys, device=batch.ends.device
        )
        visible = positions < batch.ends[segment.rows, None]
        if window is not None:
            visible &= positions > batch.anchors[segment.rows, None] - window
        batch.shared[name] = visible
    return batch.shared[name]
