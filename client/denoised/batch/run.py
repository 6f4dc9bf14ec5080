"""One run of a batch: from where the last one stopped, to the end or the next stop."""

import asyncio
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from denoised.batch.options import BatchError, OptionError, PromptOptions, RunOptions, flag_of
from denoised.batch.requests import (
    DETAILS,
    RESULTS,
    Fault,
    MessageReader,
    OpenAILineReader,
    PromptReader,
    RowRequest,
    fail_repeated_ids,
    input_columns,
)
from denoised.batch.resume import (
    MODEL,
    ModelGuard,
    ResumeState,
    Totals,
    admit_upgraded,
    check_output,
    describe_model,
)
from denoised.batch.rows import CsvWriter, JsonlWriter, Writer
from denoised.batch.source import Source
from denoised.batch.threads import in_thread
from denoised.batch.window import InFlightWindow, Outcome, abort_quietly, add_up, rids_of
from denoised.client import AsyncClient, InvalidRequest, JobFailed, ModelInfo, QueueStatus
from denoised.protocol.commands import DEFAULT_TENANT

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_MAX_COLUMNS = 1000
_SCANNED_AT_ONCE = 10_000  # rows, between which a cancellation can come
_COMMIT_EVERY_S = 0.05  # each commit waits for the disk twice


@dataclass(frozen=True)
class Started:
    """The input has been checked, and jobs are about to be sent."""

    rows: int  # in the input
    totals: Totals  # of earlier runs


@dataclass(frozen=True)
class Written:
    """These rows are now final in the output."""

    outcomes: list[Outcome]
    totals: Totals  # of the whole output


@dataclass(frozen=True)
class Waiting:
    """The run is held up. The same cause may be reported again."""

    cause: str


@dataclass(frozen=True)
class Notice:
    text: str
    is_warning: bool = False


BatchEvent = Started | Written | Waiting | Notice


