"""A job's place in its caller's trace: ids for the log, and spans if they are to be exported."""

import structlog
from opentelemetry.context import Context
from opentelemetry.trace import (
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from denoised.protocol.events import Error, Reply
from denoised.worker.service.claim import Claim

log = structlog.get_logger()
_W3C = TraceContextTextMapPropagator()


class JobTrace:
    def __init__(self, claim: Claim, tracer: Tracer | None, attributes: dict[str, str]) -> None:
        caller = _caller(claim)
        self._span: Span | None = None
        if tracer is not None:
            arrived_ns = int(claim.arrived_s * 1e9)
            facts: dict[str, str | int] = {**attributes, "messaging.message.id": claim.rid}
            facts["denoised.attempt"] = claim.attempt
            self._span = tracer.start_span(
                "denoised.job", caller, SpanKind.CONSUMER, facts, start_time=arrived_ns
            )
            inside = set_span_in_context(self._span, caller)
            tracer.start_span("denoised.wait", inside, start_time=arrived_ns).end()
        own = (self._span or get_current_span(caller)).get_span_context()
        ids = {"trace_id": f"{own.trace_id:032x}", "span_id": f"{own.span_id:016x}"}
        self.ids = ids if own.is_valid else {}

    def first_token(self) -> None:
        if self._span:
            self._span.add_event("first token")

    def end(self, ending: Reply | Error) -> None:
        if isinstance(ending, Error):
            self.fail(ending.code)  # not its message, in which a chat template may quote the prompt
        elif self._span:
            self._span.set_attributes(
                {
                    "gen_ai.usage.input_tokens": ending.usage.prompt_tokens if ending.usage else 0,
                    "gen_ai.usage.output_tokens": len(ending.token_ids),
                    "gen_ai.response.finish_reasons": [str(ending.finish_reason)],
                    "denoised.nfe": ending.nfe,
                }
            )
            self._span.end()

    def fail(self, cause: str) -> None:
        if self._span:
            self._span.set_attribute("error.type", cause)
            self._span.set_status(StatusCode.ERROR, cause)
            self._span.end()


def _caller(claim: Claim) -> Context:
    if not claim.traceparent:
        return Context()
    caller = _W3C.extract({"traceparent": claim.traceparent})
    if not get_current_span(caller).get_span_context().is_valid:
        log.warning("ignoring a traceparent that is not in the W3C form", rid=claim.rid)
    return caller
