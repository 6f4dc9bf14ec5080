"""Sizing the KV pool from the memory at hand."""

from pathlib import Path

import psutil
import torch

# A CPU worker shares its machine, and its pool is only touched as it fills.
_CPU_SHARE = 0.25
_CUDA_SHARE = 0.9  # the rest is for graphs, and for other shapes of batch
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def pool_bytes(device: torch.device, share: float | None = None) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] * (share or _CUDA_SHARE))
    return int(free_host_bytes() * (share or _CPU_SHARE))


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's free memory, or what the container's limit leaves, if that is less."""
    free: int = psutil.virtual_memory().available
    for limit_file, stat_file, key in _CGROUP_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            stats = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            free = min(free, limit - int(stats[key]))
        except (OSError, ValueError, KeyError):  # no such controller, or a limit of "max"
            continue
    return free
