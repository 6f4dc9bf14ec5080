"""What each field of a request becomes on the queue, and what is refused or reported."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import redis

from denoised.client import JobFailed
from denoised.gateway.batches.lines import prepare
from tests.gateway.web import CHAT, COMPLETIONS, http, ignored, post, refusal, said
from tests.support.waiting import wait_for

SCHEMA = {"type": "object"}
TOOL = {"type": "function", "function": {"name": "f"}}
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture(scope="module")
def sent(redis_url, shared_site, gateway):
    """`sent(path, **body)`: the command and the answer. The test stands in for a killed worker."""
    with redis.Redis.from_url(redis_url) as server, ThreadPoolExecutor() as pool:
        shared_site.worker(queue="stand-in", served_name="stand-in", lease_s=3600).kill()
        keys = f"{shared_site.key_prefix}:{{stand-in}}"

        def send(path, headers=None, **body):
            server.xtrim(f"{keys}:commands", 0, approximate=False)
            answer = pool.submit(post, gateway, path, headers, model="stand-in", **body)
            wait_for(lambda: answer.done() or server.xlen(f"{keys}:commands"))
            assert not answer.done(), answer.result().text
            command = msgpack.unpackb(server.xrange(f"{keys}:commands")[0][1][b"data"])
            reply = {"type": "reply", "rid": command["rid"], "text": "", "token_ids": [], "nfe": 0}
            server.xadd(f"{keys}:reply:{command['rid']}", {"data": msgpack.packb(reply)})
            assert answer.result().status_code == 200
            return command, answer.result()

        yield send


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"stop": [], "tools": [], "seed": None, "best_of": 0}, {}),
        ({"max_tokens": 3, "max_completion_tokens": 4}, {"max_tokens": 4}),
        ({"max_tokens": 2**64 - 1}, {"max_tokens": 2**62}),
        ({"stop": "x", "logit_bias": {"1": -5}}, {"stop": ["x"], "logit_bias": {"1": -5}}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"repetition_penalty": 2.5, "min_p": 0.1}, {"repetition_penalty": 2.5, "min_p": 0.1}),
        ({"skip_special_tokens": False}, {"skip_special_tokens": False}),
        ({"response_format": {"type": "text"}}, {}),
        (
            {"response_format": {"type": "json_object"}},
            {"structured_outputs": {"json_object": True}},
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": SCHEMA, "strict": False},
                }
            },
            {"structured_outputs": {"json": SCHEMA}},
        ),
        (
            {"guided_json": SCHEMA, "guided_whitespace_pattern": ""},
            {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": ""}},
        ),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_grammar": "start: /a/"}, {"structured_outputs": {"grammar": "start: /a/"}}),
        ({"nvext": {"guided_choice": ["a"]}}, {"structured_outputs": {"choice": ["a"]}}),
        ({"thinking": {"type": "disabled"}}, {"thinking": False}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"thinking": True, "max_thinking_tokens": 9},
        ),
        ({"reasoning_effort": "instant"}, {"thinking": False}),
        ({"reasoning_effort": "high"}, {"thinking": True}),
        ({"reasoning_effort": "high", "thinking": False}, {"thinking": False}),
        ({"thinking_token_budget": 0}, {"max_thinking_tokens": 0}),
        (
            {"temperature": 2, "top_p": 0.5, "nvext": {"greed_sampling": True}},
            {"temperature": 0, "top_p": 1},
        ),
        (
            {"ignore_eos": False, "nvext": {"ignore_eos": True, "max_thinking_tokens": 7}},
            {"ignore_eos": False, "max_thinking_tokens": 7},
        ),
        (
            {
                "max_denoising_steps": 4,
                "extra_body": {"max_denoising_steps": 8, "diffusion_kv_cache": "off"},
            },
            {"max_denoising_steps": 8, "diffusion_kv_cache": False},
        ),
        (
            {"diffusion_kv_cache": "auto", "diffusion_eb_t_max": 0.9, "extra_cli_args": []},
            {"diffusion_eb_t_max": 0.9},
        ),
        (
            {"length_penalty": {"start_index": 1, "decay_factor": 2}},
            {"length_penalty": {"start_index": 1, "decay_factor": 2}},
        ),
    ],
)
def test_a_chat_sends_exactly_what_was_asked_for(sent, given, expected):
    command, answer = sent(CHAT, messages=said("hi"), **given)
    usual = {"max_tokens": None, "skip_special_tokens": True}
    assert command["sampling_params"] == usual | expected
    assert ignored(answer) == set()


def test_messages_are_brought_to_the_form_of_the_queue(sent):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {
            "role": "assistant",
            "content": None,
            "audio": None,
            "reasoning": "hm",
            "tool_calls": [call],
        },
        {"role": "tool", "content": "1", "tool_call_id": "c", "name": "f"},
    ]
    command, _ = sent(CHAT, messages=messages, tools=[TOOL], tool_choice=TOOL)
    assert command["input"]["messages"] == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"},
        messages[2],
    ]
    assert (command["input"]["tools"], command["input"]["tool_choice"]) == ([TOOL], TOOL)


def test_only_allowed_tools_reach_the_job(sent):
    other = {"type": "function", "function": {"name": "g", "description": "Another."}}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "g"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    command, _ = sent(CHAT, messages=said("a"), tools=[TOOL, other], tool_choice=choice)
    assert (command["input"]["tools"], command["input"]["tool_choice"]) == ([other], "required")


def test_nvext_chooses_the_prompt_and_the_lane(sent):
    raw = {"use_raw_prompt": True, "agent_hints": {"priority": 3}}
    command, _ = sent(
        CHAT, {"traceparent": PARENT}, messages=said("a") + said("b"), nvext=raw, user="u"
    )
    assert command["input"] == {"type": "prompt", "prompt": "ab"}
    assert (command["priority"], command["user"], command["traceparent"]) == (3, "u", PARENT)
    command, _ = sent(COMPLETIONS, prompt="a", nvext={"token_data": [4, 5]})
    assert (command["input"]["prompt"], command["sampling_params"]["max_tokens"]) == ([4, 5], 16)


def test_a_caller_cannot_set_the_fields_of_the_command(sent):
    command, answer = sent("/generate", prompt="a", rid="mine", notify="billing", priority=9)
    assert command["rid"] == f"diffulex-{answer.headers['x-request-id']}"
    assert command["sampling_params"] == {} and not {"notify", "priority"} & set(command)
    assert ignored(answer) == {"rid", "notify", "priority"}


@pytest.mark.parametrize("stream", [False, True])
def test_what_had_no_effect_is_named_in_a_header(gateway, stream):
    idle = {"store": True, "n_gpu_layers": 9, "length_penalty": 1, "extra_body": 1, "block_size": 4}
    nvext = {"backend_instance_id": 1, "agent_hints": {"osl": 1}}
    answer = post(
        gateway, CHAT, messages=said("a"), stream=stream, nvext=nvext, **idle, **{"a\r\nb: é": 1}
    )
    inner = {"nvext.backend_instance_id", "nvext.agent_hints.osl"}
    assert ignored(answer) == {*idle, *inner, "a%0D%0Ab%3A%20%C3%A9"}


def test_the_forms_of_a_stream_are_ignored_without_one(gateway):
    forms = {
        "diffusing": True,
        "diffusion_visual": True,
        "stream_mode": "denoise",
        "stream_options": {},
    }
    answer = post(gateway, CHAT, messages=said("a"), **forms)
    assert answer.json()["object"] == "chat.completion" and ignored(answer) == set(forms)


def test_any_number_of_unknown_fields_fits_the_header(gateway):
    answer = post(gateway, COMPLETIONS, prompt="a", **{f"{n}{'é' * 99}": 1 for n in range(999)})
    assert answer.status_code == 200 and len(answer.headers["x-ignored-params"]) < 2200


INVALID = [
    ("messages", {"messages": None}),
    ("messages", {"messages": []}),
    ("messages", {"messages": [{"role": "function", "content": "a"}]}),
    ("messages", {"messages": [{"role": "user"}]}),
    ("messages", {"messages": [{"role": "tool", "content": "a"}]}),
    ("messages", {"messages": said([{"type": "text"}])}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": True}),
    ("temperature", {"temperature": 2.1}),
    ("top_p", {"top_p": "1"}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("stop", {"stop": [""]}),
    ("n", {"n": 129}),
    ("best_of", {"n": 3, "best_of": 2}),
    ("best_of", {"best_of": 2, "stream": True}),
    ("top_logprobs", {"top_logprobs": 1}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}),
    ("guided_regex", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
    ("tools", {"tools": [TOOL] * 129}),
    ("tools", {"tools": [{"type": "function", "function": {"name": "a" * 65}}]}),
    (
        "tool_choice",
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}},
    ),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}),
    ("extra_cli_args", {"extra_body": {"extra_cli_args": ["--verbose"]}}),
    ("diffusion_visual", {"stream": True, "diffusing": True, "diffusion_visual": True}),
    ("logprobs", {"stream": True, "diffusing": True, "logprobs": True}),
    ("n", {"stream": True, "stream_mode": "denoise", "n": 2}),
]
UNSUPPORTED = [
    ("messages", {"messages": said([{"type": "input_audio", "input_audio": {}}])}),
    ("tools", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
    ("tools", {"tools": [TOOL]}),  # this model has no format for calls
    ("modalities", {"modalities": ["text", "audio"]}),
    *((name, {name: {}}) for name in ("audio", "web_search_options", "moderation")),
    *((name, {name: [1]}) for name in ("functions", "bad_words", "allowed_token_ids")),
    *((name, {name: True}) for name in ("function_call", "use_beam_search", "structural_tag")),
]


@pytest.mark.parametrize(
    ("code", "param", "given"),
    [
        *(("invalid_request", *case) for case in INVALID),
        *(("unsupported", *case) for case in UNSUPPORTED),
    ],
)
def test_a_bad_chat_names_its_field(gateway, code, param, given):
    answer = post(gateway, CHAT, **{"messages": said("a")} | given)
    assert refusal(answer) == (400, code, param)
    assert answer.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *(
            ({"prompt": p}, (400, "invalid_request", "prompt"))
            for p in ("", [], [[]], ["a", ""], [1, "a"], [99])
        ),
        ({"max_tokens": 0}, (400, "invalid_request", "max_tokens")),
        ({"prompt": ["a"] * 65, "n": 2}, (400, "invalid_request", "n")),
        ({"prompt": "a" * 5000, "stream": True}, (400, "context_length_exceeded", "prompt")),
        ({"prompt": "a" * 1_600_000, "n": 128}, (400, "invalid_request", None)),
        ({"n": 128, "logprobs": 20, "max_tokens": 400}, (400, "invalid_request", "logprobs")),
        ({"prompt": [1] * 4097}, (400, "context_length_exceeded", "prompt")),
        ({"model": "other"}, (404, "model_not_found", "model")),
        ({"adapter_id": "other"}, (404, "adapter_not_found", "adapter_id")),
    ],
)
def test_a_bad_completion_names_its_field(gateway, given, expected):
    assert refusal(post(gateway, COMPLETIONS, **{"prompt": "a"} | given)) == expected


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/generate"])
def test_the_names_of_the_reference_scripts_get_ours(gateway, path):
    ours = {
        "steps": "max_denoising_steps",
        "gen_length": "max_tokens",
        "block_length": "block_size",
    }
    for theirs, name in ours.items():
        answer = post(gateway, path, prompt="a", messages=said("a"), extra_body={theirs: 8})
        assert refusal(answer) == (400, "invalid_request", theirs)
        assert f"For {theirs}, send {name}" in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "cfg_scale": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "seed": %b}' % (b"9" * 5000),
        b'{"prompt": "a", "x": %b}' % (b"[" * 150 + b"]" * 150),
        b"[" * 100_000,
        json.dumps({"prompt": [None] * 100_000}).encode(),
    ],
    ids=range(10),
)
def test_a_body_that_is_no_request_gets_a_short_400(gateway, body):
    answer = http.post(gateway.url + COMPLETIONS, content=body)
    assert refusal(answer)[:2] == (400, "invalid_request") and len(answer.content) < 400


def test_too_many_values_are_refused_unread_but_text_may_hold_any_punctuation(gateway):
    def answer(value):  # the body is cut short, so only a refusal before parsing names a limit
        content = json.dumps({"prompt": 'a\\"\\', "x": value}).encode()[:-1]
        return http.post(gateway.url + COMPLETIONS, content=content).json()["error"]["message"]

    assert "300000 keys and values" in answer([1] * 300_000) == answer([""] * 2**20)
    assert "16000 objects and lists" in answer([[]] * 16_000)
    for value in ([1] * 299_990, [[]] * 15_998, '{[",\\' * 2**19):
        assert "not valid JSON" in answer(value)


def test_errors_and_warnings_use_the_names_that_the_caller_did(gateway, chat_model):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "none"}}}
    for name, value in {
        "response_format": schema,
        "guided_regex": "(",
        "guided_choice": [],
    }.items():
        answer = post(gateway, CHAT, model=chat_model, messages=said("a"), **{name: value})
        assert refusal(answer) == (400, "invalid_request", name)
    answer = post(gateway, CHAT, messages=said("a" * 5000), stream=True)
    assert refusal(answer) == (400, "context_length_exceeded", "messages")
    answer = post(gateway, COMPLETIONS, prompt="a", stop=[""])
    assert answer.json()["error"]["message"].startswith("stop[0] should")
    idle = {"reasoning_effort": "high", "tool_choice": "auto", "stream_mode": "block_append"}
    assert ignored(post(gateway, CHAT, messages=said("a"), **idle)) == set(idle)


def test_a_batch_line_s_error_uses_the_caller_s_names_too(gateway, shared_site):
    client, body = shared_site.client(), {"messages": said("a" * 5000)}
    prepared = prepare(CHAT, body, client.status().model)
    (order,) = prepared.job_requests
    with pytest.raises(JobFailed) as failed:
        client.submit(order.prompt, **order.options).result(60)
    online = post(gateway, CHAT, **body)
    assert prepared.refusal(failed.value) == (online.status_code, online.json())


def test_other_routes_and_methods_get_the_error_body(gateway):
    for path in ("/v1/embeddings", "/v1/audio/speech", "/start_profile", "/v1/uploads"):
        assert refusal(answer := post(gateway, path)) == (404, "not_found", None)
        assert answer.headers["x-request-id"]
    assert refusal(answer := http.get(gateway.url + CHAT))[0] == 405
    assert answer.headers["allow"] == "POST"
    assert {http.head(gateway.url + path).status_code for path in ("/health", "/live")} == {200}
