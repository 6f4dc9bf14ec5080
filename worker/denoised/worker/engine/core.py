"""The step loop: schedule, run one forward pass, advance each sequence, report."""

import time
from collections.abc import Iterable
from itertools import islice

from denoised.protocol.events import FinishReason
from denoised.runtime.logs import logger
from denoised.worker.config.card import ModelCard
from denoised.worker.engine.drafting import DraftPlanner
from denoised.worker.engine.executor import NOT_A_NUMBER, Executor, Logits
from denoised.worker.engine.forward_batch import ForwardBatch, build_batch
from denoised.worker.engine.grammar_tasks import FinishedTask, GrammarTasks
from denoised.worker.engine.guard import job_error
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.engine.sequence import Sequence
from denoised.worker.engine.threads import ThreadCount
from denoised.worker.errors import JobError, OrderError
from denoised.worker.grammar.compiler import Compiler
from denoised.worker.messages import Failure, Progress, Request, StepReport
from denoised.worker.sampling.step import Decision

# A redraw samples a position again, from the same logits, after a grammar has refused its token.
_REDRAW_SHARE = 0.1  # redraws may take this share of a pass's time before the next pass


class EngineCore:
    """Call `step` while it is `busy`. Jobs are added, aborted and dropped between steps."""

    def __init__(
        self,
        card: ModelCard,
        scheduler: Scheduler,
        executor: Executor,
        drafts: DraftPlanner | None = None,
    ) -> None:
        self.card, self.scheduler, self.executor = card, scheduler, executor
        self.compiler = Compiler(card)
        self.threads: ThreadCount | None = None  # only in a process of its own: torch has one count
        self._drafts = drafts or DraftPlanner()
        self._guard = scheduler.guard
        self._grammars = GrammarTasks(executor, card.vocab_size)
        self._with_deadline: dict[str, Sequence] = {}
        self._updates: list[Progress | Failure] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._updates)

    def step(self) -> StepReport:
        """Run one forward pass over the sequences that fit, and report what has changed."""
        started = time.perf_counter()
        # Updates that are ready, such as an abort's, do not wait behind a pass.
        seqs, rows = ([], 0) if self._updates else self.scheduler.schedule()
        drafter = bool(seqs) and seqs[0].waits_for_drafter
        if seqs and (batch := self._build_batch(seqs)):
            try:
                pending = self.executor.submit(batch)
                decisions = pending.result()
            except MemoryError:
                self._handle_out_of_memory(seqs, rows)
            except OrderError as error:
                self._handle_failed_order(seqs, error)
            else:
                seconds = time.perf_counter() - started
                self._postprocess(seqs, decisions, pending.logits, seconds)
                self._drafts.plan(rows, seconds, drafter=drafter)
                if self.threads:
                    self.threads.after_step(seconds)
        self._end_failed()
        if self._grammars.tasks:
            self._run_grammars(time.perf_counter() - started, idle=not (seqs or self._updates))
        if self._with_deadline:
            self._end_overdue()
        return self._step_report(time.perf_counter() - started, len(seqs), rows, drafter)

    def add(self, request: Request) -> None:
        try:
            seq = Sequence(request, self.card, self.executor.draws)
        except Exception as raised:
            error = job_error(raised)
            self._updates.append(Failure(request.key, error.code, error.message, error.param))
            return
        self.scheduler.add(seq)
        if seq.deadline_s is not None:
            self._with_deadline[seq.key] = seq
        work = None
        with self._guard(seq):
            work = seq.decoder.start(self.compiler)
        if work:
            # Started at once, so that a job whose grammar is cached joins the next pass.
            self._report_finished(self._grammars.start(seq, work))
        else:
            self._report(seq)  # after a takeover, the job may already be at a limit

    def abort(self, key: str) -> None:
        """End a job with the tokens that are final so far."""
        if seq := self.scheduler.sequences.get(key):
            self._end(seq, "aborted")

    def drop(self, key: str) -> None:
        """Remove a job and emit no update for it."""
        self._updates = [update for update in self._updates if update.key != key]
        if seq := self.scheduler.sequences.get(key):
            self._remove(seq)

    def _build_batch(self, seqs: list[Sequence]) -> ForwardBatch | None:
        """None if a strategy's step input is malformed. The other jobs retry in the next step."""
        vocab_size, chunk_logits = self.card.vocab_size, self.executor.chunk_logits
        try:
            return build_batch(seqs, vocab_size, chunk_logits)
        except Exception:
            for seq in seqs:
                with self._guard(seq):
                    build_batch([seq], vocab_size, chunk_logits)
            if not self._guard.failed:
                raise
            return None

    def _postprocess(
        self, seqs: list[Sequence], decisions: list[Decision | None], logits: Logits, seconds: float
    ) -> None:
        """Give each sequence its decisions, and queue its update or its grammar's work."""
        remaining = iter(decisions)
        for seq in seqs:
            assert seq.step_input is not None
            count = len(seq.step_input.candidates)
            own = list(filter(None, islice(remaining, count)))
            if len(own) < count and not seq.waits_for_drafter:  # a job can do without a draft
                self._handle_nan(seq)
                continue
            with self._guard(seq):
                self._drafts.observe(seq, own)
                if work := seq.advance(own, seconds):  # as when a grammar checks the tokens first
                    # Keep its rows of the logits, from which it may redraw tokens.
                    first, stop = (own[0].row, own[-1].row + len(own[-1].tokens)) if own else (0, 0)
                    self._grammars.add(seq, work, first, logits[first:stop])
                    continue
            self._report(seq)

    def _step_report(self, seconds: float, jobs: int, rows: int, drafter: bool) -> StepReport:
        updates, self._updates = self._updates, []
        guesses, hits = self._drafts.take_counts()
        return StepReport(
            *(updates, seconds, jobs, rows),
            waiting=self.scheduler.waiting,
            kv_used=self.scheduler.kv_used,
            drafter=drafter,
            draft_tokens=guesses,
            accepted_draft_tokens=hits,
        )

    def _run_grammars(self, pass_s: float, *, idle: bool) -> None:
        if idle:
            self._grammars.wait()
        self._report_finished(self._grammars.run(_REDRAW_SHARE * pass_s))

    def _report_finished(self, tasks: Iterable[FinishedTask]) -> None:
        for seq, error in tasks:
            if error:
                self._fail(seq, error)
            else:
                self._report(seq)

    def _report(self, seq: Sequence) -> None:
        if seq not in self._guard.failed:
            with self._guard(seq):
                progress = seq.report()
                self.scheduler.cache_prefix(seq)
                if progress:
                    self._updates.append(progress)
        if error := self._guard.failed.get(seq):
            self._fail(seq, error)
        elif seq.output.reason:
            self._remove(seq)

    def _end_failed(self) -> None:
        while self._guard.failed:
            self._fail(*self._guard.failed.popitem())

    def _end_overdue(self) -> None:
        """Apply `time_limit_ms`, which ends a job only once it has a token."""
        now_s = time.time()
        for seq in list(self._with_deadline.values()):
            if seq.output.tokens and seq.deadline_s is not None and seq.deadline_s <= now_s:
                self._end(seq, "time_limit_reached")

    def _handle_out_of_memory(self, seqs: list[Sequence], rows: int) -> None:
        """Halve the batch, or fail a job that ran alone. The others retry in the next step."""
        if len(seqs) == 1:
            message = f"The worker ran out of memory on this job's {rows} rows alone."
            self._fail(seqs[0], JobError("internal", message))
        else:
            self.scheduler.shrink(rows // 2)
            logger().warning("out of memory: shrinking the batch", rows=rows, jobs=len(seqs))

    def _handle_failed_order(self, seqs: list[Sequence], error: OrderError) -> None:
        """Fail the jobs that use the order. The others retry in the next step."""
        if not (users := [seq for seq in seqs if seq.params.unmask_order == error.order]):
            raise error
        logger().error("unmask order hit a bug", order=error.order, exc_info=error.__cause__)
        message = f"The unmask order {error.order} raised {type(error.__cause__).__name__}."
        for seq in users:
            self._fail(seq, JobError("internal", message, "unmask_order"))

    def _handle_nan(self, seq: Sequence) -> None:
        """Fail the job. If the NaN may have come from another job's pages, recompute first."""
        own_fault = not seq.reused_pages
        with self._guard(seq):
            self.scheduler.discard_cache(seq)
        if own_fault:
            self._fail(seq, JobError("internal", NOT_A_NUMBER))

    def _end(self, seq: Sequence, reason: FinishReason) -> None:
        with self._guard(seq):
            self._updates.append(seq.end(reason))
        if error := self._guard.failed.get(seq):
            self._fail(seq, error)
        else:
            self._remove(seq)

    def _fail(self, seq: Sequence, error: JobError) -> None:
        self._updates.append(Failure(seq.key, error.code, error.message, error.param))
        self._remove(seq)

    def _remove(self, seq: Sequence) -> None:
        with self._guard(seq):
            self._grammars.cancel(seq)
        self._guard.failed.pop(seq, None)  # it has ended already
        self._with_deadline.pop(seq.key, None)
        self.scheduler.remove(seq)
