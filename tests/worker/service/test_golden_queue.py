"""Every golden case, through a real server and a real worker."""

import pytest

from tests.support import golden

# Each family needs a worker of its own. These cover every strategy of the mask families.
QUICK = ("llada", "dream", "llada2_1", "llada2_2", "fast_dllm_v2")
FAMILIES = [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in golden.FAMILIES]


@pytest.mark.parametrize("family", FAMILIES)
def test_golden_cases_come_back_through_the_queue(family, start_worker, client):
    cases = golden.cases(family)
    jobs = [client.submit(case.prompt, return_settings=True, **case.params) for case in cases]
    start_worker(**golden.options(family))
    replies = [job.result(timeout=120) for job in jobs]
    assert [reply.token_ids for reply in replies] == [case.tokens for case in cases]
    for reply, case in zip(replies, cases, strict=True):
        whole = len(case.tokens) == case.params["max_tokens"]
        assert reply.finish_reason == ("max_new_tokens_reached" if whole else "eos_token_generated")
        assert reply.nfe <= case.passes
        assert reply.warnings == []
    again = [client.submit(c.prompt, **r.settings) for c, r in zip(cases, replies, strict=True)]
    assert [job.result(timeout=120).token_ids for job in again] == [case.tokens for case in cases]
