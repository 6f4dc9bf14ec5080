"""Reads and answers OpenAI's batch lines with the code of the online routes."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from pydantic_core import from_json

from denoised.batch.requests import Fault, JobSpec, RowRequest
from denoised.batch.rows import Record, Row, with_floats
from denoised.client import Delta, InvalidRequest, ModelInfo, Reply
from denoised.gateway.batches.protocol import Endpoint
from denoised.gateway.errors import GatewayError, invalid, translate, unsupported
from denoised.gateway.group import JobRequest
from denoised.gateway.limits import max_logprobs
from denoised.gateway.openai.serving import RequestState
from denoised.gateway.openai.serving_chat import ChatCompletionRequest
from denoised.gateway.openai.serving_completion import CompletionRequest
from denoised.gateway.responses.events import ResponseEventBuilder
from denoised.gateway.responses.protocol import ResponsesRequest, check_call_ids, messages_of
from denoised.gateway.responses.store import ResponseRecord
from denoised.gateway.web.request import RequestContext
from denoised.gateway.web.response import dumps, error_body, status_of
from denoised.gateway.web.sampling import read_request
from denoised.protocol.records import RecordError, quoted

ENVELOPE = {name: name for name in ("custom_id", "method", "url", "body")}  # a line's keys

_BODIES: dict[str, type[ChatCompletionRequest | CompletionRequest | ResponsesRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}
_SCORE_BYTES = 512  # the memory of one decoded logprob

# Checks a line's jobs for the model or adapter that it names, and returns those to submit.
Admit = Callable[[str, list[JobRequest]], list[JobRequest]]


class NotRun(InvalidRequest):
    """The batch was stopped before this line had its answer."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Prepared:
    """A request whose jobs the caller runs itself. They have no `rid`."""

    ctx: RequestContext
    model_name: str
    job_requests: list[JobRequest]
    build: Callable[[Sequence[Reply]], dict[str, Any]]

    def answer(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """The body of the response, from each job's reply."""
        return dict(from_json(dumps(self.build(replies))))

    def refusal(self, error: Exception) -> tuple[int, dict[str, Any]]:
        """The status and body of the response, if a job has failed."""
        fault = self.ctx.fail(error)
        return status_of(fault), error_body(fault)


def prepare(url: str, body: dict[str, Any], model: ModelInfo) -> Prepared:
    """Check a body as the route at `url` would, and build its jobs. Raises GatewayError."""
    ctx = RequestContext()
    try:
        request = read_request(ctx, _BODIES[url], body)
    except RecordError as error:
        raise translate(error) from None
    if request.stream:
        raise invalid("stream should be false here.", "stream")
    if request.service_tier:  # the batch's priority holds for every row
        request.service_tier = None
        ctx.ignore(["service_tier"])
    name = request.model or model.name
    if name != model.name and name not in model.adapters:
        message = f"This batch runs on {model.name}, not {quoted(name)}."
        raise GatewayError("model_not_found", message, "model")
    if isinstance(request, ResponsesRequest):
        job_requests = [_response_job(ctx, request)]
        build = partial(_response, ctx, {"model": name} | request.echo() | {"store": False})
    else:
        job_requests = request.job_requests(ctx)
        build = partial(_completion, request, RequestState(ctx, request, name, job_requests))
    adapter = None if name == model.name else name
    job_requests = [job_request.on(model.name, adapter) for job_request in job_requests]
    for job_request in job_requests:
        job_request.options.pop("rid", None)
        if job_request.options.pop("priority", 0):
            ctx.ignore(["priority"])
    return Prepared(ctx, name, job_requests, build)


def _completion(
    request: ChatCompletionRequest | CompletionRequest,
    state: RequestState,
    replies: Sequence[Reply],
) -> dict[str, Any]:
    for index, reply in enumerate(replies):
        state.record(index, reply)
    return request.to_response(state)


def _response_job(ctx: RequestContext, request: ResponsesRequest) -> JobRequest:
    """A line must stand alone: stored responses could expire between two runs of its batch."""
    items = request.items()
    whole = "Send the whole conversation as input."
    refused = {
        "background": (request.background, "Leave it out."),
        "previous_response_id": (request.previous_response_id, whole),
        "item_reference": (any(item.reference() for item in items), whole),
        "truncation": (request.truncation == "auto", "Send an input that fits."),
    }
    for name, (is_given, advice) in refused.items():
        if is_given:
            raise unsupported(f"{name} is not supported in a batch. {advice}", name)
    options = request.options(ctx)
    ctx.ignore(["store"] if request.store and "store" in request.model_fields_set else [])
    if not (messages := messages_of(items)):
        raise invalid("input should not be empty.", "input")
    check_call_ids(messages)
    return JobRequest(request.instructed(messages), options)


@dataclass(frozen=True)
class _UnstoredResponse:
    id: str
    rid: str
    record: ResponseRecord
    background: bool = False


def _response(
    ctx: RequestContext, settings: dict[str, Any], replies: Sequence[Reply]
) -> dict[str, Any]:
    (reply,), rid = replies, f"resp_{ctx.id}"
    ctx.ignore(reply.warnings)
    record = ResponseRecord(owner="", settings=settings, messages=[])
    builder = ResponseEventBuilder(_UnstoredResponse(rid, rid, record))
    # A batch's jobs do not stream, so the whole output is one delta.
    output = {name: getattr(reply, name) for name in ("text", "token_ids", "chat", "logprobs")}
    builder.apply(Delta.model_construct(rid=rid, token_offset=0, nfe=reply.nfe, **output))
    builder.apply(reply)
    return builder.response()


def read_batch_line(
    row: Row,
    defaults: dict[str, Any],
    model: ModelInfo,
    endpoint: Endpoint | None = None,
    admit: Admit = lambda _, job_requests: job_requests,
) -> RowRequest:
    """The request of one line. `defaults` fill the fields that its body leaves out."""
    line = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": row.fields.get("custom_id")}

    def answered(status: int, body: Record) -> Record:
        response = {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        if ignored := list(prepared.ctx.ignored):  # a line has no `x-ignored-params`
            response["ignored_params"] = ignored
        return line | {"response": response, "error": None}

    def unanswered(code: str, message: str) -> Record:
        error = {"code": code, "message": f"Line {row.line}: {message}"}
        return line | {"response": None, "error": error}

    def rejected(code: str, message: str) -> RowRequest:
        record = unanswered(code, message)
        return RowRequest(row.line, [], lambda _: record, lambda _: record, InvalidRequest(message))

    if fault := envelope_fault(row, endpoint):
        if not isinstance(line["custom_id"], str | int):  # it may be too deep to write
            line["custom_id"] = None
        return rejected("invalid_request", fault)
    try:
        body = with_floats(row.fields["body"])
        given = {name: value for name, value in body.items() if value is not None}
        prepared = prepare(row.fields["url"], defaults | given, model)
        job_requests = admit(prepared.model_name, prepared.job_requests)
    except GatewayError as error:
        return rejected(error.code, error.message)
    except RecursionError:
        return rejected("invalid_request", "Its body is nested too deeply.")

    def reply_record(replies: list[Reply]) -> Record:
        return answered(200, prepared.answer(replies))

    def error_record(fault: Fault) -> Record:
        if isinstance(fault, NotRun):
            return unanswered(fault.code, str(fault))
        return answered(*prepared.refusal(fault))

    return RowRequest(
        row.line,
        [JobSpec(job_request.prompt, dict(job_request.options)) for job_request in job_requests],
        reply_record,
        error_record,
        ignored=list(prepared.ctx.ignored),
        reply_bytes=_SCORE_BYTES * sum(max_logprobs(one, model) for one in job_requests),
    )


def envelope_fault(row: Row, endpoint: Endpoint | None) -> str | None:
    """What is wrong with a line, apart from the fields of its body."""
    if row.fault:
        return row.fault
    wanted = {"custom_id": (str, "text"), "url": (str, "text"), "body": (dict, "a JSON object")}
    for name, (kind, words) in wanted.items():
        if not isinstance(row.fields.get(name), kind):
            return f"Its {name} should be {words}."
    if not isinstance(method := row.fields.get("method", "POST"), str) or method.upper() != "POST":
        return "Its method should be POST."
    if endpoint and row.fields["url"] != endpoint:
        return f"Its url should be {endpoint}, the batch's endpoint."
    if row.fields["url"] not in _BODIES:
        return f"Its url should be one of {', '.join(get_args(Endpoint))}."
    return None
