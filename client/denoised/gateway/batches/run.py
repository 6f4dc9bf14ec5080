"""One gateway's turn at one batch: validate it, run its rows, and assemble its files.

Results are written as parts, each under a name that holds the lease's token. A part counts only
once Redis has the progress that names it, and Redis takes progress only from the lease's holder.
So a gateway that is killed, or that wakes after another has taken over, adds no row twice.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from functools import partial
from itertools import islice

from denoised.batch.options import BatchError, JobsAborted, RunOptions
from denoised.batch.readers import decoded_lines, jsonl_rows
from denoised.batch.requests import RowRequest, fail_repeated_ids
from denoised.batch.rows import JsonlWriter, Row
from denoised.batch.threads import in_thread
from denoised.batch.window import InFlightWindow, Outcome, add_up, rids_of
from denoised.client import Overloaded, ServerError
from denoised.gateway.batches.files import Files
from denoised.gateway.batches.lines import ENVELOPE, NotRun, envelope_fault, read_batch_line
from denoised.gateway.batches.protocol import (
    BatchFault,
    BatchRequest,
    FileObject,
    Parts,
    Plan,
    Progress,
)
from denoised.gateway.batches.storage import StorageError
from denoised.gateway.caller import Caller
from denoised.gateway.core import Gateway, with_caller
from denoised.gateway.errors import GatewayError, NoWorker
from denoised.gateway.group import JobRequest
from denoised.gateway.limits import check_bounds
from denoised.gateway.registry import Model
from denoised.gateway.web.images import take_images
from denoised.gateway.web.request import check_counts
from denoised.protocol.records import quoted
from denoised.runtime.event_loop import race
from denoised.store.files import BatchEnding, BatchLease, BatchRecord, BatchStore

_WINDOW_BYTES = 2**24
_COMMIT_EVERY_S = 0.25  # each commit makes an object in the storage
_RENEW_EVERY_S = 1.0  # also how soon a cancel is noticed
_SCANNED_AT_ONCE = 1000
_MAX_LINES = 200_000  # a line of two bytes gives an error of two hundred
_MAX_MODEL_NAMES = 16  # that are tried, to find a batch's model
_MAX_TRIES = 3  # at running its rows, and as many again at writing its files
_GAVE_UP = BatchFault(
    code="server_error",
    message=f"The batch hit an unexpected error {_MAX_TRIES} times in a row. "
    "The gateway's log has the cause.",
)

_NOT_RUN = {
    "cancelled": NotRun("batch_cancelled", "The batch was cancelled before this request ended."),
    "expired": NotRun("batch_expired", "The batch expired before this request ended."),
}


class LeaseLost(Exception):
    """Another gateway has taken the batch over."""


class _Failure(BatchError):
    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.fault = BatchFault(code=code, message=message, line=line)


def is_outage(error: Exception) -> bool:
    """Whether Redis or the storage is at fault, so that waiting may help."""
    if isinstance(error, GatewayError):
        return error.code == "unavailable"
    return isinstance(error, ServerError | Overloaded | TimeoutError)


class BatchRun:
    def __init__(
        self, gateway: Gateway, files: Files, lease: BatchLease, record: BatchRecord
    ) -> None:
        self._gateway, self._files, self._storage = gateway, files, files.storage
        self._store, self._call = BatchStore(gateway.shared.store), gateway.shared.call
        self._lease, self._record = lease, record
        self._request = BatchRequest.model_validate_json(record.request)
        self._caller = Caller(record.tenant, self._request.key_id)
        self._progress = Progress.of(record)  # as Redis has it

    async def run(self) -> None:
        """Go on until the batch ends, or is cancelled or expires. A later run then winds it up.

        However it stops, it leaves its jobs running, for whichever gateway goes on.
        """
        await race(self._keep_lease(), self._carry_out())

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(min(_RENEW_EVERY_S, self._lease["lease_ms"] / 3000))
            if await self._call(partial(self._store.renew, self._lease)) != self._record.stop:
                return

    async def _carry_out(self) -> None:
        if self._progress.failed_tries >= 2 * _MAX_TRIES:
            return await self._end("failed", self._progress, _GAVE_UP)
        try:
            await self._finish(await self._run_or_fail())
        except JobsAborted:  # that is how an operator stops a batch
            await self._call(partial(self._store.cancel, self._record.tenant, self._request.id))
        except _Failure as failure:
            await self._end("failed", self._progress, failure.fault)
        except StorageError:
            if not self._record.is_overdue:
                raise
            fault = BatchFault(code="server_error", message="No gateway could reach its files.")
            await self._end("failed", self._progress, fault)
        except Exception as error:
            if self._costs_a_try(error):
                tries = self._progress.failed_tries + 1
                await self._save(self._progress.model_copy(update={"failed_tries": tries}))
            raise

    def _costs_a_try(self, error: Exception) -> bool:
        """An outage is waited out, until the batch is long past its deadline."""
        if isinstance(error, LeaseLost | JobsAborted):
            return False
        return self._record.is_overdue or not is_outage(error)

    async def _run_or_fail(self) -> BatchFault | None:
        if self._progress.failed_tries >= _MAX_TRIES:
            return _GAVE_UP
        try:
            if not (self._progress.plan or self._record.stop):
                await self._save(self._progress.model_copy(update={"plan": await self._validate()}))
            if plan := self._progress.plan:
                await self._run_rows(plan)
        except JobsAborted:
            raise
        except _Failure as failure:
            return failure.fault
        except BatchError as error:
            advice = "Upload JSON Lines in UTF-8, with one request a line."
            return BatchFault(code="invalid_file", message=f"{error.cause} {advice}")
        return None

    # Validating

    def _rows(self) -> Iterator[Row]:
        file = self._storage.open(self._request.input_file_id, self._request.input_bytes)
        limit = self._gateway.settings.max_body_bytes
        max_chars = limit + self._gateway.settings.max_image_bytes
        for number, line in decoded_lines(file, "The input file", max_chars=max_chars):
            rest = data = line.encode()
            if (excess := len(line) - line.endswith("\n") - limit) > 0:
                rest = take_images(data)[0]
                if excess > len(data) - len(rest):
                    raise BatchError(f"Line {number} has over {limit} characters, the limit.")
            try:
                check_counts(rest)
            except GatewayError as error:
                yield Row(number, fault=error.message)
            else:
                yield from jsonl_rows(iter([(number, line)]), ENVELOPE, "prompt")

    async def _validate(self) -> Plan:
        """Read the whole input, so that a fault in the file shows before any job runs."""
        unread, count = self._rows(), 0
        lines: dict[str | None, int] = {}  # the first line that names each model
        faults: list[_Failure] = []

        def scan_some() -> int:
            scanned = 0
            for row in islice(unread, _SCANNED_AT_ONCE):
                scanned += 1
                fault = envelope_fault(row, self._request.endpoint)
                if fault and not faults:
                    message = f"No line can run. Line {row.line}: {fault}"
                    faults.append(_Failure("invalid_request", message, row.line))
                elif not fault and len(lines) < _MAX_MODEL_NAMES:
                    name = row.fields["body"].get("model")
                    lines.setdefault(name or None if isinstance(name, str) else None, row.line)
            return scanned

        while scanned := await in_thread(scan_some):
            if (count := count + scanned) > _MAX_LINES:
                message = f"The input file has over {_MAX_LINES} lines, the limit. Split it."
                raise _Failure("too_many_lines", message)
        if not lines:
            raise faults[0] if faults else _Failure("empty_file", "The input file has no lines.")
        model = await self._first_model(lines)
        return Plan(
            at=int(time.time()),
            rows=count,
            model_name=model.name,
            model=model.info,
            queue=model.queue.name,
        )

    async def _first_model(self, lines: dict[str | None, int]) -> Model:
        """The first of these models that has had workers, and that the tenant may use."""
        failures = []
        for name, line in lines.items():
            try:
                return await self._gateway.find(self._caller, name, may_wait=True)
            except GatewayError as error:
                code, message = error.code, error.message
                if isinstance(error, NoWorker):
                    wanted = f"the model {quoted(name)}" if name else "a default model"
                    code, message = "model_not_found", f"No worker has ever served {wanted}."
                elif code == "unavailable":  # Redis is, so a later run tries again
                    raise
                failures.append(_Failure(code, f"Line {line}: {message}", line))
        raise failures[0]

    # Running

    async def _run_rows(self, plan: Plan) -> None:
        gateway, state = self._gateway, self._progress.checkpoint
        if state.totals.rows == plan.rows and not state.unforgotten:
            return
        queue, tenant = gateway.registry.queue_named(plan.queue), self._record.tenant
        self._limits = await gateway.limits(tenant, queue)
        options = RunOptions()
        if (max_waiting := self._limits.settings.max_waiting) and not self._record.stop:
            # The rest is for the tenant's other requests, which are refused and do not wait.
            options.window = min(options.window, max(1, max_waiting // 2))

        async def commit(outcomes: list[Outcome]) -> None:
            await self._commit(outcomes, options.window)
            self._limits = await gateway.limits(tenant, queue)

        give_up = _NOT_RUN.get(self._record.stop or "")
        window = InFlightWindow(
            queue.client,
            self._requests(plan, skip=state.totals.rows),
            state,
            options,
            max_bytes=_WINDOW_BYTES,
            give_up=give_up,
        )
        has_failed = False
        try:
            await window.run(commit, 0 if give_up else _COMMIT_EVERY_S)
        except Exception as error:
            is_last = isinstance(error, BatchError) or self._progress.failed_tries + 1 >= _MAX_TRIES
            has_failed = is_last and self._costs_a_try(error)
            raise
        finally:
            await window.close(abort=has_failed)

    def _requests(self, plan: Plan, skip: int) -> Iterator[RowRequest]:
        def admit(name: str, job_requests: list[JobRequest]) -> list[JobRequest]:
            self._limits.check_model(name)
            for job_request in job_requests:
                self._limits.check_model(job_request.options.get("adapter_id") or name)
            check_bounds(job_requests, plan.model, self._gateway.settings.max_body_bytes)
            return [with_caller(job_request, self._caller) for job_request in job_requests]

        defaults = {"model": plan.model_name}
        for row in islice(fail_repeated_ids(self._rows()), skip, None):
            yield read_batch_line(row, defaults, plan.model, self._request.endpoint, admit)

    async def _commit(self, outcomes: list[Outcome], window: int) -> None:
        progress, writer = self._progress.model_copy(deep=True), JsonlWriter()

        def encode() -> tuple[bytes, bytes]:
            answers, errors = list[bytes](), list[bytes]()
            for outcome in outcomes:
                record = outcome.record()
                (errors if outcome.fault else answers).append(writer.encode(record))
                if not outcome.fault:
                    progress.usage.add(record["response"]["body"]["usage"])
                progress.has_given_up |= isinstance(outcome.fault, NotRun)
            return b"".join(answers), b"".join(errors)

        answers, errors = await in_thread(encode)
        # If a volume is no longer mounted, parts must not go to the folder that it has uncovered.
        if not await self._storage.exists(self._request.input_file_id):
            raise StorageError
        for parts, kind, data in (
            (progress.output, "output", answers),
            (progress.errors, "errors", errors),
        ):
            if data:
                name = parts.add(f"{kind}-{self._lease['lease']}", data)
                await self._storage.put(f"{self._request.id}/{name}", data)
        if outcomes:
            progress.failed_tries = 0
        state = progress.checkpoint
        # A run that has given up starts no jobs, so its window reaches no further.
        ahead = 0 if self._record.stop else window
        progress.checkpoint = state.after(
            b"", add_up(state.totals, outcomes), rids_of(outcomes), ahead
        )
        await self._save(progress)

    async def _save(self, progress: Progress) -> None:
        renew = partial(self._store.renew, self._lease, progress.model_dump_json())
        if await self._call(renew) == "lost":
            raise LeaseLost
        self._progress = progress

    # Ending

    async def _finish(self, fault: BatchFault | None) -> None:
        progress = self._progress.model_copy(deep=True)
        if progress.plan:
            progress.checkpoint.unforgotten = []
            progress.finalizing_at = progress.finalizing_at or int(time.time())
            await self._save(progress.model_copy())
        output = await self._assemble(progress.output, "output")
        errors = await self._assemble(progress.errors, "error")
        progress.output_file_id = output.id if output else None
        progress.error_file_id = errors.id if errors else None
        was_cut_short = progress.has_given_up or not progress.plan
        ending: BatchEnding = (was_cut_short and self._record.stop) or "completed"
        await self._end("failed" if fault else ending, progress, fault, output, errors)

    async def _assemble(self, parts: Parts, kind: str) -> FileObject | None:
        """Join a result's parts into one file. With no parts, there is none."""

        async def pieces() -> AsyncIterator[bytes]:
            checksum = 0
            for name in parts.names():
                yield (data := await self._storage.get(f"{self._request.id}/{name}"))
                checksum = zlib.crc32(data, checksum)
            if checksum != parts.checksum:
                raise _Failure("server_error", "The storage has damaged the batch's results.")

        if not parts.counts:
            return None
        filename = f"{self._request.id}_{kind}.jsonl"
        return await self._files.write(
            pieces(), filename, "batch_output", self._request.output_ttl_s
        )

    async def _end(
        self,
        ending: BatchEnding,
        progress: Progress,
        fault: BatchFault | None,
        *files: FileObject | None,
    ) -> None:
        text = progress.model_copy(update={"fault": fault}).model_dump_json()
        added = [file.for_store() for file in files if file]
        await self._call(partial(self._store.finish, self._lease, ending, text, added))
