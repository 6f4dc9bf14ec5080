"""The commands that inspect a queue: `status`, `jobs` and `dead`. Also `queues remove`."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Annotated, Literal, NoReturn

import typer
from pydantic import BaseModel, Field
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import Flags
from denoised.cli.screen import ago, count, note, out, plain, print_rows
from denoised.cli.session import Where, check_name, explaining_silence, run_with
from denoised.client import (
    AsyncClient,
    DeadLetter,
    InvalidRequest,
    JobInfo,
    OpenJob,
    QueueStatus,
    ServerUnavailable,
    WorkerInfo,
)
from denoised.client.connection import connection_of
from denoised.client.status import likely_cause
from denoised.store.settings import ConnectionSettings

_WATCH_S = 1.0
_NO_QUEUES = "Redis has no queues."

_Reading = list[QueueStatus] | ServerUnavailable


def status(
    connection: Where,
    every: Annotated[bool, typer.Option("--all", help="Show every queue in Redis.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: an object, or with --all a list.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Show it afresh every second, until Ctrl-C.")
    ] = False,
) -> None:
    """Show a queue's backlog, workers and speed."""
    connection = connection.located()

    def show(reading: _Reading) -> None:
        if isinstance(reading, ServerUnavailable):
            note(str(reading), "red")
        elif as_json:
            records = [queue.model_dump(mode="json") for queue in reading]
            print(json.dumps(records if every else records[0]), flush=True)
        elif not reading:
            note(_NO_QUEUES)
        else:
            for part in [*_render(reading), *([""] if watch else [])]:
                out.print(part, soft_wrap=not isinstance(part, Table))

    async def work(_: AsyncClient) -> None:
        async with _StatusReader(connection, every) as reader:
            if not watch:
                show(await reader.read())
            elif as_json or not out.is_interactive:
                await reader.watch(show)
            else:
                with _in_place() as redraw:
                    await reader.watch(redraw)

    run_with(connection, work)


class _StatusReader(AsyncExitStack):
    def __init__(self, connection: ConnectionSettings, every: bool) -> None:
        super().__init__()
        self._connection, self._every = connection, every
        self._clients: dict[str, AsyncClient] = {}

    async def read(self) -> list[QueueStatus]:
        own = self._connection.queue
        names = await self._client(own).queues() if self._every else [own]
        return [await self._client(name).status() for name in names]

    async def watch(self, show: Callable[[_Reading], None]) -> NoReturn:
        show(
            await self.read()
        )  # this one raises: if Redis has never answered, the URL is likely wrong
        while True:
            await asyncio.sleep(_WATCH_S)
            try:
                show(await self.read())
            except ServerUnavailable as error:
                show(error)

    def _client(self, queue: str) -> AsyncClient:
        """A client that fails at once in an outage, so that the watcher sees it."""
        if queue not in self._clients:
            url, prefix = self._connection.redis_url, self._connection.key_prefix
            self._clients[queue] = AsyncClient(url, queue, key_prefix=prefix, reconnect_s=0)
            self.push_async_exit(self._clients[queue])
            self.enter_context(explaining_silence(self._clients[queue]))
        return self._clients[queue]


@contextmanager
def _in_place() -> Iterator[Callable[[_Reading], None]]:
    def redraw(reading: _Reading) -> None:
        if isinstance(reading, ServerUnavailable):
            live.update(plain(str(reading), "red"), refresh=True)
        else:
            live.update(Group(*_render(reading)) if reading else _NO_QUEUES, refresh=True)

    with Live(console=out, auto_refresh=False) as live:
        yield redraw


def _render(queues: list[QueueStatus]) -> Iterator[RenderableType]:
    for number, queue in enumerate(queues):
        if number:
            yield ""
        model = f"{queue.model.name} ({queue.model.family})" if queue.model else "no model yet"
        yield plain(f"Queue {queue.queue}", "bold") + plain(f": {model}")
        oldest = (
            f" (oldest {queue.oldest_wait_s:,.0f} s)" if queue.waiting + queue.held_back else ""
        )
        held_back = f", {queue.held_back:,} held back by --max-running" if queue.held_back else ""
        figures = [
            f"{queue.waiting:,} waiting{held_back}{oldest}",
            f"{queue.running:,} running",
            count(queue.dead, "dead letter"),
            f"{queue.tokens_per_s:,.1f} tokens/s",
        ]
        yield " · ".join(figures)
        yield (
            _worker_table(queue.workers)
            if queue.workers
            else "No workers. Start one with `denoised worker`."
        )
        yield from (plain(warning, "yellow") for warning in queue.warnings)


