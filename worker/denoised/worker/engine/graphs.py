"""The runner for CUDA: batches padded to a few sizes, in static buffers, replayed as graphs."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.decoding.decide import Decider
from denoised.worker.engine.layout import Layout, lay_out
from denoised.worker.engine.runner import Runner, batch_of
from denoised.worker.engine.staging import Staging, staged_bytes
from denoised.worker.models.transformer import Transformer

# Beyond the last, a pass is long enough to hide the cost of launching its kernels one by one.
SIZES = (8, 16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1024)
_STAGING_BYTES = 16 << 20

Replay = Callable[[], Tensor]


class GraphRunner(Runner):
    """The head and the decisions are launched while the graph runs, so they need no padding."""

    model: Transformer

    def __init__(self, model: Transformer, decider: Decider, device: torch.device) -> None:
        super().__init__(model, decider, device)
        self.replays: dict[int, Replay] = {}
        self._staging = Staging(_STAGING_BYTES, device)

    @torch.inference_mode()
    def capture(self, max_rows: int) -> None:
        """The KV pool must be in place: a graph holds on to its address."""
        pool = torch.cuda.graph_pool_handle()
        needed = [
            size for size, before in zip(SIZES, (0, *SIZES), strict=False) if before < max_rows
        ]
        for size in reversed(needed):  # the smaller ones then fit in the largest one's memory
            layout = lay_out([]).padded(size)
            inputs = self._staging.views(layout.arrays, self._staging.upload(layout.arrays))
            self.model.hidden(batch_of(layout, inputs))  # compiles, which a capture cannot
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                hidden = self.model.hidden(batch_of(layout, inputs))
            self.replays[size] = _replay(graph, hidden)

    def forward(
        self, layout: Layout, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        size = next((size for size in SIZES if size >= layout.rows), -(-layout.rows // 8) * 8)
        layout = layout.padded(size)
        everything = layout.arrays | arrays
        staging, replay = self._staging, self.replays.get(size)
        if (needed := staged_bytes(everything)) > staging.size:
            staging, replay = Staging(needed, self.device), None
        places = staging.upload(everything)
        if replay is None:
            inputs = staging.views(everything, places)
            return self.model.logits(batch_of(layout, inputs), inputs["rows"]), inputs
        hidden = replay()
        inputs = staging.views(arrays, places)
        return self.model.head(hidden[inputs["rows"]]), inputs


def _replay(graph: torch.cuda.CUDAGraph, output: Tensor) -> Replay:
    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
