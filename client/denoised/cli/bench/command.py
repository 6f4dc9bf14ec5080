"""The command's arguments, and the prompts that they ask for."""

import json
import random
from collections.abc import Iterator
from itertools import cycle, repeat
from pathlib import Path
from typing import Annotated, Any, Self

import typer
from pydantic import BaseModel, Field, model_validator

from denoised.cli.errors import CommandError, UsageError
from denoised.cli.flags import Flags, flag_of
from denoised.cli.prompts import PromptForm
from denoised.cli.sampling import Sampling
from denoised.cli.screen import count, note
from denoised.cli.session import Where, run_with
from denoised.client import AsyncClient, ModelInfo

_MOST_AT_ONCE = 100_000
_OUTPUT_TOKENS = 128


class Load(BaseModel):
    jobs: int = Field(default=32, ge=1, le=1_000_000, description="How many jobs to send.")
    concurrency: int = Field(
        default=8, ge=1, le=_MOST_AT_ONCE, description="Keep this many jobs in flight."
    )
    rate: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="Instead, send this many a second, at random times, however many are open.",
    )
    prompt_tokens: int = Field(
        default=128, ge=1, le=1_000_000, description="The length of the random prompts."
    )
    prompts: Path | None = Field(
        default=None, description="Instead, a text file with a prompt on each line, taken in turn."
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
    load: Annotated[Load, Flags()],
    place: Where,
    sampling: Sampling,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load a running queue, and report its throughput and latency. Ctrl-C aborts the jobs."""
    from denoised.cli.bench.report import show, summarise
    from denoised.cli.bench.traffic import Traffic

    lines = _read_lines(load.prompts) if load.prompts else None
    # A model soon ends its answer to noise, so random prompts get a fixed length of output.
    options = {"max_tokens": _OUTPUT_TOKENS} | ({} if lines else {"ignore_eos": True})
    options |= PromptForm().options(sampling)

    async def work(client: AsyncClient) -> dict[str, Any]:
        status = await client.status()
        if not status.workers or status.model is None:
            raise CommandError(f"Queue {status.queue} has no workers. Start `denoised worker`.")
        prompts = _prompts(lines, load.prompt_tokens, status.model)
        traffic = Traffic(client, prompts, options, load.timeout)
        seconds = await traffic.run(load.jobs, load.concurrency, load.rate)
        for name in sorted(traffic.ignored):
            note(f"{flag_of(name)} has no effect on this model.", "yellow")
        return {
            "queue": status.queue,
            "model": status.model.name,
            "workers": len(status.workers),
            "concurrency": None if load.rate else load.concurrency,
            "rate": load.rate,
            **summarise(traffic.samples, traffic.failures, seconds),
        }

    report = run_with(place.located(), work)
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        show(report)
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
        return cycle([PromptForm().wrap(line, model) for line in lines])
    if length >= model.context_length:
        limit = f"{model.name}'s context of {model.context_length:,}"
        raise UsageError(f"--prompt-tokens {length} leaves no room for output in {limit}.")
    special = {model.mask_id, *model.end_ids}
    ids = [token for token in range(model.vocab_size) if token not in special]
    # Unseeded, or a second run would find its prompts in the workers' prefix caches.
    return (random.choices(ids, k=length) for _ in repeat(None))
