"""Redis 8 and Valkey for the slow tests: from PATH, else from conda-forge into the user's cache."""

import fcntl
import os
import re
import shutil
import subprocess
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
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "denoised-tests"
    home.mkdir(parents=True, exist_ok=True)
    folders = [*os.get_exec_path(), home / flavour / "bin"]
    with (home / f"{flavour}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against the other processes of pytest-xdist
        if not _find(flavour, folders):
            _install(f"{flavour}-server>=8", home / flavour)
        program = _find(flavour, folders)
    assert program, f"conda-forge gave no {flavour}-server of version 8 or later."
    return program


def _find(flavour: str, folders: list[str | Path]) -> str | None:
    for folder in folders:
        if program := shutil.which(f"{flavour}-server", path=folder):
            banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            found = re.match(r"(\w+) server v=(\d+)", banner)
            # Valkey also installs itself under the name redis-server.
            if found and found[1].lower() == flavour and int(found[2]) >= 8:
                return program
    return None


def _install(package: str, prefix: Path) -> None:
    manager = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if manager is None:
        pytest.skip(f"Put {package} on PATH, or micromamba or conda to install it with.")
    channel = ("--override-channels", "-c", "conda-forge")
    subprocess.run([manager, "create", "-y", "-q", "-p", prefix, *channel, package], check=True)
