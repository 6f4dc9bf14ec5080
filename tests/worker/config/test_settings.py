"""From a job's parameters, the operator's and the family's to what the job runs with."""

from dataclasses import replace
from functools import cache

import pytest

from denoised.protocol.sampling import SamplingParams
from denoised.worker import Engine
from denoised.worker.config.resolve import resolve
from denoised.worker.errors import JobError
from tests.support import cores, golden, loops, oracles

# block_size, accept_threshold and cache_mode, of each family's fast setting.
PUBLISHED = {
    "llada": (32, 0.9, "dual"),
    "llada_moe": (32, 0.9, "none"),
    "dream": (32, 0.9, "dual"),
    "a2d_qwen3_mdlm": (32, 0.9, "none"),
    "a2d_qwen3_bd3lm": (32, 0.9, "prefix"),
    "stable_diffcoder": (4, 0.95, "prefix"),
    "sdar": (4, 0.85, "prefix"),
    "sdar_moe": (4, 0.85, "prefix"),
    "llada2": (32, 0.95, "prefix"),
    "llada2_1": (32, 0.7, "prefix"),
    "llada2_2": (8, 0.5, "prefix"),  # the block is its config's
    "fast_dllm_v2": (32, 0.9, "prefix"),
    "nemotron": (8, 0.9, "prefix"),  # in the mode diffusion; the tiny config has blocks of 8
}
FAST = {"accept_threshold": 0.3, "accept_factor": 2.0, "max_denoising_steps": 2}
PROMPT = loops.prompts(19)[0]


@cache
def core_of(family):
    options = golden.options(family)
    del options["family"]  # only the ids are given, as the golden folders have no tokenizer
    return cores.load(**options)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    oracles.gemma(folder := tmp_path_factory.mktemp("gemma"))
    return folder


def resolved_for(card, operator=None, **params):
    card = core_of(card).card if isinstance(card, str) else card
    return resolve(
        SamplingParams(**params), replace(card, operator_defaults=operator or {}), "a", 9
    )


def refusal(*args, **params):
    with pytest.raises(JobError) as caught:
        resolved_for(*args, **params)
    return caught.value.code, caught.value.param


@pytest.mark.parametrize("family", golden.FAMILIES)
def test_a_family_defaults_to_its_published_setting(family):
    resolved = resolved_for(family, {"decoding_mode": "diffusion"})
    assert core_of(family).card.family == family
    assert (resolved.block_size, resolved.accept_threshold, resolved.cache_mode) == PUBLISHED[
        family
    ]
    assert resolved.max_denoising_steps == (32 if family == "llada2_2" else None)
    assert (resolved.buffer_size, resolved.warnings) == (1, ())


def test_editing_and_sub_blocks_have_their_defaults():
    assert (resolved_for("llada2_1").edit_threshold, resolved_for("llada2_1").max_edit_steps) == (
        0.5,
        16,
    )
    sizes = [
        resolved_for("fast_dllm_v2", block_size=size).sub_block_size for size in (None, 16, 12)
    ]
    assert sizes == [8, 8, 12]


def test_gemma_takes_its_sampler_from_the_generation_config(tmp_path):
    oracles.gemma(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        '{"max_denoising_steps": 7, "t_max": 0.9, "t_min": 0.2, "confidence_threshold": 0.02,'
        '"sampler_config": {"entropy_bound": 0.3}}'
    )
    card = cores.load(tmp_path).card
    hasty = {"max_denoising_steps": 2, "diffusion_eb_entropy_bound": 9.0}
    for resolved in (resolved_for(card), resolved_for(card, hasty, preset="reference")):
        assert (resolved.block_size, resolved.max_denoising_steps) == (8, 7)
        assert (resolved.diffusion_eb_t_max, resolved.diffusion_eb_t_min) == (0.9, 0.2)
        assert (resolved.diffusion_eb_entropy_bound, resolved.diffusion_eb_confidence) == (
            0.3,
            0.02,
        )
    assert refusal(card, diffusion_eb_t_min=0.9) == ("invalid_request", "diffusion_eb_t_min")


