"""LoRA: reading adapters in PEFT's format, and applying a different one to each row.

All adapters' A and B for one layer are stacked along the rank. A row passes through the whole
stack, and keeps only the ranks that belong to its own adapter. So the number of operator calls
does not depend on the number of adapters.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import DRAFTING, adapter_key
from denoised.worker.kernels.reference.fused import Fp8Input, Fp8Linear, Input, exact
from denoised.worker.kernels.reference.rowwise import Linear
from denoised.worker.models.checkpoint import Folder, Shards

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.weight")
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters", "arrow_config", "kasa_config"),
)
# Other initializations, such as PiSSA, change the base weights before training.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    """A LoRA adapter in PEFT's format. The model takes its tensors as it builds its layers."""

    def __init__(self, name: str, location: str, key: int | None = None) -> None:
        self.name, self.key = name, key or adapter_key(name)
        try:
            folder = Folder(location, None, _CONFIG)
            self._config = folder.read(_CONFIG)
            shards = Shards(folder.fetch([_WEIGHTS]))
        except LoadError as error:
            raise LoadError(f"The adapter {name} cannot be loaded. {error}") from error
        self._check_config()
        self._tensors: dict[tuple[str, str], Tensor] = {}
        for stored in shards.shapes:
            if not (found := _TENSOR.fullmatch(stored)):
                raise self.refusal(f"has the tensor {stored}, which is no linear layer's pair")
            self._tensors[found[1], found[2]] = shards.read(stored).clone()
        if not self._tensors:
            raise self.refusal("has no tensors")
        scales = {module: self._scale(module) for module in sorted(self.unused)}
        self.fingerprint = shards.fingerprint(json.dumps(scales))

    @property
    def unused(self) -> set[str]:
        """The modules whose tensors have not been taken."""
        return {module for module, _ in self._tensors}

    def take(self, module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
        """Remove and return a module's A, [rank, inputs], and B, [outputs, rank], if it has them.

        Both are float32, and the adapter's scale is folded into B.
        """
        down, up = halves = [self._tensors.pop((module, f"lora_{h}"), None) for h in "AB"]
        if down is None and up is None:
            return None
        rank = self._setting(module, "r", "rank_pattern")
        found = [None if half is None else tuple(half.shape) for half in halves]
        if down is None or up is None or found != [(rank, inputs), (outputs, rank)]:
            raise self.refusal(
                f"does not fit this model: {module} has A {found[0]} and B {found[1]}, "
                f"not {(rank, inputs)} and {(outputs, rank)}"
            )
        down, up = down.float(), up.float() * self._scale(module)
        # Adapters share a matmul, where one NaN would reach every job.
        if not (down.isfinite().all() and up.isfinite().all()):
            raise self.refusal(f"has NaN or infinity in {module}")
        return down, up

    def check_copy(self, module: str, weight: Tensor) -> None:
        """Check that the base weight, which PEFT saves with an adapted head, is the model's."""
        copy = self._tensors.pop((module, "base_layer"), None)
        if copy is not None and not torch.equal(copy.bfloat16(), weight.cpu().bfloat16()):
            raise self.refusal(f"replaces the weight of {module}, which is not implemented")

    def refusal(self, fault: str) -> LoadError:
        return LoadError(f"The adapter {self.name} {fault}.")

    def _check_config(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self.refusal(f"has peft_type {config.get('peft_type')!r}, not 'LORA'")
        refused = [key for key in _VARIANTS if config.get(key)]
        if config.get("init_lora_weights", True) not in _SUPPORTED_INITS:
            refused.append("init_lora_weights")
        if refused:
            raise self.refusal(f"sets {refused[0]} to {config[refused[0]]!r}: not implemented")

    def _scale(self, module: str) -> float:
        rank = self._setting(module, "r", "rank_pattern")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, module: str, key: str, exceptions: str) -> float:
        """A module's value for `key`, unless a pattern under `exceptions` overrides it."""
        try:
            patterns: dict[str, Any] = self._config.get(exceptions) or {}
            own = (v for name, v in patterns.items() if re.fullmatch(rf"(.*\.)?({name})", module))
            value = next(own, self._config.get(key))
        except (AttributeError, re.error) as error:
            raise self.refusal(f"has a bad {exceptions}: {error}") from error
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refusal(f"has {key} {value!r}, not a positive number")
        return value


def read_adapters(entries: Iterable[str], served_name: str) -> list[Adapter]:
    """Read the adapters that `--lora` names, each as NAME=PATH."""
    pairs = (entry.split("=", 1) for entry in entries)
    adapters = [Adapter(name, location) for name, location in pairs]
    for adapter in adapters:
        if adapter.name == served_name:
            raise adapter.refusal(
                "has the model's own name, so a gateway could not tell them apart"
            )
    return adapters


def find_drafting_adapter(folder: Folder, subfolder: str | None) -> Path | None:
    """The place of the checkpoint's own adapter for drafts, if it has one."""
    if subfolder is None:
        return None
    folder.fetch_optional([f"{subfolder}/{_CONFIG}", f"{subfolder}/{_WEIGHTS}"])
    return path if (path := folder.path / subfolder).is_dir() else None


def read_drafting_adapter(path: Path | None) -> list[Adapter]:
    return [] if path is None else [Adapter(path.name, str(path), DRAFTING)]


@dataclass(frozen=True)
class Target:
    """A module of the checkpoint, and where its outputs lie in a fused layer."""

    module: str
    outputs: range
    role: int = 0  # DiffusionGemma's encoder and decoder share a weight, but not its adapter


@dataclass(frozen=True)
class LowRank:
    """The stacked A (`downs`) and B (`ups`) of every adapter that changes one layer."""

    downs: Tensor  # [ranks, inputs]
    ups: Tensor  # [outputs, ranks]
    owners: Tensor  # [ranks]: the value in `Batch.adapters` that selects each rank
    bits: Tensor  # [ranks]: the bits of that value that count, as a draft can select two adapters

    def __call__(self, x: Tensor, adapters: Tensor) -> Tensor:
        """What to add to the layer's output, for `x` [rows, inputs] and `adapters` [rows]."""
        selected = (adapters[:, None] & self.bits) == self.owners
        own = torch.where(selected, F.linear(x, self.downs), 0)
        return F.linear(own, self.ups)

    def part(self, rows: Sequence[range], columns: range) -> "LowRank":
        """A copy for the part of the layer that has only these outputs and inputs."""
        ups = torch.cat([self.ups[own.start : own.stop] for own in rows])
        return replace(self, downs=self.downs[:, columns.start : columns.stop].clone(), ups=ups)


@dataclass(frozen=True)
class Projection:
    """A linear layer, and what the adapters add to it."""

    linear: Linear
    low_rank: LowRank | None

    @property
    def takes_fp8(self) -> bool:
        """Whether an `Fp8Input` saves it work."""
        return isinstance(self.linear, Fp8Linear)

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        if isinstance(x, Fp8Input) and isinstance(self.linear, Fp8Linear):
            output = self.linear(x)
        else:
            output = self.linear(exact(x))
        if adapters is None or self.low_rank is None:
            return output
        return output.add_(self.low_rank(exact(x), adapters))


def stack(
    adapters: Sequence[Adapter],
    targets: list[Target],
    inputs: int,
    device: torch.device,
    dtype: torch.dtype,
) -> LowRank | None:
    """Stack the adapters' matrices for these modules. Returns None if no adapter has any."""
    pairs = list(_pairs(adapters, targets, inputs))
    if not pairs:
        return None
    downs, ups, by_pair = zip(*pairs, strict=True)
    owners = torch.cat(by_pair).to(device)
    return LowRank(
        torch.cat(downs).to(device, dtype),
        torch.cat(ups, 1).to(device, dtype),
        owners,
        torch.where(owners == DRAFTING, DRAFTING, ~DRAFTING),
    )


def _pairs(
    adapters: Sequence[Adapter], targets: list[Target], inputs: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each A, its B padded to the fused layer's outputs, and the owner of each rank."""
    outputs = max(target.outputs.stop for target in targets)
    for adapter in adapters:
        for target in targets:
            if pair := adapter.take(target.module, len(target.outputs), inputs):
                down, up = pair
                padded = F.pad(up, (0, 0, target.outputs.start, outputs - target.outputs.stop))
                owner = adapter.key + target.role
                yield down, padded, torch.full((len(down),), owner)


def check_all_used(adapters: Sequence[Adapter], never_run: Iterable[str] = ()) -> None:
    """Refuse an adapter with tensors left over, except in modules that match `never_run`."""
    for adapter in adapters:
        left = sorted(m for m in adapter.unused if not any(re.search(p, m) for p in never_run))
        if left:
            raise adapter.refusal(
                f"changes {left[0]}, which this model lacks or cannot adapt. Attention, dense "
                "MLPs and the head can be adapted; embeddings, routers and routed experts cannot"
            )


class AdapterSwitch:
    """LoRA for a model that transformers runs: hooks on its layers, and one adapter a call."""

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
                target = Target(name, range(layer.out_features))
                if low_rank := stack(adapters, [target], layer.in_features, device, dtype):
                    layer.register_forward_hook(partial(self._add, low_rank))
        check_all_used(adapters)

    def choose(self, adapter: int) -> None:
        """Use this `Segment.adapter` for the calls that follow."""
        self._chosen = torch.tensor([adapter], device=self._device) if adapter else None

    def _add(self, low_rank: LowRank, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output if self._chosen is None else output + low_rank(inputs[0], self._chosen)
