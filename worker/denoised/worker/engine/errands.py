"""Runs the work of jobs' grammars between passes. A job whose work is not done sits passes out."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from torch import Tensor

from denoised.worker.decoding.grammar.work import Need, Pause, Redraw, Work
from denoised.worker.decoding.strategy import Decision
from denoised.worker.engine.job import Job
from denoised.worker.engine.runner import NOT_A_NUMBER, Runner, is_out_of_memory
from denoised.worker.errors import JobError

_IDLE_WAIT_S = 0.005  # then the engine looks for new commands


@dataclass
class _Errand:
    job: Job
    work: Work[None]
    rows: range  # the job's own among the logits of its last pass
    logits: Tensor | None  # those rows
    need: Need | None = None  # None: it has not started
    owns_logits: bool = False


Outcome = tuple[Job, JobError | None]


class Errands:
    def __init__(self) -> None:
        self._errands: dict[str, _Errand] = {}

    def __bool__(self) -> bool:
        return bool(self._errands)

    def add(self, job: Job, work: Work[None], rows: range, logits: Tensor | None) -> None:
        own = None if logits is None else logits[rows.start : rows.stop]
        self._errands[job.key] = _Errand(job, work, rows, own)
        job.parked = True

    def start(self, job: Job) -> Iterator[Outcome]:
        return self._resume(self._errands[job.key], None)

    def cancel(self, job: Job) -> None:
        self._errands.pop(job.key, None)

    def wait(self) -> None:
        """With no pass to run: sleep a little, if every errand waits for a thread."""
        needs = [errand.need for errand in self._errands.values()]
        futures = [need for need in needs if isinstance(need, Future)]
        if len(futures) == len(needs):
            wait(futures, _IDLE_WAIT_S, FIRST_COMPLETED)

    def run(self, runner: Runner, budget_s: float) -> list[Outcome]:
        """The jobs whose work has ended. Redraws go on in rounds until the budget is spent."""
        ready = [errand for errand in self._errands.values() if _can_go_on(errand.need)]
        outcomes = [outcome for errand in ready for outcome in self._resume(errand, None)]
        deadline = time.perf_counter() + budget_s
        while asking := [e for e in self._errands.values() if isinstance(e.need, Redraw)]:
            outcomes += self._redraw(runner, asking)
            if time.perf_counter() > deadline:
                break
        for errand in list(self._errands.values()):
            outcomes += self._detach(errand)
        return outcomes

    def _resume(self, errand: _Errand, answer: Decision | None) -> Iterator[Outcome]:
        try:
            errand.need = errand.work.send(answer)
        except StopIteration:
            yield self._end(errand, None)
        except JobError as error:
            yield self._end(errand, error)

    def _redraw(self, runner: Runner, asking: list[_Errand]) -> Iterator[Outcome]:
        redraws = []
        for errand in asking:
            assert isinstance(errand.need, Redraw) and errand.logits is not None
            row = errand.need.choice.rows[0] - errand.rows.start
            redraws.append((errand.need, errand.logits[row]))
        try:
            answers = runner.redraw(redraws)
        except (RuntimeError, MemoryError) as error:
            if len(asking) == 1 or not is_out_of_memory(error):
                yield self._starve(asking[0], error)
                return
            answers = None  # retried below, once the error has let go of its tensors
        if answers is None:
            yield from self._redraw(runner, asking[::2])
            yield from self._redraw(runner, asking[1::2])
            return
        for errand, answer in zip(asking, answers, strict=True):
            if answer is None:
                yield self._end(errand, JobError("internal", NOT_A_NUMBER))
            else:
                yield from self._resume(errand, answer)

    def _detach(self, errand: _Errand) -> Iterator[Outcome]:
        """An errand that outlasts the step must not hold on to the whole pass's logits."""
        if errand.logits is not None and not errand.owns_logits:
            try:
                errand.logits, errand.owns_logits = errand.logits.clone(), True
            except (RuntimeError, MemoryError) as error:
                yield self._starve(errand, error)

    def _starve(self, errand: _Errand, error: Exception) -> Outcome:
        if not is_out_of_memory(error):
            raise error
        message = "The worker ran out of memory on this job's grammar."
        return self._end(errand, JobError("internal", message))

    def _end(self, errand: _Errand, error: JobError | None) -> Outcome:
        del self._errands[errand.job.key]
        errand.job.parked = False
        return errand.job, error


def _can_go_on(need: Need | None) -> bool:
    return need is None or isinstance(need, Pause) or (isinstance(need, Future) and need.done())
