"""Weights packed for the compiled matmul, and the layers that use them."""

import ctypes
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels import int8
from denoised.worker.kernels.compiled import passes
from denoised.worker.kernels.compiled.build import Library
from denoised.worker.kernels.compiled.passes import ACTIVATIONS, HALF, address
from denoised.worker.kernels.experts import Experts
from denoised.worker.kernels.instructions import Instructions
from denoised.worker.kernels.int8 import Rounded
from denoised.worker.kernels.plain import Activation, GatingLinear

_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}
_PAIRS = 3  # the kind of a bfloat16 model's weights, on a CPU that multiplies them as they are
_CHUNK_WORDS = 16
_PIECE = 1 << 20  # values that are tested at once


class _Matrix(ctypes.Structure):
    """See inputs.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("kind", "inputs", "outputs", "words", "strips")),
        *((name, ctypes.c_void_p) for name in ("weights", "bias")),
        *((name, ctypes.c_long) for name in ("block", "levels")),
        *((name, ctypes.c_void_p) for name in ("mean", "balance", "scales", "offsets")),
    )


class _Packed:
    """One weight or a stack of them. With `halves`, each half is padded by itself."""

    def __init__(
        self, cpu: Instructions, weight: Tensor, rounds: bool, bias: Tensor | None, halves: bool
    ) -> None:
        lanes, pairs = cpu.lanes, cpu.bf16 and weight.dtype == torch.bfloat16 and not rounds
        per_word = 4 if rounds else 1 + pairs
        self.outputs, self.inputs = weight.shape[-2:]
        part, multiple = self.outputs // (1 + halves), _panel(lanes) // (1 + halves)

        def strips(rows: Tensor) -> Tensor:
            parts = rows.reshape(len(rows) // part, part, -1)
            return _pad(parts, 1, multiple).view(-1, lanes, parts.shape[2])

        rounded = int8.quantize(weight) if rounds else None
        values = rounded.values if rounded else _narrow(weight.flatten(0, -2))
        values = _pad(values, 1, _CHUNK_WORDS * per_word)
        arrays = {"weights": strips(values).view(torch.int32).transpose(1, 2)}
        if bias is not None:
            arrays["bias"] = strips(bias.float())
        if rounded:
            arrays |= _int8_arrays(rounded, strips)
        # Fresh copies are aligned for vector loads.
        self._arrays = {name: x.new_empty(x.shape).copy_(x) for name, x in arrays.items()}
        self._matrix = _Matrix(
            *(_PAIRS if pairs else _KINDS[values.dtype], self.inputs, self.outputs),
            words=values.shape[1] // per_word,
            strips=(part + -part % multiple) * (1 + halves) // lanes,
            block=rounded.block if rounded else 0,
            levels=rounded.levels if rounded else 0,
            **{name: array.data_ptr() for name, array in self._arrays.items()},
        )
        self.address = ctypes.addressof(self._matrix)


def _panel(lanes: int) -> int:
    """The outputs that are computed together."""
    return lanes * lanes // 4


def _int8_arrays(weight: Rounded, strips: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    pieces = weight.values.split(max(1, _PIECE // weight.values.shape[1]))
    sums = torch.cat([piece.sum(1, dtype=torch.int32) for piece in pieces])
    return {
        "mean": _pad(weight.mean, 0, weight.values.shape[1]),
        "balance": _pad(weight.balance, 0, weight.values.shape[1]),
        "scales": strips(weight.scales),
        "offsets": strips(sums * weight.levels),
    }


def _narrow(weight: Tensor) -> Tensor:
    """In bfloat16, if that loses nothing. Most checkpoints are stored so, and it halves reads."""
    pieces = weight.split(max(1, _PIECE // weight.shape[1]))
    exact = weight.dtype == torch.float32 and all(p.bfloat16().float().equal(p) for p in pieces)
    return weight.bfloat16() if exact else weight


def _pad(x: Tensor, dimension: int, multiple: int) -> Tensor:
    spare = -x.shape[dimension] % multiple
    return (F.pad(x, (0, 0) * (x.dim() - 1 - dimension) + (0, spare)) if spare else x).contiguous()


class Linear(GatingLinear):
    def __init__(self, library: Library, rounds: bool, weight: Tensor, bias: Tensor | None) -> None:
        self._library, lanes = library, library.instructions.lanes
        self._weight = _Packed(library.instructions, weight, rounds, bias, halves=False)
        self.address, self._rounds = self._weight.address, rounds
        self.gates_in_place = not len(weight) % _panel(lanes)  # or padding moves the second half

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, 0, self._weight.outputs)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        if not self.gates_in_place:
            return self.gate(self(x), activation)
        return self._multiply(x, ACTIVATIONS[activation], self._weight.outputs // 2)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return passes.gate(self._library, gate_up, activation, self._rounds)

    def _multiply(self, x: Tensor, activation: int, outputs: int) -> Tensor:
        shape, weight = x.shape, self._weight
        if len(shape) != 2:
            flat = self._multiply(x.reshape(-1, shape[-1]), activation, outputs)
            return flat.view(*shape[:-1], outputs)
        rows, inputs = shape
        assert inputs == weight.inputs
        x, out = x.contiguous(), x.new_empty(rows, outputs)
        self._library.call(
            "linear", HALF[x.dtype], weight.address, rows, x.data_ptr(), activation, out.data_ptr()
        )
        return out


def experts(
    library: Library, rounds: bool, gate_up: Tensor, down: Tensor, activation: Activation
) -> Experts:
    first = _Packed(library.instructions, gate_up, rounds, None, halves=True)
    second, count = _Packed(library.instructions, down, rounds, None, halves=False), len(down)

    def run(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        assert x.shape == (len(chosen), first.inputs) and shares.shape == chosen.shape
        given = x.contiguous(), chosen.long().contiguous(), shares.float().contiguous()
        out = x.new_empty(x.shape)
        library.call(
            "experts",
            *(HALF[x.dtype], first.address, second.address, count),
            *(ACTIVATIONS[activation], *chosen.shape, *map(address, given), address(out)),
        )
        return out

    return run
