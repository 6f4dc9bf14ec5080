"""Rank 0's side of a group: it starts, calls, watches and stops the other ranks."""

import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import structlog

from denoised.runtime.channel import ChannelClosed
from denoised.runtime.children import Child, cause_of_exit
from denoised.runtime.logs import logger, logging_settings
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.ranks import process
from denoised.worker.engine.ranks.group import Group, GroupError
from denoised.worker.engine.ranks.heartbeats import Heartbeats
from denoised.worker.engine.ranks.messages import Call, Connect, LoadLayers
from denoised.worker.errors import EngineFailure, LoadError
from denoised.worker.kernels.platform import choose_device
from denoised.worker.messages import LoadFailed

_EXIT_S = 5  # to wait for a killed rank, which a device's driver can hold up
_CAUSE_S = 2  # to wait for the watching thread to say which rank was lost


def choose_devices(name: str, size: int) -> list[str]:
    """Each rank's device: those that `--device` lists, or GPUs in a row. Raises LoadError."""
    if "," in name:
        return [str(choose_device(each.strip())) for each in name.split(",")]
    first = choose_device(name)
    if first.type == "cpu":
        return ["cpu"] * size
    try:
        return [str(choose_device(f"cuda:{first.index + rank}")) for rank in range(size)]
    except LoadError as error:
        raise LoadError(f"--tensor-parallel {size} needs a GPU for each rank. {error}") from None


class Leader:
    """The followers start at the first `start_loading`. If one is lost, all are killed.

    Every later call then raises EngineFailure. A worker's engine gives `on_lost`, which is called
    with the cause, from another thread. Its followers in turn kill the engine if it is frozen.
    """

    def __init__(
        self, options: EngineOptions, on_lost: Callable[[str], object] | None = None
    ) -> None:
        self.devices = choose_devices(options.device, options.tensor_parallel)
        self.group = Group(0, self.devices)
        self.followers: list[Child] = []
        self._timeout_s, self._on_lost = options.rank_timeout_s, on_lost
        self._connected = False
        self._cause: str | None = None  # why the group was lost
        self._ended = threading.Event()

    def start_loading(self, call: LoadLayers) -> None:
        """Have the followers load their parts, while rank 0 loads its own."""
        if not self.followers:
            started: Future[None] = Future()
            context = structlog.contextvars.get_contextvars()
            threading.Thread(target=self._supervise, args=[started, context], daemon=True).start()
            try:
                started.result()
            except OSError as error:
                raise LoadError(f"A rank's process could not be made: {error}.") from error
            pids = [follower.process.pid for follower in self.followers]
            logger().info("ranks started", devices=self.devices, pids=pids)
        with self.in_step():
            self.send(call)

    def finish_loading(self) -> dict[str, bytes]:
        """Wait for the followers, and connect. Returns the digests of the tensors they read."""
        with self.in_step():
            digests = {name: digest for each in self.answers() for name, digest in each.items()}
            if not self._connected:
                with tempfile.TemporaryDirectory(prefix="denoised-") as folder:
                    self.send(call := Connect(str(Path(folder, "store"))))
                    self.group.connect(call.path, self._timeout_s)
                    self.answers()
                self._connected = True
        return digests

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wraps a call and its answers. An error between them ends the group."""
        if self._ended.is_set():
            raise EngineFailure(
                self._cause or "The ranks were stopped by an error or an interrupt."
            )
        try:
            yield
        except (ChannelClosed, GroupError) as error:
            self._ended.wait(_CAUSE_S)
            self._cause = self._cause or str(error) or "A rank has closed its channel."
            self.stop()
            raise EngineFailure(self._cause) from error
        except BaseException:
            self.stop()
            raise

    def send(self, call: Call) -> None:
        for follower in self.followers:
            follower.channel.send(call)

    def answers(self) -> list[Any]:
        """Wait for each follower's answer to the last call. Raises LoadError."""
        answers = []
        for follower in self.followers:
            answers.append(answer := follower.channel.receive_one())
            if isinstance(answer, LoadFailed):
                raise LoadError(answer.message)
        return answers

    def stop(self) -> None:
        self._ended.set()
        self._kill()
        for follower in self.followers:
            follower.channel.close()

    def _supervise(self, started: Future[None], log_context: dict[str, Any]) -> None:
        """Start the followers, and watch them. The kernel kills them when this thread ends."""
        structlog.contextvars.bind_contextvars(**log_context)
        try:
            heartbeats = self._start(log_context)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while not (cause := heartbeats.tick() or self._first_exit()):
            pass
        if not self._ended.is_set():
            self._cause = cause
            self._kill()
            if self._on_lost:
                self._on_lost(cause)
            self._ended.set()
            self.group.abort()

    def _start(self, log_context: dict[str, Any]) -> Heartbeats:
        others = range(1, len(self.devices))
        with tempfile.TemporaryFile() as shared:
            shared.truncate(len(self.devices))
            for rank in others:
                self.followers.append(child := Child(process.__name__, files=[shared.fileno()]))
                child.channel.send(
                    process.Start(
                        *(rank, self.devices, shared.fileno(), self._timeout_s),
                        kills_leader=self._on_lost is not None,
                        logging=logging_settings(),
                        log_context=log_context,
                    )
                )
            return Heartbeats(shared.fileno(), 0, others, self._timeout_s)

    def _first_exit(self) -> str | None:
        for rank, follower in enumerate(self.followers, 1):
            if (code := follower.process.poll()) is not None:
                return cause_of_exit(f"Rank {rank}", code)
        return None

    def _kill(self) -> None:
        for follower in self.followers:
            follower.process.kill()
        for follower in self.followers:
            with suppress(subprocess.TimeoutExpired):
                follower.process.wait(_EXIT_S)
