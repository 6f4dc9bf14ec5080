"""LoRA adapters, with peft as the oracle."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from benchmarks import as_llada
from denoised.worker.config.options import EngineOptions
from denoised.worker.errors import JobError, LoadError
from denoised.worker.kernels.cpu import backends, instructions
from denoised.worker.kernels.reference import int8
from denoised.worker.service.settings import WorkerSettings
from tests.support import cores, oracles
from tests.worker.engine.test_static_path import with_replays
from tests.worker.strategies.test_encoder import CONFIGS as ENCODERS
from tests.worker.strategies.test_encoder import MASK

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [(7 * n + 5) % 59 + 5 for n in range(37)]  # more than two pages
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
ADAPTERS = {
    "all": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "team/qv": {
        "r": 2,
        "lora_alpha": 3,
        "target_modules": ["q_proj", "v_proj"],
        "use_rslora": True,
    },
    "patterned": {
        "r": 3,
        "target_modules": ["k_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"up_proj": 5},
        "alpha_pattern": {r"1\.mlp\.down_proj": 1},
    },
}


def adapt(model, folder, **config):
    torch.manual_seed(len(folder.name))
    config = peft.LoraConfig(init_lora_weights=False, **config)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """The base model's folder, the `lora` option, and peft's model for each adapter_id."""
    folder = tmp_path_factory.mktemp("lora")
    base = oracles.causal("qwen2", folder / "base")
    peers = {name: adapt(base, folder / name, **config) for name, config in ADAPTERS.items()}
    return folder / "base", [f"{name}={folder / name}" for name in peers], peers | {None: base}


def first_logits(core, jobs):
    """The head's output in the first pass that decides anything, for all the jobs together."""
    seen, forward = [], core.executor.runner.forward

    def record(batch, arrays):
        logits, inputs = forward(batch, arrays)
        seen.extend([logits.clone()] if batch.sampling else [])
        return logits, inputs

    core.executor.runner.forward = record
    cores.run(core, jobs)
    del core.executor.runner.forward
    return seen[0]


def assert_close_and_distinct(got, wanted):
    torch.testing.assert_close(got, torch.cat(wanted), atol=2e-4, rtol=1e-4)
    assert all((wanted[-1] - other).abs().max() > 0.01 for other in wanted[:-1])


