"""Runs a `ForwardBatch` on one device: upload, forward pass, sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch
from denoised.worker.engine.load_model import Model
from denoised.worker.engine.memory import pool_bytes
from denoised.worker.kernels.batch import Batch
from denoised.worker.sampling.metadata import SamplingMetadata
from denoised.worker.sampling.sampler import Sampler, SamplerOutput, read_decisions
from denoised.worker.sampling.step import Decision


@dataclass(slots=True)
class LazyLogits:
    """Logits that are computed only if they are used, which must be before the next pass."""

    compute: Callable[[], Tensor]

    def __getitem__(self, rows: int | slice) -> "LazyLogits":
        return LazyLogits(lambda: self.compute()[rows])

    def clone(self) -> Tensor:
        return self.compute().clone()


@dataclass(slots=True)
class PendingOutput:
    """The output of work that the device may still be doing."""

    packed: Tensor  # float32, flat: the sampler's `ReadBack`
    logits: Tensor | LazyLogits  # [rows, vocabulary]
    sampling: SamplingMetadata | None

    def result(self) -> list[Decision | None]:
        packed = self.packed.cpu()  # the pass's only wait for the device
        return read_decisions(packed.numpy(), self.sampling) if self.sampling else []


class ModelRunner:
    def __init__(self, model: Model, sampler: Sampler, device: torch.device) -> None:
        self.model, self.sampler, self.device = model, sampler, device
        # Triton launches on the calling thread's current GPU, wherever its tensors are.
        self._on_device = torch.cuda.device(device if device.type == "cuda" else -1)

    def run(self, batch: ForwardBatch) -> PendingOutput:
        """Start a pass. On a GPU this returns before the pass has finished."""
        with torch.inference_mode(), self._on_device:
            if batch.sampling is None:  # only prefills: `result` waits by reading one logit
                logits, _ = self.forward(batch, {"rows": np.zeros(1, np.int64)})
                return PendingOutput(logits[0, :1], logits, None)
            output = self.launch(batch, batch.sampling)
            return PendingOutput(output.packed, output.logits, batch.sampling)

    def launch(self, batch: ForwardBatch, sampling: SamplingMetadata) -> SamplerOutput:
        """Queue the forward pass and the sampling on the device, without waiting for either."""
        logits, inputs = self.forward(batch, batch.sampling_arrays())
        return self.sample(logits, sampling, inputs)

    def sample(
        self, logits: Tensor, sampling: SamplingMetadata, inputs: dict[str, Tensor]
    ) -> SamplerOutput:
        """Run the sampler and any self-conditioning. `inputs` are a batch's `sampling_arrays`."""
        conditioning = self.model.conditioning
        output = self.sampler.sample(
            logits, sampling, inputs, with_probabilities=conditioning is not None
        )
        if conditioning is not None and output.probabilities is not None:
            conditioning.remember(output.probabilities, inputs["conditioning_rows"])
        return output

    def resample(
        self, sampling: SamplingMetadata, rows: list[Tensor | LazyLogits]
    ) -> PendingOutput:
        """Sample again from rows of earlier passes' logits, each [vocabulary]."""
        computed = [row.compute() if isinstance(row, LazyLogits) else row for row in rows]
        with torch.inference_mode(), self._on_device:
            logits = torch.stack(computed)
            output = self.sampler.sample(logits, sampling, upload(sampling.arrays, self.device))
            return PendingOutput(output.packed, output.logits, sampling)

    def forward(
        self, batch: ForwardBatch, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits of `arrays["rows"]`, as [rows, vocabulary], and `arrays` on the device."""
        inputs = upload(batch.model_arrays() | arrays, self.device)
        return self.model.logits(device_batch(batch, inputs), inputs["rows"]), inputs

    def allocate(self, *sizes: int) -> None:
        """Allocate the KV cache. `sizes` are the arguments of the model's `allocate`."""
        self.model.allocate(*sizes)

    def pool_bytes(self, share: float | None, step_bytes: int) -> int:
        """What the KV pool may take, beside a step of this many bytes."""
        return pool_bytes(self.device, share, step_bytes)


def upload(arrays: dict[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(np.ascontiguousarray(array)).to(device)
        for name, array in arrays.items()
    }


def device_batch(batch: ForwardBatch, inputs: dict[str, Tensor]) -> Batch:
    """The batch as the kernels take it. `inputs` holds `batch.model_arrays()` on the device."""
    tensors: dict[str, Any] = dict(zip(ROW_FIELDS, inputs["per_row"].unbind(), strict=True))
    tensors |= {"tiles": inputs["tiles"], "pages": inputs["pages"]}
    tensors["images"] = batch.images
    sliding = None
    if batch.window_slots is not None:
        own = dict(tensors)
        own |= {"slots": inputs["window_slots"], "tiles": inputs["window_tiles"]}
        sliding = Batch(**own, segments=batch.window_segments, store=batch.store)
    return Batch(
        **tensors,
        segments=batch.segments,
        store=batch.store,
        drafter=batch.drafter,
        sliding=sliding,
    )
