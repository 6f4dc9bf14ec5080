"""The list of commands, and the one place where a failure becomes a message."""

import io
import os
import sys

import typer

from denoised.cli import backlog, jobs, workers
from denoised.cli.batch.command import batch
from denoised.cli.dead import dead
from denoised.cli.demo import demo
from denoised.cli.doctor import doctor
from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import with_flags
from denoised.cli.gateway import gateway
from denoised.cli.screen import note
from denoised.cli.status import status
from denoised.client import DenoisedError, InvalidRequest

app = typer.Typer(
    help="Serve diffusion language models from a Redis job queue.",
    epilog="Each setting is also a variable or a line of .env: --redis-url is DENOISED_REDIS_URL.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # the boxed form cuts long flags short, and is slower
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for command in (
    workers.serve,
    workers.worker,
    gateway,
    jobs.generate,
    jobs.submit,
    jobs.result,
    jobs.abort,
    batch,
    status,
    backlog.jobs,
    dead,
    doctor,
    demo,
):
    app.command()(with_flags(command))


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be UTF-8
    try:
        app(prog_name="denoised")
    except (CommandError, DenoisedError) as error:
        note(f"Error: {error}", "red")
        sys.exit(_exit_status(error))
    except OSError as error:  # such as a full disk
        note(f"Error: {error}", "red")
        os._exit(1)  # a normal exit would try the failed write again, and complain


def _exit_status(error: CommandError | DenoisedError) -> int:
    if isinstance(error, InvalidRequest) and error.param:  # an argument that only the client checks
        return UsageError.status
    return error.status if isinstance(error, CommandError) else 1
