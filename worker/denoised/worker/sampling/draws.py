"""Random draws as pure functions of the seed, the purpose, the position and the step.

So the rest of the batch, the length of a draft and a takeover cannot affect them.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from denoised.worker.kernels.reference.scores import CHUNK
from denoised.worker.sampling.distribution import Distribution

# SplitMix64's constants, as signed integers: torch has no unsigned 64-bit arithmetic.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # so that adding a half is exact in float32


class Purpose(IntEnum):
    """Keeps the draws for one position and step independent of each other."""

    TOKEN = 1
    NOISE = 2
    REDRAW = 3
    ORDER = 4


def draw_keys(
    seeds: NDArray[np.uint64], purpose: Purpose, positions: ArrayLike, steps: ArrayLike
) -> NDArray[np.int64]:
    """One hash for each position, from which its random numbers follow."""
    keys = seeds
    for counter in (purpose, positions, steps):
        keys = keys + (np.asarray(counter, np.uint64).reshape(-1) + 1) * np.uint64(_STRIDE % 2**64)
        for shift, factor in _ROUNDS:
            keys = (keys ^ (keys >> shift)) * np.uint64(factor % 2**64)
        keys ^= keys >> 31
    return keys.view(np.int64)


def uniform(keys: NDArray[np.int64]) -> NDArray[np.float32]:
    """A number from 0 up to 1 for each key."""
    return np.asarray((keys & (2**_BITS - 1)) / 2**_BITS, np.float32)


class Draws:
    """The source of randomness. A test can replace it to share its draws with an oracle."""

    def noise(self, seed: int, positions: Sequence[int], step: int, vocab_size: int) -> list[int]:
        """A uniformly random token for each position."""
        keys = draw_keys(np.array([seed], np.uint64), Purpose.NOISE, positions, step)
        tokens: list[int] = (keys % vocab_size).tolist()
        return tokens

    def tokens(self, distribution: Distribution, keys: Tensor) -> Tensor:
        """One token a row, by Gumbel-max over the vocabulary's chunks and then inside one.

        `keys` and the result are [rows]. Inverting a cumulative sum would be simpler, but rounding
        in the sum moves every later boundary, so a job's tokens would depend on its batch.
        """
        chunks = distribution.chunk_log_mass()
        noise = _gumbel(keys, chunks.shape[1] + CHUNK)
        ids, values = distribution.inside((chunks + noise[:, CHUNK:]).argmax(1, keepdim=True))
        return ids.gather(1, (values + noise[:, :CHUNK]).argmax(1, keepdim=True))[:, 0]


def _gumbel(keys: Tensor, count: int) -> Tensor:
    bits = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _STRIDE
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    numbers = (((bits >> (64 - _BITS)) & (2**_BITS - 1)) + 0.5) / 2**_BITS
    return -torch.log(-numbers.log())
