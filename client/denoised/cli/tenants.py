"""`tenants set`, `tenants list`, `tenants reset` and `usage`."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import BaseModel, Field, ValidationError

from denoised.cli.errors import UsageError
from denoised.cli.flags import Flags, flag_of
from denoised.cli.screen import note, print_rows
from denoised.cli.session import Where, check_name, connect, run_on_store, run_with
from denoised.client import AsyncClient, UsageTotal
from denoised.client.connection import connection_of
from denoised.protocol.records import Name
from denoised.protocol.status import TenantSettings
from denoised.store.settings import ConnectionSettings

if TYPE_CHECKING:
    from denoised.store.tenants import TenantRecord, TenantStore

_T = TypeVar("_T")
_UNLIMITED = "unlimited"

Tenant = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON list.")]
# Only the flag narrows these commands to one queue. DENOISED_QUEUE must not leave the others open.
Anywhere = Annotated[
    ConnectionSettings, Flags(only=ConnectionSettings.model_fields.keys() - {"queue"})
]
OneQueue = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT", help="Apply the command to this queue only, and not to all queues."
    ),
]


def _limit(meaning: str) -> Any:
    return typer.Option(metavar="N", help=f"{meaning}, or {_UNLIMITED}.")


def set_tenant(
    tenant: Tenant,
    connection: Anywhere,
    weight: Annotated[
        str | None,
        typer.Option(
            metavar="X", help="The tenant's share of the tokens, from 0.01 to 1000. It starts as 1."
        ),
    ] = None,
    max_running: Annotated[str | None, _limit("The most jobs that run at once")] = None,
    max_waiting: Annotated[str | None, _limit("The most jobs that may wait")] = None,
    tokens_per_minute: Annotated[str | None, _limit("Prompt and output tokens a minute")] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help=f"The models and adapters that its keys may use, as in a,b, or {_UNLIMITED}. "
            "This holds for every queue.",
        ),
    ] = None,
    max_priority: Annotated[
        str | None, _limit("The highest priority that its keys may use")
    ] = None,
    queue: OneQueue = None,
) -> None:
    """Change a tenant's weight or limits, with no restart. Each queue counts for itself."""
    _check_names(tenant, queue)
    given = {
        "weight": weight,
        "max_running": max_running,
        "max_waiting": max_waiting,
        "tokens_per_minute": tokens_per_minute,
        "models": models and ",".join(models),
        "max_priority": max_priority,
    }
    changes = _parse_settings({name: text for name, text in given.items() if isinstance(text, str)})
    record = _run(connection, lambda store: store.update(tenant, changes, queue))
    _print_settings(list(_rows({tenant: record})))


def list_tenants(connection: Anywhere, queue: OneQueue = None, as_json: AsJson = False) -> None:
    """List the tenants that have settings."""
    records = _run(connection, lambda store: store.all())
    rows = list(_rows(records, queue))
    if as_json:
        print(json.dumps(rows), flush=True)
    elif rows:
        _print_settings(rows)
    else:
        note("No tenant has settings. Each has a weight of 1 and no limits.")


def reset(tenant: Tenant, connection: Anywhere, queue: OneQueue = None) -> None:
    """Drop a tenant's settings. Its keys, jobs and usage stay."""
    _check_names(tenant, queue)
    record = _run(connection, lambda store: store.reset(tenant, queue))
    _print_settings(list(_rows({tenant: record})))


tenants = {"set": set_tenant, "list": list_tenants, "reset": reset}


def _run(connection: ConnectionSettings, work: Callable[["TenantStore"], Awaitable[_T]]) -> _T:
    from denoised.store.tenants import TenantStore  # it imports redis-py, which is slow

    return run_on_store(connection, TenantStore, work)


def _check_names(tenant: str, queue: str | None) -> None:
    check_name(tenant, "TENANT")
    if queue is not None:
        check_name(queue, "--queue")


def _parse_settings(given: Mapping[str, str]) -> dict[str, Any]:
    if not given:
        raise UsageError(f"Give one of {', '.join(map(flag_of, TenantSettings.model_fields))}.")
    values: dict[str, Any] = {
        name: None if text == _UNLIMITED else text for name, text in given.items()
    }
    if values.get("models") is not None:
        values["models"] = list(dict.fromkeys(name.strip() for name in given["models"].split(",")))
        if not all(values["models"]):
            raise UsageError(f"--models should be names as in a,b, or {_UNLIMITED}.")
    try:
        return TenantSettings(**values).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
        name, problem = str(fault["loc"][0]), fault["msg"].removeprefix("Input ").partition(",")[0]
        other = "" if name == "weight" else f", or {_UNLIMITED}"
        raise UsageError(f"{flag_of(name)} {problem}{other}.") from None


def _rows(
    records: Mapping[str, "TenantRecord"], only_queue: str | None = None
) -> Iterator[dict[str, Any]]:
    """Each tenant's settings for all queues, and then for each queue that has its own."""
    for tenant, record in records.items():
        for queue in [only_queue] if only_queue else [None, *sorted(record.by_queue)]:
            yield {"tenant": tenant, "queue": queue} | record.settings(queue).model_dump()


def _print_settings(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str | None:
        if isinstance(value, tuple):
            return ",".join(value)
        return None if value is None else f"{value:g}" if type(value) is float else str(value)

    shown = (row | {"queue": row["queue"] or "*"} for row in rows)
    print_rows(_titles(rows[0]), ([cell(value) for value in row.values()] for row in shown))


def _titles(names: Mapping[str, Any]) -> list[str]:
    return [name.replace("_", "-").capitalize() for name in names]


class UsageFilter(BaseModel):
    tenant: Name | None = Field(default=None, description="Only this tenant's totals.")
    since: date | None = Field(default=None, description="The first day (UTC), as 2026-01-31.")
    until: date | None = Field(default=None, description="The last day (UTC).")


def usage(
    connection: Where, selection: Annotated[UsageFilter, Flags()], as_json: AsJson = False
) -> None:
    """Show jobs and tokens by day, tenant and model, in every queue unless one is named."""
    is_one_queue = "queue" in connection.model_fields_set
    connection = connection.located()

    async def work(client: AsyncClient) -> list[UsageTotal]:
        names, link = {connection.queue}, connection_of(client)
        if not is_one_queue:  # a queue that was removed keeps its totals
            await link.call(lambda: link.store.find_queues(names.add, having="usage_days"))
        totals = []
        for name in names:
            async with connect(connection.model_copy(update={"queue": name})) as other:
                totals += await other.usage(**dict(selection))
        return sorted(totals, key=lambda row: (row.day, row.tenant, row.model, row.queue))

    rows = [total.model_dump(mode="json") for total in run_with(connection, work)]
    if as_json:
        print(json.dumps(rows), flush=True)
    elif rows:
        print_rows(_titles(rows[0]), ([str(value) for value in row.values()] for row in rows))
    else:
        note("No ended job matches.")
