"""A server that restarts, fills up, loses writes or loses replies."""

import signal

import pytest
import redis

from denoised.client import Client, JobLost, Overloaded, ServerUnavailable, WaitTimeout
from tests.support.bare import add, generate, key, read_events
from tests.support.checks import Traffic, check_stream, stalled
from tests.support.proxy import CALLS, LossyProxy
from tests.support.scrape import Port
from tests.support.scripted import STALL_AFTER, letters
from tests.support.server import RedisServer
from tests.support.topologies import replicated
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
    traffic = Traffic(client, tokens=200)
    server.kill()
    wait_for(lambda: all(worker.logged("server is down; retrying") for worker in workers))
    server.start()
    traffic.check()


def test_a_worker_that_stops_because_its_server_died_costs_no_attempt(server, client, start_worker):
    """As in `denoised serve`. The worker cannot hand its jobs back."""
    settings = {"lease_s": 1, "max_attempts": 1, "drain_s": 0}
    first = start_worker(**settings)
    job = stalled(client)
    server.kill()
    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    server.start()
    start_worker(revision="go", **settings)
    assert (check_stream(job).text, job.info().attempt) == (letters(10), 1)


def tear(server, *marks):
    """Kill the server as if just before the end of the first script whose writes have the marks."""
    server.kill()
    [log] = server.folder.rglob("*.incr.aof")
    end = b"EXEC\r\n"
    scripts = log.read_bytes().split(end)
    torn = next(at for at, writes in enumerate(scripts) if all(mark in writes for mark in marks))
    log.write_bytes(end.join(scripts[: torn + 1]) + end[:2])


@pytest.mark.parametrize("mark", [b"token_offset", b"APPEND", b"done:feed"])
def test_a_torn_append_only_file_repeats_no_event(server, bare, client, queue, start_worker, mark):
    """The opening delta, a later one, and the ending."""
    start_worker(lease_s=1)
    job = client.submit("wait", max_tokens=9, notify="feed")

    def end():
        wait_for(lambda: job.info().final_tokens == STALL_AFTER)
        job.abort()
        job.result()

    end()
    tear(server, mark)
    server.start()
    end()
    server.kill()
    server.start()  # only now does the server replay the torn writes

    assert [event["text"] for event in read_events(bare, queue, job.id)] == ["", *"abc", "abc"]
    assert bare.xlen(key(queue, "done:feed")) == 1
    assert [(row.aborted, row.completion_tokens) for row in client.usage()] == [(1, STALL_AFTER)]


def test_a_torn_ending_that_is_replayed_while_its_job_runs_is_not_counted(
    server, bare, client, queue, start_worker
):
    worker = start_worker(lease_s=1)
    job = stalled(client, tenant="t")
    job.abort()
    job.result()
    worker.kill()
    tear(server, b"usage:")
    server.start()
    bare.hdel(key(queue, f"job:{job.id}"), "abort")  # so that it is still running at the replay
    start_worker(lease_s=1)
    wait_for(lambda: job.info().worker == "w1")
    server.kill()
    server.start()
    assert client.usage() == []
    job.abort()
    job.result()
    assert [(row.tenant, row.aborted) for row in client.usage()] == [("t", 1)]


def test_a_turn_that_a_torn_write_removed_comes_back_after_the_restart(
    server, bare, client, queue, start_worker
):
    start_worker(max_batch=1)
    running, waiting = stalled(client), client.submit("go", tenant="t")
    wait_for(lambda: bare.zrem(key(queue, "turns:normal"), "t"))
    server.kill()
    server.start()
    running.abort()
    assert waiting.result(30).tenant == "t"


@pytest.mark.parametrize("before", [b"APPEND", b"HSET"])
def test_a_torn_write_that_is_replayed_before_any_worker_comes_repeats_no_event(
    server, client, start_worker, before
):
    worker = start_worker(lease_s=1)
    job = stalled(client)
    worker.kill()
    tear(server, b"APPEND")
    [log] = server.folder.rglob("*.incr.aof")
    data = log.read_bytes()
    log.write_bytes(data[: data.index(before, data.rindex(b"token_offset"))])
    server.start()
    client.submit("go", max_tokens=1)  # its EXEC completes the torn transaction
    server.kill()
    server.start()
    start_worker(revision="go", lease_s=1)
    wait_for(lambda: job.info().state == "finished")
    assert check_stream(job).text == letters(10)


