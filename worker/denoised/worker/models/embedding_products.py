"""DiffusionGemma's two products with its embedding table on a CPU: the head and the expectation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from denoised.worker.kernels.cpu.backends import has_onednn
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference.rowwise import Linear, in_float32, widened

# Takes probabilities, [rows, vocabulary], and the table, and returns their product.
Product = Callable[[Tensor, Tensor], Tensor]

_INT8_ROWS = 4096  # which share the scale of a position's probabilities
# Gathering more of the table than this costs as much as a row of the whole product.
_SPARSE_SHARE, _INT8_SPARSE_SHARE = 1 / 64, 1 / 256
_INT8_ERROR = 2**-8  # less than rounding the table to int8 loses


def narrow_head(kernels: Kernels, table: Tensor) -> Linear:
    """A float32 head on an embedding table that stays in its stored 16 bits, to save 1.5 GB."""
    if kernels.backend("tied_linear").quantizes:
        return kernels.tied_linear(table, None)
    return in_float32(kernels.tied_linear, table, None)


def cpu_product(kernels: Kernels, table: Tensor) -> Product:
    """The product for this table. It is in int8 if the head is, which takes another copy."""
    if not kernels.backend("tied_linear").quantizes:
        return sparse_product
    layers = [kernels.tied_linear(piece.T, None) for piece in table.split(_INT8_ROWS)]

    def in_int8(probabilities: Tensor, table: Tensor) -> Tensor:
        expected = torch.zeros(len(probabilities), table.shape[1], dtype=torch.float32)
        for layer, piece in zip(layers, probabilities.split(_INT8_ROWS, 1), strict=True):
            expected += layer(piece)
        return expected.to(probabilities.dtype)

    return partial(sparse_product, dense=in_int8, error=_INT8_ERROR, share=_INT8_SPARSE_SHARE)


def dense_product(probabilities: Tensor, table: Tensor) -> Tensor:
    """`probabilities @ table`, in float32 unless this CPU can multiply both as they are."""
    if table.dtype == probabilities.dtype and has_onednn(table.dtype):
        return probabilities @ table
    expected = torch.zeros(len(probabilities), table.shape[1], dtype=torch.float32)
    for some, piece in widened(table):
        expected.addmm_(probabilities[:, some].float(), piece)
    return expected.to(probabilities.dtype)


def sparse_product(
    probabilities: Tensor,
    table: Tensor,
    dense: Product = dense_product,
    error: float = 0,
    share: float = _SPARSE_SHARE,
) -> Tensor:
    """Skip the tokens whose probabilities add up to under `error`, or their dtype's rounding error.

    Rows that are left with more than `share` of the vocabulary go to `dense`.
    """
    error = max(error, torch.finfo(probabilities.dtype).eps / 2)
    expected = probabilities.new_empty(len(probabilities), table.shape[1])
    flat = []
    for row, weights in enumerate(probabilities):
        if (ids := _tokens_that_count(weights, error, share)) is None:
            flat.append(row)
        else:
            expected[row] = weights[ids].float() @ table[ids].float()
    if flat:
        rest = probabilities if len(flat) == len(probabilities) else probabilities[flat]
        expected[flat] = dense(rest, table)
    return expected


def _tokens_that_count(weights: Tensor, error: float, share: float) -> Tensor | None:
    """The ids that hold all of a distribution but `error`, or None if they are many."""
    for cutoff in (error / 2**6, error / 2**12, error / len(weights)):  # the last always suffices
        is_small = weights < cutoff  # so a NaN is kept
        if len(weights) - is_small.count_nonzero() > len(weights) * share:
            break
        if (weights * is_small).sum(dtype=torch.float32) <= error:
            return (~is_small).nonzero()[:, 0]
    return None
