"""The compiled kernels at awkward sizes, against float64 and the reference kernels."""

import random

import pytest
import torch
import torch.nn.functional as F

from denoised.worker.kernels import self_test
from denoised.worker.kernels.cpu import backends, build, instructions
from denoised.worker.kernels.interface import REFERENCE
from denoised.worker.kernels.platform import choose_platform
from denoised.worker.kernels.reference import experts as routing
from denoised.worker.kernels.reference import int8, rowwise
from denoised.worker.kernels.reference.experts import experts
from denoised.worker.kernels.reference.scores import Scores, summarise
from denoised.worker.kernels.self_test import HeadSizes, Sizes, relative_error

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_backend_passes_its_self_test(kind, dtype):
    checks = choose_platform("cpu", dtype).checks
    assert [check for check in checks.values() if check.failure] == []
    assert checks["route"].backend == checks["int8_experts"].backend == f"c-{kind.name}"
    rounded = dtype == "bfloat16" and kind.vnni and kind.lanes == 16
    assert checks["attend"].backend == "int16, " * rounded + f"c-{kind.name}"


def test_an_assembler_without_bfloat16_still_builds_the_rest(kind, monkeypatch):
    if not kind.bf16:
        pytest.skip("it has no such instructions")

    def load(asked, real=build.load):
        if asked.bf16:
            raise build.Unavailable("no such instruction")
        return real(asked)

    monkeypatch.setattr(build, "load", load)
    checks = choose_platform("cpu", "bfloat16").checks
    assert (checks["norm"].backend, checks["linear"].backend) == (
        "c-avx512-vnni",
        "onednn-prepacked",
    )


def test_bfloat16_is_left_to_onednn_where_there_is_amx(kind, monkeypatch):
    if not backends.has_onednn(torch.bfloat16):
        pytest.skip("oneDNN has no bfloat16 for this CPU")
    for amx, name in ((False, f"c-{kind.name}"), (True, "onednn-prepacked")):
        monkeypatch.setattr(backends, "has_amx", lambda amx=amx: amx)
        checks = choose_platform("cpu", "bfloat16").checks
        assert checks["linear"].backend == checks["experts"].backend == name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_another_processor_without_onednn_tries_no_tuned_backend(monkeypatch, dtype):
    monkeypatch.setattr(instructions, "detect", lambda: None)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    checks = choose_platform("cpu", dtype).checks.values()
    assert {(check.backend, check.failure) for check in checks} == {(REFERENCE, None)}


def shapes():
    """Rows, inputs, outputs and threads, on each side of the sizes of tiles, blocks and bands."""
    draw = random.Random(0)
    yield from [(0, 8, 2, 1), (1, 1, 2, 3), (600, 150, 320, 2), (300, 1200, 128, 3)]
    for _ in range(16):
        yield (
            draw.randint(1, 40),
            draw.randint(1, 700),
            2 * draw.randint(1, 200),
            draw.randint(1, 5),
        )


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_linear_loses_nothing_of_float32(kernels, stored):
    for rows, inputs, outputs, threads in shapes():
        x, bias = torch.randn(inputs, rows).T, torch.randn(outputs)
        weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(stored).float()
        layer, exact = kernels.linear(weight, bias), x.double() @ weight.double().T + bias
        torch.set_num_threads(threads)
        got = layer(x), layer.gated(x, "gelu")
        torch.set_num_threads(1)
        gates, ups = exact.chunk(2, 1)
        wanted = exact, F.gelu(gates, approximate="tanh") * ups
        torch.testing.assert_close(got, wanted, atol=3e-5, rtol=1e-5, check_dtype=False)