def _worker_table(workers: list[WorkerInfo]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in ("Worker", "Device"):
        table.add_column(title, overflow="fold")
    for title in ("Jobs", "Tokens/s", "Steps/s", "Tokens/pass", "KV"):
        table.add_column(title, justify="right")
    for worker in workers:
        table.add_row(
            plain(worker.name + (" (draining)" if worker.draining else "")),
            plain(f"{worker.device} {worker.dtype}"),
            f"{worker.running}/{worker.max_batch}",
            f"{worker.tokens_per_s:,.1f}",
            f"{worker.steps_per_s:,.1f}",
            f"{worker.tokens_per_pass:,.1f}",
            f"{worker.kv_used:.0%}",
        )
    return table


_ABORTS_AT_ONCE = 1000


class JobFilter(BaseModel):
    user: str | None = Field(default=None, description="Only this user's jobs.")
    tenant: str | None = Field(default=None, description="Only this tenant's jobs.")
    older_than_s: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Only jobs that were added at least this many seconds ago.",
    )
    state: Literal["queued", "running"] | None = Field(
        default=None, description="Only jobs in this state."
    )


def jobs(
    connection: Where,
    selection: Annotated[JobFilter, Flags()],
    rid: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show this job, and why it is waiting.")
    ] = None,
    abort: Annotated[bool, typer.Option("--abort", help="Abort the jobs that match.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: a list, or with ID an object.")
    ] = False,
) -> None:
    """Show one job, or list or abort the queued and running ones."""
    if rid is not None:
        if abort or selection.model_dump(exclude_none=True):
            raise UsageError("An ID goes with no filter. To abort one job: denoised abort ID.")
        _show_job(*run_with(connection.located(), lambda client: _read_job(client, rid)), as_json)
        return
    if abort and not selection.model_dump(exclude_none=True):
        raise UsageError(
            "--abort needs --user, --tenant, --older-than-s or --state. "
            "For every job: --older-than-s 0."
        )

    async def work(client: AsyncClient) -> list[OpenJob]:
        listed = client.jobs(
            user=selection.user,
            older_than_s=selection.older_than_s or 0.0,
            state=selection.state,
            tenant=selection.tenant,
        )
        found = [job async for job in listed]
        found.sort(key=lambda job: (job.state != "running", -job.age_s))
        if abort:
            await _abort_jobs(client, found)
        return found

    found = run_with(connection.located(), work)
    if as_json:
        print(json.dumps([job.model_dump(mode="json") for job in found]), flush=True)
    elif abort:
        note(f"Asked for {count(len(found), 'job')} to stop.")
    elif found:
        print_rows(
            ("Job", "State", "Age", "Attempt", "Worker", "Tenant", "User"), map(_job_row, found)
        )
    else:
        note("No open job matches.")


async def _read_job(client: AsyncClient, rid: str) -> tuple[JobInfo, str | None]:
    """A job, and why it is waiting if it is."""
    job = await client.job(rid).info()
    if job.state == "unknown":  # so is a plain XADD, until a worker has read it
        tenant = await anext((one.tenant async for one in client.jobs() if one.id == rid), None)
        if tenant is None:
            raise CommandError(
                f"Queue {client.queue} knows no job {rid}. It may have expired or been forgotten. "
                "Check the id and --queue."
            )
        job = job.model_copy(update={"state": "queued", "tenant": tenant, "waits_for": "intake"})
    return job, likely_cause(await client.status(), job) if job.waits_for else None


