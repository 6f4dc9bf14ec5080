"""The `bench` command: sends jobs to a running queue, and times each as its caller would."""

import asyncio
import json
import math
import random
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import cycle, repeat
from pathlib import Path
from typing import Annotated, Any, Self

import typer
from pydantic import Field, model_validator
from rich.table import Table

from denoised.batch.options import PromptOptions, TenantOption
from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import Flags, flag_of
from denoised.cli.prompts import submit_options
from denoised.cli.sampling import Sampling
from denoised.cli.screen import count, note, out, plain, progress_bar
from denoised.cli.session import Where, abort_all, run_with
from denoised.client import (
    AsyncClient,
    AsyncJob,
    Delta,
    DenoisedError,
    Error,
    JobLost,
    ModelInfo,
    Overloaded,
    Reply,
)
from denoised.client.status import HELD_BACK

_STALL_S = 3.0
_MAX_CONCURRENCY = 100_000
_OUTPUT_TOKENS = 128
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TIMES = {"queue_ms": "Queue wait", "first_token_ms": "First token", "total_ms": "Total"}


class LoadOptions(TenantOption):
    jobs: int = Field(default=32, ge=1, le=1_000_000, description="How many jobs to send.")
    concurrency: int = Field(
        default=8, ge=1, le=_MAX_CONCURRENCY, description="Keep this many jobs in flight."
    )
    rate: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="Send this many jobs a second, at random times, in place of a fixed "
        "--concurrency.",
    )
    prompt_tokens: int = Field(
        default=128, ge=1, le=1_000_000, description="The length of the random prompts."
    )
    prompts: Path | None = Field(
        default=None,
        description="A text file with a prompt on each line, to use in place of random prompts.",
    )
    timeout: float = Field(
        default=600, gt=0, allow_inf_nan=False, description="Seconds after which a job is aborted."
    )

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for first, second in (("concurrency", "rate"), ("prompt_tokens", "prompts")):
            if {first, second} <= self.model_fields_set:
                raise ValueError(f"Give --{first.replace('_', '-')} or --{second}, not both")
        return self


