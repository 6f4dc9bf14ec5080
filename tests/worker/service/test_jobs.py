"""A job's way through one worker: events, aborts, order, limits and what is left behind."""

import json
import signal
import time

import msgpack
import pytest

from denoised.client import (
    Conflict,
    Delta,
    JobFailed,
    JobLost,
    Overloaded,
    Reply,
    Snapshot,
    WaitTimeout,
)
from tests.support.bare import add, generate, key, read_events
from tests.support.checks import check_stream, stalled
from tests.support.scripted import STALL_AFTER, letters
from tests.support.waiting import wait_for


def started(worker):
    return [record["rid"] for record in worker.logged("job started")]


def test_each_stream_mode_has_its_own_events(client, start_worker):
    start_worker()
    plain = client.submit("go", max_tokens=4, stream=False)
    deltas = client.submit("go", max_tokens=4)
    drafts = client.submit("go", max_tokens=4, stream_mode="denoise", with_deltas=False)
    both = client.submit("go", max_tokens=4, stream_mode="denoise")

    assert [type(e) for e in plain.events()] == [Reply]
    assert [e.text for e in deltas.events()] == ["", "a", "b", "c", "d", "abcd"]
    assert [type(e) for e in drafts.events()] == [Delta, *[Snapshot] * 4, Reply]
    assert [e.text for e in drafts.events()] == ["", "a", "ab", "abc", "abcd", "abcd"]
    assert [type(e) for e in both.events()] == [Delta, *[Snapshot, Delta] * 4, Reply]


def test_commands_wait_for_a_worker_and_are_answered_in_their_encoding(bare, queue, start_worker):
    add(bare, queue, generate("packed", max_tokens=3))
    add(bare, queue, json.dumps(generate("spelled", max_tokens=3) | {"return_prompt": True}))
    assert start_worker(burst=True).wait() == 0

    [(_, packed)] = bare.xrange(key(queue, "reply:packed"))
    [(_, spelled)] = bare.xrange(key(queue, "reply:spelled"))
    assert list(packed) == list(spelled) == [b"data"]
    assert msgpack.unpackb(packed[b"data"])["text"] == "abc"
    assert json.loads(spelled[b"data"])["text"] == "abc"
    assert json.loads(spelled[b"data"])["prompt_logprobs"][0]["bytes"] == [ord("g")]
    assert bare.xlen(key(queue, "commands")) == 0


def test_a_repeated_rid_is_the_same_job_until_it_is_forgotten(bare, client, queue, start_worker):
    add(bare, queue, generate("twice", temperature=0))
    add(bare, queue, json.dumps(generate("twice", temperature=0.0, seed=None) | {"priority": 1}))
    job = client.submit("go", rid="twice", max_tokens=2, temperature=0)
    worker = start_worker()
    assert job.result().text == "ab"

    again = client.submit("go", rid="twice", temperature=0, max_tokens=2, created_time=1.0)
    assert again.result().text == "ab"
    add(bare, queue, generate("twice", temperature=0) | {"traceparent": "other"})
    client.submit("go", rid="later", max_tokens=1).result()
    assert started(worker) == ["twice", "later"]
    assert len(read_events(bare, queue, "twice")) == 1
    assert not list(client.dead_letters())

    job.forget()
    assert client.submit("go", rid="twice", max_tokens=7).result().text == letters(7)


def test_another_command_under_a_known_rid_is_a_conflict(bare, client, queue, start_worker):
    add(bare, queue, generate("taken"))
    unaware = client.submit("go", rid="taken", max_tokens=4)  # no worker has read the first yet
    start_worker()
    with pytest.raises(Conflict, match="taken"):
        unaware.result()
    add(bare, queue, generate("taken", max_tokens=5))
    wait_for(lambda: client.status().dead == 2)

    first = client.job("taken")
    assert [event.text for event in first.events()] == ["ab"]
    with pytest.raises(Conflict):
        client.submit("other", rid="taken", max_tokens=2)
    first.forget()  # the letters are other jobs, and stay
    retried = [client.retry(letter.id).result().text for letter in client.dead_letters()]
    assert retried == [letters(4), letters(5)]


