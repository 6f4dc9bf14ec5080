"""Loading a masked LM: one copy of its weights, the same errors as ours, and no noise."""

import json

import pytest
import torch
import transformers as hf

from tests.support import cores, oracles
from tests.support.folders import amend, change_tensors, refusal, shard
from tests.worker.strategies.test_encoder import JOBS, MASK, SHAPE, fill

BIAS = "bert.encoder.layer.0.output.dense.bias"


@pytest.fixture
def bert(tmp_path):
    """With the pooler and the second head that the released file has."""
    oracles.saved(hf.BertForPreTraining(hf.BertConfig(**SHAPE)), tmp_path)
    amend(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    return tmp_path


def infill(core):
    prompt, count, suffix = JOBS[0]
    params = {"temperature": 0, "accept_threshold": 1, "ignore_eos": True}
    return cores.run_one(core, prompt, max_tokens=count, suffix=suffix, **params).tokens


def test_shards_load_and_no_linear_layer_keeps_its_unpacked_weight(bert):
    expected = fill(hf.BertForMaskedLM.from_pretrained(bert).requires_grad_(False), *JOBS[0])
    core = cores.load(shard(bert, 3), mask_token_id=MASK)
    assert infill(core) == expected
    layers = [
        m for m in core.executor.runner.model._model.modules() if isinstance(m, torch.nn.Linear)
    ]
    assert {layer.weight.untyped_storage().nbytes() for layer in layers} == {4}


def test_a_model_that_reads_its_weights_directly_keeps_them(tmp_path):
    sizes = {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1}
    model = oracles.saved(hf.MobileBertForMaskedLM(hf.MobileBertConfig(**SHAPE, **sizes)), tmp_path)
    assert infill(cores.load(tmp_path, mask_token_id=MASK)) == fill(model, *JOBS[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({BIAS: None}, f"lacks the tensor {BIAS}"),
        ({BIAS: torch.ones(5)}, f"{BIAS} has shape (5,); config.json implies (32,)"),
        ({BIAS.replace("0", "2"): torch.ones(32)}, "layer.2.output.dense.bias, which nothing"),
    ],
    ids=["missing", "misshapen", "extra"],
)
def test_a_wrong_tensor_is_refused_by_name(bert, changes, message):
    change_tensors(bert, changes)
    assert message in refusal(bert, mask_token_id=MASK)


def test_a_model_type_that_transformers_lacks_is_refused(bert):
    amend(bert / "config.json", model_type="own", auto_map={"AutoConfig": "remote.Config"})
    assert "cannot load this as a masked LM" in refusal(bert, mask_token_id=MASK)


def test_only_keys_that_transformers_lacks_count_against_a_masked_lms_own_code(bert):
    amend(bert / "config.json", alibi=True)
    (bert / "modeling_own.py").write_text("config.hidden_size, config.hidden_act, config.alibi")
    assert "--ignore-config-key alibi" in refusal(bert, mask_token_id=MASK)
    card = cores.load(bert, mask_token_id=MASK, ignore_config_key=["alibi"]).card
    assert card.family_defaults["temperature"] == 0  # as transformers' fill-mask pipeline
    message = refusal(bert, mask_token_id=MASK, ignore_config_key=["hidden_act"])
    assert "transformers reads hidden_act" in message


def test_a_workers_log_holds_only_json(bert, start_worker):
    worker = start_worker(bert, mask_token_id=MASK)
    assert "model loaded" in [json.loads(line)["event"] for line in worker.output.splitlines()]
    (loaded,) = worker.logged("model loaded")
    assert loaded["kernels"] and "tuned" not in loaded  # each operation's is logged for debugging
