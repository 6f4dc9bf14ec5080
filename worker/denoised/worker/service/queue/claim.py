"""A job that this worker has leased."""

import time
from dataclasses import dataclass

from denoised.protocol.codec import Encoding
from denoised.protocol.commands import DEFAULT_TENANT
from denoised.store.types import ClaimedJob, ClaimResult, id_order
from denoised.worker.text.output_processor import Checkpoint


@dataclass(slots=True)
class Claim:
    rid: str
    tenant: str
    token: str  # `<worker id>/<count>`. Redis accepts writes to the job only with this
    key: str  # see `job_key`
    data: bytes | None  # its command, or None if that is long and was left in Redis
    encoding: Encoding
    arrived_s: float
    created_s: float | None  # the command's `created_time`
    attempt: int
    retried: bool  # it has lost a worker before
    max_retried: int  # if it is retried: the most retried jobs that its worker may hold
    is_last_attempt: bool  # of a retried job. Its worker takes no other job
    abort: bool  # it was aborted before this claim reached the worker
    checkpoint: Checkpoint | None  # set if an earlier worker has published events for it
    end_as: str | None  # set if it only needs an ending: aborted, or an error code
    message: str  # with `param`, for that error
    param: str | None
    traceparent: str | None
    event_bytes: int  # of Redis's memory, set aside while it runs
    settings: str | None  # set if it has started before: `fixed_settings` of its first worker


def parse_claims(token: str, result: ClaimResult) -> list[Claim]:
    # Only ages are taken from Redis's clock, so it need not agree with ours.
    now_s, now_ms = time.time(), result.now_ms
    return [
        Claim(
            rid=job["rid"],
            tenant=job.get("tenant", DEFAULT_TENANT),
            token=token,
            key=job_key(job["rid"], token),
            data=data,
            encoding=job["encoding"],
            arrived_s=now_s - max(0, now_ms - id_order(job["entry"])[0]) / 1000,
            created_s=float(job["created"]) if "created" in job else None,
            attempt=int(job.get("attempt", 0)),
            retried="losses" in job,
            max_retried=int(job.get("company", 1)),
            is_last_attempt=job.get("is_last_attempt", False) and "verdict" not in job,
            abort="abort" in job,
            checkpoint=_checkpoint(job) if "checkpoint" in job else None,
            end_as=job.get("verdict"),
            message=job.get("message", ""),
            param=job.get("param") or None,
            traceparent=job.get("traceparent"),
            event_bytes=int(job.get("event_bytes", 0)),
            settings=job.get("settings"),
        )
        for job, data in zip(result.jobs, result.commands, strict=True)
    ]


def job_key(rid: str, token: str) -> str:
    """The engine's name for a job. A worker can lose a rid and claim it again as a new job."""
    return f"{rid}@{token}"


def _checkpoint(job: ClaimedJob) -> Checkpoint:
    rest = Checkpoint.model_validate_json(job["checkpoint"])
    return rest.model_copy(update={"tokens": [int(token) for token in job["tokens"].split()]})
