"""What a client does by itself."""

import asyncio
import gc
import inspect
import json
import pickle
import socket
import subprocess
import sys
import threading

import msgpack
import pytest

import denoised.client as api
from denoised.client import (
    AsyncClient,
    AsyncJob,
    Client,
    Conflict,
    Error,
    InvalidRequest,
    Job,
    JobFailed,
    JobLost,
    Overloaded,
    ServerError,
    ServerUnavailable,
    SubmitOptions,
    WaitTimeout,
)
from denoised.client.connection import connection_of
from denoised.protocol.commands import ChatInput, Generate, PromptInput
from denoised.protocol.sampling import SamplingParams
from denoised.store.queue import QueueStore
from tests.support.bare import add, add_all, generate, key
from tests.support.server import RedisServer
from tests.support.waiting import wait_for


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_all_is_the_public_surface():
    modules = {name for name, thing in vars(api).items() if inspect.ismodule(thing)}
    assert set(api.__all__) == public(api) - modules
    errors = [thing for thing in vars(api).values() if isinstance(thing, type)]
    assert all(issubclass(e, api.DenoisedError) for e in errors if issubclass(e, Exception))


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Job, AsyncJob)])
def test_both_clients_have_the_same_methods(blocking, awaited):
    assert public(blocking) == public(awaited)
    for name in public(blocking) - {"queue"}:
        ours, theirs = getattr(blocking, name), getattr(awaited, name)
        assert inspect.signature(ours).parameters == inspect.signature(theirs).parameters
        assert ours.__doc__ == theirs.__doc__


def test_submit_has_a_keyword_for_every_field():
    models = (Generate, PromptInput, ChatInput, SamplingParams)
    fields = {name for model in models for name in model.model_fields}
    built = {"type", "input", "sampling_params", "prompt", "messages"}
    assert set(SubmitOptions.__annotations__) == fields - built


