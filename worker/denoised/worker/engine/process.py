"""The engine as a worker's child process: take commands, step, report."""

import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

import structlog

from denoised.worker.card import ModelCard
from denoised.worker.errors import LoadError
from denoised.worker.messages import Request, StepReport
from denoised.worker.options import EngineOptions
from denoised.worker.service.logs import configure_logging
from denoised.worker.service.pipe import HEADER, AbortJob, DropJob, Load, LoadFailed, frame

log = structlog.get_logger()


class Stepper(Protocol):
    """What this loop needs of an engine."""

    @property
    def card(self) -> ModelCard: ...
    @property
    def busy(self) -> bool: ...
    def add(self, request: Request, /) -> None: ...
    def abort(self, key: str, /) -> None: ...
    def drop(self, key: str, /) -> None: ...
    def step(self) -> StepReport: ...


class _Parent:
    """The socket to the service. Threads do its reading and writing, so a step never waits."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # or a compiler's helper would hide our death
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued = self._written = 0  # each is counted by one thread
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> object:
        return self._inbox.get()

    def pending(self) -> Iterator[object]:
        for _ in range(self._inbox.qsize()):
            yield self._inbox.get()

    def send(self, message: object) -> None:
        data = frame(message)
        if self._queued == self._written:  # waking the thread takes longer than most writes
            with suppress(OSError):
                data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
        if data:
            self._queued += 1
            self._outbox.put(data)

    def flush(self) -> None:
        self._outbox.put(None)
        self._writer.join()

    def _read(self) -> None:
        with (
            suppress(OSError, EOFError, pickle.UnpicklingError),
            self._socket.makefile("rb") as file,
        ):
            while len(header := file.read(HEADER.size)) == HEADER.size:
                sent = pickle.loads(file.read(HEADER.unpack(header)[0]))
                for message in sent if isinstance(sent, list) else [sent]:
                    self._inbox.put(message)
        # However the parent ended, its end of the socket closed. Leave even in mid-step.
        os._exit(0)

    def _write(self) -> None:
        with suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._socket.sendall(data)
                self._written += 1


def serve(load: Callable[[EngineOptions], Stepper]) -> None:
    """Run an engine for the parent at the other end of the socket in `sys.argv[1]`."""
    # A terminal and service managers signal the whole group, and a drain needs the engine alive.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    parent = _Parent(int(sys.argv[1]))
    order = parent.receive()
    assert isinstance(order, Load)
    configure_logging(order.log_level, order.log_format)
    structlog.contextvars.bind_contextvars(worker=order.worker_name)
    try:
        _run(load(order.options), parent)
    except LoadError as error:
        parent.send(LoadFailed(str(error)))
    except Exception:
        log.exception("engine failed")
    parent.flush()
    os._exit(1)  # a broken device can hang the interpreter's own exit


def _run(core: Stepper, parent: _Parent) -> None:
    parent.send(core.card)
    while True:
        if not core.busy:
            _obey(core, parent.receive())
        for command in parent.pending():
            _obey(core, command)
        if core.busy:
            parent.send(core.step())


def _obey(core: Stepper, command: object) -> None:
    match command:
        case Request():
            core.add(command)
        case AbortJob(key):
            core.abort(key)
        case DropJob(key):
            core.drop(key)


def _load_core(options: EngineOptions) -> Stepper:
    # Not at the top: torch takes seconds to import, and the parent must be watched meanwhile.
    try:
        from denoised.worker.engine.load import load_core
    except ModuleNotFoundError as error:
        advice = 'In a clone of Denoised, install it with: pip install ".[worker]"'
        raise LoadError(f"A worker needs {error.name}. {advice}") from None
    core = load_core(options)
    core.compiler.prepare()  # or the first job with a grammar would hold up the others
    return core


if __name__ == "__main__":
    serve(_load_core)
