"""The command's arguments."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel, Field

from denoised.cli.controls import Controls
from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import Flags, flag_of
from denoised.cli.prompts import Form
from denoised.cli.sampling import Sampling
from denoised.cli.screen import count
from denoised.cli.session import Where, run_with


class Reading(BaseModel):
    format: Literal["jsonl", "csv", "text"] | None = Field(
        default=None, description="The input's form, if its name does not tell."
    )
    prompt_column: str | None = Field(
        default=None, description="The column or key that holds the prompt, if not prompt."
    )
    encoding: str | None = Field(
        default=None, description="Of an input that is not UTF-8 and has no byte-order mark."
    )


class Running(BaseModel):
    window: int = Field(default=1024, ge=1, le=100_000, description="The most jobs in flight.")
    priority: int = Field(default=-1, description="Jobs above 0 start first, and below 0 last.")
    allow_mixed: bool = Field(
        default=False, description="Resume with workers whose dtype, defaults or the like differ."
    )


def batch(
    input_path: Annotated[Path, typer.Argument(metavar="IN", help="JSONL, CSV or plain text.")],
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="A .jsonl, .csv or .tsv.")],
    reading: Annotated[Reading, Flags()],
    running: Annotated[Running, Flags()],
    form: Form,
    place: Where,
    sampling: Sampling,
    controls: Controls,
) -> None:
    """Run a file of jobs. The same command resumes after Ctrl-C or a kill."""
    from denoised.cli.batch.ledger import Ledger
    from denoised.cli.batch.run import Batch
    from denoised.cli.batch.source import Source

    form.check("1")  # flags that clash would otherwise fail every row
    options = form.options(sampling) | controls.options()
    source = Source(input_path, reading.format, reading.encoding, reading.prompt_column)
    if output_path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise UsageError(f"The output can be .jsonl, .csv or .tsv, but not {output_path.suffix}.")
    if output_path.exists() and output_path.samefile(input_path):
        raise UsageError("The output should be another file than the input.")
    flags = options | form.model_dump(exclude_defaults=True) | reading.model_dump(exclude_none=True)
    settings: dict[str, Any] = {flag_of(name): json.dumps(value) for name, value in flags.items()}
    settings["the input's SHA-256"] = source.digest()
    with Ledger(output_path) as ledger:
        job = Batch(source, ledger, form, options, settings, **running.model_dump())
        if failed := run_with(place.located(), job.run):
            raise CommandError(f"{count(failed, 'row')} failed. {output_path} gives each cause.")
