"""A job as the server hands it to a worker."""

import time
from dataclasses import dataclass
from typing import Any, Self, cast

from denoised.protocol.codec import Encoding
from denoised.protocol.streams import id_order, pairs
from denoised.worker.text.transcript import Checkpoint


@dataclass(frozen=True)
class Claim:
    rid: str
    token: str  # the server accepts writes to the job only with this
    data: bytes
    encoding: Encoding
    arrived_s: float
    created_s: float | None  # the command's `created_time`
    attempt: int
    retried: bool
    abort: bool
    checkpoint: Checkpoint | None  # set if its stream has been opened
    verdict: str | None  # set if it only needs an ending: aborted, or an error code
    message: str
    param: str | None

    @property
    def key(self) -> str:
        return job_key(self.rid, self.token)

    @classmethod
    def parse(cls, reply: list[Any], server_now_ms: int) -> Self:
        rid, flat, tokens = reply
        fields = pairs(flat)
        data = fields.pop(b"data", b"")
        job = {name.decode(): value.decode() for name, value in fields.items()}
        # As an age, so that the server's clock and ours need not agree.
        age_s = max(0, server_now_ms - id_order(job["entry"])[0]) / 1000
        return cls(
            rid=rid.decode(),
            token=job["claim"],
            data=data,
            encoding=cast(Encoding, job["encoding"]),
            arrived_s=time.time() - age_s,
            created_s=float(job["created"]) if "created" in job else None,
            attempt=int(job.get("attempt", 0)),
            retried="losses" in job,
            abort="abort" in job,
            checkpoint=_checkpoint(job["checkpoint"], tokens) if "checkpoint" in job else None,
            verdict=job.get("verdict"),
            message=job.get("message", ""),
            param=job.get("param") or None,
        )


def job_key(rid: str, token: str) -> str:
    """A worker can lose a job and claim it again, so the rid alone does not tell them apart."""
    return f"{rid}@{token}"


def _checkpoint(stored: str, tokens: bytes) -> Checkpoint:
    rest = Checkpoint.model_validate_json(stored)
    return rest.model_copy(update={"tokens": [int(token) for token in tokens.split()]})
