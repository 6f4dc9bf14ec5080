"""A description of a network, in the terms of the one transformer that runs every decoder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's scaling of the RoPE frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Rotary:
    """The settings of RoPE."""

    theta: float
    dimensions: int  # RoPE covers only this many leading dimensions of a head
    share: float = 1.0  # the fraction of the pairs that rotate; the rest have frequency 0
    scaling: Llama3Scaling | None = None

    def frequencies(self) -> Tensor:
        """The inverse frequencies, as float32 [dimensions / 2] on the CPU."""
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
    """The settings of a mixture-of-experts MLP."""

    experts: int
    chosen: int  # experts for each token
    width: int  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True  # the chosen experts' weights sum to 1
    groups: int = 1  # with sigmoid scoring, experts are chosen from the best groups only
    chosen_groups: int = 1
    scale: float = 1.0  # multiplies the weights of sigmoid scoring
    shared_width: int = 0  # of a dense MLP that every token also passes through
    # With a `capacity`, the rows of each `window` of positions choose among that many experts.
    capacity: int | None = None
    window: int = 1


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one layer."""

    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary
    width: int  # the intermediate size of the dense MLP
    mixture: Mixture | None = None
    window: int | None = None
    values_from_keys: bool = False


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of a whole network, and how its checkpoint names the tensors."""

    vocab_size: int
    hidden_size: int
    context_length: int
    eps: float
    layers: tuple[LayerShape, ...]
    tied: bool = False  # the head shares the embedding table
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    fused_qkv: bool = False  # the checkpoint stores Q, K and V as one matrix
    gemma: bool = False  # DiffusionGemma's layers, embedding scale and self-conditioning
    logit_cap: float | None = None
    renames: tuple[tuple[str, str], ...] = ()  # from Llama's tensor names to the checkpoint's
    unused: tuple[str, ...] = ()  # regexes of stored tensors that we need not load

    @property
    def routing_window(self) -> int:
        """How many positions choose their experts together."""
        return max((layer.mixture.window for layer in self.layers if layer.mixture), default=1)

    def with_experts(self, mixture: Mixture, routed: Callable[[int], bool]) -> "Architecture":
        """Give `mixture` to each layer for whose index `routed` is true."""
        layers = [
            replace(layer, mixture=mixture) if routed(index) else layer
            for index, layer in enumerate(self.layers)
        ]
        return replace(self, layers=tuple(layers))