def test_abort_stops_a_running_job_with_its_text_so_far(bare, client, queue, start_worker):
    start_worker()
    job, mate = stalled(client, max_tokens=9), stalled(client, max_tokens=9)
    add(bare, queue, {"type": "abort", "rid": job.id})

    reply = check_stream(job)
    assert (reply.finish_reason, reply.text) == ("aborted", letters(STALL_AFTER))
    assert (job.info().state, mate.info().state) == ("aborted", "running")


def test_abort_overtakes_a_backlog_on_a_full_worker(bare, client, queue, start_worker):
    worker = start_worker(max_batch=1)
    running = stalled(client)
    with bare.pipeline(transaction=False) as pipe:
        for number in range(300):
            add(pipe, queue, generate(f"n{number}") | {"created_time": time.time() - 3600})
        add(pipe, queue, json.dumps({"type": "abort", "rid": "n299"}))
        pipe.execute()

    [reply] = read_events(bare, queue, "n299")
    assert (reply["finish_reason"], reply["token_ids"], reply["nfe"]) == ("aborted", [], 0)
    assert reply["usage"] == {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}
    assert reply["timing"]["queue_ms"] == reply["timing"]["total_ms"] > 3_600_000
    assert client.job("n298").info().ahead == 298
    assert started(worker) == [running.id]


def test_abort_applies_only_to_a_generate_before_it(bare, client, queue, start_worker):
    add(bare, queue, generate("before"))
    add(bare, queue, {"type": "abort", "rid": "after"})
    add(bare, queue, generate("after"))
    for _ in range(600):
        add(bare, queue, {"type": "profile_stop"})
    add(bare, queue, {"type": "abort", "rid": "before"})
    worker = start_worker(burst=True)

    assert worker.wait() == 0
    assert client.job("before").result().finish_reason == "aborted"
    assert client.job("after").result().finish_reason == "max_new_tokens_reached"
    assert started(worker) == ["after"]


def test_jobs_start_by_lane_and_then_by_arrival(bare, queue, start_worker):
    priorities = {"l1": -5, "n1": 0, "h1": 1, "l2": -1, "h2": 99, "n2": 0}
    for rid, priority in priorities.items():
        add(bare, queue, generate(rid) | {"priority": priority})
    worker = start_worker(burst=True, max_batch=1)

    assert worker.wait() == 0
    assert started(worker) == ["h1", "h2", "n1", "n2", "l1", "l2"]


def test_no_lane_starves(client, start_worker):
    low = client.submit("go", max_tokens=1, priority=-1)
    normal = client.submit("go", max_tokens=1)
    for _ in range(40):
        client.submit("go", max_tokens=1, priority=1)
    worker = start_worker(burst=True, max_batch=1)

    assert worker.wait() == 0
    assert {low.id, normal.id} == set(started(worker)[16:18])


def test_stale_jobs_expire_unrun_but_started_ones_do_not(client, start_worker):
    worker = start_worker(max_batch=1, max_wait_s=1.5, lease_s=1)
    running = stalled(client)
    stale = {"expires_ms": client.submit("go", expires_ms=1), "max_wait_s": client.submit("go")}

    for limit, job in stale.items():
        with pytest.raises(JobFailed, match=limit) as failure:
            job.result()
        assert failure.value.code == "expired"
    assert started(worker) == [running.id]
    assert running.info().state == "running"


