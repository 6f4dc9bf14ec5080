"""Shared batches: pages, prefixes, aborts and faults never change another job's tokens."""

import random
import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.worker.strategies.full import FullAttention
from tests.support import cores, golden

STEM = random.Random(0).choices(range(6, 120), k=70)
BLOCK_FAMILIES = ["sdar", "llada2_1", "fast_dllm_v2", "a2d_qwen3_bd3lm"]


@cache
def core_of(family, **options):
    return cores.load(**golden.options(family), **options)


def job(family, seed):
    rng = random.Random(seed)
    prompt = STEM[: rng.choice([1, 16, 33, 50])] + rng.choices(range(6, 120), k=rng.randrange(4))
    modes = ["none", "prefix"] + ["dual"] * (family in ("llada", "dream", "fast_dllm_v2"))
    return prompt, {
        "seed": seed,
        "temperature": rng.choice([0, 1.5]),
        "top_k": rng.choice([0, 5]),
        "top_p": rng.choice([1, 0.8]),
        "max_tokens": rng.randint(1, 24),
        "block_size": rng.choice([4, 8, 24]),
        "sub_block_size": 4,
        "buffer_size": rng.choice([1, 3]),
        "unmask_order": rng.choice(["confidence", "margin", "entropy", "left_to_right"]),
        "cache_mode": (mode := rng.choice(modes)),
        "cfg_scale": rng.choice([0, 0.7]) if mode == "none" else 0,
        "accept_threshold": 0.6,
        "ignore_eos": True,
    }


@cache
def alone(family, seed):
    return cores.run(core_of(family), [job(family, seed)])[0].tokens


@pytest.mark.parametrize("family", ["llada", "dream", *BLOCK_FAMILIES])
@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(0, 24), st.integers(0, 4), st.sampled_from("rrrad")),
        min_size=6,
        max_size=12,
    )
)
def test_random_arrivals_and_aborts_leak_no_page_and_change_no_token(family, script):
    pages = 11 if family in golden.FULL_ATTENTION else 7
    core = core_of(family, kv_tokens=pages * 16, max_step_tokens=48, max_batch=5)
    outcomes, cut = {}, {}
    for key, (seed, steps, fate) in enumerate(script):
        prompt, params = job(family, seed)
        core.add(cores.request(core, key, prompt, **params))
        for _ in range(steps):
            cores.step(core, outcomes)
        if fate != "r":
            cut[victim := str(seed % (key + 1))] = fate
            (core.abort if fate == "a" else core.drop)(victim)
    cores.finish(core, outcomes)
    assert core.scheduler.pool.available == pages
    for key, (seed, _, _) in enumerate(script):
        outcome, expected = outcomes.get(str(key), cores.Outcome()), alone(family, seed)
        assert outcome.failure is None
        assert outcome.tokens == expected[: len(outcome.tokens) if str(key) in cut else None]


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_jobs_with_one_prefix_share_its_pages(family):
    params = {"temperature": 0, "max_tokens": 8, "block_size": 8}
    jobs = [([*STEM[:52], *[last] * 4], params) for last in (10, 11, 12)]
    core = cores.load(**golden.options(family))
    outcomes = cores.run(core, jobs)
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 48, 48]
    uncached = [(prompt, params | {"cache_mode": "none"}) for prompt, params in jobs]
    assert [o.tokens for o in outcomes] == [o.tokens for o in cores.run(core, uncached)]


@pytest.mark.parametrize(
    ("family", "prompt", "block_size", "cached"),
    [
        ("sdar", STEM[:50], 12, 48),
        ("sdar", STEM[:50], 8, 0),  # other block edges
        ("sdar", [*STEM[:34], 7, *STEM[35:50]], 12, 16),  # the second page's last block differs
        ("a2d_qwen3_bd3lm", STEM[:62], 12, 48),
        ("a2d_qwen3_bd3lm", STEM[:51], 12, 0),  # its edges count back from the prompt's end
        ("llada", STEM[:50], 12, 0),  # every key depends on the whole sequence
    ],
)
def test_pages_are_shared_only_where_that_is_exact(family, prompt, block_size, cached):
    core = cores.load(**golden.options(family))
    cores.run_one(core, STEM[:50], max_tokens=4, block_size=12)
    assert cores.run_one(core, prompt, max_tokens=4, block_size=block_size).cached_tokens == cached


def test_pages_are_shared_only_under_one_salt():
    core, cached = cores.load(**golden.options("sdar")), []
    for salt in (None, "a", "b", "a", None):
        core.add(replace(cores.request(core, 0, STEM[:50], max_tokens=4), cache_salt=salt))
        cached.append(cores.finish(core, {})["0"].cached_tokens)
    assert cached == [0, 0, 0, 48, 48]


def test_jobs_share_passes_and_join_at_any_step():
    core, outcomes = core_of("sdar"), {}
    sizes = []
    for key in range(3):
        core.add(cores.request(core, key, STEM[key : key + 5], max_tokens=30, ignore_eos=True))
        sizes.append(cores.step(core, outcomes).jobs)
    cores.finish(core, outcomes)
    assert sizes == [1, 2, 3]


def test_a_long_prompt_is_split_and_does_not_hold_up_a_short_job():
    core, outcomes = cores.load(**golden.options("sdar"), max_step_tokens=16), {}
    core.add(cores.request(core, "long", STEM, max_tokens=4))
    core.add(cores.request(core, "short", STEM[3:6], max_tokens=1))
    while "short" not in outcomes:
        assert cores.step(core, outcomes).rows <= 16
    assert "long" not in outcomes


