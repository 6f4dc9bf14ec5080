"""Workers of several ranks on a real queue: their tokens, their sockets, and losing a rank."""

import signal
import time

import psutil
import pytest

from tests.support import cores, golden, in_4_bits
from tests.support.checks import check_stream
from tests.support.tiny_models import build_chat_model
from tests.support.waiting import wait_for
from tests.support.workers import has_ended

slow = pytest.mark.slow
JOB = {"max_tokens": 400, "temperature": 1, "seed": 7, "ignore_eos": True}
THREE_HEADS = {"llada", "llada_moe"}
MATRIX = [(f, n) for f in golden.MODELS for n in (2, 4) if n == 2 or f not in THREE_HEADS]


def ranks_of(worker):
    pids = worker.logged("ranks started")[-1]["pids"]
    return [psutil.Process(pids[0]).parent(), *map(psutil.Process, pids)]


@slow
@pytest.mark.parametrize(("family", "size"), MATRIX)
def test_golden_cases_come_back_through_the_queue(family, size, start_worker, client):
    cases = golden.cases(family)
    jobs = [client.submit(case.prompt, **case.params) for case in cases]
    worker = start_worker(**golden.options(family), tensor_parallel=size)
    assert len(ranks_of(worker)) == size
    assert [job.result(timeout=120).token_ids for job in jobs] == [case.tokens for case in cases]


@slow
def test_diffusion_gemma_in_4_bits_gives_one_ranks_tokens(start_worker, client):
    folder, params = in_4_bits.FOLDER / "gemma_ct_int4", JOB | {"max_tokens": 24}
    job = client.submit(prompt := list(range(10, 40)), **params)
    start_worker(folder, dtype="float32", tensor_parallel=4)
    assert job.result(120).token_ids == cores.run_one(cores.load(folder), prompt, **params).tokens


@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (1, signal.SIGKILL, "Rank 1 was killed"),
        pytest.param(1, signal.SIGSTOP, "Rank 1 has been frozen for 4 s", marks=slow),
        pytest.param(0, signal.SIGSTOP, "Rank 0 has been frozen for 4 s", marks=slow),
        pytest.param(0, signal.SIGKILL, "The engine was killed", marks=slow),
    ],
)
def test_losing_a_rank_ends_the_group_and_a_lone_worker_goes_on_with_its_stream(
    rank, number, cause, start_worker, client, tmp_path
):
    model, settings = build_chat_model(tmp_path / "model"), {"dtype": "float32", "wait": False}
    group = start_worker(model, name="group", tensor_parallel=2, rank_timeout_s=4, **settings)
    lone = start_worker(model, name="lone", **settings)
    lone.wait_until_ready()
    lone.signal(signal.SIGSTOP)
    group.wait_until_ready()
    ranks, job = ranks_of(group), client.submit("The sky", **JOB)
    wait_for(lambda: job.info().final_tokens)
    ranks[rank].send_signal(number)
    lone.signal(signal.SIGCONT)

    assert group.wait() == 1 and cause in group.output
    wait_for(lambda: all(map(has_ended, ranks)), 5)
    reply = check_stream(job)
    assert (job.info().attempt, reply.worker) == (2, "lone")
    assert reply.token_ids == client.submit("The sky", **JOB).result().token_ids


@slow
def test_an_idle_group_rests_and_survives_a_pause_and_dies_with_its_service(start_worker, client):
    worker = start_worker(**golden.options("sdar"), tensor_parallel=2, rank_timeout_s=3)
    ranks, case = ranks_of(worker), golden.cases("sdar")[0]
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(4)
    assert all(sum(r.cpu_times()[:2]) - t < 0.4 for r, t in zip(ranks, before, strict=True))
    for rank in ranks:  # as Ctrl-Z or a paused machine does
        rank.suspend()
    time.sleep(4)
    for rank in ranks:
        rank.resume()
    assert client.submit(case.prompt, **case.params).result(60).token_ids == case.tokens

    for rank in ranks:  # so that none can see its channel close
        rank.suspend()
    worker.signal(signal.SIGKILL)
    wait_for(lambda: all(map(has_ended, ranks)), 5)


@slow
def test_a_supervisor_restarts_a_group_that_lost_a_rank_while_idle(start_worker, client):
    supervisor = start_worker(**golden.options("sdar"), tensor_parallel=2, workers=1)
    ranks, case = ranks_of(supervisor), golden.cases("sdar")[0]
    ranks[1].kill()
    wait_for(lambda: len(supervisor.logged("worker ready")) == 2, 120)
    assert all(map(has_ended, ranks))
    assert client.submit(case.prompt, **case.params).result(60).token_ids == case.tokens
    ranks = ranks_of(supervisor)
    supervisor.signal(signal.SIGTERM)
    assert supervisor.wait() == 0
    wait_for(lambda: all(map(has_ended, ranks)), 5)
