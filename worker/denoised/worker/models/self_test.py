"""The self-tests that need a model: kernels at its own sizes on a GPU, fused layers on a CPU."""

import torch
from torch import Tensor

from denoised.worker.kernels.batch import FEW_QUERIES, PAGE
from denoised.worker.kernels.platform import Platform, run_self_test
from denoised.worker.kernels.self_test import HeadSizes, Inputs, Sizes, relative_error, whole_batch
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.layer import ALL_ROWS, Layer
from denoised.worker.models.partition import WHOLE, Partition
from denoised.worker.models.quantization import Quantization
from denoised.worker.models.weights import Weights

DEVICE = "cuda"  # the device type that is retested: a CPU runs the same code at any size


def retest_kernels(
    platform: Platform,
    network: Architecture,
    quantization: Quantization,
    partition: Partition = WHOLE,
) -> None:
    """Repeat the self-tests at the model's sizes, since Triton compiles anew for each size."""
    if platform.device.type != DEVICE:
        return
    heads = dict.fromkeys(
        HeadSizes(
            *map(len, partition.heads(layer)),
            *(layer.head_size, layer.rotary.dimensions // 2),
            normed=network.qk_norm,
            slides=layer.window is not None,
            values_from_keys=layer.values_from_keys,
        )
        for layer in network.layers
    )
    sizes = Sizes(
        heads=tuple(heads),
        prompts=(3, max(70, FEW_QUERIES // min(head.queries for head in heads))),
        hidden=network.hidden_size,
        expert_widths=tuple({layer.mixture.width for layer in network.layers if layer.mixture}),
        expert_rows=(3, 75, 300),  # one for each size of tile
        block=quantization.held_block,
    )
    platform.retest("attend", sizes)
    if sizes.block:  # only then, so that a fault in the block kernels cannot affect other models
        platform.retest("fp8_linear", sizes)
    if sizes.expert_widths:
        platform.retest("experts", sizes)
        if quantization.asked or quantization.stored:
            platform.retest("fp8_experts", sizes)


@torch.inference_mode()
def check_fused(layers: list[Layer], weights: Weights) -> None:
    """Compare one fused layer of each kind with its parts. If any differs, unfuse all layers."""

    def output(layer: Layer, rows: slice) -> Tensor:
        inputs = Inputs(weights.device, weights.dtype)
        x, delta = inputs.normal(2, PAGE, weights.network.hidden_size)
        cache = layer.attention.allocate_cache(PAGE, weights.device)
        x, added = layer(x, delta, cache, whole_batch(inputs, PAGE), rows)
        assert added is not None
        return torch.stack([x, added])

    def measure() -> float:
        errors = [relative_error(output(s, ALL_ROWS), output(s, slice(PAGE))) for s in samples]
        return float(torch.stack(errors).max())

    samples = {layer.fused.has_mlp: layer for layer in layers if layer.fused}.values()
    if samples and run_self_test("layer", "the fused layer", measure, weights.dtype).failure:
        for layer in layers:
            layer.fused = None
