"""Drafting less where it does not pay. The clock is simulated: a pass takes what its rows cost."""

import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from denoised.worker.engine import core as core_module
from denoised.worker.engine.core import EngineCore
from denoised.worker.engine.drafting import DraftPlanner, PassTimes
from denoised.worker.strategies.block_drafts import BlockDrafts
from denoised.worker.strategies.draft import DraftAndVerify
from tests.support import cores, golden, loops

# The seconds of a pass. On both, the first rows are free, as the weights are read in any case.
DEVICES = {"cpu": lambda rows: 0.01 * max(6, rows), "gpu": lambda rows: 0.001 * max(200, rows)}
DRAFTER_SHARE = 0.2
JOB = {"temperature": 0, "max_tokens": 200, "ignore_eos": True, "logit_bias": {"7": 100}}


@cache
def core_of(model):
    return cores.load(**golden.options(model))


@pytest.fixture
def simulate(monkeypatch):
    """The text is all 7s, and `chance(position)` says how often a network's guess is one."""
    clock, apply = SimpleNamespace(now=0.0), BlockDrafts.apply
    monkeypatch.setattr(core_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(DraftAndVerify, "draft", lambda self: [])  # a lookup would get them all

    def run(model, device, jobs, chance, *, adaptive=True, length=200):
        loaded, rng = core_of(model), random.Random(0)

        def submit(batch):
            clock.now += DEVICES[device](batch.rows) * (DRAFTER_SHARE if batch.drafter else 1)
            return loaded.executor.submit(batch)

        def guess(self, step_input, decisions):
            if step_input.drafts_with:
                places = step_input.candidates[0].positions
                decisions[0].tokens = [7 + (rng.random() >= chance(at)) for at in places]
            apply(self, step_input, decisions)

        monkeypatch.setattr(BlockDrafts, "apply", guess)
        executor = SimpleNamespace(submit=submit, chunk_logits=2**20, draws=loaded.executor.draws)
        planner = DraftPlanner(adaptive=adaptive, has_drafter=model == "dflash")
        core, started = EngineCore(loaded.card, loaded.scheduler, executor, planner), clock.now
        params = JOB | {"max_tokens": length, "block_size": 16}
        outcomes = cores.run(core, [(prompt, params) for prompt in loops.prompts(2) * jobs])
        assert [outcome.tokens for outcome in outcomes] == [[7] * length] * jobs
        return length * DEVICES[device](jobs) / (clock.now - started)  # over one token a pass

    return run


@pytest.mark.parametrize(
    ("model", "device", "jobs"),
    [("dflash", "cpu", 1), ("dflash", "gpu", 1), ("dflash", "gpu", 4), ("nemotron", "gpu", 1)],
)
def test_useless_drafts_cost_little(simulate, model, device, jobs):
    assert simulate(model, device, jobs, lambda _: 0) > 1 / 1.1
    assert simulate(model, device, jobs, lambda _: 0, adaptive=False, length=20) < 0.85


@pytest.mark.parametrize("model", ["dflash", "nemotron"])
def test_good_drafts_keep_their_gain_where_rows_are_cheap(simulate, model):
    always = simulate(model, "gpu", 4, lambda _: 0.85, adaptive=False)
    assert simulate(model, "gpu", 4, lambda _: 0.85) > 0.85 * always and always > 2


def test_good_drafts_are_cut_short_where_rows_are_dear(simulate):
    always = simulate("dflash", "cpu", 1, lambda _: 0.8, adaptive=False)
    assert simulate("dflash", "cpu", 1, lambda _: 0.8) > 1.3 * always > 1.3


def test_good_drafts_stop_in_a_batch_so_full_that_they_cost_more_than_they_save(simulate):
    assert simulate("dflash", "cpu", 8, lambda _: 0.8, adaptive=False, length=40) < 0.3
    assert simulate("dflash", "cpu", 8, lambda _: 0.8) > 0.8


def test_drafting_resumes_when_the_drafts_get_better(simulate):
    assert simulate("dflash", "gpu", 1, lambda at: 0.95 * (at > 100), length=500) > 2.5


def test_a_stall_is_ignored_and_old_times_are_forgotten():
    times, rows = PassTimes(), np.array([1.0, 16.0, 32.0, 64.0])
    for size, seconds in ((16, 9.0), (16, 0.2), (1, 0.1), (1, 0.1), (64, 9.0)):
        times.add(size, seconds)
    assert times.estimate(rows) == pytest.approx([0.1, 0.2, 0.2, 0.4])
    for _ in range(1024):
        times.add(1, 0.5)
    assert times.estimate(rows) == pytest.approx([0.5, 4, 8, 16])