class Batch:
    """Runs the rows of `source`, and writes their results to `output`.

    `submit_options` are keywords of `submit`, for the rows that do not set them. The two readers
    are in `denoised.gateway`. `read_openai_line` is needed only if `source.is_openai`.
    """

    def __init__(
        self,
        source: Source,
        output: Path,
        *,
        prompt_options: PromptOptions,
        submit_options: dict[str, Any],
        run_options: RunOptions,
        read_messages: MessageReader,
        read_openai_line: OpenAILineReader | None = None,
        on_event: Callable[[BatchEvent], None] = lambda _: None,
    ) -> None:
        prompt_options.check("1")  # options that clash would otherwise fail every row
        if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
            raise OptionError(f"The output can be .jsonl, .csv or .tsv, but not {output.suffix}.")
        if output.exists() and output.samefile(source.path):
            raise OptionError("The output should be another file than the input.")
        self._source, self._output, self._options = source, output, run_options
        self._prompts = PromptReader(
            prompt_options,
            submit_options,
            read_messages,
            source.prompt_column,
            source.template,
            source.options.keep_column or (),
        )
        self._read_openai_line = read_openai_line
        self._emit = on_event
        self._delimiter = _DELIMITERS.get(output.suffix.lower())
        if source.is_openai:
            self._check_openai()
        self._options_work = False  # whether a job has shown that the model takes the options

    async def run(self, client: AsyncClient) -> Totals:
        """Run to the end, and return the totals of this run and those before it.

        If it raises or is cancelled, it aborts its open jobs, and another call resumes.
        """
        with ExitStack() as stack:
            resume = await in_thread(
                lambda: stack.enter_context(closing(ResumeState(self._output)))
            )
            rows, writer = await self._scan_input()
            status, model = await self._wait_for_model(client)
            settings = await in_thread(self._describe_settings) | {MODEL: describe_model(model)}
            await in_thread(lambda: resume.start(settings, writer.header, model.fingerprint))
            if resume.state.version == 1:
                await self._upgrade(resume, writer, status)
            state = resume.state
            guard = ModelGuard(state, self._options.allow_mixed)
            if (warnings := guard.check(status)) and state.totals.rows < rows:
                raise BatchError(warnings[0], "Put that back, or give --allow-mixed.")
            self._options_work = state.totals.rows > state.totals.failed

            async def commit(outcomes: list[Outcome]) -> None:
                await self._check(client, window, guard, outcomes)
                await self._write(resume, writer, outcomes, rows)

            requests = self._requests(model, skip=state.totals.rows)
            window = InFlightWindow(client, requests, state, self._options, guard=guard)
            try:
                await window.run(commit, _COMMIT_EVERY_S, lambda cause: self._emit(Waiting(cause)))
            finally:
                await window.close(abort=True)
            await in_thread(resume.finish)
            return resume.state.totals

    async def _check(
        self,
        client: AsyncClient,
        window: InFlightWindow,
        guard: ModelGuard,
        outcomes: list[Outcome],
    ) -> None:
        """Raise if these rows must not be written, since the input, model or options are wrong."""
        await in_thread(self._source.check_unchanged)
        # An error has no fingerprint, and another model's errors must not be written as final.
        failed = any(isinstance(outcome.fault, JobFailed) for outcome in outcomes)
        replies = [reply for outcome in outcomes for reply in outcome.replies]
        if failed or any(guard.is_new(reply.setup_hash) for reply in replies):
            # Only a warning: a fleet may change under a run, as in an upgrade.
            for warning in guard.check(await client.status(), replies):
                self._emit(Notice(warning, is_warning=True))
        self._options_work |= bool(replies)
        if not self._options_work and any(self._blames_option(o.fault) for o in outcomes if o.rids):
            await self._try_options(client, window)
            self._options_work = True

    async def _write(
        self, resume: ResumeState, writer: Writer, outcomes: list[Outcome], rows: int
    ) -> None:
        totals = add_up(resume.state.totals, outcomes)

        def append() -> None:
            data = b"".join(writer.encode(outcome.record()) for outcome in outcomes)
            resume.append(data, totals, rids_of(outcomes), self._options.window)

        try:
            await in_thread(append)
        finally:
            if resume.state.totals is totals:  # a cancelled call may have committed all the same
                self._emit(Written(outcomes, totals) if outcomes else Started(rows, totals))

    def _requests(self, model: ModelInfo, skip: int) -> Iterator[RowRequest]:
        rows, read = self._source.rows(), self._read_openai_line
        if self._source.is_openai:
            assert read is not None
            for row in islice(fail_repeated_ids(rows), skip, None):
                yield read(row, self._prompts.options, model)
        else:
            for row in islice(rows, skip, None):
                yield self._prompts.request(row, model)

    def _describe_settings(self) -> dict[str, Any]:
        """All that a resumed run must share, as the checkpoint stores it."""
        given = self._prompts.options | self._prompts.prompt_options.model_dump(
            exclude_defaults=True
        )
        given |= self._source.options.model_dump(exclude={"keep_column"}, exclude_none=True)
        given["format"] = self._source.format  # also where the name gave it: a file can be renamed
        if self._options.tenant not in (None, DEFAULT_TENANT):  # jobs left in flight are its own
            given["tenant"] = self._options.tenant
        settings = {flag_of(name): json.dumps(value) for name, value in given.items()}
        return settings | {"the input's SHA-256": self._source.digest()}

    def _check_openai(self) -> None:
        if self._delimiter:
            raise OptionError("OpenAI batch lines are answered in JSONL: name the output .jsonl.")
        if self._prompts.prompt_options.model_dump(exclude_defaults=True):
            raise OptionError("--system, --raw, --token-ids and --suffix do not apply to requests.")
        if self._read_openai_line is None:
            raise OptionError("The input has OpenAI batch lines, so give read_openai_line.")

    async def _scan_input(self) -> tuple[int, Writer]:
        """Count the rows and find the columns. A fault in the file shows before any job runs."""
        source, delimiter = self._source, self._delimiter
        names: dict[str, None] = {}
        rows, unread = 0, source.rows()

        def scan_some() -> int:
            count = 0
            for row in islice(unread, _SCANNED_AT_ONCE):
                names.update(dict.fromkeys(input_columns(tuple(row.fields)) if delimiter else ()))
                if len(names) > _MAX_COLUMNS:
                    raise BatchError(f"The input has over {_MAX_COLUMNS} columns: write .jsonl.")
                count += 1
            return count

        while count := await in_thread(scan_some):
            rows += count
        if not rows:
            raise BatchError(f"{source.path} has no rows.")
        if not source.is_openai:
            await in_thread(self._check_some_row_runs)
        for remark in source.remarks:
            self._emit(Notice(remark))
        return rows, CsvWriter(
            [*names, *RESULTS, *DETAILS], delimiter
        ) if delimiter else JsonlWriter()

    def _check_some_row_runs(self) -> None:
        """Raise one error for the file if every row has a fault."""
        causes: dict[bool, str] = {}  # the first of a row that was read, and of one that was not
        for row in self._source.rows():
            if not (fault := self._prompts.request(row).fault):
                return
            causes.setdefault(bool(row.fault), f"Line {row.line}: {fault}")
        raise BatchError(f"No row of {self._source.path} can run. {causes[min(causes)]}")

    async def _wait_for_model(self, client: AsyncClient) -> tuple[QueueStatus, ModelInfo]:
        """The model decides how a prompt is sent, so one worker must have joined at some time."""
        if (status := await client.status()).model is None:
            self._emit(Waiting(f"no worker has joined queue {client.queue}."))
        while status.model is None:
            await asyncio.sleep(0.2)
            status = await client.status()
        return status, status.model

    async def _upgrade(self, resume: ResumeState, writer: Writer, status: QueueStatus) -> None:
        if admit_upgraded(resume.state, status.workers):
            text = "Where no flag sets the sampling, later rows get the model's own."
            self._emit(Notice(text, is_warning=True))
        cut = await in_thread(
            lambda: check_output(self._output, writer, self._source, self._prompts)
        )
        await in_thread(lambda: resume.upgrade(cut))

    async def _try_options(self, client: AsyncClient, window: InFlightWindow) -> None:
        """Run a short prompt, to tell an option that fails every row from one that fails some."""
        model = (await client.status()).model
        prompt_options, options = self._prompts.prompt_options, self._prompts.options
        prompt = prompt_options.wrap(prompt_options.check("1"), model)
        if model and not model.has_tokenizer:
            prompt = [1]
        job = client.job(uuid.uuid4().hex)
        options = options | self._options.model_dump(include={"priority", "tenant"})
        try:
            # The run's own jobs may have taken all the room that the tenant has.
            await window.submit(job.id, prompt, options | {"rid": job.id})
            await job.result(timeout=None)
        except (InvalidRequest, JobFailed) as fault:
            if self._blames_option(fault):
                raise OptionError(str(fault)) from None
        except asyncio.CancelledError:
            await abort_quietly([job])
            raise
        await job.forget()

    def _blames_option(self, fault: Fault | None) -> bool:
        name = (fault and fault.param) or ""
        return name.removeprefix("sampling_params.").partition(".")[0] in self._prompts.options
