"""The `status` command: a queue's backlog, workers and speed."""

import json
from typing import Annotated

import typer
from rich.table import Table

from denoised.cli.screen import count, note, out, plain
from denoised.cli.session import Where, connect, run_with
from denoised.client import AsyncClient, QueueStatus, WorkerInfo


def status(
    place: Where,
    every: Annotated[bool, typer.Option("--all", help="Show every queue on the server.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: an object, or with --all a list.")
    ] = False,
) -> None:
    """Show a queue's backlog, workers and speed."""
    place = place.located()

    async def work(client: AsyncClient) -> list[QueueStatus]:
        found = []
        for name in await client.queues() if every else [client.queue]:
            async with connect(place, name) as one:
                found.append(await one.status())
        return found

    queues = run_with(place, work)
    if as_json:
        records = [queue.model_dump(mode="json") for queue in queues]
        print(json.dumps(records if every else records[0]), flush=True)
    elif not queues:
        note("The server has no queues.")
    else:
        for number, queue in enumerate(queues):
            out.line(min(number, 1))
            _show(queue)


def _show(queue: QueueStatus) -> None:
    model = f"{queue.model.name} ({queue.model.family})" if queue.model else "no model yet"
    out.print(plain(f"Queue {queue.queue}", "bold") + plain(f": {model}"), soft_wrap=True)
    oldest = f" (oldest {queue.oldest_wait_s:,.0f} s)" if queue.waiting else ""
    figures = [
        f"{queue.waiting:,} waiting{oldest}",
        f"{queue.running:,} running",
        count(queue.dead, "dead letter"),
        f"{queue.tokens_per_s:,.1f} tokens/s",
    ]
    out.print(" · ".join(figures), soft_wrap=True)
    out.print(
        _table(queue.workers) if queue.workers else "No workers. Start one with `denoised worker`."
    )


def _table(workers: list[WorkerInfo]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in ("Worker", "Device"):
        table.add_column(title, overflow="fold")
    for title in ("Jobs", "Tokens/s", "Steps/s", "KV"):
        table.add_column(title, justify="right")
    for worker in workers:
        table.add_row(
            plain(worker.name + (" (draining)" if worker.draining else "")),
            plain(f"{worker.device} {worker.dtype}"),
            f"{worker.running}/{worker.max_batch}",
            f"{worker.tokens_per_s:,.1f}",
            f"{worker.steps_per_s:,.1f}",
            f"{worker.kv_used:.0%}",
        )
    return table
