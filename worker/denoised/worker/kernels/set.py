"""The operations that a model is built from. The defaults are the plain forms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from denoised.worker.kernels import attention, fp8, int8, plain, routing, scores
from denoised.worker.kernels.batch import Batch, Heads
from denoised.worker.kernels.experts import Experts, experts
from denoised.worker.kernels.fp8 import Scaled
from denoised.worker.kernels.plain import Activation, Linear
from denoised.worker.kernels.scores import Scores


class Replayable(partial[Any]):
    """A form that learns of its batch from tensors alone, so that a graph can replay it."""


@dataclass(frozen=True)
class Kernels:
    linear: Callable[[Tensor, Tensor | None], Linear] = plain.linear
    tied_linear: Callable[[Tensor, Tensor | None], Linear] = plain.linear  # makes no copy
    experts: Callable[[Tensor, Tensor, Activation], Experts] = experts
    fp8_linear: Callable[[Scaled, Tensor | None], Linear] = fp8.linear
    fp8_experts: Callable[[Scaled, Scaled, Activation], Experts] = fp8.experts
    int8_linear: Callable[[Tensor, Tensor | None], Linear] = int8.linear
    int8_experts: Callable[[Tensor, Tensor, Activation], Experts] = int8.experts
    route: Callable[[Tensor, int, bool, Tensor | None], tuple[Tensor, Tensor]] = routing.route
    blend: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], Tensor] = routing.blend
    norm: Callable[[Tensor, Tensor | None, float], Tensor] = plain.norm
    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = plain.add_norm
    gate: Callable[[Tensor, Activation], Tensor] = plain.gate
    attend: Callable[[Tensor, Heads, Tensor, Batch], Tensor] = attention.attend
    int16_attend: Callable[[Tensor, Heads, Tensor, Batch], Tensor] = attention.attend
    summarise: Callable[[Scores, bool], tuple[Tensor, Tensor, Tensor | None]] = scores.summarise
    probabilities: Callable[[Scores, Tensor], Tensor] = scores.probabilities
    floor: Callable[[Scores, Tensor, Tensor, Tensor], Tensor] = scores.floor

    @property
    def replayable(self) -> bool:
        """The layers' other operations always are."""
        return isinstance(self.attend, Replayable) and isinstance(self.experts, Replayable)
