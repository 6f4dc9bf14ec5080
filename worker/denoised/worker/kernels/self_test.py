"""The self-test of each operation: small inputs of awkward sizes, and the error that is allowed.

Each case is a generator that runs a backend on random inputs and yields its outputs. It is run once
with the backend under test and once with the reference kernel, on the same inputs.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from denoised.worker.kernels.batch import PAGE, Batch, Heads, Segment, tiles_of
from denoised.worker.kernels.interface import KernelBackend, Kernels
from denoised.worker.kernels.reference import fp8, int4, rowwise
from denoised.worker.kernels.reference.fused import Blend, Fp8Input, Input
from denoised.worker.kernels.reference.int4 import Int4Scheme, Int4Tensor
from denoised.worker.kernels.reference.scores import Scores

# The largest relative error that passes. A wrong kernel is off by about 1, and TF32 by 3e-4.
TOLERANCE = {
    torch.float32: 5e-5,
    torch.int16: 2e-3,
    torch.bfloat16: 2e-2,
    torch.int8: 3e-2,
    fp8.FP8: 5e-2,
}


@dataclass(frozen=True)
class HeadSizes:
    """The shape of one attention case. The fields follow `Heads`."""

    queries: int
    keys: int
    size: int
    pairs: int
    normed: bool = False
    slides: bool = False
    values_from_keys: bool = False


@dataclass(frozen=True)
class Sizes:
    """The sizes of the cases whose kernels choose their tiles by size.

    The defaults are used before a model is known. On a GPU, the cases run again at the model's
    sizes.
    """

    heads: tuple[HeadSizes, ...] = (
        HeadSizes(2, 2, 32, 16),
        HeadSizes(6, 2, 48, 16, normed=True, slides=True, values_from_keys=True),
    )
    prompts: tuple[int, ...] = (70,)  # lengths
    hidden: int = 144
    width: int = 2200  # of an MLP
    expert_widths: tuple[int, ...] = (80,)
    expert_rows: tuple[int, ...] = (3, 75)
    canvas_rows: int = 3
    block: tuple[int, int] | None = None  # the rows and columns that share a scale of an FP8 matrix
    int4_schemes: tuple[Int4Scheme, ...] = (
        Int4Scheme("nvfp4", 16),
        Int4Scheme("symmetric", 32),
        Int4Scheme("asymmetric", 64),
        int4.OWN_SCHEME,
    )


class Inputs:
    """Random tensors that are the same each time."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, sizes: Sizes | None = None
    ) -> None:
        self.device, self.dtype, self.sizes = device, dtype, sizes or Sizes()
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)

    def bytes(self, *shape: int) -> Tensor:
        drawn = torch.randint(256, shape, generator=self._generator, dtype=torch.uint8)
        return drawn.to(self.device)

    def of(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _linear(
    backend: KernelBackend, inputs: Inputs, store: Any = lambda weight: weight
) -> Iterator[Tensor]:
    for rows, bias in ((1, None), (37, inputs.normal(80))):
        yield backend.run(store(inputs.normal(80, 96, scale=0.1)), bias)(inputs.normal(rows, 96))
    layer, x = (
        backend.run(store(inputs.normal(96, 1104, scale=0.03)), None),
        inputs.normal(14, 1104),
    )
    fuses = isinstance(layer, rowwise.FusedGateLinear)
    yield layer.gated(x, "silu") if fuses else rowwise.gate(layer(x), "silu")


def _in_fp8(inputs: Inputs, weight: Tensor) -> fp8.Fp8Tensor:
    """Quantize a weight, with block scales if the sizes have a block."""
    rounded, (*stack, rows, columns) = fp8.quantize(weight), weight.shape
    if inputs.sizes.block is None:
        return rounded
    height, width = math.gcd(inputs.sizes.block[0], rows), inputs.sizes.block[1]
    # The scales differ, so that using the wrong block's shows as an error.
    factors = inputs.normal(*stack, rows // height, -(-columns // width)).float().tanh()
    return fp8.Fp8Tensor(rounded.values, rounded.scales.mean() * factors, (height, width))


def _fp8_linear(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    yield from _linear(backend, inputs, partial(_in_fp8, inputs))
    if inputs.sizes.block:  # the kernel for blocks uses a larger tile for many rows
        hidden = inputs.sizes.hidden
        layer = backend.run(_in_fp8(inputs, inputs.normal(384, hidden, scale=hidden**-0.5)), None)
        yield layer(inputs.normal(300, hidden))


def _int8_linear(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    yield from _linear(backend, inputs)
    # One channel alone is rotated into extreme values everywhere, which saturate a 16-bit sum.
    alone = inputs.of([1] + [0] * 63)
    yield backend.run(inputs.normal(32, 64) * alone, None)(inputs.normal(8, 64) * alone)


def _experts(
    backend: KernelBackend, inputs: Inputs, store: Any = lambda weight: weight
) -> Iterator[Tensor]:
    hidden = inputs.sizes.hidden
    for width in inputs.sizes.expert_widths:
        gate_up = store(inputs.normal(6, 2 * width, hidden, scale=hidden**-0.5))
        down = store(inputs.normal(6, hidden, width, scale=width**-0.5))
        for rows, activation in zip(inputs.sizes.expert_rows, cycle(("silu", "gelu"))):
            shares, chosen = inputs.normal(rows, 6).float().softmax(1).topk(2)
            chosen += chosen == 5  # expert 5 gets no row, and 6 is on another rank
            yield backend.run(gate_up, down, activation)(
                inputs.normal(rows, hidden), chosen, shares
            )


def _fp8_experts(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    yield from _experts(backend, inputs, partial(_in_fp8, inputs))


def in_int4(inputs: Inputs, scheme: Int4Scheme, dtype: torch.dtype, weight: Tensor) -> Int4Tensor:
    """A 4-bit weight like this one. A stored scheme gets random codes, and scales in `dtype`."""
    if scheme == int4.OWN_SCHEME:
        rounded = int4.quantize([weight], inputs.device, int4.round_rows)
        return rounded.stacked(len(weight)) if weight.dim() == 3 else rounded
    *rows, columns = weight.shape
    codes, groups = inputs.bytes(*rows, columns // 2), (*rows, -(-columns // scheme.group))
    scales, size = 0.25 + inputs.bytes(*groups) / 256, columns**-0.5 / 3
    if scheme.kind == "nvfp4":
        row_scales = size * (0.5 + inputs.bytes(*rows) / 256)
        return Int4Tensor(scheme, codes, scales.to(fp8.FP8), row_scales=row_scales)
    zeros = inputs.bytes(*groups) % 16 if scheme.kind == "asymmetric" else None
    return Int4Tensor(scheme, codes, (scales * size).to(dtype), zeros)


def _int4_linear(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    hidden = inputs.sizes.hidden
    for scheme in inputs.sizes.int4_schemes:
        yield from _linear(backend, inputs, partial(in_int4, inputs, scheme, torch.float16))
        weight = inputs.normal(72, hidden, scale=hidden**-0.5)
        layer = backend.run(in_int4(inputs, scheme, torch.bfloat16, weight), inputs.normal(72))
        for rows in inputs.sizes.expert_rows:  # a GPU multiplies few and many rows differently
            yield layer(inputs.normal(rows, hidden))


def _int4_experts(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    for scheme in inputs.sizes.int4_schemes:
        yield from _experts(backend, inputs, partial(in_int4, inputs, scheme, torch.float16))


def _int4_round(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    yield backend.run(inputs.normal(40, 200), inputs.normal(200).float()).dequantize()


def _route(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    for renormalise, scales in ((False, None), (True, inputs.normal(12))):
        logits = inputs.normal(5, 12).argsort(1).to(inputs.dtype) / 4  # with no ties
        yield from backend.run(logits, 3, renormalise, scales)


def _blend(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    weights, scalars = inputs.normal(3, 80), inputs.normal(2)
    yield backend.run(*inputs.normal(3, 3, 80), weights, scalars, inputs.of([1, 0, 1]), 0.1)


def _norm(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    for weight in (None, inputs.normal(80)):
        yield backend.run(inputs.normal(5, 80), weight, 0.1)


def _add_norm(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    hidden = inputs.sizes.hidden
    yield from _each(*backend.run(*inputs.normal(2, 5, hidden), inputs.normal(hidden), 0.1))


def _gate(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    for activation in ("silu", "gelu"):
        yield from _each(backend.run(inputs.normal(5, 2 * inputs.sizes.width), activation))


def _branch(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    hidden = inputs.sizes.hidden
    weights = inputs.normal(4, hidden).unbind()
    yield from _each(*backend.run(*inputs.normal(2, 5, hidden), weights, 0.1))


def _blend_norm(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    hidden, roles = inputs.sizes.hidden, inputs.of([1, 0, 1, 1, 0])
    for routed in (inputs.normal(5, hidden), inputs.normal(5, 8, hidden)):
        x, dense = inputs.normal(2, 5, hidden)
        parts = Blend(dense, routed, inputs.normal(3, hidden), inputs.normal(2), roles)
        yield from _each(*backend.run(x, parts, inputs.normal(hidden), 0.1))


def _each(*outputs: Input) -> Iterator[Tensor]:
    """The outputs, with both forms of any that was also quantized."""
    for out in outputs:
        yield from (out.exact, out.rounded.dequantize()) if isinstance(out, Fp8Input) else (out,)


def _attend(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    for heads, batch in _attention_cases(inputs):
        qkv = projections(inputs, heads, batch)
        cache = inputs.normal(len(batch.pages) * PAGE, 2, heads.keys, heads.size)
        yield backend.run(qkv, heads, cache, batch)
        yield cache


def _int16_attend(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    """The two backends' pages cannot be compared, so a first pass fills them for the second."""
    for heads, batch in _attention_cases(inputs):
        slots = len(batch.pages) * PAGE
        cache = backend.allocate_cache(slots, heads, inputs.device, inputs.dtype)
        for each in (whole_batch(inputs, slots), batch):
            yield backend.run(projections(inputs, heads, each), heads, cache, each)


def _attention_cases(inputs: Inputs) -> Iterator[tuple[Heads, Batch]]:
    for sizes, prompt in product(inputs.sizes.heads, inputs.sizes.prompts):
        queries, keys, size = sizes.queries, sizes.keys, sizes.size
        query_norm, key_norm = inputs.normal(2, size) if sizes.normed else (None, None)
        heads = Heads(
            *(queries, keys, size, size**-0.5, inputs.normal(sizes.pairs).float().abs(), 0.1),
            *(query_norm, key_norm, 21 if sizes.slides else None),
            value_norm=sizes.slides or sizes.values_from_keys,
            values_from_keys=sizes.values_from_keys,
        )
        yield heads, _mixed_batch(inputs, prompt)


def projections(inputs: Inputs, heads: Heads, batch: Batch) -> Tensor:
    count = heads.queries + heads.keys * (2 - heads.values_from_keys)
    return inputs.normal(len(batch.ends), count * heads.size)


def whole_batch(inputs: Inputs, rows: int) -> Batch:
    """A batch of one sequence, with full attention."""
    segment = Segment(slice(0, rows), rows, 0, "full", whole=True)
    return make_batch(
        inputs, [segment], [range(rows)], [rows] * rows, list(range(-(-rows // PAGE)))
    )


def _mixed_batch(inputs: Inputs, prompt: int) -> Batch:
    """A batch of three sequences on scattered pages.

    They are a single row, a finished block with the open block after it, and a causal prompt.
    """
    segments = [
        Segment(slice(0, 1), 78, 0, "full", whole=False),
        Segment(slice(1, 17), 40, 5, "mixed", whole=False),
        Segment(slice(17, 17 + prompt), prompt, 8, "causal", whole=True),
    ]
    count = 8 - (-prompt // PAGE)
    spans = [range(77, 78), range(24, 40), range(prompt)]
    ends = [78, *[32] * 8, *[40] * 8, *range(1, prompt + 1)]
    return make_batch(inputs, segments, spans, ends, random.Random(0).sample(range(count), count))


def make_batch(
    inputs: Inputs, segments: list[Segment], spans: list[range], ends: list[int], pages: list[int]
) -> Batch:
    fed = [(s.first_page, at) for s, span in zip(segments, spans, strict=True) for at in span]
    positions = inputs.of([at for _, at in fed])
    return Batch(
        tokens=positions * 0,
        positions=positions,
        slots=inputs.of([pages[first + at // PAGE] * PAGE + at % PAGE for first, at in fed]),
        ends=inputs.of(ends),
        anchors=positions,
        roles=positions * 0,
        memories=positions * 0,
        tiles=inputs.of(tiles_of(segments)),
        pages=inputs.of(pages),
        segments=segments,
        store=True,
    )


def _scores(inputs: Inputs) -> tuple[Scores, Tensor]:
    logits = inputs.normal(4, 1100, scale=2)
    logits[:, 600] = 20
    scores = Scores(logits, inputs.of([1.0, 0.5, 2.0, 1.0]), banned=600, cap=10.0)
    return scores, scores.values().logsumexp(1)


def _summarise(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    scores, _ = _scores(inputs)
    yield from backend.run(scores, True)
    yield from backend.run(replace(scores, cap=None), True)
    yield from backend.run(
        replace(scores, cap=None, floor=inputs.of([0.0, 1.0, -1.0, 2.0])), False
    )[:2]


def _probabilities(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    yield backend.run(*_scores(inputs))


def _floor(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    """Compare how many tokens are kept, since floors that keep the same tokens may differ."""
    scores, log_total = _scores(inputs)
    top_k, top_p = inputs.of([1100.0, 900.0, 1100.0, 5.0]), inputs.of([1.0, 1.0, 0.0, 0.7])
    yield (scores.logits >= backend.run(scores, log_total, top_k, top_p)[:, None]).sum(1).log()
    scores = replace(scores, cap=None)
    log_total = scores.values().logsumexp(1)
    yield (scores.logits >= backend.run(scores, log_total, top_k, top_p)[:, None]).sum(1).log()


def _expectation(backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    """Flat rows, which need every token, and then rows that need ever fewer."""
    table = inputs.normal(1104, inputs.sizes.hidden)
    for rows, scale in ((inputs.sizes.canvas_rows, 1), (2, 8), (2, 100)):
        yield backend.run(inputs.normal(rows, 1104, scale=scale).softmax(1), table)


class _Case(NamedTuple):
    outputs: Callable[[KernelBackend, Inputs], Iterator[Tensor]]
    rounds_to: torch.dtype = torch.float32  # inside the operation, whatever the model's dtype


_CASES = {
    "linear": _Case(_linear),
    "tied_linear": _Case(_linear),
    "experts": _Case(_experts),
    "fp8_linear": _Case(_fp8_linear, fp8.FP8),
    "fp8_experts": _Case(_fp8_experts, fp8.FP8),
    "int8_linear": _Case(_int8_linear, torch.int8),
    "int8_experts": _Case(_experts, torch.int8),
    "int4_linear": _Case(_int4_linear),
    "int4_experts": _Case(_int4_experts),
    "w4a8_linear": _Case(_int4_linear, torch.int8),
    "w4a8_experts": _Case(_int4_experts, torch.int8),
    "int4_round": _Case(_int4_round, torch.int8),
    "route": _Case(_route),
    "blend": _Case(_blend),
    "norm": _Case(_norm),
    "add_norm": _Case(_add_norm),
    "gate": _Case(_gate),
    "branch": _Case(_branch),
    "blend_norm": _Case(_blend_norm),
    "fp8_add_norm": _Case(_add_norm, fp8.FP8),
    "fp8_gate": _Case(_gate, fp8.FP8),
    "fp8_branch": _Case(_branch, fp8.FP8),
    "fp8_blend_norm": _Case(_blend_norm, fp8.FP8),
    "attend": _Case(_attend),
    "int16_attend": _Case(_int16_attend, torch.int16),
    "summarise": _Case(_summarise),
    "probabilities": _Case(_probabilities),
    "floor": _Case(_floor),
    "expectation": _Case(_expectation),
}


def run_case(operation: str, backend: KernelBackend, inputs: Inputs) -> Iterator[Tensor]:
    """Run a backend on the operation's test inputs, and yield its outputs."""
    return _CASES[operation].outputs(backend, inputs)


def coarsest_dtype(operation: str, dtype: torch.dtype) -> torch.dtype:
    """The type that sets an operation's tolerance: the model's, or the one that it rounds to."""
    return max(dtype, _CASES[operation].rounds_to, key=TOLERANCE.__getitem__)


@torch.inference_mode()
def measure_error(
    operation: str,
    backend: KernelBackend,
    device: torch.device,
    dtype: torch.dtype,
    sizes: Sizes | None = None,
) -> float:
    """The largest relative error of the backend's outputs, against the reference kernel's."""
    got = run_case(operation, backend, Inputs(device, dtype, sizes))
    wanted = run_case(operation, Kernels().backend(operation), Inputs(device, dtype, sizes))
    errors = [relative_error(*pair) for pair in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).max())


def relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    """The norm of the difference, divided by the norm of `wanted`."""
    return (
        (got.double() - wanted.double()).square().sum().div(wanted.double().square().sum()).sqrt()
    )
