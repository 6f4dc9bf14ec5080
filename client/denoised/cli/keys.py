"""`keys create`, `keys list` and `keys revoke`."""

import asyncio
import json
import time
from typing import Annotated

import typer

from denoised.cli.errors import CommandError
from denoised.cli.screen import ago, note, print_rows
from denoised.cli.session import Where, check_name, run_on_store

# Each command imports the store itself: it loads redis-py, which --help does not need.


def create(
    tenant: Annotated[
        str, typer.Argument(metavar="TENANT", help="The tenant that the key belongs to.")
    ],
    connection: Where,
) -> None:
    """Make a key for a tenant, and print it. It cannot be shown again."""
    from denoised.store.api_keys import NOTICE_S, KeyStore

    check_name(tenant, "TENANT")

    async def work(store: KeyStore) -> None:
        is_first = await store.require_keys()
        key, stored = await store.create(tenant)
        print(key, flush=True)
        note(f"Created {stored.id} for tenant {tenant}. Keep the key: only its hash is stored.")
        if is_first:
            await asyncio.sleep(NOTICE_S)
            note("Every gateway on this Redis now asks for a key.", "yellow")

    run_on_store(connection, KeyStore, work)


def list_keys(
    connection: Where,
    tenant: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only this tenant's keys.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the keys' ids and tenants."""
    from denoised.store.api_keys import KeyStore

    found = run_on_store(connection, KeyStore, KeyStore.all)
    found = [key for key in found if tenant in (None, key.tenant)]
    if as_json:
        print(json.dumps([{"id": key.id} | key.model_dump(exclude={"hash"}) for key in found]))
    elif found:
        rows = ((key.id, key.tenant, ago(time.time() - key.created_at)) for key in found)
        print_rows(("ID", "TENANT", "AGE"), rows)
    else:
        note("There are no keys.")


def revoke(
    key: Annotated[str, typer.Argument(metavar="ID", help="The key's id, or the key itself.")],
    connection: Where,
) -> None:
    """Revoke a key. Its tenant keeps its responses, files and other keys."""
    from denoised.store.api_keys import KeyStore, StoredKey, is_tenant_key

    async def work(store: KeyStore) -> StoredKey:
        stored = await (store.find(key) if is_tenant_key(key) else store.get(key))
        if stored is None:  # do not echo what may be a key
            raise CommandError(
                "There is no such key. `denoised keys list` shows the ids. "
                "To revoke an --api-key, restart the gateways without it."
            )
        await store.revoke(stored)
        return stored

    revoked = run_on_store(connection, KeyStore, work)
    note(f"Revoked {revoked.id} of tenant {revoked.tenant}.")


keys = {"create": create, "list": list_keys, "revoke": revoke}