def test_a_restart_keeps_the_consumer_groups_of_a_feed(server, bare, client, queue, start_worker):
    start_worker()
    bare.xgroup_create(key(queue, "done:feed"), "billing", mkstream=True)
    job = stalled(client, notify="feed")
    server.kill()
    server.start()
    job.abort()
    job.result()
    [(_, [(_, ending)])] = bare.xreadgroup("billing", "one", {key(queue, "done:feed"): ">"})
    assert ending[b"rid"].decode() == job.id


def test_a_torn_claim_loses_no_waiting_job(server, client, start_worker):
    first, second = [client.submit(prompt, max_tokens=5) for prompt in ("wait", "go")]
    start_worker(lease_s=1, max_batch=1)
    wait_for(lambda: first.info().final_tokens)
    tear(server, b"lane:normal", b"leases")
    server.start()
    wait_for(lambda: first.info().final_tokens)
    server.kill()
    server.start()
    first.abort()
    assert second.result(20).text == letters(5)


def test_a_torn_submit_leaves_no_command_behind(server, client, start_worker):
    client.submit("go", rid="torn", max_tokens=2)
    tear(server, b"sampling_params")
    server.start()
    worker = start_worker()
    job = client.submit("go", rid="torn", max_tokens=2)
    job.result()
    server.kill()
    server.start()
    wait_for(lambda: client.status().waiting == 0)
    assert (check_stream(job).text, len(worker.logged("job started"))) == ("ab", 1)


def test_a_worker_refuses_a_server_that_would_evict_waiting_jobs(bare, start_worker):
    bare.config_set("maxmemory-policy", "allkeys-lfu", "maxmemory", "1gb")
    worker = start_worker(wait=False)
    assert worker.wait() == 1
    assert "allkeys-lfu" in worker.output and "noeviction" in worker.output


def test_a_server_that_would_evict_replies_is_kept_below_its_limit(
    bare, client, queue, start_worker
):
    bare.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "4mb")
    start_worker()
    jobs = []
    with pytest.raises(Overloaded, match="maxmemory"):
        for _ in range(400):
            jobs.append(client.submit("go " * 1000, max_tokens=1, return_prompt=True))
            jobs[-1].result()
    bare.set("ballast", "x" * 300_000)
    add(bare, queue, generate("bare"))
    assert read_events(bare, queue, "bare")[0]["code"] == "overloaded"
    assert "maxmemory" in client.status().warnings[0]
    assert {job.result(0).text for job in jobs} == {"a"}

    for job in jobs:
        job.forget()
    wait_for(lambda: not client.status().warnings)
    assert client.submit("go", max_tokens=1).result().text == "a"
    assert bare.info("stats")["evicted_keys"] == 0


@pytest.mark.slow
def test_long_streams_take_turns_on_a_server_that_would_evict(bare, client, start_worker):
    """Together they would write several times its limit."""
    bare.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "8mb")
    jobs = [client.submit("go", max_tokens=600, stream_mode="denoise") for _ in range(40)]
    start_worker()
    for job in jobs:
        assert job.result(60).text == letters(600)
        job.forget()
    assert bare.info("stats")["evicted_keys"] == 0


def test_a_job_reserves_memory_for_its_own_size_and_says_when_it_waits(bare, client, start_worker):
    bare.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "64mb")
    start_worker(max_model_len=131_072)
    running = stalled(client)
    assert client.submit("go", max_tokens=1, prompt_logprobs=20).result(60).text == "a"
    huge = client.submit("wait", max_tokens=100_000, stream_mode="denoise")
    wait_for(lambda: any("next job waits" in warning for warning in client.status().warnings))
    with pytest.raises(WaitTimeout, match="waits until others end"):
        huge.result(0)
    running.abort()
    wait_for(lambda: huge.info().state == "running")


def test_no_job_starts_on_a_server_that_is_about_to_evict(bare, client, start_worker):
    start_worker(max_batch=1)
    running, waiting = stalled(client), client.submit("go", max_tokens=1)
    bare.setrange("ballast", 50_000_000, "x")
    limit = int(bare.info("memory")["used_memory"] / 0.95)
    bare.config_set("maxmemory-policy", "volatile-lru", "maxmemory", limit)
    running.abort()
    running.result()
    with pytest.raises(WaitTimeout, match="close to its maxmemory"):
        waiting.result(0.5)
    bare.delete("ballast")
    assert waiting.result().text == "a"


def test_a_server_with_no_persistence_is_reported(bare, client, start_worker):
    assert client.status().warnings == []
    bare.config_set("appendonly", "no")
    assert start_worker().logged("Redis has no persistence")
    assert "appendonly is off" in client.status().warnings[0]
    bare.execute_command("ACL", "SETUSER", "default", "-info")  # the worker has said so
    assert "appendonly is off" in client.status().warnings[0]


