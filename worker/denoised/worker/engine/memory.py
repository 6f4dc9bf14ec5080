"""Measures free memory, and recognises running out of it."""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")

# A CPU worker shares its machine, and its pool is only touched as it fills.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's mallopt parameters
_CPU_SHARE = 0.25
_CUDA_SHARE = 0.9  # the rest is for other shapes of batch
GRAPH_BYTES = 256 << 20  # for the smaller CUDA graphs, which keep their own activations
# These come as a plain RuntimeError: from the CPU allocator, and from CUDA and cuBLAS, which load
# kernels and make workspaces outside torch's allocator. None of them breaks the CUDA context.
_NO_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def unless_out_of_memory(work: Callable[[], T], *, retry: bool = False) -> T | None:
    """The work's result, or None if memory ran out. With `retry`, it gets a second try."""
    for _ in range(1 + retry):
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            known = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not known and not any(words in str(error) for words in _NO_MEMORY):
                raise
        # Not in the handler, where the traceback still holds the failed work's tensors.
        torch.cuda.empty_cache()
    return None


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def pool_bytes(device: torch.device, share: float | None = None, step_bytes: int = 0) -> int:
    """What the KV pool may take. On a GPU, `step_bytes` are set aside first."""
    if device.type == "cpu":
        return int(free_host_bytes() * (share or _CPU_SHARE))
    return int((free_gpu_bytes(device) - step_bytes - GRAPH_BYTES) * (share or _CUDA_SHARE))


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


def return_freed_memory() -> None:
    """Make glibc release a load's temporary copies, which would leave holes in its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def keep_freed_memory() -> None:
    """Stop glibc returning each activation's memory to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
