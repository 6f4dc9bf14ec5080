"""Building layers from a checkpoint's tensors, in the model's dtype, in FP8 or in 4 bits.

Tensors are asked for by Llama's names. `parts` maps the modules that are fused into one layer, such
as Q, K and V, to their numbers of outputs.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import int4
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.fp8 import FP8, Fp8Tensor, quantize
from denoised.worker.kernels.reference.rowwise import Activation, Linear, StoredWeight
from denoised.worker.models import lora
from denoised.worker.models.architecture import Architecture, Mixture
from denoised.worker.models.checkpoint import Source
from denoised.worker.models.int4 import UNUSED, is_int4, read_int4
from denoised.worker.models.lora import Adapter, Projection
from denoised.worker.models.quantization import Quantization

# A tied head that is more than this fraction of the weights is not packed, as packing copies it.
LARGEST_COPY = 0.15
_FLOAT_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_FP8_MULTIPLE = 16  # the tensor cores need both dimensions to be multiples of this
_EXPERTS_AT_ONCE = 16


class Weights:
    """A checkpoint's tensors, and everything else that a layer needs to be built."""

    def __init__(
        self,
        source: Source,
        network: Architecture,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization,
        adapters: list[Adapter],
    ) -> None:
        self.quantization, self.adapters = quantization, adapters
        self.network, self.kernels, self.device, self.dtype = network, kernels, device, dtype
        self._source = source
        self._unread = set(source.shapes)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Read a tensor, and copy it to the device in `dtype` or the model's dtype."""
        return self.read(name, *shape).to(self.device, dtype or self.dtype, copy=True)

    def join(self, parts: dict[str, int]) -> Tensor:
        """Take these vectors, given with their lengths, and concatenate them."""
        return torch.cat([self.take(name, length) for name, length in parts.items()])

    def shape(self, name: str) -> tuple[int, ...] | None:
        """A tensor's stored shape, or None if the checkpoint lacks it."""
        return self._source.shapes.get(self._stored_name(name))

    def read(
        self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = _FLOAT_TYPES
    ) -> Tensor:
        """Check a tensor's shape and dtype, and return it as stored. It may be a file's view."""
        stored = self._stored_name(name)
        found = self._source.shapes.get(stored)
        if found is None:
            raise LoadError(f"The checkpoint lacks the tensor {stored}.")
        if found != shape:
            raise LoadError(f"The tensor {stored} has shape {found}; config.json implies {shape}.")
        self._unread.discard(stored)
        tensor = self._source.read(stored)
        if tensor.dtype not in dtypes:
            raise LoadError(f"The tensor {stored} is {tensor.dtype}, which is not implemented.")
        return tensor

    def low_rank(self, parts: dict[str, int], inputs: int) -> lora.LowRank | None:
        """Stack what the LoRA adapters add to the layer that fuses these parts."""
        targets, start = [], 0
        for name, rows in parts.items():
            outputs = range(start, start := start + rows)
            targets.append(lora.Target(self._stored_name(name), outputs, int(self.network.gemma)))
            if self.network.gemma and name.startswith("model.layers"):
                twin = name.replace("model.layers", "encoder.layers")
                targets.append(lora.Target(self._stored_name(twin), outputs))
        return lora.stack(self.adapters, targets, inputs, self.device, self.dtype)

    def share(self, name: str) -> float:
        """The fraction of the checkpoint's values that this tensor holds."""
        shapes = self._source.shapes
        return math.prod(shapes[self._stored_name(name)]) / sum(map(math.prod, shapes.values()))

    def skip(self, name: str) -> None:
        """Let the checkpoint have this tensor, although it is not read."""
        self._unread.discard(self._stored_name(name))

    def check_all_used(self) -> None:
        """Refuse a tensor that is left over, since it implies an option that we would ignore."""
        unused = self.network.unused + ((UNUSED,) if self.quantization.int4 else ())
        left = sorted(n for n in self._unread if not any(re.search(p, n) for p in unused))
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint has the tensor {left[0]}{more}, which nothing uses.")
        lora.check_all_used(self.adapters, never_run=(r"\.(vision_tower|embed_vision)\.",))

    def _stored_name(self, name: str) -> str:
        for ours, theirs in self.network.renames:
            name = name.replace(ours, theirs)
        return name


