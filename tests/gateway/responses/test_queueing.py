"""The gateway as a queue: idempotency keys, service tiers, and a fleet at zero."""

import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from denoised.store.idempotency import IdempotencyStore
from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from tests.gateway.responses.sdk import connect, plain, polled, replay
from tests.gateway.web import CHAT, COMPLETIONS, gauges, ignored, post, refusal, said
from tests.support.parrot import PAUSE
from tests.support.waiting import wait_for

RESPONSES = "/v1/responses"


@pytest.fixture
def key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def test_a_repeated_background_response_is_the_same_one(gateway, responses_sdk, shared_site, key):
    asked = {"input": "Once", "background": True, "user": key["Idempotency-Key"]}
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: post(gateway, RESPONSES, key, **asked), range(6)))
    assert len({(one.json()["id"], one.json()["created_at"]) for one in answers}) == 1
    assert not ignored(answers[0])
    done = polled(responses_sdk, responses_sdk.responses.create(**asked, extra_headers=key))
    reordered = post(gateway, RESPONSES, key, **dict(reversed(asked.items())))
    assert reordered.json() == done.to_dict() and done.id == answers[0].json()["id"]

    for change in ({"input": "Twice"}, {"metadata": {"a": "b"}}, {"background": False}):
        assert refusal(post(gateway, RESPONSES, key, **asked | change))[:2] == (409, "conflict")
    responses_sdk.responses.delete(done.id)
    assert refusal(post(gateway, RESPONSES, key, **asked))[:2] == (404, "not_found")


def test_a_repeated_stream_replays_it(responses, responses_sdk, key):
    asked = {"input": "hi", "background": True, "stream": True, "extra_headers": key}
    first, second = (plain(responses.create(**asked)) for _ in range(2))
    assert first == second == replay(responses_sdk, first[0]["response"]["id"])


def test_a_retry_finishes_what_a_lost_request_had_begun(
    responses, responses_sdk, shared_site, parrot, bare, key
):
    asked = {"model": parrot, "input": f"Hi{PAUSE}!", "background": True, "extra_headers": key}
    made, prefix = responses.create(**asked), shared_site.key_prefix
    # As a gateway leaves it that is killed just after its submit.
    (name,) = (
        one
        for one in bare.scan_iter(f"{prefix}:*:idempotency:*")
        if made.id[:37].encode() in bare.get(one)
    )
    assert 86_000 < bare.ttl(name) <= 86_400
    bare.set(name, json.dumps(json.loads(bare.get(name)) | {"is_confirmed": False}))
    assert bare.delete(f"{prefix}:{{parrot}}:response:{made.id[:37]}")
    assert responses.create(**asked).id == made.id
    assert polled(responses_sdk, made, lambda now: now.output_text).output_text == "Hi"
    responses.delete(made.id)


async def test_a_key_is_freed_only_if_every_request_that_held_it_was_refused(redis_url, queue):
    shared = QueueStore(redis_url, Keys(queue, "q").shared)
    store, record = IdempotencyStore(shared), json.dumps({"id": "first", "digest": "d"})
    for holder in ("a", "b", "b"):
        await store.reserve("k", record, holder, 60)
    await store.reserve("k", json.dumps({"id": "other", "digest": "e"}), "c", 60)
    for holder in ("a", "a", "unknown"):
        await store.release("k", holder)
    assert json.loads(await store.read("k"))["id"] == "first"  # b may have queued its work
    await store.release("k", "b")
    assert await store.read("k") is None

    await store.reserve("k", record, "a", 60)
    await store.confirm("k", record)
    await store.reserve("k", record, "b", 60)
    for holder in ("a", "b"):
        await store.release("k", holder)
    assert await store.read("k")
    await shared.close()


def test_a_key_that_has_no_effect_or_is_malformed_is_reported(gateway, key):
    for path, body in ((RESPONSES, {"input": "a"}), (COMPLETIONS, {"prompt": "a"})):
        assert ignored(post(gateway, path, key, **body)) == {"idempotency-key"}
    assert post(gateway, RESPONSES, key, input="a", background=True, model="x").status_code == 404
    assert post(gateway, RESPONSES, key, input="a", background=True).status_code == 200
    long = {"Idempotency-Key": "k" * 256}
    assert post(gateway, RESPONSES, long, input="a", background=True).status_code == 400


def test_an_answer_names_the_tier_that_it_was_served_in(gateway):
    bodies = {
        CHAT: {"messages": said("a")},
        COMPLETIONS: {"prompt": "a"},
        RESPONSES: {"input": "a"},
    }
    for path, body in bodies.items():
        assert "service_tier" not in post(gateway, path, **body).json()
        for asked, served in (("auto", "default"), ("fast", "priority"), ("flex", "flex")):
            answer = post(gateway, path, **body, service_tier=asked)
            assert (answer.json()["service_tier"], ignored(answer)) == (served, set())
        refused = post(gateway, path, **body, service_tier="gold")
        assert refusal(refused) == (400, "invalid_request", "service_tier")


def test_background_work_waits_for_a_fleet_at_zero_and_tiers_set_its_order(site):
    gateway, waiting = site.gateway(), 'denoised_queue_waiting{queue="default"}'
    assert gauges(gateway)[waiting] == 0
    with connect(gateway) as sdk:
        with pytest.raises(openai.InternalServerError, match="No worker"):
            sdk.responses.create(input="hi", background=True)  # it has never had one
        worker = site.worker()
        worker.signal(signal.SIGTERM)
        worker.wait()
        wait_for(lambda: not sdk.models.list().data)
        with pytest.raises(openai.InternalServerError, match="No worker"):
            sdk.responses.create(input="hi")
        made = [
            sdk.responses.create(input="hi", background=True, service_tier=tier)
            for tier in ("flex", "default", "priority")
        ]
        assert {one.status for one in made} == {"queued"} and gauges(gateway)[waiting] == 3

        worker = site.worker(max_batch=1)
        assert all(polled(sdk, one).output_text for one in made)
        order = wait_for(lambda: len(lines := worker.logged("job ended")) == 3 and lines)
        assert [line["rid"] for line in order] == [one.id[:37] for one in reversed(made)]
