"""Polling, cancelling, deleting and resuming, and what stays in Redis."""

import json
import signal
from itertools import islice

import openai
import pytest

from denoised.store.keys import Keys
from tests.gateway.responses.sdk import WEATHER, connect, kinds, plain, polled, replay
from tests.support.gateways import Site
from tests.support.parrot import PAUSE, call_text
from tests.support.server import RedisServer, default_program
from tests.support.tiny_models import CONTEXT
from tests.support.topologies import cluster
from tests.support.waiting import wait_for
from tests.support.workers import PARROT


def stalled(sdk, model):
    made = sdk.responses.create(model=model, input=f"So far{PAUSE} so good", background=True)
    assert (made.status, made.output, made.usage) == ("queued", [], None)
    return polled(sdk, made, lambda now: now.output_text == "So far")


def rid(response_id):
    return response_id[:37]


def keys_of(bare, response_id):
    return {key.decode().split(":")[-2]: key for key in bare.scan_iter(f"*:{rid(response_id)}")}


def test_poll_and_cancel(responses, responses_sdk, parrot):
    running = stalled(responses_sdk, parrot)
    assert (running.status, running.output[0].status) == ("in_progress", "in_progress")
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        responses.create(input="Go on", previous_response_id=running.id)
    follower = responses.retrieve(running.id, stream=True)

    cancelled = responses.cancel(running.id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "So far")
    events = plain(follower)
    assert kinds(events)[:3] + kinds(events)[-1:] == [
        "created",
        "queued",
        "in_progress",
        "incomplete",
    ]
    ended = responses.retrieve(running.id)
    assert ended.to_dict() == events[-1]["response"] and ended.status == "cancelled"
    assert responses.cancel(running.id) == ended and replay(responses_sdk, running.id) == events


def test_cancel_leaves_an_ended_response_and_refuses_a_foreground_one(responses, responses_sdk):
    ended = polled(responses_sdk, responses.create(input="hi", background=True))
    assert responses.cancel(ended.id) == responses.retrieve(ended.id) == ended
    with pytest.raises(openai.BadRequestError, match="Only a background"):
        responses.cancel(responses.create(input="hi").id)


def test_a_background_refusal_is_a_failed_response(responses, responses_sdk):
    events = plain(responses.create(input="a" * 5000, background=True, stream=True))
    assert kinds(events) == ["created", "queued", "failed"]
    failed = responses.retrieve(events[0]["response"]["id"])
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")
    assert replay(responses_sdk, failed.id) == events


