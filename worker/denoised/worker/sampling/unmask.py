"""Unmask orders and quotas: which of the competing positions a step accepts.

Tensors are [candidates, positions], with a row for each `Candidates`, padded on the right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Final, cast

import torch
from torch import Tensor

from denoised.worker.config.registry import Registry
from denoised.worker.errors import LoadError


@dataclass(slots=True)
class Confidence:
    """How sure the model is of each position. The values in the padding are arbitrary.

    A batch computes only the fields that its orders read, so an order must read the same fields
    at every call.
    """

    probability: Tensor  # of the token that was drawn
    margin: Tensor  # the highest probability minus the second highest
    entropy: Tensor  # in nats
    position: Tensor  # int64, counted from the start of the prompt
    random: Tensor  # uniform from 0 to 1, and a function of the seed, the position and the step


# An order gives each position a priority. The highest is unmasked first, and ties go left. It runs
# on the device for the whole batch, so it should read no value back, as `item()` or an `if` would.
UnmaskOrder = Callable[[Confidence], Tensor]

ORDERS: Registry[UnmaskOrder] = Registry("denoised.worker.sampling", "denoised.unmask_orders")
ENTROPY_ORDER: Final = "entropy"  # an entropy bound always ranks by this one

ORDERS.register("confidence", lambda confidence: confidence.probability)
ORDERS.register("margin", lambda confidence: confidence.margin)
ORDERS.register(ENTROPY_ORDER, lambda confidence: -confidence.entropy)
ORDERS.register("left_to_right", lambda confidence: -confidence.position)
ORDERS.register("random", lambda confidence: confidence.random)


def is_built_in(order: str) -> bool:
    return getattr(ORDERS[order], "__module__", None) == __name__


class _FieldRecorder:
    """Stands in for a `Confidence`, and records which fields are read."""

    def __init__(self) -> None:
        self.fields: set[str] = set()
        ones = torch.ones(2, 3)
        self._example = Confidence(ones, ones, ones, torch.arange(3).repeat(2, 1), ones)

    def __getattr__(self, name: str) -> object:
        self.fields.add(name)
        return getattr(self._example, name)


@cache
def fields_read_by(order: str) -> frozenset[str]:
    """The fields of `Confidence` that an order reads, found by calling it once on an example.

    They must be known beforehand, as entropy comes from the same pass over the logits as the rest.
    """
    recorder = _FieldRecorder()
    if ORDERS[order](cast(Confidence, recorder)).shape != (2, 3):
        raise ValueError("its result should be [candidates, positions]")
    return frozenset(recorder.fields)


def check_orders() -> None:
    """Raise LoadError for an order that would fail in the middle of a batch."""
    for order in ORDERS:
        try:
            fields_read_by(order)
        except Exception as error:  # from a plugin's code
            raise LoadError(f"The unmask order {order} does not work: {error!r}") from error


def factor_quota(probability: Tensor, padding: Tensor, factor: Tensor) -> Tensor:
    """Fast-dLLM's rule: accept the k-th best if its probability is 1 - factor / (k + 1) or more.

    A single position that this would leave is accepted too. `factor` and the result are
    [candidates, 1].
    """
    ordered = probability.masked_fill(padding, -torch.inf).sort(dim=1, descending=True).values
    k = torch.arange(1, ordered.shape[1] + 1, device=ordered.device)
    count = ((k == 1) | (ordered >= 1 - factor / (k + 1))).cumprod(1).sum(1, keepdim=True)
    return count + ((~padding).sum(1, keepdim=True) - count == 1)


def entropy_quota(ascending: Tensor, bound: Tensor) -> Tensor:
    """How many of the lowest entropies add up to at most `bound`, not counting their largest.

    `bound` and the result are [candidates, 1].
    """
    return (ascending.cumsum(1) - ascending <= bound).sum(1, keepdim=True)
