"""Running two independent pieces of a layer at once, where one alone would not fill a GPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def beside(
    device: torch.device, main: Callable[[], Tensor], side: Callable[[], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each stream waits for the other at both ends, so neither reuses memory too early."""
    if device.type != "cuda":
        return main(), side()
    here, there = torch.cuda.current_stream(device), _second_stream(device)
    there.wait_stream(here)
    try:
        with torch.cuda.stream(there):
            aside = side()
        return main(), aside
    finally:
        here.wait_stream(there)


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
