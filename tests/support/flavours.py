"""Programs for the slow tests: from PATH, else from conda-forge into the user's cache."""

import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pytest

from tests.support.server import default_program

FLAVOURS = ["redis", "valkey"]  # each of version 8 or later


@cache
def server_program(flavour: str) -> str:
    """`default` is the server that the other tests use."""
    if flavour == "default":
        return default_program()
    name = f"{flavour}-server"
    return outside_program(name, f"{name}>=8", lambda program: _is_recent(flavour, program))


def outside_program(name: str, package: str, fits: Callable[[str], bool] = bool) -> str:
    """A program that fits, from PATH or else from a package of conda-forge."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "denoised-tests"
    home.mkdir(parents=True, exist_ok=True)

    def find() -> str | None:
        folders = [*os.get_exec_path(), home / name / "bin"]
        programs = (shutil.which(name, path=folder) for folder in folders)
        return next((program for program in programs if program and fits(program)), None)

    with (home / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against the other processes of pytest-xdist
        if not find():
            _install(package, home / name)
        program = find()
    assert program, f"conda-forge's {package} gave no {name} that fits."
    return program


def _is_recent(flavour: str, program: str) -> bool:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.match(r"(\w+) server v=(\d+)", banner)
    # Valkey also installs itself under the name redis-server.
    return bool(found and found[1].lower() == flavour and int(found[2]) >= 8)


def _install(package: str, prefix: Path) -> None:
    manager = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if manager is None:
        pytest.skip(f"Put {package} on PATH, or micromamba or conda to install it with.")
    channel = ("--override-channels", "-c", "conda-forge")
    subprocess.run([manager, "create", "-y", "-q", "-p", prefix, *channel, package], check=True)
