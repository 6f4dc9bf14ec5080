"""Checking the GPU kernels again at a model's own sizes, for which they compile differently."""

from denoised.worker.kernels.backend import Backend
from denoised.worker.kernels.batch import FEW_QUERIES
from denoised.worker.kernels.probes import HeadSizes, Sizes
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.quantization import Quantization

DEVICE = "cuda"  # the CPU's kernels are the same code at any size


def recheck_kernels(backend: Backend, network: Architecture, quantization: Quantization) -> None:
    if backend.device.type != DEVICE:
        return
    heads = dict.fromkeys(
        HeadSizes(
            *(layer.heads, layer.key_heads, layer.head_size, layer.rotary.dimensions // 2),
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
    backend.recheck("attend", sizes)
    if sizes.block:  # no other model launches these kernels, so none is put at risk by them
        backend.recheck("fp8_linear", sizes)
    if sizes.expert_widths:
        backend.recheck("experts", sizes)
        if quantization.asked or quantization.stored:
            backend.recheck("fp8_experts", sizes)
