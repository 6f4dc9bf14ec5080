"""Jobs through a Sentinel failover, and in a Cluster whose slots and primaries change."""

import json
import signal
import time
from contextlib import suppress

import pytest
import redis

from denoised.client import Client, RateLimited, ServerError, ServerUnavailable
from tests.store.test_acls import USERS
from tests.support.bare import key
from tests.support.checks import Traffic, check_stream, stalled
from tests.support.flavours import FLAVOURS, server_program
from tests.support.scripted import STALL_AFTER, letters
from tests.support.shell import InProcess
from tests.support.topologies import PASSWORD, SENTINEL_PASSWORD, cluster, replicated, sentinel_set
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def refusal(url, queue="default"):
    with Client(url, queue) as client, pytest.raises(ServerError) as failure:
        client.status()
    assert "hunter" not in str(failure.value)
    return str(failure.value)


def hand_over(job, worker, start_worker, **place):
    """What the new primary has of a job is enough for another worker to go on from."""
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    heir = start_worker(revision="go", **place)
    assert (check_stream(job).text, job.info().attempt) == (letters(10), 1)
    assert heir.logged("job started")[0]["resumed_after"] == STALL_AFTER
    assert "hunter" not in worker.output + heir.output


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_jobs_ride_out_the_death_of_a_primary_and_a_sentinel(flavour, queue, start_worker):
    with sentinel_set(server_program(flavour)) as servers, Client(servers.url, queue) as client:
        url = servers.url
        assert "Sentinel at 127" in refusal(url.replace(SENTINEL_PASSWORD, "hunter4"))
        assert "Redis at 127" in refusal(url.replace(PASSWORD, "hunter4"))
        assert "no primary named other" in refusal(url.replace("/jobs", "/other"))
        primary, sentinel = servers.primary.address, servers.sentinels[0].address
        assert "is no Sentinel" in refusal(
            f"redis+sentinel://{primary}/j?sentinel_password={PASSWORD}"
        )
        assert "redis+sentinel://" in refusal(f"redis://:{SENTINEL_PASSWORD}@{sentinel}")
        assert "not in a cluster" in refusal(f"redis+cluster://:{PASSWORD}@{primary}")

        place = {
            "redis_url": url.replace(f":{PASSWORD}@", "").partition("?")[0],
            "redis_password": PASSWORD,
            "sentinel_password": SENTINEL_PASSWORD,
        }
        worker = start_worker(lease_s=2, drain_s=0, **place)
        traffic, kept = Traffic(client), stalled(client)
        replicated(servers.primary)
        servers.sentinels[0].kill()
        servers.primary.kill()

        assert client.submit("go", max_tokens=2).result().text == "ab"
        traffic.check()
        assert client.queues() == [queue]
        hand_over(kept, worker, start_worker, **place)


def test_a_planned_failover_is_followed_while_the_old_primary_still_takes_writes(
    queue, start_worker
):
    with sentinel_set(server_program("default")) as servers, Client(servers.url, queue) as client:
        worker = start_worker(redis_url=servers.url, drain_s=0)
        kept = stalled(client)
        replicated(servers.primary)
        servers.sentinels[0].signal(signal.SIGSTOP)  # it accepts connections, and says nothing
        servers.sentinels[1].call("SENTINEL", "FAILOVER", "jobs")

        def worker_has_moved():
            with suppress(redis.ConnectionError):  # the promotion kills every connection to it
                return b"cmd=xreadgroup" in servers.replica.call("CLIENT", "LIST")

        wait_for(worker_has_moved)
        wait_for(
            lambda: client.status() and b"cmd=xr" not in servers.primary.call("CLIENT", "LIST")
        )
        assert servers.primary.call("ROLE")[0] == b"master"
        hand_over(kept, worker, start_worker, redis_url=servers.url)

        for sentinel in servers.sentinels:
            sentinel.kill()
        assert client.submit("slow", max_tokens=120).result().text == letters(120)


