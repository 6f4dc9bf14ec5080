"""Programmatic dependent launch: from Hopper on, a kernel starts while the last one ends."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda


def early(like: Tensor) -> dict[str, bool]:
    """Launch settings for a kernel that begins with `await_inputs`."""
    able = _is_able(like.device)
    return {"EARLY": able, "launch_pdl": able}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """No memory may be touched before this."""
    if EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@cache
def _is_able(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(device) >= (9, 0)
