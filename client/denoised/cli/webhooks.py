"""`webhooks add`, `webhooks list` and `webhooks remove`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer
from pydantic import HttpUrl, ValidationError

from denoised.cli.errors import CommandError, UsageError
from denoised.cli.screen import count, note, print_rows
from denoised.cli.session import Where, check_name, run_on_store
from denoised.protocol.commands import DEFAULT_TENANT

# Each command imports the store itself: it loads redis-py, which --help does not need.
if TYPE_CHECKING:
    from denoised.store.webhooks import WebhookStatus

_SHOWN_FAILURES = 5  # of each kind, for each webhook


def add(
    url: Annotated[str, typer.Argument(metavar="URL", help="Where the events are posted.")],
    connection: Where,
    tenant: Annotated[
        str,
        typer.Option(
            metavar="TEXT",
            help=f"Whose endings it gets. Default: {DEFAULT_TENANT}.",
            show_default=False,
        ),
    ] = DEFAULT_TENANT,
) -> None:
    """Post a tenant's endings to a URL. It prints the secret that signs them."""
    from denoised.store.webhooks import MAX_WEBHOOKS, WebhookStore

    check_name(tenant, "--tenant")
    url = _checked_url(url)
    added = run_on_store(connection, WebhookStore, lambda store: store.add_webhook(tenant, url))
    if added is None:
        raise CommandError(f"Tenant {tenant} has {MAX_WEBHOOKS} webhooks, the limit. Remove one.")
    webhook_id, secret = added
    print(secret, flush=True)
    note(f"Added {webhook_id} for tenant {tenant}. Keep the secret: it is not shown again.")


def list_webhooks(
    connection: Where,
    tenant: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only this tenant's webhooks.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, with each failed event whole.")
    ] = False,
) -> None:
    """List the webhooks, and the events that they have failed to take."""
    from denoised.store.webhooks import WebhookStore

    found = run_on_store(connection, WebhookStore, lambda store: store.list_webhooks(tenant))
    found = [replace(webhook, url=_without_login(webhook.url)) for webhook in found]
    if as_json:
        print(json.dumps([asdict(webhook) for webhook in found]))
        return
    if not found:
        note("There are no webhooks.")
        return
    print_rows(
        ("ID", "TENANT", "DELIVERED", "PENDING", "FAILED", "URL"),
        ((w.id, w.tenant, *map(str, (w.delivered, w.pending, w.failed)), w.url) for w in found),
    )
    if failures := [row for webhook in found for row in _failure_rows(webhook)]:
        print()
        print_rows(("WEBHOOK", "EVENT", "OF", "ATTEMPTS", "STATE", "LAST ERROR"), failures)


def remove(
    webhook_id: Annotated[str, typer.Argument(metavar="ID", help="The id that `list` shows.")],
    connection: Where,
) -> None:
    """Remove a webhook, and drop its undelivered events."""
    from denoised.store.webhooks import WebhookStore

    pending = run_on_store(connection, WebhookStore, lambda store: store.remove_webhook(webhook_id))
    if pending is None:
        raise CommandError("There is no such webhook. `denoised webhooks list` shows the ids.")
    dropped = f", with {count(pending, 'undelivered event')}" if pending else ""
    note(f"Removed {webhook_id}{dropped}.")


def _checked_url(text: str) -> str:
    try:
        return str(HttpUrl(text))
    except ValidationError as error:  # its own message would quote the URL, and any password
        cause = error.errors()[0]["msg"].removeprefix("Input should be a valid URL, ")
        raise UsageError(f"URL should be an http:// or https:// address: {cause}.") from None


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    _, has_login, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"***@{host}").geturl() if has_login else url


def _failure_rows(webhook: "WebhookStatus") -> Iterator[tuple[str, ...]]:
    for state, given_up in (("retrying", False), ("given up", True)):
        failures = [failure for failure in webhook.failures if failure.given_up == given_up]
        for failure in failures[:_SHOWN_FAILURES]:
            kind, subject = failure.event["type"], failure.event["data"]["id"]
            yield webhook.id, kind, subject, str(failure.attempts), state, failure.error


webhooks = {"add": add, "list": list_webhooks, "remove": remove}
