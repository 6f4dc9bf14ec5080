"""What a device can do."""

from functools import cache
from typing import Any

import torch

_LEAST_SHARED_MEMORY = 99 << 10  # of any device since Ampere


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    if device.type != "cuda" or not torch.cuda.is_available():  # Triton's interpreter, or a trace
        return _LEAST_SHARED_MEMORY
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)