def test_a_stream_of_short_jobs_does_not_starve_one_that_needs_a_pass_to_itself():
    core, outcomes = cores.load(**golden.options("llada"), max_step_tokens=32), {}
    core.add(cores.request(core, "long", STEM[:40], max_tokens=4, preset="reference"))
    for key in range(12):
        core.add(cores.request(core, key, STEM[:4], max_tokens=1))
        cores.step(core, outcomes)
    assert outcomes["long"].reason and outcomes["0"].reason


def test_an_abort_ends_a_job_without_another_pass_and_keeps_its_final_tokens():
    core, outcomes = core_of("sdar"), {}
    params = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    core.add(cores.request(core, "a", STEM[:9], **params))
    for _ in range(9):
        cores.step(core, outcomes)
    core.abort("a")
    core.abort("unknown")
    cores.finish(core, outcomes)
    tokens = outcomes["a"].tokens
    assert (outcomes["a"].reason, outcomes["a"].nfe) == ("aborted", 9)
    assert tokens and tokens == cores.run_one(core, STEM[:9], **params).tokens[: len(tokens)]


@pytest.mark.parametrize("family", ["llada", "sdar_moe"])
def test_nan_fails_only_the_job_that_met_it(family):
    core, cases = cores.load(**golden.options(family)), golden.cases(family)[:3]
    used = {token for case in cases for token in case.prompt + case.output}
    core.executor.runner.model._embedding[poison := min(set(range(120)) - used)] = torch.nan
    jobs = [
        ([poison] * 20, {"temperature": 1, "top_p": 0.5}),
        *((case.prompt, case.params) for case in cases),
    ]
    for _ in range(2):  # the second time, on the pages that it left behind
        bad, *good = cores.run(core, jobs)
        assert "NaN" in bad.failure
        assert [outcome.tokens for outcome in good] == [case.tokens for case in cases]


def test_nan_does_not_reach_a_job_through_the_pages_of_a_shared_prefix():
    core = cores.load(**golden.options("sdar"), max_step_tokens=64)
    core.executor.runner.model._embedding[5] = torch.nan
    sound = STEM[:24], {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
    poisoned = [*STEM[:20], 5, *STEM[:30]], {}
    expected = cores.run(core_of("sdar"), [sound])[0].tokens
    bad, beside, twin = cores.run(core, [poisoned, sound, poisoned])
    assert "NaN" in bad.failure and "NaN" in twin.failure
    assert beside.tokens == cores.run(core, [sound])[0].tokens == expected


@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_running_out_of_memory_shrinks_the_batch_and_fails_only_what_can_never_fit(family):
    core, cases = cores.load(**golden.options(family)), golden.cases(family)
    model, logits = core.executor.runner.model, core.executor.runner.model.logits

    def cramped(batch, rows):
        result = logits(batch, rows)
        if len(batch.tokens) > 60:
            torch.empty(2**60, dtype=torch.uint8)
        return result

    model.logits = cramped
    huge, *rest = cores.run(core, [(STEM, {}), *((case.prompt, case.params) for case in cases)])
    assert "out of memory" in huge.failure
    assert [outcome.tokens for outcome in rest] == [case.tokens for case in cases]


def test_a_lone_job_is_retried_once_the_failed_passs_tensors_are_freed(monkeypatch):
    core, case = cores.load(**golden.options("sdar")), golden.cases("sdar")[0]
    logits, made, held_at_emptying = core.executor.runner.model.logits, [], []

    def failing_once(batch, rows):
        result = logits(batch, rows)
        if not made:
            made.append(weakref.ref(result))
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(core.executor.runner.model, "logits", failing_once)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held_at_emptying.append(made[0]()))
    assert cores.run_one(core, case.prompt, **case.params).tokens == case.tokens
    assert held_at_emptying == [None]


def test_jobs_take_turns_when_logit_rows_are_limited_and_keep_their_tokens():
    core, cases = cores.load(**golden.options("llada")), golden.cases("llada")
    core.scheduler.max_logit_rows, logits, seen = 40, core.executor.runner.model.logits, []

    def counting(batch, rows):
        seen.append((len(rows), len(batch.segments)))
        return logits(batch, rows)

    core.executor.runner.model.logits = counting
    outcomes = cores.run(core, [(case.prompt, case.params) for case in cases])
    assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]
    assert max(rows for rows, _ in seen) <= 40 and max(segments for _, segments in seen) > 2


def test_the_batch_grows_again_while_busy_once_memory_is_back(monkeypatch):
    core = cores.load(**golden.options("sdar"))
    for key in range(4):
        core.add(cores.request(core, key, [7 + key], max_tokens=400, ignore_eos=True))
    with monkeypatch.context() as patch:
        patch.setattr(
            core.executor.runner.model, "logits", lambda *_: torch.empty(2**60, dtype=torch.uint8)
        )
        core.step()
    jobs = [core.step().jobs for _ in range(300)]
    assert max(jobs[:60]) == 2 and max(jobs[-60:]) == 4


@pytest.mark.parametrize("steps", [None, 4])
def test_a_strategy_whose_quota_is_always_zero_still_decides_a_position_a_step(steps, monkeypatch):
    monkeypatch.setattr(FullAttention, "quota", lambda *_: 0)
    core, job = core_of("llada"), {"max_tokens": 8, "block_size": 8, "ignore_eos": True}
    core.add(cores.request(core, 0, STEM[:9], accept_threshold=1, max_denoising_steps=steps, **job))
    outcome = cores.finish(core, {})["0"]
    assert (len(outcome.tokens), outcome.nfe) == (8, 8)
