"""Checking the GPU kernels again at a model's own sizes, for which they compile differently."""

from denoised.worker.kernels.backend import Backend
from denoised.worker.kernels.batch import FEW_QUERIES
from denoised.worker.kernels.probes import HeadSizes, Sizes
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.quantization import Quantization


def recheck_kernels(backend: Backend, network: Architecture, quantization: Quantization) -> None:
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
    )
    backend.recheck("attend", sizes)
    if sizes.expert_widths:
        backend.recheck("experts", sizes)
        if quantization.asked or quantization.stored:
            backend.recheck("fp8_experts", sizes)
