"""Costly but legal jobs on a real worker, beside an ordinary stream."""

import msgpack
import pytest
import redis

from denoised.protocol.codec import pack
from denoised.store.keys import Keys
from denoised.store.queue import QueueStore
from tests.support.bare import add, generate, key, read_events
from tests.support.checks import check_stream
from tests.support.server import RedisServer
from tests.support.tiny_models import build_chat_model, byte_level_tokenizer

RETENTION = {"reply_ttl_ms": 60_000, "snapshot_ttl_ms": 60_000, "max_snapshots": 9}


def test_each_costly_job_is_served_or_refused_and_a_stream_goes_on(
    bare, queue, client, start_worker, tmp_path
):
    start_worker(build_chat_model(tmp_path / "model"))
    ordinary = {"stream_mode": "block_append", "max_tokens": 500, "ignore_eos": True, "seed": 0}
    stream = client.submit("why", **ordinary)
    text, scored = "Why is the sky blue? " * 330_000, [5 + n % 300 for n in range(1000)]
    greedy = {"temperature": 0, "ignore_eos": True}
    commands = [
        generate("ids", [5] * 7_000_000),
        generate("biases", logit_bias=dict.fromkeys(map(str, range(295_000)), 1)),
        generate("regex", structured_outputs={"regex": "(a{1000}){1000}"}),
        generate("long", text, truncate_prompt_tokens=10, **greedy),
        generate("short", byte_level_tokenizer().encode(text[-99:]).ids[-10:], **greedy),
    ]
    for command in commands:
        add(bare, queue, msgpack.packb(command))
    add(bare, queue, pack(generate("scored", scored, prompt_logprobs=20, logprobs=20), "json"))

    def ending(rid):
        (event,) = read_events(bare, queue, rid)
        return event

    for rid, limit in (("ids", "300000"), ("biases", "300000"), ("regex", "128 MiB")):
        assert ending(rid)["code"] == "invalid_request" and limit in ending(rid)["message"]
    assert ending("long")["token_ids"] == ending("short")["token_ids"] != []
    details = ending("scored")["prompt_logprobs"]
    assert [detail["id"] for detail in details] == scored
    assert {len(detail["top"]) for detail in details[1:]} == {20}
    assert len(check_stream(stream).token_ids) == 500

    scoring = client.submit(scored, prompt_logprobs=20, **ordinary | {"max_tokens": 9})
    assert [detail.id for detail in next(scoring.events()).prompt_logprobs] == scored
    assert len(check_stream(scoring).token_ids) == 9


@pytest.mark.parametrize("case", ["plain", "no RENAME", "full", "another owner"])
async def test_a_large_first_event_is_stored_once_and_only_by_the_owner(case):
    large = bytes(2**20)
    write = {"rid": "a", "claim": "mine", "sequence": "1", "final": "0", "tokens": ""}
    write |= {"events": [(large, False), (b"next", False)], "checkpoint": "{}"}
    with RedisServer() as server, redis.Redis.from_url(server.url) as bare:
        owner = "theirs" if case == "another owner" else "mine"
        bare.hset(key("q", "job:a"), mapping={"claim": owner, "sequence": 0})
        if case == "no RENAME":
            bare.execute_command("ACL", "SETUSER", "default", "-rename")
        if case == "full":
            bare.config_set("maxmemory", 1)
        store = QueueStore(server.url, Keys("denoised", "q"))
        states = [await store.publish([write], RETENTION) for _ in range(2)]
        await store.close()
        stored = [fields[b"data"] for _, fields in bare.xrange(key("q", "reply:a"))]
        if case == "another owner":
            assert (states, stored) == ([["lost"]] * 2, [])
        else:
            assert (states, stored) == ([["ok"]] * 2, [large, b"next"])
            assert bare.pttl(key("q", "reply:a")) == -1
        assert all(bare.pttl(name) > 0 for name in bare.keys("*staged*"))
        renames = bare.info("commandstats").get("cmdstat_rename", {"calls": 0})["calls"]
        assert (renames > 0) == (case == "plain")


def first_write(rid, event):
    write = {"rid": rid, "claim": "mine", "sequence": "1", "final": "0", "tokens": ""}
    return write | {"events": [(event, False)], "checkpoint": "{}"}


async def test_two_jobs_of_one_claim_each_get_their_own_large_event():
    events = {"a": b"a" * 2**18, "b": b"b" * 2**18}
    with RedisServer() as server, redis.Redis.from_url(server.url) as bare:
        for rid in events:
            bare.hset(key("q", f"job:{rid}"), mapping={"claim": "mine", "sequence": 0})
        store = QueueStore(server.url, Keys("denoised", "q"))
        states = await store.publish([first_write(*each) for each in events.items()], RETENTION)
        await store.close()
        for rid, event in events.items():
            stored = bare.xrange(key("q", f"reply:{rid}"))
            assert [fields[b"data"] for _, fields in stored] == [event]
        assert states == ["ok", "ok"]


async def test_erasing_a_job_erases_what_its_lost_workers_had_staged():
    with RedisServer() as server, redis.Redis.from_url(server.url) as bare:
        store = QueueStore(server.url, Keys("denoised", "q"))
        for claim in ("first", "second"):
            bare.hset(key("q", "job:a"), "claim", claim)
            await store._stage(first_write("a", bytes(2**18)) | {"claim": claim})
            assert len(bare.keys("*staged*")) == 1
        bare.hset(key("q", "job:a"), "state", "aborted")
        assert await store.forget([{"rid": "a", "when_ended": False}]) == [True]
        await store.close()
        assert bare.keys("*staged*") == []
