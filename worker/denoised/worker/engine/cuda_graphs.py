"""The runner for CUDA: batches padded to a few sizes, in static buffers, replayed as graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch, build_batch
from denoised.worker.engine.model_runner import ModelRunner, device_batch
from denoised.worker.models.transformer import Transformer
from denoised.worker.sampling.sampler import Sampler

_ALIGNMENT = 16
_TYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}
_STAGING_BYTES = 16 << 20
# In rows. A larger pass is long enough to hide the cost of launching its kernels one by one.
GRAPH_SIZES = (8, 16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1024)

Replay = Callable[[], Tensor]  # returns the hidden states, [rows, hidden]


class StagingBuffer:
    """Uploads arrays in one copy, from pinned memory to a fixed buffer on the device.

    An array's address depends only on the sizes of those before it, so a graph can rely on it.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._host = self._pinned.numpy()
        self._device = torch.empty(size, dtype=torch.uint8, device=device)

    def upload(self, arrays: dict[str, NDArray[Any]]) -> dict[str, slice]:
        """Start the copy, and return where each array lies. The last copy must have finished."""
        offsets, offset = {}, 0
        for name, array in arrays.items():
            offsets[name] = place = slice(offset, offset + array.nbytes)
            self._host[place].view(array.dtype).reshape(array.shape)[...] = array
            offset = -(-place.stop // _ALIGNMENT) * _ALIGNMENT
        self._device[:offset].copy_(self._pinned[:offset], non_blocking=True)
        return offsets

    def views(
        self, arrays: dict[str, NDArray[Any]], offsets: dict[str, slice]
    ) -> dict[str, Tensor]:
        """The arrays on the device, as views of the buffer."""
        views = {}
        for name, array in arrays.items():
            views[name] = self._device[offsets[name]].view(_TYPES[array.dtype]).view(array.shape)
        return views

    def tail(self, offset: int) -> Tensor:
        """The rest of the device's buffer as integers, for an array whose length varies."""
        return self._device[offset:].view(torch.int64)


class CudaGraphRunner(ModelRunner):
    """Replays the layers as a graph. The head and the sampler are launched while it runs."""

    model: Transformer

    def __init__(self, model: Transformer, sampler: Sampler, device: torch.device) -> None:
        super().__init__(model, sampler, device)
        # By size, whether with LoRA, and whether of the drafter.
        self.replays: dict[tuple[int, bool, bool], Replay] = {}
        self._staging = StagingBuffer(_STAGING_BYTES, device)

    @torch.inference_mode()
    def capture(self, max_rows: int) -> None:
        """Record a graph of each size. Allocate the KV pool first, as graphs keep its address."""
        needed = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, max_rows) + 1]
        kinds = [(True, False)] if self.model.has_adapters else []
        kinds += [(False, False), (False, True)] if self.model.has_drafter else [(False, False)]
        # The largest comes first: the others then fit in its memory.
        for size, (has_adapters, drafter) in product(reversed(needed), kinds):
            empty = replace(build_batch([], self.model.vocab_size), drafter=drafter)
            batch = self._padded(empty, size, int(has_adapters))
            offsets = self._staging.upload(arrays := batch.model_arrays())
            inputs = self._staging.views(arrays, offsets)
            inputs["pages"] = self._staging.tail(offsets["pages"].start)
            replay = self.record(partial(self._hidden, batch, inputs))
            self.replays[size, has_adapters, drafter] = replay

    def record(self, work: Replay) -> Replay:
        work()  # Triton compiles, which it cannot do during a capture
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, *self._pool_and_stream, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def forward(
        self, batch: ForwardBatch, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        size = -(-batch.rows // 8) * 8
        if size <= GRAPH_SIZES[-1]:
            size = GRAPH_SIZES[bisect_left(GRAPH_SIZES, size)]
        batch = self._padded(batch, size)
        everything = batch.model_arrays() | arrays
        staging, replay = self._staging, self.replays.get((size, batch.has_adapters, batch.drafter))
        needed = sum([array.nbytes + _ALIGNMENT for array in everything.values()])
        if needed > staging.size:
            staging, replay = StagingBuffer(needed, self.device), None
        offsets = staging.upload(everything)
        if replay is None or batch.images:  # a graph reads only token ids
            inputs = staging.views(everything, offsets)
            return self.model.logits(device_batch(batch, inputs), inputs["rows"]), inputs
        hidden = replay()
        inputs = staging.views(everything if batch.has_adapters else arrays, offsets)
        rows = inputs["rows"]
        adapters = device_batch(batch, inputs).adapters_at(rows) if batch.has_adapters else None
        return self.model.head(hidden[rows], adapters), inputs

    def _padded(self, batch: ForwardBatch, size: int, adapter: int = 0) -> ForwardBatch:
        """A graph reads the same arrays at each replay, so dummy batches get window slots too."""
        if self.model.window and batch.window_slots is None:
            batch = replace(batch, window_slots=batch.per_row[ROW_FIELDS.index("slots")])
        return batch.padded(size, adapter)

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, torch.cuda.Stream]:
        """Shared by all the graphs. torch's capture stream is on whichever GPU captured first."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def _hidden(self, batch: ForwardBatch, inputs: dict[str, Tensor]) -> Tensor:
        return self.model.hidden(device_batch(batch, inputs))
