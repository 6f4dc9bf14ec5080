"""Compiling the C kernels, caching the library for each user and kind of CPU, and loading it."""

import ctypes
import fcntl
import grp
import hashlib
import os
import platform
import pwd
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from denoised.runtime.logs import logger
from denoised.runtime.machine import cache_folder
from denoised.worker.kernels.cpu.instructions import Instructions

_SOURCES = Path(__file__).parent
_TORCH_LIBRARY = "libtorch_cpu.so"  # importing torch has loaded it, so its name finds it
_LIMIT_S = 300
_FLAGS = "-O2 -std=gnu11 -shared -fPIC -fopenmp -fno-math-errno -fno-strict-aliasing"
# The compiler's default may target this exact CPU, and a cache can be moved to another.
_AVX2 = "-march=x86-64 -mavx2 -mfma -mf16c"
_AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl"
# The arguments of each function after the number of threads: l(ong), p(ointer), d(ouble).
_SIGNATURES = {
    "norm": "lllpppdpp",
    "gate": "lllpllp",
    "column_sums": "lllplp",
    "pack": "lplpl",
    "round_int4": "lllppppp",
    "linear": "lplplp",
    "route": "llllppp",
    "experts": "lppllllpppp",
    "attend": "ppppp",
    "layer": "ppppp",
    "summarise": "ppppp",
    "probabilities": "ppp",
    "floors": "lllpplpppp",
}
_TYPES: dict[str, Any] = {"l": ctypes.c_long, "p": ctypes.c_void_p, "d": ctypes.c_double}


class Unavailable(Exception):
    """The kernels cannot be built or loaded on this machine."""


class Library:
    """The compiled kernels."""

    def __init__(self, path: Path, instructions: Instructions) -> None:
        self.instructions = instructions
        loaded = ctypes.CDLL(str(path))
        # With two runtimes, the idle threads of one would spin on the cores of the other.
        if _openmp(loaded) != _openmp(ctypes.CDLL(_TORCH_LIBRARY)):
            raise Unavailable("they would not share torch's OpenMP threads")
        self._functions = {name: loaded[name] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = [_TYPES[letter] for letter in "l" + _SIGNATURES[name]]

    def call(self, name: str, *arguments: object) -> None:
        """Call a C function, on as many threads as torch uses."""
        if self._functions[name](torch.get_num_threads(), *arguments):
            raise MemoryError(f"There is no memory for the workspace of {name}.")


@cache
def load(instructions: Instructions) -> Library:
    """Load the library from the cache, and compile it first if need be. Raises Unavailable."""
    flags = f"{_FLAGS} {_AVX2} -DLANES={instructions.lanes} -DVNNI={instructions.vnni:d}".split()
    flags += [f"-DBF16={instructions.bf16:d}", *_AVX512.split() * (instructions.lanes == 16)]
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr([sources, flags, platform.libc_ver()]).encode()).hexdigest()
    name = f"kernels-{instructions.name}-{digest[:16]}.so"
    try:
        try:
            return _load_or_build(cache_folder() / name, flags, instructions)
        except (OSError, RuntimeError) as error:  # a read-only home, or none
            logger().warning("no cache for the kernels, so each start compiles", reason=str(error))
            with tempfile.TemporaryDirectory() as temporary:
                return _load_or_build(Path(temporary) / name, flags, instructions)
    except OSError as error:
        raise Unavailable(str(error)) from error


def _load_or_build(path: Path, flags: list[str], instructions: Instructions) -> Library:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(path.parent):  # whoever can write here could run code as us
        raise PermissionError(f"another user can write to {path.parent}")
    if not _is_intact(path):
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # if workers start together, only one builds
            if not _is_intact(path):
                _compile(flags, part := path.with_suffix(".part"))
                part.write_bytes(_with_checksum(part.read_bytes()))
                part.chmod(0o755)
                part.replace(path)
    return Library(path, instructions)


def _is_private(path: Path) -> bool:
    """Whether only this user and root can write to the path."""
    status = path.stat()
    exposed = status.st_mode & (0o002 if _is_own_group(status.st_gid) else 0o022)
    return status.st_uid in (0, os.geteuid()) and not exposed


def _is_own_group(gid: int) -> bool:
    """Whether no other user is in the group. Kubernetes lets a pod's `fsGroup` write everywhere."""
    try:
        group = grp.getgrgid(gid)
    except KeyError:  # no account has it: it was given to this process alone
        return gid in (os.getegid(), *os.getgroups())
    names = {user.pw_name for user in pwd.getpwall() if user.pw_uid == os.geteuid()}
    return names >= {group.gr_name, *group.gr_mem}


def _with_checksum(code: bytes) -> bytes:
    return code + hashlib.sha256(code).digest()


def _is_intact(path: Path) -> bool:
    """Whether a private library with the right checksum is there.

    Loading a truncated library raises no error: it kills the process.
    """
    try:
        stored = path.read_bytes()
    except OSError:
        return False
    return _is_private(path) and stored == _with_checksum(stored[: -hashlib.sha256().digest_size])


def _compile(flags: list[str], target: Path) -> None:
    try:
        compiler = shlex.split(os.environ.get("CC", "")) or ["gcc"]
    except ValueError as error:
        raise Unavailable(f"CC is not a command: {error}") from None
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
    """An address in the OpenMP runtime that the library is linked to."""
    return ctypes.cast(getattr(library, "omp_get_num_threads", 0), ctypes.c_void_p).value
