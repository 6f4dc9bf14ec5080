"""Opens a claimed job: decodes its command and tokenizes it, off the event loop if that is slow."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeVar

import structlog

from denoised.protocol.codec import decode_event, reread_command
from denoised.protocol.commands import ChatInput, Generate
from denoised.protocol.events import Delta, Error, Reply, Timing, Usage, joined
from denoised.protocol.records import RecordError
from denoised.store.errors import StoreError
from denoised.store.types import Entry, Lease
from denoised.worker.config.card import ModelCard
from denoised.worker.errors import JobError, error_event
from denoised.worker.service.queue.claim import Claim
from denoised.worker.service.queue.connection import QueueConnection
from denoised.worker.service.queue.routing import (
    card_for,
    first_context,
    fixed_settings,
    unmet_needs,
)
from denoised.worker.text.details import build_event, encoded
from denoised.worker.text.input_processor import InputProcessor
from denoised.worker.text.output_processor import OutputProcessor, age_ms

log = structlog.get_logger()
_T = TypeVar("_T")

_TINY_BYTES = 1024  # opening these takes less than the trip to a thread
_OTHER_PROCESSORS = 4  # each holds a tokenizer


class Opener:
    """Its methods do not raise for a bad job: they return that job's Error."""

    def __init__(self, card: ModelCard, worker_name: str, connection: QueueConnection) -> None:
        self._card = card
        self._name = worker_name
        self._settings = fixed_settings(card)
        self._processor = InputProcessor(card, worker_name)
        self._other_processor = lru_cache(_OTHER_PROCESSORS)(self._make_processor)
        self._connection = connection

    async def fetch(self, claim: Claim) -> bytes:
        """Read a long command, which its claim left in Redis. It is empty if the job is lost."""
        return (
            await self._connection.retry(partial(self._connection.store.read_command, claim.rid))
            or b""
        )

    async def decode(self, claim: Claim, data: bytes) -> Generate | Error:
        def decode() -> Generate:
            command = reread_command(data)
            assert isinstance(command, Generate)
            return command

        return await _or_error(claim, decode, inline=not is_long(claim))

    async def open(self, claim: Claim, command: Generate) -> OutputProcessor | Error | None:
        """Prepare the job for the engine. None if it was handed to a better suited worker."""
        # After a takeover, a job keeps its first worker's defaults, and gets no longer a context.
        settings, context = claim.settings or self._settings, self._card.context_length
        context = min(context, first_context(claim) or context)
        if (settings, context) == (self._settings, self._card.context_length):
            card, processor = self._card, self._processor
        else:
            card, processor = await asyncio.to_thread(self._other_processor, settings, context)
        opened = await self._open(processor, claim, command)
        if lost := self._lost_context(claim, opened):
            opened = lost
        if needs := unmet_needs(card, claim, command, opened):
            lease = Lease(rid=claim.rid, claim=claim.token)
            reroute = partial(
                self._connection.store.reroute, self._connection.worker_id, lease, needs
            )
            if await self._connection.retry(reroute):
                return None
        return opened

    def _make_processor(self, settings: str, context: int) -> tuple[ModelCard, InputProcessor]:
        card = replace(card_for(self._card, settings), context_length=context)
        return card, InputProcessor(card, self._name)

    def _lost_context(self, claim: Claim, opened: OutputProcessor | Error) -> Error | None:
        """An error if this worker's smaller context would truncate a resumed stream's prompt."""
        resume, context = claim.checkpoint, self._card.context_length
        if resume is None or isinstance(opened, Error) or (first_context(claim) or 0) <= context:
            return None
        if len(opened.request.prompt) + len(opened.request.suffix) == resume.prompt_tokens:
            return None
        message = (
            f"The job lost its worker, and the one that took over has a context of only {context} "
            "tokens. Submit it again."
        )
        return Error(rid=claim.rid, message=message, code="context_length_exceeded")

    async def _open(
        self, processor: InputProcessor, claim: Claim, command: Generate
    ) -> OutputProcessor | Error:
        resume = claim.checkpoint
        # Log probabilities are not stored twice: those of the tokens so far are in their deltas.
        scored = resume is not None and resume.scored and resume.tokens
        published = await published_deltas(claim.rid, self._connection) if scored else []

        def open_job() -> OutputProcessor:
            return processor.open(
                command,
                key=claim.key,
                arrived_s=claim.arrived_s,
                resume=resume,
                published=published,
                encoding=claim.encoding,
            )

        tiny = claim.data is not None and len(claim.data) <= _TINY_BYTES and resume is None
        slow = has_grammar(command) or command.has_images
        return await _or_error(claim, open_job, inline=tiny and not slow)


