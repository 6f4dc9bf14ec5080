"""A server that restarts, fills up, loses writes or loses replies."""

import signal

import pytest
import redis

from denoised.client import Client, JobLost, Overloaded
from tests.support.bare import key, read_events
from tests.support.checks import check_stream, stalled
from tests.support.proxy import LossyProxy
from tests.support.scripted import letters
from tests.support.server import RedisServer
from tests.support.waiting import wait_for


@pytest.fixture
def server():
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


@pytest.fixture
def redis_url(server):
    return server.url


def test_jobs_ride_out_a_restart_at_no_cost_in_attempts(server, client, start_worker):
    workers = [start_worker(lease_s=3) for _ in range(2)]
    job = client.submit("slow", max_tokens=200)
    events = job.events()
    seen = [next(events) for _ in range(5)]
    server.kill()
    wait_for(lambda: all(worker.logged("server is down; retrying") for worker in workers))
    server.start()

    *deltas, reply = [*seen, *events]
    assert "".join(delta.text for delta in deltas) == reply.text == letters(200)
    assert job.info().attempt == 1


def test_an_outage_longer_than_the_lease_expires_no_lease(bare, client, start_worker):
    owner = start_worker(lease_s=1.5, max_batch=1)
    job = stalled(client)
    judge = start_worker(lease_s=1.5)
    client.submit("slow", max_tokens=160).result()  # by now the judge has served a whole lease
    owner.signal(signal.SIGSTOP)  # so that the judge is the first to reach the server again
    bare.client_pause(2000)
    client.submit("slow", max_tokens=5).result()
    owner.signal(signal.SIGCONT)

    job.abort()
    assert (job.result().worker, job.info().attempt) == (owner.name, 1)
    assert not judge.logged("took back the jobs of a lost worker")


def test_a_server_that_lost_its_data_is_noticed_and_used_again(bare, client, start_worker):
    worker = start_worker(lease_s=1)
    job = stalled(client)
    bare.flushall()
    bare.script_flush()

    with pytest.raises(JobLost, match="lost with the server's data"):
        job.result()
    assert client.submit("go", max_tokens=2).result().text == "ab"
    assert wait_for(lambda: worker.logged("job lost its lease"))[0]["rid"] == job.id
    assert client.status().model.name == "scripted"


def test_a_job_goes_on_from_what_a_failover_kept(bare, client, queue, start_worker):
    start_worker()
    job = client.submit("slow", max_tokens=100)
    names = [key(queue, f"{kind}:{job.id}") for kind in ("job", "reply", "tokens")]
    wait_for(lambda: job.info().final_tokens)
    with bare.pipeline() as pipe:
        replica = [pipe.dump(name) for name in names][-1].execute()
    then = job.info().final_tokens
    wait_for(lambda: job.info().final_tokens > then)
    with bare.pipeline() as pipe:
        for name, value in zip(names, replica, strict=True):
            pipe.restore(name, 0, value, replace=True)
        pipe.execute()

    assert (check_stream(job).text, job.info().attempt) == (letters(100), 1)


def test_a_full_server_refuses_new_jobs_and_lets_the_rest_end(bare, client, start_worker):
    start_worker(max_batch=1)
    running, waiting = stalled(client), client.submit("go", max_tokens=2)
    bare.config_set("maxmemory", 1)

    with pytest.raises(Overloaded, match="maxmemory"):
        client.submit("go")
    with pytest.raises(redis.OutOfMemoryError):
        bare.set("anything", 1)
    running.abort()
    assert running.result().finish_reason == "aborted"
    assert waiting.result().text == "ab"
    waiting.forget()


@pytest.mark.parametrize(
    ("request_has", "reply_has"),
    [
        pytest.param(b"XREADGROUP", b"the-job", id="read"),
        pytest.param(b"max_waiting_per_user", b"", id="intake"),
        pytest.param(b"takes_retry", b"the-job", id="claim"),
        pytest.param(b"token_offset", b"", id="delta"),
        pytest.param(b"finish_reason", b"", id="ending"),
    ],
)
def test_a_lost_reply_changes_nothing(
    server, bare, client, queue, start_worker, request_has, reply_has
):
    with LossyProxy(server.socket) as proxy:
        proxy.lose_reply(request_has=request_has, reply_has=reply_has)
        worker = start_worker(redis_url=proxy.url, lease_s=600)
        job = client.submit("slow", rid="the-job", max_tokens=5, notify="feed")
        wait_for(lambda: worker.logged("job ended"))

    assert proxy.losses == 1
    assert (check_stream(job).text, job.info().attempt) == (letters(5), 1)
    assert len(read_events(bare, queue, job.id)) == 7
    assert bare.xlen(key(queue, "done:feed")) == 1


def test_a_submit_whose_reply_is_lost_queues_one_job(server, bare, queue):
    with LossyProxy(server.socket) as proxy, Client(proxy.url, queue) as client:
        client.status()
        proxy.lose_reply(request_has=b"sampling_params")
        client.submit("go")

    assert proxy.losses == 1
    assert bare.xlen(key(queue, "commands")) == 1
