"""Runs jobs in this process, without Redis: for research, evaluation, benchmarks and tests."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import ValidationError

from denoised.protocol.builder import GENERATION_KEYWORDS, Prompt, build_generate
from denoised.protocol.events import Error, Reply
from denoised.protocol.limits import MAX_DEPTH
from denoised.protocol.records import RecordError, explain
from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import ModelCard
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from denoised.worker.errors import JobError, LoadError
from denoised.worker.messages import Failure, Progress
from denoised.worker.text.details import TokenDecoder
from denoised.worker.text.input_processor import InputProcessor
from denoised.worker.text.output_processor import OutputProcessor

_KEYWORDS = GENERATION_KEYWORDS | {"return_prompt", "return_settings", "cache_salt"}

PerPrompt = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Step:
    """One prompt's output after one step, as `Engine.stream` yields it."""

    index: int  # of the prompt
    nfe: int  # its forward passes so far
    token_ids: list[int]  # the canvas, with masks or guesses where it is not final
    text: str  # the canvas decoded, special tokens included
    # For a token, its probability when it was written. For a mask, that of this step's guess.
    confidences: list[float | None]
    final_count: int  # the leading tokens that can no longer change
    reply: Reply | None  # on the prompt's last step


class _Update(NamedTuple):
    prompt: int  # its index
    progress: Progress
    reply: Reply | None


class _Job(NamedTuple):
    prompt: int
    processor: OutputProcessor
    inbox: deque[_Update | JobError]  # shared by the jobs of one call


class Engine:
    """A model loaded in this process. `options` are a worker's model settings, such as `dtype`.

    Raises LoadError if the model cannot be served as asked.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options["model"] = os.fspath(model)
        try:
            checked = EngineOptions(**options)
        except ValidationError as error:
            raise LoadError(explain(error, options).message) from None
        self._core = load_core(checked)
        self._input_processor = InputProcessor(self._core.card, "local")
        # The lock is never held across a yield, so a paused stream does not block another call.
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}  # those in the engine, of all calls
        self._abandoned: deque[str] = deque()

    @property
    def card(self) -> ModelCard:
        """The model's name, family, context length, device and so on."""
        return self._core.card

    def generate(
        self, prompts: Iterable[Prompt], per_prompt: PerPrompt | None = None, **params: Any
    ) -> list[Reply]:
        """Answer each prompt, in shared batches. The replies are in the order of the prompts.

        A prompt is text, a list of token ids or a list of messages. `params` are sampling
        parameters, and input options such as `suffix`. `per_prompt` has a map for each prompt,
        whose values replace those. Raises JobError if any job is refused or fails; a refusal
        comes before any job has run.
        """
        processors = self._open_all(prompts, per_prompt, params)
        with closing(self._run(processors, every_step=False)) as updates:
            replies = {update.prompt: update.reply for update in updates if update.reply}
        return [replies[index] for index in range(len(processors))]

    def stream(
        self, prompts: Iterable[Prompt], per_prompt: PerPrompt | None = None, **params: Any
    ) -> Generator[Step, None, None]:
        """Like `generate`, but yield every step of every prompt. Closing it drops the jobs."""
        return self._steps(self._open_all(prompts, per_prompt, params))

    def _open_all(
        self, prompts: Iterable[Prompt], per_prompt: PerPrompt | None, params: dict[str, Any]
    ) -> list[OutputProcessor]:
        listed = list(prompts) if isinstance(prompts, Iterable) else [prompts]
        if isinstance(prompts, str | Mapping) or not all(isinstance(p, Sequence) for p in listed):
            message = "Give a list of prompts: texts, lists of ids or lists of messages."
            raise JobError("invalid_request", message, "prompt")
        own = [{}] * len(listed) if per_prompt is None else _check_maps(per_prompt, len(listed))
        return [self._open(p, {**params, **each}) for p, each in zip(listed, own, strict=True)]

    def _open(self, prompt: Prompt, params: dict[str, Any]) -> OutputProcessor:
        try:
            command, _ = build_generate(prompt, params, _KEYWORDS, MAX_DEPTH)
        except RecordError as error:
            raise JobError("invalid_request", error.message, error.param) from None
        return self._input_processor.open(command, key=command.rid, arrived_s=time.time())

    def _steps(self, processors: list[OutputProcessor]) -> Generator[Step, None, None]:
        with closing(self._run(processors, every_step=True)) as updates:
            for index, progress, reply in updates:
                if progress.canvas is not None or reply:
                    ids, confidences = progress.canvas or [], progress.confidences or []
                    text = self._decoder.decode(ids)
                    yield Step(
                        index, progress.nfe, ids, text, confidences, progress.final_count, reply
                    )

    @cached_property
    def _decoder(self) -> TokenDecoder:
        files = self.card.tokenizer
        return TokenDecoder(Vocabulary(files.json, self.card.mask_id) if files else None)

    def _run(
        self, processors: list[OutputProcessor], *, every_step: bool
    ) -> Generator[_Update, None, None]:
        inbox: deque[_Update | JobError] = deque()
        try:
            with self._lock:
                for index, processor in enumerate(processors):
                    request = replace(processor.request, snapshots=every_step, traced=every_step)
                    self._jobs[request.key] = _Job(index, processor, inbox)
                    self._core.add(request)
            left = len(processors)
            while left:
                while not inbox:
                    with self._lock:
                        self._step()
                if isinstance(update := inbox.popleft(), JobError):
                    raise update
                left -= update.reply is not None
                yield update
        finally:
            # The garbage collector may close a stream in the middle of a step, so never wait here.
            self._abandoned += [processor.request.key for processor in processors]
            if self._lock.acquire(blocking=False):
                try:
                    self._drop_abandoned()
                finally:
                    self._lock.release()

    def _step(self) -> None:
        """Run one step for the jobs of all calls, and put each update in its call's inbox."""
        self._drop_abandoned()
        try:
            for update in self._core.step().updates:
                if job := self._jobs.get(update.key):
                    self._deliver(job, update)
        except BaseException:  # such as Ctrl-C: the other calls may have lost updates
            for job in self._jobs.values():
                job.inbox.append(JobError("internal", "Another call was interrupted in a step."))
            raise

    def _deliver(self, job: _Job, update: Progress | Failure) -> None:
        events = job.processor.apply(update)
        ending = next((event for event in events if isinstance(event, Reply | Error)), None)
        if isinstance(ending, Error):
            job.inbox.append(JobError(ending.code, ending.message, ending.param))
        elif isinstance(update, Progress):
            job.inbox.append(_Update(job.prompt, update, ending))
        if ending:
            self._drop(update.key)  # the engine sees only ids, so it goes on past a stop string

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self._drop(self._abandoned.popleft())

    def _drop(self, key: str) -> None:
        if self._jobs.pop(key, None):
            self._core.drop(key)


def _check_maps(per_prompt: PerPrompt, count: int) -> list[Mapping[str, Any]]:
    maps = list(per_prompt) if isinstance(per_prompt, Iterable) else [per_prompt]
    if len(maps) != count or not all(isinstance(each, Mapping) for each in maps):
        message = f"per_prompt should have one map of parameters for each of the {count} prompts."
        raise JobError("invalid_request", message, "per_prompt")
    return maps
