"""A handle on one job: following its events, and parsing its output as a `response_model`."""

# ruff: noqa: ASYNC109 (unlike asyncio.timeout, ours says why the wait was long)

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, PydanticUserError, ValidationError

from denoised.client._errors import (
    Conflict,
    InvalidRequest,
    JobFailed,
    JobLost,
    ServerError,
    UnparsedOutput,
    WaitTimeout,
    checked_cursor,
)
from denoised.client._multiplex import FEW_ENTRIES
from denoised.client.connection import NEVER, Connection, Deadline
from denoised.client.options import SubmitOptions
from denoised.client.status import JobInfo, cause_of_timeout
from denoised.protocol.codec import decode_event
from denoised.protocol.events import Delta, Error, Reply, ServingEvent
from denoised.protocol.records import RecordError
from denoised.store.types import START, Entry, JobRecord, id_order

DEFAULT_TIMEOUT_S = 600.0

# How long a silent job goes unchecked. The pause doubles, so that thousands of them cost little.
_FIRST_CHECK_S, _LAST_CHECK_S = 0.5, 8.0

Model = TypeVar("Model", bound=BaseModel)

_COMPLETE = ("grammar_completed", "eos_token_generated")


class ParsedReply(Reply, Generic[Model]):
    """A reply, with its answer as an instance of the `response_model`."""

    parsed: Model = Field(exclude=True)


