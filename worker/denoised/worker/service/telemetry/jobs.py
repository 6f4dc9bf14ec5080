"""Records what happens to a worker's jobs as log lines, metrics and spans."""

import time

import structlog

from denoised.protocol.events import Error, Reply
from denoised.worker.config.card import ModelCard
from denoised.worker.messages import Progress, Request, StepReport
from denoised.worker.service.queue.claim import Claim
from denoised.worker.service.telemetry.metrics import Metrics
from denoised.worker.service.telemetry.tracing import JobTrace, SpanExport


class JobTelemetry:
    def __init__(self, queue: str, worker_name: str, card: ModelCard) -> None:
        self.metrics = Metrics()
        self._log = structlog.get_logger().bind()  # once, not for every line
        self._export = SpanExport(worker_name)
        self._attributes = {"messaging.destination.name": queue, "gen_ai.request.model": card.name}
        self._traces: dict[str, JobTrace] = {}
        self._before_first_token: dict[str, float] = {}  # when each such job arrived

    def started(self, claim: Claim, request: Request) -> None:
        key, metrics = request.key, self.metrics
        metrics.prompt_tokens += len(request.prompt)
        if claim.retried:
            metrics.takeovers += 1
        elif claim.checkpoint is None:
            metrics.queue_wait.observe(_age_s(claim.arrived_s))
        fields: dict[str, object] = {}
        if request.final:
            fields["resumed_after"] = len(request.final)
        else:
            self._before_first_token[key] = claim.arrived_s
        if trace := self._trace(claim):
            self._traces[key] = trace
            fields |= trace.ids
        sizes = {"prompt_tokens": len(request.prompt), "max_tokens": request.params.max_tokens}
        self._log.info("job started", rid=claim.rid, attempt=claim.attempt, **sizes, **fields)

    def stepped(self, report: StepReport) -> None:
        if report.jobs:
            self.metrics.step_time.observe(report.seconds)
            self.metrics.batch_size.observe(report.jobs)
            self.metrics.job_passes += report.job_passes
            self.metrics.draft_tokens += report.draft_tokens
            self.metrics.accepted_draft_tokens += report.accepted_draft_tokens
        if not (waiting := self._before_first_token):
            return
        for update in report.updates:
            if update.key in waiting and isinstance(update, Progress) and update.tokens:
                self.metrics.first_token.observe(_age_s(waiting.pop(update.key)))
                if trace := self._traces.get(update.key):
                    trace.first_token()

    def ended(self, claim: Claim, ending: Reply | Error | None) -> None:
        """Record that Redis has stored the job's ending. The job may never have started."""
        assert ending is not None
        ids, metrics = {}, self.metrics
        if trace := self._forget(claim):
            trace.end(ending)
            ids = trace.ids
        metrics.duration.observe(_age_s(claim.arrived_s))
        if isinstance(ending, Error):
            metrics.endings["failed", ending.code] += 1
            # Not its message, in which a chat template may quote the prompt.
            fields = {"code": ending.code, "param": ending.param}
            self._log.warning("job failed", rid=ending.rid, **fields, **ids)
            return
        reason, tokens = str(ending.finish_reason), len(ending.token_ids)
        metrics.endings["aborted" if reason == "aborted" else "finished", reason] += 1
        if ending.nfe:
            metrics.tokens_per_pass.observe(tokens / ending.nfe)
        self._log.info(
            "job ended", rid=ending.rid, reason=reason, tokens=tokens, nfe=ending.nfe, **ids
        )

    def lost(self, claim: Claim) -> None:
        self.metrics.leases_lost += 1
        if trace := self._forget(claim):
            trace.fail("lease_lost")
        self._log.warning("job lost its lease", rid=claim.rid, **(trace.ids if trace else {}))

    def close(self) -> None:
        for trace in self._traces.values():
            trace.fail("handed_back")
        self._export.close()

    def _forget(self, claim: Claim) -> JobTrace | None:
        key = claim.key
        self._before_first_token.pop(key, None)
        return self._traces.pop(key, None) or self._trace(claim)

    def _trace(self, claim: Claim) -> JobTrace | None:
        if self._export.tracer is None and not claim.traceparent:
            return None
        return JobTrace(claim, self._export.tracer, self._attributes)


def _age_s(since_s: float) -> float:
    return max(0.0, time.time() - since_s)
