"""Callers that leave, wait too long or read slowly; full queues; lost workers and servers."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from itertools import islice

import httpx2 as httpx
import openai
import pytest

from denoised.gateway.caller import Caller
from denoised.gateway.core import Gateway
from denoised.gateway.group import JobRequest
from denoised.gateway.settings import GatewaySettings
from denoised.store.queue import QueueStore
from tests.gateway.web import (
    CHAT,
    COMPLETIONS,
    frames,
    gauges,
    http,
    live_frames,
    open_stream,
    post,
    refusal,
    said,
)
from tests.support.checks import wait_until_erased
from tests.support.gateways import Site
from tests.support.proxy import LossyProxy
from tests.support.scripted import STALL_AFTER, letters
from tests.support.server import RedisServer
from tests.support.waiting import wait_for

RAW = {"nvext": {"use_raw_prompt": True}}  # so that a chat's first word steers the engine
OPEN = "denoised_gateway_open_requests"


def texts(stream, count=None):
    found = ""
    for chunk in stream:
        found += chunk["choices"][0]["text"]
        if len(found) == count:
            break
    return found


def states(client, user):
    return sorted(job.state for job in client.jobs(user=user))


def assert_come_back_later(answer, status, code):
    assert refusal(answer)[:2] == (status, code) and int(answer.headers["retry-after"]) > 0


@pytest.fixture(scope="module")
def hasty(shared_site, gateway):
    """A second gateway on the same workers, with a short deadline."""
    return shared_site.gateway(grpc=False, keep_alive_s=0.05, max_request_s=2)


@pytest.fixture(scope="module")
def narrow(shared_site, gateway):
    """A third, which takes three requests at a time and keeps their replies."""
    return shared_site.gateway(grpc=False, max_requests=3, keep_replies=True)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/generate"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_aborts_its_jobs(gateway, shared_site, path, stream, queue):
    client, count = shared_site.client(), 1 if path == "/generate" else 2
    body = {"prompt": "wait ", "messages": said("wait "), "n": 2, "stream": stream, "user": queue}
    with raw_request(gateway, path, body | RAW):
        wait_for(lambda: states(client, queue) == ["running"] * count)
        ids = [job.id for job in client.jobs(user=queue)]
    wait_until_erased(*map(client.job, ids))


def raw_request(gateway, path, body):
    """A connection that has sent a request, and takes in little until it is read."""
    data = httpx.Request("POST", "/", json=body).content
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", gateway.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def test_one_choice_that_fails_aborts_the_others(gateway, shared_site):
    for prompts, status in ((["wait", "fail"], 500), (["wait", "a" * 5000], 400)):
        answer = post(gateway, COMPLETIONS, prompt=prompts)
        job = shared_site.client().job(f"{answer.headers['x-request-id']}-0")
        assert answer.status_code == status
        wait_until_erased(job)


def test_a_delivered_reply_leaves_the_server_unless_it_is_to_be_kept(gateway, narrow, shared_site):
    kept, erased = (
        shared_site.client().job(post(one, COMPLETIONS, prompt="a").headers["x-request-id"])
        for one in (narrow, gateway)
    )
    wait_for(lambda: erased.info().state == "unknown")
    assert kept.result().text == letters(16)


async def test_a_request_s_jobs_are_aborted_and_erased_together(shared_site, gateway, monkeypatch):
    scripts = []

    def count(name):
        method = getattr(QueueStore, name)

        async def counted(store, items):
            scripts.append((name, len(items)))
            return await method(store, items)

        monkeypatch.setattr(QueueStore, name, counted)

    count("abort")
    count("forget")
    place = {"redis_url": shared_site.redis_url, "key_prefix": shared_site.key_prefix}
    job_requests = [JobRequest(prompt, {"max_tokens": 8}) for prompt in ["a"] * 5 + ["wait"] * 3]
    async with (
        Gateway(GatewaySettings(**place, worker_silence_s=3600)) as own,
        own.run(await own.registry.find(None), Caller(), job_requests) as group,
    ):
        async for _ in group:
            if len(group.ended) == 5:
                break
    assert scripts == [("abort", 3), ("forget", 8)]


def test_a_stalled_stream_stays_open_until_its_deadline(hasty, shared_site):
    def through_the_sdk():
        url, chunks = hasty.url + "/v1", []
        with (
            openai.OpenAI(base_url=url, api_key="-", _strict_response_validation=True) as sdk,
            sdk.chat.completions.stream(
                model="", messages=said("wait"), n=2, extra_body=RAW
            ) as stream,
            pytest.raises(openai.APIError, match="max_request_s"),
        ):
            chunks.extend(event.chunk for event in stream if event.type == "chunk")
        return chunks, stream.current_completion_snapshot

    with ThreadPoolExecutor() as pool:
        chat = pool.submit(through_the_sdk)
        plain = pool.submit(post, hasty, COMPLETIONS, prompt="wait")
        diffulex = pool.submit(post, hasty, "/generate", prompt="wait", stream=True)
    chunks, snapshot = chat.result()
    assert [(c.message.role, c.message.content) for c in snapshot.choices] == [
        ("assistant", "abc")
    ] * 2
    assert chunks[-1].choices[0].delta.to_dict() == {}
    assert ": keep-alive\n: keep-alive\n" in diffulex.result().text
    assert frames(diffulex.result())[-1]["event"] == "error"
    assert refusal(plain.result())[:2] == (504, "timeout")
    job = shared_site.client().job(plain.result().headers["x-request-id"])
    wait_until_erased(job)


@pytest.mark.slow
def test_a_body_that_is_still_coming_at_the_deadline_gets_a_504(hasty):
    with socket.create_connection(("127.0.0.1", hasty.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n"
        connection.sendall(head.encode() + b"{")
        with HTTPResponse(connection) as answer:
            answer.begin()
            assert answer.status == 504 and b"max_request_s" in answer.read()


def test_a_full_gateway_refuses_and_then_recovers(narrow):
    wait_for(lambda: gauges(narrow)[OPEN] == 0)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(raw_request(narrow, COMPLETIONS, {"prompt": "wait"}))
        wait_for(lambda: gauges(narrow)[OPEN] == 3)
        assert_come_back_later(post(narrow, COMPLETIONS, prompt="a"), 429, "overloaded")
    wait_for(lambda: post(narrow, COMPLETIONS, prompt="a").status_code == 200)


@pytest.mark.slow
def test_a_caller_that_does_not_read_holds_up_nothing_and_loses_nothing(
    gateway, shared_site, queue
):
    """Its eight choices take over 10 MB, which is more than the sockets hold."""
    client = shared_site.client()
    body = {"messages": said("a"), "stream": True, "user": queue, "max_tokens": 4000}
    body |= {"diffusion_visual": True, "n": 8}
    with raw_request(gateway, CHAT, body) as slow:
        wait_for(lambda: gauges(gateway)[OPEN] == 1 and slow.recv(1, socket.MSG_PEEK))
        wait_for(lambda: states(client, queue) == [])
        assert post(gateway, COMPLETIONS, prompt="a").json()["choices"][0]["text"] == letters(16)
        assert gauges(gateway)[OPEN] == 1  # it has not read the job's end from the server
        with HTTPResponse(slow) as reader:
            reader.begin()
            body = reader.read()
    whole = httpx.Response(200, content=body, headers={"content-type": "text/event-stream"})
    found = [""] * 8
    for (choice,) in (chunk["choices"] for chunk in frames(whole)):
        found[choice["index"]] += choice["delta"].get("content", "")
    assert found == [letters(4000)] * 8


def test_without_workers_or_room_the_answer_is_to_come_back_later(site):
    gateway = site.gateway(grpc=False)
    assert_come_back_later(post(gateway, CHAT, messages=said("a"), stream=True), 503, "unavailable")
    assert [http.get(gateway.url + path).status_code for path in ("/health", "/live")] == [503, 200]
    assert http.get(gateway.url + "/v1/models").json()["data"] == []
    site.client("lonely").submit("a")
    samples = gauges(gateway)
    assert samples['denoised_queue_waiting{queue="lonely"}'] == 1
    assert samples['denoised_queue_workers{queue="lonely"}'] == 0
    assert (
        samples[
            f'denoised_gateway_requests_total{{error="unavailable",route="{CHAT}",status="503"}}'
        ]
        == 1
    )

    site.worker(max_batch=1, max_waiting=1)
    assert http.get(gateway.url + "/health").status_code == 200
    with open_stream(gateway, COMPLETIONS, prompt="wait"):
        site.client().submit("a")
        assert_come_back_later(post(gateway, COMPLETIONS, prompt="a"), 429, "overloaded")


@pytest.mark.slow
def test_a_killed_worker_is_missed_long_before_its_lease_ends(site):
    """What has not begun is refused then, and the rest waits for longer."""
    gateway = site.gateway(worker_silence_s=3, worker_wait_s=7, grpc=False)
    worker = site.worker(max_batch=2, lease_s=3600)
    wait_for(lambda: http.get(gateway.url + "/health").status_code == 200)
    client = site.client()
    with (
        ThreadPoolExecutor() as pool,
        open_stream(gateway, COMPLETIONS, prompt="wait") as running,
    ):
        unstreamed = pool.submit(post, gateway, COMPLETIONS, prompt="wait", user="u")
        wait_for(lambda: states(client, "u") == ["running"])
        waiting = pool.submit(post, gateway, COMPLETIONS, prompt="a", user="u")
        wait_for(lambda: states(client, "u") == ["queued", "running"])

        worker.kill()  # its lease has an hour to run
        assert_come_back_later(waiting.result(), 503, "unavailable")
        assert "worker_wait_s" not in waiting.result().text
        assert_come_back_later(post(gateway, COMPLETIONS, prompt="a"), 503, "unavailable")
        assert http.get(gateway.url + "/health").status_code == 503
        assert "worker_wait_s" in list(live_frames(running))[-1]["error"]["message"]
        assert "worker_wait_s" in unstreamed.result().text


def test_a_worker_s_death_is_only_a_pause_in_every_kind_of_stream(shared_site, gateway):
    place = {"queue": "mortal", "served_name": "mortal", "lease_s": 1}
    first = shared_site.worker(**place)
    asked = {"model": "mortal", "max_tokens": 30, "prompt": "wait", "messages": said("wait"), **RAW}
    with (
        open_stream(gateway, COMPLETIONS, **asked) as text,
        open_stream(gateway, "/generate", **asked) as generated,
        open_stream(gateway, CHAT, **asked, stream_mode="denoise") as chat,
    ):
        stream, drafts = live_frames(text), [live_frames(generated), live_frames(chat)]
        assert texts(stream, STALL_AFTER) == letters(STALL_AFTER)
        seen = [list(islice(draft, STALL_AFTER)) for draft in drafts]
        first.kill()
        second = shared_site.worker(**place, revision="go")
        assert texts(stream) == letters(30)[STALL_AFTER:]
        for before, after in zip(seen, drafts, strict=True):
            *steps, final = *before, *after
            assert [step["text"] for step in steps] == [letters(n) for n in range(1, 31)]
            assert [step["finished"] for step in steps] == [False] * 29 + [True]
            assert (final["event"], final["text"]) == ("final", letters(30))
    second.kill()


@pytest.mark.slow
def test_a_lost_worker_or_server_is_a_pause_and_a_stop_is_an_ending(tmp_path):
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with RedisServer(*durable) as server, Site(server.url, tmp_path) as site:
        gateway = site.gateway(drain_s=600)
        first = site.worker(lease_s=1)
        with open_stream(gateway, COMPLETIONS, prompt="wait", max_tokens=30) as answer:
            stream = live_frames(answer)
            assert texts(stream, STALL_AFTER) == letters(STALL_AFTER)

            server.kill()
            refused = post(gateway, COMPLETIONS, prompt="a")
            assert_come_back_later(refused, 503, "unavailable")
            assert str(server.socket) not in refused.text
            samples = gauges(gateway)
            assert samples["denoised_gateway_server_up"] == 0
            assert not any(name.startswith("denoised_queue") for name in samples)
            assert http.get(gateway.url + "/health").status_code == 503
            server.start()

            first.kill()
            second = site.worker(revision="go", lease_s=1)
            assert texts(stream) == letters(30)[STALL_AFTER:]

        second.signal(signal.SIGTERM)
        second.wait()
        site.worker()
        with (
            open_stream(gateway, COMPLETIONS, prompt="wait") as stalled,
            open_stream(gateway, COMPLETIONS, prompt="slow", max_tokens=60) as slow,
        ):
            gateway.process.send_signal(signal.SIGTERM)
            assert texts(live_frames(slow)) == letters(60)
            assert gateway.stop() == 0  # a second signal
            stalled.read()
        assert frames(stalled)[-1]["error"]["code"] == "unavailable"
        wait_until_erased(site.client().job(stalled.headers["x-request-id"]))


@pytest.mark.slow
def test_a_frozen_server_gives_a_503_and_leaves_no_job_behind(tmp_path):
    with RedisServer() as server, Site(server.url, tmp_path) as site:
        gateway = site.gateway()
        site.worker()
        assert post(gateway, COMPLETIONS, prompt="a").status_code == 200
        server.signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            tokens = pool.submit(post, gateway, "/tokenize", prompt="a")
            answer = post(gateway, COMPLETIONS, prompt="wait")
        assert_come_back_later(answer, 503, "unavailable")
        assert_come_back_later(tokens.result(), 503, "unavailable")
        server.signal(signal.SIGCONT)
        wait_for(lambda: post(gateway, COMPLETIONS, prompt="a").status_code == 200)
        job = site.client().job(answer.headers["x-request-id"])
        wait_for(lambda: job.info().state in ("aborted", "unknown"))


@pytest.mark.slow
def test_requests_wait_in_line_for_a_slow_link_to_the_server(tmp_path):
    """Together they take longer to send than a silent server is waited for."""
    with (
        RedisServer() as server,
        LossyProxy(server.socket) as link,
        Site(server.url, tmp_path) as site,
        ThreadPoolExecutor(30) as pool,
    ):
        site.worker()
        gateway = site.gateway(redis_url=link.url, grpc=False)
        body = {"prompt": "go " * 80_000, "truncate_prompt_tokens": 5}
        link.bytes_per_s = 1_000_000
        statuses = pool.map(lambda _: post(gateway, COMPLETIONS, **body).status_code, range(30))
        assert set(statuses) == {200}
