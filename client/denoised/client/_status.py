"""Read a queue's status, and find in it why a wait is long."""

from typing import Any

from denoised.client._link import Link
from denoised.client._views import JobInfo, QueueStatus
from denoised.protocol.status import ModelInfo, WorkerInfo


class Census:
    """How far the unread commands have been counted, so that none is looked at twice."""

    def __init__(self) -> None:
        self._counted: list[Any] | None = None

    async def read_status(self, link: Link) -> QueueStatus:
        """Exact for any backlog while no worker is alive. A live one soon takes all of it in."""
        while True:
            reply = await link.run("status", census=self._counted)
            workers, census, complete = reply[5:8]
            self._counted = None if workers else census
            if workers or complete:
                return _status(link, reply)


async def read_status(link: Link, deadline: float) -> QueueStatus:
    """In one call, which may take some unread aborts for jobs."""
    return _status(link, await link.run("status", deadline))


def _status(link: Link, reply: list[Any]) -> QueueStatus:
    waiting, running, dead, oldest_ms, card, records, *_ = reply
    workers = [WorkerInfo.model_validate_json(record) for record in records]
    return QueueStatus(
        queue=link.keys.queue,
        waiting=waiting,
        running=running,
        dead=dead,
        oldest_wait_s=oldest_ms / 1000,
        tokens_per_s=sum(worker.tokens_per_s for worker in workers),
        workers=sorted(workers, key=lambda worker: worker.name),
        model=ModelInfo.model_validate_json(card) if card else None,
    )


def likely_cause(status: QueueStatus, job: JobInfo | None = None) -> str:
    queue = f"queue {status.queue}"
    if not status.workers:
        absence = f"is alive on {queue}" if status.model else f"has joined {queue}"
        return f"no worker {absence}. Start one with `denoised worker`, or check the queue's name."
    if job is None:
        return f"{queue} has {status.waiting} jobs waiting and {status.running} running."
    if job.state == "running":
        return f"it is running on {job.worker}, with {job.final_tokens} tokens published."
    if job.state == "queued":
        return (
            f"it is waiting behind {job.ahead} jobs in {queue}, and {status.running} are running."
        )
    return f"no worker of {queue} has seen such a job yet."
