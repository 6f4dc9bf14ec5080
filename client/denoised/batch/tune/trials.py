"""Chooses the settings to compare on a queue's model, and runs the examples under each."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from denoised.batch.options import BatchError, OptionError
from denoised.batch.requests import JobSpec, PromptReader
from denoised.batch.tune.examples import Example, TuneOptions
from denoised.batch.window import abort_quietly
from denoised.client import AsyncClient, InvalidRequest, JobFailed, ModelInfo, Reply, WaitTimeout
from denoised.protocol.records import quoted, unknown_name
from denoised.protocol.sampling import SamplingParams

Setting = dict[str, Any]  # sampling parameters

EXACT: Setting = {"preset": "reference"}
MAX_ROUNDS = 5
_THRESHOLDS = (0.9, 0.7, 0.5, 0.3)
_WINDOWS = (128, 32)
_FOR_RANDOM_CANVAS: tuple[Setting, ...] = (
    *({"diffusion_eb_entropy_bound": bound} for bound in (0.3, 1.0)),
    *({"max_denoising_steps": steps} for steps in (24, 12)),
)


class Output(NamedTuple):
    token_ids: list[int]
    text: str  # without any reasoning
    passes: int


class Round(NamedTuple):
    """A share of the examples, run under one setting with no other setting's jobs beside them."""

    outputs: dict[int, Output]  # by the example's index
    seconds: float


@dataclass
class Trial:
    setting: Setting  # empty for the queue's own, if none of the others is the same
    is_current: bool = False  # a job with no options runs like this
    rounds: list[Round] = field(default_factory=list)
    # Or a setting would find the prompts that another left in the prefix cache.
    cache_salt: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def outputs(self) -> dict[int, Output]:
        return {index: each for part in self.rounds for index, each in part.outputs.items()}


def parse_setting(text: str) -> Setting:
    """Read one `--setting`, which applies on top of the exact preset. Raises OptionError."""
    try:
        setting = json.loads(text)
    except (ValueError, RecursionError):
        setting = None
    if not isinstance(setting, dict):
        raise OptionError(f"--setting {quoted(text)} should be a JSON object.")
    if unknown := [name for name in setting if name not in SamplingParams.model_fields]:
        fault = unknown_name(unknown[:1], SamplingParams.model_fields)
        raise OptionError(f"--setting: {fault.message}")
    return EXACT | setting


def usual_settings(used: Setting, max_tokens: int) -> Iterator[Setting]:
    """The settings worth trying on a model. `used` has the parameters that it runs with."""
    if "diffusion_eb_entropy_bound" in used:
        yield from _FOR_RANDOM_CANVAS
    if "decoding_mode" in used:  # only one of its modes is approximate
        for threshold in (1.0, *_THRESHOLDS):
            yield {"decoding_mode": "diffusion", "accept_threshold": threshold}
        return
    if "accept_threshold" not in used:
        return
    full_attention = "suffix_window" in used
    caches: list[Setting] = [{}]
    if "cache_mode" in used and not used.get("cfg_scale"):
        if full_attention:
            caches += [{"cache_mode": "prefix"}, {"cache_mode": "dual"}]
        elif "sub_block_size" in used:
            caches += [{"cache_mode": "dual"}]
    for cache in caches:
        yield cache
        yield from ({"accept_threshold": threshold} | cache for threshold in _THRESHOLDS)
    for window in _WINDOWS if full_attention else ():
        if used["block_size"] + window + 1 < max_tokens:  # or it would leave out nothing
            for threshold in _THRESHOLDS[:2]:
                yield {"accept_threshold": threshold} | caches[-1] | {"suffix_window": window}


class Runner:
    """Runs jobs on the queue, and leaves none behind. It raises BatchError if one fails."""

    def __init__(
        self,
        client: AsyncClient,
        model: ModelInfo,
        examples: list[Example],
        reader: PromptReader,
        options: TuneOptions,
    ) -> None:
        self.ignored: set[str] = set()  # parameters that have no effect on the model
        self.setups: set[str | None] = set()  # of the workers that replied
        self.rounds = min(MAX_ROUNDS, len(examples))
        self.in_flight = min(options.concurrency, -(-len(examples) // self.rounds))
        self._client, self._options = client, options
        self._jobs: list[JobSpec] = [example.job(reader, model) for example in examples]
        self._lines = [example.row.line for example in examples]

    async def plan(self, asked: list[Setting]) -> list[Trial]:
        """The exact setting, then the others. Each takes one pass here, which warms the worker."""
        current = await self._resolve({})
        longest = max(job.options.get("max_tokens") or current["max_tokens"] for job in self._jobs)
        settings = asked or [EXACT | each for each in usual_settings(current, longest)]
        trials: dict[str, Trial] = {}  # one for each way in which jobs would run
        for setting in (EXACT, *settings):
            trials.setdefault(_identity(await self._resolve(setting)), Trial(setting))
        trials.setdefault(_identity(current), Trial({})).is_current = True
        return list(trials.values())

    async def run(self, trials: list[Trial], on_job: Callable[[], None]) -> None:
        """The settings take turns, so that a change in the machine's speed affects all alike."""
        for number in range(self.rounds):
            indices = range(number, len(self._jobs), self.rounds)
            for trial in trials[:: -1 if number % 2 else 1]:
                trial.rounds.append(await self._run_round(trial, indices, on_job))

    async def _resolve(self, setting: Setting) -> Setting:
        """The values that the first example would run with."""
        reply = await self._reply(0, setting, max_nfe=1, return_settings=True)
        return reply.settings or {}

    async def _run_round(self, trial: Trial, indices: range, on_job: Callable[[], None]) -> Round:
        outputs, left = {}, iter(indices)

        async def in_turn() -> None:
            for index in left:
                reply = await self._reply(index, trial.setting, cache_salt=trial.cache_salt)
                text = (reply.chat.content or "") if reply.chat else reply.text
                outputs[index] = Output(reply.token_ids, text, reply.nfe)
                on_job()

        started = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.in_flight):
                    group.create_task(in_turn())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return Round(outputs, time.perf_counter() - started)

    async def _reply(self, index: int, setting: Setting, **more: Any) -> Reply:
        (prompt, own), job = self._jobs[index], self._client.job(uuid.uuid4().hex)
        # Greedy and seeded, so that outputs differ by their setting and not by chance.
        options: Setting = {"temperature": 0, "seed": index} | own | setting | more
        options["tenant"] = self._options.tenant
        where = f"Line {self._lines[index]}" + (f", under {json.dumps(setting)}" if setting else "")
        reply = None
        try:
            await self._client.submit(prompt, **options, rid=job.id, stream=False)
            reply = await job.result(timeout=self._options.timeout)
        except (InvalidRequest, JobFailed) as error:
            raise BatchError(f"{where}: {error}") from None
        except WaitTimeout as error:
            raise BatchError(f"{where}: It took over the --timeout. {error}") from None
        finally:
            if reply is None:
                await abort_quietly([job])
        await job.forget()
        if reply.finish_reason == "aborted":
            raise BatchError(f"{where}: Someone aborted it.")
        self.ignored.update(reply.warnings)
        self.setups.add(reply.setup_hash)
        return reply


def _identity(resolved: Setting) -> str:
    return json.dumps(resolved | {"preset": None}, sort_keys=True)