def test_a_job_that_ended_is_stored_and_logged_though_the_drain_is_over(
    server, client, start_worker
):
    worker = start_worker(metrics_port=0, drain_s=0, lease_s=600)
    port, job = Port(worker), client.submit("slow", max_tokens=200)
    wait_for(lambda: worker.logged("job started"))
    server.signal(signal.SIGSTOP)
    wait_for(lambda: port.value("output_tokens_total") == 200)
    worker.signal(signal.SIGTERM)
    wait_for(lambda: worker.logged("draining"))
    server.signal(signal.SIGCONT)

    assert worker.wait() == 0
    assert [line["rid"] for line in worker.logged("job ended")] == [job.id]
    assert check_stream(job).text == letters(200)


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


@pytest.mark.parametrize("how", ["restart", "flush"])
def test_a_server_that_lost_its_data_is_noticed_and_used_again(server, client, start_worker, how):
    worker = start_worker(lease_s=1)
    job = stalled(client)
    if how == "flush":
        server.call("FLUSHALL")
    else:
        server.kill()
        server.wipe()
        server.start()

    with pytest.raises(JobLost, match="lost with Redis's data"):
        job.result()
    assert check_stream(client.submit("go", max_tokens=2, rid=job.id)).text == "ab"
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


def test_a_name_that_moves_to_a_new_primary_is_followed(queue, start_worker):
    """A link to a socket stands in for a managed service's host name."""
    at_once = ("--repl-diskless-sync-delay", "0")
    with RedisServer(*at_once, tcp=True) as old, RedisServer(*at_once, tcp=True) as new:
        new.call("REPLICAOF", "127.0.0.1", old.port)
        (name := old.folder / "primary.sock").symlink_to(old.socket)
        with Client(f"unix://{name}", queue) as client:
            start_worker(redis_url=f"unix://{name}")
            traffic = Traffic(client, tokens=50)
            replicated(old)
            old.call("FAILOVER")
            wait_for(lambda: new.call("ROLE")[0] == b"master")
            (old.folder / "next.sock").symlink_to(new.socket)
            (old.folder / "next.sock").replace(name)
            traffic.check()


def test_a_primary_that_wants_a_replica_is_an_outage(server, queue):
    server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    with Client(server.url, queue, reconnect_s=0) as client:
        with pytest.raises(ServerUnavailable, match="not taking calls: NOREPLICAS"):
            client.submit("go")
        assert client.status().waiting == 0


def test_a_full_server_refuses_new_jobs_and_lets_the_rest_end(bare, client, start_worker):
    start_worker(max_batch=4)
    traffic = Traffic(client, tokens=50)
    waiting = client.submit("go", max_tokens=2)
    bare.config_set("maxmemory", 1)

    with pytest.raises(Overloaded, match="maxmemory"):
        client.submit("go")
    with pytest.raises(redis.OutOfMemoryError):
        bare.set("anything", 1)
    traffic.check()
    assert check_stream(waiting).text == "ab"
    waiting.forget()


@pytest.mark.parametrize("cut", ["before", "after"])
def test_a_connection_cut_at_any_call_changes_nothing(
    server, bare, client, queue, start_worker, cut
):
    with LossyProxy(server.socket) as proxy:
        worker = start_worker(redis_url=proxy.url, lease_s=600)
        mate = stalled(client)
        for count, (name, (request_has, reply_has)) in enumerate(CALLS.items(), 1):
            if cut == "before":
                proxy.lose_request(request_has=request_has)
            else:
                proxy.lose_reply(request_has=request_has, reply_has=reply_has)
            job = client.submit("slow", rid=f"the-job-{name}", max_tokens=5, notify=name)
            wait_for(lambda count=count: len(worker.logged("job ended")) == count)

            assert proxy.losses == count, name
            assert (check_stream(job).text, job.info().attempt) == (letters(5), 1)
            assert len(read_events(bare, queue, job.id)) == 7
            assert bare.xlen(key(queue, f"done:{name}")) == 1
        mate.abort()
        assert (check_stream(mate).text, mate.info().attempt) == (letters(STALL_AFTER), 1)


@pytest.mark.parametrize("cut", [LossyProxy.lose_request, LossyProxy.lose_reply])
def test_a_submit_whose_connection_is_cut_queues_one_job(server, bare, queue, cut):
    with LossyProxy(server.socket) as proxy, Client(proxy.url, queue) as client:
        client.status()
        cut(proxy, request_has=b"sampling_params")
        client.submit("go")

    assert proxy.losses == 1
    assert bare.xlen(key(queue, "commands")) == 1