class AsyncJob:
    """A job, from `AsyncClient.submit` or `AsyncClient.job`.

    `id` finds it again in any process. `cursor` marks the last event that `events` gave out.
    """

    def __init__(
        self,
        connection: Connection,
        rid: str,
        *,
        recorded: bool,
        digest: str | None = None,
        decoder: Callable[[bytes], Awaitable[ServingEvent]] | None = None,
    ) -> None:
        self.id = rid
        self.cursor: str | None = None
        self._connection = connection
        self._recorded = recorded  # whether Redis is known to have had a record of it
        self._digest = digest  # our command's, kept while another command may own the rid
        self._decoder = decoder  # replaces `decode_event`. The gateway has its own

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def info(self) -> JobInfo:
        """The job's current state and progress."""
        return self._info(await self._inspect(NEVER))

    async def events(
        self, after: str | None = None, *, timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> AsyncGenerator[ServingEvent, None]:
        """The job's events from the start or after a cursor, up to its Reply or Error.

        `timeout` is the longest wait for the next event.
        """
        start = START if after is None else checked_cursor(after)
        async with aclosing(self._follow(start, timeout, ending_only=False)) as events:
            async for cursor, event in events:
                self.cursor = cursor
                yield event

    async def result(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> Reply:
        """Wait for the reply, which an aborted job has too. Raises JobFailed on an error."""
        async with aclosing(self._follow(START, timeout, ending_only=True)) as events:
            async for _, event in events:
                if isinstance(event, Reply):
                    return event
                if isinstance(event, Error):
                    raise JobFailed(event)
        raise JobLost(f"Job {self.id} has ended, but Redis no longer has its ending.")

    async def abort(self) -> None:
        """Queue an abort, and return at once. It does nothing to a job that has ended."""
        await self._connection.abort(self.id)

    async def forget(self, *, when_ended: bool = False) -> None:
        """Erase an ended job with its events and its dead letter, which also frees its id.

        With `when_ended`, a job that has not ended is not refused, but erased as it ends.
        """
        if not await self._connection.forget(self.id, when_ended=when_ended):
            raise InvalidRequest(f"Job {self.id} has not ended. Abort it and wait for its result.")

    async def _follow(
        self, cursor: str, timeout: float | None, *, ending_only: bool
    ) -> AsyncGenerator[tuple[str, ServingEvent], None]:
        """Yield each event with its cursor. With `ending_only`, the timeout is for the ending."""
        check = _StreamCheck(self.id, from_start=cursor == START)
        deadline, count, may_have_skipped = Deadline(timeout), 0, False
        while entries := await self._next_entries(cursor, deadline, count, ending_only=ending_only):
            may_have_skipped |= ending_only and (deadline.has_passed or count >= FEW_ENTRIES)
            count = len(entries)
            entries = entries[::-1]  # a copy, since readers of one job share the list
            while entries:  # so that none is kept while a slow caller has its event
                cursor, event = entries[-1].id, await self._decode(entries.pop())
                if not may_have_skipped:
                    check.add(event)
                yield cursor, event
                if isinstance(event, Reply | Error):
                    return
            if not ending_only and timeout is not None:
                deadline = Deadline(timeout)

    async def _next_entries(
        self, cursor: str, deadline: Deadline, last_count: int, *, ending_only: bool
    ) -> list[Entry]:
        """The entries after the cursor, or none if the cursor is at the job's ending.

        With `ending_only`, it skips to the ending if the reader is behind or out of time.
        """
        connection, key, pause_s = (
            self._connection,
            self._connection.keys.reply(self.id),
            _FIRST_CHECK_S,
        )
        if ending_only and last_count >= FEW_ENTRIES:
            ending = (await self._inspect(deadline)).ending_id
            if ending and (entries := await connection.page(key, ending, deadline)):
                return entries
        while (ending_only and deadline.has_passed) or not (
            entries := await connection.read(key, cursor, pause_s, deadline, last_count)
        ):
            record = await self._inspect(deadline)
            self._raise_if_lost(record, cursor)
            if record.ending_id == cursor:
                return []
            if deadline.has_passed:
                if record.ending_id is None:
                    cause = await cause_of_timeout(connection, deadline, self._info(record))
                    waited = f"{deadline.timeout_s:g} s"
                    raise WaitTimeout(f"Gave up on job {self.id} after {waited}: {cause}")
                if ending_only and (
                    entries := await connection.page(key, record.ending_id, deadline)
                ):
                    break
            pause_s, last_count = min(2 * pause_s, _LAST_CHECK_S), 0
        self._recorded = True
        if self._digest:  # it has events, so a worker has settled whose rid it is
            await self._inspect(deadline)
            self._digest = None
        return entries

    def _raise_if_lost(self, record: JobRecord, cursor: str) -> None:
        state, queue = record.state, self._connection.keys.queue
        # A bare XADD has no record until a worker takes it in.
        if state == "unknown" and (self._recorded or not record.unread):
            raise JobLost(
                f"Queue {queue} has no job {self.id}: "
                + ("it was" if self._recorded else "it was never submitted there, or was")
                + " forgotten, has expired, or was lost with Redis's data."
            )
        ended = state in ("finished", "failed", "aborted")
        if ended and record.ending_id is None:
            raise JobLost(f"Job {self.id} has ended, but its events were deleted from Redis.")
        if record.ending_id is not None and id_order(record.ending_id) < id_order(cursor):
            raise JobLost(
                f"Job {self.id} ended before the cursor {cursor}: "
                "the cursor is another job's, or Redis lost events in a failover."
            )

    async def _inspect(self, deadline: Deadline) -> JobRecord:
        record = await self._connection.inspect(self.id, deadline)
        if self._digest and record.digest not in (None, self._digest):
            raise Conflict.for_rid(self.id)
        self._recorded |= record.state != "unknown"
        return record

    def _info(self, record: JobRecord) -> JobInfo:
        return JobInfo(
            id=self.id,
            state=record.state,
            ahead=record.ahead,
            final_tokens=record.final_tokens,
            attempt=record.attempt,
            worker=record.worker,
            tenant=record.tenant,
            lane=record.lane,
            waits_for=record.waits_for,
            last_progress_s=None if record.progress_ms is None else record.progress_ms / 1000,
        )

    async def _decode(self, entry: Entry) -> ServingEvent:
        data = entry.fields.get(b"data", b"")
        try:
            return await self._decoder(data) if self._decoder else decode_event(data)
        except RecordError as error:
            raise ServerError(f"Entry {entry.id} of job {self.id} is no event. {error}") from None


class AsyncTypedJob(AsyncJob, Generic[Model]):
    """A job with a `response_model`."""

    def __init__(
        self,
        connection: Connection,
        rid: str,
        model: type[Model],
        *,
        recorded: bool,
        digest: str | None = None,
    ) -> None:
        super().__init__(connection, rid, recorded=recorded, digest=digest)
        self._model = checked_model(model)

    async def result(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> ParsedReply[Model]:
        """The reply, with the instance as `parsed`. Raises UnparsedOutput if there is none."""
        return parse_reply(await super().result(timeout), self._model)


class _StreamCheck:
    """Raises JobLost unless a job's deltas are contiguous and add up to its reply."""

    def __init__(self, rid: str, *, from_start: bool) -> None:
        self._rid = rid
        self._from_start = from_start
        self._offset = 0 if from_start else None
        self._tokens: list[int] = []
        self._texts: list[str] = []

    def add(self, event: ServingEvent) -> None:
        if isinstance(event, Delta):
            self._add_delta(event)
        elif isinstance(event, Reply) and (self._tokens or any(self._texts)):
            self._check_reply(event)

    def _add_delta(self, delta: Delta) -> None:
        if self._offset is None:
            self._offset = delta.token_offset
        expected = self._offset + len(self._tokens)
        if delta.token_offset != expected:
            raise self._lost(f"a delta starts at token {delta.token_offset}, not {expected}")
        self._tokens += delta.token_ids
        self._texts.append(delta.text)

    def _check_reply(self, reply: Reply) -> None:
        text = "".join(self._texts)
        same_text = reply.text == text if self._from_start else reply.text.endswith(text)
        if reply.token_ids[self._offset :] != self._tokens or not same_text:
            raise self._lost("its deltas do not add up to its reply")

    def _lost(self, symptom: str) -> JobLost:
        return JobLost(
            f"Redis has lost events of job {self._rid}, probably in a failover: {symptom}."
        )


def checked_model(model: type[Model]) -> type[Model]:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        message = "response_model should be a subclass of pydantic's BaseModel."
        raise InvalidRequest(message, "response_model")
    return model


def with_schema(options: SubmitOptions, model: type[BaseModel]) -> SubmitOptions:
    """The options, with the model's JSON schema as their constraint. Raises InvalidRequest."""
    constraint = dict(options.get("structured_outputs") or {})
    if constraint.keys() - {"whitespace_pattern"}:
        message = "response_model and structured_outputs are two constraints. Give one of them."
        raise InvalidRequest(message, "response_model")
    try:
        schema = checked_model(model).model_json_schema()
    except PydanticUserError as error:
        message = f"response_model has no JSON schema: {error.message}"
        raise InvalidRequest(message, "response_model") from None
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:  # keys that pydantic would ignore only cost tokens
            part.setdefault("additionalProperties", False)
    return {**options, "structured_outputs": constraint | {"json": schema}}


def parse_reply(reply: Reply, model: type[Model]) -> ParsedReply[Model]:
    """Read the reply's output as an instance of the model. Raises UnparsedOutput."""
    if reply.finish_reason not in _COMPLETE:
        advice = " Raise max_tokens." if reply.finish_reason == "max_new_tokens_reached" else ""
        cause = f"was cut short after {len(reply.token_ids)} tokens ({reply.finish_reason})"
        raise UnparsedOutput(
            f"The output {cause}, so it is no whole {model.__name__}.{advice}", reply
        )
    if reply.chat and reply.chat.tool_calls:
        raise UnparsedOutput(f"The model called a tool and wrote no {model.__name__}.", reply)
    try:
        parsed = model.model_validate_json((reply.chat.content or "") if reply.chat else reply.text)
    except ValidationError as error:  # a validator of the model's own, which no schema expresses
        raise UnparsedOutput(f"The output is no valid {model.__name__}: {error}", reply) from error
    fields: dict[str, Any] = dict(reply)
    return ParsedReply.model_construct(**fields, parsed=parsed)