def continuation(peer):
    ids = list(PROMPT)
    for _ in range(GREEDY["max_tokens"]):
        ids.append(int(peer(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(PROMPT) :]


@pytest.mark.parametrize("replayed", [False, True])
def test_different_adapters_in_one_batch_give_pefts_logits_and_tokens(causal, replayed):
    base, lora, peers = causal
    core = cores.load(base, lora=lora)
    if replayed:
        assert with_replays(core) is None
    one = [(PROMPT[:9], GREEDY | {"adapter_id": name, "max_tokens": 1}) for name in peers]
    wanted = [peer(torch.tensor([PROMPT[:9]])).logits[0, -1:] for peer in peers.values()]
    assert_close_and_distinct(first_logits(core, one), wanted)
    outcomes = cores.run(core, [(PROMPT, GREEDY | {"adapter_id": name}) for name in peers])
    assert [outcome.tokens for outcome in outcomes] == [continuation(p) for p in peers.values()]


def test_adapters_apply_on_top_of_int8(causal):
    base, lora, peers = causal
    try:
        core = cores.load(base, lora=lora, quantize="int8", dtype="auto")
    except LoadError as error:
        pytest.skip(str(error)) if "AVX2" in str(error) else pytest.fail(str(error))
    got = first_logits(core, [(PROMPT, GREEDY | {"adapter_id": name}) for name in peers])
    wanted = torch.cat([peer(torch.tensor([PROMPT])).logits[0, -1:] for peer in peers.values()])
    distances = torch.cdist(got.float(), wanted)
    coarseness = 127 / int8.levels()  # the rounding error grows with the step between levels
    assert (distances.diag() < 0.1 * coarseness * wanted.norm(dim=1)).all()
    assert distances.argmin(1).tolist() == list(range(len(peers)))


def test_a_cached_prefix_serves_only_its_own_adapter(causal):
    base, lora, peers = causal
    core = cores.load(base, lora=lora)
    for cached in (0, 32):
        for name, peer in peers.items():
            outcome = cores.run_one(core, PROMPT, adapter_id=name, **GREEDY)
            assert (outcome.cached_tokens, outcome.tokens) == (cached, continuation(peer))


def test_a_masked_model_takes_an_adapter_under_its_own_module_names(tmp_path):
    config = hf.LlamaConfig(**oracles.DECODER)
    config.is_causal = False
    model = oracles.saved(hf.LlamaForCausalLM(config), tmp_path / "llama")
    peer = adapt(model, tmp_path / "adapter", **ADAPTERS["all"])
    (tmp_path / "llama/config.json").write_text(json.dumps(as_llada.config(config, MASK)))
    for file in (tmp_path / "llama/model.safetensors", *tmp_path.glob("adapter/*.safetensors")):
        save_file({as_llada.tensor_name(n): t.clone() for n, t in load_file(file).items()}, file)
    core = cores.load(tmp_path / "llama", lora=[f"a={tmp_path / 'adapter'}"])
    jobs = [(PROMPT, GREEDY | {"block_size": 6, "adapter_id": name}) for name in ("a", None)]
    ids = torch.tensor([PROMPT + [MASK] * 6])
    wanted = [oracle(ids).logits[0, -6:] for oracle in (peer, model)]
    assert_close_and_distinct(first_logits(core, jobs), wanted)


def test_a_masked_lm_takes_adapters(tmp_path):
    model = oracles.saved(hf.AutoModelForMaskedLM.from_config(ENCODERS["modernbert"]), tmp_path)
    peer = adapt(model, tmp_path / "adapter", r=4, target_modules="all-linear")
    core = cores.load(tmp_path, mask_token_id=MASK, lora=[f"a={tmp_path / 'adapter'}"])
    jobs = [(PROMPT, GREEDY | {"adapter_id": name}) for name in ("a", None)]
    ids = torch.tensor([PROMPT + [MASK] * 6])
    wanted = [oracle(ids).logits[0, -6:] for oracle in (peer, model)]
    assert_close_and_distinct(first_logits(core, jobs), wanted)


def test_diffusion_gemmas_encoder_and_decoder_each_take_their_own_matrices(tmp_path):
    model = oracles.gemma(tmp_path)
    targets = r".*(language_model|decoder).*\.(q|k|v|o|gate|up|down)_proj"
    peer = adapt(model, tmp_path / "adapter", r=4, target_modules=targets)
    core = cores.load(tmp_path, lora=[f"a={tmp_path / 'adapter'}"])
    core.executor.runner.sampler.draws.noise = lambda *_: PROMPT[:8]
    jobs = [(PROMPT, {"max_tokens": 8, "max_nfe": 2, "adapter_id": name}) for name in ("a", None)]
    ids = {"input_ids": torch.tensor([PROMPT]), "decoder_input_ids": torch.tensor([PROMPT[:8]])}
    capped = 30 * (first_logits(core, jobs) / 30).tanh()
    assert_close_and_distinct(capped, [oracle(**ids).logits[0] for oracle in (peer, model)])


def test_an_unknown_adapter_is_refused_by_name(causal):
    core = cores.load(causal[0], lora=causal[1])
    with pytest.raises(JobError, match="nope") as caught:
        cores.run_one(core, PROMPT, adapter_id="nope")
    assert caught.value.code == "adapter_not_found"


def edited(causal, folder, name="all", config=(), tensors=lambda tensors: None):
    shutil.copytree(causal[0].parent / name, folder, dirs_exist_ok=True)
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | dict(config)))
    tensors(stored := {name: tensor.clone() for name, tensor in load_file(weights).items()})
    save_file(stored, weights)
    return cores.load(causal[0], lora=[f"mine={folder}"])


