"""Rank 0's calls to the other ranks. A follower answers each once, or with a `LoadFailed`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.forward_batch import ForwardBatch
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.checkpoint import Source
from denoised.worker.models.quantization import Quantization


@dataclass(frozen=True)
class LoadLayers:
    """Load the rank's part of the layers. The answer is the digests of the tensors that it read."""

    options: EngineOptions
    network: Architecture
    quantization: Quantization
    weights: list[Path] | Source
    drafting_adapter: Path | None
    block_size: int  # for autotuning


@dataclass(frozen=True)
class Connect:
    """Join the group."""

    path: str


@dataclass(frozen=True)
class MeasurePool:
    """The answer is the bytes that the rank's part of the KV pool may take."""

    share: float | None
    step_bytes: int


@dataclass(frozen=True)
class Allocate:
    """Allocate the KV cache. The answer is whether there was the memory."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Forward:
    """Run the layers. The answer is whether there was the memory."""

    batch: ForwardBatch
    rows: NDArray[np.int64]  # those that rank 0 passes through the head


Call = LoadLayers | Connect | MeasurePool | Allocate | Forward
