"""What a batch can tell of a worker: each thing that shapes results, and nothing else."""

import json
import shutil

import pytest

from tests.cli.conftest import chat_model  # noqa: F401
from tests.support import cores

# ruff: noqa: F811 (the fixture above)


@pytest.fixture(scope="module")
def usual(chat_model):
    return cores.load(chat_model).card


def differences(one, other):
    names = {name for name in one.setup if one.setup[name] != other.setup[name]}
    assert (one.setup_hash != other.setup_hash) == bool(names)
    return names


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantize": "int8"},
        {"defaults": {"stop": ["long" * 100]}},
        {"eos_token_id": [7]},
        {"max_output_tokens": 9},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_shapes_results_is_seen(chat_model, usual, options):
    assert differences(usual, cores.load(chat_model, **options).card) == set(options)


def test_a_copy_on_a_smaller_machine_is_the_same_until_its_files_change(
    chat_model, usual, tmp_path
):
    copy = shutil.copytree(chat_model, tmp_path / "copy")
    assert differences(usual, cores.load(copy, max_batch=1, kv_tokens=64).card) == set()
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert differences(usual, cores.load(copy).card) == {"config", "tokenizer"}
