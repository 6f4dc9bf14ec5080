"""A mistake in `--defaults` is found before any weights are read."""

import shutil

import pytest

from denoised.worker.errors import LoadError
from tests.support import cores, golden, tiny_models


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"blocksize": 4}, "blocksize is not a known parameter (is it block_size?)."),
        ({"block_size": "4"}, "block_size should be a valid integer."),
        ({"temperature": None}, "temperature should be a valid number."),
        ({"top_p": 2}, "top_p should be less than or equal to 1."),
        ({"stop": ["a", 1]}, "stop[1] should be a valid string."),
    ],
)
def test_the_fault_is_named_though_there_is_no_model(tmp_path, defaults, message):
    with pytest.raises(LoadError) as refusal:
        cores.load(tmp_path, defaults=defaults)
    assert str(refusal.value) == f"--defaults: {message}"


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """The options for models whose folders have everything but the weights."""
    chat = tiny_models.build_chat_model(tmp_path_factory.mktemp("chat"))
    (chat / "model.safetensors").unlink()
    llada = tmp_path_factory.mktemp("llada")
    shutil.copy(golden.GOLDEN / "llada" / "config.json", llada)
    thinker = tiny_models.build_chat_model(tmp_path_factory.mktemp("thinker"), tools="hermes")
    (thinker / "model.safetensors").unlink()
    return {
        "chat": {"model": chat},
        "untokenized reasoning": {"model": chat, "reasoning_parser": "think"},
        "thinker": {"model": thinker},
        "llada": golden.options("llada") | {"model": llada},
    }


@pytest.mark.parametrize(
    ("model", "defaults", "message"),
    [
        ("llada", {"edit_threshold": 0.5}, "edit_threshold has no effect on llada"),
        ("llada", {"stop_token_ids": [9999]}, "stop_token_ids names token 9999"),
        ("llada", {"cfg_scale": 1, "cache_mode": "dual"}, "cfg_scale needs cache_mode none"),
        ("llada", {"adapter_id": "a"}, "has no adapter a"),
        ("llada", {"stop": ["."]}, "has no tokenizer, so it has no text for stop"),
        ("llada", {"accept_threshold": None}, "accept_threshold cannot be null.* model's 0.9"),
        ("llada", {"thinking": True}, "thinking has no effect"),
        ("chat", {"thinking": False}, "thinking has no effect"),
        ("chat", {"max_thinking_tokens": 9}, "max_thinking_tokens has no effect"),
        ("untokenized reasoning", {"max_thinking_tokens": 9}, "max_thinking_tokens has no effect"),
        ("thinker", {"thinking": True, "max_thinking_tokens": 9}, "has no model.safetensors"),
        ("chat", {"thinking": None, "seed": None}, "has no model.safetensors"),
        ("chat", {"structured_outputs": {"regexp": "a"}}, "has no key 'regexp'"),
        ("chat", {"structured_outputs": {"regex": "(a"}}, "The constraint cannot be used"),
        ("chat", {"structured_outputs": {"regex": "a"}}, "has no model.safetensors"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_first(weightless, model, defaults, message):
    with pytest.raises(LoadError, match=message):
        cores.load(**weightless[model], defaults=defaults)