@pytest.mark.parametrize(
    "family", sorted(set(golden.FAMILIES) - {"nemotron", "fast_dllm_v2", "llada2_2"})
)
def test_the_reference_preset_decides_one_token_a_pass_over_any_operator_default(family):
    full = family in golden.FULL_ATTENTION
    defaults = FAST | ({"cache_mode": "dual"} if full else {"buffer_size": 4})
    core = cores.load(**golden.options(family), defaults=defaults)
    params = {"temperature": 0, "max_tokens": 13, "block_size": 8, "ignore_eos": True}
    editing = {"edit": 0.5} if family == "llada2_1" else {}
    plain = loops.full_attention if full else loops.block_causal
    runs = ((prompt, plain(family, prompt, 13, 8, **editing)) for prompt in loops.prompts(11, 19))
    prompt, loop = next(run for run in runs if run[1].clear)
    outcome = cores.run_one(core, prompt, preset="reference", **params)
    assert (outcome.tokens, outcome.nfe) == (loop.output, len(loop.canvases))
    assert cores.run_one(core, prompt, **params).nfe < outcome.nfe


def test_the_reference_preset_drops_the_sub_block_cache():
    resolved = resolved_for("fast_dllm_v2", {"cache_mode": "dual"}, preset="reference")
    assert (resolved.cache_mode, resolved.accept_threshold) == ("prefix", 1)


@pytest.mark.parametrize(
    ("operator", "job", "threshold"),
    [
        ({"accept_threshold": 0.5}, {}, 0.5),
        ({"accept_threshold": 0.5}, {"accept_threshold": None}, 0.5),
        ({"accept_threshold": 0.5}, {"accept_threshold": 0.0}, 0),
        ({"accept_threshold": 0.5}, {"preset": "reference"}, 1),
        ({"preset": "reference"}, {}, 1),
        ({"preset": "reference"}, {"accept_threshold": 0.6}, 0.6),
        ({"preset": "reference", "accept_threshold": 0.5}, {}, 0.5),
        ({}, {"preset": "reference", "accept_threshold": 0.6}, 0.6),
    ],
)
def test_the_job_outranks_the_operator_and_each_its_own_preset(operator, job, threshold):
    assert resolved_for("llada", operator, **job).accept_threshold == threshold


@pytest.mark.parametrize(
    ("operator", "job", "expected"),
    [
        ({}, {"cfg_scale": 1.0}, ("none", 1)),
        ({"cfg_scale": 1.0}, {}, ("none", 1)),
        ({"cache_mode": "prefix"}, {"cfg_scale": 1.0}, ("none", 1)),
        ({"cfg_scale": 1.0}, {"cache_mode": "dual"}, ("dual", 0)),
        ({}, {"diffusion_kv_cache": True}, ("prefix", 0)),
        ({"cache_mode": "prefix"}, {"diffusion_kv_cache": False}, ("none", 0)),
        ({}, {"diffusion_kv_cache": False, "cache_mode": "dual"}, ("dual", 0)),
    ],
)
def test_guidance_and_the_cache_give_way_to_the_higher_rank(operator, job, expected):
    resolved = resolved_for("llada", operator, **job)
    assert (resolved.cache_mode, resolved.cfg_scale) == expected


def test_an_operators_sub_block_size_gives_way_to_a_jobs_block_size():
    assert resolved_for("fast_dllm_v2", {"sub_block_size": 16}).sub_block_size == 16
    assert resolved_for("fast_dllm_v2", {"sub_block_size": 16}, block_size=4).sub_block_size == 4


