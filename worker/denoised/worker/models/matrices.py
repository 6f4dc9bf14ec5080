"""Fusing a checkpoint's matrices into layers, in the model's number type or in FP8."""

import torch
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.experts import Experts
from denoised.worker.kernels.fp8 import FP8, Scaled, quantize
from denoised.worker.kernels.plain import Activation
from denoised.worker.models.architecture import Mixture
from denoised.worker.models.lora import Projection
from denoised.worker.models.weights import Weights

_FP8_MULTIPLE = 16  # of both dimensions, for the matrix units


def load_linear(
    weights: Weights, parts: dict[str, int], inputs: int, bias: bool = False
) -> Projection:
    """One layer that does the work of all the named ones, given with their numbers of rows."""
    matrix = _fuse(weights, parts, inputs, _wants_fp8(weights, parts, inputs))
    biases = weights.join({f"{name}.bias": n for name, n in parts.items()}) if bias else None
    if isinstance(matrix, Scaled):
        linear = weights.kernels.fp8_linear(matrix, biases)
    else:
        linear = weights.kernels.linear(matrix, biases)
    return Projection(linear, weights.low_rank(parts, inputs))


def load_experts(weights: Weights, name: str, mixture: Mixture, activation: Activation) -> Experts:
    """From a matrix for each expert, or from two stacks of them."""
    hidden, count, width = weights.network.hidden_size, mixture.experts, mixture.width
    gate_ups = {f"{name}.{e}.{half}_proj": width for e in range(count) for half in ("gate", "up")}
    downs = {f"{name}.{e}.down_proj": hidden for e in range(count)}
    fp8 = _wants_fp8(weights, gate_ups, hidden) and _wants_fp8(weights, downs, width)
    if weights.shape(f"{name}.gate_up_proj") is None:
        gate_up, down = _fuse(weights, gate_ups, hidden, fp8), _fuse(weights, downs, width, fp8)
    else:
        gate_up = weights.take(f"{name}.gate_up_proj", count, 2 * width, hidden).flatten(0, 1)
        down = weights.take(f"{name}.down_proj", count, hidden, width).flatten(0, 1)
        gate_up, down = (quantize(gate_up), quantize(down)) if fp8 else (gate_up, down)
    if isinstance(gate_up, Scaled) and isinstance(down, Scaled):
        return weights.kernels.fp8_experts(gate_up.stacked(count), down.stacked(count), activation)
    assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    return weights.kernels.experts(
        gate_up.view(count, -1, hidden), down.view(count, -1, width), activation
    )


def _wants_fp8(weights: Weights, parts: dict[str, int], inputs: int) -> bool:
    """Scales by blocks have no kernel here, so such matrices are widened rather than re-rounded."""
    policy = weights.quantization
    if not policy.native or any(size % _FP8_MULTIPLE for size in (inputs, *parts.values())):
        return False
    return policy.asked or (not policy.block and all(_scale_name(weights, n) for n in parts))


def _fuse(weights: Weights, parts: dict[str, int], inputs: int, fp8: bool) -> Tensor | Scaled:
    rows, device = sum(parts.values()), weights.device
    values = torch.empty(rows, inputs, device=device, dtype=FP8 if fp8 else weights.dtype)
    scales = torch.empty(rows, 1, device=device)
    start = 0
    for name, count in parts.items():
        matrix, scale = _read(weights, name, count, inputs)
        if scale is not None and (not fp8 or weights.quantization.block):
            matrix, scale = matrix.to(device).float() * scale, None
        if fp8:
            part = quantize(matrix.to(device)) if scale is None else Scaled(matrix, scale)
            matrix, scales[start : start + count] = part.values, part.scales
        values[start : start + count] = matrix
        start += count
    return Scaled(values, scales) if fp8 else values


def _read(weights: Weights, name: str, rows: int, inputs: int) -> tuple[Tensor, Tensor | None]:
    """A matrix as stored and, if that is FP8, its scales in a shape that broadcasts over it."""
    scale_name = _scale_name(weights, name)
    matrix = weights.read(f"{name}.weight", rows, inputs, fp8=scale_name is not None)
    if scale_name is None:
        return matrix, None
    weights.skip(f"{name}.input_scale")  # we scale each row of the input as it comes
    if block := weights.quantization.block:
        shape = -(-rows // block[0]), -(-inputs // block[1])
        scale = weights.take(scale_name, *shape, dtype=torch.float32)
        spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return matrix, spread[:rows, :inputs]
    found = weights.shape(scale_name)
    if found is None or found not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise LoadError(f"The tensor {scale_name} has shape {found}: not one scale, nor one a row.")
    return matrix, weights.take(scale_name, *found, dtype=torch.float32).view(-1, 1)


def _scale_name(weights: Weights, name: str) -> str | None:
    # Despite its name, the second also multiplies the stored values.
    names = (f"{name}.weight_scale", f"{name}.weight_scale_inv")
    found = (name for name in names if weights.shape(name) is not None)
    return next(found, None) if weights.quantization.stored else None
