"""Requests at the limits: they get the answers of small ones, and their memory has a bound."""

import json
import socket
from contextlib import ExitStack
from contextvars import copy_context

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from denoised.client.options import generate_command
from denoised.gateway.group import JobRequest
from denoised.gateway.memory import is_in_thread
from denoised.gateway.responses.protocol import Item, messages_of
from denoised.gateway.web import response
from denoised.gateway.web.request import _SLICE
from tests.gateway.large import ANSWERS, BODIES, IMAGES, RESPONSES, TEXTS, Large, prose
from tests.gateway.tgis.stub import Stub
from tests.gateway.tgis.stub import refusal as grpc_refusal
from tests.gateway.web import COMPLETIONS, frames, http, post, refusal, said
from tests.support.parrot import score_at
from tests.support.scripted import letters
from tests.support.tiny_models import byte_level_tokenizer
from tests.support.waiting import wait_for

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
LONG = {"text": '😀"\n' * 100_000, "ids": [*range(40_000)], "none": []}


@given(JSON)
@example(LONG)
def test_json_in_pieces_is_the_standard_library_s(value):
    context = copy_context()
    context.run(is_in_thread.set, True)
    assert json.loads(context.run(response.dumps, value)) == value
    assert "".join(response.sorted_pieces(value)) == json.dumps(value, sort_keys=True)


def test_a_large_job_has_the_digest_that_a_worker_gives_it():
    penalty = {"start_index": 1, "decay_factor": 1.5}
    options = {"rid": "r", "length_penalty": penalty, "chat_template_kwargs": LONG}
    command, _ = generate_command(said("a"), options)
    assert JobRequest(said("a"), options).submission().digest == command.digest()


@pytest.mark.parametrize("shift", range(4))
def test_punctuation_in_a_string_is_not_counted_wherever_an_escape_falls(gateway, shift):
    text = "a" * shift + '\\"[' * _SLICE
    assert post(gateway, COMPLETIONS, prompt="a", note=text).status_code == 200
    answer = post(gateway, COMPLETIONS, prompt="a", note=text, more=[[]] * 16_000)
    assert "more than 16000 objects" in answer.text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("4 million ids", "300000 keys and values"),
        ("2 million objects", "16000 objects and lists"),
        ("149,000 keys", "the limit is 32768"),
        ("huge numbers", "1000 digits"),
        ("half a surrogate pair", "at character 8300006"),
        ("TGIS, 4 million texts", "300000 fields"),
    ],
)
def test_a_limit_refuses_by_its_name(gateway, name, words):
    status, answer = BODIES[name].send(gateway)
    assert status == BODIES[name].status and words in answer.decode()


@pytest.mark.parametrize("stream", [False, True])
def test_thousands_of_scores_arrive_whole(gateway, parrot, stream):
    ids = [100 + n % 20 for n in range(1500)]
    asked = {"model": parrot, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 5}
    answer = post(gateway, COMPLETIONS, **asked, stream=stream)
    first, *scores = (frames(answer)[0] if stream else answer.json())["choices"][0][
        "prompt_logprobs"
    ]
    found = [[(int(token), top["logprob"]) for token, top in score.items()] for score in scores]
    assert first is None and found == [[*score_at(n, ids[n], 5).top] for n in range(1, 1500)]


def test_a_long_text_is_tokenized_as_a_whole(gateway, parrot):
    text = prose(100_000, "Why is 東京 blue? ")
    expected = byte_level_tokenizer("hermes").encode(text)
    answer = post(gateway, "/tokenize", model=parrot, prompt=text, return_token_strs=True).json()
    assert (answer["tokens"], answer["token_strs"]) == (expected.ids, expected.tokens)
    wanted = {"return_tokens": True, "return_offsets": True, "truncate_input_tokens": 30_000}
    with Stub(gateway) as tgis:
        (last,) = tgis.call(
            "Tokenize", model_id=parrot, requests=[{"text": text}], **wanted
        ).responses
    assert (last.token_count, list(last.tokens)) == (30_000, expected.tokens[-30_000:])
    assert [(span.start, span.end) for span in last.offsets] == expected.offsets[-30_000:]


def test_a_turn_of_many_items_is_one_message():
    call = Item(type="function_call", call_id="c", name="f")
    items = [call, *(Item(role="assistant", content=str(n)) for n in range(100))]
    (message,) = messages_of(items)
    assert message["content"] == "".join(map(str, range(100)))


def test_a_long_stream_of_drafts_shows_each_token_as_it_comes_at_a_linear_cost(gateway):
    sizes = {}
    for count in (1000, 4000):
        answer = post(gateway, "/generate", prompt="a", max_tokens=count, stream=True)
        sizes[count], text, lengths = len(answer.content), "", []
        for frame in frames(answer)[:-1]:
            assert frame["absolute_start"] == 1 + frame["token_offset"]
            text = text[: frame["token_offset"]] + frame["text"]
            lengths.append(len(text))
        assert text == letters(count) and lengths == [*range(1, count + 1)]
    assert sizes[4000] < 4000 * 3000  # a whole draft at each step would take 10,000 a token


def test_large_requests_are_refused_while_others_fill_the_memory(shared_site, gateway):
    narrow = shared_site.gateway(queue="default", max_buffer_bytes=10**6, worker_silence_s=3600)

    def large():
        return post(narrow, COMPLETIONS, prompt="a", note="a" * 100_000)

    assert post(narrow, COMPLETIONS, prompt="a", note="a" * 10**6).status_code == 200  # alone
    with ExitStack() as stack:
        tgis = stack.enter_context(Stub(narrow))
        unfinished = stack.enter_context(socket.create_connection(("127.0.0.1", narrow.port)))
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n"
        unfinished.sendall(head.encode() + b" " * 240_000)
        wait_for(lambda: large().status_code == 429)
        assert refusal(large())[1] == "overloaded" and "max_buffer_bytes" in large().text
        assert grpc_refusal(lambda: tgis.generate("a" * 100_000))[0] == "RESOURCE_EXHAUSTED"
        assert post(narrow, COMPLETIONS, prompt="a").status_code == 200
        assert http.get(narrow.url + "/health").status_code == 200
    wait_for(lambda: large().status_code == 200)
    narrow.kill()


@pytest.mark.slow
def test_every_route_answers_at_its_limit(site):
    gateway = site.gateway(worker_silence_s=3600)
    site.worker("parrot", lease_s=600)
    requests: list[tuple[str, Large]] = [
        *(BODIES | IMAGES).items(),
        *ANSWERS.items(),
        *TEXTS.items(),
    ]
    found = [(name, request.send(gateway)[0]) for name, request in requests]
    assert found == [(name, request.status) for name, request in requests]
    assert post(gateway, RESPONSES, input="a").status_code == 200
