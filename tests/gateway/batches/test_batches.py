"""/v1/batches on one gateway: answers, bad lines, cancelling, expiring and repeating."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.gateway.batches.conftest import MAX_BODY_BYTES
from tests.gateway.batches.sdk import (
    ended,
    errors,
    line,
    prompts,
    reached,
    records,
    start,
    texts,
    upload,
)
from tests.gateway.responses.sdk import WEATHER
from tests.gateway.web import CHAT, COMPLETIONS, said
from tests.support.parrot import call_text
from tests.support.waiting import wait_for

RESPONSES = "/v1/responses"
THOUGHT = f"<think>\nHm.\n</think>\n\nSo.\n{call_text('Oslo')}"


def without_ids(value):
    """What two answers to one request have in common."""
    own = ("id", "call_id", "created", "created_at", "completed_at", "store")
    if isinstance(value, dict):
        return {name: without_ids(entry) for name, entry in value.items() if name not in own}
    return list(map(without_ids, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("endpoint", "kind", "bodies"),
    [
        (CHAT, ChatCompletion, [{"messages": said("Hi 東京"), "n": 2, "logprobs": True}]),
        (COMPLETIONS, Completion, [{"prompt": "<|im_start|>user\nHi", "max_tokens": 1}]),
        (
            RESPONSES,
            Response,
            [
                {"input": THOUGHT, "tools": [WEATHER], "instructions": "Be brief."},
                {"input": "Hello there", "max_output_tokens": 4, "top_logprobs": 1},
            ],
        ),
    ],
)
def test_a_line_gets_what_its_route_gives(ada, endpoint, kind, bodies):
    bodies = [body | {"model": "parrot"} for body in bodies]
    content = "".join(line(n, endpoint, **body) for n, body in enumerate(bodies))
    made = start(ada, content, endpoint, metadata={"job": "night"})
    assert (made.status, made.output_file_id) == ("validating", None)
    batch = ended(ada, made)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "parrot", {"job": "night"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {
        "total": len(bodies),
        "completed": len(bodies),
        "failed": 0,
    }
    assert batch.error_file_id is None and batch == ada.batches.list(limit=1).data[0]

    answers = [one["response"]["body"] for one in records(ada, batch.output_file_id)]
    online = [ada.post(endpoint.removeprefix("/v1"), body=b, cast_to=object) for b in bodies]
    assert without_ids(answers) == without_ids(online)
    assert batch.usage.total_tokens == sum(kind(**one).usage.total_tokens for one in answers) > 0


def test_a_bad_line_goes_to_the_error_file_and_stops_no_other(ada, stored):
    deep = line("deep", prompt="a", x="@").replace('"@"', "[" * 900 + "]" * 900)
    bad = [
        ('{"custom_id": "torn", \n', None, "invalid_request"),
        ("[1, 2]\n", None, "invalid_request"),
        (line("url", CHAT, messages=said("a")), "url", "invalid_request"),
        (line("0", prompt="a"), "0", "invalid_request"),
        (line("model", prompt="a", model="parrot"), "model", "model_not_found"),
        (line("field", prompt="a", temperature=9), "field", "invalid_request"),
        (line("half", prompt="\ud83d"), "half", "invalid_request"),
        (deep, "deep", "invalid_request"),
        (line("many", prompt="a", x=[[]] * 20_000), None, "invalid_request"),
        (line("long", prompt="a" * 5000), "long", "context_length_exceeded"),
        (line("fails", prompt="fail"), "fails", "internal"),
    ]
    content = line("0", prompt="a", max_tokens=1) + "".join(text for text, *_ in bad)
    batch = ended(
        ada,
        start(ada, content + line("1", prompt="b", max_tokens=2, colour=1, service_tier="fast")),
    )
    assert (batch.status, texts(ada, batch)) == ("completed", [(0, "a"), (1, "ab")])
    assert errors(ada, batch) == [(name, code) for _, name, code in bad]
    assert batch.request_counts.failed == len(bad)
    ignored = [one["response"].get("ignored_params") for one in records(ada, batch.output_file_id)]
    assert ignored == [None, ["colour", "service_tier"]]
    assert " --" not in ada.files.content(batch.error_file_id).text
    wait_for(lambda: not (stored / batch.id).exists())


def test_an_image_may_take_a_line_past_the_limit(ada):
    part = {"type": "image_url", "image_url": {"url": "data:;base64," + "AAAA" * MAX_BODY_BYTES}}
    batch = ended(ada, start(ada, line(0, CHAT, messages=said([part])), CHAT))
    assert "takes no images" in ada.files.content(batch.error_file_id).text  # so a worker got it


def test_a_file_that_cannot_run_fails_by_its_cause(ada, stored):
    good = prompts("a")
    cases = {
        "line 2 has the byte 0xE9": (good + "café\n").encode("cp1252"),
        "not utf-8 text": gzip.compress(good.encode()),
        "spans lines": json.dumps(json.loads(good), indent=2),
        "Line 2: Its custom_id should be text": '\n{"prompt": "a"}\n',
        "Its url should be /v1/completions": line(0, CHAT, messages=said("a")),
        "has no lines": "\n \n",
        f"Line 2 has over {MAX_BODY_BYTES}": good + line(1, prompt="a" * MAX_BODY_BYTES),
        "no model 'gpt-9'": prompts("a", model="gpt-9"),
    }
    for cause, made in [(cause, start(ada, content)) for cause, content in cases.items()]:
        batch = ended(ada, made)
        (fault,) = batch.errors.data
        assert (batch.status, batch.output_file_id, bool(batch.failed_at)) == ("failed", None, True)
        assert cause in fault.message and " --" not in fault.message
        assert str(stored) not in fault.message


def test_a_file_as_windows_saves_it_runs_the_same(ada):
    content = prompts("a", "b", max_tokens=1).replace("\n", "\r\n\r\n").rstrip()
    for made in [start(ada, content.encode(encoding)) for encoding in ("utf-8-sig", "utf-16")]:
        assert texts(ada, ended(ada, made)) == [(0, "a"), (1, "a")]


def test_a_line_for_a_response_must_stand_alone(ada):
    bodies = [
        {"input": "a", "previous_response_id": "resp_1"},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": "a", "background": True},
        {"input": "a", "truncation": "auto"},
    ]
    content = "".join(line(n, RESPONSES, **body) for n, body in enumerate(bodies))
    batch = ended(ada, start(ada, content, RESPONSES))
    assert errors(ada, batch) == [(str(n), "unsupported") for n in range(4)]


@pytest.mark.parametrize("how", ["cancel", "expire", "abort"])
def test_a_stopped_batch_keeps_every_answer_and_names_every_other_line(ada, files_site, bare, how):
    client = files_site.client()
    wait_for(lambda: not list(client.jobs()))
    made = start(ada, prompts("a", "wait", "b"))
    reached(ada, made, 1)
    (stalled,) = wait_for(lambda: len(jobs := list(client.jobs())) == 1 and jobs)
    ada.files.delete(made.input_file_id)  # the batch still needs it, to name the lines
    if how == "cancel":
        assert ada.batches.cancel(made.id).status == "cancelling"
    elif how == "expire":
        name = f"{files_site.key_prefix}:{{@shared}}:batch:{made.id}"
        bare.hincrby(name, "expires", -86_400_000)
    else:
        client.job(stalled.id).abort()

    batch, status = ended(ada, made), "expired" if how == "expire" else "cancelled"
    assert (batch.status, bool(getattr(batch, f"{status}_at"))) == (status, True)
    assert texts(ada, batch) == [(0, "abcde"), (2, "abcde")]
    assert errors(ada, batch) == [("1", f"batch_{status}")]
    assert ada.batches.cancel(made.id) == batch
    jobs = f"{files_site.key_prefix}:*:job:{stalled.id.rsplit('-', 2)[0]}*"
    wait_for(lambda: not list(bare.scan_iter(jobs)))


def test_an_idempotency_key_makes_a_repeated_batch_the_same_one(ada, bob):
    source, key = upload(ada, prompts("a")).id, {"Idempotency-Key": "night-1"}

    def create(sdk=ada, source=source, **more):
        asked = {"input_file_id": source, "endpoint": COMPLETIONS, "completion_window": "24h"}
        return sdk.batches.create(**asked, **more, extra_headers=key)

    with pytest.raises(openai.NotFoundError):  # a refusal does not use the key up
        create(source="file-x")
    with ThreadPoolExecutor(4) as threads:
        (name,) = set(threads.map(lambda _: create().id, range(4)))
    assert [one.id for one in ada.batches.list() if one.input_file_id == source] == [name]
    batch = ended(ada, create())
    ada.files.delete(source)
    assert create() == batch
    with pytest.raises(openai.ConflictError) as refused:
        create(metadata={"other": "body"})
    assert refused.value.response.headers["x-should-retry"] == "false"

    other = ended(bob, create(bob, upload(bob, prompts("a")).id))
    assert other.id != name
    for file in bob.files.list():
        bob.files.delete(file.id)


def test_a_bad_request_for_a_batch_names_its_field(ada):
    done = ended(ada, start(ada, prompts("a")))
    good = {"input_file_id": done.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    for name, value in {
        "endpoint": "/v1/embeddings",
        "completion_window": "1h",
        "input_file_id": done.output_file_id,
        "metadata": dict.fromkeys(map(str, range(17)), ""),
    }.items():
        with pytest.raises(openai.BadRequestError) as refused:
            ada.batches.create(**good | {name: value})
        assert refused.value.param == name
