"""What a release stored opens whole in every later one. Never rewrite a file in stored/."""

import json
import shutil
from pathlib import Path

import pytest
import redis

from denoised.client import Client, Conflict, Delta, JobFailed, ServerError, WorkerInfo
from denoised.store.keys import Keys
from tests.gateway.responses.sdk import connect
from tests.release.store import QUEUE, restore
from tests.support.bare import add_all, generate, key
from tests.support.gateways import GatewayProcess
from tests.support.scripted import letters
from tests.support.server import RedisServer
from tests.support.shell import InProcess
from tests.support.store_worker import StoreWorker
from tests.support.waiting import wait_for
from tests.support.workers import PARROT, Fleet

FOLDER = Path(__file__).with_name("stored")
STORED = sorted(FOLDER.glob("layout-*.json"))
WAITING = ["high", "normal", "unread", "bare", "low"]


@pytest.fixture
def url():
    with RedisServer() as server:
        yield server.url


@pytest.fixture
def place(url, tmp_path):
    with (
        Fleet(url, QUEUE, tmp_path) as fleet,
        Client(url, QUEUE) as client,
        redis.Redis.from_url(url) as bare,
    ):
        yield client, bare, fleet


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_ended_jobs_are_read_and_open_ones_are_finished(place, url, path):
    client, bare, fleet = place
    restore(bare, path)
    status = client.status()
    has_tenants = path.stem != "layout-1"
    assert (status.waiting, status.dead) == (6 + has_tenants, 1)  # one has lost its worker
    assert status.model.name == "scripted"
    assert {job.id for job in client.jobs(user="bob")} == {"high", "normal", "low"}
    assert client.job("finished").result(0).text == letters(5)
    assert client.job("aborted").result(0).finish_reason == "aborted"
    with pytest.raises(JobFailed, match="The script says so"):
        client.job("failed").result(0)

    for rid, options in {"unread": {}, "normal": {"user": "bob"}}.items():
        client.submit("a", rid=rid, max_tokens=4, **options)
        with pytest.raises(Conflict):
            client.submit("b", rid=rid, max_tokens=4, **options)

    fleet.start(revision="go", max_batch=1, lease_s=1)
    assert [client.job(rid).result(100).text for rid in WAITING] == [letters(4)] * 5
    *deltas, reply = client.job("running").events(timeout=100)
    assert "".join(delta.text for delta in deltas) == reply.text == letters(8)
    assert all(isinstance(delta, Delta) for delta in deltas)
    feed = client.endings("feed", timeout=0)
    assert [next(feed).rid for _ in range(5)] == ["finished", "aborted", "high", "normal", "low"]
    assert client.status().dead == 1  # however old, it has a full period from the upgrade
    assert bare.hget(key(QUEUE, "meta"), "layout") == b"2"
    # The first release counted nothing. Later ones had ended three jobs, with 5, 3 and 0 tokens.
    written = sum(row.completion_tokens for row in client.usage())
    assert written == 5 * 4 + 8 + (5 + 3) * has_tenants
    if has_tenants:
        assert client.job("acme").info().waits_for == "paused"
        assert (client.status().waiting, client.status().held_back) == (0, 1)
        shell = InProcess(FOLDER, DENOISED_REDIS_URL=url)
        assert json.loads(shell.output("tenants", "list", "--json"))[0]["max_running"] == 0
        shell.output("tenants", "reset", "acme")
        assert client.job("acme").result(100).tenant == "acme"


def test_responses_of_the_first_release_are_read_and_finished(place, url, tmp_path):
    client, bare, fleet = place
    restore(bare, FOLDER / "responses-1.json")
    ids = [f"{name.decode()[-37:]}_{QUEUE}" for name in bare.keys(key(QUEUE, "response:*"))]
    settings = {"redis_url": url, "queue": QUEUE, "api_key": "stored-key"}
    with GatewayProcess(tmp_path, **settings) as gateway, connect(gateway, "stored-key") as sdk:

        def read():
            found = map(sdk.responses.retrieve, ids)
            return {one.metadata["was"]: (one.status, one.output_text) for one in found}

        ended = {"ended": ("completed", "ended"), "cancelled": ("cancelled", "")}
        assert read() == ended | {"running": ("in_progress", "run"), "waiting": ("queued", "")}
        fleet.start(PARROT, revision="go", lease_s=1)
        wait_for(lambda: client.status().running + client.status().waiting == 0)
        assert read() == ended | {was: ("completed", was) for was in ("running", "waiting")}
    assert len(list(client.dead_letters())) == 1


