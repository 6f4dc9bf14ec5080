"""Sliding layers keep only their window, and no job's tokens change for it."""

import random
from functools import partial

import pytest
import torch

from denoised.worker.engine import model_runner
from denoised.worker.kernels.batch import PAGE
from tests.support import cores, oracles
from tests.worker.engine.test_static_path import with_replays

STEM = random.Random(0).choices(range(3, 120), k=200)
PARAMS = {"max_tokens": 24, "max_denoising_steps": 2, "ignore_eos": True, "temperature": 1}
JOBS = [
    (STEM[:length] + [length % 7 + 3] * extra, PARAMS | {"seed": length, "cache_mode": mode})
    for length, extra, mode in [
        *((200, 0, "prefix"), (150, 40, "prefix"), (150, 3, "prefix"), (60, 0, "prefix")),
        *((3, 0, "prefix"), (100, 100, "prefix"), (140, 0, "none")),
    ]
]
# The tiny network's bytes for a page: keys and values of 2 heads of 8, or of 1 of 16, in float32.
LAYER_PAGE_BYTES = PAGE * 2 * 16 * 4


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return oracles.gemma(folder), folder


@pytest.fixture(scope="module")
def expected(pair):
    """The tokens when sliding layers keep every position, in the pages of the other layers."""
    core = cores.load(pair[1], kv_tokens=256)
    core.scheduler.window_pool = None
    return [cores.run(core, [job])[0].tokens for job in JOBS]


def cramped(folder, monkeypatch, pages, **options):
    """An engine with room for `pages` pages of one layer, whose unwritten slots hold NaN."""
    monkeypatch.setattr(model_runner, "pool_bytes", lambda *_: pages * LAYER_PAGE_BYTES)
    core = cores.load(folder, max_step_tokens=32, **options)
    for cache in core.executor.runner.model._caches:
        cache.fill_(torch.nan)
    return core


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
def test_logits_match_transformers_far_beyond_the_window(pair, reference, monkeypatch):
    model, folder = pair
    core = cramped(folder, monkeypatch, 21, max_batch=1, reference_kernels=reference)
    assert (core.scheduler.window_pool.size, core.card.context_length) == (6, 15 * PAGE)
    passes = oracles.record_canvases(core, monkeypatch)
    cores.run_one(core, STEM, max_tokens=8, max_denoising_steps=1)
    block, logits = passes[-1]
    wanted = model(input_ids=torch.tensor([STEM]), decoder_input_ids=block[None]).logits[0]
    assert (logits - wanted).abs().max() < 1e-3


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("max_batch", [2, 7])
def test_shared_and_preempted_jobs_keep_their_tokens(
    pair, expected, max_batch, graphs, monkeypatch
):
    core = cramped(pair[1], monkeypatch, 44, max_batch=max_batch)
    if graphs:
        assert with_replays(core) is None
    for _ in range(2):  # the second time, on what is left in the prefix cache
        outcomes = cores.run(core, JOBS)
        assert [outcome.tokens for outcome in outcomes] == expected
    assert any(outcome.cached_tokens for outcome in outcomes)


def test_a_prefix_is_reused_only_as_far_as_its_window_is_cached(pair, expected, monkeypatch):
    core = cramped(pair[1], monkeypatch, 100, max_batch=1)
    outcomes = [cores.run(core, [JOBS[index]])[0] for index in (0, 0, 3, 3)]
    # The pool has 6 pages. The output has evicted the prompt's last one, and all its early ones.
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 176, 0, 48]
    assert [outcome.tokens for outcome in outcomes] == [expected[n] for n in (0, 0, 3, 3)]


def test_a_job_that_is_taken_over_goes_on_with_the_same_tokens(pair, expected, monkeypatch):
    prompt, params = JOBS[0]
    core = cramped(pair[1], monkeypatch, 21, max_batch=1)
    assert cores.run_one(core, prompt, final=expected[0][:8], **params).tokens == expected[0][8:]


def test_every_context_that_a_small_pool_offers_can_be_filled(pair, monkeypatch):
    for pages in (3, 9, 12, 13, 16):
        core = cramped(pair[1], monkeypatch, pages)
        run = partial(cores.run_one, core, **PARAMS | {"max_tokens": 8})
        assert len(run(STEM[: core.card.context_length - 8]).tokens) == 8


def test_nan_stays_in_no_cached_window(pair, expected, monkeypatch):
    core = cramped(pair[1], monkeypatch, 200)
    core.executor.runner.model._embedding[127] = torch.nan  # the head is tied, so all jobs fail
    assert "NaN" in cores.run(core, JOBS[:1])[0].failure
    assert not core.scheduler.window_pool._page_of_hash
