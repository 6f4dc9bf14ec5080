"""What the demo shows. Every answer comes from a model, through the queue, as you watch."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from pydantic import BaseModel, Field
from rich.console import Group
from rich.live import Live
from rich.padding import Padding

from denoised.cli.errors import CommandError
from denoised.cli.live import JobView
from denoised.cli.screen import count, out, plain
from denoised.client import AsyncClient, AsyncJob, Error, JobFailed, ServingEvent, Snapshot

GAPS = (
    ("The days of the week are Monday,", 9, " and Sunday."),
    ("Romeo and Juliet is a tragedy", 4, "."),
    ("Water is made of two", 5, "."),
)
QUESTIONS = (
    "What is the capital of France?",
    "Name three fruits in one sentence.",
    "What is a queue? Answer in one sentence.",
    "Say hello to a new colleague.",
)
LONG_JOB, LONG_TOKENS, ABORT_AFTER = "Tell a very long story about a lighthouse.", 2000, 30
RECORD_JOB = "Ada is 36 years old and lives in London. Give her name, age and city as JSON."


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=150)
    city: str = Field(max_length=20)


async def fill_gaps(client: AsyncClient) -> None:
    await _heading(client, "1. Filling gaps by diffusion", "Each line is one forward pass.")
    for before, length, after in GAPS:
        job = await client.submit(
            before, suffix=after, max_tokens=length, temperature=0, stream_mode="denoise"
        )
        view = JobView()
        async for event in _watch(job, view):
            if isinstance(event, Snapshot):
                gap = plain(event.draft_text or "", "bold cyan")
                line = plain(before) + gap + plain(after)
                out.print(plain(f"{event.nfe:>3} ", "dim"), line, soft_wrap=True)
        passes = count(view.nfe, "pass", "passes")
        out.print(plain(f"     {count(view.tokens, 'token')} in {passes}\n", "dim"))


async def share_chats(client: AsyncClient) -> None:
    await _heading(client, "2. Several chats at once", "Two workers share one queue.")
    views = {question: JobView() for question in QUESTIONS}

    async def ask(question: str) -> None:
        job = await client.submit(_chat(question), max_tokens=60, temperature=0)
        async for _ in _watch(job, views[question]):
            pass

    with _showing(views):
        await asyncio.gather(*map(ask, QUESTIONS))
    out.line()


async def abort_a_job(client: AsyncClient) -> None:
    await _heading(client, "3. Aborting a long job", f"It asks for {LONG_TOKENS:,} tokens.")
    job = await client.submit(
        _chat(LONG_JOB), max_tokens=LONG_TOKENS, temperature=0, ignore_eos=True
    )
    view, sent_s = JobView(), None
    with _showing({LONG_JOB: view}):
        async for _ in _watch(job, view):
            if sent_s is None and view.tokens >= ABORT_AFTER:
                sent_s = time.monotonic()
                await job.abort()
        ended_s = time.monotonic()
    if sent_s is None or view.reply is None or view.reply.finish_reason != "aborted":
        raise CommandError("The long job ended before the abort reached it.")
    out.print(
        f"An abort command was queued after {count(ABORT_AFTER, 'token')}, "
        f"and the job ended {1000 * (ended_s - sent_s):,.0f} ms later.",
        soft_wrap=True,
    )


async def follow_a_schema(client: AsyncClient) -> None:
    out.line()
    await _heading(client, "4. Output that fits a schema", "The schema is a pydantic model.")
    job = await client.submit(
        _chat(RECORD_JOB), response_model=Person, max_tokens=600, temperature=0
    )
    view = JobView()
    with _showing({RECORD_JOB: view}):
        async for event in job.events():
            view.feed(event)
    out.print(plain(f"In Python: {(await job.result()).parsed!r}"), soft_wrap=True)
    await job.forget()


async def _watch(job: AsyncJob, view: JobView) -> AsyncIterator[ServingEvent]:
    async for event in job.events():
        if isinstance(event, Error):
            raise JobFailed(event)
        view.feed(event)
        yield event
    await job.forget()


async def _heading(client: AsyncClient, title: str, remark: str) -> None:
    model = (await client.status()).model
    out.print(plain(title + (f", with {model.name}" if model else ""), "bold"))
    out.print(plain(remark + "\n", "dim"))


@contextmanager
def _showing(views: dict[str, JobView]) -> Iterator[None]:
    with Live(
        console=out, get_renderable=lambda: _board(views), transient=True, refresh_per_second=15
    ):
        yield
    out.print(_board(views))


def _board(views: dict[str, JobView]) -> Group:
    rows = []
    for question, view in views.items():
        footer = f"{view.worker} · {view.summary()}" if view.worker else view.summary()
        answer = Group(plain(view.final.strip(), "cyan"), plain(footer, "dim"))
        rows.append(Group(plain(f"> {question}"), Padding(answer, (0, 0, 0, 2), expand=False)))
    return Group(*rows)


def _chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]
