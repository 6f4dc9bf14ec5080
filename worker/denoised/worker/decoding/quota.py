"""How many positions a step must decide."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

_LAST_TIMESTEP = 0.001


def even_quota(step: int, steps: int, total: int) -> int:
    """Spread `total` positions over the steps, with the remainder first."""
    return total // steps + (step < total % steps)


def timestep_quota(step: int, steps: int, left: int) -> int:
    """Dream's rule: the share of the masks left by which its clock falls. It can be 0."""
    return int(np.float32(left) * _shares(steps)[step])


@lru_cache(maxsize=16)
def _shares(steps: int) -> NDArray[np.float32]:
    # torch's float32 linspace, because numpy's rounds differently and the floor would show it.
    clock = torch.linspace(1, _LAST_TIMESTEP, steps + 1, dtype=torch.float32)
    return (1 - clock[1:] / clock[:-1]).numpy()
