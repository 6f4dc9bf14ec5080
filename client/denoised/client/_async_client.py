"""The asyncio client. `Client` runs this same code on a thread of its own."""

# ruff: noqa: ASYNC109 (unlike asyncio.timeout, ours says why the wait was long)

import re
from collections.abc import AsyncGenerator
from datetime import date
from functools import partial
from typing import Self, Unpack, overload

from denoised.client._async_job import AsyncJob, AsyncTypedJob, Model, with_schema
from denoised.client._errors import (
    FeedGap,
    InvalidRequest,
    ServerError,
    WaitTimeout,
    checked_cursor,
    checked_name,
    checked_seconds,
)
from denoised.client.connection import Connection, Deadline, queue_settings
from denoised.client.options import Prompt, Submission, SubmitOptions, generate_command
from denoised.client.status import (
    DeadLetter,
    Ended,
    OpenJob,
    QueueStatus,
    UsageTotal,
    cause_of_timeout,
    queue_status,
)
from denoised.protocol.codec import renamed
from denoised.protocol.commands import Generate
from denoised.protocol.records import RecordError, quoted
from denoised.protocol.scan import sender_of
from denoised.store.types import (
    START,
    Entry,
    JobPage,
    Letter,
    ListedJob,
    OpenState,
    UnreadCount,
    id_order,
)

DEFAULT_RECONNECT_S = 30.0
_LETTER_ID = re.compile(r"[0-9]{1,19}-[0-9]{1,19}")
_RETRY_MARK = ".retry-"
_EPOCH = date(1970, 1, 1).toordinal()
_USAGE_COLUMNS = tuple(UsageTotal.model_fields)[-6:]  # in the order of `lua/usage.lua`


