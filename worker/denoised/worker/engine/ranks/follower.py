"""What a rank other than 0 does for each of rank 0's calls."""

from functools import partial

import torch

from denoised.worker.engine.load import prepare_platform, refusing_too_large
from denoised.worker.engine.memory import keep_freed_memory, pool_bytes, unless_out_of_memory
from denoised.worker.engine.model_runner import device_batch, upload
from denoised.worker.engine.ranks.group import Group
from denoised.worker.engine.ranks.messages import (
    Allocate,
    Call,
    Connect,
    Forward,
    LoadLayers,
    MeasurePool,
)
from denoised.worker.kernels.platform import autotune
from denoised.worker.models.checkpoint import Shards
from denoised.worker.models.lora import read_adapters, read_drafting_adapter
from denoised.worker.models.self_test import prepare_int4, retest_kernels
from denoised.worker.models.transformer import LayerStack
from denoised.worker.models.weights import Weights


class Follower:
    layers: LayerStack

    def __init__(self, group: Group, timeout_s: float) -> None:
        self._group, self._timeout_s = group, timeout_s

    def answer(self, call: Call) -> object:
        """Raises LoadError or GroupError."""
        group = self._group
        match call:
            case Forward(batch, rows):
                sizes = self.layers.reductions(batch.rows, len(rows))
                work = partial(self._forward, call)
                return group.run_pass(work, sizes, self.layers.dtype) is not None
            case LoadLayers():
                return self._load(call)
            case Connect(path):
                group.connect(path, self._timeout_s)
                return None
            case MeasurePool(share, step_bytes):
                return pool_bytes(group.device, share, step_bytes) // group.sharers
            case Allocate():
                return unless_out_of_memory(partial(self._allocate, call)) is not None

    def _load(self, call: LoadLayers) -> dict[str, bytes]:
        options, network, partition = call.options, call.network, self._group.partition
        platform = prepare_platform(options, str(self._group.device))
        source = Shards(call.weights) if isinstance(call.weights, list) else call.weights
        with refusing_too_large(options, platform):
            retest_kernels(platform, network, call.quantization, partition)
            prepare_int4(platform, network, call.quantization)
            weights = Weights(
                *(source, network, platform.kernels, platform.device, platform.dtype),
                call.quantization.for_platform(platform),
                read_adapters(options.lora, "") + read_drafting_adapter(call.drafting_adapter),
                partition,
            )
            self.layers = LayerStack(weights)
        weights.check_all_used()
        autotune(platform, call.block_size, options.autotune_s)
        if platform.device.type == "cpu":
            keep_freed_memory()
        return source.digests if isinstance(source, Shards) else {}

    def _allocate(self, call: Allocate) -> bool:
        self.layers.allocate(*call.sizes)
        return True

    @torch.inference_mode()
    def _forward(self, call: Forward) -> bool:
        batch, layers, device = call.batch, self.layers, self._group.device
        inputs = upload(batch.model_arrays() | {"rows": call.rows}, device)
        x = torch.zeros(batch.rows, layers.hidden_size, dtype=layers.dtype, device=device)
        layers.run_layers(x, device_batch(batch, inputs), inputs["rows"])
        return True
