"""The `batch` command: the flags and the progress display of `denoised.batch`."""

import time
from pathlib import Path
from typing import Annotated, Self

import typer

from denoised.batch.options import ReadOptions, RunOptions
from denoised.batch.requests import LIMIT_REASONS, OpenAILineReader
from denoised.batch.resume import Totals
from denoised.batch.run import Batch, BatchEvent, Notice, Started, Waiting, Written
from denoised.batch.source import Source
from denoised.batch.window import Outcome
from denoised.cli.errors import CommandError
from denoised.cli.flags import Flags
from denoised.cli.prompts import ConstraintFlags, PromptFlags, submit_options
from denoised.cli.sampling import Sampling
from denoised.cli.screen import count, note, progress_bar
from denoised.cli.session import Where, run_with
from denoised.runtime.extras import require_extra

_MAX_WARNINGS = 100


def batch(
    input_path: Annotated[
        Path,
        typer.Argument(metavar="IN", help="The input: JSONL, JSON, CSV, text, .xlsx or .parquet."),
    ],
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="The output: .jsonl, .csv or .tsv.")
    ],
    read_options: Annotated[ReadOptions, Flags()],
    run_options: Annotated[RunOptions, Flags()],
    prompt_options: PromptFlags,
    connection: Where,
    sampling: Sampling,
    controls: ConstraintFlags,
) -> None:
    """Run a file of jobs. The same command resumes after Ctrl-C or a kill."""
    from denoised.gateway.openai.protocol import read_messages  # slow to import

    options = submit_options(prompt_options, sampling) | controls.options()
    source = Source(input_path, read_options)
    with ProgressDisplay(input_path, output_path) as display:
        job = Batch(
            source,
            output_path,
            prompt_options=prompt_options,
            submit_options=options,
            run_options=run_options,
            read_messages=read_messages,
            read_openai_line=_openai_line_reader() if source.is_openai else None,
            on_event=display.show,
        )
        totals = run_with(connection.located(), job.run)
    if totals.failed:
        raise CommandError(f"{count(totals.failed, 'row')} failed. {output_path} gives each cause.")


def _openai_line_reader() -> OpenAILineReader:
    require_extra("gateway")
    from denoised.gateway.batches.lines import read_batch_line

    return read_batch_line


class ProgressDisplay:
    """Shows a progress bar and the bad rows and, at the end of its block, a summary."""

    def __init__(self, source: Path, output: Path) -> None:
        self._source, self._output = source, output
        self._bar = progress_bar()
        self._start: Started | None = None
        self._warnings: set[str] = set()
        self._causes: set[str] = set()  # of waiting; shown however many warnings there were

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._start is None:
            return
        self._bar.stop()
        if error_type:
            note(f"{self._summary(self._start)} The same command goes on from there.")
        else:
            note(self._summary(self._start), "")

    def show(self, event: BatchEvent) -> None:
        match event:
            case Started(rows, totals):
                self._start, self._totals, self._started_s = event, totals, time.monotonic()
                self._task = self._bar.add_task("", total=rows, completed=totals.rows)
                self._bar.start()
            case Written(outcomes, totals):
                self._totals = totals
                for outcome in outcomes:
                    self._warn_about(outcome)
                self.refresh(totals)
            case Waiting(cause) if cause not in self._causes:
                self._causes.add(cause)
                note(f"Waiting: {cause}", "yellow")
            case Notice(text, is_warning):
                note(text, "yellow" if is_warning else "dim")

    def refresh(self, totals: Totals) -> None:
        failed = f"{totals.failed:,} failed" if totals.failed else ""
        self._bar.update(self._task, completed=totals.rows, description=failed)

    def _warn_about(self, outcome: Outcome) -> None:
        for reply in outcome.replies:
            for name in reply.warnings:
                self._warn_once(f"{name} has no effect on this model.")
        if reason := outcome.cut_by:
            self._warn_once(f"An output was cut short: it {LIMIT_REASONS[reason]}.")
        for name in outcome.request.ignored:
            self._warn_once(f"The input's {name} had no effect on its job.")
        if outcome.fault:
            self._warn_once(f"{self._source}, line {outcome.request.line}: {outcome.fault}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            note(message, "yellow")
            if len(self._warnings) == _MAX_WARNINGS:
                note("Further bad rows are reported in the output file only.", "yellow")

    def _summary(self, start: Started) -> str:
        before, totals, seconds = start.totals, self._totals, time.monotonic() - self._started_s
        parts = [f"{self._output} has {totals.rows:,} of {count(start.rows, 'row')}"]
        parts += [f"{totals.failed:,} failed"] if totals.failed else []
        parts += [f"{count(totals.tokens, 'token')} in {count(totals.passes, 'pass', 'passes')}"]
        if new := totals.rows - before.rows:
            speed = (totals.tokens - before.tokens) / seconds
            parts += [f"this run wrote {new:,} in {seconds:,.1f} s at {speed:,.0f} tokens/s"]
        cut = count(totals.cut, "row was", "rows were")
        remark = f" {cut} cut short: see finish_reason." if totals.cut else ""
        return f"{'; '.join(parts)}.{remark}"