class AsyncClient:
    """A queue's producer side, for one event loop. It connects on first use.

    Arguments left out come from `DENOISED_REDIS_URL`, `DENOISED_QUEUE` and `DENOISED_KEY_PREFIX`.
    With no URL at all it uses the Redis of a running `denoised serve`, else localhost:6379.
    Once Redis has answered, a call rides out an outage of up to `reconnect_s`.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        queue: str | None = None,
        *,
        key_prefix: str | None = None,
        reconnect_s: float | None = DEFAULT_RECONNECT_S,
    ) -> None:
        reconnect_s = checked_seconds(reconnect_s, "reconnect_s")
        self._connection = Connection(queue_settings(redis_url, queue, key_prefix), reconnect_s)
        self._unread_count: UnreadCount | None = None

    @property
    def queue(self) -> str:
        return self._connection.keys.queue

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs go on."""
        await self._connection.close()

    @overload
    async def submit(
        self, prompt: Prompt, *, response_model: None = None, **options: Unpack[SubmitOptions]
    ) -> AsyncJob: ...
    @overload
    async def submit(
        self, prompt: Prompt, *, response_model: type[Model], **options: Unpack[SubmitOptions]
    ) -> AsyncTypedJob[Model]: ...
    async def submit(
        self,
        prompt: Prompt,
        *,
        response_model: type[Model] | None = None,
        **options: Unpack[SubmitOptions],
    ) -> AsyncJob:
        """Queue a job for text, token ids or chat messages. A known `rid` gives that same job.

        Raises Conflict if that job has another input, parameters, model or user.
        With a `response_model`, the output follows its schema and `result().parsed` is an instance.
        """
        if response_model is None:
            has_own_rid = options.get("rid") is not None  # a random one cannot conflict
            await self._connection.wait_for_room()
            command, data = generate_command(prompt, options)
            digest = command.digest() if has_own_rid else None
            may_conflict = await self._connection.submit(Submission.of(command, data, digest))
            # A bare XADD that no worker has read yet may have this rid, so the job checks later.
            digest = digest if may_conflict else None
            return AsyncJob(self._connection, command.rid, recorded=True, digest=digest)
        job = await self.submit(prompt, **with_schema(options, response_model))
        return AsyncTypedJob(
            self._connection, job.id, response_model, recorded=True, digest=job._digest
        )

    @overload
    def job(self, rid: str, response_model: None = None) -> AsyncJob: ...
    @overload
    def job(self, rid: str, response_model: type[Model]) -> AsyncTypedJob[Model]: ...
    def job(self, rid: str, response_model: type[Model] | None = None) -> AsyncJob:
        """A handle on a job that any process has submitted."""
        if response_model is None:
            return AsyncJob(self._connection, checked_name(rid, "rid"), recorded=False)
        return AsyncTypedJob(
            self._connection, checked_name(rid, "rid"), response_model, recorded=False
        )

    async def endings(
        self, name: str, after: str | None = None, *, timeout: float | None = None
    ) -> AsyncGenerator[Ended, None]:
        """The endings of jobs submitted with `notify=name`, as they come.

        Redis remembers how far the feed has been read: an ending counts as read when the
        loop asks for the next. With `after`, the caller keeps the position instead.
        `timeout` is the longest wait for the next ending. Raises FeedGap if some were dropped.
        """
        checked_name(name, "name")
        deadline, entries = Deadline(timeout), list[Entry]()
        if after is None:
            cursor = await self._bookmark(name, None, deadline)
        else:
            cursor = checked_cursor(after)
        while True:
            entries = await self._next_endings(name, cursor, deadline, len(entries))
            for entry in entries:
                ended, previous = _parse_ending(entry)
                from_oldest = after is not None and cursor == START
                if id_order(previous) > id_order(cursor) and not from_oldest:
                    if after is None:
                        await self._bookmark(name, previous, deadline)
                    message = f"Feed {name} has dropped the endings after {cursor}, to {previous}."
                    raise FeedGap(message, previous)
                yield ended
                cursor, deadline = entry.id, Deadline(timeout)
                if after is None:
                    await self._bookmark(name, cursor, deadline)

    async def status(self) -> QueueStatus:
        """The queue's backlog, workers, speed and model. It needs no live worker."""
        # With no live worker, the backlog is all unread commands, which each call counts a page
        # further. A live worker soon takes them all in, so then one call is enough.
        while True:
            state = await self._connection.call(
                partial(self._connection.store.status, self._unread_count)
            )
            self._unread_count = None if state.workers else state.unread_count
            if state.workers or state.is_exact:
                return queue_status(self.queue, state)

    async def jobs(
        self,
        *,
        user: str | None = None,
        older_than_s: float = 0.0,
        state: OpenState | None = None,
        tenant: str | None = None,
    ) -> AsyncGenerator[OpenJob, None]:
        """The queued and running jobs, each once and in no set order. It needs no live worker."""
        older_than_s = checked_seconds(older_than_s or 0, "older_than_s")
        if user is not None and not isinstance(user, str):
            raise InvalidRequest("user should be text or None.", "user")
        if state not in (None, "queued", "running"):
            raise InvalidRequest("state should be 'queued', 'running' or None.", "state")
        if tenant is not None:
            checked_name(tenant, "tenant")
        seen: set[str] = set()
        async for page in self._job_pages(user, only_running=state == "running"):
            for listed in page.jobs:
                job = _open_job(listed, page.now_ms)
                if job.age_s >= older_than_s and job.id not in seen:
                    seen.add(job.id)
                    if state in (None, job.state) and tenant in (None, job.tenant):
                        yield job

    async def usage(
        self, *, tenant: str | None = None, since: date | None = None, until: date | None = None
    ) -> list[UsageTotal]:
        """This queue's totals by day (UTC), tenant and model. Both bounds are included."""
        if tenant is not None:
            checked_name(tenant, "tenant")
        day, last_day = _day(since or date.min, "since"), _day(until or date.max, "until")
        read, cursor = self._connection.store.read_usage, None
        totals: dict[tuple[int, str, str], UsageTotal] = {}  # a scan may give a row twice
        while page := await self._connection.call(partial(read, day, last_day, cursor)):
            for (name, model), row in page.rows.items():
                if tenant in (None, name):
                    totals[page.day, name, model] = UsageTotal(
                        day=date.fromordinal(_EPOCH + page.day),
                        tenant=name,
                        model=model,
                        queue=self.queue,
                        **dict(zip(_USAGE_COLUMNS, row, strict=True)),
                    )
            day, cursor = page.day + (page.cursor is None), page.cursor
        return [totals[key] for key in sorted(totals)]

    async def dead_letters(self) -> AsyncGenerator[DeadLetter, None]:
        """The dead letters, oldest first."""
        cursor, has_more = START, True
        while has_more:
            page = await self._connection.call(partial(self._connection.store.dead_letters, cursor))
            cursor, has_more = page.cursor, page.has_more
            for letter in page.letters:
                yield DeadLetter(
                    id=letter.id,
                    rid=letter.rid or None,
                    user=sender_of(letter.data).user,
                    reason=letter.reason,
                    time_s=id_order(letter.id)[0] / 1000,
                )

    async def retry(self, letter_id: str) -> AsyncJob:
        """Submit a dead letter's command as a job with a new id, and remove the letter."""
        if not isinstance(letter_id, str) or not _LETTER_ID.fullmatch(letter_id):
            raise InvalidRequest("A dead letter's id looks like 1767225600000-0.", "letter_id")
        store = self._connection.store
        page = await self._connection.call(partial(store.dead_letters, only_id=letter_id))
        if not page.letters:
            raise InvalidRequest(f"Queue {self.queue} has no dead letter {letter_id}.")
        command, data = _retry_command(page.letters[0])
        await self._connection.submit(Submission.of(command, data, command.digest()))
        await self._connection.call(partial(store.remove_letter, letter_id))
        return AsyncJob(self._connection, command.rid, recorded=True)

    async def queues(self) -> list[str]:
        """The names of all queues under this key prefix."""
        names: set[str] = set()
        await self._connection.call(partial(self._connection.store.find_queues, names.add))
        return sorted(names)

    async def _job_pages(
        self, user: str | None, *, only_running: bool
    ) -> AsyncGenerator[JobPage, None]:
        # Running jobs come first, or they would end while a deep backlog is read. The rest follow
        # the way that jobs move, so that one which moves on meanwhile is met later.
        sources = ["running"] if only_running else ["running", "unread"]
        for source in sources:
            cursor = None
            while True:
                read = partial(self._connection.store.list_jobs, source, cursor, user)
                yield (page := await self._connection.call(read))
                if (cursor := page.cursor) is None:
                    break
            if source == "unread":
                sources += [*reversed(page.lanes), "running"]

    async def _bookmark(self, name: str, cursor: str | None, deadline: Deadline) -> str:
        return await self._connection.call(
            partial(self._connection.store.bookmark, name, cursor), deadline
        )

    async def _next_endings(
        self, name: str, cursor: str, deadline: Deadline, last_count: int
    ) -> list[Entry]:
        key = self._connection.keys.done(name)
        while not (entries := await self._connection.read(key, cursor, 60.0, deadline, last_count)):
            if deadline.has_passed:
                cause, waited_s = (
                    await cause_of_timeout(self._connection, deadline),
                    deadline.timeout_s,
                )
                raise WaitTimeout(f"No job with notify={name} ended in {waited_s:g} s: {cause}")
        return entries


