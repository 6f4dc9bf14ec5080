"""The compiled operations that hold no weights. C reads raw memory, so each input is made dense."""

import ctypes

import torch
from torch import Tensor

from denoised.worker.kernels import scores as plain_scores
from denoised.worker.kernels.attention import rotation
from denoised.worker.kernels.batch import Batch, Heads
from denoised.worker.kernels.compiled.build import Library
from denoised.worker.kernels.plain import Activation
from denoised.worker.kernels.scores import CHUNK, Scores

ACTIVATIONS = {"silu": 1, "gelu": 2}
HALF = {torch.float32: 0, torch.bfloat16: 1}


class _Attention(ctypes.Structure):
    """See attention.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("half", "queries", "keys", "size", "pairs")),
        *((name, ctypes.c_long) for name in ("window", "value_norm", "values_from_keys")),
        *((name, ctypes.c_float) for name in ("scale", "eps")),
        *((name, ctypes.c_void_p) for name in ("query_norm", "key_norm", "cosines", "sines")),
        *((name, ctypes.c_void_p) for name in ("ends", "anchors", "pages", "qkv", "cache", "out")),
    )


def address(x: Tensor | None) -> int | None:
    if x is None:
        return None
    assert x.is_contiguous()
    return x.data_ptr()


def norm(library: Library, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    assert weight is None or weight.dtype == x.dtype
    x, size = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    arguments = address(x), None, address(weight), eps, None, address(out)
    library.call("norm", HALF[x.dtype], x.numel() // size, size, *arguments)
    return out


def add_norm(
    library: Library, x: Tensor, delta: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    assert x.dtype == delta.dtype == weight.dtype and x.shape == delta.shape
    x, delta, (rows, size) = x.contiguous(), delta.contiguous(), x.shape
    total, out = x.new_empty(rows, size), x.new_empty(rows, size)
    library.call(
        "norm",
        *(HALF[x.dtype], rows, size, x.data_ptr(), delta.data_ptr(), address(weight), eps),
        *(total.data_ptr(), out.data_ptr()),
    )
    return total, out


def gate(library: Library, gate_up: Tensor, activation: Activation) -> Tensor:
    gate_up, size = gate_up.contiguous(), gate_up.shape[-1] // 2
    out = gate_up.new_empty((*gate_up.shape[:-1], size))
    arguments = address(gate_up), ACTIVATIONS[activation], address(out)
    library.call("gate", HALF[out.dtype], out.numel() // size, size, *arguments)
    return out


def attend(library: Library, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
    assert cache.dtype == qkv.dtype
    qkv, rows = qkv.contiguous(), qkv.shape[0]
    if (segments := batch.shared.get("segments")) is None:
        spans = [(s.rows.start, s.rows.stop - s.rows.start, s.first_page) for s in batch.segments]
        segments = batch.shared["segments"] = torch.tensor(spans)
    slots, pages = (batch.slots, batch.pages) if batch.store else (None, None)
    held = cache if batch.store else qkv.new_empty(rows, 2, heads.keys, heads.size)
    out = qkv.new_empty(rows, heads.queries * heads.size)
    turns = rotation(heads, batch, torch.float32)
    attention = _Attention(
        *(HALF[qkv.dtype], heads.queries, heads.keys, heads.size, turns.shape[-1]),
        *(heads.window or 0, heads.value_norm, heads.values_from_keys, heads.scale, heads.eps),
        *(address(heads.query_norm), address(heads.key_norm)),
        *(turns.data_ptr(), turns.data_ptr() + turns.nbytes // 2),
        *map(address, (batch.ends, batch.anchors, pages, qkv, held, out)),
    )
    arguments = rows, address(slots), address(segments), len(batch.segments)
    library.call("attend", ctypes.addressof(attention), *arguments)
    return out


def summarise(
    library: Library, scores: Scores, entropy: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    # A peak must equal its token's `Scores.values` to the last bit, which another tanh would not.
    if scores.cap is not None:
        return plain_scores.summarise(scores, entropy)
    logits, scale = scores.logits.contiguous(), _dense(scores.scale)
    floors = None if scores.floor is None else _dense(scores.floor)
    rows, size = logits.shape
    peaks, masses, moments = torch.empty(3, rows, -(-size // CHUNK), dtype=torch.float32)
    library.call(
        "summarise",
        *(HALF[logits.dtype], rows, size, *map(address, (logits, scale, floors))),
        *(scores.banned, *map(address, (peaks, masses, moments))),
    )
    return peaks, masses, moments if entropy else None


def floor(
    library: Library, scores: Scores, log_total: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    if scores.cap is not None or scores.floor is not None:
        return plain_scores.floor(scores, log_total, top_k, top_p)
    logits, scale = scores.logits.contiguous(), _dense(scores.scale)
    per_row, out = [_dense(x) for x in (log_total, top_k, top_p)], torch.empty_like(scale)
    library.call(
        "floors",
        *(HALF[logits.dtype], *logits.shape, address(logits), address(scale)),
        *(scores.banned, *map(address, per_row), address(out)),
    )
    return out


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()
