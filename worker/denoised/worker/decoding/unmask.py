"""Which positions a step decides. Tensors are [choices, positions], padded on the right."""

import torch
from torch import Tensor


def ranks(score: Tensor, valid: Tensor) -> Tensor:
    """0 for the highest score. Ties go left."""
    order = score.masked_fill(~valid, -torch.inf).sort(dim=1, descending=True, stable=True).indices
    places = torch.arange(score.shape[1], device=score.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places)


def factor_quota(confidence: Tensor, valid: Tensor, factor: Tensor) -> Tensor:
    """Fast-dLLM's rule: the k-th best goes along if its confidence is 1 - factor / (k + 1)."""
    ordered = confidence.masked_fill(~valid, -torch.inf).sort(dim=1, descending=True).values
    k = torch.arange(1, ordered.shape[1] + 1, device=ordered.device)
    count = ((k == 1) | (ordered >= 1 - factor / (k + 1))).cumprod(1).sum(1, keepdim=True)
    return count + (valid.sum(1, keepdim=True) - count == 1)


def entropy_quota(entropy: Tensor, valid: Tensor, bound: Tensor) -> Tensor:
    """As many of the lowest entropies as stay within the bound, not counting their largest."""
    ordered = entropy.masked_fill(~valid, torch.inf).sort(dim=1).values
    return (ordered.cumsum(1) - ordered <= bound).sum(1, keepdim=True)
