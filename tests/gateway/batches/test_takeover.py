"""Batches while gateways, workers and storage come and go, and under a tenant's limits."""

import asyncio
import signal
from collections import Counter

import openai
import pytest

from denoised.protocol.codec import decode_command
from denoised.store.keys import Keys
from denoised.store.tenants import TenantStore
from tests.gateway.batches.sdk import ended, errors, prompts, reached, start, texts, upload
from tests.gateway.responses.sdk import connect
from tests.gateway.web import COMPLETIONS, gauges
from tests.support.gateways import Site
from tests.support.server import RedisServer, default_program
from tests.support.tenants import Operator, Receiver
from tests.support.topologies import cluster
from tests.support.waiting import wait_for


def set_limits(site, **changes):
    async def update():
        store = TenantStore(site.redis_url, Keys(site.key_prefix, "default"))
        await store.update("default", changes)
        await store.close()

    asyncio.run(update())


def answered(count):
    return [(n, "abcde") for n in range(count)]


def finished(*workers):
    """The id of every job that these workers have finished."""
    return [line["rid"] for worker in workers for line in worker.logged("job ended")]


def test_a_batch_outlives_its_gateway_and_is_left_by_one_that_lacks_its_files(site, tmp_path):
    first = site.gateway(batch_lease_s=0.5)
    stranger = site.gateway(batch_lease_s=0.5, files_url=tmp_path / "elsewhere")
    stalling = site.worker(drain_s=0)
    with connect(first) as sdk, connect(stranger) as far:
        source = upload(sdk, prompts(*["a"] * 20, "wait", *["b"] * 20)).id
        made = far.batches.create(
            input_file_id=source, endpoint=COMPLETIONS, completion_window="24h"
        )
        reached(far, made, 20)
        first.kill()
        with pytest.raises(openai.InternalServerError, match="cannot reach") as refused:
            far.files.content(source)
        assert refused.value.status_code == 503 and "elsewhere" not in refused.value.message

        heir = site.gateway(batch_lease_s=0.5)
        stalling.signal(signal.SIGTERM)
        going = site.worker(revision="go")
        batch = ended(far, made)
    with connect(heir) as sdk:
        assert (batch.status, texts(sdk, batch)) == ("completed", answered(41))
    assert batch.usage.output_tokens == 5 * 41
    assert len(ran := finished(stalling, going)) == len(set(ran)) == 41
    assert stranger.logged("batch left to another gateway") and not stranger.logged("batch taken")
    assert not (tmp_path / "elsewhere").exists()


def test_a_batch_waits_for_workers_in_the_low_lane_and_within_its_tenant_s_limits(site, bare):
    gateway, worker = site.gateway(files_url="memory://files"), site.worker(wait=False)
    waiting = 'denoised_queue_waiting{queue="default"}'
    worker.wait_until_ready()
    worker.signal(signal.SIGTERM)
    worker.wait()
    set_limits(site, max_waiting=6)
    with connect(gateway) as sdk:
        batches = [start(sdk, prompts(*["a"] * 4, service_tier="priority"))]
        wait_for(lambda: gauges(gateway)[waiting] == 3)
        sdk.responses.create(input="There is room for me.", background=True)
        batches += [start(sdk, prompts(*["a"] * 4)) for _ in range(2)]
        wait_for(lambda: gauges(gateway)[waiting] == 6)
        keyed = {"background": True, "extra_headers": {"Idempotency-Key": "k"}}
        with pytest.raises(openai.RateLimitError):
            sdk.responses.create(input="There is none for me.", **keyed)
        commands = bare.xrange(Keys(site.key_prefix, "default").commands)
        sent = [decode_command(fields[b"data"]) for _, fields in commands]
        assert {one.priority for one in sent if one.rid.startswith("batch-")} == {-1}

        site.worker()
        for batch in [ended(sdk, made) for made in batches]:
            assert (texts(sdk, batch), batch.error_file_id) == (answered(4), None)
        sdk.responses.create(input="The refusal has left my key free.", **keyed)

        set_limits(site, models=["another"])
        assert ended(sdk, start(sdk, prompts("a"))).errors.data[0].code == "forbidden"


