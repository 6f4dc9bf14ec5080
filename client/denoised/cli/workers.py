"""The commands that run a model: `worker` and `serve`."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from denoised.cli.children import Process, last_words, unwind_on_signals
from denoised.cli.errors import CommandError
from denoised.cli.extras import require_extra
from denoised.cli.flags import Flags
from denoised.cli.screen import note
from denoised.cli.server import private_server
from denoised.protocol.place import Place
from denoised.worker.service.settings import WorkerSettings


class PlacedWorker(Place, WorkerSettings):
    pass


Settings = Annotated[PlacedWorker, Flags()]


def worker(settings: Settings) -> None:
    """Run one worker. Any number may share a queue."""
    require_extra("worker")
    raise typer.Exit(_run(settings.located()))


def serve(settings: Settings) -> None:
    """Run a server and a worker together.

    The server is a private one, unless --redis-url names another.
    """
    require_extra("worker")
    if settings.has_url:
        raise typer.Exit(_run(settings))
    unwind_on_signals()
    settings = settings.private()
    with private_server(settings.data_dir) as server, _stopping_with(server, settings.data_dir):
        note(f"Started a private server at {settings.redis_url}")
        status = _run(settings)
    raise typer.Exit(status)


def _run(settings: WorkerSettings) -> int:
    from denoised.worker.service.run import run_worker  # needs the worker extra

    return run_worker(settings)


@contextmanager
def _stopping_with(server: Process, folder: Path) -> Iterator[None]:
    """A worker waits for a lost server to come back, but nobody would restart this one."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            if server.poll() is not None:
                os.kill(os.getpid(), signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        if server.poll() is not None:
            raise CommandError(f"The private server stopped: {last_words(folder / 'server.log')}")
