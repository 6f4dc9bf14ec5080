"""What the client reports about jobs and queues, and how it explains a long wait."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from typing import Literal

from pydantic import BaseModel, ConfigDict

from denoised.client._errors import NoAnswer
from denoised.client.connection import NEAR_EVICTION, Connection, Deadline
from denoised.protocol.commands import DEFAULT_TENANT, Lane
from denoised.protocol.status import NO_PERSISTENCE, ModelInfo, WorkerInfo
from denoised.store.types import Awaited, JobState, OpenState, QueueState

_WAITING_FOR_MEMORY = (
    "The next job waits until others end, since the events of all could reach Redis's "
    "maxmemory, where it would evict replies. Give it more memory, or use noeviction."
)

HELD_BACK: dict[Awaited | None, str] = {
    "max_running": "its tenant has as many running jobs as it may, the limit (max_running).",
    "paused": "its tenant is paused (max_running is 0), until an operator raises that limit.",
}
_AWAITED: dict[Awaited | None, str] = {
    **HELD_BACK,
    "suitable_worker": "it waits for a worker that has its adapter, context or weights.",
    "takeover": "it has lost its worker, and waits for another to take it over.",
    "ending": "it will not run, and waits for a worker to write its ending.",
}


class _View(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class JobInfo(_View):
    """A job's state and progress."""

    id: str
    state: JobState
    ahead: int  # jobs before it, while it is queued
    final_tokens: int  # published so far; without deltas they all come at the end
    attempt: int  # 0 until it starts, then 1 plus the workers it has lost
    worker: str | None
    tenant: str | None  # None while the job is unknown
    lane: Lane | None
    waits_for: Awaited | None  # why no worker is running it
    last_progress_s: float | None  # since its last event, if it has had one


class OpenJob(_View):
    """A queued or running job, as `Client.jobs` lists it."""

    id: str
    state: OpenState
    user: str | None
    age_s: float  # since its command was added
    attempt: int
    worker: str | None
    tenant: str


class DeadLetter(_View):
    """A job that lost too many workers or its weights, or a command that was refused."""

    id: str
    rid: str | None
    user: str | None
    reason: str
    time_s: float  # Unix time


class Ended(_View):
    """One entry of a feed of endings."""

    rid: str
    status: Literal["finished", "failed", "aborted"]
    user: str | None
    cursor: str
    tenant: str = DEFAULT_TENANT
    # These are None only in an entry that the first release wrote.
    reason: str | None = None  # the finish reason, or the error's code
    model: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class UsageTotal(_View):
    """One tenant's jobs on one model that ended on one day (UTC), and their tokens."""

    day: date
    tenant: str
    model: str
    queue: str
    finished: int
    failed: int
    aborted: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt tokens


class QueueStatus(_View):
    """A queue's backlog, workers and model."""

    queue: str
    waiting: int
    held_back: int = 0  # by a tenant's `max_running`, and not counted in `waiting`
    running: int
    dead: int
    oldest_wait_s: float
    tokens_per_s: float
    workers: list[WorkerInfo]
    model: ModelInfo | None  # None until a worker has joined
    warnings: list[str] = []  # about Redis, and about workers that differ


def queue_status(queue: str, state: QueueState) -> QueueStatus:
    workers = sorted(map(WorkerInfo.model_validate_json, state.workers), key=lambda one: one.name)
    model = ModelInfo.model_validate_json(state.model) if state.model else None
    about_redis = {
        NEAR_EVICTION: state.near_eviction,
        _WAITING_FOR_MEMORY: state.waits_for_memory,
        NO_PERSISTENCE: state.append_only is False,
    }
    return QueueStatus(
        queue=queue,
        waiting=state.waiting,
        held_back=state.held_back,
        running=state.running,
        dead=state.dead,
        oldest_wait_s=state.oldest_wait_ms / 1000,
        tokens_per_s=sum(worker.tokens_per_s for worker in workers),
        workers=workers,
        model=_served(model, workers) if model else None,
        warnings=[*filter(about_redis.get, about_redis), *_differences(workers)],
    )


def _served(model: ModelInfo, workers: list[WorkerInfo]) -> ModelInfo:
    """The model with the largest context, and all adapters and inputs that any live worker has."""
    contexts = [worker.context_length for worker in workers if worker.context_length]
    if not workers or len(contexts) < len(workers):  # the first release's workers do not say
        return model
    adapters = {name: hashed for worker in workers for name, hashed in worker.adapters.items()}
    images = max(workers, key=lambda worker: worker.image_tokens)
    update = {"input_modalities": images.input_modalities, "image_tokens": images.image_tokens}
    return model.model_copy(update=update | {"context_length": max(contexts), "adapters": adapters})


def _differences(workers: list[WorkerInfo]) -> Iterator[str]:
    """One sentence for each trait in which the workers differ."""
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in workers:
        traits = {"weights": worker.fingerprint} | worker.setup
        if worker.context_length:
            adapters = [f"{name}@{hashed}" for name, hashed in sorted(worker.adapters.items())]
            traits["context"] = str(worker.context_length)
            traits["adapters"] = " ".join(adapters) or "none"
        for trait, value in traits.items():
            holders[trait][value].append(worker.name)
    for trait, values in holders.items():
        if len(values) > 1:
            groups = (f"{value} on {', '.join(names)}" for value, names in values.items())
            yield f"Workers differ in {trait}: {'; '.join(groups)}."


def likely_cause(status: QueueStatus, job: JobInfo | None = None) -> str:
    """Why a job, or any job, has not ended yet. It is the second half of a sentence."""
    queue = f"queue {status.queue}"
    if job and job.waits_for == "paused":  # no worker would help
        return HELD_BACK["paused"]
    if not status.workers:
        absence = f"is alive on {queue}" if status.model else f"has joined {queue}"
        return f"no worker {absence}. Start one with `denoised worker`, or check the queue's name."
    if job is None:
        held = f" {status.held_back} more are held back by max_running." if status.held_back else ""
        return f"{queue} has {status.waiting} jobs waiting and {status.running} running.{held}"
    if cause := _AWAITED.get(job.waits_for):
        return cause
    if job.state == "running":
        return f"it is running on {job.worker}, with {job.final_tokens} tokens published."
    for warning in (NEAR_EVICTION, _WAITING_FOR_MEMORY):
        if job.state == "queued" and warning in status.warnings:
            return f"it is waiting behind {job.ahead} jobs in {queue}. {warning}"
    if job.state == "queued":
        return (
            f"it is waiting behind {job.ahead} jobs in {queue}, and {status.running} are running."
        )
    return f"no worker of {queue} has seen such a job yet."


async def cause_of_timeout(
    connection: Connection, deadline: Deadline, job: JobInfo | None = None
) -> str:
    """`likely_cause` from a single call to Redis, which may count some unread aborts as jobs."""
    try:
        state = await connection.call(connection.store.status, deadline)
    except NoAnswer:
        if job is None:
            raise
        return f"it is {job.state}."
    return likely_cause(queue_status(connection.keys.queue, state), job)
