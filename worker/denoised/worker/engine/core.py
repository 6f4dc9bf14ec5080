"""The step loop: apply aborts, schedule, run one forward pass, decide, report."""

import time
from itertools import islice

import torch

from denoised.worker.card import ModelCard
from denoised.worker.decoding.start import start_strategy
from denoised.worker.decoding.strategy import Decision
from denoised.worker.engine.job import Job
from denoised.worker.engine.runner import Runner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.log import logger
from denoised.worker.messages import Failure, Progress, Request, StepReport


class Core:
    def __init__(self, card: ModelCard, scheduler: Scheduler, runner: Runner) -> None:
        self.card, self.scheduler, self.runner = card, scheduler, runner
        self._updates: list[Progress | Failure] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.jobs or self._updates)

    def add(self, request: Request) -> None:
        strategy = start_strategy(request, self.card, self.runner.decider.draws)
        job = Job(request, self.card, strategy)
        if job.ended:  # its last worker got as far as a limit
            self._updates.append(job.progress([]))
        else:
            self.scheduler.add(job)

    def abort(self, key: str) -> None:
        """End a job with the tokens that are final so far."""
        if job := self.scheduler.jobs.get(key):
            job.abort()
            self._updates.append(job.progress([]))
            self.scheduler.remove(job)

    def drop(self, key: str) -> None:
        """Forget a job without a word."""
        self._updates = [update for update in self._updates if update.key != key]
        if job := self.scheduler.jobs.get(key):
            self.scheduler.remove(job)

    def step(self) -> StepReport:
        started = time.perf_counter()
        # An ending that is already known does not wait behind a pass.
        jobs = [] if self._updates else self.scheduler.schedule()
        rows = sum(job.feed.rows for job in jobs if job.feed)
        if jobs and (decisions := self._run(jobs, rows)) is not None:
            answers, seconds = iter(decisions), time.perf_counter() - started
            for job in jobs:
                assert job.feed is not None
                self._advance(job, list(islice(answers, len(job.feed.choices))), seconds)
        updates, self._updates = self._updates, []
        pool = self.scheduler.pool
        seconds, kv_used = time.perf_counter() - started, 1 - pool.available / pool.size
        return StepReport(updates, seconds, len(jobs), rows, self.scheduler.waiting, kv_used)

    def _run(self, jobs: list[Job], rows: int) -> list[Decision | None] | None:
        """None if memory ran out. The pass has then changed nothing that its retry reads."""
        try:
            return self.runner.run(jobs)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        if len(jobs) == 1:
            self._fail(jobs[0], f"The worker ran out of memory on this job's {rows} rows alone.")
        else:
            self.scheduler.row_budget = rows // 2
            logger().warning("out of memory: shrinking the batch", rows=rows, jobs=len(jobs))
        return None

    def _advance(self, job: Job, decisions: list[Decision | None], seconds: float) -> None:
        sound = [decision for decision in decisions if decision is not None]
        if len(sound) < len(decisions):
            self._meet_nan(job)
            return
        if progress := job.advance(sound, seconds):
            self._updates.append(progress)
        self.scheduler.publish(job)
        if job.ended:
            self.scheduler.remove(job)

    def _meet_nan(self, job: Job) -> None:
        """A job that may have caught it from another's pages computes its own before it fails."""
        own_fault = not job.borrows
        self.scheduler.discard_cache(job)
        if own_fault:
            self._fail(job, "The model's output for this job was not a number (NaN or infinity).")

    def _fail(self, job: Job, message: str) -> None:
        self._updates.append(Failure(job.key, "internal", message))
        self.scheduler.remove(job)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or "can't allocate memory" in str(error)