def load_linear(
    weights: Weights, parts: dict[str, int], inputs: int, bias: bool = False
) -> Projection:
    """Build one linear layer that fuses all the `parts`, with its LoRA adapters."""
    biases = weights.join({f"{name}.bias": n for name, n in parts.items()}) if bias else None
    return Projection(build_linear(weights, parts, inputs, biases), weights.low_rank(parts, inputs))


def build_linear(
    weights: Weights, parts: dict[str, int], inputs: int, biases: Tensor | None
) -> Linear:
    """Build the layer alone. Parts in unlike formats are multiplied apart, so none is widened."""
    if (joined := _concatenate_int4(weights, parts, inputs)) is not None:
        return weights.kernels.int4_linear(joined, biases)
    if any(is_int4(weights, name) for name in parts):
        own = [None] * len(parts) if biases is None else biases.split([*parts.values()])
        layers = [
            build_linear(weights, {name: rows}, inputs, bias)
            for (name, rows), bias in zip(parts.items(), own, strict=True)
        ]
        return lambda x: torch.cat([layer(x) for layer in layers], -1)
    if _wants_fp8(weights, parts, inputs):
        return weights.kernels.fp8_linear(_concatenate_fp8(weights, parts, inputs), biases)
    stored = _read_all(weights, parts, inputs, sum(parts.values()))
    linear: Linear = build_layer(weights, "linear", [stored], biases)
    return linear


def load_experts(weights: Weights, name: str, mixture: Mixture, activation: Activation) -> Experts:
    """Build a layer's experts. They may be stored as matrices of their own, or as two stacks."""
    hidden, count, width = weights.network.hidden_size, mixture.experts, mixture.width
    gate_ups = {f"{name}.{e}.{half}_proj": width for e in range(count) for half in ("gate", "up")}
    downs = {f"{name}.{e}.down_proj": hidden for e in range(count)}
    if any(is_int4(weights, module) for module in gate_ups | downs):
        ups = _concatenate_int4(weights, gate_ups, hidden)
        outs = _concatenate_int4(weights, downs, width)
        if ups is None or outs is None:
            raise LoadError(f"The matrices of {name} are not all stored in the same format.")
        return weights.kernels.int4_experts(ups.stacked(count), outs.stacked(count), activation)
    fp8 = _wants_fp8(weights, gate_ups, hidden) and _wants_fp8(weights, downs, width)
    if weights.shape(f"{name}.gate_up_proj") is not None:
        gate_up = read_stored(weights, f"{name}.gate_up_proj", count, 2 * width, hidden)
        down = read_stored(weights, f"{name}.down_proj", count, hidden, width)
        if fp8:
            first, second = _quantize_stack(weights, gate_up), _quantize_stack(weights, down)
            return weights.kernels.fp8_experts(first, second, activation)
    elif fp8:
        first, second = (
            _concatenate_fp8(weights, gate_ups, hidden),
            _concatenate_fp8(weights, downs, width),
        )
        return weights.kernels.fp8_experts(first.stacked(count), second.stacked(count), activation)
    else:
        gate_up = _read_all(weights, gate_ups, hidden, count, 2 * width)
        down = _read_all(weights, downs, width, count, hidden)
    experts: Experts = build_layer(weights, "experts", [gate_up, down], activation)
    return experts


def read_stored(weights: Weights, name: str, *shape: int) -> StoredWeight:
    return StoredWeight([weights.read(name, *shape)], shape, weights.dtype)


def build_layer(weights: Weights, operation: str, stored: list[StoredWeight], last: object) -> Any:
    """Build a `Linear` or `Experts`. `last` is the operation's bias or activation.

    A backend that packs weights reads them straight from the checkpoint. Others get a copy.
    """
    backend = weights.kernels.backend(operation)
    given = stored if backend.packs_weights else [_concatenate(weights, each) for each in stored]
    return backend.run(*given, last)


def _wants_fp8(weights: Weights, parts: dict[str, int], inputs: int) -> bool:
    policy = weights.quantization
    if not policy.native or any(size % _FP8_MULTIPLE for size in (inputs, *parts.values())):
        return False
    return policy.asked or all(_scale_name(weights, name) for name in parts)


def _read_all(weights: Weights, parts: dict[str, int], inputs: int, *outputs: int) -> StoredWeight:
    matrices = [
        _dequantized(weights, _read(weights, name, rows, inputs)) for name, rows in parts.items()
    ]
    return StoredWeight(matrices, (*outputs, inputs), weights.dtype)