@pytest.mark.slow
def test_a_batch_that_keeps_hitting_a_bug_fails_and_keeps_its_results(site):
    gateway = site.gateway(module="tests.gateway.batches.buggy", batch_lease_s=0.5, grpc=False)
    site.worker()
    with connect(gateway) as sdk:
        made = [
            start(sdk, prompts(*lines), metadata={method: str(times)})
            for method, times, lines in (
                ("_commit", 2, "aaaa"),
                ("_commit", 99, ("a", "a", "a", "wait")),
                ("_validate", 99, "a"),
                ("_assemble", 99, "a"),
            )
        ]
        recovered, *failed = [ended(sdk, one) for one in made]
        assert (recovered.status, texts(sdk, recovered)) == ("completed", answered(4))
        for batch in failed:
            (fault,) = batch.errors.data
            assert (batch.status, fault.code) == ("failed", "server_error")
            assert "unexpected error" in fault.message and "private" not in fault.message
        assert texts(sdk, failed[0]) == answered(2)
    wait_for(lambda: not site.client().status().running)
    tries = Counter(line["batch"] for line in gateway.logged("batch left to another gateway"))
    assert [tries[one.id] for one in made] == [2, 3, 3, 6]


@pytest.mark.slow
def test_a_batch_counts_to_its_tenant_waits_for_its_tokens_and_is_announced(
    site, tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "*")
    operator, hook = Operator.of(site, tmp_path), site.enter_context(Receiver())
    keys, secret = [operator.key("acme") for _ in range(2)], operator.webhook(hook.url, "acme")
    operator.output("tenants", "set", "acme", "--tokens-per-minute", 6000)
    gateway = site.gateway()
    site.worker()
    with connect(gateway, keys[0]) as sdk, connect(gateway, keys[1]) as colleague:
        made = start(sdk, prompts(*["a"] * 64, max_tokens=99))
        batch = ended(colleague, made)
        assert (batch.request_counts.completed, batch.error_file_id) == (64, None)
        assert batch.completed_at - batch.created_at >= 2  # for the 400 tokens past the limit
        ((body, headers),) = wait_for(lambda: hook.about(made.id))
        assert sdk.webhooks.unwrap(body, headers, secret=secret).type == "batch.completed"
    (used,) = site.client().usage()
    assert (used.tenant, used.prompt_tokens, used.completion_tokens) == ("acme", 64, 64 * 99)


@pytest.mark.slow
def test_a_tenant_s_open_batches_are_limited_and_listed_across_pages(site, tmp_path):
    with connect(site.gateway()) as sdk:
        source = upload(sdk, prompts("a")).id
        (tmp_path / "data/files" / source).unlink()  # so that they stay open
        asked = {"input_file_id": source, "endpoint": COMPLETIONS, "completion_window": "24h"}
        ids = [sdk.batches.create(**asked).id for _ in range(256)]
        asked["extra_headers"] = {"Idempotency-Key": "k"}  # which the refusal must leave free
        with pytest.raises(openai.RateLimitError, match="256 open batches"):
            sdk.batches.create(**asked, metadata={"another": "body"})
        ended(sdk, sdk.batches.cancel(ids[-1]))
        ids.append(sdk.batches.create(**asked).id)
        assert [batch.id for batch in sdk.batches.list(limit=100)] == ids[::-1]


@pytest.mark.slow
def test_other_tenants_batches_leave_room_for_a_newcomer_s(site):
    keys = [f"key{number}" for number in range(9)]
    gateway = site.gateway(api_key=keys, grpc=False)
    site.worker()
    for key in keys[:8]:
        with connect(gateway, key) as sdk:
            asked = {"endpoint": COMPLETIONS, "completion_window": "24h"}
            source = upload(sdk, prompts("wait")).id
            for _ in range(8):
                sdk.batches.create(input_file_id=source, **asked)
    with connect(gateway, keys[8]) as sdk:
        made = start(sdk, prompts("a"))
        wait_for(lambda: sdk.batches.retrieve(made.id).in_progress_at)


