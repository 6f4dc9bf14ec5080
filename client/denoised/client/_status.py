"""Read a queue's status, and find in it why a wait is long."""

from denoised.client._link import Link
from denoised.client._views import JobInfo, QueueStatus
from denoised.protocol.status import ModelInfo, WorkerInfo


async def read_status(link: Link, deadline: float) -> QueueStatus:
    waiting, running, dead, oldest_ms, card, records = await link.run("status", deadline)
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
