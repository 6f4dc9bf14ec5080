"""Runs grammars' work between passes. A sequence is not scheduled until its work is done."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

from denoised.worker.engine.executor import NOT_A_NUMBER, Executor, Logits
from denoised.worker.engine.guard import job_error
from denoised.worker.engine.sequence import Sequence
from denoised.worker.errors import JobError
from denoised.worker.grammar.work import Need, Pause, Redraw, Work
from denoised.worker.sampling.draws import Purpose
from denoised.worker.sampling.metadata import SamplingMetadata, SamplingRequest
from denoised.worker.sampling.step import Decision

_IDLE_WAIT_S = 0.005  # then the engine looks for new commands
_OUT_OF_MEMORY = "The worker ran out of memory on this job's grammar."


@dataclass
class _Task:
    seq: Sequence
    work: Work[None]
    first_row: int  # of `logits`, among all the logits of its pass
    logits: Logits | None  # the sequence's rows in its last pass
    need: Need | None = None  # None until it has started
    copied: bool = False  # `logits` no longer keeps the whole pass's alive

    def row_to_redraw(self) -> Logits:
        assert isinstance(self.need, Redraw) and self.logits is not None
        (row,) = self.need.candidates.rows
        if row < self.first_row:
            raise IndexError(row)
        return self.logits[row - self.first_row]


class FinishedTask(NamedTuple):
    seq: Sequence
    error: JobError | None


class GrammarTasks:
    def __init__(self, executor: Executor, vocab_size: int) -> None:
        self.tasks: dict[str, _Task] = {}
        self._executor, self._vocab_size = executor, vocab_size

    def add(self, seq: Sequence, work: Work[None], first_row: int, logits: Logits | None) -> None:
        self.tasks[seq.key] = _Task(seq, work, first_row, logits)
        seq.waits_for_grammar = True

    def start(self, seq: Sequence, work: Work[None]) -> Iterator[FinishedTask]:
        """Add the work that comes before a sequence's first pass, and run it until it must wait."""
        self.add(seq, work, 0, None)
        return self._resume(self.tasks[seq.key], None)

    def cancel(self, seq: Sequence) -> None:
        if task := self.tasks.pop(seq.key, None):
            task.work.close()  # this cancels a compile that no other job waits for

    def wait(self) -> None:
        """Sleep briefly if every task is waiting for a thread. For steps that ran no pass."""
        needs = [task.need for task in self.tasks.values()]
        futures = [need for need in needs if isinstance(need, Future)]
        if len(futures) == len(needs):
            wait(futures, _IDLE_WAIT_S, FIRST_COMPLETED)

    def run(self, budget_s: float) -> list[FinishedTask]:
        """Resume the tasks that are ready, then serve redraws in rounds for about `budget_s`."""
        ready = [task for task in self.tasks.values() if _is_ready(task.need)]
        finished = [each for task in ready for each in self._resume(task, None)]
        deadline = time.perf_counter() + budget_s
        while asking := [task for task in self.tasks.values() if isinstance(task.need, Redraw)]:
            finished += self._redraw(asking)
            if time.perf_counter() > deadline:
                break
        for task in list(self.tasks.values()):
            finished += self._copy_logits(task)
        return finished

    def _resume(self, task: _Task, decision: Decision | None) -> Iterator[FinishedTask]:
        try:
            task.need = task.work.send(decision)
            if isinstance(task.need, Redraw):
                task.row_to_redraw()  # here a wrong row fails only its own job
        except StopIteration:
            yield self._finish(task, None)
        except Exception as error:
            yield self._finish(task, job_error(error))

    def _redraw(self, tasks: list[_Task]) -> Iterator[FinishedTask]:
        """Serve the tasks' redraws in one batch, which is halved if memory runs out."""
        if (decisions := self._resample(tasks)) is not None:
            for task, decision in zip(tasks, decisions, strict=True):
                if decision is None:
                    yield self._finish(task, JobError("internal", NOT_A_NUMBER))
                else:
                    yield from self._resume(task, decision)
        elif len(tasks) == 1:
            yield self._finish(tasks[0], JobError("internal", _OUT_OF_MEMORY))
        else:
            yield from self._redraw(tasks[::2])
            yield from self._redraw(tasks[1::2])

    def _resample(self, tasks: list[_Task]) -> list[Decision | None] | None:
        """None if memory ran out."""
        requests, rows = [], []
        for task in tasks:
            assert isinstance(task.need, Redraw)
            # One position has no order, so a plugin's need not run.
            params = replace(task.need.params, unmask_order="confidence")
            requests.append(SamplingRequest(task.need.candidates, params))
            rows.append(task.row_to_redraw())
        try:
            chunk_logits = self._executor.chunk_logits
            sampling = SamplingMetadata(requests, self._vocab_size, chunk_logits, Purpose.REDRAW)
            return self._executor.resample(sampling, rows).result()
        except MemoryError:
            return None

    def _copy_logits(self, task: _Task) -> Iterator[FinishedTask]:
        """A task that outlasts the step must not keep the whole pass's logits alive."""
        if task.logits is not None and not task.copied:
            try:
                task.logits, task.copied = self._executor.copy(task.logits), True
            except MemoryError:
                yield self._finish(task, JobError("internal", _OUT_OF_MEMORY))

    def _finish(self, task: _Task, error: JobError | None) -> FinishedTask:
        del self.tasks[task.seq.key]
        task.seq.waits_for_grammar = False
        return FinishedTask(task.seq, error)


def _is_ready(need: Need | None) -> bool:
    return need is None or isinstance(need, Pause) or (isinstance(need, Future) and need.done())