def _parse_ending(entry: Entry) -> tuple[Ended, str]:
    """The ending, and the cursor of the one before it."""
    try:
        fields = {name.decode(): value.decode() or None for name, value in entry.fields.items()}
        previous = checked_cursor(fields.get("previous") or START)
        return Ended.model_validate(fields | {"cursor": entry.id}), previous
    except ValueError:
        raise ServerError(f"Entry {entry.id} of the feed is no ending.") from None


def _day(day: date, param: str) -> int:
    if type(day) is not date:  # a datetime's day would depend on its zone
        raise InvalidRequest(f"{param} should be a datetime.date, or None.", param)
    return day.toordinal() - _EPOCH


def _open_job(job: ListedJob, now_ms: int) -> OpenJob:
    return OpenJob(
        id=job.rid,
        state=job.state,
        user=job.user,
        age_s=max(0, now_ms - id_order(job.entry_id)[0]) / 1000,
        attempt=job.attempt,
        worker=job.worker,
        tenant=job.tenant,
    )


def _retry_command(letter: Letter) -> tuple[Generate, bytes]:
    """The letter's command under a rid made from its id, so that retrying twice makes one job."""
    stem = letter.rid.partition(_RETRY_MARK)[0][:150] or "job"
    try:
        return renamed(letter.data, stem + _RETRY_MARK + letter.id)
    except RecordError as error:
        reason = quoted(letter.reason, 300)
        raise InvalidRequest(
            f"Dead letter {letter.id} cannot be retried. {error.message} It died of: {reason}"
        ) from None
