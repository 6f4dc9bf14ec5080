"""Divide a machine between workers. It needs no torch, and touches no GPU."""

import os
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from denoised.runtime.machine import usable_cpus
from denoised.worker.errors import WorkerFailure
from denoised.worker.service.settings import WorkerSettings

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_KV_MEMORY_FRACTION = 0.5  # of the free memory, for the KV pools of all CPU workers


@dataclass(frozen=True)
class Placement:
    """One worker's name, its settings for its part of the machine, and its added variables."""

    name: str
    settings: WorkerSettings
    env: dict[str, str]


def place_workers(settings: WorkerSettings, name: str) -> list[Placement]:
    if settings.gpus:
        devices = _gpus_by_worker(_chosen_gpus(settings.gpus), settings.tensor_parallel)
    else:
        devices = {str(number): {} for number in range(settings.workers or 1)}
    cores, spare = divmod(usable_cpus(), len(devices))
    memory = {}
    # A pool's pages are free until they are touched, so each worker would count on all of them.
    if settings.workers and settings.workers > 1 and not (settings.kv_tokens or settings.kv_share):
        memory["kv_share"] = _KV_MEMORY_FRACTION / settings.workers
    placements = []
    for number, (suffix, env) in enumerate(devices.items()):
        own = settings.for_one_worker(
            device="cuda" if settings.gpus else "cpu",
            threads=settings.threads or max(1, cores + (number < spare)),
            **memory,
        )
        placements.append(Placement(f"{name}-{suffix}", own, env))
    return placements


def _gpus_by_worker(gpus: dict[int, str], ranks: int) -> dict[str, dict[str, str]]:
    """Deal the GPUs out in order. Returns each worker's variables, by the end of its name."""
    if len(gpus) % ranks:
        raise WorkerFailure(
            f"--gpus: {len(gpus)} GPUs cannot be divided into workers of {ranks} "
            f"(--tensor-parallel). Name a multiple of {ranks}."
        )
    numbers = list(gpus)
    groups = [numbers[first : first + ranks] for first in range(0, len(numbers), ranks)]
    return {
        f"gpu{'-'.join(map(str, own))}": {_VISIBLE: ",".join(gpus[number] for number in own)}
        for own in groups
    }


def _chosen_gpus(gpus: str) -> dict[int, str]:
    """Each chosen GPU's id by its number among the visible ones, as in `--device cuda:N`."""
    visible = _visible_gpus()
    source = f"{_VISIBLE} names" if _VISIBLE in os.environ else "nvidia-smi lists"
    if not visible:
        raise WorkerFailure(f"--gpus: {source} no GPU. For workers on the CPU, give --workers.")
    numbers = range(len(visible)) if gpus == "all" else [int(part) for part in gpus.split(",")]
    if max(numbers) >= len(visible):
        raise WorkerFailure(
            f"--gpus: there is no GPU {max(numbers)}. They count from 0, "
            f"and {source} {len(visible)}."
        )
    return {number: visible[number] for number in numbers}


def _visible_gpus() -> list[str]:
    if _VISIBLE in os.environ:
        # CUDA too stops at the first entry that names nothing, such as -1.
        entries = (entry.strip() for entry in os.environ[_VISIBLE].split(","))
        return list(takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries))
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WorkerFailure(
            f"--gpus: cannot count the GPUs with nvidia-smi ({error}). Name them in {_VISIBLE}."
        ) from None
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    if listing.returncode and not count:
        said = (listing.stdout + listing.stderr).strip().partition("\n")[0]
        raise WorkerFailure(f"--gpus: nvidia-smi failed: {said}")
    return [str(number) for number in range(count)]
