"""Wrappers of the C kernels that have no weights. `kernels.reference` documents each operation.

C reads raw memory, so every input is made contiguous.
"""

import ctypes

import torch
from torch import Tensor

from denoised.worker.kernels.batch import PAGE, Batch, Heads
from denoised.worker.kernels.cpu.build import Library
from denoised.worker.kernels.reference import scores as reference
from denoised.worker.kernels.reference.attention import rotation
from denoised.worker.kernels.reference.rowwise import Activation
from denoised.worker.kernels.reference.scores import CHUNK, NEVER, Scores

ACTIVATIONS = {"silu": 1, "gelu": 2}  # as in vectors.h
IS_BF16 = {torch.float32: 0, torch.bfloat16: 1}
_SCALES = 3  # float32 values for each position and head: see `HeadPage` in attention.c


def address(x: Tensor | None) -> int | None:
    """The pointer to pass to C. The caller keeps the tensor alive."""
    if x is None:
        return None
    assert x.is_contiguous()
    return x.data_ptr()


def norm(library: Library, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    assert weight is None or weight.dtype == x.dtype
    x, size = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    arguments = address(x), None, address(weight), eps, None, address(out)
    library.call("norm", IS_BF16[x.dtype], x.numel() // size, size, *arguments)
    return out


def add_norm(
    library: Library, x: Tensor, delta: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    assert x.dtype == delta.dtype == weight.dtype and x.shape == delta.shape
    x, delta, (rows, size) = x.contiguous(), delta.contiguous(), x.shape
    total, out = x.new_empty(rows, size), x.new_empty(rows, size)
    library.call(
        "norm",
        *(IS_BF16[x.dtype], rows, size, x.data_ptr(), delta.data_ptr(), address(weight), eps),
        *(total.data_ptr(), out.data_ptr()),
    )
    return total, out


def gate(
    library: Library, gate_up: Tensor, activation: Activation, for_int8: bool = False
) -> Tensor:
    """`for_int8` picks the faster approximation that an int8 layer's fused gate uses."""
    gate_up, size = gate_up.contiguous(), gate_up.shape[-1] // 2
    out = gate_up.new_empty((*gate_up.shape[:-1], size))
    arguments = address(gate_up), ACTIVATIONS[activation], for_int8, address(out)
    library.call("gate", IS_BF16[out.dtype], out.numel() // size, size, *arguments)
    return out


def route(
    library: Library, logits: Tensor, count: int, renormalise: bool, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    assert count <= logits.shape[1]
    logits, chosen = _float32(logits), torch.empty(len(logits), count, dtype=torch.long)
    shares = logits.new_empty(chosen.shape)
    arrays = map(address, (logits, chosen, shares))
    library.call("route", *logits.shape, count, renormalise, *arrays)
    return chosen, shares if scales is None else shares * scales[chosen]


class _Scores(ctypes.Structure):
    """`Scores` in scores.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("bf16", "rows", "size", "banned")),
        ("cap", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in ("logits", "scales", "floors")),
    )


def _call_on_scores(library: Library, name: str, scores: Scores, *arrays: Tensor) -> None:
    logits, scale = scores.logits.contiguous(), _float32(scores.scale)
    floors = None if scores.floor is None else _float32(scores.floor)
    struct = _Scores(
        *(IS_BF16[logits.dtype], *logits.shape, scores.banned, scores.cap or 0),
        *map(address, (logits, scale, floors)),
    )
    library.call(name, ctypes.addressof(struct), *map(address, arrays))


def summarise(
    library: Library, scores: Scores, entropy: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, size = scores.logits.shape
    peaks, masses, moments, tops = torch.empty(4, rows, -(-size // CHUNK), dtype=torch.float32)
    _call_on_scores(library, "summarise", scores, peaks, masses, moments, tops)
    # A peak must equal its token's `Scores.values` exactly, and C's tanh may round differently.
    if scores.cap is not None:
        peaks = Scores(tops, scores.scale, -1, scores.cap).values().where(peaks > NEVER, peaks)
    return peaks, masses, moments if entropy else None


def probabilities(library: Library, scores: Scores, log_total: Tensor) -> Tensor:
    out = scores.logits.new_empty(scores.logits.shape)
    _call_on_scores(library, "probabilities", scores, _float32(log_total), out)
    return out


def floor(
    library: Library, scores: Scores, log_total: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    if scores.cap is not None or scores.floor is not None:
        return reference.floor(scores, log_total, top_k, top_p)
    logits, scale = scores.logits.contiguous(), _float32(scores.scale)
    per_row, out = [_float32(x) for x in (log_total, top_k, top_p)], torch.empty_like(scale)
    library.call(
        "floors",
        *(IS_BF16[logits.dtype], *logits.shape, address(logits), address(scale)),
        *(scores.banned, *map(address, per_row), address(out)),
    )
    return out


def _float32(x: Tensor) -> Tensor:
    return x.float().contiguous()


class _Heads(ctypes.Structure):
    """`Heads` in attention.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("bf16", "int16_pages", "queries", "keys", "size")),
        *((name, ctypes.c_long) for name in ("pairs", "window", "value_norm", "values_from_keys")),
        *((name, ctypes.c_float) for name in ("scale", "eps")),
        *((name, ctypes.c_void_p) for name in ("query_norm", "key_norm")),
    )


class Attention:
    """Attention over pages in the model's dtype."""

    int16_pages = False

    def __init__(self, library: Library) -> None:
        self.library = library

    def __call__(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        qkv, out = qkv.contiguous(), qkv.new_empty(len(qkv), heads.queries * heads.size)
        struct = self.heads_struct(heads, qkv.dtype)
        rows, pages = batch_addresses(heads, cache, batch)
        self.library.call(
            "attend", ctypes.addressof(struct), rows, address(qkv), pages, address(out)
        )
        return out

    def heads_struct(self, heads: Heads, dtype: torch.dtype) -> ctypes.Structure:
        return _Heads(
            *(IS_BF16[dtype], self.int16_pages, heads.queries, heads.keys),
            *(heads.size, len(heads.frequencies), heads.window or 0, heads.value_norm),
            *(heads.values_from_keys, heads.scale, heads.eps),
            *(address(heads.query_norm), address(heads.key_norm)),
        )


class Int16Attention(Attention):
    """Attention over pages of 16-bit integers. It needs AVX-512 with VNNI."""

    int16_pages = True

    def allocate_cache(
        self, slots: int, heads: Heads, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        """Allocate one layer's KV cache, which C reads as a `HeadPage` for each page and head."""
        words = heads.size + -heads.size % self.library.instructions.lanes + _SCALES
        return torch.empty(slots, heads.keys, words, dtype=torch.int32, device=device)


def batch_addresses(heads: Heads, cache: Tensor, batch: Batch) -> tuple[int, int]:
    """Return the addresses of the batch's C struct and of the KV cache to use."""
    if not batch.store:  # all layers then reuse a few scratch pages, which stay in the CPU's cache
        if (shape := cache.shape[1:]) not in batch.shared:
            batch.shared[shape] = cache.new_empty(len(batch.pages) * PAGE, *shape)
        cache = batch.shared[shape]
    if (name := ("struct", id(heads.frequencies))) not in batch.shared:
        batch.shared[name] = _batch_struct(heads, batch)
    return batch.shared[name].data_ptr(), cache.data_ptr()


def _batch_struct(heads: Heads, batch: Batch) -> Tensor:
    """Lay out a `Batch` of attention.c. `batch.shared` keeps what it points to alive."""
    shared, spans = batch.shared, [(s.rows, s.first_page) for s in batch.segments]
    if "segments" not in shared:
        shared["segments"] = torch.tensor([(r.start, r.stop - r.start, p) for r, p in spans])
        shared["slots"], shared["pages"] = batch.slots, batch.pages
        if not batch.store:  # each segment is then a whole sequence
            first_row, size, first_page = shared["segments"].T
            offsets = (first_page * PAGE - first_row).repeat_interleave(size)
            shared["slots"] = offsets + torch.arange(len(offsets))
            shared["pages"] = torch.arange(len(batch.pages))
    arrays = (
        *(shared["segments"], *rotation(heads, batch, torch.float32)),
        *(batch.ends, batch.anchors, shared["slots"], shared["pages"]),
    )
    return torch.tensor([len(batch.ends), len(spans), *map(address, arrays)])
