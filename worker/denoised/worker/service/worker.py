"""One worker: it loads its engine, joins the queue, serves jobs, drains and leaves."""

import asyncio
from contextlib import suppress

import structlog
from prometheus_client.core import Metric

from denoised.runtime.event_loop import StopSignals, race
from denoised.store.errors import StoreError
from denoised.worker.config.card import ModelCard
from denoised.worker.errors import EngineFailure, ModelConflict
from denoised.worker.messages import Load
from denoised.worker.service.engine_client import EngineClient, engine_child
from denoised.worker.service.queue.claimer import Claimer
from denoised.worker.service.queue.connection import QueueConnection
from denoised.worker.service.queue.intake import Intake
from denoised.worker.service.queue.membership import Membership
from denoised.worker.service.queue.running import RunningJobs
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.service.telemetry.probes import Report, State

log = structlog.get_logger()

_LAST_WRITE_S = 2.0  # for each of the last two writes, should Redis be down
_POLL_S = 0.01


class Worker:
    """Runs the loops in `queue/` around a loaded engine."""

    def __init__(
        self,
        settings: WorkerSettings,
        name: str,
        card: ModelCard,
        engine: EngineClient,
        connection: QueueConnection,
    ) -> None:
        self._settings = settings
        self._card = card
        self._connection = connection
        self._running = RunningJobs(settings, name, card, engine, connection)
        self._claimer = Claimer(settings, name, card, connection, self._running)
        self._member = Membership(settings, name, card, connection, self._running, self._claimer)
        self._intake = Intake(
            settings, card.context_length, connection, self._member.join, self._claimer
        )

    @property
    def state(self) -> State:
        if self._claimer.draining:
            return "draining"
        return "server down" if self._connection.down else "ready"

    def metrics(self) -> list[Metric]:
        running = self._running
        return running.telemetry.metrics.read(
            jobs=running.load, tokens=running.meter.tokens, kv_used=running.kv_used
        )

    async def run(self, signals: StopSignals, joined: asyncio.Event) -> None:
        blame = False
        try:
            await race(self._serve(joined), self._drain(signals))
        except BaseException as error:
            # A job may be behind any crash, and must not go round the fleet for ever.
            blame = not isinstance(error, StoreError | ModelConflict)
            raise
        finally:
            await self._leave(blame)
            self._running.telemetry.close()

    async def _serve(self, joined: asyncio.Event) -> None:
        await self._member.join()
        joined.set()
        log.info(
            "worker ready",
            queue=self._settings.queue,
            server=self._connection.store.address,
            model=self._card.name,
            device=self._card.device,
        )
        await race(self._running.publisher.run(), self._work())

    async def _work(self) -> None:
        """Run until the claimer is done. The other loops end only by raising."""
        try:
            await race(
                self._member.keep_tenants(),
                self._intake.run(),
                self._claim(),
                self._claimer.listen(),
                self._running.open_short_jobs(),
                self._running.open_long_jobs(),
                self._running.read_engine(),
                self._member.send_heartbeats(),
                self._member.sweep(),
                self._watch_engine(),
            )
        except EngineFailure:
            # Jobs that ended before the crash are not to be blamed for it.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._running.publisher.flush(), _LAST_WRITE_S)
            raise

    async def _claim(self) -> None:
        await self._intake.caught_up.wait()
        await self._claimer.run()

    async def _drain(self, signals: StopSignals) -> None:
        await signals.first.wait()
        log.info(
            "draining", cause="signal", jobs=self._running.load, drain_s=self._settings.drain_s
        )
        self._claimer.drain()
        await race(signals.second.wait(), asyncio.sleep(self._settings.drain_s), self._idle())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._endings_stored(), _LAST_WRITE_S)

    async def _endings_stored(self) -> None:
        """Wait for unsent endings, so that their jobs are logged and do not run again."""
        while any(job.ending for job in self._running.jobs.values()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _idle(self) -> None:
        """Wait until no job is left. The claimer sees that too, but only while Redis is up."""
        while self._running.jobs:  # noqa: ASYNC110
            await asyncio.sleep(self._settings.beat_s)

    async def _watch_engine(self) -> None:
        """Raise EngineFailure when a step takes longer than `watchdog_s`."""
        # Counted in ticks, so that time in which this process was itself frozen is left out.
        limit_s = self._settings.watchdog_s
        tick_s, silent_s = min(1.0, limit_s / 4), 0.0
        while silent_s < limit_s:
            steps, was_busy = self._running.meter.steps, self._running.in_engine
            await asyncio.sleep(tick_s)
            stuck = was_busy and self._running.meter.steps == steps
            stuck &= not self._running.publisher.is_full  # which holds the engine back
            silent_s = silent_s + tick_s if stuck else 0.0
        raise EngineFailure(f"A step has taken more than {limit_s:g} s, the limit (watchdog_s).")

    async def _leave(self, blame: bool) -> None:
        try:
            handed_back = await asyncio.wait_for(self._member.leave(blame=blame), _LAST_WRITE_S)
        except (TimeoutError, StoreError):
            if self._running.jobs:
                log.warning("jobs left to their leases", jobs=len(self._running.jobs))
        else:
            if handed_back:
                log.info("jobs handed back", jobs=handed_back)


class Lifecycle:
    """Starts the engine process, loads the model, and then runs a Worker."""

    def __init__(
        self, settings: WorkerSettings, name: str, connection: QueueConnection, engine_module: str
    ) -> None:
        self.joined = asyncio.Event()
        self._settings = settings
        self._name = name
        self._connection = connection
        self._engine_module = engine_module
        self._worker: Worker | None = None

    async def run(self, signals: StopSignals) -> None:
        settings, name = self._settings, self._name
        async with engine_child(self._engine_module) as engine:
            message = Load(settings.engine_options(), settings.log_level, settings.log_format, name)
            loading = asyncio.create_task(engine.load(message))
            await race(loading, signals.first.wait())
            if not signals.first.is_set():
                self._worker = Worker(settings, name, loading.result(), engine, self._connection)
                await self._worker.run(signals, self.joined)

    def reports(self) -> list[Report]:
        if self._worker is None or not self.joined.is_set():
            return [Report(self._name, "starting")]
        return [Report(self._name, self._worker.state, self._worker.metrics())]