def _show_job(job: JobInfo, cause: str | None, as_json: bool) -> None:
    cause = cause and cause[0].upper() + cause[1:]
    if as_json:
        print(json.dumps(job.model_dump(mode="json") | {"why_waiting": cause}), flush=True)
        return
    progress = None
    if job.last_progress_s is not None:
        progress = f"{ago(job.last_progress_s)} ago, at {count(job.final_tokens, 'token')}"
    facts = {
        "State": job.state,
        "Lane": job.lane,
        "Tenant": job.tenant,
        "Worker": job.worker,
        "Attempts": str(job.attempt),
        "Last progress": progress,
    }
    print_rows(("Job", job.id), [*facts.items(), *([("Waiting", cause)] if cause else [])])


async def _abort_jobs(client: AsyncClient, found: list[OpenJob]) -> None:
    # Running jobs go last, or their room would go to jobs that are about to be aborted.
    ordered = sorted(found, key=lambda job: job.state == "running")
    for start in range(0, len(ordered), _ABORTS_AT_ONCE):
        some = ordered[start : start + _ABORTS_AT_ONCE]
        await asyncio.gather(*(client.job(job.id).abort() for job in some))


def _job_row(job: OpenJob) -> tuple[str | None, ...]:
    return job.id, job.state, ago(job.age_s), str(job.attempt), job.worker, job.tenant, job.user


def dead(
    connection: Where,
    retry: Annotated[
        list[str] | None,
        typer.Option(
            "--retry", metavar="LETTER", help="Submit this letter as a new job. May be repeated."
        ),
    ] = None,
    retry_all: Annotated[
        bool, typer.Option("--retry-all", help="Retry every dead letter.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the dead letters, or retry them under new job ids."""
    if retry and retry_all:
        raise UsageError("Give --retry or --retry-all, not both.")

    async def work(client: AsyncClient) -> None:
        if retry:
            await _retry(client, list(dict.fromkeys(retry)), as_json)
            return
        letters = [letter async for letter in client.dead_letters()]
        if retry_all and letters:
            await _retry(client, [letter.id for letter in letters], as_json)
        else:
            _show_letters(letters, as_json)

    run_with(connection.located(), work)


def _show_letters(letters: list[DeadLetter], as_json: bool) -> None:
    if as_json:
        print(json.dumps([letter.model_dump(mode="json") for letter in letters]), flush=True)
    elif letters:
        now = time.time()
        rows = [(one.id, ago(now - one.time_s), one.rid, one.user, one.reason) for one in letters]
        print_rows(("Letter", "Age", "Job", "User", "Reason"), rows)
    else:
        note("There are no dead letters.")


async def _retry(client: AsyncClient, letter_ids: list[str], as_json: bool) -> None:
    retried = []
    try:
        for letter_id in letter_ids:
            try:
                retried.append({"letter": letter_id, "rid": (await client.retry(letter_id)).id})
            except InvalidRequest as refusal:
                note(str(refusal), "yellow")
    finally:  # whatever stopped the rest, these jobs exist, and nobody else has their ids
        if as_json:
            print(json.dumps(retried), flush=True)
        elif retried:
            print("\n".join(job["rid"] for job in retried), flush=True)
    if refused := len(letter_ids) - len(retried):
        raise CommandError(f"Could not retry {count(refused, 'letter')} of {len(letter_ids):,}.")


_NOT_REMOVED = {
    "unknown": "does not exist. `denoised status --all` lists the queues.",
    "workers": "has live workers. Stop them first. A killed one counts until its lease ends.",
    "jobs": "has jobs that have not ended. A worker must end them, even if they are aborted.",
}


def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The queue to remove.")],
    connection: Where,
) -> None:
    """Remove a queue that has no workers and no open jobs. Its usage totals stay."""
    check_name(name, "NAME")

    async def work(client: AsyncClient) -> str:
        return await (link := connection_of(client)).call(link.store.remove_queue)

    outcome = run_with(connection.located().model_copy(update={"queue": name}), work)
    if outcome in _NOT_REMOVED:
        raise CommandError(f"Queue {name} {_NOT_REMOVED[outcome]}")
    note(f"Removed queue {name}.")


queues = {"remove": remove}
