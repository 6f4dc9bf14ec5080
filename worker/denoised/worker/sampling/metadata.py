"""What the sampler needs to know about one pass, as arrays that go to the device together."""

from copy import copy
from enum import IntEnum
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from denoised.worker.config.params import ResolvedParams
from denoised.worker.sampling.draws import Purpose, draw_keys, uniform
from denoised.worker.sampling.logits_processor import ProcessedRows, processor_arrays
from denoised.worker.sampling.step import Candidates, Controls, has_min_p_or_typical_p, has_penalty
from denoised.worker.sampling.unmask import ENTROPY_ORDER, fields_read_by

# Controls copy at most this many logits at once, which bounds their memory whatever the batch.
CHUNK_LOGITS = 2**26
# A lower temperature is greedy in effect, and scaling by it could overflow.
_MIN_TEMPERATURE = 1e-6
_MAX_VALUE = 1e30  # float32 can still add such numbers

_T = TypeVar("_T")  # a number on the host, and a tensor of the batch's numbers on the device


class SamplingRequest(NamedTuple):
    """One job's `Candidates`, and where their rows are in the flat batch."""

    candidates: Candidates
    params: ResolvedParams
    first_row: int = 0  # of the job's step input
    unconditional_offset: int = 0  # with `cfg_scale`: from a row to its copy without the prompt


class RowParams(NamedTuple, Generic[_T]):
    """The fields of the array `row_params`. On the device each is [rows]."""

    scale: _T  # 1 / the model's own temperature
    draw_scale: _T  # 1 / (the model's temperature * the job's)
    sampled: _T  # 0 for a greedy row
    top_k: _T
    top_p: _T
    cfg_scale: _T
    end_tokens_last: _T


class AcceptRules(NamedTuple, Generic[_T]):
    """The fields of the array `accept_rules`. On the device each is [candidates, 1]."""

    quota: _T
    threshold: _T
    order: _T  # an index into `SamplingMetadata.orders`
    factor: _T  # 0 if there is none
    entropy_bound: _T


class ScoredToken(IntEnum):
    """Which token of a row gets a logprob."""

    DRAWN = 0
    BEST = 1
    GIVEN = 2


