"""The runner for CUDA: batches padded to a few sizes, in static buffers, replayed as graphs.

A step is two graphs, one after the other: the layers, and then the head with the sampler. They are
apart because a pass's rows and its rows of logits vary independently.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch, build_batch
from denoised.worker.engine.model_runner import (
    LazyLogits,
    ModelRunner,
    PendingOutput,
    device_batch,
)
from denoised.worker.models.transformer import Transformer
from denoised.worker.sampling.metadata import SamplingMetadata
from denoised.worker.sampling.sampler import Sampler

_ALIGNMENT = 16
_TYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}
_STAGING_BYTES = 16 << 20
# In rows. A large pass takes time in proportion to its rows, so its padding must be a small share.
GRAPH_SIZES = (8, 16, 32, 64, 128, 192, 256, 320, *range(384, 2048, 128), *range(2048, 4097, 256))
_WIDEST = 64  # positions of one `Candidates` in a graph, unless the model's block has more

Replay = Callable[[], Tensor]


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


@dataclass(frozen=True)
class SamplerGraph:
    """The head, the sampler and any self-conditioning, for one size and one kind of sampling."""

    blank: SamplingMetadata  # it has the graph's flags and shapes, and only padding
    inputs: dict[str, Tensor]  # where the graph reads its arrays
    replay: Replay  # returns `SamplerOutput.packed`


class CudaGraphRunner(ModelRunner):
    """If no graph can sample a batch, the head and the sampler are launched while the layers run.

    All graphs share one memory pool, and none keeps its activations or its logits.
    """

    model: Transformer
    hidden: Tensor  # [rows, hidden]: the layers' graphs write it, and the head reads it
    _sampler_staging: StagingBuffer

    def __init__(self, model: Transformer, sampler: Sampler, device: torch.device) -> None:
        super().__init__(model, sampler, device)
        # The layers' graphs: by size, whether with LoRA, and whether of the drafter.
        self.replays: dict[tuple[int, bool, bool], Replay] = {}
        self.sampler_graphs: dict[int, list[SamplerGraph]] = {}  # by size, the cheapest first
        # Freeing one graph can free the cuBLAS workspace of the rest (pytorch/pytorch#193402).
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._logit_sizes: list[int] = []
        self._staging = StagingBuffer(_STAGING_BYTES, device)

    @torch.inference_mode()
    def capture(self, max_rows: int) -> None:
        """Record the layers' graphs. Allocate the KV pool first, as graphs keep its address."""
        model, needed = self.model, [size for size in GRAPH_SIZES if size <= graph_size(max_rows)]
        self.hidden = torch.zeros(
            needed[-1], model.hidden_size, device=self.device, dtype=model.dtype
        )
        kinds = [(True, False)] if model.has_adapters else []
        kinds += [(False, False), (False, True)] if model.has_drafter else [(False, False)]
        # The largest comes first: the others then fit in its memory.
        for size, (has_adapters, drafter) in product(reversed(needed), kinds):
            empty = replace(build_batch([], model.vocab_size), drafter=drafter)
            batch = self._padded(empty, size, int(has_adapters))
            offsets = self._staging.upload(arrays := batch.model_arrays())
            inputs = self._staging.views(arrays, offsets)
            inputs["pages"] = self._staging.tail(offsets["pages"].start)
            replay = self.record(partial(self._hidden, batch, inputs))
            self.replays[size, has_adapters, drafter] = replay

    @torch.inference_mode()
    def capture_sampler(self, kinds: list[SamplingMetadata], max_rows: int, block: int) -> None:
        """After `capture`, record the sampler's graphs for these examples, the cheapest first."""
        # A model with self-conditioning decides whole blocks.
        least = block if self.model.conditioning else 1
        sizes = [n for n in (*GRAPH_SIZES, max_rows // least * least) if n % least == 0]
        self._logit_sizes = sorted({size for size in sizes if 0 < size <= max_rows})
        blanks = []
        for size, kind in product(self._logit_sizes, kinds):
            width = min(size, max(block, _WIDEST))
            # Long blocks are few. Room for one a row would grow with the square of the size.
            blank = kind.blank(size, (min(size // least, size * _WIDEST // width), width))
            if self.model.conditioning:
                blank.arrays["conditioning_rows"] = np.full(size, self.model.conditioning.spare_row)
            blanks.append((size, blank))
        needed = max(_staged_bytes(blank.arrays) for _, blank in blanks)
        self._sampler_staging = staging = StagingBuffer(needed, self.device)
        self.sampler_graphs = {size: [] for size in self._logit_sizes}
        for size, blank in reversed(blanks):
            inputs = staging.views(blank.arrays, staging.upload(blank.arrays))
            replay = self.record(partial(self._decisions, blank, inputs))
            self.sampler_graphs[size].insert(0, SamplerGraph(blank, inputs, replay))

    def record(self, work: Replay) -> Replay:
        work()  # Triton compiles, which it cannot do during a capture
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with _capturing(graph, *self._pool_and_stream):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def free_graphs(self) -> None:
        self.replays, self.sampler_graphs, self._graphs = {}, {}, []

    def run(self, batch: ForwardBatch) -> PendingOutput:
        try:
            return self._run(batch)
        except Exception:
            # Nobody will wait for this pass, and the next one overwrites the pinned buffers.
            if torch.cuda.is_initialized():
                torch.cuda.synchronize(self.device)
            raise

    def _run(self, batch: ForwardBatch) -> PendingOutput:
        if graph := self.sampler_graph(batch):
            padded, layers = self._layers_graph(batch)
            arrays = padded.model_arrays()
            if layers and _staged_bytes(arrays) <= self._staging.size:
                with torch.inference_mode(), self._on_device:
                    self._staging.upload(arrays)
                    layers()
                    return self.replay_sampler(graph, batch)
        return super().run(batch)

    def sampler_graph(self, batch: ForwardBatch) -> SamplerGraph | None:
        """The cheapest graph that can sample this batch."""
        if (sampling := batch.sampling) is None:
            return None
        if batch.has_adapters and self.model.head.low_rank:
            return None
        for graph in self.sampler_graphs.get(self._logit_rows(sampling), ()):
            if graph.blank.covers(sampling):
                return graph
        return None

    def replay_sampler(self, graph: SamplerGraph, batch: ForwardBatch) -> PendingOutput:
        """Sample from `hidden`. The layers' graph is still running while this pads the arrays."""
        assert batch.sampling is not None
        padded = graph.blank.filled(batch.sampling.ranges, batch.sampling_arrays())
        self._sampler_staging.upload(padded.arrays)
        # The same matmul on the same input gives the graph's own logits, should a redraw need them.
        logits = LazyLogits(cache(partial(self._logits, graph.inputs["rows"])))
        return PendingOutput(graph.replay(), logits, padded)

    def forward(
        self, batch: ForwardBatch, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch, replay = self._layers_graph(batch)
        count = len(arrays["rows"])
        if replay and batch.sampling:
            # As in a graph. A matmul's rounding can depend on its size, and a job's tokens should
            # not change because another job's settings have kept the sampler out of its graph.
            spare = np.zeros(self._logit_rows(batch.sampling) - count, np.int64)
            arrays = arrays | {"rows": np.concatenate([arrays["rows"], spare])}
        everything, staging = batch.model_arrays() | arrays, self._staging
        if (needed := _staged_bytes(everything)) > staging.size:
            staging, replay = StagingBuffer(needed, self.device), None
        offsets = staging.upload(everything)
        if replay is None:
            inputs = staging.views(everything, offsets)
            return self.model.logits(device_batch(batch, inputs), inputs["rows"][:count]), inputs
        hidden = replay()
        inputs = staging.views(everything if batch.has_adapters else arrays, offsets)
        rows = inputs["rows"]
        adapters = device_batch(batch, inputs).adapters_at(rows) if batch.has_adapters else None
        return self.model.head(hidden[rows], adapters)[:count], inputs

    def _layers_graph(self, batch: ForwardBatch) -> tuple[ForwardBatch, Replay | None]:
        """The padded batch, and its graph if it has one. A graph reads token ids, not images."""
        size = graph_size(batch.rows)
        replay = self.replays.get((size, batch.has_adapters, batch.drafter))
        if replay and batch.rows <= size and not batch.images:
            return self._padded(batch, size), replay
        return self._padded(batch, -(-batch.rows // 8) * 8), None

    def _logit_rows(self, sampling: SamplingMetadata) -> int:
        """How many rows pass through the head, with their padding."""
        rows, sizes = len(sampling.arrays["rows"]), self._logit_sizes
        return sizes[bisect_left(sizes, rows)] if sizes and rows <= sizes[-1] else rows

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
        return self.hidden[: batch.rows].copy_(self.model.hidden(device_batch(batch, inputs)))

    def _logits(self, rows: Tensor) -> Tensor:
        with torch.inference_mode(), self._on_device:
            return self.model.head(self.hidden[rows], None)

    def _decisions(self, blank: SamplingMetadata, inputs: dict[str, Tensor]) -> Tensor:
        logits = self.model.head(self.hidden[inputs["rows"]], None)
        return self.sample(logits, blank, inputs).packed


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """`torch.cuda.graph`, after whose failure the process can go on without that graph."""
    collects = gc.isenabled()
    gc.disable()  # freeing another engine's graph would spoil the capture
    try:
        # If the capture fails, torch leaves its stream current.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            yield
    except RuntimeError as error:
        # And before pytorch/pytorch#180395, its allocator never empties its cache again.
        with suppress(RuntimeError):  # if torch has done this itself
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        raise error.__context__ or error from None  # torch's error hides the call that failed
    finally:
        if collects:
            gc.enable()


def graph_size(rows: int) -> int:
    """The smallest size that holds these rows, or else the largest."""
    return GRAPH_SIZES[bisect_left(GRAPH_SIZES, min(rows, GRAPH_SIZES[-1]))]


def _staged_bytes(arrays: dict[str, NDArray[Any]]) -> int:
    return sum([array.nbytes + _ALIGNMENT for array in arrays.values()])