def test_importing_the_client_pulls_in_nothing_heavy():
    heavy = {"torch", "transformers", "numpy", "tokenizers", "rich", "typer", "redis"}
    script = f"import sys, denoised.client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_submit_writes_the_public_record(bare, client, queue):
    messages = ({"role": "user", "content": "Hi"},)
    job = client.submit(messages, rid="r1", max_tokens=7, top_k=0, stop="x", user="ann")

    [(_, fields)] = bare.xrange(key(queue, "commands"))
    assert job.id == "r1"
    assert msgpack.unpackb(fields[b"data"]) == {
        "type": "generate",
        "rid": "r1",
        "input": {"type": "chat", "messages": [{"role": "user", "content": "Hi"}]},
        "sampling_params": {"max_tokens": 7, "top_k": 0, "stop": ["x"]},
        "stream": True,
        "stream_mode": "block_append",
        "user": "ann",
        "created_time": None,
    }


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"temprature": 1}, "is it temperature"),
        ("a", {"top_p": 2}, "top_p should be less than or equal to 1"),
        ("a", {"rid": "a b"}, "rid should be 1 to 200"),
        ("a", {"rid": ""}, "rid should be 1 to 200"),
        ("a", {"tools": []}, "tools needs a prompt that is a list of messages"),
        ("a", {"stream": False, "stream_mode": "denoise"}, "need stream=True"),
        ("a", {"seed": object()}, "seed has the type object"),
        ([{"role": "user", "content": "a"}], {"suffix": "b"}, "suffix needs"),
        ([{"role": "user"}], {}, r"messages\[0\].content is missing"),
        (None, {}, "prompt should be a valid string"),
        pytest.param("\ud800", {}, "surrogate", id="surrogate"),
        pytest.param("x" * 2**25, {}, "max_command_bytes", id="large"),
    ],
)
def test_a_bad_submit_queues_nothing(client, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        client.submit(prompt, **options)
    assert client.status().waiting == 0


def test_bad_arguments_are_named(client):
    calls = {
        "rid": lambda: client.job("{x}"),
        "name": lambda: next(client.endings("a b")),
        "after": lambda: next(client.job("a").events(after="$")),
        "timeout": lambda: client.job("a").result(float("nan")),
        "older_than_s": lambda: next(client.jobs(older_than_s=-1)),
        "user": lambda: next(client.jobs(user=7)),
        "state": lambda: next(client.jobs(state="waiting")),
        "queue": lambda: Client("unix:///nowhere", "a}b"),
    }
    for param, call in calls.items():
        with pytest.raises(InvalidRequest, match=param) as refusal:
            call()
        assert refusal.value.param == param


def test_a_timeout_says_that_no_worker_has_joined(client, queue):
    with pytest.raises(WaitTimeout, match=f"no worker has joined queue {queue}"):
        client.submit("a").result(timeout=0.05)
    with pytest.raises(WaitTimeout, match=f"no worker has joined queue {queue}"):
        next(client.endings("feed", timeout=0))


def test_a_backlog_is_visible_with_no_worker(client, queue):
    jobs = [client.submit("a") for _ in range(3)]
    client.submit("a", rid=jobs[0].id)

    assert [(j.info().state, j.info().ahead) for j in jobs] == [("queued", n) for n in range(3)]
    status = client.status()
    assert (status.waiting, status.running, status.workers, status.model) == (3, 0, [], None)
    assert queue in client.queues()
    assert [job.id for job in client.jobs(older_than_s=None)] == [job.id for job in jobs]
    with pytest.raises(InvalidRequest, match="has not ended"):
        jobs[0].forget()


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "b"},
        {"suffix": "b"},
        {"max_tokens": None},
        {"temperature": 1.0},  # the protocol's default, but perhaps not the operator's
        {"length_penalty": {"start_index": 1, "decay_factor": 2}},
        {"model": "m"},
        {"user": "bob"},
        {"cache_salt": "s"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_known_rid_with_another_request_is_a_conflict(client, change):
    first = {"prompt": "a", "rid": "r", "user": "ann"}
    client.submit(**first)
    with pytest.raises(Conflict, match="Job r has another") as refusal:
        client.submit(**first | change)
    client.submit(**first, priority=1, created_time=5.0, traceparent="t", expires_ms=9)
    assert (refusal.value.param, client.status().waiting) == ("rid", 1)


async def test_no_read_has_more_arguments_than_elasticache_serverless_takes(
    bare, async_client, queue, monkeypatch
):
    sizes, call = [], QueueStore.call

    async def counted(self, *command):
        sizes.append(len(command))
        return await call(self, *command)

    monkeypatch.setattr(QueueStore, "call", counted)
    connection = connection_of(async_client)
    streams = [key(queue, f"reply:{n}") for n in range(17_000)]
    reads = [asyncio.create_task(connection.read(stream, "0-0", 600)) for stream in streams]
    await asyncio.to_thread(wait_for, lambda: sum(sizes) > 4 * len(streams))
    fill = "for n = 0, 16999 do redis.call('XADD', KEYS[1] .. n, '*', 'n', n) end"
    bare.eval(fill, 1, key(queue, "reply:"))
    found = await asyncio.gather(*reads)
    bare.unlink(*streams)

    assert [int(entry.fields[b"n"]) for [entry] in found] == [*range(17_000)]
    assert max(sizes) <= 3999


def test_only_jobs_count_as_waiting(bare, client, queue):
    client.job("generate").abort()
    add(bare, queue, '{"type": "abort", "rid": "generate"}')
    add(bare, queue, {"type": "shutdown"})
    assert (client.status().waiting, client.status().oldest_wait_s) == (0, 0)

    client.submit("a").abort()
    add(bare, queue, json.dumps(generate("spelled"), indent=1))
    assert client.status().waiting == 2
    mixed = [(generate(f"n{n}"), {"type": "abort", "rid": "other"}) for n in range(1500)]
    add_all(bare, queue, [command for pair in mixed for command in pair])
    add(bare, queue, generate("huge", "x" * 2_000_000))
    add(bare, queue, {"type": "shutdown"})
    assert client.status().waiting == 1503

    bare.xtrim(key(queue, "commands"), 1002, approximate=False)  # as if a worker had come and gone
    assert client.status().waiting == 501


async def test_submits_that_share_a_call_keep_their_order_and_their_own_answers(
    bare, async_client, queue
):
    bare.hset(key(queue, "meta"), mapping={"max_waiting": 300, "max_command_bytes": 1000})
    prompts = {f"n{number}": "x" * (2000 if number == 7 else 1) for number in range(303)}
    submits = [async_client.submit(prompt, rid=rid) for rid, prompt in prompts.items()]
    answers = await asyncio.gather(*submits, return_exceptions=True)

    refused = {n: type(answer) for n, answer in enumerate(answers) if isinstance(answer, Exception)}
    assert refused == {7: InvalidRequest, 301: Overloaded, 302: Overloaded}
    queued = [msgpack.unpackb(fields[b"data"]) for _, fields in bare.xrange(key(queue, "commands"))]
    assert [command["rid"] for command in queued] == [f"n{n}" for n in range(301) if n != 7]


async def test_a_cancelled_submit_harms_none_that_share_its_call(async_client):
    tasks = [asyncio.create_task(async_client.submit("a", rid=rid)) for rid in "abc"]
    await asyncio.sleep(0)
    tasks[0].cancel()
    assert [(await task).id for task in tasks[1:]] == ["b", "c"]
    assert [job.id async for job in async_client.jobs()] == ["b", "c"]


async def test_an_abort_does_not_overtake_a_cancelled_submit():
    with RedisServer() as server, server.connect() as bare:
        async with AsyncClient(server.url, "q") as client:
            # There are two connections, and only the submit has yet to load its script.
            await asyncio.gather(client.job("warm").abort(), client.job("warm").info())
            submitting = asyncio.create_task(client.submit("a", rid="r"))
            for _ in range(2):
                await asyncio.sleep(0)
            submitting.cancel()
            await client.job("r").abort()
            await client.submit("a", rid="next")
        sent = [msgpack.unpackb(entry[b"data"]) for _, entry in bare.xrange(key("q", "commands"))]
    assert [command["type"] for command in sent if command["rid"] == "r"] == ["generate", "abort"]


async def test_a_repeated_generate_does_not_hide_an_old_job(bare, async_client, queue):
    bare.xadd(key(queue, "commands"), {"data": json.dumps(generate("r"))}, id="1-0")
    bare.hset(key(queue, "job:old"), mapping={"entry": "1-1", "state": "waiting"})
    bare.zadd(key(queue, "lane:normal"), {f"{1:020}{1:020}old": 0})
    add_all(bare, queue, [generate("r"), generate("old")])
    assert sorted([job.id async for job in async_client.jobs(older_than_s=600)]) == ["old", "r"]


async def test_a_stray_key_fails_only_its_own_reader(bare, async_client, queue):
    jobs = [await async_client.submit("a") for _ in range(3)]
    bare.set(key(queue, f"reply:{jobs[1].id}"), "in the way")
    waits = [job.result(timeout) for job, timeout in zip(jobs, (0.3, 60, 0.3), strict=True)]
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [WaitTimeout, ServerError, WaitTimeout]


def test_an_unknown_job_is_not_waited_for(client):
    assert client.job("typo").info().state == "unknown"
    with pytest.raises(JobLost, match="has no job typo"):
        client.job("typo").result(timeout=None)


def test_a_bare_command_may_be_waited_for_before_any_worker_has_seen_it(bare, client, queue):
    add(bare, queue, generate("bare"))
    with pytest.raises(WaitTimeout):
        client.job("bare").result(timeout=0)


def test_a_handle_that_has_seen_its_job_knows_when_it_is_lost(bare, client, queue):
    job = client.job(client.submit("a").id)
    assert job.info().state == "queued"
    bare.xtrim(key(queue, "commands"), 0, approximate=False)
    add(bare, queue, generate("other"))
    with pytest.raises(JobLost, match="it was forgotten"):
        job.result(timeout=0)


def test_a_lost_command_is_told_from_a_waiting_one_and_can_be_sent_again(bare, client, queue):
    job = client.submit("a")
    bare.xtrim(key(queue, "commands"), 0, approximate=False)
    client.submit("b")

    with pytest.raises(JobLost):
        job.result(timeout=60)
    assert client.submit("a", rid=job.id).info().state == "queued"


@pytest.mark.parametrize(
    ("second", "symptom"),
    [
        ({"type": "delta", "token_offset": 2, "text": "c", "token_ids": [3]}, "token 2, not 1"),
        ({"type": "delta", "token_offset": 0, "text": "a", "token_ids": [1]}, "token 0, not 1"),
        ({"type": "reply", "text": "ab", "token_ids": [1, 2]}, "do not add up"),
        ({"type": "reply", "text": "b", "token_ids": [1]}, "do not add up"),
    ],
)
def test_events_that_do_not_fit_together_raise(bare, client, queue, second, symptom):
    for event in ({"type": "delta", "token_offset": 0, "text": "a", "token_ids": [1]}, second):
        bare.xadd(key(queue, "reply:r"), {"data": msgpack.packb(event | {"rid": "r", "nfe": 1})})
    with pytest.raises(JobLost, match=symptom):
        client.job("r").result()


def test_a_server_that_is_down_is_named_without_its_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with Client(f"redis://ann:hunter2@{address}", reconnect_s=None) as client:
            for call in (lambda: client.submit("a"), client.job("a").result):
                with pytest.raises(ServerUnavailable, match=f"{address}.*refused") as failure:
                    call()
                assert "hunter2" not in str(failure.value)


def test_a_client_gives_up_on_an_outage_and_works_after_it():
    with RedisServer() as server, Client(server.url, reconnect_s=0.1) as client:
        client.submit("a")
        server.kill()
        with pytest.raises(ServerUnavailable):
            client.status()
        server.start()
        assert client.status().waiting == 0


async def test_each_outage_of_one_long_wait_has_its_own_reconnect_s():
    with RedisServer() as server, server.connect() as bare:

        def reads():
            return bare.info("commandstats").get("cmdstat_xread", {}).get("calls", 0)

        async with AsyncClient(server.url, "q", reconnect_s=0.5) as client:
            waiting = asyncio.ensure_future(anext(client.endings("feed")))
            for count in (1, 3):  # the second read lasts its whole second, and the third is cut
                await asyncio.to_thread(wait_for, lambda count=count: reads() >= count)
                assert bare.client_kill_filter(_type="normal", skipme=True)
            bare.xadd(key("q", "done:feed"), {"rid": "r", "status": "finished", "user": ""})
            assert (await waiting).rid == "r"


@pytest.mark.parametrize("login", ["", ":hunter2@", "ann:hunter2@"])
def test_a_refused_login_is_not_an_outage(login):
    with RedisServer("--requirepass", "right") as server:
        with Client(f"unix://{login}{server.socket}") as client:
            with pytest.raises(ServerError, match="refused the login") as failure:
                client.status()
            assert "hunter2" not in str(failure.value)
        with Client(f"unix://:right@{server.socket}?protocol=3&decode_responses=1") as client:
            assert client.submit("a").info().state == "queued"


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@host",
        "redis://ann:hunter2/x@host",
        "redis://ann:1/hunter2@host",
        "redis://ann:1#hunter2@host",
        "redis://ann:1?hunter2@host",
        "redis://:hunter2@host/one",
        "redis://:hunter2@host?sockt_timeout=1",
        "redis://:hunter2@host?socket_timeout=0",
        "unix://:hunter2@",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidRequest, match="redis_url") as refusal:
        Client(url)
    assert "hunter2" not in str(refusal.value)


