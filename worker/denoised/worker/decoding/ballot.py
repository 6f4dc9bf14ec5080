"""All the choices of one pass, as a few arrays that go to the device together."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoised.worker.decoding.draws import Purpose, draw_keys
from denoised.worker.decoding.extras import Extras
from denoised.worker.decoding.strategy import Choice
from denoised.worker.plan import Plan

# Below this, a temperature is greedy in all but name, and scaling by it could overflow.
_COLDEST = 1e-6
_LARGEST = 1e30  # that float32 can still do sums with


class Order(IntEnum):
    confidence = 0
    margin = 1
    entropy = 2
    left_to_right = 3


@dataclass(frozen=True)
class Entry:
    choice: Choice
    plan: Plan
    first_row: int  # of the job's feed in the flat batch
    twin_offset: int  # from a row to its unprompted twin, under guidance

    @property
    def order(self) -> Order:
        return Order.entropy if self.choice.entropy_bound else Order[self.plan.unmask_order]


class Ballot:
    """The arrays, and what any of them needs: work that no job asked for is skipped."""

    def __init__(
        self, entries: list[Entry], vocab_size: int, purpose: Purpose = Purpose.TOKEN
    ) -> None:
        plans = [entry.plan for entry in entries]
        sampled = [plan for plan in plans if plan.temperature]
        self.entries = entries
        self.orders = {entry.order for entry in entries}
        self.sampled = bool(sampled)
        self.filtered = any(plan.top_k > 0 or plan.top_p < 1 for plan in sampled)
        self.guided = any(plan.cfg_scale for plan in plans) and any(map(_twin_offset, entries))
        self.ends_last = any(plan.end_tokens_last for plan in plans)
        self.factored = any(entry.choice.factor for entry in entries)
        self.bounded = any(entry.choice.entropy_bound for entry in entries)
        self.arrays = self._lay_out(vocab_size, purpose)
        self.extras: Extras | None = None
        if any(entry.choice.controls for entry in entries):
            self.extras = self._gather_extras(vocab_size)
            self.arrays |= self.extras.lay_out()

    def _gather_extras(self, vocab_size: int) -> Extras:
        extras, row = Extras(vocab_size), 0
        for entry in self.entries:
            if entry.choice.controls:
                extras.add(entry.choice, entry.choice.controls, entry.plan, row)
            row += len(entry.choice.rows)
        return extras

    def _lay_out(self, vocab_size: int, purpose: Purpose) -> dict[str, NDArray[Any]]:
        entries = self.entries
        sizes = [len(entry.choice.rows) for entry in entries]
        rows = np.array([e.first_row + row for e in entries for row in e.choice.rows], np.int64)
        widest, spans = max(sizes), pairwise(accumulate(sizes, initial=0))
        cells = np.array([[*range(a, b), *[-1] * (widest - b + a)] for a, b in spans], np.int64)
        sampling = np.array([_sampling(entry, vocab_size) for entry in entries], np.float32)
        arrays: dict[str, NDArray[Any]] = {
            "rows": rows,
            "cells": cells,
            "sampling": sampling.T.repeat(sizes, 1),
            "rules": np.array([_rules(entry) for entry in entries], np.float32).T[:, :, None],
        }
        if self.guided:
            offsets = np.repeat([_twin_offset(entry) for entry in entries], sizes)
            arrays["guided"] = guided = offsets.nonzero()[0]
            arrays["rows"] = np.concatenate([rows, (rows + offsets)[guided]])
        if self.sampled:
            seeds = np.array([entry.plan.seed for entry in entries], np.uint64).repeat(sizes)
            positions = [at for entry in entries for at in entry.choice.positions]
            steps = np.repeat([entry.choice.step for entry in entries], sizes)
            arrays["keys"] = draw_keys(seeds, purpose, positions, steps)
        return arrays


def _twin_offset(entry: Entry) -> int:
    """A prompt is scored without guidance."""
    controls = entry.choice.controls
    return 0 if controls and controls.given else entry.twin_offset


def _sampling(entry: Entry, vocab_size: int) -> tuple[float, ...]:
    plan = entry.plan
    temperature = entry.choice.temperature or plan.temperature or 1
    sampled = plan.temperature > 0
    return (
        1 / max(temperature, _COLDEST),
        sampled,
        min(plan.top_k, vocab_size) if sampled and plan.top_k > 0 else vocab_size,
        plan.top_p if sampled else 1,
        min(plan.cfg_scale, _LARGEST),
        plan.end_tokens_last,
    )


def _rules(entry: Entry) -> tuple[float, ...]:
    choice = entry.choice
    factor, bound = min(choice.factor or 0, _LARGEST), min(choice.entropy_bound or 0, _LARGEST)
    return choice.quota, choice.threshold, entry.order, factor, bound