class SamplingMetadata:
    """Arrays, and flags by which the sampler skips the work that no job asked for.

    It keeps no reference to a job. A "row" is a row of the logits, unless it says otherwise.
    `arrays` always holds:

        rows          [rows + guided]               the rows of the flat batch that the head sees
        cells         [candidates, positions]       each position's row, padded with -1
        row_params    [RowParams, rows]
        accept_rules  [AcceptRules, candidates, 1]

    and if some job needs them:

        guided        [guided]     rows with `cfg_scale`, whose unconditional copies end `rows`
        keys          [rows]       of the random draws
        positions     [rows]       for the unmask order
        random        [rows]       for the unmask order
        pinned        [2, pinned]  row, and the token that it must keep
        scored        [3, scored]  row, ScoredToken, and the token if it is GIVEN

    It also holds the arrays that `chunks` name.
    """

    any_sampled = False
    any_temperature = False  # other than 0 or 1
    any_top_k_or_top_p = False
    any_guided = False
    any_end_tokens_last = False
    any_factor = False
    any_entropy_bound = False
    any_alternatives = False  # a job wants the logprobs of the best tokens too
    confidence_fields: frozenset[str] = frozenset()  # those that the orders read

    def __init__(
        self,
        requests: list[SamplingRequest],
        vocab_size: int,
        chunk_logits: int = CHUNK_LOGITS,
        purpose: Purpose = Purpose.TOKEN,
    ) -> None:
        self.chunk_rows = chunk_logits // vocab_size or 1
        self.ranges: list[range] = []  # each request's rows
        self.orders: list[str] = []  # the unmask orders in use
        self.with_logprobs: set[int] = set()  # the requests that want them, by their first row
        self.chunks: list[dict[str, str]] = []  # each LogitsProcessor: field -> name in `arrays`
        sizes = [len(request.candidates.rows) for request in requests]
        self.arrays = self._common_arrays(requests, sizes, vocab_size)
        if self.any_guided:
            offsets = np.repeat([request.unconditional_offset for request in requests], sizes)
            rows, guided = self.arrays["rows"], offsets.nonzero()[0]
            self.arrays["guided"] = guided
            self.arrays["rows"] = np.concatenate([rows, (rows + offsets)[guided]])
        if self.any_sampled:
            self.arrays["keys"] = _keys(requests, sizes, purpose)
        if "random" in self.confidence_fields:
            self.arrays["random"] = uniform(_keys(requests, sizes, Purpose.ORDER))
        if "position" in self.confidence_fields:
            self.arrays["positions"] = np.array(_positions(requests), np.int64)

    def blank(self, rows: int, cells: tuple[int, int]) -> "SamplingMetadata":
        """A pass of this kind that has only padding, for a CUDA graph. It must have no controls.

        `cells` is the most candidates and the most positions of one.
        """
        blank = copy(self)
        blank.arrays = {name: np.zeros(rows, array.dtype) for name, array in self.arrays.items()}
        greedy = RowParams(1, 1, 0, _MAX_VALUE, 1, 0, 0)
        blank.arrays |= {
            "cells": np.full(cells, -1, np.int64),
            "row_params": np.array(greedy, np.float32)[:, None].repeat(rows, 1),
            "accept_rules": np.zeros((len(AcceptRules._fields), cells[0], 1), np.float32),
        }
        return blank

    def covers(self, other: "SamplingMetadata") -> bool:
        """Whether this blank has room for the other pass, and does all the work that it needs."""
        flags = [name for name, value in vars(other).items() if value is True]
        own, theirs = self.arrays["cells"].shape, other.arrays["cells"].shape
        return (
            other.arrays.keys() <= self.arrays.keys()
            and all(getattr(self, name) for name in flags)
            and (other.orders, other.any_entropy_bound) == (self.orders, self.any_entropy_bound)
            and theirs[0] <= own[0]
            and theirs[1] <= own[1]
        )

    def filled(self, ranges: list[range], arrays: dict[str, NDArray[Any]]) -> "SamplingMetadata":
        """A copy of this blank, with the ranges and arrays of a pass that it covers."""
        filled = copy(self)
        filled.ranges = ranges
        filled.arrays = {name: array.copy() for name, array in self.arrays.items()}
        for name, array in arrays.items():
            filled.arrays[name][tuple(map(slice, array.shape))] = array
        return filled

    def _common_arrays(
        self, requests: list[SamplingRequest], sizes: list[int], vocab_size: int
    ) -> dict[str, NDArray[Any]]:
        """Also sets the flags. One loop, as the GPU is idle while this runs."""
        rows: list[int] = []
        cells, row_params, rules, controlled = [], [], [], []
        first, widest = 0, max(sizes)
        for (candidates, params, first_row, offset), size in zip(requests, sizes, strict=True):
            own, first = range(first, first + size), first + size
            self.ranges.append(own)
            rows += [first_row + row for row in candidates.rows]
            cells.append([*own, *[-1] * (widest - size)])
            row_params.append(self._row_params(candidates, params, vocab_size))
            rules.append(self._accept_rules(candidates, params))
            self.any_guided |= offset > 0
            if candidates.controls:
                controlled.append((candidates, candidates.controls, params, own))
        arrays: dict[str, NDArray[Any]] = {
            "rows": np.array(rows, np.int64),
            "cells": np.array(cells, np.int64),
            "row_params": np.array(row_params, np.float32).T.repeat(sizes, 1),
            "accept_rules": np.array(rules, np.float32).T[:, :, None],
        }
        return arrays | self._control_arrays(controlled) if controlled else arrays

    def _row_params(
        self, candidates: Candidates, params: ResolvedParams, vocab_size: int
    ) -> RowParams[float]:
        model_temperature = candidates.temperature or 1
        sampled = params.temperature > 0 and not candidates.greedy
        if sampled:
            self.any_sampled = True
            self.any_temperature |= params.temperature != 1
            self.any_top_k_or_top_p |= params.top_k > 0 or params.top_p < 1
        self.any_end_tokens_last |= params.end_tokens_last
        return RowParams(
            scale=1 / max(model_temperature, _MIN_TEMPERATURE),
            draw_scale=1 / max(model_temperature * (params.temperature or 1), _MIN_TEMPERATURE),
            sampled=sampled,
            top_k=min(params.top_k, vocab_size) if sampled and params.top_k > 0 else vocab_size,
            top_p=params.top_p if sampled else 1,
            cfg_scale=params.cfg_scale and min(params.cfg_scale, _MAX_VALUE),
            end_tokens_last=params.end_tokens_last,
        )

    def _accept_rules(self, candidates: Candidates, params: ResolvedParams) -> AcceptRules[float]:
        factor = bound = 0.0
        if candidates.factor is not None:
            self.any_factor, factor = True, min(candidates.factor, _MAX_VALUE)
        if candidates.entropy_bound is not None:
            self.any_entropy_bound, bound = True, min(candidates.entropy_bound, _MAX_VALUE)
        order = ENTROPY_ORDER if bound else params.unmask_order
        if order not in self.orders:
            self.orders.append(order)
            self.confidence_fields |= fields_read_by(order)
        index = self.orders.index(order)
        return AcceptRules(candidates.quota, candidates.threshold, index, factor, bound)

    def _control_arrays(
        self, controlled: list[tuple[Candidates, Controls, ResolvedParams, range]]
    ) -> dict[str, NDArray[Any]]:
        pinned: list[tuple[int, int]] = []
        scored: list[tuple[int, int, int]] = []
        chunker = _Chunker(self.chunk_rows)
        for candidates, controls, params, rows in controlled:
            pinned += enumerate(controls.pinned, rows.start)
            if controls.alternatives is not None:
                self.with_logprobs.add(rows.start)
                self.any_alternatives |= controls.alternatives > 0
                written = ScoredToken.BEST if candidates.entropy_bound else ScoredToken.DRAWN
                which = ScoredToken.GIVEN if controls.given else written
                given = controls.given or [0] * len(rows)
                scored += zip(rows, [which] * len(rows), given, strict=True)
            if not controls.given:
                free = list(zip(rows, candidates.positions, strict=True))[len(controls.pinned) :]
                cells = [cell for cell in free if _needs_processing(params, controls, cell[1])]
                chunker.add(params, controls, cells)
        arrays: dict[str, NDArray[Any]] = {}
        for number, parts in enumerate(chunker.chunks):
            names = {}
            for field, array in processor_arrays(parts).items():
                names[field] = name = f"chunk {number} {field}"
                arrays[name] = array
            self.chunks.append(names)
        if pinned:
            arrays["pinned"] = np.array(pinned, np.int64).T
        if scored:
            arrays["scored"] = np.array(scored, np.int64).T
        return arrays


