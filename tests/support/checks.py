"""Steps that many tests of the queue share."""

from typing import Any

from denoised.client import Client, Delta, Job, Reply
from tests.support.scripted import STALL_AFTER
from tests.support.waiting import wait_for


def stalled(client: Client, **options: Any) -> Job:
    """Submit a job to scripted workers, and wait until it stands still in mid-stream."""
    job = client.submit("wait", **{"max_tokens": 10} | options)
    wait_for(lambda: job.info().final_tokens == STALL_AFTER)
    return job


def check_stream(job: Job) -> Reply:
    """The job's reply, if its stream was opened once and its deltas add up to that reply."""
    *events, reply = job.events(timeout=60)
    assert isinstance(reply, Reply), reply
    deltas = [event for event in events if isinstance(event, Delta)]
    assert [delta.usage is not None for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    assert "".join(delta.text for delta in deltas) == reply.text
    assert [token for delta in deltas for token in delta.token_ids] == reply.token_ids
    return reply
