"""Wrappers of the C kernels for 4-bit weights. `reference/int4.py` documents each operation."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.cpu import layers
from denoised.worker.kernels.cpu.build import Library
from denoised.worker.kernels.cpu.ops import IS_BF16, address
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.fp8 import FP8
from denoised.worker.kernels.reference.int4 import GROUP, OWN_SCHEME, ROTATED, Int4Tensor
from denoised.worker.kernels.reference.rowwise import Activation

_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, FP8, torch.int8)  # as in int4.c


class _Int4(ctypes.Structure):
    """`Int4` in int4.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("fp4", "group", "groups", "type", "size")),
        *((name, ctypes.c_void_p) for name in ("scales", "zeros", "row_scales")),
    )


class PackedInt4:
    """A 4-bit weight, or a stack of them, in the layout of the C matmul. See `PackedWeight`.

    Its codes and scales keep their bits, and only change places.
    """

    def __init__(
        self, lanes: int, weight: Int4Tensor, rounds_input: bool, bias: Tensor | None, halves: bool
    ) -> None:
        self.outputs, self.inputs, self.is_int8 = weight.shape[-2], weight.inputs, False
        part, multiple = self.outputs // (1 + halves), layers.panel_size(lanes) // (1 + halves)
        columns, scales = self.inputs + -self.inputs % ROTATED, weight.scales
        groups = -(-columns // weight.scheme.group)

        def in_strips(rows: Tensor, size: int) -> Tensor:
            """Pad [..., outputs, size] with zeros, and lay it out as [strips, size, lanes]."""
            rows = rows.reshape(-1, part, rows.shape[-1])
            if any(padding := (0, size - rows.shape[2], 0, -part % multiple)):
                rows = F.pad(rows, padding)
            strips = layers.allocate(rows.nbytes // 4).view(rows.dtype).view(-1, size, lanes)
            return strips.copy_(rows.reshape(-1, lanes, size).transpose(1, 2))

        self._arrays = {
            "weights": in_strips(weight.codes.view(torch.int32), columns // 8),
            "scales": in_strips(scales.view(torch.int8) if scales.dtype == FP8 else scales, groups),
        }
        if weight.zeros is not None:
            self._arrays["zeros"] = in_strips(weight.zeros, groups)
        for name, vector in (("row_scales", weight.row_scales), ("bias", bias)):
            if vector is not None:
                self._arrays[name] = in_strips(vector.float()[..., None], 1)
        self._balance, array = weight.balance, self._arrays.get
        self._int4 = _Int4(
            *(weight.scheme.kind == "nvfp4", weight.scheme.group, groups),
            *(_SCALE_TYPES.index(scales.dtype), scales.element_size()),
            *(address(array(name)) for name in ("scales", "zeros", "row_scales")),
        )
        self._matrix = layers.Matrix(
            *(layers.GROUPED_INT8 if rounds_input else layers.FLOAT32, self.inputs, self.outputs),
            words=columns // 4 if rounds_input else columns,
            strips=(part + -part % multiple) * (1 + halves) // lanes,
            weights=address(array("weights")),
            bias=address(array("bias")),
            balance=address(self._balance),
            int4=ctypes.addressof(self._int4),
        )
        self.address = ctypes.addressof(self._matrix)


def linear(
    library: Library, rounds_input: bool, weight: Int4Tensor, bias: Tensor | None
) -> layers.Linear:
    packed = PackedInt4(library.instructions.lanes, weight, rounds_input, bias, halves=False)
    return layers.Linear(library, packed)


def experts(
    library: Library,
    rounds_input: bool,
    gate_up: Int4Tensor,
    down: Int4Tensor,
    activation: Activation,
) -> Experts:
    first = PackedInt4(library.instructions.lanes, gate_up, rounds_input, None, halves=True)
    second = PackedInt4(library.instructions.lanes, down, rounds_input, None, halves=False)
    return layers.packed_experts(library, first, second, down.shape[0], activation)


def round_rows(library: Library, rows: Tensor, factors: Tensor) -> Int4Tensor:
    rows = (rows if rows.dtype in IS_BF16 else rows.float()).contiguous()
    count, size = rows.shape
    columns = size + -size % ROTATED
    codes = torch.empty(count, columns // 2, dtype=torch.uint8)
    scales, row_scales = torch.empty(count, columns // GROUP, dtype=torch.int8), torch.empty(count)
    arrays = map(address, (rows, factors, codes, scales, row_scales))
    library.call("round_int4", IS_BF16[rows.dtype], count, size, *arrays)
    return Int4Tensor(OWN_SCHEME, codes, scales, row_scales=row_scales)
