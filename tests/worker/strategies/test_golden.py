"""Every mask family against the outputs of its own reference code."""

from functools import cache
from itertools import groupby

import pytest
from safetensors.torch import load_file

from tests.support import cores, golden

CASES = [
    pytest.param(family, case, id=f"{family}-{case.name}")
    for family in golden.MODELS
    for case in golden.cases(family)
]


@cache
def core_of(family, **options):
    return cores.load(**golden.options(family), **options)


def changes(canvases, mask, width):
    """Without repeated and all-mask canvases, which differ with how passes are fused."""
    padded = [(canvas + [mask] * width)[:width] for canvas in canvases]
    return [canvas for canvas, _ in groupby(padded) if set(canvas) != {mask}]


def test_all_cases_are_here():
    assert len(CASES) == 126  # and four for Nemotron without its adapter, in test_block_drafts


@pytest.mark.parametrize("family", golden.FAMILIES)
@pytest.mark.parametrize("probe", [0, 1])
def test_logits_match(family, probe):
    data = load_file(golden.GOLDEN / family / "logits.safetensors")
    ends = data[f"attention_mask_{probe}"].sum(1).tolist()
    logits = cores.logits(core_of(family), data[f"input_ids_{probe}"].tolist(), ends)
    assert (logits - data[f"logits_{probe}"]).abs().max() < 1e-3


@pytest.mark.parametrize(("family", "case"), CASES)
def test_case_gives_the_same_tokens_by_the_same_steps_in_no_more_passes(family, case):
    core = core_of(family)
    outcome = cores.run_one(core, case.prompt, **case.params)
    assert outcome.tokens == case.tokens
    assert outcome.nfe <= case.passes
    if case.rounds:  # test_block_drafts compares those
        return
    width = min(len(case.output), case.params["max_tokens"])
    ours = changes(outcome.canvases, core.card.mask_id, width)
    assert ours and ours == changes(case.canvases, core.card.mask_id, width)[: len(ours)]


@pytest.mark.parametrize("family", golden.MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"max_step_tokens": 8}, {"kv_tokens": 160}, {"max_batch": 3}],
    ids=["roomy", "few-rows", "few-pages", "few-seats"],
)
def test_cases_give_the_same_tokens_in_one_batch(family, options):
    cases = golden.cases(family)
    outcomes = cores.run(core_of(family, **options), [(c.prompt, c.params) for c in cases])
    assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


@pytest.mark.parametrize(
    ("family", "case"), [case for case in CASES if case.values[0] in golden.FULL_ATTENTION]
)
def test_ignore_eos_returns_the_whole_canvas(family, case):
    outcome = cores.run_one(core_of(family), case.prompt, ignore_eos=True, **case.params)
    assert outcome.tokens == case.output


@pytest.mark.parametrize(
    ("family", "case"),
    [
        case
        for case in CASES
        if case.values[0] not in (*golden.FULL_ATTENTION, "nemotron", "dflash")
        and case.values[1].params.get("cache_mode") != "dual"
    ],
)
def test_the_block_cache_is_exact(family, case):
    params = case.params | {"cache_mode": "none"}
    assert cores.run_one(core_of(family), case.prompt, **params).tokens == case.tokens


@pytest.mark.parametrize(("family", "case"), CASES)
def test_a_job_resumed_at_a_block_edge_ends_the_same(family, case):
    core, size = core_of(family), case.params.get("block_size", 1)
    edge = size - (len(case.prompt) % size if core.card.decoding.grid_from_zero else 0)
    final = case.tokens[:edge] if len(case.tokens) > edge else []
    outcome = cores.run_one(core, case.prompt, final=final, **case.params)
    assert final + outcome.tokens == case.tokens
