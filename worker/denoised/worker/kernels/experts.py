"""Experts, grouped: each runs once, on just the rows that chose it."""

from collections.abc import Callable

import torch
from torch import Tensor

from denoised.worker.kernels import plain
from denoised.worker.kernels.plain import Activation, Linear

# Rows, then each row's chosen experts and their float32 weights, [rows, k].
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def experts(
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    linear: Callable[[Tensor, Tensor | None], Linear] = plain.linear,
) -> Experts:
    """`gate_up` is [experts, 2 * width, hidden] and `down` is [experts, hidden, width]."""
    return grouped([linear(w, None) for w in gate_up], [linear(w, None) for w in down], activation)


def grouped(gate_ups: list[Linear], downs: list[Linear], activation: Activation) -> Experts:
    layers = list(zip(gate_ups, downs, strict=True))

    def run(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ids, order = chosen.flatten().sort(stable=True)
        groups = x[order // chosen.shape[1]].split(ids.bincount(minlength=len(layers)).tolist())
        outputs = [
            second(plain.gate(first(rows), activation))
            for (first, second), rows in zip(layers, groups, strict=True)
            if len(rows)
        ]
        unsorted = x.new_empty(len(order), x.shape[1]).index_copy_(0, order, torch.cat(outputs))
        return (unsorted.view(*chosen.shape, -1) * weights[:, :, None]).sum(1).to(x.dtype)

    return run