def refusal(claim: Claim) -> Error:
    """The ending of a job that was refused or given up on while it waited."""
    fields = {"message": claim.message, "code": claim.end_as, "param": claim.param}
    return Error.model_validate({"rid": claim.rid, **fields})


async def aborted_reply(claim: Claim, connection: QueueConnection) -> Reply:
    """The reply of a job that is aborted outside the engine.

    It repeats what earlier workers published, and so needs neither weights nor tokenizer.
    """
    sent = claim.checkpoint
    tokens = sent.tokens if sent else []
    total_ms = age_ms(claim.arrived_s if claim.created_s is None else claim.created_s)
    fields = joined(await published_deltas(claim.rid, connection) if tokens else [])
    if fields["logprobs"]:
        fields["logprobs"] = await asyncio.to_thread(encoded, fields["logprobs"], claim.encoding)
    return build_event(
        Reply,
        rid=claim.rid,
        **fields,
        token_ids=tokens,
        nfe=sent.nfe if sent else 0,
        finish_reason="aborted",
        usage=Usage(
            prompt_tokens=sent.prompt_tokens if sent else 0,
            completion_tokens=len(tokens),
            cached_tokens=0,
        ),
        timing=Timing(
            queue_ms=sent.queue_ms if sent else total_ms,
            ttft_ms=sent.ttft_ms if sent else None,
            total_ms=total_ms,
        ),
    )


async def published_deltas(rid: str, connection: QueueConnection) -> list[Delta]:
    try:
        stream = await connection.retry(partial(connection.store.read_events, rid))
    except StoreError as error:
        if error.code != "WRONGTYPE":
            raise
        return []  # a key of another type has replaced them. Raising would stop every worker
    return await asyncio.to_thread(_deltas, stream)


def _deltas(stream: list[Entry]) -> list[Delta]:
    deltas = []
    for entry in stream:
        with suppress(RecordError):
            if isinstance(event := decode_event(entry.fields.get(b"data", b"")), Delta):
                deltas.append(event)
    return deltas


def is_long(claim: Claim) -> bool:
    """Whether the command was too large to come with its claim, and must be fetched."""
    return claim.data is None


def has_grammar(command: Generate) -> bool:
    """Whether the job needs a grammar, which can be slow to compile however short it is."""
    tools = isinstance(command.input, ChatInput) and command.input.tools
    return bool(tools) or command.sampling_params.structured_outputs is not None


def internal_error(rid: str) -> Error:
    """Log the current exception, and return an Error that ends this job and no other."""
    log.exception("job hit a bug", rid=rid)
    return Error(rid=rid, message="The worker failed on this job. Its log has the cause.")


async def _or_error(claim: Claim, work: Callable[[], _T], *, inline: bool) -> _T | Error:
    try:
        return work() if inline else await asyncio.to_thread(work)
    except RecordError as error:  # it was taken in by a worker of another version
        return error_event(claim.rid, JobError("invalid_request", error.message, error.param))
    except JobError as error:
        return error_event(claim.rid, error)
    except Exception:
        return internal_error(claim.rid)
