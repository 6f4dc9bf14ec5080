"""`OutputProcessor`, which turns the engine's updates for one job into that job's events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from denoised.protocol.codec import Encoding
from denoised.protocol.commands import Generate
from denoised.protocol.events import Delta, Error, Reply, ServingEvent, Snapshot, Timing, Usage
from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import ModelCard
from denoised.worker.messages import Ending, Failure, Progress, Request, Score
from denoised.worker.text.chat_parser import ChatPosition
from denoised.worker.text.details import TokenDecoder, TokenDetailList, build_event
from denoised.worker.text.detokenizer import OutputText
from denoised.worker.text.prompt import Prompt
from denoised.worker.text.structure import Structure


class Checkpoint(BaseModel):
    """How much of a job has been published, so that another worker can resume it."""

    tokens: list[int]
    text_sent: int  # characters
    nfe: int  # forward passes so far
    fingerprint: str  # of the weights that wrote the tokens
    prompt_tokens: int
    queue_ms: float
    ttft_ms: float | None
    chat_sent: ChatPosition = (0, 0, 0)  # characters of content and of reasoning, and calls
    scored: bool = False  # the tokens have logprobs, which only the published deltas hold


@dataclass(frozen=True)
class SharedState:
    """What all the output processors of one worker share."""

    card: ModelCard
    name: str  # the worker's
    vocabulary: Vocabulary | None
    decoder: TokenDecoder
    reasons: bool  # the model has a format for reasoning


class JobMetadata:
    """The fields of a job's opening delta and reply that do not depend on its output.

    Those are its seed, worker, fingerprint and warnings, and the prompt's tokens if they were asked
    for. To save memory, it keeps no other part of the command or the prompt's text.
    """

    def __init__(
        self,
        shared: SharedState,
        command: Generate,
        request: Request,
        prompt: Prompt,
        warnings: tuple[str, ...],
        encoding: Encoding | None,
    ) -> None:
        params = request.params
        self.rid = command.rid
        self.prompt_tokens = len(prompt.ids) + len(prompt.suffix)
        # A space that was moved from the prompt's end to the output, and is left out of its text.
        self.known_start = " " if prompt.space_moved else ""
        self.fingerprint = shared.card.fingerprint_with(params.adapter_id)
        # A takeover needs the same vision tower too. Replies leave it out, as the status does.
        self.fingerprint_for_takeover = shared.card.fingerprint_with(
            params.adapter_id, images=command.has_images
        )
        self._shared = shared
        self._params = params
        self._ids = prompt.ids
        self._streams, self._returns_settings = command.stream, command.return_settings
        self._identity: dict[str, Any] = {
            "seed": params.seed,
            "worker": shared.name,
            "fingerprint": self.fingerprint,
            "warnings": [*params.warnings, *warnings],
        }
        self._scored = TokenDetailList(shared.decoder, encoding)
        self._unscored: TokenDetailList | None = None
        self._text = ""
        if command.return_prompt:
            self._unscored = TokenDetailList(shared.decoder, encoding)
            self._unscored.extend(prompt.ids, None)
        if command.return_prompt or params.prompt_logprobs is not None:
            self._text = shared.decoder.decode(prompt.ids) if prompt.text is None else prompt.text

    @property
    def is_scored(self) -> bool:
        return len(self._scored) == len(self._ids)

    def add_scores(self, scores: Sequence[Score | None]) -> None:
        """Add the logprobs of the prompt's next tokens."""
        done = len(self._scored)
        self._scored.extend(self._ids[done : done + len(scores)], scores)

    def opening(self) -> Delta:
        """Build the empty delta that opens a stream."""
        fields = self._identity | self._echo() | {"usage": Usage(prompt_tokens=self.prompt_tokens)}
        return build_event(
            Delta, rid=self.rid, token_offset=0, text="", token_ids=[], nfe=0, **fields
        )

    def reply_fields(self) -> dict[str, Any]:
        fields = self._identity | ({} if self._streams else self._echo())
        fields["setup_hash"] = self._shared.card.setup_hash
        if self._returns_settings:
            fields["settings"] = self._params.settings(self._shared.card.decoding)
        return fields

    def _echo(self) -> dict[str, Any]:
        if (details := self._scored if self.is_scored else self._unscored) is None:
            return {}
        return {"prompt_logprobs": details.since(0), "prompt_text": self._text}


def created_s(command: Generate, arrived_s: float) -> float:
    """Return when a job was created: the producer's time if given, else when it arrived."""
    return arrived_s if command.created_time is None else command.created_time