@pytest.mark.parametrize("pages", [0, 1, 2])
async def test_a_migration_that_is_killed_midway_is_finished_by_another_worker(place, url, pages):
    """A page is one script, so a worker can only die between two. Jobs move meanwhile."""
    _, bare, _ = place
    restore(bare, STORED[0])
    keys, backlog = Keys("denoised", QUEUE), [f"n{number}" for number in range(600)]
    add_all(bare, QUEUE, [*map(generate, backlog)])
    async with StoreWorker(url, keys, "killed") as killed:
        await killed.take_in()
        assert [await killed.index_lanes() for _ in range(pages)] == ["more"] * pages
        assert [job["rid"] for job in await killed.claim(2)] == ["high", "normal"]

    aborts = [{"type": "abort", "rid": rid} for rid in ("n3", "n599")]
    add_all(bare, QUEUE, [*aborts, generate("new") | {"tenant": "new"}])
    async with StoreWorker(url, keys, "heir") as heir:
        await heir.take_in()
        while await heir.index_lanes() != "done":
            pass
        started = [job["rid"] for room in (500, 500) for job in await heir.claim(room)]
    assert "new" in started[:2]
    assert sorted(started) == sorted([*backlog, "new", "unread", "bare", "low"])
    assert [rid for rid in started if rid[1:].isdigit() and rid not in ("n3", "n599")] == [
        rid for rid in backlog if rid not in ("n3", "n599")
    ]
    assert bare.keys(key(QUEUE, "waiting:*")) + bare.keys(key(QUEUE, "turns:*")) == []


async def test_no_migration_begins_while_a_worker_of_the_first_release_is_alive(place, url):
    _, bare, _ = place
    restore(bare, STORED[0])
    bare.zadd(key(QUEUE, "workers"), {"old": 2**50})
    bare.hset(key(QUEUE, "worker:old"), "info", (FOLDER / "worker-1.txt").read_text())
    bare.hset(key(QUEUE, "model"), "tokenizer_hash", "")  # the stepped worker's
    async with StoreWorker(url, Keys("denoised", QUEUE)) as worker:
        assert await worker.index_lanes() == "blocked"
        assert [job["rid"] for job in await worker.claim(9)] == ["high", "normal", "low"]
        assert bare.hget(key(QUEUE, "meta"), "layout") == b"1"
        bare.zrem(key(QUEUE, "workers"), "old")
        # Having seen one, it waits for a lease of contact: Redis may have been down.
        assert await worker.store.index_lanes("stepped", 600_000, was_blocked=True) == "blocked"
        assert await worker.index_lanes() == "done"


def test_a_later_layout_is_refused_and_left_as_it_is(place):
    client, bare, fleet = place
    restore(bare, STORED[0])
    bare.hset(f"denoised:{{{QUEUE}}}:meta", "layout", "99")
    before = {key: bare.dump(key) for key in bare.keys()}  # noqa: SIM118
    worker = fleet.start(wait=False)
    assert worker.wait() == 1 and "stored in layout 99" in worker.output
    with pytest.raises(ServerError, match="layout 99"):
        client.submit("a")
    assert {key: bare.dump(key) for key in bare.keys()} == before  # noqa: SIM118


def test_a_batch_that_was_stopped_goes_on(redis_url, queue, start_worker, tmp_path):
    folder = shutil.copytree(FOLDER / "batch-1", tmp_path / "batch")
    before = (folder / "out.jsonl").read_text()
    start_worker(revision="go")
    shell = InProcess(folder, DENOISED_REDIS_URL=redis_url, DENOISED_QUEUE=queue)
    done = shell.run("batch", "in.csv", "out.jsonl", "--max-tokens", 5, "--temperature", 0)
    assert "4 of 4 rows; 1 failed; 15 tokens in 15 passes; this run wrote 2" in done.stderr
    after = (folder / "out.jsonl").read_text()
    assert after.startswith(before)
    assert [json.loads(line)["id"] for line in after.splitlines()] == list("1234")


def test_a_worker_of_the_first_release_is_still_listed():
    worker = WorkerInfo.model_validate_json((FOLDER / "worker-1.txt").read_text())
    assert (worker.name, worker.setup, worker.setup_hash) == ("w0", {}, None)
