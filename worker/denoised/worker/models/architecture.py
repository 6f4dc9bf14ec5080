"""The options of our one transformer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Rotary:
    theta: float
    dimensions: int  # the leading dimensions of a head, which rotate as if they were all of it
    share: float = 1.0  # of the pairs; the rest stand still
    scaling: Llama3Scaling | None = None

    def frequencies(self) -> Tensor:
        steps = torch.arange(0, self.dimensions, 2, dtype=torch.float32, device="cpu")
        frequencies: Tensor = 1.0 / self.theta ** (steps / self.dimensions)
        frequencies[int(self.share * len(steps)) :] = 0
        if (by := self.scaling) is None:
            return frequencies
        turns = by.original_context * frequencies / (2 * math.pi)
        kept = (turns - by.low_freq_factor) / (by.high_freq_factor - by.low_freq_factor)
        return torch.lerp(frequencies / by.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    width: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    shared_width: int = 0


@dataclass(frozen=True)
class LayerShape:
    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary
    width: int  # of the dense MLP
    mixture: Mixture | None = None
    window: int | None = None
    values_from_keys: bool = False


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    context_length: int
    eps: float
    layers: tuple[LayerShape, ...]
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    fused_qkv: bool = False  # in the checkpoint
    gemma: bool = False  # DiffusionGemma's layers, embedding scale and self-conditioning
    logit_cap: float | None = None
    renames: tuple[tuple[str, str], ...] = ()  # from Llama's tensor names to the checkpoint's
    unused: tuple[str, ...] = ()  # patterns of tensors that are rightly left out

    def with_experts(self, mixture: Mixture, routed: Callable[[int], bool]) -> "Architecture":
        layers = [
            replace(layer, mixture=mixture) if routed(index) else layer
            for index, layer in enumerate(self.layers)
        ]
        return replace(self, layers=tuple(layers))
