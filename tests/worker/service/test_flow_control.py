"""A slow link, a frozen server or a long stream costs a bounded amount, and harms no other job."""

import signal

import pytest

from denoised.client import Client, Snapshot
from denoised.protocol.commands import Generate
from denoised.worker.config.options import EngineOptions
from denoised.worker.messages import AbortJob, Ack, Load, StepReport
from denoised.worker.service.engine_client import engine_child
from denoised.worker.text.input_processor import InputProcessor
from tests.support.bare import add, generate, key
from tests.support.checks import check_stream, stalled
from tests.support.proxy import LossyProxy
from tests.support.scrape import Port
from tests.support.scripted import letters
from tests.support.server import RedisServer
from tests.support.tiny_models import build_chat_model
from tests.support.waiting import wait_for

ENDLESS = {"stream_mode": "denoise", "max_tokens": 4000}


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(server):
    return server.url


@pytest.fixture
def link(server):
    with LossyProxy(server.socket) as link:
        yield link


def impatient(link):
    return f"{link.url}?socket_timeout=1"


def tokens_of(jobs):
    return [job.info().final_tokens for job in jobs]


def abort_and_check(jobs):
    for job in jobs:
        job.abort()
    for job in jobs:
        reply = check_stream(job)
        assert (reply.finish_reason, reply.text) == ("aborted", letters(len(reply.token_ids)))


@pytest.mark.slow
def test_streams_go_on_over_a_link_that_was_cut_and_is_now_slow(client, link, start_worker):
    worker = start_worker(redis_url=impatient(link), max_batch=64)
    jobs = [client.submit("slow", **ENDLESS) for _ in range(64)]
    wait_for(lambda: min(tokens_of(jobs)) > 20)
    with link.dropping():
        wait_for(lambda: worker.logged("server is down; retrying"))
        link.bytes_per_s = 500_000
    before = tokens_of(jobs)
    wait_for(
        lambda: all(now > then + 200 for now, then in zip(tokens_of(jobs), before, strict=True))
    )
    abort_and_check(jobs)


def test_a_worker_that_cannot_publish_loses_its_jobs_and_takes_no_more(client, link, start_worker):
    """Its heartbeats are small, and so still land."""
    crippled = start_worker(redis_url=link.url, lease_s=2, name="crippled")
    jobs = [client.submit("slow", **ENDLESS) for _ in range(16)]
    wait_for(lambda: min(tokens_of(jobs)) > 150)
    link.max_request_bytes = 4000
    start_worker(lease_s=2, name="healthy")
    wait_for(lambda: {job.info().worker for job in jobs} == {"healthy"})
    later = [client.submit("go", max_tokens=5) for _ in range(8)]
    assert {job.result(60).worker for job in later} == {"healthy"}
    assert {worker.name for worker in client.status().workers} == {"crippled", "healthy"}
    assert len(crippled.logged("job started")) == len(jobs)

    link.max_request_bytes = None
    wait_for(lambda: client.submit("go", max_tokens=5).result(60).worker == "crippled")
    abort_and_check(jobs)


def test_the_engine_waits_for_a_frozen_server(server, client, start_worker):
    worker = start_worker(max_batch=64, watchdog_s=1, metrics_port=0)
    port = Port(worker)
    jobs = [client.submit("go", **ENDLESS) for _ in range(64)]
    wait_for(lambda: min(tokens_of(jobs)) > 0)
    server.signal(signal.SIGSTOP)
    try:
        before = port.value("output_tokens_total")
        wait_for(lambda: worker.logged("server is down; retrying"))
        made = port.value("output_tokens_total")
    finally:
        server.signal(signal.SIGCONT)
    assert made - before < 3 * 2**20 / 70  # a delta has over 70 bytes, and 2.5 MiB may wait
    wait_for(lambda: sum(tokens_of(jobs)) > made)
    abort_and_check(jobs)
    assert {job.info().attempt for job in jobs} == {1}  # waiting is no matter for the watchdog


