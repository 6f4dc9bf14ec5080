"""Keep one worker running for each share of the machine."""

import asyncio
import time
from dataclasses import replace

import structlog

from denoised.worker.service.errors import WorkerFailure
from denoised.worker.service.fanout import Share, divide
from denoised.worker.service.loop import race
from denoised.worker.service.report import Report
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.service.signals import StopSignals
from denoised.worker.service.worker_child import WorkerChild

log = structlog.get_logger()

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
_STEADY_S = 60.0  # a worker that served for this long starts its back-off afresh
_MAX_FAILED_STARTS = 5


class Supervisor:
    def __init__(self, settings: WorkerSettings, name: str, engine_module: str) -> None:
        self._seats = [_Seat(share, engine_module) for share in divide(settings, name)]

    async def run(self, signals: StopSignals) -> None:
        """Returns when no worker is left. Raises WorkerFailure if one was given up on.

        A drain that was asked for is a success, whatever was given up on before it.
        """
        async with asyncio.TaskGroup() as group:
            for seat in self._seats:
                group.create_task(seat.keep(signals))
        for seat in self._seats:
            if seat.failure and not (seat.has_served and signals.first.is_set()):
                raise WorkerFailure(seat.failure)

    def reports(self) -> list[Report]:
        return [seat.report for seat in self._seats if not seat.retired]


class _Seat:
    """One worker's place, through all its restarts."""

    def __init__(self, share: Share, engine_module: str) -> None:
        self.retired = False
        self.has_served = False
        self.failure: str | None = None
        self._share = share
        self._engine_module = engine_module
        self._child: WorkerChild | None = WorkerChild(share, engine_module)
        self._restarts = 0

    @property
    def report(self) -> Report:
        absent = Report(self._share.name, "failed" if self.failure else "restarting")
        return replace(self._child.report if self._child else absent, restarts=self._restarts)

    async def keep(self, signals: StopSignals) -> None:
        name, failed_starts, pause_s = self._share.name, 0, _FIRST_PAUSE_S
        while child := self._child:
            began = time.monotonic()
            ended = await child.run(signals)
            self._child = None
            if ended.retired or signals.first.is_set():
                self.retired = True
                log.info("worker stopped", worker=name, cause=ended.cause)
                return
            self.has_served |= child.has_joined
            failed_starts = 0 if child.has_joined else failed_starts + 1
            if failed_starts >= _MAX_FAILED_STARTS or (ended.refused and not self.has_served):
                self.failure = f"Worker {name} cannot start: {ended.cause}"
                if self.has_served:
                    log.error("giving up on a worker", worker=name, cause=ended.cause)
                else:
                    signals.stop(now=False)  # better to fail at launch than to run short, unseen
                return
            if child.has_joined and time.monotonic() - began >= _STEADY_S:
                pause_s = _FIRST_PAUSE_S
            log.warning("worker died", worker=name, cause=ended.cause, restart_in_s=pause_s)
            await race(asyncio.sleep(pause_s), signals.first.wait())
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            if not signals.first.is_set():
                self._child = WorkerChild(self._share, self._engine_module)
                self._restarts += 1
