"""From a claimed command to its transcript, without holding up the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import structlog

from denoised.protocol.codec import reread_command
from denoised.protocol.commands import ChatInput, Generate
from denoised.protocol.events import Error
from denoised.protocol.faults import RecordError
from denoised.worker.card import ModelCard
from denoised.worker.errors import JobError, error_event
from denoised.worker.service.claim import Claim
from denoised.worker.service.closing import published_deltas
from denoised.worker.service.link import Link
from denoised.worker.text.frontend import Frontend
from denoised.worker.text.transcript import Transcript

log = structlog.get_logger()
_T = TypeVar("_T")

_TINY_BYTES = 1024  # opening these takes less than the trip to a thread
_SHORT_BYTES = 32_768


class Opener:
    """What cannot be opened comes back as the job's Error."""

    def __init__(self, card: ModelCard, worker_name: str, link: Link) -> None:
        self._frontend = Frontend(card, worker_name)
        self._link = link

    async def read(self, claim: Claim) -> Generate | Error:
        def read() -> Generate:
            command = reread_command(claim.data)
            assert isinstance(command, Generate)
            return command

        return await _attempt(claim, read, inline=not is_long(claim))

    async def open(self, claim: Claim, command: Generate) -> Transcript | Error:
        resume = claim.checkpoint
        # Log probabilities are not stored twice: those of the tokens so far are in their deltas.
        scored = resume is not None and resume.scored and resume.tokens
        published = await published_deltas(claim.rid, self._link) if scored else []

        def open_job() -> Transcript:
            return self._frontend.open(
                command,
                key=claim.key,
                arrived_s=claim.arrived_s,
                resume=resume,
                published=published,
            )

        tiny = len(claim.data) <= _TINY_BYTES and resume is None
        return await _attempt(claim, open_job, inline=tiny and not has_grammar(command))


def is_long(claim: Claim) -> bool:
    return len(claim.data) > _SHORT_BYTES


def has_grammar(command: Generate) -> bool:
    """Compiling one can take long, however short its command."""
    tools = isinstance(command.input, ChatInput) and command.input.tools
    return bool(tools) or command.sampling_params.structured_outputs is not None


def internal_error(rid: str) -> Error:
    """A bug that one job has met must not take its batch mates with it."""
    log.exception("job hit a bug", rid=rid)
    return Error(rid=rid, message="The worker failed on this job. Its log has the cause.")


async def _attempt(claim: Claim, work: Callable[[], _T], *, inline: bool) -> _T | Error:
    try:
        return work() if inline else await asyncio.to_thread(work)
    except RecordError as error:  # it was taken in by a worker of another version
        return error_event(claim.rid, JobError("invalid_request", error.message, error.param))
    except JobError as error:
        return error_event(claim.rid, error)
    except Exception:
        return internal_error(claim.rid)
