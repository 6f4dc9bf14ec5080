"""TGIS's refusals, word for word, and the generated code."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.tgis.stub import refusal

CONTEXT = 4096  # of the scripted model, which has a token for each letter
STOPS = "can specify at most 6 non-empty stop sequences, each not more than 240 UTF8 bytes"
DETAIL = "must request input and/or generated tokens to request extra token detail"
LENGTH = "length_penalty must be >= 1.0 and <= 10.0"

# In the order in which TGIS checks them.
FAULTS = [
    ("sampling", {"temperature": 0.04}, "temperature must be >= 0.05"),
    ("sampling", {"top_p": 1.1}, "top_p must be > 0.0 and <= 1.0"),
    ("sampling", {"typical_p": 1.1}, "typical_p must be <= 1.0"),
    ("sampling", {"top_k": 2**31}, "top_k must be strictly positive"),
    ("stopping", {"max_new_tokens": CONTEXT + 1}, f"max_new_tokens must be <= {CONTEXT}"),
    ("stopping", {"min_new_tokens": 21}, "min_new_tokens must be <= max_new_tokens"),
    ("decoding", {"repetition_penalty": -1}, "repetition_penalty must be > 0.0"),
    ("decoding", {"length_penalty": {"decay_factor": 10.5}}, LENGTH),
    ("stopping", {"stop_sequences": list("abcdefg")}, STOPS),
    ("response", {"token_ranks": True}, DETAIL),
    ("decoding", {"choice": {"choices": ["a"]}}, "Must provide at least two choices"),
]
VARIANTS = [
    ("sampling", {"temperature": -1}, "temperature must be >= 0.05"),
    ("sampling", {"temperature": math.nan}, "temperature must be >= 0.05"),
    ("sampling", {"top_p": -0.1}, "top_p must be > 0.0 and <= 1.0"),
    ("sampling", {"top_p": math.nan}, "top_p must be > 0.0 and <= 1.0"),
    ("sampling", {"typical_p": math.nan}, "typical_p must be <= 1.0"),
    ("decoding", {"repetition_penalty": math.nan}, "repetition_penalty must be > 0.0"),
    ("decoding", {"length_penalty": {}}, LENGTH),
    ("decoding", {"format": 7}, "format must be TEXT or JSON"),
    ("stopping", {"stop_sequences": [""]}, STOPS),
    ("stopping", {"stop_sequences": ["é" * 121]}, STOPS),
    ("response", {"token_logprobs": True}, DETAIL),
    ("response", {"top_n_tokens": 11}, DETAIL),
    ("response", {"top_n_tokens": 11, "input_tokens": True}, "top_n_tokens (11) must be <= 10"),
]


def check_refused(tgis, message, text="hi", **fields):
    batch = [{"text": "hi"}, {"text": text}]
    whole = refusal(lambda: tgis.call("Generate", requests=batch, **fields))
    streamed = refusal(lambda: next(tgis.call("GenerateStream", request=batch[1], **fields)))
    assert whole == streamed == ("INVALID_ARGUMENT", message)


@pytest.mark.parametrize("first", range(len(FAULTS)))
def test_of_many_faults_the_first_in_order_is_named(tgis, first):
    params = {}
    for group, fields, _ in FAULTS[first:]:
        params.setdefault(group, {}).update(fields)
    check_refused(tgis, FAULTS[first][2], params=params | {"method": "SAMPLE"}, adapter_id="..")


@pytest.mark.parametrize(("group", "fields", "message"), VARIANTS)
def test_every_way_to_break_a_rule(tgis, group, fields, message):
    check_refused(tgis, message, params={"method": "SAMPLE", group: fields})


def test_values_on_the_edge_pass(tgis):
    answer = tgis.generate(
        "hi",
        method="SAMPLE",
        sampling={"temperature": 0.05, "top_p": 1, "typical_p": -1, "top_k": 2**31 - 1},
        stopping={"min_new_tokens": 20, "stop_sequences": ["é" * 120] * 6},
        decoding={"repetition_penalty": 2.5, "length_penalty": {"decay_factor": 10}},
    )
    assert answer.generated_token_count == 20


def test_greedy_does_not_look_at_sampling(tgis):
    answer = tgis.generate("hi", sampling={"temperature": -1, "top_p": 5, "seed": 9})
    assert (answer.generated_token_count, answer.seed) == (20, 0)


def test_adapters_and_prefixes(tgis):
    rule = "must contain only alphanumeric, _ and - and /"
    check_refused(tgis, f"Invalid adapter id '../x', {rule}", adapter_id="../x")
    why = "scripted has no adapter of that name"
    check_refused(tgis, f"can't retrieve adapter with id 'x': {why}", adapter_id="x", prefix_id="y")
    unknown = "can't retrieve prompt prefix with id 'y': prefix id \"y\" not found"
    check_refused(tgis, unknown, "a" * CONTEXT, prefix_id="y")


@pytest.mark.parametrize("count", [CONTEXT, 30_000])
def test_an_input_that_fills_the_context(tgis, count):
    message = f"input tokens ({count}) plus prefix length (0) must be < {CONTEXT}"
    check_refused(tgis, message, "a" * count)


def test_an_input_that_leaves_too_little_for_the_minimum(tgis):
    message = "input tokens (4090) plus prefix length (0) plus min_new_tokens (7) must be <= 4096"
    check_refused(tgis, message, "a" * 4090, params={"stopping": {"min_new_tokens": 7}})
    truncated = {"stopping": {"min_new_tokens": 7}, "truncate_input_tokens": 4090}
    check_refused(tgis, message, "a" * 5000, params=truncated)
    assert tgis.generate("a" * 4090, stopping={"min_new_tokens": 6}).generated_token_count == 6


def test_what_only_we_refuse(tgis):
    missing = refusal(lambda: next(tgis.call("GenerateStream")))
    assert missing == ("INVALID_ARGUMENT", "missing request")
    check_refused(tgis, "The prompt is empty.", "")
    check_refused(tgis, "method must be GREEDY or SAMPLE", params={"method": 2})
    many = refusal(lambda: tgis.batch(["a"] * 1025))
    assert many == ("INVALID_ARGUMENT", "number of requests (1025) must be <= 1024")

    status, message = refusal(lambda: tgis.generate("a" * 3_000_000))
    assert status == "INVALID_ARGUMENT" and "more than the 4096 tokens" in message
    endless = {"method": "SAMPLE", "sampling": {"temperature": math.inf}}
    status, message = refusal(lambda: tgis.generate("hi", **endless))
    assert status == "INVALID_ARGUMENT" and "temperature" in message
    raw = tgis.channel.unary_unary("/fmaas.GenerationService/Generate")
    garbage = "The request is not a valid fmaas.BatchedGenerationRequest."
    assert refusal(lambda: raw(b"\xff\xff")) == ("INVALID_ARGUMENT", garbage)


def test_the_generated_code_is_current(tmp_path):
    """If this fails, run the command at the top of generation.proto."""
    root, folder = Path(__file__).parents[3] / "client", "denoised/gateway/tgis"
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", *outputs]
    subprocess.run([*protoc, root / folder / "generation.proto"], check=True)
    for name in ("generation_pb2.py", "generation_pb2.pyi"):
        assert (root / folder / name).read_text() == (tmp_path / folder / name).read_text()