@pytest.mark.parametrize("flavour", ["default", *FLAVOURS])
def test_jobs_ride_out_a_slot_move_and_a_failover_in_a_cluster(flavour, start_worker):
    with cluster(server_program(flavour)) as servers:
        first, source, sink = servers.primaries
        names = [servers.queue_on(shard) for shard in range(3)]
        queue, url = names[1], servers.url(first)
        for name in names:
            with Client(url, name) as client:
                client.submit("go")
        assert "redis+cluster://" in refusal(url.replace("+cluster", ""), queue)

        # The worker knows only the node that will die.
        worker = start_worker(redis_url=servers.url(sink), queue=queue, lease_s=2, drain_s=0)
        with Client(url, queue) as client, Client(url, queue, reconnect_s=0) as hasty:
            assert client.queues() == sorted(names)
            traffic = Traffic(client)
            servers.begin_move(queue, source, sink)
            with pytest.raises(ServerUnavailable, match="moving the queue's slot"):
                hasty.submit("go")
            while servers.move_a_key(queue, source, sink):
                time.sleep(0.05)  # the worker keeps trying, with its keys in two places
            servers.end_move(queue, sink)
            traffic.check()
            assert hasty.submit("go", max_tokens=2).result().text == "ab"

            traffic, kept = Traffic(client), stalled(client)
            replicated(sink)
            sink.kill()
            traffic.check()
            assert client.queues() == sorted(names)
            hand_over(kept, worker, start_worker, redis_url=servers.url(sink, first), queue=queue)


def test_an_open_connection_stops_writing_to_the_old_primary_in_a_planned_failover(queue):
    with sentinel_set(server_program("default")) as servers, Client(servers.url, queue) as client:
        client.submit("before")
        replicated(servers.primary)
        servers.sentinels[1].call("SENTINEL", "FAILOVER", "jobs")
        time.sleep(3)  # docs/servers.md allows a second or two of lost writes
        client.submit("after")
        assert servers.replica.call("XLEN", key(queue, "commands")) == 2


def test_a_frozen_host_in_the_url_holds_up_no_client():
    """The socket's timeout is an hour, so waiting for that host would never end."""
    with sentinel_set(server_program("default")) as servers:
        servers.sentinels[0].signal(signal.SIGSTOP)
        with Client(f"{servers.url}&socket_timeout=3600") as client:
            assert client.status().waiting == 0
    with cluster(server_program("default")) as servers:
        servers.replica.signal(signal.SIGSTOP)
        url = servers.url(servers.replica, servers.primaries[0])
        with Client(f"{url}?socket_timeout=3600") as client:
            assert client.status().waiting == 0


def test_the_documented_acl_is_enough_in_a_cluster():
    with cluster(server_program("default")) as servers:
        for node in servers.primaries:
            node.call("ACL", "SETUSER", *USERS["producer"].split()[1:])
        url = f"redis+cluster://producer:PASSWORD@{servers.primaries[0].address}"
        with Client(url, "default") as client:
            assert client.submit("go").info().state == "queued"


def test_a_tenants_limits_and_usage_reach_every_shard(start_worker, tmp_path):
    with cluster(server_program("default")) as servers:
        url = servers.url(servers.primaries[0])
        shell = InProcess(tmp_path, DENOISED_REDIS_URL=url)
        *earlier, later = (servers.queue_on(shard) for shard in range(3))
        workers = [start_worker(redis_url=url, queue=name) for name in earlier]
        shell.output("tenants", "set", "t", "--tokens-per-minute", 10)
        workers.append(start_worker(redis_url=url, queue=later))
        for name in (*earlier, later):
            with Client(url, name) as client:
                client.submit("go", tenant="t", max_tokens=8).result()
                with pytest.raises(RateLimited):
                    client.submit("go", tenant="t", max_tokens=8)
        workers[-1].signal(signal.SIGTERM)
        assert workers[-1].wait() == 0
        shell.output("queues", "remove", later)
        rows = json.loads(shell.output("usage", "--json"))
        assert [row["completion_tokens"] for row in rows] == [8] * 3