def test_delete_aborts_and_erases(responses, responses_sdk, parrot, bare):
    running = stalled(responses_sdk, parrot)
    assert {"job", "reply", "response"} <= set(keys_of(bare, running.id))
    answer = responses.with_raw_response.delete(running.id).http_response.json()
    assert answer == {"id": running.id, "object": "response", "deleted": True}
    for attempt in (responses.retrieve, responses.cancel, responses.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(running.id)
    wait_for(lambda: set(keys_of(bare, running.id)) <= {"abort"})


def test_store_false_leaves_nothing(responses, bare):
    made = responses.create(input="hi", store=False)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made.id)
    wait_for(lambda: not keys_of(bare, made.id))


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_in_the_foreground_keeps_no_input(responses, bare, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        responses.create(input="a" * 5000, stream=stream)
    name = f"resp_{refused.value.request_id}"
    wait_for(lambda: set(keys_of(bare, name)) == {"job", "reply"})


def test_the_record_is_versioned_and_expires_with_the_replies(responses, responses_sdk, bare):
    for made in (responses.create(input="hi"), responses.create(input="hi", background=True)):
        polled(responses_sdk, made)
        keys = keys_of(bare, made.id)
        assert bare.pexpiretime(keys["response"]) == bare.pexpiretime(keys["reply"]) > 0
        assert b":{default}:" in keys["response"]
    record = json.loads(bare.hget(keys["response"], "record"))
    bare.hset(keys["response"], "record", json.dumps(record | {"version": 2}))
    with pytest.raises(openai.InternalServerError, match="another version"):
        responses.retrieve(made.id)


@pytest.mark.parametrize("name", ["x", f"resp_{'0' * 32}_default", f"resp_{'0' * 32}_{{a}}"])
def test_unknown_ids(responses, name):
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(name, stream=True)


def test_a_disconnect_aborts_only_in_the_foreground(responses, responses_sdk, parrot):
    made = {}
    for background in (True, False):
        asked = {"model": parrot, "input": f"Hi{PAUSE}!", "background": background}
        with responses.create(stream=True, **asked) as stream:
            made[background] = next(stream).response
    assert polled(responses_sdk, made[False]).status == "cancelled"
    assert responses.retrieve(made[True].id).status == "in_progress"
    responses.delete(made[True].id)


def test_resuming_through_another_gateway_after_a_gateway_and_a_worker_died(site, bare):
    first, second = (site.gateway(api_key=["ada", "bob"], keep_alive_s=0.05) for _ in range(2))
    worker = site.worker(PARROT, lease_s=2)
    said = f"<think>\nHm.\n</think>\n\nSo far{PAUSE} so good.\n{call_text('Oslo')}"
    with connect(first, "ada") as sdk:
        asked = {"input": said, "tools": [WEATHER], "background": True, "stream": True}
        with sdk.responses.create(**asked) as stream:
            seen = plain(islice(stream, 9))
            first.kill()
    name, last = seen[0]["response"]["id"], seen[-1]["sequence_number"]

    with connect(second, "bob") as stranger:
        attempts = [
            *(stranger.responses.retrieve, stranger.responses.cancel, stranger.responses.delete),
            lambda name: stranger.responses.retrieve(name, stream=True),
            lambda name: stranger.responses.create(input="Repeat that.", previous_response_id=name),
        ]
        for attempt in attempts:
            with pytest.raises(openai.NotFoundError):
                attempt(name)

    with connect(second, "ada") as sdk:
        rest = sdk.responses.retrieve(name, stream=True, starting_after=last)
        worker.kill()
        worker = site.worker(PARROT, revision="go", lease_s=2)
        events = seen + plain(rest)
        assert kinds(events)[-1] == "completed"
        assert sdk.responses.retrieve(name).output_text == "So far so good."
    second.kill()
    worker.kill()

    with connect(site.gateway(api_key=["ada"]), "ada") as sdk:  # and now with no worker at all
        for after in range(-1, len(events) + 1):
            assert replay(sdk, name, starting_after=after) == events[after + 1 :]
        with sdk.responses.stream(response_id=name, starting_after=last) as stream:
            assert next(iter(stream)).sequence_number == last + 1
            assert stream.get_final_response().output_text == "So far so good."

        wait_for(lambda: not sdk.models.list().data)
        with pytest.raises(openai.InternalServerError, match="No worker") as refused:
            sdk.responses.create(input="hi")
        assert refused.value.status_code == 503 and refused.value.response.headers["retry-after"]
        sdk.responses.delete(name)
        assert not keys_of(bare, name)
        assert bare.xlen(Keys(site.key_prefix, "default").commands) == 0  # or a fleet would wake


@pytest.mark.slow
def test_a_cancel_with_no_worker_stands_whatever_the_job_then_does(site, bare):
    gateway, worker = site.gateway(worker_wait_s=0.5), site.worker(PARROT, lease_s=1)
    with connect(gateway) as sdk:
        running = stalled(sdk, PARROT)
        worker.kill()
        cancelled = sdk.responses.cancel(running.id)
        assert (cancelled.status, cancelled.usage) == ("cancelled", None)
        with pytest.raises(openai.APIError, match="No worker has run"):
            replay(sdk, running.id)
        assert bare.xtrim(Keys(site.key_prefix, "default").commands, 0, approximate=False) == 1
        site.worker(PARROT, revision="go", lease_s=1)  # it finishes before any abort reaches it
        ended = polled(sdk, running)
        assert (ended.status, ended.output_text) == ("cancelled", "So far so good")
        assert replay(sdk, running.id)[-1]["response"] == ended.to_dict()


@pytest.mark.slow
def test_a_job_that_fails_in_mid_stream(site):
    gateway, worker = site.gateway(), site.worker(PARROT, lease_s=1, max_attempts=1)
    with connect(gateway) as sdk:
        stream = sdk.responses.create(input=f"So far{PAUSE}!", stream=True)
        seen = plain(islice(stream, 5))
        worker.kill()
        site.worker(PARROT, lease_s=1, max_attempts=1)
        events = seen + plain(stream)
        assert kinds(events)[-2:] == ["output_item.done", "failed"]
        failed = sdk.responses.retrieve(seen[0]["response"]["id"])
        assert (failed.error.code, failed.output[0].status) == ("server_error", "incomplete")


@pytest.mark.slow
def test_a_full_gateway_leaves_no_job_behind_and_a_late_refusal_is_an_event(site):
    gateway = site.gateway(max_requests=1, keep_alive_s=0.05)
    site.worker(PARROT, max_batch=1)
    client = site.client()
    with connect(gateway) as sdk:
        running = stalled(sdk, PARROT)
        # A keep-alive sends the status line while this one waits for a slot.
        waiting = sdk.responses.create(input="x" * CONTEXT, stream=True)
        with pytest.raises(openai.RateLimitError):
            sdk.responses.create(input=PAUSE + "!", background=True, stream=True)
        wait_for(lambda: len(list(client.jobs())) == 2)
        sdk.responses.cancel(running.id)
        assert kinds(plain(waiting)) == ["created", "failed"]


@pytest.mark.slow
def test_a_hung_redis_is_a_prompt_503(tmp_path):
    with RedisServer() as server, Site(f"{server.url}?socket_timeout=120", tmp_path) as site:
        gateway = site.gateway()
        site.worker()
        with connect(gateway) as sdk:  # which gives up before the gateway's socket does
            made = sdk.responses.create(input="hi")
            server.signal(signal.SIGSTOP)
            with pytest.raises(openai.InternalServerError, match="not available"):
                sdk.responses.retrieve(made.id)
            server.signal(signal.SIGCONT)
            assert sdk.responses.retrieve(made.id) == made


@pytest.mark.slow
def test_a_conversation_crosses_the_shards_of_a_cluster(tmp_path):
    with cluster(default_program()) as nodes, Site(nodes.url(*nodes.primaries), tmp_path) as site:
        gateway, previous, counts = site.gateway(), None, []
        with connect(gateway) as sdk:
            for shard in (0, 1):
                site.worker(PARROT, nodes.queue_on(shard), served_name=(model := f"m{shard}"))
                asked = {"model": model, "input": "Hi", "previous_response_id": previous}
                events = plain(sdk.responses.create(background=True, stream=True, **asked))
                previous = events[0]["response"]["id"]
                assert replay(sdk, previous) == events
                counts.append(sdk.responses.cancel(previous).usage.input_tokens)
    assert counts[0] < counts[1]