def _concatenate(weights: Weights, stored: StoredWeight) -> Tensor:
    """Copy the parts into one tensor, on the device and in the model's dtype."""
    fused = torch.empty(stored.shape, device=weights.device, dtype=weights.dtype)
    places = fused.view(-1).split([part.numel() for part in stored.parts])
    for part, place in zip(stored.parts, places, strict=True):
        place.view(part.shape).copy_(part)
    return fused


def _quantize_stack(weights: Weights, stored: StoredWeight) -> Fp8Tensor:
    """Quantize a few experts at a time, since quantizing takes several times their memory."""
    values = torch.empty(stored.shape, device=weights.device, dtype=FP8)
    scales = torch.empty(*stored.shape[:2], 1, device=weights.device)
    for first in range(0, len(values), _EXPERTS_AT_ONCE):
        some = slice(first, first + _EXPERTS_AT_ONCE)
        rounded = quantize(stored.parts[0][some].to(weights.device, weights.dtype))
        values[some], scales[some] = rounded.values, rounded.scales
    return Fp8Tensor(values, scales)


def _concatenate_int4(
    weights: Weights, parts: dict[str, int], inputs: int
) -> int4.Int4Tensor | None:
    """Join the parts into one 4-bit matrix. Returns None unless all are in one 4-bit scheme."""
    if not all(is_int4(weights, name) for name in parts):
        return None
    matrices = [read_int4(weights, name, rows, inputs) for name, rows in parts.items()]
    return int4.join(matrices, weights.device) if int4.can_join(matrices) else None


def _concatenate_fp8(weights: Weights, parts: dict[str, int], inputs: int) -> Fp8Tensor:
    """Join the parts into one FP8 matrix, quantizing any that is not stored in the right way."""
    values = torch.empty(sum(parts.values()), inputs, device=weights.device, dtype=FP8)
    block, scales = weights.quantization.held_block, []
    # A part may end inside a stored block, so blocks are cut to a height that divides every part.
    stored_height = block[0] if block else 1
    height = math.gcd(stored_height, *parts.values())
    for name, place in zip(parts, values.split([*parts.values()]), strict=True):
        part = _read(weights, name, len(place), inputs)
        if not isinstance(part, Fp8Tensor) or part.block != block:
            part = quantize(
                (part.dequantize() if isinstance(part, Fp8Tensor) else part).to(weights.device)
            )
        place.copy_(part.values)
        bands = torch.arange(0, len(place), height, device=weights.device)
        scales.append(part.scales[bands // stored_height])
    return Fp8Tensor(values, torch.cat(scales), block and (height, block[1]))


def _dequantized(weights: Weights, matrix: Tensor | Fp8Tensor) -> Tensor:
    return matrix.dequantize().to(weights.dtype) if isinstance(matrix, Fp8Tensor) else matrix


def _read(weights: Weights, name: str, rows: int, inputs: int) -> Tensor | Fp8Tensor:
    """Read a matrix as it is stored, with its scales if it is in FP8."""
    scale_name = _scale_name(weights, name)
    if scale_name is None:
        return weights.read(f"{name}.weight", rows, inputs)
    matrix = weights.read(f"{name}.weight", rows, inputs, dtypes=(FP8,))
    weights.skip(f"{name}.input_scale")  # we find a scale for each row in the forward pass
    matrix = matrix.to(weights.device)
    if block := weights.quantization.block:
        shape = -(-rows // block[0]), -(-inputs // block[1])
        return Fp8Tensor(matrix, weights.take(scale_name, *shape, dtype=torch.float32), block)
    found = weights.shape(scale_name)
    if found is None or found not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise LoadError(f"The tensor {scale_name} has shape {found}: not one scale, nor one a row.")
    scales = weights.take(scale_name, *found, dtype=torch.float32)
    return Fp8Tensor(matrix, scales.view(-1, 1).expand(rows, 1))


def _scale_name(weights: Weights, name: str) -> str | None:
    """The name of a matrix's FP8 scales, or None if it has none."""
    # Despite its name, the second also multiplies the stored values.
    names = (f"{name}.weight_scale", f"{name}.weight_scale_inv")
    found = (name for name in names if weights.shape(name) is not None)
    return next(found, None) if weights.quantization.stored else None
