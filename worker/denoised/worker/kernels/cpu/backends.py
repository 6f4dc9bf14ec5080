"""The backends that a CPU has: our C kernels, and oneDNN's matmuls as the alternative."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from denoised.runtime.logs import logger
from denoised.worker.kernels.cpu import build, instructions, int4, layers, ops
from denoised.worker.kernels.cpu.instructions import Instructions
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.reference import int8
from denoised.worker.kernels.reference.experts import Experts, experts, grouped
from denoised.worker.kernels.reference.rowwise import Activation, Linear, in_float32

_TYPICAL_ROWS = 256  # oneDNN picks the packed layout for this many


def list_backends() -> dict[str, KernelBackend]:
    """The backends that this CPU has, by operation. The first call may compile the C kernels."""
    if (found := instructions.detect()) is None:
        return onednn_backends()
    # An old assembler lacks the bfloat16 instructions, so try without them too.
    for kind in dict.fromkeys((found, replace(found, bf16=False))):
        try:
            return onednn_backends() | c_backends(kind)
        except build.Unavailable as error:
            message = "using slower kernels, as ours cannot be compiled"
            logger().warning(message, instructions=kind.name, reason=str(error))
    return onednn_backends() | {
        "int8_linear": KernelBackend("onednn-prepacked", int8_linear, quantizes=True),
        "int8_experts": KernelBackend("onednn-prepacked", int8_experts, quantizes=True),
    }


def c_backends(kind: Instructions) -> dict[str, KernelBackend]:
    """Our C kernels, built for these instructions. Raises `build.Unavailable`."""
    library = build.load(kind)
    backend = partial(KernelBackend, f"c-{kind.name}")
    exact = partial(backend, packs_weights=True, native_bfloat16=kind.bf16)
    quantized = partial(backend, packs_weights=True, quantizes=True)
    attend = ops.Attention(library)
    found = {
        "linear": exact(partial(layers.linear, library, False)),
        "experts": exact(partial(layers.experts, library, False)),
        "int8_linear": quantized(partial(layers.linear, library, True)),
        "int8_experts": quantized(partial(layers.experts, library, True)),
        "int4_linear": backend(partial(int4.linear, library, False)),
        "int4_experts": backend(partial(int4.experts, library, False)),
        "w4a8_linear": backend(partial(int4.linear, library, True)),
        "w4a8_experts": backend(partial(int4.experts, library, True)),
        "int4_round": backend(partial(int4.round_rows, library)),
        "route": backend(partial(ops.route, library)),
        "norm": backend(partial(ops.norm, library)),
        "add_norm": backend(partial(ops.add_norm, library)),
        "gate": backend(partial(ops.gate, library)),
        "attend": backend(attend, fuse_layer=partial(layers.fuse, attend)),
        "summarise": backend(partial(ops.summarise, library)),
        "probabilities": backend(partial(ops.probabilities, library)),
        "floor": backend(partial(ops.floor, library)),
    }
    if kind.lanes == 16 and kind.vnni:
        int16 = ops.Int16Attention(library)
        found["int16_attend"] = backend(
            int16, allocate_cache=int16.allocate_cache, fuse_layer=partial(layers.fuse, int16)
        )
    return found


def onednn_backends() -> dict[str, KernelBackend]:
    dtypes = tuple(filter(has_onednn, (torch.float32, torch.bfloat16)))
    backend = partial(KernelBackend, dtypes=dtypes)
    tied = backend("onednn", tied_linear)
    if dtypes == (torch.float32,):  # torch's own bfloat16 matmul is then several times slower
        tied = KernelBackend("onednn", widening_linear)
    return {
        "linear": backend("onednn-prepacked", linear),
        "tied_linear": tied,
        "experts": backend("onednn-prepacked", partial(experts, linear=linear)),
    }


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN can multiply this dtype. torch may lack it, and it has no bfloat16 on AVX2."""
    # Private, but only oneDNN knows which CPUs its bfloat16 kernels accept.
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulated, it is far slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") or has_amx())


def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_tile"))


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Build a oneDNN layer, with its weight packed once."""
    # This operator and `_linear_pointwise` are private, but torch has no public way to pack a
    # weight once: `F.linear` and `to_mkldnn` keep it unpacked. The self-test guards both.
    return tied_linear(torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)


def tied_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Build a oneDNN layer without a copy. On few rows it is still far faster than `F.linear`."""
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def run(x: Tensor) -> Tensor:
        output: Tensor = multiply(x, weight, bias, "none", [], "")
        return output

    return run


def widening_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """As `tied_linear`, but it multiplies a narrower weight in float32."""
    if weight.dtype == torch.float32:
        return tied_linear(weight, bias)
    return in_float32(tied_linear, weight, bias)


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return _pack_int8(int8.quantize(weight), bias)


def int8_experts(gate_up: Tensor, down: Tensor, activation: Activation) -> Experts:
    def each(stack: Tensor) -> list[Linear]:
        return [_pack_int8(part, None) for part in int8.quantize(stack).split(len(stack))]

    return grouped(each(gate_up), each(down), activation)


def _pack_int8(weight: int8.Int8Weight, bias: Tensor | None) -> Linear:
    packed = torch.ops.onednn.qlinear_prepack(weight.values, None)
    zeros = torch.zeros(len(weight.scales), dtype=torch.long)
    weight = replace(weight, values=torch.empty(0))  # only the packed copy stays

    def run(x: Tensor) -> Tensor:
        rounded, scales = int8.round_input(x, weight)
        product = torch.ops.onednn.qlinear_pointwise(
            *(rounded.add_(weight.levels).to(torch.uint8), 1.0, weight.levels),
            *(packed, weight.scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""),
        )
        output = int8.restore(product, x, scales, weight)
        return (output if bias is None else output.add_(bias)).to(x.dtype)

    return run
