"""Tensor parallelism: which heads, MLP columns and experts of each layer a rank holds.

Each rank computes a partial output of attention and of the MLP, and an all-reduce sums them. Norms
and routers are whole on every rank, and so is the residual stream.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Architecture, LayerShape

# An MLP is cut at a multiple of one of these, since kernels and quantized formats work in groups.
_COLUMN_UNITS = (128, 64, 32)
_LEAST_UNIT = 16  # which FP8 needs, so it is used even if the parts are uneven
_MOST_UNEVEN = 1.05  # the widest rank's columns, over an equal share


def _alone(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Partition:
    """One rank's place among `size` ranks. By default it is alone, and holds everything."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = _alone  # the sum over all ranks; it may be in place

    def heads(self, layer: LayerShape) -> tuple[range, range]:
        """This rank's query heads and KV heads. With too few KV heads, ranks hold copies of one."""
        group = layer.heads // layer.key_heads
        if layer.key_heads >= self.size:
            keys = _share(layer.key_heads, self.rank, self.size)
            return range(keys.start * group, keys.stop * group), keys
        copies = self.size // layer.key_heads
        key, copy = divmod(self.rank, copies)
        own = _share(group, copy, copies)
        return range(key * group + own.start, key * group + own.stop), range(key, key + 1)

    def columns(self, width: int) -> range:
        """This rank's part of a dense MLP's intermediate size."""

        def in_units(unit: int, rank: int) -> range:
            units = _share(-(-width // unit), rank, self.size)
            return range(units.start * unit, min(units.stop * unit, width))

        def is_even(unit: int) -> bool:
            widths = [len(in_units(unit, rank)) for rank in range(self.size)]
            return min(widths) > 0 and max(widths) <= _MOST_UNEVEN * width / self.size

        least = _LEAST_UNIT if width >= _LEAST_UNIT * self.size else 1
        return in_units(next(filter(is_even, _COLUMN_UNITS), least), self.rank)

    def experts(self, count: int) -> range:
        return _share(count, self.rank, self.size)


WHOLE = Partition()


def _share(count: int, rank: int, size: int) -> range:
    """A rank's run of `count` items. No rank gets more than rank 0."""
    return range(-(-count * rank // size), -(-count * (rank + 1) // size))


def check_divides(network: Architecture | None, size: int) -> None:
    """Raise LoadError, which names the sizes that would do, unless `size` ranks can share it."""
    if size == 1:
        return
    if network is None:
        raise LoadError(
            f"--tensor-parallel {size} cannot divide a masked LM. The sizes that do: 1."
        )
    layers = set(network.layers)
    most = min(layer.heads for layer in layers)
    sizes = [n for n in range(1, most + 1) if all(_divides(layer, n) for layer in layers)]
    if size not in sizes:
        counts = {
            "attention heads": {layer.heads for layer in layers},
            "KV heads": {layer.key_heads for layer in layers},
            "experts": {layer.mixture.experts for layer in layers if layer.mixture},
        }
        facts = [f"{' or '.join(map(str, sorted(n)))} {what}" for what, n in counts.items() if n]
        raise LoadError(
            f"--tensor-parallel {size} does not divide this model, which has {', '.join(facts)}. "
            f"The sizes that do: {', '.join(map(str, sizes))}."
        )


def _divides(layer: LayerShape, size: int) -> bool:
    counts = [layer.heads, *([layer.mixture.experts] if layer.mixture else [])]
    if size == 2:  # two ranks can share an odd number: rank 0 takes one more
        return min(counts) >= 2
    whole_keys = layer.key_heads % size == 0 or size % layer.key_heads == 0
    return whole_keys and all(count % size == 0 for count in counts)
