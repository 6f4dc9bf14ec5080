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

    def scale(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = self.original_context * frequencies / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True)
class YarnScaling:
    """YaRN: fast pairs keep their frequency, and slow ones have it divided by `factor`."""

    factor: float
    original_context: int
    beta_fast: float  # a pair is fast if it turns this often within the original context
    beta_slow: float
    truncate: bool  # the ramp between fast and slow starts and ends on whole pairs

    def scale(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_context / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = (torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)
        return torch.lerp(frequencies, frequencies / self.factor, slowed.clamp(0, 1))


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's scale of a query, which grows with its position."""

    beta: float
    original_context: int  # the scale is 1 before this position

    def at(self, positions: Tensor) -> Tensor:
        return 1 + self.beta * (positions // self.original_context).log1p()


@dataclass(frozen=True)
class Rotary:
    """The settings of RoPE."""

    theta: float
    dimensions: int  # RoPE covers only this many leading dimensions of a head
    share: float = 1.0  # the fraction of the pairs that rotate; the rest have frequency 0
    scaling: Llama3Scaling | YarnScaling | None = None
    amplitude: float = 1.0  # multiplies the cosines and the sines

    @property
    def stretched_context(self) -> int:
        """The positions that YaRN reaches, or 0. Qwen's configs do not count them."""
        by = self.scaling
        return int(by.factor * by.original_context) if isinstance(by, YarnScaling) else 0

    def frequencies(self) -> Tensor:
        """The inverse frequencies, as float32 [dimensions / 2] on the CPU."""
        steps = torch.arange(0, self.dimensions, 2, dtype=torch.float32, device="cpu")
        frequencies: Tensor = 1.0 / self.theta ** (steps / self.dimensions)
        frequencies[int(self.share * len(steps)) :] = 0
        return self.scaling.scale(frequencies, self.theta) if self.scaling else frequencies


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
    query_scaling: QueryScaling | None = None  # applied before any `qk_norm`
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