def age_ms(created_s: float) -> float:
    # `created_time` is from the producer's clock, which may be ahead of ours, or absurd.
    now_s = time.time()
    return round(1000 * min(max(now_s - created_s, 0.0), now_s), 3)


class JobTimer:
    """Measures a job's queue time, time to first token and total time, from its creation."""

    def __init__(self, created_s: float, resume: Checkpoint | None) -> None:
        self._created_s = created_s
        self.queue_ms = resume.queue_ms if resume else age_ms(created_s)
        self.ttft_ms = resume.ttft_ms if resume and resume.tokens else None

    def note_token(self) -> None:
        if self.ttft_ms is None:
            self.ttft_ms = age_ms(self._created_s)

    def timing(self) -> Timing:
        total_ms = age_ms(self._created_s)
        return Timing(queue_ms=self.queue_ms, ttft_ms=self.ttft_ms, total_ms=total_ms)


class OutputProcessor:
    """Builds one job's deltas, snapshots and reply.

    `InputProcessor.open` creates it. Only one thread may use it at a time.
    """

    def __init__(
        self,
        shared: SharedState,
        command: Generate,
        request: Request,
        metadata: JobMetadata,
        structure: Structure,
        arrived_s: float,
        resume: Checkpoint | None,
        logprobs: TokenDetailList | None,
    ) -> None:
        self.request = request
        self._shared = shared
        self._metadata = metadata
        self._chat_format = structure.chat_format
        self._known_start = metadata.known_start
        self._output = OutputText(shared.vocabulary, request, self._chat_format, self._known_start)
        self._owes_opening_delta = command.stream and resume is None
        self._sends_deltas = command.stream and (command.with_deltas or not request.snapshots)
        self._nfe = request.nfe
        self._logprobs = logprobs
        self._captures: dict[str, str] = {}
        self._text_sent = resume.text_sent if resume else 0
        self._chat_sent = resume.chat_sent if resume else (0, 0, 0)
        self._unsent = self._output.replay(request.final)[self._text_sent :] if resume else ""
        self._timer = JobTimer(created_s(command, arrived_s), resume)

    def opening(self) -> list[ServingEvent]:
        """Return the empty delta that tells a stream's readers that the job was accepted.

        If the engine must first compile a grammar or score the prompt, `apply` gives it later.
        """
        waits = self.request.grammar is not None or self.request.params.prompt_logprobs is not None
        return [] if waits else self._opening_delta()

    def apply(self, update: Progress | Failure) -> list[ServingEvent]:
        """Return the events for an update from the engine.

        At a stop string they end with a reply, although the engine has not ended the job.
        """
        if isinstance(update, Failure):
            return [self._error(update)]
        metadata = self._metadata
        if update.prompt_scores:
            metadata.add_scores(update.prompt_scores)
        unscored = self.request.params.prompt_logprobs is not None and not metadata.is_scored
        if self._owes_opening_delta and unscored and not update.tokens and update.ending is None:
            return []
        events = self._opening_delta()
        self._nfe = update.nfe
        if update.tokens or (update.ending and update.ending.end_token is not None):
            self._timer.note_token()
        output, offset = self._output, len(self._output.ids)
        text = self._unsent + output.extend(update.tokens, last=update.ending is not None)
        tokens, self._unsent = output.ids[offset:], ""
        if self._logprobs is not None:
            self._logprobs.extend(tokens, update.scores)
        if update.captures:
            kept = (each for each in update.captures if each.length <= len(output.ids))
            self._captures |= {each.name: each.text for each in kept}
        ending = update.ending if output.stop_sequence is None else self._stopped(update, offset)

        new_chat = output.chat is not None and output.chat.position != self._chat_sent
        has_delta = self._sends_deltas and bool(tokens or text or new_chat)
        if self.request.snapshots and update.canvas is not None:
            last = ending is not None and not has_delta
            events.append(self._snapshot(update, update.canvas, finished=last))
        if has_delta:
            events.append(self._delta(update, offset, text, finished=ending is not None))
        if ending is not None:
            events.append(self._reply(update, ending))
        return events

    def checkpoint(self, skip_tokens: int = 0) -> Checkpoint:
        """Return the state after the events so far. A job without deltas restarts from nothing."""
        return Checkpoint.model_construct(
            tokens=self._output.ids[skip_tokens:] if self._sends_deltas else [],
            text_sent=self._text_sent,
            nfe=self._nfe if self._sends_deltas else 0,
            fingerprint=self._metadata.fingerprint_for_takeover,
            prompt_tokens=self._metadata.prompt_tokens,
            queue_ms=self._timer.queue_ms,
            ttft_ms=self._timer.ttft_ms if self._sends_deltas else None,
            chat_sent=self._chat_sent,
            scored=self._logprobs is not None,
        )

    def usage_so_far(self) -> Usage:
        """Return the usage of a job that fails now. Its prompt counts once it has any output."""
        written = len(self._output.ids)
        prompt_tokens = self._metadata.prompt_tokens if written else 0
        return Usage(prompt_tokens=prompt_tokens, completion_tokens=written)

    def _opening_delta(self) -> list[ServingEvent]:
        owes, self._owes_opening_delta = self._owes_opening_delta, False
        return [self._metadata.opening()] if owes else []

    def _error(self, failure: Failure) -> Error:
        param = failure.param
        if param == "structured_outputs" and self.request.params.structured_outputs is None:
            param = "tools"  # the engine cannot tell where a grammar came from
        return Error(
            rid=self._metadata.rid, message=failure.message, code=failure.code, param=param
        )

    def _stopped(self, update: Progress, offset: int) -> Ending:
        """Build the ending for a stop string.

        It replaces any ending from the engine, which cuts its tokens there, so the stop came first.
        """
        if update.ending is not None:
            return Ending("stop_sequence_matched", end_token=None, full_ids=update.ending.full_ids)
        canvas = update.canvas or self._output.ids[:offset] + update.tokens
        written = [token for token in canvas if token != self._shared.card.mask_id]
        return Ending("stop_sequence_matched", end_token=None, full_ids=written)

    def _snapshot(self, update: Progress, canvas: list[int], *, finished: bool) -> Snapshot:
        start, decoder = len(self.request.prompt), self._shared.decoder
        draft = decoder.draft(
            canvas, self.request.params.end_ids(self._shared.card), self._chat_format
        )
        return Snapshot(
            rid=self._metadata.rid,
            token_offset=0,
            absolute_start=start,
            absolute_end=start + len(canvas),
            text=decoder.decode(canvas),
            token_ids=canvas,
            finished=finished,
            final_count=update.final_count,
            draft_text=draft.removeprefix(self._known_start),
            **_counters(update),
        )

    def _delta(self, update: Progress, offset: int, text: str, *, finished: bool) -> Delta:
        fields = _counters(update)
        self._text_sent += len(text)
        if self._logprobs is not None:
            fields["logprobs"] = self._logprobs.since(offset)
        if (chat := self._output.chat) is not None:
            fields["chat"], self._chat_sent = chat.since(self._chat_sent), chat.position
        return build_event(
            Delta,
            rid=self._metadata.rid,
            token_offset=offset,
            text=text,
            token_ids=self._output.ids[offset:],
            finished=finished,
            **fields,
        )

    def _reply(self, update: Progress, ending: Ending) -> Reply:
        output, decoder = self._output, self._shared.decoder
        fields = _counters(update) | self._metadata.reply_fields()
        if ending.end_token is not None:
            fields["end_token"] = decoder.detail(ending.end_token, ending.end_score)
        usage = Usage(
            prompt_tokens=self._metadata.prompt_tokens,
            completion_tokens=len(output.ids) + (ending.end_token is not None),
            reasoning_tokens=self._reasoning_tokens(),
            cached_tokens=update.cached_tokens,
        )
        return build_event(
            Reply,
            rid=self._metadata.rid,
            text=output.text,
            token_ids=output.ids,
            finish_reason=ending.reason,
            full_text=decoder.decode(ending.full_ids),
            full_token_ids=ending.full_ids,
            usage=usage,
            timing=self._timer.timing(),
            stop_sequence=output.stop_sequence,
            logprobs=None if self._logprobs is None else self._logprobs.since(0),
            chat=None if output.chat is None else output.chat.whole(),
            captures=self._captures or None,
            **fields,
        )

    def _reasoning_tokens(self) -> int | None:
        if (chat := self._output.chat) is None or not self._shared.reasons:
            return None
        if chat.whole().reasoning is None:
            return 0
        return self._shared.decoder.reasoning_tokens(self._output.ids, chat.chat_format)


def _counters(update: Progress) -> dict[str, Any]:
    if update.decode_time_s <= 0:
        return {"nfe": update.nfe}
    return {
        "nfe": update.nfe,
        "engine_decode_time_s": update.decode_time_s,
        "engine_decode_tokens": update.decode_tokens,
        "engine_decode_tps": update.decode_tokens / update.decode_time_s,
    }