class _Chunker:
    """Groups the rows that need a logits processor into chunks of `size` rows."""

    def __init__(self, size: int) -> None:
        self.chunks: list[list[ProcessedRows]] = []
        self._size, self._room = size, 0

    def add(self, params: ResolvedParams, controls: Controls, cells: list[tuple[int, int]]) -> None:
        """`cells` are pairs of a row and its position."""
        while cells:
            if not self._room:
                self.chunks.append([])
                self._room = self._size
            taken, cells = cells[: self._room], cells[self._room :]
            rows, positions = map(list, zip(*taken, strict=True))
            self.chunks[-1].append(ProcessedRows(params, controls, rows, positions))
            self._room -= len(taken)


def _needs_processing(params: ResolvedParams, controls: Controls, position: int) -> bool:
    index, decay = position - controls.origin, params.length_penalty
    return bool(
        position in controls.masks
        or params.logit_bias
        or has_penalty(params)
        or (has_min_p_or_typical_p(params) and params.temperature)
        or index < params.min_tokens
        or (decay and index > decay.start_index)
    )


def _keys(requests: list[SamplingRequest], sizes: list[int], purpose: Purpose) -> NDArray[np.int64]:
    pairs = [(request.params.seed, request.candidates.step) for request in requests]
    seeds, steps = np.array(pairs, np.uint64).T.repeat(sizes, 1)
    return draw_keys(seeds, purpose, _positions(requests), steps)


def _positions(requests: list[SamplingRequest]) -> list[int]:
    return list(chain(*[request.candidates.positions for request in requests]))
