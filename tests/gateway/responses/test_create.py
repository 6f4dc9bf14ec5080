"""Foreground responses, through OpenAI's SDK. The parrot says the last user message back."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from tests.gateway.responses.sdk import WEATHER, connect, kinds, plain, replay
from tests.gateway.web import http, post
from tests.support.parrot import call_text, score_at
from tests.support.scripted import letters
from tests.support.tiny_models import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer("hermes")
TURN = f"<think>\nCold?\n</think>\n\nOne moment.\n{call_text('Oslo')}\n{call_text('Lima')}"
MESSAGE = [
    *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
    *("content_part.done", "output_item.done"),
]
REASONING = ["output_item.added", "reasoning_text.delta", "reasoning_text.done", "output_item.done"]
CALL = [
    *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
    "output_item.done",
]


def prompt_tokens(*turns):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return len(TOKENIZER.encode(f"{text}<|im_start|>assistant\n"))


def test_a_response_repeats_its_settings_and_can_be_read_again(responses, parrot):
    settings = {
        "model": parrot,
        "instructions": "Be brief.",
        "metadata": {"ticket": "<7>"},
        "temperature": 0.5,
        "top_p": 0.9,
        "max_output_tokens": 99,
        "truncation": "auto",
        "user": "ada",
    }
    made = responses.create(input="Café 東京", **settings)
    assert settings.items() <= made.to_dict().items()
    assert (made.status, made.output_text, made.background) == ("completed", "Café 東京", False)
    usage = made.usage
    assert usage.input_tokens == prompt_tokens(("system", "Be brief."), ("user", "Café 東京"))
    assert usage.output_tokens == len(TOKENIZER.encode("Café 東京")) + 1
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert responses.retrieve(made.id) == made


def test_the_stream_of_a_turn_with_everything(responses, responses_sdk, parrot):
    events = plain(responses.create(model=parrot, input=TURN, tools=[WEATHER], stream=True))
    assert kinds(events) == ["created", "in_progress", *REASONING, *MESSAGE, *CALL * 2, "completed"]
    whole = events[-1]["response"]
    reasoning, message, *calls = whole["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == (
        "Cold?",
        "One moment.",
    )
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Oslo", "Lima"]
    assert len({item["id"] for item in whole["output"]} | {c["call_id"] for c in calls}) == 6
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0

    for index, item in enumerate(whole["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert own[-1]["item"] == item
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text
    assert replay(responses_sdk, whole["id"]) == events
    assert responses.retrieve(whole["id"]).to_dict() == whole


def test_answers_fit_the_openapi_document(gateway, parrot):
    document = http.get(f"{gateway.url}/openapi.json").json()
    made = post(gateway, "/v1/responses", model=parrot, input=TURN, tools=[WEATHER]).json()
    for method in ("get", "delete"):
        answer = http.request(method, f"{gateway.url}/v1/responses/{made['id']}").json()
        described = document["paths"]["/v1/responses/{response_id}"][method]["responses"]["200"]
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(answer, schema | {"components": document["components"]})


def test_the_stream_accumulator(responses, parrot):
    with responses.stream(model=parrot, input=TURN, tools=[WEATHER]) as stream:
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert len(texts) > 1 and texts[-1] == final.output_text == "One moment."
    assert final.output[-1].parsed_arguments == {"city": "Lima"}


def test_an_empty_answer_is_still_a_message(responses, parrot):
    for said in ("", " \n"):
        (message,) = responses.create(model=parrot, input=said).output
        assert message.content[0].text.strip() == ""


def test_a_length_ending_is_incomplete(responses):
    events = plain(responses.create(input="hi", max_output_tokens=5, stream=True))
    assert kinds(events) == ["created", "in_progress", *MESSAGE, "incomplete"]
    whole = responses.retrieve(events[0]["response"]["id"])
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.output_text, whole.output[0].status) == (letters(5), "incomplete")


def test_later_turns_inherit_input_and_output_but_not_instructions(responses, parrot):
    parts = [{"type": "input_text", "text": "one"}, {"type": "input_text", "text": "two"}]
    opening = [{"role": "developer", "content": "Rule"}, {"role": "user", "content": parts}]
    first = responses.create(model=parrot, input=opening, instructions="Only now.")
    second = responses.create(model=parrot, input="three", previous_response_id=first.id)
    responses.delete(first.id)
    third = responses.create(model=parrot, input="four", previous_response_id=second.id)
    said = [(role, text) for text in ("one\ntwo", "three") for role in ("user", "assistant")]
    assert third.usage.input_tokens == prompt_tokens(("system", "Rule"), *said, ("user", "four"))
    assert third.previous_response_id == second.id
    without_input = responses.create(model=parrot, previous_response_id=second.id)
    assert without_input.usage.input_tokens == prompt_tokens(("system", "Rule"), *said)


async def test_a_tool_loop_with_and_without_stored_state(gateway, parrot, shared_site):
    async with connect(gateway, kind=openai.AsyncOpenAI) as sdk:
        usual = {"model": parrot, "tools": [WEATHER]}
        question = [{"role": "user", "content": TURN}]
        async with sdk.responses.stream(input=question, **usual) as stream:
            first = await stream.get_final_response()
        calls = [item for item in first.output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
            for call in calls
        ]
        results.append({"role": "user", "content": "It snows."})
        chained = await sdk.responses.create(input=results, previous_response_id=first.id, **usual)
        resent = await sdk.responses.create(input=[*question, *first.output, *results], **usual)

    past = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
    chat = [
        *question,
        {
            "role": "assistant",
            "content": "One moment.",
            "tool_calls": [{"function": f} for f in past],
        },
        *[{"role": "tool", "content": "Snow", "tool_call_id": call.call_id} for call in calls],
        results[-1],
    ]
    function = {name: value for name, value in WEATHER.items() if name != "type"}
    tools = [{"type": "function", "function": function}]
    expected = shared_site.client("parrot").submit(chat, tools=tools).result(60).usage.prompt_tokens
    assert chained.usage.input_tokens == resent.usage.input_tokens == expected
    assert chained.output_text == resent.output_text == "It snows."


def test_a_named_tool_is_enforced(responses, chat_model):
    choice = {"type": "function", "name": "weather"}
    made = responses.create(
        model=chat_model,
        input="Hi",
        tools=[{"type": "function", "name": "other"}, WEATHER],
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
        temperature=0,
    )
    (call,) = made.output
    assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Oslo", "Lima")
    assert (made.tool_choice.to_dict(), made.parallel_tool_calls) == (choice, False)


class Verdict(BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


async def test_parse(responses, gateway, chat_model):
    asked = {"model": chat_model, "input": "Hi", "text_format": Verdict, "temperature": 0}
    asked["reasoning"] = {"effort": "minimal"}
    verdict = responses.parse(**asked).output_parsed
    assert isinstance(verdict, Verdict)
    async with connect(gateway, kind=openai.AsyncOpenAI) as sdk:
        assert (await sdk.responses.parse(**asked)).output_parsed == verdict
        async with sdk.responses.stream(**asked) as stream:
            assert (await stream.get_final_response()).output_parsed == verdict


def test_json_object_and_effort_reach_the_model(responses, chat_model):
    asked = {"model": chat_model, "input": "Hi", "max_output_tokens": 3}
    text = {"format": {"type": "json_object"}}
    plain_json = responses.create(text=text, reasoning={"effort": "none"}, **asked)
    assert plain_json.output_text.startswith("{")
    thinking = responses.create(reasoning={"effort": "high"}, **asked)
    assert (
        thinking.usage.input_tokens == prompt_tokens(("user", "Hi")) < plain_json.usage.input_tokens
    )


def test_logprobs(responses, parrot):
    asked = {"model": parrot, "input": "The sky is blue", "top_logprobs": 2}
    events = plain(responses.create(include=["message.output_text.logprobs"], stream=True, **asked))
    scores = events[-1]["response"]["output"][0]["content"][0]["logprobs"]
    assert scores == [s for e in events if "delta" in e for s in e["logprobs"]]
    assert "".join(score["token"] for score in scores) == "The sky is blue"
    assert [s["logprob"] for s in scores] == [score_at(n, 0, 0).logprob for n in range(len(scores))]
    assert {len(score["top_logprobs"]) for score in scores} == {2}


def test_allowed_tools_are_the_only_ones_called(responses, parrot, chat_model):
    tools = [{"type": "function", "name": "other"}, WEATHER]

    def allowing(mode, name):
        choice = {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [{"type": "function", "name": name}],
        }
        return {"tools": tools, "tool_choice": choice}

    for name in ("other", "weather"):
        asked = allowing("required", name) | {"parallel_tool_calls": False, "temperature": 0}
        made = responses.create(model=chat_model, input="Hi", reasoning={"effort": "none"}, **asked)
        assert [call.name for call in made.output] == [name]
        assert made.tool_choice.to_dict() == asked["tool_choice"] and len(made.tools) == 2
    for name, kind in (("weather", "function_call"), ("other", "message")):
        made = responses.create(model=parrot, input=call_text("Oslo"), **allowing("auto", name))
        assert [item.type for item in made.output] == [kind]
    with pytest.raises(openai.BadRequestError, match="'third', which is not in tools"):
        responses.create(model=parrot, input="Hi", **allowing("auto", "third"))


def test_what_has_no_effect_is_reported(responses):
    raw = responses.with_raw_response.create(
        input="hi",
        reasoning={"summary": "auto", "effort": "low"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content"],
        service_tier="flex",
        extra_body={"block_size": 4, "stop": "c"},
    )
    ignored = {"reasoning.summary", "text.verbosity", "include", "block_size"}
    assert set(raw.headers["x-ignored-params"].split(", ")) == ignored | {"reasoning.effort"}
    assert raw.parse().output_text == "ab"


def test_an_error_names_the_constraint_that_was_given(responses, chat_model):
    schema = {"type": "nothing"}
    given = {
        "text.format": {"text": {"format": {"type": "json_schema", "schema": schema}}},
        "structured_outputs": {"structured_outputs": {"json": schema}},
    }
    for param, fields in given.items():
        with pytest.raises(openai.BadRequestError) as refused:
            responses.create(model=chat_model, input="hi", extra_body=fields)
        assert refused.value.param == param


def test_without_a_limit_the_model_s_default_applies(responses):
    assert responses.create(input="hi").usage.output_tokens == 16


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"input": None}, "invalid_request", "input"),
        ({"input": []}, "invalid_request", "input"),
        ({"input": [{"content": "no role"}]}, "invalid_request", "input"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "unsupported", "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "not_found", "input"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "invalid_request", "input"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": "1"}]},
            "invalid_request",
            "input",
        ),
        ({"tools": [{"type": "web_search"}]}, "unsupported", "tools"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "invalid_request", "tools"),
        ({"tools": [WEATHER]}, "unsupported", "tools"),  # the default model has no tool format
        ({"tool_choice": {"type": "function", "name": "f"}}, "invalid_request", "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "invalid_request", "text.format"),
        ({"conversation": "conv_1"}, "unsupported", "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "unsupported", "prompt"),
        ({"background": True, "store": False}, "invalid_request", "background"),
        ({"max_output_tokens": 0}, "invalid_request", "max_output_tokens"),
        ({"reasoning": {"effort": "off"}}, "invalid_request", "reasoning"),
        ({"steps": 8}, "invalid_request", "steps"),
        ({"previous_response_id": "resp_1"}, "not_found", "previous_response_id"),
        ({"model": "gpt-5"}, "model_not_found", "model"),
    ],
)
def test_refusals(responses, stream, fields, code, param):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refused:
        responses.create(input="hi", stream=stream, extra_body=fields)
    assert (refused.value.code, refused.value.param) == (code, param)
