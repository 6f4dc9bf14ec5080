"""Starts, watches and stops child processes. A child does not outlive its parent.

There are two kinds:

- One of our modules (`Child`, `async_child`) has a channel to its parent, and calls
  `connect_to_parent`. It exits when the channel closes, which happens however the parent ends.
- A program with no channel (`run_program`) is stopped with SIGTERM. On Linux the kernel sends that
  signal if the parent is killed.
"""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

from denoised.runtime.channel import BlockingChannel, Channel

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_EXIT_POLL_S = 0.005  # for a child that is already on its way out
_WATCH_POLL_S = 0.5
_T = TypeVar("_T")

Process = subprocess.Popen[bytes]


class ChildError(Exception):
    """A child process could not start, or has stopped. The message is for the user."""


# Our modules


def module_command(module: str) -> list[str]:
    # -P: a file in the working directory must not shadow one of our imports.
    return [sys.executable, "-P", "-m", module]


class Child:
    """Runs a module for a caller that has no event loop. Raises OSError.

    `env` is added to our environment. With `own_session` the child misses the terminal's signals,
    so that we choose when it stops. It inherits the descriptors in `files`.
    """

    def __init__(
        self,
        module: str,
        *,
        env: Mapping[str, str] = {},
        own_session: bool = False,
        files: Sequence[int] = (),
    ) -> None:
        self.process, end = _spawn(module, env, own_session, files)
        self.channel = BlockingChannel(end)

    def stop(self, grace_s: float = 0) -> None:
        """Close the channel, and kill the child if it is still running after `grace_s`."""
        self.channel.close()
        _wait_or_kill(self.process, grace_s)


@dataclass(frozen=True)
class AsyncChild:
    process: Process
    channel: Channel

    async def wait(self) -> int:
        """Wait for the exit code. It polls, so call it only once the channel has closed."""
        while (code := self.process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_EXIT_POLL_S)
        return code


@asynccontextmanager
async def async_child(
    module: str, *, grace_s: float = 0, env: Mapping[str, str] = {}, own_session: bool = False
) -> AsyncIterator[AsyncChild]:
    """Like `Child`, in an event loop. The child is stopped at the end of the block.

    With `own_session`, its own children are killed too, even if it has already exited.
    """
    process, end = _spawn(module, env, own_session)
    child = AsyncChild(process, await Channel.open(end))
    try:
        yield child
    finally:
        child.channel.abort()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await child.wait()
        if own_session:
            with suppress(ProcessLookupError, PermissionError):  # the second on macOS, for zombies
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        await child.wait()


def _spawn(
    module: str, env: Mapping[str, str], own_session: bool, files: Sequence[int] = ()
) -> tuple[Process, socket.socket]:
    """The module's one argument is the descriptor of its end of a socket pair."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [*module_command(module), str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *files],
            stdin=subprocess.DEVNULL,
            env={**os.environ, **env},
            start_new_session=own_session,
        )
        return process, ours.dup()


def parent_socket() -> socket.socket:
    """In a child: its end of the channel. Call it once."""
    return socket.socket(fileno=int(sys.argv[1]))


def _exit_now() -> None:
    os._exit(0)


def connect_to_parent(on_close: Callable[[], object] | None = _exit_now) -> BlockingChannel:
    """In a child: open the channel. A thread calls `on_close` when the parent's end closes.

    By default that ends the process, even in the middle of its work. With None there is no thread,
    and the child finds out when it next uses the channel.
    """
    parent = BlockingChannel(parent_socket())

    def watch(then: Callable[[], object]) -> None:
        parent.wait_until_closed()
        then()

    if on_close:
        threading.Thread(target=watch, args=[on_close], daemon=True).start()
    return parent


def die_with_parent() -> None:
    """In a child, on Linux: be killed, even if frozen, when the thread that started us ends."""
    if ask_kernel := _signal_on_parent_death(signal.SIGKILL):
        ask_kernel()


def call_in_fork(work: Callable[[], _T]) -> _T:
    """Run `work` in a fork, whose exit ends its threads and frees its memory.

    The caller must have no other threads. Raises ChannelClosed if the fork crashes.
    """
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            BlockingChannel(theirs).send(work())
        finally:
            os._exit(0)
    theirs.close()
    try:
        with closing(BlockingChannel(ours)) as channel:
            return cast(_T, channel.receive_one())
    finally:
        os.waitpid(pid, 0)


# Programs with no channel


@contextmanager
def run_program(
    command: Sequence[str], log: Path, *, grace_s: float, **options: Any
) -> Iterator[Process]:
    """Run a program in its log's folder during the block. It then has `grace_s` to obey SIGTERM.

    Call it from the main thread. `options` go to Popen.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # it misses Ctrl-C, so we choose the order of stopping
            preexec_fn=_signal_on_parent_death(signal.SIGTERM),
            **options,
        )
    try:
        yield process
    finally:
        with uninterrupted():
            process.terminate()
            _wait_or_kill(process, grace_s)


def _signal_on_parent_death(number: int) -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))


def last_log_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it wrote nothing"


# Both kinds


def _wait_or_kill(process: Process, grace_s: float) -> None:
    try:
        process.wait(grace_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def watching(process: Process, on_exit: Callable[[int], str | None]) -> Iterator[None]:
    """Call `on_exit` with the exit code if the child exits during the block.

    If it returns a message, we cannot go on without that child: this process gets SIGTERM until
    the block ends, and ChildError is then raised with the message.
    """
    done = threading.Event()
    failure: str | None = None

    def watch() -> None:
        nonlocal failure
        while process.poll() is None and not done.is_set():
            done.wait(_WATCH_POLL_S)
        if process.returncode is not None:
            failure = on_exit(process.returncode)
        while failure and not done.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
            done.wait(_WATCH_POLL_S)

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        try:
            watcher.start()
            yield
        finally:
            done.set()
            watcher.join()
    finally:  # also if our own SIGTERM has interrupted the join
        if failure:
            raise ChildError(failure)


def cause_of_exit(subject: str, code: int) -> str:
    if code == -signal.SIGKILL:
        return f"{subject} was killed (SIGKILL), perhaps because the machine ran out of memory."
    if code < 0:
        return f"{subject} died of signal {-code} ({signal.strsignal(-code)})."
    return f"{subject} failed with exit code {code}. The log above has the cause."


# Signals


def unwind_on_signals() -> None:
    """Make SIGTERM and a closed terminal run the same clean-up as Ctrl-C."""

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, leave)


def ignore_signals() -> None:
    """Ignore the stop signals from now on.

    A worker's children do, since a terminal or service manager signals every process, and the
    worker needs them while it drains.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore the stop signals during the block, so that a second Ctrl-C cuts no clean-up short."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    ignore_signals()
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
