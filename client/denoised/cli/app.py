"""The list of commands, and the one place where a failure becomes a message."""

import io
import os
import sys
from collections.abc import Collection
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand

from denoised.cli.errors import CommandError, UsageError

# Each command's module, and its line in the help. Only the one that is called gets imported.
# The module has a function of the command's name, or a dict of its subcommands.
COMMANDS = {
    "serve": ("serve", "Run Redis, workers and the gateway together."),
    "worker": ("serve", "Run a worker, or one for each GPU."),
    "gateway": ("gateway", "Serve the OpenAI, Diffulex and TGIS APIs."),
    "generate": ("jobs", "Submit a job and show its text as it denoises."),
    "submit": ("jobs", "Queue a job and print its id."),
    "result": ("jobs", "Wait for a job and show its text."),
    "abort": ("jobs", "Stop a job, whether it is waiting or running."),
    "batch": ("batch", "Run a file of jobs."),
    "status": ("status", "Show a queue's backlog, workers and speed."),
    "jobs": ("status", "Show one job, or list or abort the queued and running ones."),
    "dead": ("status", "List the dead letters, or retry them under new job ids."),
    "queues": ("status", "Remove an empty queue."),
    "tenants": ("tenants", "Set and list tenants' weights and limits."),
    "usage": ("tenants", "Show jobs and tokens by day, tenant and model."),
    "keys": ("keys", "Create, list and revoke tenants' API keys."),
    "webhooks": ("webhooks", "Add, list and remove the URLs that are told of endings."),
    "bench": ("bench", "Load a running queue, and report its throughput and latency."),
    "tune": ("tune", "Compare decoding settings for speed and quality on your prompts."),
    "doctor": ("doctor", "Check this machine's device and kernels, and Redis."),
    "demo": ("demo", "Run a demo with two small models."),
}


class _Command(TyperCommand):
    """Answers a paper's name for a flag, such as --gen-length, with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # newer versions of typer keep their NoSuchOption private
            from denoised.protocol.paper_names import PAPER_NAMES

            flag = getattr(error, "option_name", "")
            paper = PAPER_NAMES.get(flag.lstrip("-").replace("-", "_"))
            for option in self.params:
                if paper and option.name == paper.ours:
                    advice = paper.advice(option.opts[0])
                    raise UsageError(f"There is no flag {flag}. {advice}.") from None
            raise


def build_app(wanted: Collection[str] = COMMANDS) -> typer.Typer:
    """Import and add the `wanted` commands. The others get only their line in the help."""
    app = typer.Typer(
        help="Serve diffusion language models from a Redis job queue.",
        epilog="Each setting is also a variable or a line of .env: "
        "--redis-url is DENOISED_REDIS_URL.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,  # the boxed form cuts long flags short, and is slower
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, (module, summary) in COMMANDS.items():
        add = app.command(name, cls=_Command, short_help=summary)
        if name not in wanted:
            add(lambda: None)
            continue
        from denoised.cli.flags import with_flags

        command = getattr(import_module(f"denoised.cli.{module}"), name)
        if isinstance(command, dict):
            group = typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None)
            for subcommand, function in command.items():
                group.command(subcommand)(with_flags(function))
            app.add_typer(group, name=name, short_help=summary)
        else:
            add(with_flags(command))
    return app


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be UTF-8
    called = [word for word in sys.argv[1:] if word in COMMANDS][:1]
    try:
        build_app(called)(prog_name="denoised")
    except Exception as error:
        _explain(error)
        raise


def _explain(error: Exception) -> None:
    """Exit with a message, if this is a failure that we expect."""
    from denoised.batch.options import BatchError, OptionError
    from denoised.cli.screen import note
    from denoised.client import DenoisedError, InvalidRequest
    from denoised.runtime.children import ChildError
    from denoised.runtime.extras import MissingExtra

    ours = isinstance(error, CommandError | DenoisedError | BatchError | ChildError | MissingExtra)
    if not (ours or isinstance(error, OSError)):
        return
    note(f"Error: {error}", "red")
    if not ours:
        os._exit(1)  # as on a full disk: a normal exit would try the write again, and complain
    is_bad_argument = isinstance(error, InvalidRequest) and error.param  # the client checks some
    sys.exit(2 if is_bad_argument or isinstance(error, UsageError | OptionError) else 1)
