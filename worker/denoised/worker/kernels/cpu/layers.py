"""Wrappers of the C kernels that have weights: linear layers, experts and a fused layer."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.batch import Batch, Heads
from denoised.worker.kernels.cpu.build import Library
from denoised.worker.kernels.cpu.ops import (
    ACTIVATIONS,
    IS_BF16,
    Attention,
    address,
    batch_addresses,
    gate,
)
from denoised.worker.kernels.reference import int8
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.rowwise import Activation, FusedGateLinear, StoredWeight

FLOAT32, BFLOAT16, INT8, BF16_DOT, GROUPED_INT8 = range(5)  # see matmul.c
_CHUNK_WORDS = 16
_PIECE = 1 << 20  # values that are tested for a lossless cast at once
_SUMMED_ROWS = 256  # in float32; their sums are then added in float64
_HUGE_PAGE = 2 << 20

Weight = Tensor | StoredWeight


class Matrix(ctypes.Structure):
    """`Matrix` in matmul.c, which describes the layout."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("kind", "inputs", "outputs", "words", "strips")),
        *((name, ctypes.c_void_p) for name in ("weights", "bias")),
        *((name, ctypes.c_long) for name in ("block", "levels", "run_limit")),
        *((name, ctypes.c_void_p) for name in ("mean", "balance", "scales", "offsets", "int4")),
    )


class Packed(Protocol):
    """A weight of any kind, ready for the C matmul."""

    inputs: int
    outputs: int
    is_int8: bool
    address: int  # of its `Matrix`


class PackedWeight:
    """A weight, or a stack of them, in the layout of the C matmul.

    It is packed straight from the checkpoint's rows, with no copy in between, so that a load is
    quick. With `halves`, the gate half and the up half of the outputs are padded separately.
    """

    def __init__(
        self, library: Library, weight: Weight, use_int8: bool, bias: Tensor | None, halves: bool
    ) -> None:
        if isinstance(weight, Tensor):
            weight = StoredWeight([weight], weight.shape, weight.dtype)
        self.outputs, self.inputs = weight.shape[-2:]
        self.is_int8 = use_int8
        lanes, parts = library.instructions.lanes, _as_c_matrices(weight.parts)
        part, multiple = self.outputs // (1 + halves), panel_size(lanes) // (1 + halves)
        rows = torch.cat([*map(_row_addresses, parts)])
        # The address of each weight row, or 0 for padding: [strips, lanes].
        strips = _pad(rows.view(-1, part), multiple).view(-1, lanes)

        kind = INT8 if use_int8 else _lossless_kind(library, parts, weight.dtype)
        per_word = {INT8: 4, BF16_DOT: 2}.get(kind, 1)  # inputs in a 32-bit word
        words = math.ceil(self.inputs / per_word / _CHUNK_WORDS) * _CHUNK_WORDS
        stored_words = words // 2 if kind == BFLOAT16 else words
        self._arrays = {"weights": allocate(strips.numel() * stored_words)}
        if bias is not None:
            self._arrays["bias"] = _pad(bias.float().view(-1, part), multiple)
        if use_int8:
            mean, variance = _column_statistics(library, parts[0], rows)
            self._arrays |= {
                "mean": _pad(mean, 4 * words),
                "balance": _pad(int8.balance_of(variance), 4 * words),
                "scales": torch.empty(strips.shape),
                "offsets": torch.empty(strips.shape, dtype=torch.int32),
            }
        self._matrix = Matrix(
            *(kind, self.inputs, self.outputs, words),
            strips=len(strips) * self.outputs // len(rows),
            block=int8.block_size(4 * words) if use_int8 else 0,
            levels=int8.levels() if use_int8 else 0,
            run_limit=int8.run_limit(),
            **{name: address(array) for name, array in self._arrays.items()},
        )
        self.address = ctypes.addressof(self._matrix)
        is_bf16 = IS_BF16[parts[0].dtype]
        library.call("pack", is_bf16, self.address, len(strips), address(strips), stored_words)


def panel_size(lanes: int) -> int:
    """How many outputs the matmul computes together."""
    return lanes * lanes // 4


def _as_c_matrices(parts: list[Tensor]) -> list[Tensor]:
    """Make the parts contiguous matrices, all float32 or all bfloat16, as C reads them."""
    narrow = all(part.dtype == torch.bfloat16 for part in parts)
    return [(part if narrow else part.float()).flatten(0, -2).contiguous() for part in parts]


def _row_addresses(matrix: Tensor) -> Tensor:
    return matrix.data_ptr() + torch.arange(len(matrix)) * matrix.shape[1] * matrix.element_size()