async def test_the_engine_is_at_most_two_steps_ahead_of_the_service(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    async with engine_child("tests.support.scripted") as engine:
        card = await engine.load(Load(EngineOptions(model="scripted"), "error", "json", "w"))
        command = Generate.model_validate(generate("job", max_tokens=4000))
        request = InputProcessor(card, "w").open(command, key="job", arrived_s=0).request
        engine.send(request)
        reports: list[StepReport] = [await engine.report(), await engine.report()]
        # The engine has had time for thousands of steps when another process has started.
        async with engine_child("tests.support.scripted") as other:
            await other.load(Load(EngineOptions(model="scripted"), "error", "json", "w"))
        engine.send(AbortJob("job"))
        engine.send(Ack())
        reports.append(await engine.report())
    assert [report.updates[0].nfe for report in reports] == [1, 2, 2]
    assert reports[-1].updates[0].ending.reason == "aborted"


@pytest.mark.slow
def test_a_long_stream_has_every_step_at_first_and_then_grows_in_proportion(
    bare, client, queue, start_worker, tmp_path
):
    start_worker(build_chat_model(tmp_path), max_snapshots=10_000)
    options = {"stream_mode": "denoise", "ignore_eos": True, "seed": 0, "block_size": 1}
    short, long = (client.submit("The", max_tokens=count, **options) for count in (500, 5000))
    reply = check_stream(long)
    drafts = [event for event in long.events() if isinstance(event, Snapshot)]
    early = [draft.nfe for draft in drafts if draft.final_count <= 1024]
    assert early == list(range(early[0], early[-1] + 1))
    assert (drafts[0].final_count, drafts[len(early) - 1].final_count) == (1, 1024)
    assert drafts[-1].token_ids == reply.token_ids

    def stored_bytes(job):
        return sum(len(entry[b"data"]) for _, entry in bare.xrange(key(queue, f"reply:{job.id}")))

    assert stored_bytes(long) <= 12 * stored_bytes(short)


@pytest.mark.parametrize("worker_comes", ["first", pytest.param("last", marks=pytest.mark.slow)])
def test_small_jobs_and_aborts_pass_a_large_command_on_a_slow_link(
    bare, client, link, queue, start_worker, worker_comes
):
    link.bytes_per_s = 1_000_000
    if worker_comes == "first":
        worker = start_worker(redis_url=impatient(link))
    large = client.submit("go " * 2_300_000, truncate_prompt_tokens=10, max_tokens=5)
    if worker_comes == "last":
        worker = start_worker(redis_url=impatient(link))
    assert client.submit("go", max_tokens=5).result(60).text == letters(5)
    assert bare.xlen(key(queue, "commands")) == 1  # the large one is still on its way
    large.abort()
    reply = large.result(60)
    assert (reply.finish_reason, reply.token_ids) == ("aborted", [])
    assert not worker.logged("server is down; retrying")


def test_a_command_that_takes_longer_than_a_lease_to_arrive_runs(client, link, start_worker):
    link.bytes_per_s = 200_000
    start_worker(redis_url=impatient(link), lease_s=1)
    job = client.submit("go " * 200_000, truncate_prompt_tokens=10, max_tokens=5)
    assert (job.result(60).text, job.info().attempt) == (letters(5), 1)


def test_long_commands_on_their_way_hold_up_no_grammar_and_stop_at_an_abort(
    bare, client, link, queue, start_worker
):
    worker = start_worker(redis_url=link.url, max_batch=8)
    first = [stalled(client) for _ in range(8)]
    large = [client.submit("go " * 2_000_000, truncate_prompt_tokens=10) for _ in range(4)]
    wait_for(lambda: not bare.xlen(key(queue, "commands")))
    link.bytes_per_s = 100_000  # so that they would take four minutes
    abort_and_check(first)
    wait_for(lambda: {job.info().state for job in large} == {"running"})
    small = client.submit("go", max_tokens=2, structured_outputs={"regex": "[a-z]+"})
    assert small.result(30).text == "ab"
    for job in large:
        job.abort()
    assert {job.result(30).finish_reason for job in large} == {"aborted"}
    assert client.submit("go " * 20_000, truncate_prompt_tokens=10, max_tokens=2).result(30).text
    assert not worker.logged("job hit a bug")


@pytest.mark.slow
def test_a_shutdown_does_not_pass_a_large_command(bare, client, link, queue, start_worker):
    link.bytes_per_s = 200_000
    worker = start_worker(redis_url=link.url)
    large = client.submit("go " * 200_000, truncate_prompt_tokens=10, max_tokens=5)
    add(bare, queue, {"type": "shutdown"})
    after = client.submit("go", max_tokens=5)
    assert worker.wait() == 0
    assert (large.result(60).text, after.info().state) == (letters(5), "queued")


@pytest.mark.slow
def test_a_client_sends_a_large_command_over_a_slow_link(link, queue):
    link.bytes_per_s = 400_000
    with Client(impatient(link), queue, key_prefix="denoised", reconnect_s=0) as client:
        assert client.submit("go " * 400_000).info().state == "queued"