@pytest.mark.slow
def test_kills_and_freezes_at_any_moment_lose_no_row_and_repeat_none(site):
    count, worker = 700, site.worker(max_batch=4)
    watcher = site.gateway(files_url="memory://nothing")
    gateways = [site.gateway(batch_lease_s=0.5) for _ in range(5)]
    with connect(gateways[0]) as sdk:
        made = start(sdk, prompts(*["slow"] * count, max_tokens=2))

    def holder():
        taken = [
            (line["timestamp"], n)
            for n, one in enumerate(gateways)
            for line in one.logged("batch taken")
        ]
        return gateways[max(taken)[1]]

    with connect(watcher) as sdk:
        for turn, number in enumerate(
            [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGKILL]
        ):
            reached(sdk, made, 100 * turn + 1)
            (victim := holder()).process.send_signal(number)
            wait_for(lambda victim=victim: holder() is not victim)
            reached(sdk, made, sdk.batches.retrieve(made.id).request_counts.completed + 1)
            victim.process.send_signal(signal.SIGCONT)
        batch = ended(sdk, made)
    with connect(holder()) as sdk:
        assert texts(sdk, batch) == [(n, "ab") for n in range(count)]
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (count, 2 * count)
    assert len(finished(worker)) == count


@pytest.mark.slow
def test_a_batch_goes_on_when_its_storage_and_redis_come_back(tmp_path):
    with RedisServer("--appendonly", "yes") as server, Site(server.url, tmp_path) as site:
        gateway, worker = site.gateway(batch_lease_s=0.5), site.worker(drain_s=0)
        folder, away = tmp_path / "data/files", tmp_path / "away"
        with connect(gateway) as sdk:
            made, doomed = (start(sdk, prompts("a", "wait", "b")) for _ in range(2))
            reached(sdk, made, 1)
            reached(sdk, doomed, 1)
            server.kill()
            server.start()
            folder.rename(away)
            worker.signal(signal.SIGTERM)
            site.worker(revision="go")
            wait_for(lambda: len(gateway.logged("batch left to another gateway")) >= 2)
            assert not folder.exists()
            (part,) = (away / doomed.id).iterdir()
            part.write_bytes(part.read_bytes()[:-9])
            away.rename(folder)
            assert texts(sdk, ended(sdk, made)) == answered(3)
            assert "damaged" in ended(sdk, doomed).errors.data[0].message


@pytest.mark.slow
def test_a_batch_whose_files_no_gateway_has_can_still_end(site, tmp_path, bare):
    gateway = site.gateway(batch_lease_s=0.5)
    with connect(gateway) as sdk:
        source = upload(sdk, prompts("a")).id
        (tmp_path / "data/files" / source).unlink()
        asked = {"input_file_id": source, "endpoint": COMPLETIONS, "completion_window": "24h"}
        made = sdk.batches.create(**asked)
        sdk.batches.cancel(made.id)
        assert ended(sdk, made).status == "cancelled"

        never_served = ended(sdk, start(sdk, prompts("a", model="new")))
        assert "No worker has ever served" in never_served.errors.data[0].message

        site.worker()
        made = start(sdk, prompts("a", "wait"))
        reached(sdk, made, 1)
        (tmp_path / "data/files" / made.input_file_id).unlink()
        bare.hset(f"{site.key_prefix}:{{@shared}}:batch:{made.id}", "expires", 1)
        assert "could reach" in ended(sdk, made).errors.data[0].message


@pytest.mark.slow
def test_a_batch_runs_on_a_cluster_and_in_a_store_that_only_writes_whole_objects(tmp_path):
    with cluster(default_program()) as nodes, Site(nodes.url(*nodes.primaries), tmp_path) as site:
        gateway = site.gateway(
            module="tests.gateway.batches.object_store", files_url="whole://bucket"
        )
        with connect(gateway) as sdk:
            for shard in (0, 1):
                site.worker(queue=nodes.queue_on(shard), served_name=(model := f"m{shard}"))
                made = start(
                    sdk, prompts("a", "fail", model=model), extra_headers={"Idempotency-Key": model}
                )
                batch = ended(sdk, made)
                assert (texts(sdk, batch), errors(sdk, batch)) == (answered(1), [("1", "internal")])
    assert not gateway.logged("cannot use the stored files")
