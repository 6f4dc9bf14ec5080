"""Building layers from a checkpoint's tensors, in the model's dtype, in FP8 or in 4 bits.

Tensors are asked for by Llama's names. `parts` maps the modules that are fused into one layer, such
as Q, K and V, to their numbers of outputs.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.autotune import mark_for_tuning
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
from denoised.worker.models.partition import WHOLE, Partition
from denoised.worker.models.quantization import Quantization

# A tied head that is more than this fraction of the weights is not packed, as packing copies it.
LARGEST_COPY = 0.15
_FLOAT_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
FP8_MULTIPLE = 16  # the tensor cores need both dimensions to be multiples of this
_EXPERTS_AT_ONCE = 16
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True)
class Piece:
    """The rows and columns of one module's matrix that this rank holds."""

    module: str
    shape: tuple[int, int]  # of the whole matrix
    rows: range
    columns: range

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int) -> "Piece":
        return cls(module, (outputs, inputs), range(outputs), range(inputs))

    @property
    def index(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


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
        partition: Partition = WHOLE,
    ) -> None:
        self.quantization, self.adapters, self.partition = quantization, adapters, partition
        self.network, self.kernels, self.device, self.dtype = network, kernels, device, dtype
        self._source = source
        self._unread = set(source.shapes)
        self._most_experts = max(s.mixture.experts if s.mixture else 0 for s in network.layers)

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
        own = filter(self._is_own, self._unread)
        left = sorted(name for name in own if not any(re.search(p, name) for p in unused))
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint has the tensor {left[0]}{more}, which nothing uses.")
        if self.partition.rank == 0:
            lora.check_all_used(self.adapters, never_run=(r"\.(vision_tower|embed_vision)\.",))

    def _is_own(self, stored: str) -> bool:
        """Whether this rank must read the tensor. Rank 0 reads all but other ranks' experts."""
        count = self._most_experts
        if (expert := _EXPERT.search(stored)) and int(expert[1]) < count:
            return int(expert[1]) in self.partition.experts(count)
        return self.partition.rank == 0

    def _stored_name(self, name: str) -> str:
        for ours, theirs in self.network.renames:
            name = name.replace(ours, theirs)
        return name


def load_linear(
    weights: Weights,
    parts: dict[str, int],
    inputs: int,
    bias: bool = False,
    *,
    rows: Sequence[range] | None = None,
    columns: range | None = None,
) -> Projection:
    """Build one linear layer that fuses all the `parts`, with its LoRA adapters.

    A rank may hold only some `rows` of the fused outputs, or only some `columns` of the inputs.
    With `columns`, the layer's output is the sum of all the ranks' outputs.
    """
    rows, columns = rows or [range(sum(parts.values()))], columns or range(inputs)
    held = _in_whole_groups(weights, parts, inputs, columns)
    biases = None
    if bias and columns.start == 0:  # or the sum would have it once for each rank
        biases = weights.join({f"{name}.bias": size for name, size in parts.items()})
        biases = torch.cat([biases[own.start : own.stop] for own in rows])
    linear = build_linear(weights, _pieces(parts, inputs, rows, held), biases)
    mark_for_tuning(linear)
    if held != columns:
        linear = _padded(linear, columns.start - held.start, held.stop - columns.stop)
    low_rank = weights.low_rank(parts, inputs)
    return Projection(linear, low_rank and low_rank.part(rows, columns))


def _pieces(
    parts: dict[str, int], inputs: int, rows: Sequence[range], columns: range
) -> list[Piece]:
    """Find in the modules' own matrices these rows of the fused one."""
    pieces, first = [], 0
    for name, outputs in parts.items():
        for wanted in rows:
            if own := range(max(wanted.start - first, 0), min(wanted.stop - first, outputs)):
                pieces.append(Piece(name, (outputs, inputs), own, columns))
        first += outputs
    return pieces


