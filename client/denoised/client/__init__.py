"""Submit jobs to a Denoised queue, and poll, follow or abort them from any process.

The public API is `__all__`. The modules without an underscore are shared with the gateway and the
CLI, and may change. This package may import `store` and `protocol`, and loads redis-py only when a
client is made.
"""

from denoised.client._async_client import AsyncClient
from denoised.client._async_job import AsyncJob, AsyncTypedJob, ParsedReply
from denoised.client._errors import (
    Conflict,
    DenoisedError,
    FeedGap,
    InvalidRequest,
    JobFailed,
    JobLost,
    Overloaded,
    RateLimited,
    ServerError,
    ServerUnavailable,
    UnparsedOutput,
    WaitTimeout,
)
from denoised.client._sync import Client, Job, TypedJob
from denoised.client.options import SubmitOptions
from denoised.client.status import DeadLetter, Ended, JobInfo, OpenJob, QueueStatus, UsageTotal
from denoised.protocol.events import Delta, Error, Reply, ServingEvent, Snapshot
from denoised.protocol.status import ModelInfo, WorkerInfo

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncTypedJob",
    "Client",
    "Conflict",
    "DeadLetter",
    "Delta",
    "DenoisedError",
    "Ended",
    "Error",
    "FeedGap",
    "InvalidRequest",
    "Job",
    "JobFailed",
    "JobInfo",
    "JobLost",
    "ModelInfo",
    "OpenJob",
    "Overloaded",
    "ParsedReply",
    "QueueStatus",
    "RateLimited",
    "Reply",
    "ServerError",
    "ServerUnavailable",
    "ServingEvent",
    "Snapshot",
    "SubmitOptions",
    "TypedJob",
    "UnparsedOutput",
    "UsageTotal",
    "WaitTimeout",
    "WorkerInfo",
]
