"""4-bit linear layers. A Triton matmul widens each tile of the weight in registers.

PyTorch's int4 matmul takes integer codes with bfloat16 scales. It reads the weight again for every
16 rows, so it gets only batches of few rows. For the others, Triton reads that same packed copy.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from denoised.worker.kernels.cuda.rowwise import shared_memory
from denoised.worker.kernels.reference import int4
from denoised.worker.kernels.reference.fp8 import FP8
from denoised.worker.kernels.reference.int4 import Int4Tensor
from denoised.worker.kernels.reference.rowwise import Linear

_TORCH_GROUPS = (32, 64, 128, 256)
_TORCH_DEVICES = ("cuda",)  # its form for CPUs has another layout
_TORCH_ROWS = 16  # the most that go to PyTorch's matmul
_FEW_ROWS = 128  # up to this many, small tiles spread a matmul over more of the device


@triton.jit
def load_int4(
    codes: tl.tensor,  # int32 [all lines, INPUTS / 8], or with TILED as PyTorch packs them
    scales: tl.tensor,  # [all lines, groups]; FP8 comes as bytes. With TILED, as PyTorch takes them
    zeros: tl.tensor,  # [all lines, groups], or None
    lines: tl.tensor,  # [outputs]: the rows to load
    start: tl.tensor,  # a scalar: the first column to load
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,  # the number of all lines, for PyTorch's layout, or else None
    INPUT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile of a weight, [outputs, INPUT_BLOCK] in float32, without its rows' own scales."""
    OUTPUTS: tl.constexpr = lines.shape[0]
    # Spare words repeat the last one. The input is zero there.
    words = start // 8 + tl.arange(0, INPUT_BLOCK // 8)[None, :]
    if INPUTS % INPUT_BLOCK:
        words = tl.minimum(words, INPUTS // 8 - 1)
    lines = lines[:, None]
    groups = lines * ((INPUTS + GROUP - 1) // GROUP) + words // (GROUP // 8)
    if TILED is None:
        packed = tl.load(codes + lines * (INPUTS // 8) + words)
        scale = tl.load(scales + groups)
    else:
        packed = tl.load(codes + lines // 8 * INPUTS + words // 4 * 32 + lines % 8 * 4 + words % 4)
        scale = tl.load(scales + (words // (GROUP // 8) * TILED + lines) * 2)
    nibbles = (packed[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
    if FP4:
        # Ampere has no FP8 casts. Moved into a float16, a code gives 2^-14 of its value, and a
        # scale 2^-8.
        values = _as_half((nibbles & 7) << 9 | (nibbles & 8) << 12)
        bits = scale.to(tl.int32)
        scale = _as_half((bits & 127) << 7 | (bits & 128) << 8) * 4194304.0
    elif zeros is None:
        values = (nibbles - 8).to(tl.float32)
    else:
        values = (nibbles - tl.load(zeros + groups).to(tl.int32)[:, :, None]).to(tl.float32)
    values *= scale.to(tl.float32)[:, :, None]
    if TILED is not None:  # of 32 columns, word j has column 8q + 2j + e in nibble 4e + q
        values = tl.permute(tl.reshape(values, OUTPUTS, INPUT_BLOCK // 32, 4, 2, 4), 0, 1, 4, 2, 3)
    return tl.reshape(values, OUTPUTS, INPUT_BLOCK)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _multiply_int4(
    xs: tl.tensor,  # [count, INPUTS]
    codes: tl.tensor,  # these three as for `load_int4`
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,  # [OUTPUTS] or None
    biases: tl.tensor,  # [OUTPUTS] or None
    outs: tl.tensor,  # [count, OUTPUTS]
    count: tl.tensor,  # a scalar
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TILED: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    """The weights are the left operand, which the tensor cores take straight from registers."""
    places = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    outputs = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    rows, lines = tl.minimum(places, count - 1).to(tl.int64), outputs % OUTPUTS
    steps = tl.arange(0, INPUT_BLOCK)
    out = tl.zeros([OUTPUT_BLOCK, ROW_BLOCK], tl.float32)
    for start in range(0, INPUTS, INPUT_BLOCK):
        inside = (steps < INPUTS - start) | (INPUTS % INPUT_BLOCK == 0)
        x = tl.load(xs + rows[None, :] * INPUTS + start + steps[:, None], inside[:, None], 0.0)
        tile = load_int4(codes, scales, zeros, lines, start, INPUTS, GROUP, FP4, TILED, INPUT_BLOCK)
        out = tl.dot(tile.to(x.dtype), x, out, "ieee")
    if row_scales is not None:
        out *= tl.load(row_scales + lines)[:, None]
    if biases is not None:
        out += tl.load(biases + lines).to(tl.float32)[:, None]
    wanted = (outputs < OUTPUTS)[:, None] & (places < count)[None, :]
    tl.store(outs + rows[None, :] * OUTPUTS + outputs[:, None], out, wanted)


def kernel_arguments(weight: Int4Tensor) -> dict[str, Any]:
    """A weight, as the arguments of a kernel that calls `load_int4`."""
    scales = weight.scales
    return {
        "codes": weight.codes.view(torch.int32),
        "scales": scales.view(torch.uint8) if scales.dtype == FP8 else scales,
        "zeros": weight.zeros,
        "row_scales": weight.row_scales,
        "GROUP": weight.scheme.group,
        "FP4": weight.scheme.kind == "nvfp4",
    }


def rotated(x: Tensor, balance: Tensor | None) -> Tensor:
    """The input as a weight with this `balance` takes it."""
    return x.contiguous() if balance is None else int4.rotate(x, balance).to(x.dtype)


def linear(weight: Int4Tensor, bias: Tensor | None) -> Linear:
    (outputs, inputs), balance = weight.shape, weight.balance
    stored: dict[str, Any] = kernel_arguments(weight) | {"TILED": None}
    if fits_torch(weight):
        stored |= _pack_for_torch(weight)

    def run(given: Tensor) -> Tensor:
        x = rotated(given, balance).view(-1, inputs)
        if stored["TILED"] and len(x) <= _TORCH_ROWS and x.dtype == torch.bfloat16:
            out = torch._weight_int4pack_mm(x, stored["codes"], stored["GROUP"], stored["scales"])
            return (out if bias is None else out.add_(bias)).view(*given.shape[:-1], outputs)
        out, size = x.new_empty(*given.shape[:-1], outputs), x.element_size()
        tall, wide, warps = (32, 64, 4) if len(x) <= _FEW_ROWS else (256 // size, 128, 8)
        _multiply_int4[triton.cdiv(len(x), tall), triton.cdiv(outputs, wide)](
            x,
            biases=bias,
            outs=out,
            count=len(x),
            OUTPUTS=outputs,
            INPUTS=inputs,
            ROW_BLOCK=tall,
            OUTPUT_BLOCK=wide,
            INPUT_BLOCK=128 // size,
            num_warps=warps,
            num_stages=min(4, shared_memory(x.device) // ((tall + wide) * 128)),
            **stored,
        )
        return out

    return run


def fits_torch(weight: Int4Tensor) -> bool:
    """Whether PyTorch's int4 matmul takes the weight as it is."""
    (outputs, inputs), group = weight.shape, weight.scheme.group
    fits = group in _TORCH_GROUPS and inputs % group == 0 and outputs % 8 == 0
    return (
        fits
        and weight.scales.dtype == torch.bfloat16
        and weight.codes.device.type in _TORCH_DEVICES
    )


def _pack_for_torch(weight: Int4Tensor) -> dict[str, Any]:
    """The arguments that change. PyTorch computes (code - 8) * scale + offset."""
    scales, swapped = weight.scales, weight.codes << 4 | weight.codes >> 4
    offsets = scales * (0 if weight.zeros is None else 8 - weight.zeros.to(scales.dtype))
    return {
        # These two operators are private, but torch has no public 4-bit matmul. The self-test
        # guards both, and the layout that `load_int4` assumes.
        "codes": torch._convert_weight_to_int4pack(swapped, 2),
        "scales": torch.stack([scales.T, offsets.T], 2).contiguous(),
        "TILED": len(scales),
    }
