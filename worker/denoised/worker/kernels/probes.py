"""A small, awkward input for each operation, on which a tuned form must match the plain one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from denoised.worker.kernels import fp8
from denoised.worker.kernels.batch import PAGE, Batch, Heads, Segment, tiles_of
from denoised.worker.kernels.scores import Scores
from denoised.worker.kernels.set import Kernels


class Inputs:
    """Random tensors that are the same each time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)

    def of(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _linear(form: Any, inputs: Inputs, store: Any = lambda weight: weight) -> Iterator[Tensor]:
    for rows, bias in ((1, None), (37, inputs.normal(80))):
        yield form(store(inputs.normal(80, 96, scale=0.1)), bias)(inputs.normal(rows, 96))


def _experts(form: Any, inputs: Inputs, store: Any = lambda weight: weight) -> Iterator[Tensor]:
    for rows, activation in ((3, "silu"), (75, "gelu")):
        gate_up, down = inputs.normal(6, 160, 144, scale=0.1), inputs.normal(6, 144, 80, scale=0.1)
        shares, chosen = inputs.normal(rows, 5).float().softmax(1).topk(2)  # one is never chosen
        yield form(store(gate_up), store(down), activation)(
            inputs.normal(rows, 144), chosen, shares
        )


def _norm(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    for weight in (None, inputs.normal(80)):
        yield form(inputs.normal(5, 80), weight, 0.1)


def _add_norm(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    yield from form(inputs.normal(5, 80), inputs.normal(5, 80), inputs.normal(80), 0.1)


def _gate(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    for activation in ("silu", "gelu"):
        yield form(inputs.normal(3, 2200), activation)


def _attend(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    """A causal prompt, a block with its commit, and one row, on scattered pages."""
    tables = [[9, 2, 7, 4, 11], [3, 12, 1], [10, 5, 8, 6, 13]]
    spans = [range(70), range(24, 40), range(77, 78)]
    positions = inputs.of([at for span in spans for at in span])
    slots = [
        t[at // PAGE] * PAGE + at % PAGE for t, s in zip(tables, spans, strict=True) for at in s
    ]
    ends = [*range(1, 71), *[32] * 8, *[40] * 8, 78]
    segments = [
        Segment(slice(0, 70), 70, 0, "causal", whole=True),
        Segment(slice(70, 86), 40, 5, "mixed", whole=False),
        Segment(slice(86, 87), 78, 8, "full", whole=False),
    ]
    pages, tiles = inputs.of([page for t in tables for page in t]), inputs.of(tiles_of(segments))
    per_row = positions, positions, inputs.of(slots), inputs.of(ends), positions
    frequencies = inputs.normal(16).float().abs()
    norms = inputs.normal(48), inputs.normal(48)
    for heads in (
        Heads(2, 2, 32, 0.2, frequencies, 1e-6),
        Heads(6, 2, 48, 0.1, frequencies, 0.1, *norms, 21, value_norm=True, values_from_keys=True),
    ):
        width = (heads.queries + heads.keys * (2 - heads.values_from_keys)) * heads.size
        cache = inputs.normal(14 * PAGE, 2, heads.keys, heads.size)
        batch = Batch(*per_row, positions, positions, tiles, pages, segments, store=True)
        yield form(inputs.normal(87, width), heads, cache, batch)
        yield cache


def _scores(inputs: Inputs) -> tuple[Scores, Tensor]:
    logits = inputs.normal(4, 1100, scale=2)
    logits[:, 600] = 20
    scores = Scores(logits, inputs.of([1.0, 0.5, 2.0, 1.0]), banned=600, cap=10.0)
    return scores, scores.values().logsumexp(1)


def _summarise(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    scores, _ = _scores(inputs)
    yield from form(scores, True)
    yield from form(replace(scores, cap=None, floor=inputs.of([0.0, 1.0, -1.0, 2.0])), False)[:2]


def _probabilities(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    yield form(*_scores(inputs))


def _floor(form: Any, inputs: Inputs) -> Iterator[Tensor]:
    scores, log_total = _scores(inputs)
    top_k, top_p = inputs.of([1100.0, 900.0, 1100.0, 5.0]), inputs.of([1.0, 1.0, 0.0, 0.7])
    yield (scores.logits >= form(scores, log_total, top_k, top_p)[:, None]).sum(1).log()


_PROBES: dict[str, Callable[[Any, Inputs], Iterator[Tensor]]] = {
    "linear": _linear,
    "experts": _experts,
    "fp8_linear": lambda form, inputs: _linear(form, inputs, fp8.quantize),
    "fp8_experts": lambda form, inputs: _experts(form, inputs, fp8.quantize),
    "norm": _norm,
    "add_norm": _add_norm,
    "gate": _gate,
    "attend": _attend,
    "summarise": _summarise,
    "probabilities": _probabilities,
    "floor": _floor,
}


def probe(operation: str, form: Any, device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    return _PROBES[operation](form, Inputs(device, dtype))


@torch.inference_mode()
def measure_error(operation: str, tuned: Any, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the tuned form's outputs."""
    got, wanted = (
        probe(operation, f, device, dtype) for f in (tuned, getattr(Kernels(), operation))
    )
    return float(
        torch.stack([relative_error(*pair) for pair in zip(got, wanted, strict=True)]).max()
    )


def relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    return (
        (got.double() - wanted.double()).square().sum().div(wanted.double().square().sum()).sqrt()
    )
