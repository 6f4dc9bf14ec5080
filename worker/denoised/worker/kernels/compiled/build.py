"""Compiling the C files once for each user and kind of CPU, and loading the result."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from denoised.worker.kernels.instructions import Instructions

_SOURCES = Path(__file__).parent
_LIMIT_S = 300
_FLAGS = "-O2 -std=gnu11 -shared -fPIC -fopenmp -fno-math-errno -fno-strict-aliasing -mavx2 -mfma"
_AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl"
# The arguments of each function after the number of threads: longs, pointers and doubles.
_SIGNATURES = {
    "norm": "lllpppdpp",
    "gate": "lllplp",
    "linear": "lplplp",
    "experts": "lppllllpppp",
    "attend": "plppl",
    "summarise": "lllppplppp",
    "floors": "lllpplpppp",
}
_TYPES: dict[str, Any] = {"l": ctypes.c_long, "p": ctypes.c_void_p, "d": ctypes.c_double}


class Unavailable(Exception):
    """The kernels cannot be built or loaded on this machine."""


class Library:
    def __init__(self, path: Path, instructions: Instructions) -> None:
        self.instructions = instructions
        loaded = ctypes.CDLL(str(path))
        # With two runtimes, the idle threads of one would spin on the cores of the other.
        if _openmp(loaded) != _openmp(ctypes.CDLL(torch._C.__file__)):
            raise Unavailable("they would not share torch's OpenMP threads")
        self._functions = {name: loaded[name] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = [_TYPES[letter] for letter in "l" + _SIGNATURES[name]]

    def call(self, name: str, *arguments: object) -> None:
        if self._functions[name](torch.get_num_threads(), *arguments):
            raise MemoryError(f"There is no memory for the workspace of {name}.")


@cache
def load(instructions: Instructions) -> Library:
    """Raises Unavailable."""
    flags = [*_FLAGS.split(), f"-DLANES={instructions.lanes}", f"-DVNNI={instructions.vnni:d}"]
    flags += _AVX512.split() if instructions.lanes == 16 else []
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr([sources, flags, platform.libc_ver()]).encode()).hexdigest()
    name = f"kernels-{instructions.name}-{digest[:16]}.so"
    try:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "denoised"
            return _load_or_build(folder / name, flags, instructions)
        except (OSError, RuntimeError):  # a read-only home, or none
            with tempfile.TemporaryDirectory() as passing:
                return _load_or_build(Path(passing) / name, flags, instructions)
    except OSError as error:
        raise Unavailable(str(error)) from error


def _load_or_build(path: Path, flags: list[str], instructions: Instructions) -> Library:
    try:
        return Library(path, instructions)
    except OSError:  # not built yet, or damaged
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # of the workers that start together, one builds
        try:
            return Library(path, instructions)
        except OSError:
            _compile(flags, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return Library(path, instructions)


def _compile(flags: list[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["gcc"]
    if not shutil.which(compiler[0]):
        raise Unavailable(f"{compiler[0]} is not installed")
    command = [*compiler, *flags, str(_SOURCES / "library.c"), "-o", str(target), "-lm"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LIMIT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{compiler[0]} took over {_LIMIT_S} s") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{compiler[0]} failed: {cause}")


def _openmp(library: ctypes.CDLL) -> int | None:
    """The address of the runtime that it is linked to."""
    return ctypes.cast(getattr(library, "omp_get_num_threads", 0), ctypes.c_void_p).value