def test_bfloat16_is_rounded_only_on_the_way_out(kernels):
    for rows, inputs, outputs, threads in shapes():
        x, bias = torch.randn(rows, inputs).bfloat16(), torch.randn(outputs).bfloat16()
        weight = (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()
        layer, exact = kernels.linear(weight, bias), x.double() @ weight.double().T + bias
        torch.set_num_threads(threads)
        got = layer(x)
        torch.set_num_threads(1)
        torch.testing.assert_close(got.double(), exact, atol=3e-5, rtol=2**-8)


@pytest.mark.parametrize("operation", ["linear", "int8_linear"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [[torch.bfloat16] * 3, [torch.float16, torch.bfloat16] * 2])
def test_a_weight_packed_from_its_parts_is_the_joined_weight(kernels, operation, dtype, stored):
    parts = [torch.randn(5 + 150 * n, 90).bfloat16().to(kind) for n, kind in enumerate(stored)]
    whole, x = torch.cat([part.to(dtype) for part in parts]), torch.randn(7, 90).to(dtype)
    build = getattr(kernels, operation)
    torch.set_num_threads(3)
    from_parts = build(rowwise.StoredWeight(parts, whole.shape, dtype), None)
    torch.set_num_threads(1)
    assert from_parts(x).equal(build(whole, None)(x))


def test_int8_is_not_misled_by_columns_with_a_large_mean(kernels):
    x, spread = torch.randn(8, 128), torch.randn(700, 128) * torch.logspace(-2, 0, 128)
    weight = spread + 300
    got, wanted = (build(weight, None)(x) for build in (kernels.int8_linear, int8.linear))
    offset = 300 * x.sum(1, keepdim=True)
    assert relative_error(got - offset, wanted - offset) < 5e-3


def test_int8_rounds_as_the_reference_kernel_does(kernels):
    for rows, inputs, outputs, _ in list(shapes())[1:]:
        x, weight, bias = (
            torch.randn(rows, inputs),
            torch.randn(outputs, inputs),
            torch.randn(outputs),
        )
        got = kernels.int8_linear(weight, bias)(x)
        assert relative_error(got, int8.linear(weight, bias)(x)) < 1e-3  # a tie may fall either way


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("operation", ["linear", "int8_linear"])
def test_a_row_is_untouched_by_its_batch_even_by_nan(kernels, operation, dtype):
    layer = getattr(kernels, operation)(torch.randn(100, 700).bfloat16().to(dtype), None)
    x = torch.randn(50, 700).to(dtype)
    x[3, 699], x[4, 0], x[5] = torch.nan, torch.inf, 0
    together = layer(x)
    assert not together[3:5].isfinite().any() and not together[5].any()
    assert together[6:].equal(torch.cat([layer(row[None]) for row in x[6:]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("operation", ["linear", "int8_linear"])
def test_a_gate_gives_the_same_bits_inside_the_matmul_and_after_it(kernels, operation, dtype):
    layer = getattr(kernels, operation)((torch.randn(256, 100) / 5).to(dtype), None)
    x = torch.randn(40, 100).to(dtype)
    for activation in ("silu", "gelu"):
        assert layer.gated(x, activation).equal(layer.gate(layer(x), activation))


@pytest.mark.parametrize(("rows", "threads"), [(1, 4), (700, 3), (700, 7)])
def test_experts_with_very_uneven_loads(kernels, rows, threads):
    gate_up, down, x = torch.randn(9, 2 * 21, 70) / 8, torch.randn(9, 70, 21), torch.randn(rows, 70)
    shares, chosen = (torch.randn(rows, 9) + torch.arange(9)).softmax(1).topk(3)
    wanted = experts(gate_up.double(), down.double(), "silu")(x.double(), chosen, shares)
    layer = kernels.experts(gate_up, down, "silu")
    torch.set_num_threads(threads)
    torch.testing.assert_close(layer(x, chosen, shares).double(), wanted, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("operation", ["experts", "int8_experts"])
def test_experts_give_the_same_bits_however_threads_share_them(kernels, operation, dtype):
    """Two threads take whole experts. With five threads, or few rows, all share each expert."""
    gate_up, down = torch.randn(12, 2 * 70, 90).to(dtype) / 9, torch.randn(12, 90, 70).to(dtype)
    layer, x = getattr(kernels, operation)(gate_up, down, "silu"), torch.randn(80, 90).to(dtype)
    x[79, 0] = torch.nan
    shares, chosen = torch.randn(80, 12).softmax(1).topk(3)
    alone = torch.cat([layer(x[n, None], chosen[n, None], shares[n, None]) for n in range(79)])
    for threads in (2, 5):
        torch.set_num_threads(threads)
        together = layer(x, chosen, shares)
        assert together[:79].equal(alone) and together[79].isnan().all()


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (7, 7), (33, 2), (256, 8)])
def test_routing(kernels, count, chosen, renormalise):
    logits = torch.randn(300, count) * 5
    got = kernels.route(logits, chosen, renormalise, None)
    wanted = routing.route(logits, chosen, renormalise, None)
    spread = [torch.zeros_like(logits).scatter(1, *pair) for pair in (got, wanted)]
    torch.testing.assert_close(*spread)


def test_routing_names_real_experts_among_ties_and_nan(kernels):
    logits = torch.zeros(4, 9)
    logits[1], logits[2, 8], logits[3, :8] = torch.nan, torch.nan, -torch.inf
    chosen, shares = kernels.route(logits, 3, True, None)
    assert all(len(set(row) & set(range(9))) == 3 for row in chosen.tolist())
    assert shares[1:3].isnan().all() and shares[3].tolist() == [1, 0, 0]
    torch.testing.assert_close(shares[0], torch.full([3], 1 / 3))


def test_attention_at_other_sizes_of_head_and_prompt(kernels):
    heads = (
        HeadSizes(7, 1, 20, 10),
        HeadSizes(4, 2, 128, 32, True),
        HeadSizes(2, 2, 6, 1, slides=True),
    )
    sizes = Sizes(heads=heads, prompts=(1, 17, 64, 65, 200))
    assert (
        self_test.measure_error("attend", kernels.backend("attend"), CPU, torch.float32, sizes)
        < 2e-6
    )


def test_the_gate_at_extreme_values(kernels):
    gates = torch.tensor([-1e30, -200, -80, -1e-30, 0, 1e-30, 80, 200, 1e10, torch.nan])
    x = torch.cat([gates, torch.ones(10)])[None]
    for activation in ("silu", "gelu"):
        got = kernels.gate(x, activation)
        torch.testing.assert_close(got, rowwise.gate(x, activation), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cap", [None, 30.0])
def test_summaries_of_a_large_vocabulary(kernels, dtype, cap):
    logits = (torch.randn(5, 150_001) * 4).to(dtype)
    logits[4, 777], logits[0, :512], logits[0, 900] = torch.nan, -torch.inf, 1e4
    floor = torch.tensor(
        [-torch.inf, -torch.inf, -torch.inf, 14, -torch.inf]
    )  # empties most chunks
    scores = Scores(logits, torch.tensor([1, 1e6, 0.01, 1, 1]), 150_000, cap, floor)
    got, wanted = kernels.summarise(scores, True), summarise(scores, True)
    assert got[0][:4].equal(wanted[0][:4])
    torch.testing.assert_close(got[1:], wanted[1:], equal_nan=True, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cap", [None, 30.0])
def test_probabilities_are_the_softmax(kernels, dtype, cap):
    logits, scale = (torch.randn(3, 20_011) * 9).to(dtype), torch.tensor([1, 2.5, 0.1])
    exact = logits.double() if cap is None else (logits.double() / cap).tanh() * cap
    exact[:, 7] = -torch.inf
    exact *= scale[:, None]
    got = kernels.probabilities(Scores(logits, scale, 7, cap), exact.logsumexp(1).float())
    tolerance = 5e-5 + torch.finfo(dtype).eps
    torch.testing.assert_close(got.double(), exact.softmax(1), rtol=tolerance, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the second has many ties
@pytest.mark.parametrize("spread", [0.05, 5])
def test_filters_keep_what_a_full_sort_keeps(kernels, dtype, spread):
    size, banned = 20_011, 7
    cases = [(k, p) for k in (1, 40, 5000, size - 1, size) for p in (0, 0.3, 0.95, 1)]
    logits = (torch.randn(len(cases), size) * spread).to(dtype)
    logits[:, banned] = 50
    scores = Scores(logits, torch.full([len(cases)], 1.25), banned)
    top_k, top_p = torch.tensor(cases).T
    floors = kernels.floor(scores, scores.values().logsumexp(1), top_k, top_p)
    for row, floor, (k, p) in zip(logits.double(), floors, cases, strict=True):
        ranked = row[torch.arange(size) != banned].sort(descending=True).values
        mass = (ranked[:k] * 1.25).softmax(0)
        before = mass.cumsum(0) - mass
        # float32 may put the boundary a hair to either side.
        edges = [max(1, int((before < p + e).sum())) if p < 1 else len(mass) for e in (-1e-5, 1e-5)]
        fewest, most = ((ranked >= ranked[edge - 1]).sum() for edge in edges)
        assert fewest <= (ranked >= floor).sum() <= most, (k, p)
