"""The commands for one job: `generate`, and its separate steps `submit`, `result` and `abort`."""

import asyncio
import uuid
from typing import Annotated, Any

import typer
from pydantic import Field

from denoised.batch.options import TenantOption
from denoised.batch.requests import LIMIT_REASONS, MAX_TOKENS_REACHED
from denoised.cli.errors import CommandError
from denoised.cli.flags import Flags
from denoised.cli.follow import Shown, follow, in_time, is_live
from denoised.cli.live import JobView
from denoised.cli.prompts import (
    ConstraintFlags,
    ImageFlags,
    PromptFlags,
    PromptText,
    prompt_for,
    read_images,
    read_prompt,
    submit_options,
)
from denoised.cli.sampling import Sampling
from denoised.cli.screen import note
from denoised.cli.session import Where, abort_all, run_with
from denoised.client import AsyncClient, AsyncJob, Reply, WaitTimeout

_LATE_ABORT_WAIT_S = 1.0  # the command's time is up already

JobId = Annotated[str, typer.Argument(metavar="ID", help="The id that `submit` printed.")]


class JobOptions(TenantOption):
    rid: str | None = Field(
        default=None, description="The job's id. Submitting the same id again adds no second job."
    )
    priority: int = Field(default=0, description="Jobs above 0 start first, and below 0 last.")


def generate(
    prompt: PromptText,
    prompt_options: PromptFlags,
    image_options: ImageFlags,
    owner: Annotated[TenantOption, Flags()],
    display: Shown,
    connection: Where,
    sampling: Sampling,
    controls: ConstraintFlags,
) -> None:
    """Submit a job and show its text as it denoises. Ctrl-C aborts the job."""
    options: dict[str, Any] = submit_options(prompt_options, sampling) | controls.options()
    options["tenant"] = owner.tenant
    constrained = "structured_outputs" in options and "tools" not in options
    options["stream_mode"] = "denoise" if is_live(display) else "block_append"
    given, images = read_prompt(prompt, prompt_options), read_images(image_options, prompt_options)

    async def work(client: AsyncClient) -> Reply:
        job = None
        try:
            async with in_time(client, display):
                content = prompt_for(given, images, prompt_options, (await client.status()).model)
                view = JobView(answer_only=constrained and isinstance(content[0], dict))
                # We choose the id, so that the job can be aborted even if submit is interrupted.
                job = client.job(uuid.uuid4().hex)
                job = await client.submit(content, rid=job.id, **options)
                return await follow(client, job, view, display)
        except (asyncio.CancelledError, WaitTimeout) as error:
            if job:
                is_late = isinstance(error, WaitTimeout)
                aborting = abort_all([job], _LATE_ABORT_WAIT_S) if is_late else abort_all([job])
                advice = f"Could not abort the job. Try later: denoised abort {job.id}"
                note("Aborted the job." if await aborting else advice)
            raise
        except OSError:  # our reader has gone, as after `| head`
            await abort_all([job] if job else [])
            raise

    reply = run_with(connection.located(), work)
    if constrained and reply.finish_reason == "stop_sequence_matched":
        note("The output was cut short: it reached --stop.", "yellow")
    elif prompt_options.suffix is None or constrained or reply.finish_reason != MAX_TOKENS_REACHED:
        _report_ending(reply, in_summary=is_live(display) and not constrained)


def submit(
    prompt: PromptText,
    prompt_options: PromptFlags,
    image_options: ImageFlags,
    job_options: Annotated[JobOptions, Flags()],
    connection: Where,
    sampling: Sampling,
    controls: ConstraintFlags,
) -> None:
    """Queue a job and print its id."""
    options = (
        submit_options(prompt_options, sampling) | controls.options() | job_options.model_dump()
    )
    given, images = read_prompt(prompt, prompt_options), read_images(image_options, prompt_options)

    async def work(client: AsyncClient) -> AsyncJob:
        content = prompt_for(given, images, prompt_options, (await client.status()).model)
        job: AsyncJob = await client.submit(content, **options)
        return job

    print(run_with(connection.located(), work).id, flush=True)


def result(rid: JobId, display: Shown, connection: Where) -> None:
    """Wait for a job and show its text. Ctrl-C leaves the job running."""

    async def work(client: AsyncClient) -> Reply:
        async with in_time(client, display):
            return await follow(client, client.job(rid), JobView(), display)

    _report_ending(run_with(connection.located(), work), in_summary=is_live(display))


def abort(rid: JobId, connection: Where) -> None:
    """Stop a job, whether it is waiting or running."""

    async def work(client: AsyncClient) -> None:
        job = client.job(rid)
        state = (await job.info()).state
        if state in ("finished", "failed", "aborted"):
            note(f"Job {rid} has already ended: {state}.")
            return
        # A job added by a bare XADD is unknown until a worker takes it in, but can be aborted.
        await job.abort()
        if state == "unknown":
            raise CommandError(
                f"Queue {client.queue} knows no job {rid}. Check the id and --queue."
            )
        note(f"Asked for job {rid} to stop.")

    run_with(connection.located(), work)


def _report_ending(reply: Reply, *, in_summary: bool) -> None:
    """Say if the text is not whole. On a terminal, the summary line has named a cut already."""
    if reply.finish_reason == "aborted":
        raise CommandError("The job was aborted, so its text is incomplete.")
    if reply.finish_reason in LIMIT_REASONS and not in_summary:
        note(f"The output was cut short: it {LIMIT_REASONS[reply.finish_reason]}.", "yellow")
