"""`--drafter`, and Nemotron's drafting adapter: what loads, and what is refused."""

import math
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from structlog.testing import capture_logs

from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.options import EngineOptions
from denoised.worker.config.resolve import resolve
from denoised.worker.engine import load_model
from denoised.worker.models import checkpoint
from tests.support import cores, golden
from tests.support.folders import META, amend, card_of, change_tensors, copy_of, refusal, write
from tests.support.released import DRAFTERS
from tests.worker.models.test_released import Headers

TARGET, DRAFTER = (golden.GOLDEN / "dflash" / part for part in ("target", "drafter"))
OWN = {"mask_token_id": 126, "target_layer_ids": [0, 2]}


@pytest.fixture
def drafter(tmp_path):
    return shutil.copytree(DRAFTER, tmp_path / "drafter")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": 64}, "another target: it has hidden_size = 64, and this model needs 32"),
        ({"vocab_size": 256}, "another target: it has vocab_size"),
        ({"num_target_layers": 36}, "another target: it has num_target_layers"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "not DFlashDraftModel"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"block_size": None}, "block_size"),
        ({"dflash_config": None}, "lacks dflash_config"),
        ({"dflash_config": "yes"}, "wrong form"),
        ({"dflash_config": OWN | {"shift_label": True}}, "shift_label"),
        ({"dflash_config": OWN | {"mask_token_id": 128}}, "mask_token_id 128"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 3]}}, "target_layer_ids"),
        ({"dflash_config": OWN | {"target_layer_ids": 1}}, "wrong form"),
        ({"dflash_config": OWN | {"target_layer_ids": [0]}}, "fc.weight has shape"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_the_targets_weights(changes, named, drafter):
    amend(drafter / "config.json", **changes)
    target = shutil.copytree(
        TARGET, drafter.parent / "target", ignore=lambda *_: ["model.safetensors"]
    )
    message = refusal(target, drafter=str(drafter))
    assert message.startswith(f"The drafter {drafter} cannot be used.") and named in message


def test_the_model_card_tells_the_target_from_others_of_its_shape(drafter, tmp_path, monkeypatch):
    def warned(model, card=""):
        shutil.copytree(TARGET, model, dirs_exist_ok=True)
        (tmp_path / model / "README.md").write_text(card)
        with capture_logs() as log:
            card_of(model, drafter=str(drafter))
        return [line["made_for"] for line in log if line["log_level"] == "warning"]

    monkeypatch.chdir(tmp_path)  # where a hub name is also a folder
    assert warned("Qwen/Qwen3-4B-Base") == ["unknown"]
    (drafter / "README.md").write_text("Use it with the target model `Qwen/Qwen3-4B`.")
    assert "its README.md names Qwen/Qwen3-4B, and this model is Qwen/Qwen3-4B-Base" in refusal(
        "Qwen/Qwen3-4B-Base", drafter=str(drafter)
    )
    assert warned("Qwen/Qwen3-4B") == warned("copies/qwen3-4b") == []
    assert warned("Qwen/Qwen3-4B-FP8", "---\nbase_model:\n- Qwen/Qwen3-4B\n---") == []
    assert warned("my-model") == ["Qwen/Qwen3-4B"]


def test_a_missing_drafter_and_a_tensor_that_is_left_over_are_refused(drafter):
    assert "The drafter" in refusal(TARGET, drafter=str(drafter / "absent"))
    change_tensors(drafter, {"markov_head.weight": torch.zeros(2)})
    assert "markov_head.weight" in refusal(TARGET, drafter=str(drafter))


def test_the_flags_are_refused_where_they_do_not_apply():
    for family in ("sdar", "nemotron"):
        assert "--drafter is for" in refusal(**golden.options(family), drafter=str(DRAFTER))
    assert "--always-draft applies only" in refusal(TARGET, always_draft=True)


def test_the_block_size_is_the_jobs_the_operators_or_the_drafters(drafter):
    amend(drafter / "config.json", block_size=None, dflash_config=OWN | {"block_size": 6})
    for defaults, job, size in (({}, None, 6), ({"block_size": 4}, None, 4), ({}, 3, 3)):
        card = card_of(TARGET, drafter=str(drafter), defaults=defaults)
        resolved = resolve(SamplingParams(block_size=job), card, "a", 1)
        assert (resolved.block_size, resolved.warnings) == (size, ())


def test_workers_with_and_without_drafts_count_as_alike(tmp_path):
    nemotron = golden.GOLDEN / "nemotron"
    shutil.copytree(nemotron, tmp_path / "bare", ignore=lambda *_: ["linear_spec_lora"])
    for first, second in (
        (cores.load(TARGET), cores.load(TARGET, drafter=str(DRAFTER))),
        (cores.load(tmp_path / "bare"), cores.load(nemotron)),
    ):
        assert first.card.fingerprint == second.card.fingerprint
        assert (first.card.setup, first.card.adapters) == (second.card.setup, second.card.adapters)


def test_a_damaged_drafting_adapter_is_refused(tmp_path):
    folder = copy_of("nemotron", tmp_path)
    adapter = shutil.copytree(
        golden.GOLDEN / "nemotron/linear_spec_lora", folder / "linear_spec_lora"
    )
    (adapter / "adapter_model.safetensors").write_bytes(b"cut")
    assert "The adapter linear_spec_lora cannot be loaded" in refusal(folder)


def test_the_drafting_adapter_is_downloaded_with_a_hub_name(tmp_path, monkeypatch):
    repository = golden.GOLDEN / "nemotron"
    names = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]

    def download(_, *, revision, **patterns):
        for name in filter_repo_objects(names, **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository / name, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    assert cores.load("nvidia/Nemotron-Labs-Diffusion-3B").card.has_drafting_adapter


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_released_drafter_loads_at_full_size_and_only_for_its_own_target(name, tmp_path):
    for each, (target, _, config, *_) in DRAFTERS.items():
        for part, values in (("target", target), ("drafter", config)):
            (tmp_path / each / part).mkdir(parents=True)
            write(tmp_path / each / part / "config.json", values)
    _, target_tensors, config, tensors, parameters = DRAFTERS[name]
    assert (len(tensors), sum(map(math.prod, tensors.values()))) == (58, parameters)
    drafter, source = tmp_path / name / "drafter", Headers(tensors)
    (drafter / "model.safetensors").touch()
    (drafter / "modeling.py").write_text("\n".join(f"config.{key}" for key in config))
    options = EngineOptions(model=str(tmp_path / name / "target"), drafter=str(drafter))
    with mock.patch.object(load_model, "Shards", return_value=source):
        _, card = load_model.load_model(options, META, Headers(target_tensors))
    assert not source.unread and card.block_size == config["block_size"]
    for other in DRAFTERS.keys() - {name}:
        assert "another target" in refusal(tmp_path / other / "target", drafter=str(drafter))
