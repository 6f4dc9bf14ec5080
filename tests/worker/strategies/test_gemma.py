"""DiffusionGemma, with transformers as the oracle."""

import random

import pytest
import torch
from transformers.models.diffusion_gemma.generation_diffusion_gemma import (
    EntropyBoundSamplerConfig,
)

from denoised.worker.models.embedding_products import sparse_product
from denoised.worker.sampling.draws import Draws
from tests.support import cores, oracles

# Shorter and longer than the sliding window, and than a page.
PROMPTS = [random.Random(n).choices(range(3, 128), k=n) for n in (3, 6, 11, 37)]
SAMPLERS = {
    "defaults": {"steps": 6, "t_max": 0.8, "t_min": 0.4, "bound": 0.1, "confidence": 0.005},
    "early-stop": {"steps": 12, "t_max": 0.8, "t_min": 0.4, "bound": 8.0, "confidence": 3.0},
    "hot": {"steps": 5, "t_max": 4.0, "t_min": 2.0, "bound": 3.0, "confidence": 0.5},
}


class TorchDraws(Draws):
    """The draws that transformers makes after `torch.manual_seed`."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def noise(self, seed, positions, step, vocab_size):
        return torch.randint(vocab_size, (len(positions),), generator=self.generator).tolist()

    def tokens(self, distribution, keys):
        return torch.multinomial(distribution.probabilities(), 1, generator=self.generator)[:, 0]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return oracles.gemma(folder), folder


def params_of(sampler):
    return {
        "max_denoising_steps": sampler["steps"],
        "diffusion_eb_t_max": sampler["t_max"],
        "diffusion_eb_t_min": sampler["t_min"],
        "diffusion_eb_entropy_bound": sampler["bound"],
        "diffusion_eb_confidence": sampler["confidence"],
        "max_tokens": 21,
        "ignore_eos": True,
    }


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
def test_logits_match_with_and_without_self_conditioning(pair, prompt, monkeypatch):
    model, folder = pair
    core = cores.load(folder)
    passes = oracles.record_canvases(core, monkeypatch)
    cores.run_one(core, prompt, max_tokens=8, max_denoising_steps=2, seed=1)
    previous = None
    for block, logits in passes:
        expected = model(
            input_ids=torch.tensor([prompt]),
            decoder_input_ids=block[None],
            self_conditioning_logits=previous,
        ).logits
        assert (logits - expected[0]).abs().max() < 1e-3
        previous = expected / 0.8
    assert len(passes) == 2


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
def test_tokens_match_given_the_same_draws(pair, prompt, name, cache):
    (model, folder), sampler = pair, SAMPLERS[name]
    passes = []
    hook = model.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    torch.manual_seed(7)
    expected = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=24,
        max_denoising_steps=sampler["steps"],
        t_max=sampler["t_max"],
        t_min=sampler["t_min"],
        sampler_config=EntropyBoundSamplerConfig(entropy_bound=sampler["bound"]),
        confidence_threshold=sampler["confidence"],
        stability_threshold=1,
        eos_token_id=None,
    ).sequences[0, len(prompt) :]
    hook.remove()
    core = cores.load(folder)
    core.executor.runner.sampler.draws = TorchDraws(7)
    outcome = cores.run_one(core, prompt, diffusion_kv_cache=cache, **params_of(sampler))
    assert outcome.tokens == expected[:21].tolist()
    assert outcome.nfe == len(passes)  # ours encodes in the decoder's pass
    if name == "early-stop":
        assert outcome.nfe < 3 * sampler["steps"]


@pytest.mark.parametrize("options", [{}, {"max_step_tokens": 16}, {"kv_tokens": 96}])
def test_a_job_is_the_same_alone_and_in_a_batch(pair, options):
    jobs = [
        (prompt, params_of(sampler) | {"seed": seed, "temperature": seed % 2})
        for seed, prompt in enumerate(PROMPTS)
        for sampler in SAMPLERS.values()
    ]
    core = cores.load(pair[1])
    alone = [cores.run(core, [job])[0].tokens for job in jobs]
    assert [o.tokens for o in cores.run(cores.load(pair[1], **options), jobs)] == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_self_conditioning_skips_only_what_rounding_would_lose(dtype):
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(2**15, 8, generator=generator).bfloat16()
    logits = torch.randn(5, 2**15, generator=generator)
    logits *= torch.tensor([0.0, 1, 6, 20, 0])[:, None]
    # Each other token is negligible alone, but together they hold 20 rounding errors.
    eps = torch.finfo(dtype).eps
    logits[4, 0] = torch.tensor(2**15 / (10 * eps)).log()
    probabilities = logits.softmax(1).to(dtype)
    expected = probabilities.double() @ table.double()
    error = (sparse_product(probabilities, table) - expected).abs().amax(1)
    whole_error = (probabilities @ table.to(dtype) - expected).abs().amax(1)
    assert (error <= 2 * whole_error + eps).all()

    table[logits[3].argmin()] = torch.nan  # which the peaked row never reads
    assert sparse_product(probabilities, table)[:, 0].isnan()[[0, 3, 4]].tolist() == [1, 0, 1]