def test_a_full_queue_refuses_by_name(bare, client, queue, start_worker):
    start_worker(max_batch=1, max_waiting=3, max_waiting_per_user=1)
    running = stalled(client, user="ann")
    first = client.submit("go", max_tokens=1, user="ann")
    with pytest.raises(JobFailed, match="max_waiting_per_user") as failure:
        client.submit("go", user="ann").result()
    assert (failure.value.code, failure.value.param) == ("overloaded", "user")

    client.submit("go", max_tokens=1, user="bob")
    client.submit("go", max_tokens=1)
    with pytest.raises(Overloaded, match=r"3 waiting jobs.*max_waiting"):
        client.submit("go")
    add(bare, queue, generate("over"))
    assert read_events(bare, queue, "over")[0]["code"] == "overloaded"

    running.abort()
    first.result()
    assert client.submit("go", max_tokens=1, user="ann").result().text == "a"


def test_a_failure_in_the_engine_ends_one_job(client, start_worker):
    start_worker()
    mate = client.submit("slow", max_tokens=20)
    with pytest.raises(JobFailed, match="The script says so"):
        client.submit("fail").result()
    assert check_stream(mate).text == letters(20)


def test_operator_defaults_fill_in_only_what_a_job_leaves_out(client, start_worker):
    start_worker(defaults={"max_tokens": 2, "top_k": 5, "temperature": 0.5})
    left_out = client.submit("go", return_settings=True).result().settings
    given = client.submit("go", top_k=0, temperature=1, return_settings=True).result().settings
    assert (left_out["max_tokens"], left_out["top_k"], left_out["temperature"]) == (2, 5, 0.5)
    assert (given["top_k"], given["temperature"]) == (0, 1)


def test_a_job_keeps_its_newest_snapshots_and_then_none(client, start_worker):
    worker = start_worker(snapshot_ttl_s=3600)
    job = client.submit("go", max_tokens=200, stream_mode="denoise")
    job.result()
    assert [len(e.text) for e in job.events() if isinstance(e, Snapshot)] == [*range(73, 201)]
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0

    start_worker(snapshot_ttl_s=0.01)
    job = client.submit("go", max_tokens=30, stream_mode="denoise")
    job.result()
    wait_for(lambda: not any(isinstance(event, Snapshot) for event in job.events()))
    assert check_stream(job).text == letters(30)


def test_what_remains_does_not_grow_with_jobs_or_workers(bare, client, queue, start_worker):
    jobs = [
        client.submit("go", max_tokens=5, stream_mode="denoise", user=f"u{n}", notify=f"feed{n}")
        for n in range(20)
    ]
    jobs[-1].abort()
    client.job("never").abort()
    workers = [start_worker(reply_ttl_s=0.2, wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_until_ready()
    wait_for(lambda: sum(len(worker.logged("job ended")) for worker in workers) == 20)
    wait_for(lambda: not bare.exists(key(queue, "sweeps")))
    for number in range(20):
        with pytest.raises(WaitTimeout):
            list(client.endings(f"feed{number}", timeout=0))
    for worker in workers:
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0

    days = [f"usage:{day.decode()}" for day in bare.zrange(key(queue, "usage_days"), 0, -1)]
    expiring = ["tenant:default", "usage_days", *days]
    assert all(bare.ttl(key(queue, name)) > 0 for name in expiring)
    capped = ["wake", "endings"]
    fixed = {
        key(queue, name).encode() for name in ["commands", "meta", "model", *capped, *expiring]
    }
    wait_for(lambda: set(bare.keys(key(queue, "*"))) == fixed, 10)
    assert len(bare.xinfo_consumers(key(queue, "commands"), "workers")) == 1
    with pytest.raises(JobLost, match="expired"):
        jobs[0].result()


def test_logs_have_a_line_for_each_start_and_end_and_no_prompt(client, start_worker):
    worker = start_worker(log_level="debug")
    job = client.submit("my private words", max_tokens=2)
    job.result()

    [ended] = wait_for(lambda: worker.logged("job ended"))
    assert (ended["rid"], ended["tokens"], ended["worker"]) == (job.id, 2, worker.name)
    assert started(worker) == [job.id]
    assert "private" not in worker.output