def _in_whole_groups(weights: Weights, parts: dict[str, int], inputs: int, columns: range) -> range:
    """Widen the columns to the edges of the groups or blocks that share a stored scale."""
    policy, group = weights.quantization, 1
    if policy.int4 and any(is_int4(weights, name) for name in parts):
        group = math.lcm(*(scheme.group for scheme in policy.int4.schemes))
    elif policy.block and any(_scale_name(weights, name) for name in parts):
        group = policy.block[1]
    return range(columns.start // group * group, min(-(-columns.stop // group) * group, inputs))


def _padded(linear: Linear, before: int, after: int) -> Linear:
    """Give zeros to the columns at a layer's edges, which are another rank's to multiply."""
    return lambda x: linear(F.pad(x, (before, after)))


def build_linear(weights: Weights, pieces: list[Piece], biases: Tensor | None) -> Linear:
    """Build the layer alone. Pieces in unlike formats are multiplied apart, so none is widened."""
    heights = [len(piece.rows) for piece in pieces]
    if (joined := _concatenate_int4(weights, pieces)) is not None:
        return weights.kernels.int4_linear(joined, biases)
    if any(is_int4(weights, piece.module) for piece in pieces):
        own = [None] * len(pieces) if biases is None else biases.split(heights)
        layers = [build_linear(weights, [p], bias) for p, bias in zip(pieces, own, strict=True)]
        return lambda x: torch.cat([layer(x) for layer in layers], -1)
    if _wants_fp8(weights, pieces):
        return weights.kernels.fp8_linear(_concatenate_fp8(weights, pieces), biases)
    stored = _read_all(weights, pieces, sum(heights))
    linear: Linear = build_layer(weights, "linear", [stored], biases)
    return linear


def load_experts(weights: Weights, name: str, mixture: Mixture, activation: Activation) -> Experts:
    """Build this rank's part of a layer's experts. It is called with ids among all of them."""
    own = weights.partition.experts(mixture.experts)
    experts = _build_experts(weights, name, mixture, own, activation)
    mark_for_tuning(experts, mixture.chosen, mixture.experts)
    if len(own) == mixture.experts:
        return experts
    ids = [e - own.start if e in own else len(own) for e in range(mixture.experts)]
    local_ids = torch.tensor(ids).to(weights.device)
    return lambda x, chosen, shares: experts(x, local_ids[chosen], shares)


def _build_experts(
    weights: Weights, name: str, mixture: Mixture, own: range, activation: Activation
) -> Experts:
    """They may be stored as matrices of their own, or as two stacks."""
    hidden, count, width = weights.network.hidden_size, len(own), mixture.width
    halves = (f"{name}.{e}.{half}_proj" for e in own for half in ("gate", "up"))
    gate_ups = [Piece.whole(module, width, hidden) for module in halves]
    downs = [Piece.whole(f"{name}.{e}.down_proj", hidden, width) for e in own]

    def read_stack(module: str, *shape: int) -> StoredWeight:
        stack = weights.read(f"{name}.{module}", mixture.experts, *shape)
        return StoredWeight([stack[own.start : own.stop]], (count, *shape), weights.dtype)

    if any(is_int4(weights, piece.module) for piece in gate_ups + downs):
        ups, outs = _concatenate_int4(weights, gate_ups), _concatenate_int4(weights, downs)
        if ups is None or outs is None:
            raise LoadError(f"The matrices of {name} are not all stored in the same format.")
        return weights.kernels.int4_experts(ups.stacked(count), outs.stacked(count), activation)
    fp8 = _wants_fp8(weights, gate_ups + downs)
    if weights.shape(f"{name}.gate_up_proj") is not None:
        gate_up = read_stack("gate_up_proj", 2 * width, hidden)
        down = read_stack("down_proj", hidden, width)
        if fp8:
            first, second = _quantize_stack(weights, gate_up), _quantize_stack(weights, down)
            return weights.kernels.fp8_experts(first, second, activation)
    elif fp8:
        first, second = _concatenate_fp8(weights, gate_ups), _concatenate_fp8(weights, downs)
        return weights.kernels.fp8_experts(first.stacked(count), second.stacked(count), activation)
    else:
        gate_up = _read_all(weights, gate_ups, count, 2 * width)
        down = _read_all(weights, downs, count, hidden)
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


def _wants_fp8(weights: Weights, pieces: list[Piece]) -> bool:
    policy = weights.quantization
    sizes = (len(side) for piece in pieces for side in (piece.rows, piece.columns))
    if not policy.native or any(size % FP8_MULTIPLE for size in sizes):
        return False
    return policy.asked or all(_scale_name(weights, piece.module) for piece in pieces)


def _read_all(weights: Weights, pieces: list[Piece], *outputs: int) -> StoredWeight:
    matrices = [_dequantized(weights, _read(weights, piece)) for piece in pieces]
    return StoredWeight(matrices, (*outputs, len(pieces[0].columns)), weights.dtype)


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


def _concatenate_int4(weights: Weights, pieces: list[Piece]) -> int4.Int4Tensor | None:
    """Join the pieces into one 4-bit matrix. Returns None unless all are in one 4-bit scheme."""
    if not all(is_int4(weights, piece.module) for piece in pieces):
        return None
    matrices = [read_int4(weights, p.module, *p.shape).part(*p.index) for p in pieces]
    return int4.join(matrices, weights.device) if int4.can_join(matrices) else None


def _concatenate_fp8(weights: Weights, pieces: list[Piece]) -> Fp8Tensor:
    """Join the pieces into one FP8 matrix, quantizing any that is not stored in the right way."""
    heights = [len(piece.rows) for piece in pieces]
    values = torch.empty(sum(heights), len(pieces[0].columns), device=weights.device, dtype=FP8)
    block, scales = weights.quantization.held_block, []
    # A piece may start or end inside a stored block, so blocks are cut to a height that fits all.
    height = math.gcd(block[0], *heights, *(p.rows.start for p in pieces)) if block else 1
    for piece, place in zip(pieces, values.split(heights), strict=True):
        part = _read(weights, piece)
        if not isinstance(part, Fp8Tensor) or (part.block and not block):
            part = quantize(
                (part.dequantize() if isinstance(part, Fp8Tensor) else part).to(weights.device)
            )
        place.copy_(part.values)
        bands = torch.arange(0, len(place), height, device=weights.device)
        scales.append(part.scales[bands // (part.block[0] if part.block else 1)])
    return Fp8Tensor(values, torch.cat(scales), block and (height, block[1]))


def _dequantized(weights: Weights, matrix: Tensor | Fp8Tensor) -> Tensor:
    return matrix.dequantize().to(weights.dtype) if isinstance(matrix, Fp8Tensor) else matrix


def _read(weights: Weights, piece: Piece) -> Tensor | Fp8Tensor:
    """Read a piece as it is stored, with its scales if it is in FP8."""
    name, (rows, inputs) = piece.module, piece.shape
    scale_name = _scale_name(weights, name)
    if scale_name is None:
        return weights.read(f"{name}.weight", rows, inputs)[piece.index]
    matrix = weights.read(f"{name}.weight", rows, inputs, dtypes=(FP8,))[piece.index]
    weights.skip(f"{name}.input_scale")  # we find a scale for each row in the forward pass
    matrix = matrix.to(weights.device)
    if block := weights.quantization.block:
        shape = -(-rows // block[0]), -(-inputs // block[1])
        scales = weights.take(scale_name, *shape, dtype=torch.float32)
        return Fp8Tensor(matrix, *_block_scales(scales, block, piece))
    found = weights.shape(scale_name)
    if found is None or found not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise LoadError(f"The tensor {scale_name} has shape {found}: not one scale, nor one a row.")
    scales = weights.take(scale_name, *found, dtype=torch.float32)
    return Fp8Tensor(matrix, scales.view(-1, 1).expand(rows, 1)[piece.index[0]])


def _block_scales(
    scales: Tensor, block: tuple[int, int], piece: Piece
) -> tuple[Tensor, tuple[int, int]]:
    """A piece's scales and their block, which is lower if the piece starts inside a stored one."""
    rows, columns, width = piece.rows, piece.columns, block[1]
    height = math.gcd(block[0], rows.start)
    bands = torch.arange(rows.start, rows.stop, height, device=scales.device) // block[0]
    return scales[bands, columns.start // width : -(-columns.stop // width)], (height, width)


def _scale_name(weights: Weights, name: str) -> str | None:
    """The name of a matrix's FP8 scales, or None if it has none."""
    # Despite its name, the second also multiplies the stored values.
    names = (f"{name}.weight_scale", f"{name}.weight_scale_inv")
    found = (name for name in names if weights.shape(name) is not None)
    return next(found, None) if weights.quantization.stored else None
