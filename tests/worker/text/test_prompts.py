from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import DecodingSpec, TokenizerFiles
from denoised.worker.errors import JobError, error_event
from denoised.worker.text.input_processor import InputProcessor
from tests.support.samples import HELLO, STYLES, card, input_processor, opened
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    MASK,
    MASK_ID,
    TURN_END,
    TURN_END_ID,
    TURN_START_ID,
)

INVALID, UNSUPPORTED = "invalid_request", "unsupported"


def refusal(inputs, *args, **kwargs) -> JobError:
    with pytest.raises(JobError) as caught:
        opened(inputs, *args, **kwargs)
    return caught.value


@pytest.mark.parametrize("style", STYLES)
def test_text_gets_the_tokenizers_own_special_tokens(style):
    request = opened(input_processor(style, strategy="draft"), "why is the sky blue?").request
    assert request.prompt == STYLES[style].encode("why is the sky blue?").ids
    assert request.suffix == []


def test_ids_are_used_as_given():
    request = opened(input_processor("wordpiece"), [9, 8, 7]).request
    assert (request.prompt, request.suffix) == ([9, 8, 7], [])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("before", ["the sky is", "the sky is "])
def test_a_gap_sits_where_the_missing_word_would(style, before):
    tokenizer = STYLES[style]
    request = opened(input_processor(style), before, source={"suffix": ", why?"}).request
    word = tokenizer.encode(" blue", add_special_tokens=False).ids
    assert request.prompt + word + request.suffix == tokenizer.encode("the sky is blue, why?").ids


@pytest.mark.parametrize("style", STYLES)
def test_a_gap_at_the_start_follows_the_start_token_or_else_an_end_token(style):
    whole = STYLES[style].encode("why")
    head = whole.ids[: whole.special_tokens_mask.index(0)]
    request = opened(input_processor(style), "", source={"suffix": " is blue"}).request
    assert request.prompt == (head or list(card(style).end_ids[:1]))


def test_an_encoders_closing_token_follows_the_output_even_without_a_suffix():
    request = opened(input_processor("wordpiece"), "why").request
    assert request.suffix == [TURN_END_ID]
    assert request.prompt + request.suffix == STYLES["wordpiece"].encode("why").ids


@pytest.mark.parametrize(("text", "suffix"), [("if x:\n    ", "\n"), ("the sky is ", None)])
def test_indentation_and_a_space_before_no_gap_are_kept(text, suffix):
    request = opened(input_processor(), text, source={"suffix": suffix}).request
    assert STYLES["byte_level"].decode(request.prompt) == text


@pytest.mark.parametrize("style", STYLES)
def test_text_that_spells_the_mask_is_plain_text_while_other_special_tokens_work(style):
    request = opened(
        input_processor(style), f"the{MASK}sky{TURN_END}", source={"suffix": MASK}
    ).request
    assert MASK_ID not in request.prompt + request.suffix
    assert request.prompt[-1] == TURN_END_ID
    assert STYLES[style].decode(request.prompt).replace(" ", "") == f"the{MASK}sky"


def test_truncation_and_padding_saved_with_a_tokenizer_are_off():
    tokenizer = Tokenizer.from_str(STYLES["byte_level"].to_str())
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    inputs = InputProcessor(card(tokenizer=TokenizerFiles(tokenizer.to_str(), None, {})), "w1")
    assert (
        opened(inputs, "one by one").request.prompt == STYLES["byte_level"].encode("one by one").ids
    )


@pytest.mark.parametrize(
    ("prompt", "fields", "code", "param"),
    [
        ("", {}, INVALID, "prompt"),
        ([], {}, INVALID, "prompt"),
        ([5, 10**6], {}, INVALID, "prompt"),
        ([5, MASK_ID], {}, INVALID, "prompt"),
        ("half a pair \ud83d", {}, INVALID, "prompt"),
        ("why", {"model": "other"}, "model_not_found", "model"),
        ("why", {"source": {"suffix": "."}}, UNSUPPORTED, "suffix"),
        (HELLO, {"source": {"messages": []}}, INVALID, "messages"),
        (HELLO, {"source": {"tools": [{"type": "function"}]}}, UNSUPPORTED, "tools"),
        (HELLO, {"source": {"tool_choice": "required"}}, INVALID, "tool_choice"),
        ([HELLO[0] | {"tool_calls": [{"id": "1"}]}], {}, INVALID, "messages"),
        (
            HELLO,
            {"source": {"chat_template_kwargs": {"messages": []}}},
            INVALID,
            "chat_template_kwargs",
        ),
        (
            HELLO,
            {"source": {"add_generation_prompt": True, "continue_final_message": True}},
            INVALID,
            "continue_final_message",
        ),
    ],
    ids=ascii,
)
def test_a_refusal_names_the_field_at_fault(prompt, fields, code, param):
    error = refusal(input_processor(strategy="block", template=CHAT_TEMPLATE), prompt, **fields)
    event = error_event("r", error)
    assert (event.rid, event.code, event.param) == ("r", code, param)


