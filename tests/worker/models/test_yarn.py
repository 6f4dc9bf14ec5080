"""YaRN, beside transformers."""

import pytest
import torch
import transformers as hf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES
from tests.support import cores, golden, oracles
from tests.support.folders import amend, card_of, config_of, copy_of

QWEN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "rope",
    [
        {"factor": 4.0, "original_max_position_embeddings": 32768},
        {"factor": 4.0},
        {"factor": None, "original_max_position_embeddings": 4096},
        {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 8, "beta_slow": 2},
        {"factor": 16.0, "mscale": 0.7, "mscale_all_dim": 0},
        {"factor": 0.25, "original_max_position_embeddings": 16384},
        {"factor": 2.0, "attention_factor": 0.9, "partial_rotary_factor": 0.5},
        {"factor": 2.0, "beta_fast": 1, "beta_slow": 1, "truncate": False},
    ],
    ids=str,
)
def test_frequencies_and_amplitude_are_those_of_transformers(rope):
    values = {"max_position_embeddings": 131072, "head_dim": 128}
    rope = {"rope_type": "yarn", "rope_theta": 1e6} | rope
    theirs = hf.Qwen3Config(**values, rope_parameters=dict(rope))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](theirs, "cpu")
    ours = Config(values | {"rope_parameters": rope}).rotary(128, partial=True)
    torch.testing.assert_close(ours.frequencies(), frequencies, rtol=1e-5, atol=0)
    assert ours.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_a_qwen_config_edited_as_its_readme_says_gives_the_logits_of_transformers(kind, tmp_path):
    plain = oracles.causal(kind, tmp_path)
    old_keys = {"rope_parameters": None, "rope_theta": 10000.0, "max_position_embeddings": 64}
    amend(tmp_path / "config.json", rope_scaling=QWEN, **old_keys)
    ids = torch.arange(200) * 7 % 96
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids[None]).logits[0].detach()
    assert (expected - plain(ids[None]).logits[0]).abs().max() > 0.1
    for reference_kernels in (False, True):
        core = cores.load(tmp_path, reference_kernels=reference_kernels)
        assert core.card.context_length == 256
        logits = cores.logits(core, ids.tolist(), range(1, 201))
        assert (logits - expected).abs().max() < 1e-3


@pytest.mark.parametrize("family", golden.FAMILIES)
def test_every_family_reads_it(family, tmp_path):
    assert card_of(copy_of(family, tmp_path / family, rope_scaling=QWEN)).family == family
    network = FAMILIES[family].network(Config(config_of(family) | {"rope_scaling": QWEN}))
    for layer in network.layers:
        assert layer.rotary.scaling.factor == 4 and layer.rotary.amplitude > 1.1
