"""LoRA for a model that transformers runs: hooks on its layers, and one adapter for each call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from denoised.worker.models import lora
from denoised.worker.models.peft import Adapter


class AdapterSwitch:
    def __init__(
        self,
        model: nn.Module,
        adapters: Sequence[Adapter],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._device = device
        self._chosen: Tensor | None = None
        for name, layer in model.named_modules():
            if type(layer) is nn.Linear:
                target = lora.Target(name, range(layer.out_features))
                if low_rank := lora.stack(adapters, [target], layer.in_features, device, dtype):
                    layer.register_forward_hook(partial(self._add, low_rank))
        lora.check_all_used(adapters)

    def choose(self, adapter: int) -> None:
        """A `Segment.adapter`, for the calls that follow."""
        self._chosen = torch.tensor([adapter], device=self._device) if adapter else None

    def _add(self, low_rank: lora.LowRank, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output if self._chosen is None else output + low_rank(inputs[0], self._chosen)
