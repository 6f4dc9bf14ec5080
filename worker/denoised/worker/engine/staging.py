"""Getting a step's arrays to the device in one copy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16
_TYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


def staged_bytes(arrays: dict[str, NDArray[Any]]) -> int:
    return sum(array.nbytes + _ALIGNMENT for array in arrays.values())


class Staging:
    """A pinned buffer and its twin on the device. Equal leading shapes get equal addresses."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._host = self._pinned.numpy()
        self._device = torch.empty(size, dtype=torch.uint8, device=device)

    def upload(self, arrays: dict[str, NDArray[Any]]) -> dict[str, slice]:
        """Start the copy, and say where each array lies. The last copy must have finished."""
        places, offset = {}, 0
        for name, array in arrays.items():
            places[name] = place = slice(offset, offset + array.nbytes)
            self._host[place].view(array.dtype).reshape(array.shape)[...] = array
            offset = -(-place.stop // _ALIGNMENT) * _ALIGNMENT
        self._device[:offset].copy_(self._pinned[:offset], non_blocking=True)
        return places

    def views(self, arrays: dict[str, NDArray[Any]], places: dict[str, slice]) -> dict[str, Tensor]:
        return {
            name: self._device[places[name]].view(_TYPES[array.dtype]).view(array.shape)
            for name, array in arrays.items()
        }

    def all_from(self, offset: int) -> Tensor:
        """The rest of the device's buffer as integers, for an array whose length varies."""
        return self._device[offset:].view(torch.int64)