def _lossless_kind(library: Library, parts: list[Tensor], dtype: torch.dtype) -> int:
    """Choose bfloat16 wherever it loses nothing, as with most checkpoints. It halves the reads."""
    if dtype == torch.bfloat16:
        return BF16_DOT if library.instructions.bf16 else BFLOAT16
    wide = (part for part in parts if part.dtype != torch.bfloat16)
    pieces = (piece for part in wide for piece in part.split(max(1, _PIECE // part.shape[1])))
    return BFLOAT16 if all(p.bfloat16().float().equal(p) for p in pieces) else FLOAT32


def _column_statistics(library: Library, first: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each column. `rows` holds addresses, starting in `first`."""
    size = first.shape[1]
    sums = torch.empty(math.ceil(len(rows) / _SUMMED_ROWS), 2, size)
    arguments = len(rows), size, address(rows), _SUMMED_ROWS, address(sums)
    library.call("column_sums", IS_BF16[first.dtype], *arguments)
    offset, squares = sums.sum(0, dtype=torch.float64) / len(rows)
    return (first[0] + offset).float(), (squares - offset.square()).float()


def allocate(words: int) -> Tensor:
    """Allocate int32 words, in huge pages if possible. Small ones cost more time than packing."""
    if 4 * words < _HUGE_PAGE:
        return torch.empty(words, dtype=torch.int32)
    try:
        memory = mmap.mmap(-1, 4 * words, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no memory for a weight of {4 * words:,} bytes.") from error
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.int32)


def _pad(x: Tensor, multiple: int) -> Tensor:
    """Pad the last dimension. The result is always a new tensor, so it is aligned for vectors."""
    return F.pad(x, (0, -x.shape[-1] % multiple))


class Linear(FusedGateLinear):
    """A linear layer on the C matmul."""

    def __init__(self, library: Library, weight: Packed) -> None:
        self._library, self._weight, self.address = library, weight, weight.address
        # The gate can be fused only if no padding moves the second half of the outputs.
        self.fuses_gate = not weight.outputs % panel_size(library.instructions.lanes)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, 0, self._weight.outputs)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        if not self.fuses_gate:
            return self.gate(self(x), activation)
        return self._multiply(x, ACTIVATIONS[activation], self._weight.outputs // 2)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return gate(self._library, gate_up, activation, self._weight.is_int8)

    def _multiply(self, x: Tensor, activation: int, outputs: int) -> Tensor:
        shape, weight = x.shape, self._weight
        if len(shape) != 2:
            flat = self._multiply(x.reshape(-1, shape[-1]), activation, outputs)
            return flat.view(*shape[:-1], outputs)
        rows, inputs = shape
        assert inputs == weight.inputs
        x, out = x.contiguous(), x.new_empty(rows, outputs)
        is_bf16, given = IS_BF16[x.dtype], x.data_ptr()
        self._library.call(
            "linear", is_bf16, weight.address, rows, given, activation, out.data_ptr()
        )
        return out


def linear(library: Library, use_int8: bool, weight: Weight, bias: Tensor | None) -> Linear:
    return Linear(library, PackedWeight(library, weight, use_int8, bias, halves=False))


def experts(
    library: Library, use_int8: bool, gate_up: Weight, down: Weight, activation: Activation
) -> Experts:
    first = PackedWeight(library, gate_up, use_int8, None, halves=True)
    second = PackedWeight(library, down, use_int8, None, halves=False)
    return packed_experts(library, first, second, down.shape[0], activation)


def packed_experts(
    library: Library, first: Packed, second: Packed, count: int, activation: Activation
) -> Experts:
    """Build a mixture of `count` experts that runs in one C call."""

    def run(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        assert x.shape == (len(chosen), first.inputs) and shares.shape == chosen.shape
        given = x.contiguous(), chosen.long().contiguous(), shares.float().contiguous()
        out = x.new_empty(x.shape)
        library.call(
            "experts",
            *(IS_BF16[x.dtype], first.address, second.address, count),
            *(ACTIVATIONS[activation], *chosen.shape, *map(address, given), address(out)),
        )
        return out

    return run


class _Layer(ctypes.Structure):
    """`Layer` in layer.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("heads", "attention_norm", "mlp_norm")),
        *((name, ctypes.c_void_p) for name in ("qkv", "output", "gate_up", "down")),
    )


class FusedLayer:
    """A whole layer in one C call. It gives exactly the bits that its parts give one by one.

    It holds pointers into its norms and linear layers, which the caller must keep alive.
    """

    def __init__(
        self, attend: Attention, heads: Heads, norms: Sequence[Tensor], linears: list[Linear]
    ) -> None:
        self._library, self._heads = attend.library, heads
        self.has_mlp = len(linears) == 4 and linears[2].fuses_gate
        self._heads_struct = attend.heads_struct(heads, norms[0].dtype)
        self._layer = _Layer(
            ctypes.addressof(self._heads_struct),
            *map(address, norms),
            *(linear.address for linear in linears[: 4 if self.has_mlp else 2]),
        )
        self._address = ctypes.addressof(self._layer)

    def __call__(
        self, x: Tensor, delta: Tensor | None, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """See `interface.FusedLayer`."""
        delta = torch.zeros_like(x) if delta is None else delta
        rows, pages = batch_addresses(self._heads, cache, batch)
        self._library.call("layer", self._address, rows, address(x), address(delta), pages)
        return x, delta


def fuse(
    attend: Attention, heads: Heads, norms: Sequence[Tensor], linears: Sequence[object]
) -> FusedLayer | None:
    """Fuse a layer, unless another backend built one of its linear layers.

    `linears` are the QKV and output projections, then a dense MLP's two if there is one.
    """
    packed = [linear for linear in linears if isinstance(linear, Linear)]
    return FusedLayer(attend, heads, norms, packed) if len(packed) == len(linears) else None