def test_variables_fill_in_what_the_caller_leaves_out(bare, redis_url, queue, monkeypatch):
    monkeypatch.setenv("DENOISED_REDIS_URL", redis_url)
    monkeypatch.setenv("DENOISED_QUEUE", "overruled")
    monkeypatch.setenv("DENOISED_KEY_PREFIX", queue)
    with Client(queue="q") as client:
        client.submit("a")
        assert client.queues() == ["q"]
    assert bare.xlen(f"{queue}:{{q}}:commands") == 1


def test_an_unreadable_env_file_is_one_of_our_errors(redis_url, tmp_path, monkeypatch):
    (tmp_path / ".env").write_bytes(b"\xff\xfe")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequest, match=r"Cannot read \.env"):
        Client(redis_url)


def test_closing_ends_the_waits_of_other_threads(bare, redis_url, queue):
    client, failures = Client(redis_url, queue), []
    job = client.submit("a")

    def wait():
        with pytest.raises(InvalidRequest, match="closed") as failure:
            job.result(timeout=None)
        failures.append(failure)

    waiter = threading.Thread(target=wait)
    waiter.start()
    wait_for(lambda: bare.info("clients")["blocked_clients"])
    client.close()
    waiter.join()
    assert len(failures) == 1
    with pytest.raises(InvalidRequest, match="closed"):
        client.status()


def test_a_forgotten_client_stops_its_thread(redis_url, queue):
    before = set(threading.enumerate())
    Client(redis_url, queue).status()
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_a_client_survives_a_fork(redis_url, queue, client):
    script = f"""
import os
from denoised.client import Client
client = Client({redis_url!r}, {queue!r})
client.submit("parent")
child = os.fork()
client.submit("both")
if child:
    assert os.waitpid(child, 0)[1] == 0
    client.submit("parent again")
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert client.status().waiting == 4


def test_errors_can_cross_processes():
    failure = JobFailed(Error(rid="r", message="No.", code="expired"))
    failure, refusal = pickle.loads(pickle.dumps([failure, InvalidRequest("Bad.", "top_p")]))
    assert (str(failure), failure.code, refusal.param) == ("No.", "expired", "top_p")
