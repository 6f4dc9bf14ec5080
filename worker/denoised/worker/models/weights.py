"""A checkpoint's tensors under Llama's names: checked, fused, and placed on the device."""

import math
import re

import torch
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.plain import Linear
from denoised.worker.kernels.set import Kernels
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.shards import Source


class Weights:
    def __init__(
        self,
        source: Source,
        network: Architecture,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.network, self.kernels, self.device, self.dtype = network, kernels, device, dtype
        self._source = source
        self._unread = set(source.shapes)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.read(name, *shape).to(self.device, dtype or self.dtype, copy=True)

    def join(self, parts: dict[str, int], *shape: int) -> Tensor:
        """Tensors, given as name and number of rows, one below another."""
        joined = torch.empty(sum(parts.values()), *shape, device=self.device, dtype=self.dtype)
        for (name, rows), room in zip(
            parts.items(), joined.split(list(parts.values())), strict=True
        ):
            room.copy_(self.read(name, rows, *shape))
        return joined

    def linear(self, parts: dict[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """One layer that does the work of all the named ones."""
        weight = self.join({f"{name}.weight": rows for name, rows in parts.items()}, inputs)
        biases = {f"{name}.bias": rows for name, rows in parts.items()}
        return self.kernels.linear(weight, self.join(biases) if bias else None)

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor as stored, perhaps as a view of its file."""
        stored = self._stored_name(name)
        found = self._source.shapes.get(stored)
        if found is None:
            raise LoadError(f"The checkpoint lacks the tensor {stored}.")
        if found != shape:
            raise LoadError(f"The tensor {stored} has shape {found}; config.json implies {shape}.")
        self._unread.discard(stored)
        tensor = self._source.read(stored)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise LoadError(f"The tensor {stored} is {tensor.dtype}, which is not implemented.")
        return tensor

    def share(self, name: str) -> float:
        """The part of the checkpoint's values that this tensor holds."""
        shapes = self._source.shapes
        return math.prod(shapes[self._stored_name(name)]) / sum(map(math.prod, shapes.values()))

    def skip(self, name: str) -> None:
        self._unread.discard(self._stored_name(name))

    def check_all_used(self) -> None:
        """A tensor left over means an option that we would silently get wrong."""
        unused = self.network.unused
        left = sorted(n for n in self._unread if not any(re.search(p, n) for p in unused))
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint has the tensor {left[0]}{more}, which nothing uses.")

    def _stored_name(self, name: str) -> str:
        for ours, theirs in self.network.renames:
            name = name.replace(ours, theirs)
        return name
