"""The `dead` command: list a queue's dead letters, or submit them again."""

import json
import time
from typing import Annotated

import typer

from denoised.cli.errors import CommandError, UsageError
from denoised.cli.listing import ago, print_rows
from denoised.cli.screen import count, note
from denoised.cli.session import Where, run_with
from denoised.client import AsyncClient, DeadLetter, InvalidRequest


def dead(
    place: Where,
    retry: Annotated[
        list[str] | None,
        typer.Option(
            "--retry", metavar="LETTER", help="Submit this letter as a new job. May be repeated."
        ),
    ] = None,
    retry_all: Annotated[bool, typer.Option("--retry-all", help="Retry every letter.")] = False,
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
        if retry_all:
            await _retry(client, [letter.id for letter in letters], as_json)
        else:
            _show(letters, as_json)

    run_with(place.located(), work)


def _show(letters: list[DeadLetter], as_json: bool) -> None:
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