def test_a_jobs_fingerprint_follows_its_own_adapter_and_no_other(causal, tmp_path):
    same = edited(causal, tmp_path).card
    rescaled = edited(causal, tmp_path, config={"lora_alpha": 9}).card
    many = cores.load(causal[0], lora=causal[1]).card
    assert same.fingerprint_with("mine") == many.fingerprint_with("all")
    assert same.fingerprint_with("mine") != rescaled.fingerprint_with("mine")
    assert same.fingerprint_with(None) == cores.load(causal[0]).card.fingerprint


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"config": {"peft_type": "IA3"}}, "peft_type 'IA3'"),
        ({"config": {"use_dora": True}}, "use_dora"),
        ({"config": {"init_lora_weights": "pissa"}}, "init_lora_weights"),
        ({"config": {"r": 0}}, "r 0, not a positive"),
        ({"config": {"r": 5}}, "does not fit this model"),
        ({"config": {"rank_pattern": {"(": 1}}}, "bad rank_pattern"),
        ({"tensors": lambda t: t.pop(f"{Q}.lora_B.weight")}, "q_proj has A .* and B None"),
        ({"tensors": lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan)}, "NaN"),
        ({"tensors": lambda t: t.update({f"{Q}.bias": torch.ones(1)})}, "q_proj.bias"),
        ({"tensors": lambda t: t.update({f"{Q}2.lora_A.weight": torch.ones(1)})}, "q_proj2"),
        ({"tensors": dict.clear}, "no tensors"),
        (
            {
                "name": "patterned",
                "tensors": lambda t: t["base_model.model.lm_head.base_layer.weight"].add_(1),
            },
            "replaces the weight of lm_head",
        ),
    ],
)
def test_an_adapter_that_we_would_get_wrong_is_refused_at_start_up(causal, tmp_path, edit, cause):
    with pytest.raises(LoadError, match=f"The adapter mine .*{cause}"):
        edited(causal, tmp_path, **edit)


def test_an_adapter_that_is_not_there_is_refused_by_name(causal, tmp_path):
    with pytest.raises(LoadError, match=r"The adapter mine .*no adapter_config\.json"):
        cores.load(causal[0], lora=[f"mine={tmp_path}"])


def test_an_adapter_cannot_have_the_models_name(causal):
    with pytest.raises(LoadError, match="The adapter all has the model's own name"):
        cores.load(causal[0], lora=causal[1], served_name="all")


@pytest.mark.parametrize("value", ["a=./x, team/b=org/y", '["a=./x", "team/b=org/y"]'])
def test_the_variable_takes_commas_or_json(monkeypatch, value):
    monkeypatch.setenv("DENOISED_LORA", value)
    assert WorkerSettings(model="m").engine_options().lora == ["a=./x", "team/b=org/y"]


@pytest.mark.parametrize("entries", [["x"], ["=x"], ["a="], ["a b=x"], ["a=x", "a=y"]])
def test_each_adapter_needs_a_name_of_its_own_and_a_path(entries):
    with pytest.raises(ValidationError, match="lora"):
        EngineOptions(model="m", lora=entries)


@pytest.mark.skipif(instructions.detect() is None, reason="needs the compiled kernels")
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_rounding_does_not_let_an_adapter_change_the_job_beside_it(tmp_path, options, monkeypatch):
    monkeypatch.setattr(backends, "has_amx", lambda: False)  # oneDNN's sums depend on the batch
    config = hf.Qwen2Config(**oracles.DECODER | {"hidden_size": 128, "intermediate_size": 256})
    base = oracles.saved(hf.Qwen2ForCausalLM(config), tmp_path / "base", 0.1)
    adapt(base, tmp_path / "all", **ADAPTERS["all"])
    core = cores.load(tmp_path / "base", lora=[f"all={tmp_path / 'all'}"], **options)
    job, adapted = (PROMPT[:13], GREEDY), (PROMPT[13:26], GREEDY | {"adapter_id": "all"})
    alone = first_logits(core, [job])
    assert first_logits(core, [job, adapted])[: len(alone)].equal(alone)
