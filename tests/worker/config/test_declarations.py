"""A parameter is declared once, in `SamplingParams`, and everything else follows from it."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field, model_validator

from denoised.client.options import generate_command
from denoised.protocol.codec import encode, validate_command
from denoised.protocol.records import RecordError
from denoised.protocol.sampling import SamplingParams, declared
from denoised.worker.config.resolve import resolve
from denoised.worker.errors import JobError
from denoised.worker.strategies.base import STRATEGIES
from tests.support import golden, samples
from tests.support.folders import card_of, copy_of, refusal

ROOT = Path(__file__).parents[3]
FIELDS = SamplingParams.model_fields


def test_the_generated_code_and_docs_are_up_to_date():
    subprocess.run([sys.executable, ROOT / "scripts/generate_params.py", "--check"], check=True)


def test_every_parameter_has_a_description():
    assert [name for name, field in FIELDS.items() if not field.description] == []


def test_some_strategy_lists_every_decoding_parameter():
    used = {name for strategy in STRATEGIES.values() for name in strategy.traits.used_params}
    assert declared("decoding").keys() - used == set()


def test_the_workers_code_reads_every_parameter():
    read = {"preset", "truncate_prompt_tokens"}  # these two are looked up by name
    read.add("ignore_eos")  # in `ResolvedParams.end_ids`
    for path in (ROOT / "worker").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("params"):
                read.add(node.attr)
    assert FIELDS.keys() - read == set()


def test_a_command_without_extra_args_keeps_its_bytes_and_digest():
    command, data = generate_command("hi", {"rid": "r", "top_k": 3, "block_size": 8})
    assert b"extra_args" not in data + encode(command)
    assert command.digest() == "adfff557902435dc515f0cb010832239"
    other, _ = generate_command(
        "hi", {"rid": "r", "top_k": 3, "block_size": 8, "extra_args": {"a": 1}}
    )
    assert other.digest() != command.digest()


@pytest.mark.parametrize(
    ("extra_args", "problem"),
    [
        (dict.fromkeys(map(str, range(65))), "has 65 keys; the limit is 64"),
        ({"a": "x" * 65_529}, "has 65537 bytes as JSON; the limit is 65536"),
        ({"a": b"x"}, "should hold only JSON values"),
        ([], "should be a map"),
    ],
)
def test_extra_args_is_bounded(extra_args, problem):
    record = samples.command().model_dump() | {"sampling_params": {"extra_args": extra_args}}
    with pytest.raises(RecordError) as caught:
        validate_command(record)
    assert (caught.value.param, caught.value.message) == (
        "extra_args",
        f"sampling_params.extra_args {problem}.",
    )


class Options(BaseModel):
    low: int = Field(default=1, ge=0)
    high: int = 9
    mode: Literal["a", "b"] = "a"
    pair: tuple[int, int] = (1, 2)

    @model_validator(mode="after")
    def _ordered(self):
        if self.low > self.high:
            raise ValueError("low should not be above high")
        return self


def with_options(job, **changes):
    card = samples.card(**changes)
    decoding = replace(
        card.decoding, traits=replace(card.decoding.traits, extra_args=f"{__name__}:Options")
    )
    return resolve(SamplingParams(extra_args=job), replace(card, decoding=decoding), "r", 1)


def test_extra_args_are_merged_key_by_key():
    resolved = with_options(
        {"low": 4, "pair": [5, 6]},
        operator_defaults={"extra_args": {"low": 3, "high": 7}},
        family_defaults={"extra_args": {"high": 8, "mode": "b"}},
    )
    assert resolved.extra_args == {"low": 4, "high": 7, "mode": "b", "pair": [5, 6]}


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"low": "1"}, "extra_args.low should be a valid integer."),
        ({"low": None}, "extra_args.low should be a valid integer."),
        ({"pair": [1, "x"]}, "extra_args.pair[1] should be a valid integer."),
        ({"low": 10}, "extra_args: low should not be above high."),
        ({"x": None}, "extra_args.x is not an option of tiny. Its options: low, high, mode, pair."),
    ],
)
def test_a_bad_extra_arg_is_refused_by_name(job, message):
    with pytest.raises(JobError) as caught:
        with_options(job)
    assert (caught.value.param, caught.value.message) == ("extra_args", message)


def test_a_strategy_with_no_options_refuses_any_from_a_job_or_the_operator():
    card = samples.card()
    assert "extra_args" not in resolve(SamplingParams(extra_args={}), card, "r", 1).settings(
        card.decoding
    )
    with pytest.raises(JobError, match=r"extra_args\.x is not an option of tiny"):
        resolve(SamplingParams(extra_args={"x": 1}), card, "r", 1)
    message = refusal(**golden.options("llada"), defaults={"extra_args": {"x": 1}})
    assert "extra_args.x is not an option" in message


def test_an_unknown_unmask_order_is_refused_with_the_known_ones(tmp_path):
    card = card_of(copy_of("llada", tmp_path))
    with pytest.raises(JobError, match=r"no unmask_order 'sideways'.*confidence, margin") as caught:
        resolve(SamplingParams(unmask_order="sideways"), card, "r", 1)
    assert (caught.value.code, caught.value.param) == ("invalid_request", "unmask_order")