def bench(
    load: Annotated[LoadOptions, Flags()],
    connection: Where,
    sampling: Sampling,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load a running queue, and report its throughput and latency. Ctrl-C aborts the jobs."""

    lines = _read_lines(load.prompts) if load.prompts else None
    # A model soon ends its answer to noise, so random prompts get a fixed length of output.
    options: dict[str, Any] = {"max_tokens": _OUTPUT_TOKENS}
    options |= {} if lines else {"ignore_eos": True}
    options |= submit_options(PromptOptions(), sampling) | {"tenant": load.tenant}

    async def work(client: AsyncClient) -> dict[str, Any]:
        status = await client.status()
        if not status.workers or status.model is None:
            raise CommandError(f"Queue {status.queue} has no workers. Start `denoised worker`.")
        prompts = _prompts(lines, load.prompt_tokens, status.model)
        generator = LoadGenerator(client, prompts, options, load.timeout)
        seconds = await generator.run(load.jobs, load.concurrency, load.rate)
        for name in sorted(generator.ignored):
            note(f"{flag_of(name)} has no effect on this model.", "yellow")
        return {
            "queue": status.queue,
            "model": status.model.name,
            "workers": len(status.workers),
            "concurrency": None if load.rate else load.concurrency,
            "rate": load.rate,
            **summarise(generator.samples, generator.failures, seconds),
        }

    report = run_with(connection.located(), work)
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        _show_report(report)
    if report["failed"]:
        cause = report["errors"][0]["message"]
        raise CommandError(f"{count(report['failed'], 'job')} failed. Most often: {cause}")


def _read_lines(path: Path) -> list[str]:
    try:
        lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.") from None
    if not lines:
        raise UsageError(f"{path} has no prompts.")
    return lines


def _prompts(lines: list[str] | None, length: int, model: ModelInfo) -> Iterator[Any]:
    if lines:
        return cycle([PromptOptions().wrap(line, model) for line in lines])
    if length >= model.context_length:
        limit = f"{model.name}'s context of {model.context_length:,}"
        raise UsageError(f"--prompt-tokens {length} leaves no room for output in {limit}.")
    special = {model.mask_id, *model.end_ids}
    ids = [token for token in range(model.vocab_size) if token not in special]
    # Unseeded, or a second run would find its prompts in the workers' prefix caches.
    return (random.choices(ids, k=length) for _ in repeat(None))


@dataclass(frozen=True)
class Sample:
    prompt_tokens: int
    output_tokens: int
    passes: int
    queue_ms: float | None  # by the worker's clock; the other two are by ours
    first_token_ms: float | None
    total_ms: float


@dataclass(frozen=True)
class Failure:
    code: str
    message: str


class LoadGenerator:
    """Sends the jobs, and keeps a Sample or a Failure for each."""

    def __init__(
        self, client: AsyncClient, prompts: Iterator[Any], options: dict[str, Any], timeout_s: float
    ) -> None:
        self.samples: list[Sample] = []
        self.failures: list[Failure] = []
        self.ignored: set[str] = set()  # parameters that the model does not use
        self._client, self._prompts, self._options = client, prompts, options
        self._timeout_s = timeout_s
        self._open: set[AsyncJob] = set()
        self._bar = progress_bar()
        self._group = asyncio.TaskGroup()
        self._ended = 0.0

    async def run(self, jobs: int, concurrency: int, rate: float | None) -> float:
        """Returns the seconds from the first job's arrival to the last one's end."""
        self._bar.add_task("jobs", total=jobs)
        started, watching = time.perf_counter(), asyncio.create_task(self._watch_workers())
        try:
            with self._bar:
                async with self._group:
                    if rate is not None:
                        await self._send_at_rate(jobs, rate, started)
                    else:
                        left = iter(range(jobs))
                        for _ in range(min(jobs, concurrency)):
                            self._group.create_task(self._send_in_turn(left))
        except ExceptionGroup as errors:  # one that every job would meet, such as an outage
            raise errors.exceptions[0] from None
        finally:
            watching.cancel()
            if not await abort_all(self._open):
                note(f"Could not abort {count(len(self._open), 'job')}. See `denoised jobs`.")
        return self._ended - started

    async def _watch_workers(self) -> None:
        """Say so if no job can start. It asks only while no job ends, so it adds no load."""
        with suppress(DenoisedError):  # the jobs meet the same fault, and report it
            while True:
                ended = self._ended
                await asyncio.sleep(_STALL_S)
                if ended == self._ended and (cause := await self._why_none_starts()):
                    note(f"Waiting: {cause}", "yellow")
                    return

    async def _why_none_starts(self) -> str | None:
        job = next(iter(self._open), None)
        if job and (await job.info()).waits_for == "paused":
            return f"a job cannot start, because {HELD_BACK['paused']}"
        if not (await self._client.status()).workers:
            return f"no worker is alive on queue {self._client.queue}."
        return None

    async def _send_at_rate(self, jobs: int, rate: float, due: float) -> None:
        """A Poisson process. Times count from when a job was due, so our own lag hides no wait."""
        draw = random.Random(0)
        for _ in range(jobs):
            await asyncio.sleep(due - time.perf_counter())
            self._group.create_task(self._send(due))
            due += draw.expovariate(rate)

    async def _send_in_turn(self, left: Iterator[int]) -> None:
        for _ in left:
            await self._send(time.perf_counter())

    async def _send(self, due: float) -> None:
        # We choose the id, so that the job can be aborted even if submit is interrupted.
        self._open.add(job := self._client.job(uuid.uuid4().hex))
        try:
            async with asyncio.timeout(self._timeout_s):
                outcome = await self._follow(job.id, due)
        except TimeoutError:
            await job.abort()
            outcome = Failure("timeout", f"It took over the --timeout of {self._timeout_s:g} s.")
        except (Overloaded, JobLost) as error:
            outcome = Failure("lost" if isinstance(error, JobLost) else "overloaded", str(error))
        self._ended = time.perf_counter()
        self._open.remove(job)
        if isinstance(outcome, Sample):
            self.samples.append(outcome)
        else:
            self.failures.append(outcome)
        self._bar.advance(self._bar.task_ids[0])

    async def _follow(self, rid: str, due: float) -> Sample | Failure:
        job = await self._client.submit(next(self._prompts), rid=rid, **self._options)
        first_ms = None
        async with aclosing(job.events(timeout=None)) as events:
            async for event in events:
                age_ms = 1000 * (time.perf_counter() - due)
                if first_ms is None and isinstance(event, Delta | Reply) and event.token_ids:
                    first_ms = age_ms
        # Or a long run would fill Redis. The next job does not wait for it.
        self._group.create_task(job.forget())
        if isinstance(event, Error):
            return Failure(event.code, event.message)
        assert isinstance(event, Reply)
        self.ignored.update(event.warnings)
        if event.finish_reason == "aborted":
            return Failure("aborted", "Someone aborted it.")
        prompt_tokens = event.usage.prompt_tokens if event.usage else 0
        queue_ms = event.timing.queue_ms if event.timing else None
        return Sample(prompt_tokens, len(event.token_ids), event.nfe, queue_ms, first_ms, age_ms)


def summarise(samples: list[Sample], failures: list[Failure], seconds: float) -> dict[str, Any]:
    """The figures of a run. Jobs that failed count in no rate and no percentile."""
    tokens, passes = sum(s.output_tokens for s in samples), sum(s.passes for s in samples)
    messages = {failure.code: failure.message for failure in reversed(failures)}
    codes = Counter(failure.code for failure in failures).most_common()
    return {
        "finished": len(samples),
        "failed": len(failures),
        "seconds": seconds,
        "prompt_tokens": sum(sample.prompt_tokens for sample in samples),
        "output_tokens": tokens,
        "jobs_per_s": len(samples) / seconds,
        "tokens_per_s": tokens / seconds,
        "tokens_per_pass": tokens / passes if passes else None,
        **{name: _percentiles([getattr(sample, name) for sample in samples]) for name in _TIMES},
        "errors": [{"code": code, "jobs": n, "message": messages[code]} for code, n in codes],
    }


def _percentiles(values: list[float | None]) -> dict[str, float] | None:
    """By nearest rank, so each is a time that some job took."""
    ranked = sorted(value for value in values if value is not None)
    ranks = {name: math.ceil(len(ranked) * percent / 100) for name, percent in _PERCENTILES.items()}
    return {name: ranked[rank - 1] for name, rank in ranks.items()} if ranked else None


def _show_report(report: dict[str, Any]) -> None:
    rate, workers = report["rate"], count(report["workers"], "worker")
    load = f"{rate:g} jobs/s offered" if rate else f"{report['concurrency']:,} in flight"
    title = plain(f"Queue {report['queue']}", "bold")
    out.print(title + plain(f": {report['model']}, {workers}, {load}"), soft_wrap=True)
    figures = [
        f"{count(report['finished'], 'job')} in {report['seconds']:,.1f} s",
        f"{report['jobs_per_s']:,.2f} jobs/s",
        f"{report['tokens_per_s']:,.1f} tokens/s",
    ]
    if report["tokens_per_pass"] is not None:
        figures.append(f"{report['tokens_per_pass']:.2f} tokens a pass")
    out.print(" · ".join(figures), soft_wrap=True)
    table = Table("ms", box=None, pad_edge=False, header_style="dim")
    for name in _PERCENTILES:
        table.add_column(name, justify="right", overflow="fold")
    for name, label in _TIMES.items():
        if report[name]:
            table.add_row(label, *(f"{ms:,.1f}" for ms in report[name].values()))
    if table.rows:
        out.print(table)
    for error in report["errors"]:
        line = f"{count(error['jobs'], 'job')} failed ({error['code']}): {error['message']}"
        out.print(plain(line, "red"), soft_wrap=True)
