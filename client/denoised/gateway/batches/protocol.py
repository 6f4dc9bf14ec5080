"""The requests and objects of the Files and Batch APIs, and what a gateway stores of a batch."""

import secrets
import time
import zlib
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from denoised.batch.resume import Checkpoint
from denoised.client import ModelInfo
from denoised.gateway.responses.protocol import Metadata
from denoised.gateway.web.request import Body
from denoised.store.files import BatchEnding, BatchRecord, NewFile

WINDOW_S = 86_400
LONGEST_TTL_S = 30 * 86_400
FILE_PREFIX, BATCH_PREFIX = "file-", "batch_"

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]


def new_id(prefix: str) -> str:
    """An id that sorts by time, so that a list can go on after an entry that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = Field(
        default="created_at", description="What the time counts from: the file's creation."
    )
    seconds: int = Field(
        default=LONGEST_TTL_S, ge=3600, le=LONGEST_TTL_S, description="How long the file is kept."
    )


class FileObject(BaseModel):
    id: str = Field(description="The file's id.")
    object: Literal["file"] = Field(default="file", description="The kind of this object.")
    bytes: int = Field(description="The file's size.")
    created_at: int = Field(description="When it was created, in Unix seconds.")
    expires_at: int = Field(description="When it will be deleted, in Unix seconds.")
    filename: str = Field(description="The file's name.")
    purpose: Literal["batch", "batch_output"] = Field(
        description="`batch` is an upload, and `batch_output` is a batch's result."
    )
    status: Literal["processed"] = Field(default="processed", description="Always `processed`.")

    def for_store(self) -> NewFile:
        ttl_ms = 1000 * (self.expires_at - self.created_at)
        record = self.model_dump_json()
        return {"id": self.id, "record": record, "ttl_ms": ttl_ms, "bytes": self.bytes}


class DeletedFile(BaseModel):
    id: str = Field(description="The file's id.")
    object: Literal["file"] = Field(default="file", description="The kind of this object.")
    deleted: Literal[True] = Field(default=True, description="Always true.")


class CreateBatch(Body):
    """A request for a batch."""

    input_file_id: str = Field(
        examples=["file-..."], description="An uploaded JSONL file, with one request a line."
    )
    endpoint: Endpoint = Field(
        examples=["/v1/chat/completions"], description="The `url` that every line must have."
    )
    completion_window: Literal["24h"] = Field(
        default="24h", description="Lines that have no answer by then expire."
    )
    metadata: Metadata = Field(default={}, description="Labels that the batch repeats.")
    output_expires_after: ExpiresAfter = Field(
        default=ExpiresAfter(), description="How long the output and error files are kept."
    )


class BatchFault(BaseModel):
    code: str = Field(description="The cause, for a program to test.")
    message: str = Field(description="What went wrong, for a person to read.")
    param: str | None = Field(default=None, description="Always null.")
    line: int | None = Field(
        default=None, description="The input file's line that is at fault, if one is."
    )


class BatchFaults(BaseModel):
    object: Literal["list"] = Field(default="list", description="The kind of this object.")
    data: list[BatchFault] = Field(description="The fault that stopped the batch.")


class RequestCounts(BaseModel):
    total: int = Field(description="Requests in the input file. It is 0 until that is validated.")
    completed: int = Field(description="Requests that have an answer.")
    failed: int = Field(description="Requests that have an error.")


class BatchUsage(BaseModel):
    input_tokens: int = Field(default=0, description="Tokens in the input.")
    input_tokens_details: dict[Literal["cached_tokens"], int] = Field(
        default={"cached_tokens": 0},
        description="`cached_tokens` counts those that were read from the prefix cache.",
    )
    output_tokens: int = Field(default=0, description="Tokens in the output.")
    output_tokens_details: dict[Literal["reasoning_tokens"], int] = Field(
        default={"reasoning_tokens": 0},
        description="`reasoning_tokens` counts those spent on reasoning.",
    )
    total_tokens: int = Field(default=0, description="The sum of input and output tokens.")

    def add(self, usage: dict[str, Any]) -> None:
        """Add the `usage` of a response, or of a chat or text completion."""
        read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        self.input_tokens += usage[f"{read}_tokens"]
        self.output_tokens += usage[f"{written}_tokens"]
        self.total_tokens += usage["total_tokens"]
        cached = usage[f"{read}_tokens_details"]["cached_tokens"]
        reasoning = usage[f"{written}_tokens_details"]["reasoning_tokens"]
        self.input_tokens_details["cached_tokens"] += cached
        self.output_tokens_details["reasoning_tokens"] += reasoning


# What is stored. The field names must not change.


class BatchRequest(BaseModel):
    """What never changes about a batch."""

    id: str
    key_id: str | None  # of the API key that made it
    created_at: int
    endpoint: Endpoint
    input_file_id: str
    input_bytes: int
    metadata: dict[str, str]
    output_ttl_s: int


class Parts(BaseModel):
    """A result file that is still in parts. Only the parts that are counted here belong to it."""

    counts: dict[str, int] = {}  # by the name's stem, in the order of writing
    checksum: int = 0  # the CRC-32 of them all

    def add(self, stem: str, data: bytes) -> str:
        """Count a part, and return its name."""
        self.counts[stem] = self.counts.get(stem, 0) + 1
        self.checksum = zlib.crc32(data, self.checksum)
        return f"{stem}-{self.counts[stem]}.jsonl"

    def names(self) -> Iterator[str]:
        for stem, count in self.counts.items():
            yield from (f"{stem}-{number}.jsonl" for number in range(1, count + 1))


class Plan(BaseModel):
    """What a batch's validation has found."""

    at: int
    rows: int
    model_name: str  # as the lines give it, so it may be an adapter's
    model: ModelInfo
    queue: str


