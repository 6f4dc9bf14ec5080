"""The self-tests that need a model: kernels at its own sizes on a GPU, fused layers on a CPU."""

from dataclasses import replace

import torch
from torch import Tensor

from denoised.runtime.logs import logger
from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import FEW_QUERIES, PAGE
from denoised.worker.kernels.platform import Platform, quantize_to_int4, run_self_test, use_int4
from denoised.worker.kernels.self_test import HeadSizes, Inputs, Sizes, relative_error, whole_batch
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.layer import ALL_ROWS, Layer
from denoised.worker.models.partition import WHOLE, Partition
from denoised.worker.models.quantization import Quantization
from denoised.worker.models.weights import Weights

DEVICE = "cuda"  # the device type that is retested: a CPU runs the same code at any size
_TILE_ROWS = (3, 75, 300)  # one for each size of tile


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
            queries=len(partition.heads(layer)[0]),
            keys=len(partition.heads(layer)[1]),
            size=layer.head_size,
            pairs=layer.rotary.dimensions // 2,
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
        width=len(partition.columns(max(layer.width for layer in network.layers))) or 1,
        expert_widths=_expert_widths(network),
        expert_rows=_TILE_ROWS,
        block=quantization.held_block,
    )
    platform.retest("attend", sizes)
    for operation in ("gate", "branch", "blend_norm") if network.gemma else ("gate", "add_norm"):
        platform.retest(operation, sizes)
        if quantization.asked or quantization.stored:
            platform.retest(f"fp8_{operation}", sizes)
    if network.gemma:
        platform.retest("expectation", replace(sizes, canvas_rows=max(_TILE_ROWS)))
    if sizes.block:  # only then, so that a fault in the block kernels cannot affect other models
        platform.retest("fp8_linear", sizes)
    if sizes.expert_widths:
        platform.retest("experts", sizes)
        if quantization.asked or quantization.stored:
            platform.retest("fp8_experts", sizes)


def _expert_widths(network: Architecture) -> tuple[int, ...]:
    return tuple({layer.mixture.width for layer in network.layers if layer.mixture})


def prepare_int4(
    platform: Platform, network: Architecture | None, quantization: Quantization
) -> None:
    """After `retest_kernels`, self-test and use any 4-bit kernels that the model needs.

    Raises LoadError if `--quantize int4` cannot run. A masked LM has no `network`.
    """
    if not quantization.int4_schemes:
        return
    sizes = Sizes(int4_schemes=quantization.int4_schemes)
    widths = _expert_widths(network) if network else ()
    if network and platform.device.type == DEVICE:
        sizes = replace(sizes, hidden=network.hidden_size, expert_rows=_TILE_ROWS)
    elif widths:
        widths = sizes.expert_widths
    sizes = replace(sizes, expert_widths=widths)
    untuned = use_int4(platform, sizes, rounds_inputs=quantization.rounds_inputs)
    if untuned and quantization.to_int4:
        failure = platform.checks[untuned[0]].failure
        raise LoadError(
            f"--quantize int4 cannot be used, as a kernel failed its check: {failure}."
            if failure
            else "--quantize int4 needs CUDA, or x86 with AVX2 and a C compiler."
        )
    if untuned:
        logger().warning("4-bit weights will run on slow reference kernels", operations=untuned)
    if quantization.to_int4:
        quantize_to_int4(platform)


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
