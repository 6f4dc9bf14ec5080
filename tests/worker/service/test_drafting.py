"""Nemotron and a drafter behind a real queue, with the default flags."""

from itertools import groupby

import pytest

from denoised.worker.messages import Progress, StepReport
from denoised.worker.service.telemetry.metrics import Meter
from tests.support import golden
from tests.support.folders import copy_of
from tests.support.scrape import Port
from tests.support.waiting import wait_for


def expected_rounds(case):
    """The tokens that each round adds to the reply, after the first token."""
    left, sizes = len(case.tokens) - 1, []
    for each in case.rounds:
        if size := min(each["accepted"] + 1, left - sum(sizes)):
            sizes.append(size)
    return sizes


@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        ("dflash", True),
        pytest.param("nemotron", True, marks=pytest.mark.slow),
        pytest.param("nemotron", False, marks=pytest.mark.slow),
    ],
)
def test_golden_rounds_come_back_and_are_counted(model, adapter, start_worker, client, tmp_path):
    cases = golden.cases(model, drafting_adapter=adapter)
    jobs = [client.submit(case.prompt, logprobs=0, **case.params) for case in cases]
    options = golden.options(model) | ({} if adapter else {"model": copy_of(model, tmp_path)})
    port = Port(start_worker(**options, metrics_port=0, lease_s=3))
    replies = [job.result(timeout=120) for job in jobs]
    for reply, case in zip(replies, cases, strict=True):
        assert (reply.token_ids, reply.warnings) == (case.tokens, [])
        assert reply.nfe <= case.passes
        by_pass = [len(list(run)) for _, run in groupby(token.step for token in reply.logprobs)]
        assert not case.rounds or by_pass[1:] == expected_rounds(case)

    tokens, passes = sum(len(r.token_ids) for r in replies), sum(r.nfe for r in replies)
    assert (port.value("output_tokens_total"), port.value("job_passes_total")) == (tokens, passes)
    guesses = hits = 0
    for case in cases:
        room = case.params["max_tokens"] - 2
        for each in case.rounds:
            guesses += max(0, min(len(each["draft"]), room))
            hits += max(0, min(each["accepted"], room))
            room -= each["accepted"] + 1
    counts = [port.value(f"{kind}draft_tokens_total") for kind in ("", "accepted_")]
    assert counts == [guesses, hits]
    wait_for(lambda: client.status().workers[0].tokens_per_pass > 0)


def test_the_status_divides_tokens_by_each_jobs_passes_of_the_model():
    meter = Meter(max_batch=4)
    assert meter.sample()[2] == 0
    meter.add(StepReport([], jobs=2, drafter=True))
    meter.add(StepReport([Progress("a", [1] * 6, 1), Progress("b", [1], 1)], jobs=2))
    assert meter.sample()[2] == 3.5
