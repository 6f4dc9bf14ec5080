"""`denoised jobs` and `denoised dead`."""

import json
import time

import msgpack
import pytest

from tests.support.bare import add, add_all, generate, key, read_events
from tests.support.checks import stalled
from tests.support.waiting import wait_for


def listed(here, *flags):
    return [job["id"] for job in json.loads(here.output("jobs", "--json", *flags))]


def test_jobs_are_listed_and_aborted_by_user(here, bare, client, queue, start_worker):
    start_worker(max_batch=1)
    running = stalled(client, user="ann")
    users = ["ann", "bob", None]
    waiting = [
        generate(f"n{n}", "wait", max_tokens=9) | {"user": users[n % 3], "priority": n % 7 - 1}
        for n in range(900)
    ]
    add_all(bare, queue, waiting)
    wait_for(lambda: not bare.xlen(key(queue, "commands")))

    first, *rest = json.loads(here.output("jobs", "--json"))
    facts = {"id": running.id, "state": "running", "user": "ann", "attempt": 1, "worker": "w0"}
    assert first == facts | {"tenant": "default", "age_s": first["age_s"]}
    assert sorted(job["id"] for job in rest) == sorted(job["rid"] for job in waiting)
    assert listed(here, "--state", "running") == [running.id]

    anns = {running.id, *(f"n{n}" for n in range(0, 900, 3))}
    assert set(listed(here, "--user", "ann", "--abort")) == anns
    endings = {rid: read_events(bare, queue, rid)[-1] for rid in anns}
    assert {ending["finish_reason"] for ending in endings.values()} == {"aborted"}
    assert [rid for rid, ending in endings.items() if ending["nfe"]] == [running.id]
    assert len(listed(here)) == 600


def test_jobs_are_listed_and_aborted_by_age_with_no_worker(here, bare, queue, start_worker):
    an_hour_ago = int(1000 * time.time()) - 3_600_000
    old = generate("old") | {"user": "eve\x1b[2J\nforged"}
    bare.xadd(key(queue, "commands"), {"data": json.dumps(old)}, id=f"{an_hour_ago}-0")
    add_all(bare, queue, [generate("new"), generate("new"), {"type": "profile_stop"}, b"\xc1"])

    titles, first, second = here.output("jobs").splitlines()
    assert titles.split() == ["Job", "State", "Age", "Attempt", "Worker", "Tenant", "User"]
    assert first.split() == ["old", "queued", "60min", "0", "-", "default", r"eve\x1b[2J\nforged"]
    assert second.startswith("new")
    assert "1 job to stop" in here.run("jobs", "--abort", "--older-than-s", 600).stderr

    assert start_worker(burst=True).wait() == 0
    assert read_events(bare, queue, "old")[0]["finish_reason"] == "aborted"
    assert read_events(bare, queue, "new")[0]["text"] == "ab"
    assert here.run("jobs").stderr == "No open job matches.\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["jobs", "--abort"], 2, "--abort needs"),
        (["jobs", "--older-than-s", "-1"], 2, "--older-than-s should be"),
        (["jobs", "--older-than-s", "nan"], 2, "--older-than-s should be"),
        (["dead", "--retry", "1-0", "--retry-all"], 2, "not both"),
        (["dead", "--retry", "+"], 1, "looks like"),
        (["dead", "--retry", "1-0"], 1, "has no dead letter 1-0"),
    ],
)
def test_bad_flags_are_named(here, arguments, status, message):
    done = here.run(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_retrying_no_letters_says_so(here):
    done = here.run("dead", "--retry-all")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "There are no dead letters.\n")


def test_dead_letters_are_listed_and_retried_as_new_jobs(here, bare, client, queue, start_worker):
    add(bare, queue, b"\xc1")
    command = generate("victim", "wait", max_tokens=5) | {"user": "ann", "created_time": 1.0}
    add(bare, queue, json.dumps(command))
    worker = start_worker(max_attempts=1)
    wait_for(lambda: client.job("victim").info().state == "running")
    add(bare, queue, generate("poison", "crash", max_tokens=9))
    assert worker.wait() == 1

    letters = {letter["rid"]: letter for letter in json.loads(here.output("dead", "--json"))}
    victim = letters["victim"]
    assert set(letters) == {None, "victim", "poison"}
    assert victim["user"] == "ann" and "max_attempts" in victim["reason"]
    assert victim["id"] in here.output("dead")

    rid = here.output("dead", "--retry", victim["id"]).strip()
    assert rid == f"victim.retry-{victim['id']}"
    [(_, queued)] = bare.xrange(key(queue, "commands"))
    assert json.loads(queued[b"data"]) == command | {"rid": rid, "created_time": None}
    assert start_worker(revision="go", burst=True).wait() == 0
    assert client.job(rid).result().text == "abcde"
    assert client.job("victim").info().state == "failed"

    done = here.run("dead", "--retry-all", "--json")
    assert done.returncode == 1 and "Could not retry 1 letter of 2" in done.stderr
    [(_, queued)] = bare.xrange(key(queue, "commands"))
    rid = msgpack.unpackb(queued[b"data"])["rid"]
    assert json.loads(done.stdout) == [{"letter": letters["poison"]["id"], "rid": rid}]
    assert [letter.rid for letter in client.dead_letters()] == [None]
