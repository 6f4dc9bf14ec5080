"""Loading a folder: in shards, by its name, and with one clear error for each way it is wrong."""

import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES
from tests.support import cores, golden, oracles
from tests.support.folders import INDEX, change_tensors, config_of, copy_of, refusal, shard, write

NORM = "model.norm.weight"


def gives_the_golden_tokens(family, model):
    core, cases = cores.load(**golden.options(family) | {"model": model}), golden.cases(family)[:2]
    outcomes = cores.run(core, [(case.prompt, case.params) for case in cases])
    return [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


@pytest.mark.parametrize("family", ["llada", "llada2", "a2d_qwen3_mdlm"])
def test_shards_give_the_same_tokens_and_fingerprint_as_one_file(family, tmp_path):
    whole = cores.load(copy_of(family, tmp_path), family=family).card.fingerprint
    assert gives_the_golden_tokens(family, shard(tmp_path, 3))
    assert cores.load(tmp_path, family=family).card.fingerprint == whole


def test_other_weights_have_another_fingerprint(tmp_path):
    before = cores.load(copy_of("sdar", tmp_path)).card.fingerprint
    change_tensors(tmp_path, {NORM: torch.ones(48)})
    assert cores.load(tmp_path).card.fingerprint != before


def test_a_hub_name_loads_from_the_cache_and_an_unknown_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--lab--LLaDA2.1-tiny", "a" * 40
    shard(copy_of("llada2_1", repository / "snapshots" / commit), 2)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    card = cores.load("lab/LLaDA2.1-tiny").card
    assert (card.name, card.family) == ("lab/LLaDA2.1-tiny", "llada2_1")
    assert "lab/absent is not a folder, and the hub did not supply it" in refusal("lab/absent")


def test_a_path_that_holds_no_model_is_refused(tmp_path):
    assert "is not a folder or a hub name" in refusal(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    assert "is a file" in refusal(copy_of("sdar", tmp_path) / "model.safetensors")
    assert "applies to a hub name" in refusal(tmp_path, revision="main")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("sdar", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ("sdar", {"architectures": None}, "lacks architectures"),
        ("sdar", {"rope_scaling": {"rope_type": "longrope", "factor": 4.0}}, "longrope"),
        ("sdar", {"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "factor"),
        ("sdar", {"rope_scaling": {"rope_type": "yarn"}, "rope_theta": 1}, "rope_theta"),
        ("sdar", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear"),
        ("sdar", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ("sdar", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("sdar", {"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ("sdar", {"hidden_act": "gelu"}, "hidden_act"),
        ("sdar", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("sdar", {"quantization": {"bits": 4}}, "quantization"),
        ("sdar", {"architectures": ["Qwen3ForCausalLM"], "is_causal": False}, "is_causal"),
        ("dream", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("fast_dllm_v2", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"clip_qkv": 8}, "clip_qkv"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("llada", {"rope": None}, "lacks rope"),
        ("llada_moe", {"moe_router_score_function": "sigmoid"}, "moe_router_score_function"),
        ("llada_moe", {"router_num_group": 2}, "router_num_group"),
        ("llada2", {"expert_capacity": 48, "block_size": 32}, "expert_capacity"),
        ("llada2", {"norm_head": True}, "norm_head"),
        # Values that no model could have.
        ("sdar", {"hidden_size": None}, "lacks hidden_size"),
        ("sdar", {"num_hidden_layers": "2"}, "num_hidden_layers"),
        ("sdar", {"num_key_value_heads": 3}, "KV heads"),
        ("sdar", {"head_dim": 15}, "head_dim"),
        ("sdar", {"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ("sdar", {"rope_theta": 0}, "rope_theta"),
        ("sdar", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("sdar", {"block_size": 0}, "block_size"),
        ("sdar", {"rope_scaling": "yarn"}, "wrong form"),
        ("sdar_moe", {"num_experts_per_tok": 99}, "num_experts_per_tok"),
        ("llada2", {"n_group": 3}, "n_group"),
        ("llada2", {"topk_group": 5}, "topk_group"),
    ],
    ids=str,
)
def test_a_config_that_we_would_run_wrongly_is_refused_by_name(family, changes, named, tmp_path):
    assert named in refusal(copy_of(family, tmp_path / family, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sdar", {"rope_theta": None, "rope_parameters": {"rope_theta": 1e6}}),
        ("sdar", {"rope_scaling": {"rope_type": "default"}, "sliding_window": 4}),
        ("llada_moe", {"router_num_group": -2, "router_topk_group": -2}),
        ("sdar_moe", {"num_experts": None, "num_local_experts": 8}),
        ("llada_moe", {"dense_intermediate_size": -1}),
        ("llada2", {"partial_rotary_factor": None, "routed_scaling_factor": None}),
    ],
    ids=str,
)
def test_a_config_that_means_the_same_model_is_accepted(family, changes, tmp_path):
    assert gives_the_golden_tokens(family, copy_of(family, tmp_path, **changes))


@pytest.mark.parametrize("family", ["llada", "llada_moe", "llada2"])
def test_a_missing_epsilon_is_that_of_the_familys_config_class(family):
    assert FAMILIES[family].network(Config(config_of(family) | {"rms_norm_eps": None})).eps == 1e-5


@pytest.mark.parametrize(
    ("generation", "named"),
    [
        ({"sampler_config": {"_cls_name": "OtherSamplerConfig"}}, "OtherSamplerConfig"),
        ({"stability_threshold": 2}, "stability_threshold"),
        ({"t_max": -1}, "t_max"),
    ],
)
def test_a_gemma_sampler_that_we_lack_is_refused(generation, named, tmp_path):
    oracles.gemma(tmp_path)
    write(tmp_path / "generation_config.json", generation)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"model.norm.bias": torch.ones(48)}, "model.norm.bias, which nothing uses"),
        ({NORM: torch.ones(47)}, f"{NORM} has shape (47,); config.json implies (48,)"),
        ({NORM: torch.ones(48, dtype=torch.int8)}, f"{NORM} is torch.int8"),
    ],
    ids=["missing", "extra", "misshapen", "integer"],
)
def test_a_wrong_tensor_is_refused_by_name(changes, message, tmp_path):
    change_tensors(copy_of("sdar", tmp_path), changes)
    assert message in refusal(tmp_path)


def test_a_pickle_is_never_loaded(tmp_path):
    weights = copy_of("sdar", tmp_path) / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert "Only safetensors are loaded" in refusal(tmp_path)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", INDEX, "part-1.safetensors"]
)
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = shard(copy_of("sdar", tmp_path), 2) / name
    path.write_bytes(path.read_bytes()[:-9] if path.exists() else b'{"a": ')
    assert name.removesuffix(".json") in refusal(tmp_path).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        (None, "has no weight_map"),
        (["part-0.safetensors"], "has no weight_map"),
        ({NORM: "part-9.safetensors"}, "has no part-9.safetensors"),
        ({NORM: "../part-0.safetensors"}, "not a safetensors file in its folder"),
        ({NORM: 7}, "not a safetensors file in its folder"),
        ({NORM: "part-0.safetensors", "twin": "twin.safetensors"}, "twin.safetensors."),
    ],
)
def test_a_wrong_index_is_refused(homes, message, tmp_path):
    shard(copy_of("sdar", tmp_path), 1)
    shutil.copyfile(tmp_path / "part-0.safetensors", tmp_path / "twin.safetensors")
    write(tmp_path / INDEX, {"weight_map": homes})
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("limit", "asked", "context"),
    [(131072, None, 2048), (131072, 8192, 8192), (131072, 100, 100), (512, None, 512)],
)
def test_dream_is_served_to_its_trained_length_unless_asked(limit, asked, context, tmp_path):
    copy_of("dream", tmp_path, max_position_embeddings=limit)
    assert cores.load(tmp_path, max_model_len=asked, max_batch=1).card.context_length == context


def test_a_length_that_the_model_has_no_positions_for_is_refused(tmp_path):
    message = refusal(copy_of("dream", tmp_path), max_model_len=513)
    assert message == "--max-model-len is 513, but the model has only 512 positions."


def test_ids_outside_the_vocabulary_and_unknown_families_are_refused(tmp_path):
    copy_of("sdar", tmp_path, mask_token_id=None)
    assert "mask id 151669 is outside the vocabulary of 128" in refusal(tmp_path)
    assert "--mask-token-id" in refusal(tmp_path, mask_token_id=128)
    assert "--eos-token-id" in refusal(tmp_path, mask_token_id=5, eos_token_id=[128])
    assert "no family 'sdr'" in refusal(tmp_path, family="sdr")
    assert "names no mask token" in refusal(tmp_path, family="a2d_qwen3_mdlm")