class Progress(BaseModel):
    version: Literal[1] = 1
    plan: Plan | None = None
    checkpoint: Checkpoint = Field(default_factory=lambda: Checkpoint(settings={}))
    output: Parts = Parts()
    errors: Parts = Parts()
    usage: BatchUsage = BatchUsage()
    has_given_up: bool = False  # a cancel or the deadline has cut its rows short
    failed_tries: int = 0  # turns that an unexpected error has ended, since the last new result
    finalizing_at: int | None = None
    fault: BatchFault | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    @classmethod
    def of(cls, record: BatchRecord) -> Self:
        return cls.model_validate_json(record.progress or "{}")


class BatchObject(BaseModel):
    id: str = Field(description="The batch's id.")
    object: Literal["batch"] = Field(default="batch", description="The kind of this object.")
    status: Literal["validating", "in_progress", "finalizing", "cancelling"] | BatchEnding = Field(
        description="Its stage. `completed`, `failed`, `expired` and `cancelled` are final."
    )
    endpoint: Endpoint = Field(description="The route that its requests are for.")
    model: str | None = Field(description="Its model, once the input file is validated.")
    completion_window: Literal["24h"] = Field(
        default="24h", description="The time that it has to finish."
    )
    input_file_id: str = Field(description="The file of its requests.")
    output_file_id: str | None = Field(
        description="The file of its answers, once it has ended, if it has any."
    )
    error_file_id: str | None = Field(
        description="The file of its failed requests, once it has ended, if it has any."
    )
    errors: BatchFaults | None = Field(description="Why the whole batch failed, if it did.")
    request_counts: RequestCounts = Field(description="Its progress.")
    usage: BatchUsage = Field(description="The token counts of its answers so far.")
    metadata: dict[str, str] = Field(description="The labels that it was created with.")
    created_at: int = Field(description="When it was created, in Unix seconds.")
    expires_at: int = Field(description="When it will expire if unfinished, in Unix seconds.")
    in_progress_at: int | None = Field(
        description="When its requests began to run, in Unix seconds."
    )
    finalizing_at: int | None = Field(
        description="When it began to write its result files, in Unix seconds."
    )
    cancelling_at: int | None = Field(description="When it was asked to stop, in Unix seconds.")
    completed_at: int | None = Field(
        default=None, description="When it was completed, in Unix seconds."
    )
    failed_at: int | None = Field(default=None, description="When it failed, in Unix seconds.")
    expired_at: int | None = Field(default=None, description="When it expired, in Unix seconds.")
    cancelled_at: int | None = Field(
        default=None, description="When it stopped after a cancel, in Unix seconds."
    )

    @classmethod
    def of(cls, record: BatchRecord) -> Self:
        request, progress = BatchRequest.model_validate_json(record.request), Progress.of(record)
        plan, totals = progress.plan, progress.checkpoint.totals
        stages = {
            record.ended_as: record.ended_as,
            "cancelling": record.cancelled_at,
            "finalizing": progress.finalizing_at,
            "in_progress": plan,
        }
        fields = {
            "status": next((name for name, reached in stages.items() if reached), "validating"),
            "model": plan and plan.model_name,
            "errors": progress.fault and BatchFaults(data=[progress.fault]),
            "request_counts": RequestCounts(
                total=plan.rows if plan else 0,
                completed=totals.rows - totals.failed,
                failed=totals.failed,
            ),
            "expires_at": request.created_at + WINDOW_S,
            "in_progress_at": plan and plan.at,
            "cancelling_at": record.cancelled_at,
            f"{record.ended_as}_at": record.ended_at,
        }
        return cls.model_validate(dict(request) | dict(progress) | fields)


class _Page(BaseModel):
    object: Literal["list"] = Field(default="list", description="The kind of this object.")
    first_id: str | None = Field(description="The id of this page's first entry.")
    last_id: str | None = Field(
        description="The id of its last entry. Send it as `after` for the next page."
    )
    has_more: bool = Field(description="Whether there is a next page.")


class FileList(_Page):
    data: list[FileObject] = Field(description="The files on this page.")


class BatchList(_Page):
    data: list[BatchObject] = Field(description="The batches on this page.")
