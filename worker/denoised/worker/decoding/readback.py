"""A pass's decisions go to the host as one flat tensor, so that a step waits for one read."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from denoised.worker.decoding.ballot import Ballot
from denoised.worker.decoding.strategy import Decision


def pack(by_row: list[Tensor], accepted: Tensor, scored: Iterable[Tensor]) -> Tensor:
    """`by_row` is tokens, best tokens, confidences and, under an entropy bound, entropies."""
    return torch.cat([*by_row, accepted.flatten(), *scored])


def read_decisions(packed: Tensor, ballot: Ballot) -> list[Decision | None]:
    """One for each choice. None marks logits that were not finite."""
    values, cells, rows = packed.cpu().numpy(), ballot.arrays["cells"], ballot.ranges[-1].stop
    rest = values[(4 if ballot.bounded else 3) * rows :]
    tokens, best = values[: 2 * rows].astype(int).reshape(2, rows).tolist()
    confidence = values[2 * rows : 3 * rows].tolist()
    entropy = values[3 * rows : 4 * rows].tolist() if ballot.bounded else []
    accepted = rest[: cells.size].astype(bool).reshape(cells.shape).tolist()
    scored: Iterator[list[float]] = iter(())
    if "scored" in ballot.arrays:
        scored = iter(rest[cells.size :].reshape(ballot.arrays["scored"].shape[1], -1).tolist())

    decisions: list[Decision | None] = []
    for entry, its_rows, kept in zip(ballot.entries, ballot.ranges, accepted, strict=True):
        own, size = slice(its_rows.start, its_rows.stop), len(its_rows)
        mean_entropy, controls = sum(entropy[own]) / size, entry.choice.controls
        decision = Decision(tokens[own], kept[:size], best[own], mean_entropy, own.start)
        if controls and controls.alternatives is not None:
            decision.scores = list(islice(scored, size))
        decisions.append(decision if math.isfinite(sum(confidence[own])) else None)
    return decisions
