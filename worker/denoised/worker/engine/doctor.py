"""For `denoised doctor`: this machine's device and kernels, by a worker's own start-up checks."""

from dataclasses import asdict
from platform import machine
from typing import Any

import torch

from denoised.worker.engine.memory import free_host_bytes
from denoised.worker.kernels.platform import choose_platform


def examine(device_name: str, dtype_name: str) -> dict[str, Any]:
    """Raises LoadError if there is no such device."""
    platform = choose_platform(device_name, dtype_name)
    for operation in platform.deferred:
        platform.try_deferred(operation)
    if platform.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(platform.device)
        name = f"{torch.cuda.get_device_name(platform.device)}, compute capability {major}.{minor}"
        free = torch.cuda.mem_get_info(platform.device)[0]
    else:
        instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        name, free = f"{machine()}, {instructions}, {threads} threads", free_host_bytes()
    return {
        "device": str(platform.device),
        "name": name,
        "free_bytes": free,
        "dtype": str(platform.dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
        "kernels": [asdict(check) for check in platform.checks.values()],
    }
