"""Reference kernels for a mixture of experts: routing, the experts, and combining their output."""

from collections.abc import Callable

import torch
from torch import Tensor

from denoised.worker.kernels.reference import rowwise
from denoised.worker.kernels.reference.rowwise import Activation, Linear, norm

# Takes x [rows, hidden], and the chosen experts and their float32 weights, both [rows, k].
# Returns the weighted sum of the experts' outputs, [rows, hidden]. An id equal to the number of
# experts stands for one that is on another rank, and adds nothing.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def experts(
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    linear: Callable[[Tensor, Tensor | None], Linear] = rowwise.linear,
) -> Experts:
    """Build the experts from `gate_up` and `down`.

    Their shapes are [experts, 2 * width, hidden] and [experts, hidden, width].
    """
    return grouped([linear(w, None) for w in gate_up], [linear(w, None) for w in down], activation)


def grouped(gate_ups: list[Linear], downs: list[Linear], activation: Activation) -> Experts:
    """Build the experts from their linear layers. Each runs once, on the rows that chose it."""
    layers = list(zip(gate_ups, downs, strict=True))

    def run(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ids, order = chosen.flatten().sort(stable=True)
        *sizes, elsewhere = ids.bincount(minlength=len(layers) + 1).tolist()
        groups = x[order[: len(order) - elsewhere] // chosen.shape[1]].split(sizes)
        outputs = [
            second(rowwise.gate(first(rows), activation))
            for (first, second), rows in zip(layers, groups, strict=True)
            if len(rows)
        ]
        outputs.append(x.new_zeros(elsewhere, x.shape[1]))
        unsorted = x.new_empty(len(order), x.shape[1]).index_copy_(0, order, torch.cat(outputs))
        return (unsorted.view(*chosen.shape, -1) * weights[:, :, None]).sum(1).to(x.dtype)

    return run


def route(
    logits: Tensor, count: int, renormalise: bool, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Choose each row's best `count` experts, from router `logits` of [rows, experts].

    Returns their ids and their float32 weights, both [rows, count]. The weights are a softmax over
    all experts, or with `renormalise` over the chosen ones, times any `scales` of [experts].
    """
    if renormalise:
        best, chosen = logits.topk(count)
        shares = best.softmax(1, torch.float32)
    else:
        shares, chosen = logits.softmax(1, torch.float32).topk(count)
    return chosen, shares if scales is None else shares * scales[chosen]


def blend(
    x: Tensor,
    dense: Tensor,
    routed: Tensor,
    weights: Tensor,
    scalars: Tensor,
    roles: Tensor,
    eps: float,
) -> Tensor:
    """End a DiffusionGemma layer: add both MLPs' outputs to the residual `x`, and scale the sum.

    `x`, `dense` and `routed` are [rows, hidden]. `weights` is [3, hidden], for the norms of
    `dense`, `routed` and their sum. `roles`, [rows], picks each row's factor from `scalars`, [2].
    """
    both = norm(dense, weights[0], eps) + norm(routed, weights[1], eps)
    return (x + norm(both, weights[2], eps)) * scalars[roles, None]
