"""Released models start on the cards that they fit, by live bytes on the meta device."""

from dataclasses import replace

import pytest

from denoised.worker.errors import LoadError
from denoised.worker.messages import Failure, PromptImage
from tests.support import cores
from tests.support.in_4_bits import as_nvidia
from tests.support.released import RELEASES, mlp, numbered

pytest.importorskip("triton")
from tests.worker.kernels.cuda import checkpoints
from tests.worker.kernels.cuda.simulated import CARDS, Card, start

LLADA, GEMMA = "GSAI-ML/LLaDA-8B-Instruct", "google/diffusiongemma-26B-A4B-it"
CONTROLS = {"temperature": 0.7, "top_p": 0.9, "typical_p": 0.9, "logprobs": 5}


def release_of(name):
    return next(release for release in RELEASES if name in release.names)


def in_fp8(release):
    """As compressed-tensors stores it: a matrix for each expert, and a scale for each row."""
    tensors = {}
    for name, shape in release.tensors.items():
        if name.endswith("experts.down_proj"):
            tensors |= numbered(name.rpartition(".")[0], [mlp(*shape[1:])] * shape[0])
        elif not name.endswith("experts.gate_up_proj"):
            tensors[name] = shape
    rounded = [name for name in tensors if ".layers." in name and name.endswith("_proj.weight")]
    tensors |= {f"{name}_scale": (tensors[name][0], 1) for name in rounded}
    config = release.config | {"quantization_config": checkpoints.compressed()}
    return replace(release, tensors=tensors, config=config)


def graph_rows(core):
    runner = core.executor.runner
    return max(runner.replays)[0], max(runner.sampler_graphs)


def step_without_running_out(card, core, jobs, steps=1):
    refusals = card.refusals
    for key, (length, params) in enumerate(jobs):
        core.add(cores.request(core, key, [7 + key] * length, ignore_eos=True, **params))
    reports = [core.step() for _ in range(steps)]
    assert not [u for report in reports for u in report.updates if isinstance(u, Failure)]
    assert card.refusals == refusals
    for key in range(len(jobs)):
        core.drop(str(key))
    return reports


@pytest.mark.parametrize(
    ("name", "size", "least_context"),
    [("JetLM/SDAR-1.7B-Chat", 8, 12_000), ("JetLM/SDAR-4B-Chat", 12, 8_000), (LLADA, 24, 4096)],
)
def test_a_model_starts_on_its_card_and_serves_a_full_batch_and_its_longest_job(
    name, size, least_context, tmp_path, monkeypatch
):
    with Card(CARDS[size], monkeypatch) as card:
        core = start(name, release_of(name), tmp_path)
        assert core.card.context_length >= least_context
        if name != LLADA:  # larger graphs would shorten their contexts further
            assert graph_rows(core) == (1024, 64)
        (report,) = step_without_running_out(card, core, [(32, CONTROLS | {"max_tokens": 32})] * 64)
        assert report.jobs == 64
        step_without_running_out(card, core, [(core.card.context_length - 32, CONTROLS)])


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False], ids=["stored in FP8", "rounded as it loads"])
def test_diffusion_gemma_in_fp8_starts_on_32_gb(stored, tmp_path, monkeypatch):
    release, options = release_of(GEMMA), {} if stored else {"quantize": "fp8"}
    with Card(CARDS[32], monkeypatch) as card:
        core = start(GEMMA, in_fp8(release) if stored else release, tmp_path, **options)
        assert core.card.context_length >= 50_000
        reports = step_without_running_out(card, core, [(32, CONTROLS)] * 16, steps=2)
        assert min(report.jobs for report in reports) >= 3


@pytest.mark.slow
def test_diffusion_gemma_in_nvfp4_starts_on_24_gb_with_its_vision_tower(tmp_path, monkeypatch):
    with Card(CARDS[24], monkeypatch) as card:
        core = start(GEMMA, as_nvidia(release_of(GEMMA)), tmp_path)
        assert core.card.context_length >= 16_000
        step_without_running_out(card, core, [(32, CONTROLS)] * 16, steps=2)
        # Its longest job, with an image.
        length, image = core.card.context_length // 256 * 256 - 256, bytes(3 * 960 * 672)
        request = cores.request(core, 0, [7] * length, **CONTROLS, max_denoising_steps=1)
        core.add(replace(request, images=[PromptImage(1, 281, 960, 672, image, b"")]))
        refusals = card.refusals
        assert cores.finish(core, {})["0"].reason and card.refusals == refusals


@pytest.mark.slow
def test_the_reference_kernels_start_though_every_row_is_flat(tmp_path, monkeypatch):
    with Card(CARDS[24], monkeypatch) as card:
        core = start(LLADA, release_of(LLADA), tmp_path, reference_kernels=True)
        assert core.card.context_length == 4096
        step_without_running_out(card, core, [(32, CONTROLS | {"max_tokens": 32})] * 64)


def shallow_llada():
    """One layer of the 32, which loads quickly. Its weights take 2.3 GiB."""
    release = release_of(LLADA)
    kept = {n: s for n, s in release.tensors.items() if ".blocks." not in n or ".blocks.0." in n}
    return replace(release, tensors=kept, config=release.config | {"n_layers": 1})


def test_the_step_follows_the_memory_unless_the_operator_sets_it(tmp_path, monkeypatch):
    def core(gib, **options):
        with Card(gib, monkeypatch):
            return start(LLADA, shallow_llada(), tmp_path / f"{gib}{len(options)}", **options)

    started = core(80), core(5), core(5, max_step_tokens=8192)
    large, small, given = (each.scheduler for each in started)
    assert graph_rows(started[0]) == (4096, 64 * 32) and graph_rows(started[1])[0] == 1024
    assert (large.max_rows, large.max_logit_rows) == (8192, 64 * 32)
    assert small.max_rows < 8192 and small.max_logit_rows < 64 * 32
    assert given.max_rows == 8192


def test_a_context_whose_first_pass_does_not_fit_is_shortened(tmp_path, monkeypatch):
    release = shallow_llada()
    release.config["max_sequence_length"] = 2**16  # whose MLP alone takes 4.5 GiB
    with Card(6, monkeypatch) as card:
        core = start(LLADA, release, tmp_path)
        assert 8192 < core.card.context_length < 2**16
        step_without_running_out(card, core, [(core.card.context_length - 32, {})])


@pytest.mark.parametrize("gib", [3, 3.15], ids=["the weights", "a step"])
def test_a_model_that_does_not_fit_says_so(gib, tmp_path, monkeypatch):
    with Card(gib, monkeypatch), pytest.raises(LoadError, match="does not fit on meta"):
        start(LLADA, shallow_llada(), tmp_path)
