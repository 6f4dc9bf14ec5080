"""One job's events: engine updates go in, and what its readers see comes out."""

import time
from typing import Any

from pydantic import BaseModel

from denoised.protocol.commands import Generate
from denoised.protocol.events import Delta, Error, Reply, ServingEvent, Snapshot, Timing, Usage
from denoised.worker.card import ModelCard
from denoised.worker.errors import JobError
from denoised.worker.messages import Ending, Failure, Progress, Request
from denoised.worker.text.output import Output
from denoised.worker.text.prompt import Prompt


class Checkpoint(BaseModel):
    """What a job's readers already have, so that another worker can go on from there."""

    tokens: list[int]
    text_sent: int  # characters
    nfe: int
    fingerprint: str
    prompt_tokens: int
    queue_ms: float
    ttft_ms: float | None


def age_ms(created_s: float) -> float:
    # `created_time` is from the producer's clock, which may be ahead of ours, or absurd.
    now_s = time.time()
    return round(1000 * min(max(now_s - created_s, 0.0), now_s), 3)


def error_event(rid: str, error: JobError) -> Error:
    usage = None if error.prompt_tokens is None else Usage(prompt_tokens=error.prompt_tokens)
    return Error(rid=rid, message=error.message, code=error.code, param=error.param, usage=usage)


class Transcript:
    """Made by `Frontend.open`. It belongs to one thread at a time."""

    def __init__(
        self,
        command: Generate,
        request: Request,
        prompt: Prompt,
        output: Output,
        *,
        card: ModelCard,
        worker_name: str,
        arrived_s: float,
        resume: Checkpoint | None,
    ) -> None:
        self.request = request
        self._command = command
        self._prompt = prompt
        self._output = output
        self._card = card
        self._worker_name = worker_name
        self._resumed = resume is not None
        self._deltas = command.stream and (command.with_deltas or not request.snapshots)
        self._nfe = request.nfe
        self._text_sent = resume.text_sent if resume else 0
        self._unsent = output.extend(request.final)[self._text_sent :]
        self._created_s = arrived_s if command.created_time is None else command.created_time
        self._ttft_ms = resume.ttft_ms if resume and request.final else None
        self._queue_ms = resume.queue_ms if resume else self._age_ms()

    def opening(self) -> list[ServingEvent]:
        """The empty delta that tells a stream's readers that the job was accepted."""
        if self._resumed or not self._command.stream:
            return []
        usage = Usage(prompt_tokens=self._prompt_tokens)
        fields = self._identity() | self._prompt_echo()
        rid = self._command.rid
        return [Delta(rid=rid, token_offset=0, text="", token_ids=[], nfe=0, usage=usage, **fields)]

    def apply(self, update: Progress | Failure) -> list[ServingEvent]:
        if isinstance(update, Failure):
            return [Error(rid=self._command.rid, message=update.message, code=update.code)]
        self._nfe = update.nfe
        ended = update.ending is not None
        if self._ttft_ms is None and (update.tokens or _end_token(update) is not None):
            self._ttft_ms = self._age_ms()
        text, self._unsent = self._unsent + self._output.extend(update.tokens, last=ended), ""

        events: list[ServingEvent] = []
        has_delta = self._deltas and bool(update.tokens or text)
        if self.request.snapshots and update.canvas is not None:
            events.append(self._snapshot(update, update.canvas, finished=ended and not has_delta))
        if has_delta:
            self._text_sent += len(text)
            events.append(self._delta(update, text))
        if update.ending is not None:
            events.append(self._reply(update, update.ending))
        return events

    def checkpoint(self) -> Checkpoint:
        """The state after the events given so far. With no deltas, the job starts again."""
        return Checkpoint.model_construct(
            tokens=self._output.ids.copy() if self._deltas else [],
            text_sent=self._text_sent,
            nfe=self._nfe if self._deltas else 0,
            fingerprint=self._card.fingerprint,
            prompt_tokens=self._prompt_tokens,
            queue_ms=self._queue_ms,
            ttft_ms=self._ttft_ms if self._deltas else None,
        )

    def _snapshot(self, update: Progress, canvas: list[int], *, finished: bool) -> Snapshot:
        start = len(self.request.prompt)
        end_ids = self.request.plan.end_ids(self._card)
        return Snapshot(
            rid=self._command.rid,
            token_offset=0,
            absolute_start=start,
            absolute_end=start + len(canvas),
            text=self._output.spell(canvas),
            token_ids=canvas,
            finished=finished,
            final_count=update.final_count,
            draft_text=self._output.draft(canvas, end_ids),
            **_counters(update),
        )

    def _delta(self, update: Progress, text: str) -> Delta:
        return Delta(
            rid=self._command.rid,
            token_offset=len(self._output.ids) - len(update.tokens),
            text=text,
            token_ids=update.tokens,
            finished=update.ending is not None,
            **_counters(update),
        )

    def _reply(self, update: Progress, ending: Ending) -> Reply:
        command, output = self._command, self._output
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=len(output.ids) + (ending.end_token is not None),
            cached_tokens=update.cached_tokens,
        )
        settings = self.request.plan.settings(self._card.rules) if command.return_settings else None
        return Reply(
            rid=command.rid,
            text=output.text,
            token_ids=output.ids,
            finish_reason=ending.reason,
            full_text=output.spell(ending.full_ids),
            full_token_ids=ending.full_ids,
            usage=usage,
            settings=settings,
            timing=Timing(queue_ms=self._queue_ms, ttft_ms=self._ttft_ms, total_ms=self._age_ms()),
            end_token=None if ending.end_token is None else output.detail(ending.end_token),
            **_counters(update),
            **self._identity(),
            **({} if command.stream else self._prompt_echo()),
        )

    @property
    def _prompt_tokens(self) -> int:
        return len(self.request.prompt) + len(self.request.suffix)

    def _identity(self) -> dict[str, Any]:
        return {
            "seed": self.request.plan.seed,
            "worker": self._worker_name,
            "fingerprint": self._card.fingerprint,
            "warnings": [*self.request.plan.warnings, *self._prompt.warnings],
        }

    def _prompt_echo(self) -> dict[str, Any]:
        if not self._command.return_prompt:
            return {}
        ids, text = self._prompt.ids, self._prompt.text
        return {
            "prompt_text": self._output.spell(ids) if text is None else text,
            "prompt_logprobs": [self._output.detail(token) for token in ids],
        }

    def _age_ms(self) -> float:
        return age_ms(self._created_s)


def _end_token(update: Progress) -> int | None:
    return update.ending.end_token if update.ending else None


def _counters(update: Progress) -> dict[str, Any]:
    if update.decode_time_s <= 0:
        return {"nfe": update.nfe}
    return {
        "nfe": update.nfe,
        "engine_decode_time_s": update.decode_time_s,
        "engine_decode_tokens": update.decode_tokens,
        "engine_decode_tps": update.decode_tokens / update.decode_time_s,
    }
