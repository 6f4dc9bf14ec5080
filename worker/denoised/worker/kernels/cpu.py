"""Tuned forms for CPUs: oneDNN with weights packed once, at load."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor

from denoised.worker.kernels.experts import experts
from denoised.worker.kernels.plain import Linear

_TYPICAL_ROWS = 256  # oneDNN picks the packed layout for this many
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's mallopt parameters


def forms() -> dict[str, tuple[str, Any]]:
    return {
        "linear": ("onednn-prepacked", linear),
        "tied_linear": ("onednn", tied_linear),
        "experts": ("onednn-prepacked", partial(experts, linear=linear)),
    }


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulated, it is far slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def return_freed_memory() -> None:
    """Make glibc return the passing copies of a load, which would leave holes in its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def keep_freed_memory() -> None:
    """Stop glibc returning each activation to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return tied_linear(torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)


def tied_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Even on a weight that is not packed, oneDNN takes few rows far faster than `F.linear`."""
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def run(x: Tensor) -> Tensor:
        output: Tensor = multiply(x, weight, bias, "none", [], "")
        return output

    return run
