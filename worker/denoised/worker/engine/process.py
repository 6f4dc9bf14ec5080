"""The engine as a worker's child process: take commands, step, report."""

import os
from collections.abc import Callable
from typing import Protocol

import structlog

from denoised.runtime.channel import BlockingChannel, ChannelClosed
from denoised.runtime.children import connect_to_parent, die_with_parent, ignore_signals
from denoised.runtime.logs import configure_logging
from denoised.worker.config.card import ModelCard
from denoised.worker.config.options import EngineOptions
from denoised.worker.errors import EngineFailure, LoadError
from denoised.worker.messages import AbortJob, Ack, DropJob, Load, LoadFailed, Request, StepReport

log = structlog.get_logger()

# Reports that the service has not acknowledged. Two let a step overlap the service's work on the
# one before. More would only delay aborts and fill memory.
_REPORTS_AHEAD = 2


class Stepper(Protocol):
    """The part of `EngineCore` that this loop uses. Tests give it scripted engines."""

    @property
    def card(self) -> ModelCard: ...
    @property
    def busy(self) -> bool: ...
    def add(self, request: Request, /) -> None: ...
    def abort(self, key: str, /) -> None: ...
    def drop(self, key: str, /) -> None: ...
    def step(self) -> StepReport: ...


def serve(load: Callable[[EngineOptions], Stepper]) -> None:
    """Run an engine for the parent at the other end of the socket in `sys.argv[1]`."""
    # A terminal and service managers signal the whole group, and a drain needs the engine alive.
    ignore_signals()
    die_with_parent()
    parent = connect_to_parent()
    try:
        _load_and_run(load, parent)
    except ChannelClosed:
        os._exit(0)
    except EngineFailure as error:
        _give_up(str(error))
    except Exception:
        log.exception("engine failed")
    os._exit(1)  # a broken device can hang the interpreter's own exit


def _give_up(cause: str) -> None:
    log.error(cause)
    os._exit(1)


def _load_and_run(load: Callable[[EngineOptions], Stepper], parent: BlockingChannel) -> None:
    (first,) = parent.receive(wait=True)
    assert isinstance(first, Load)
    configure_logging(first.log_level, first.log_format)
    structlog.contextvars.bind_contextvars(worker=first.worker_name)
    try:
        _run(load(first.options), parent)
    except LoadError as error:
        parent.send(LoadFailed(str(error)))


def _run(core: Stepper, parent: BlockingChannel) -> None:
    parent.send(core.card)
    credit = _REPORTS_AHEAD
    while True:
        for message in parent.receive(wait=not (core.busy and credit)):
            credit += isinstance(message, Ack)
            _handle(core, message)
        if core.busy and credit:
            parent.send(core.step())
            credit -= 1


def _handle(core: Stepper, command: object) -> None:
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
        from denoised.worker.engine.ranks.leader import Leader
        from denoised.worker.engine.threads import ThreadCount
    except ModuleNotFoundError as error:
        advice = 'In a clone of Denoised, install it with: pip install ".[worker]"'
        raise LoadError(f"A worker needs {error.name}. {advice}") from None
    leader = Leader(options, on_lost=_give_up) if options.tensor_parallel > 1 else None
    core = load_core(options, leader=leader)
    core.compiler.prepare()  # or the first job with a grammar would hold up the others
    if core.card.device == "cpu" and not leader:
        core.threads = ThreadCount()
    return core


if __name__ == "__main__":
    serve(_load_core)