@pytest.mark.parametrize(
    ("family", "params", "param"),
    [
        ("llada", {"cfg_scale": 1.0, "cache_mode": "prefix"}, "cfg_scale"),
        ("llada", {"cfg_scale": 1.0, "diffusion_kv_cache": True}, "cfg_scale"),
        ("llada", {"max_tokens": 0}, "max_tokens"),
        ("dream", {"max_denoising_steps": 2**62}, "max_denoising_steps"),
        ("sdar", {"cache_mode": "dual"}, "cache_mode"),
        ("sdar", {"block_size": 513}, "block_size"),
        ("llada2_1", {"max_edit_steps": 2**62}, "max_edit_steps"),
        ("fast_dllm_v2", {"sub_block_size": 5}, "sub_block_size"),
    ],
)
def test_a_conflict_is_refused_by_name(family, params, param):
    assert refusal(family, **params) == ("invalid_request", param)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"logit_bias": {"7": 1.0, "9999": 1.0}}, ("invalid_request", "logit_bias")),
        ({"stop_token_ids": [9999]}, ("invalid_request", "stop_token_ids")),
        ({"min_tokens": 9, "max_tokens": 8}, ("invalid_request", "min_tokens")),
        ({"adapter_id": "a"}, ("adapter_not_found", "adapter_id")),
    ],
)
def test_a_control_that_does_not_fit_the_model_is_refused_by_name(params, expected):
    assert refusal("sdar", **params) == expected


@pytest.mark.parametrize(
    ("family", "idle"),
    [
        ("llada", {"buffer_size": 2, "edit_threshold": 0.1, "diffusion_eb_t_min": 0.99}),
        ("sdar", {"cfg_scale": 1.0, "sub_block_size": 3, "max_edit_steps": 3}),
        ("fast_dllm_v2", {"max_denoising_steps": 1, "buffer_size": 3}),
        ("gemma", {"block_size": 3, "accept_threshold": 0.1, "end_tokens_last": True}),
        ("nemotron", {"accept_threshold": 0.1, "unmask_order": "margin", "buffer_size": 2}),
        ("llama", {"decoding_mode": "diffusion", "draft_threshold": 0.5}),
        ("llama", {"diffusion_kv_cache": False, "block_size": 3}),
    ],
)
def test_a_parameter_that_a_model_does_not_use_is_named_and_changes_nothing(
    family, idle, gemma, tmp_path
):
    if family == "llama":
        oracles.causal(family, tmp_path)
    folder = {"gemma": gemma, "llama": tmp_path}.get(family)
    card = (cores.load(folder) if folder else core_of(family)).card
    resolved = resolved_for(card, **idle)
    assert sorted(resolved.warnings) == sorted(idle)
    assert replace(resolved, warnings=()) == resolved_for(card)


@pytest.mark.parametrize("family", [*golden.FAMILIES, "gemma"])
@pytest.mark.parametrize("params", [{}, {"preset": "reference"}, {"top_k": 9, "seed": -5}], ids=str)
def test_returned_settings_give_the_same_job_on_a_worker_without_those_defaults(
    family, params, gemma
):
    options = {"model": gemma} if family == "gemma" else golden.options(family)
    options |= {"device": "cpu", "dtype": "float32"}
    own = {"max_denoising_steps": 3} if family == "gemma" else {"block_size": 8}
    tuned = Engine(**options, defaults=own | {"top_p": 0.9, "max_tokens": 10})
    (first,) = tuned.generate([PROMPT], return_settings=True, ignore_eos=True, **params)
    (again,) = Engine(**options).generate([PROMPT], return_settings=True, **first.settings)
    assert len(first.token_ids) == 10
    assert (again.token_ids, again.nfe) == (first.token_ids, first.nfe)
    assert (again.settings, again.warnings) == (first.settings, [])


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("threshold", [1.0, 0.7])
def test_end_tokens_last_matches_lladas_rule(family, threshold):
    """Candidates are drawn as usual, and scored by a softmax from which end tokens are banned."""
    plain = loops.full_attention(family, PROMPT, 16, 16, threshold)
    ends = list(dict.fromkeys(t for c in plain.canvases for t in c if t != plain.mask))[:2]
    loop = loops.full_attention(family, PROMPT, 16, 16, threshold, deferred=ends)
    assert loop.clear and loop.canvases != plain.canvases
    core = cores.load(**golden.options(family) | {"eos_token_id": ends})
    params = {"temperature": 0, "max_tokens": 16, "cache_mode": "none", "ignore_eos": True}
    params |= {"accept_threshold": threshold}
    last, usual = cores.run(
        core, [(PROMPT, params | {"end_tokens_last": on}) for on in (True, False)]
    )
    assert (last.canvases, usual.canvases) == (loop.canvases, plain.canvases)
