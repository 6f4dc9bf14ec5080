"""The plain forms of choosing a row's experts, and of DiffusionGemma's use of their output."""

import torch
from torch import Tensor

from denoised.worker.kernels.plain import norm


def route(
    logits: Tensor, count: int, renormalise: bool, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's best experts, and their float32 shares of a softmax times their scales."""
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
    """Norm each MLP's output and then their sum, by the three `weights`; add it; and scale."""
    both = norm(dense, weights[0], eps) + norm(routed, weights[1], eps)
    return (x + norm(both, weights[2], eps)) * scalars[roles, None]