def test_text_that_encodes_to_nothing_but_special_tokens_is_empty():
    assert refusal(input_processor("wordpiece"), " \n ").message == "The prompt is empty."


def test_a_prompt_that_fills_the_context_is_refused_with_its_length():
    assert opened(input_processor(), [7] * 4095).request.params.max_tokens == 1
    event = error_event("r", refusal(input_processor(), [7] * 4096))
    assert (event.code, event.usage.prompt_tokens) == ("context_length_exceeded", 4096)


@pytest.mark.parametrize("place", ["prompt", "suffix", "messages"])
def test_megabytes_are_refused_after_reading_a_little(place, monkeypatch):
    read, encode, huge = [], Vocabulary._encode, "the sky " * 500_000
    monkeypatch.setattr(Vocabulary, "_encode", lambda v, t: read.append(len(t)) or encode(v, t))
    prompt = {"prompt": huge, "suffix": "why", "messages": [{"role": "user", "content": huge}]}
    source = {"suffix": huge} if place == "suffix" else {}
    error = refusal(input_processor(template=CHAT_TEMPLATE), prompt[place], source=source)
    assert (error.code, error.param) == ("context_length_exceeded", place)
    assert sum(read) < 50_000


def test_a_long_text_with_few_tokens_is_served():
    text = "why" + " " * 100_000 + "blue " * 4092
    request = opened(input_processor("wordpiece"), text).request
    assert request.prompt + request.suffix == STYLES["wordpiece"].encode(text).ids


@pytest.mark.parametrize(
    ("prompt", "source"), [("why", {}), (HELLO, {}), ([5], {"suffix": "."})], ids=ascii
)
def test_a_model_with_no_tokenizer_refuses_text(prompt, source):
    assert "no tokenizer" in refusal(input_processor(tokenizer=None), prompt, source=source).message


def test_threads_share_an_input_processor():
    inputs, texts = input_processor(), [f"job {n} " * n for n in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(lambda text: opened(inputs, text).request.prompt, texts))
    assert prompts == [STYLES["byte_level"].encode(text).ids for text in texts]


@pytest.mark.parametrize(("style", "start"), [("byte_level", []), ("metaspace", [TURN_START_ID])])
def test_truncation_keeps_the_last_tokens_and_the_start_token(style, start):
    text, inputs = "why is the sky blue? " * 20_000, input_processor(style, strategy="draft")
    job = opened(
        inputs, text, params={"truncate_prompt_tokens": 5}, stream=True, return_prompt=True
    )
    assert job.request.prompt == start + STYLES[style].encode(text).ids[len(start) - 5 :]
    (opening,) = job.opening()
    assert opening.usage.prompt_tokens == 5
    assert opening.prompt_text == STYLES[style].decode(job.request.prompt, False)


@pytest.mark.parametrize(
    ("rules", "max_tokens", "kept", "output"),
    [
        (DecodingSpec("full"), 10, 90, 10),
        (DecodingSpec("full"), 70, 30, 70),
        (DecodingSpec("full"), 500, 50, 50),
        (DecodingSpec("full"), None, 50, 50),
        (DecodingSpec("canvas", rounded=True), 10, 84, 10),
        (DecodingSpec("block", rounded=True, grid_from_zero=True), 10, 86, 10),
    ],
)
def test_truncation_to_fit_leaves_room_for_the_output(rules, max_tokens, kept, output):
    inputs, ids = input_processor(decoding=rules, context_length=100), list(range(10, 210))
    params = {"truncate_prompt_tokens": -1, "max_tokens": max_tokens}
    request = opened(inputs, ids, params=params).request
    assert (request.prompt, request.params.max_tokens) == (ids[-kept:], output)
    assert opened(inputs, ids[:9], params=params).request.prompt == ids[:9]


def test_the_time_limit_runs_from_the_jobs_creation():
    params = {"time_limit_ms": 1500}
    assert opened(input_processor(), params=params, created_time=40.0).request.deadline_s == 41.5
    assert opened(input_processor(), params=params).request.deadline_s == 1.5  # it arrived at 0
    assert opened(input_processor()).request.deadline_s is None
