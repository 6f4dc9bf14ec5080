"""Writes the new events of all of a worker's jobs to Redis, one batch at a time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from denoised.protocol.events import Error, Reply, ServingEvent, Snapshot, Usage
from denoised.store.errors import StoreUnavailable
from denoised.store.types import LeaseState, Retention, Write
from denoised.worker.service.queue.claim import Claim
from denoised.worker.service.queue.connection import QueueConnection, to_ms
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.text.details import encode_event
from denoised.worker.text.output_processor import OutputProcessor

_WRITE_BYTES = 2**19  # a write takes no further job once it has this much
_BEHIND_BYTES = 2**20  # with this much unsent, a job's snapshot replaces its unsent ones
_FULL_BYTES = 2**21  # with this much unsent, the engine waits


class HeldJob:
    """A job that this worker holds, and its events that have not been written yet."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.processor: OutputProcessor | None = None  # set while the engine has the job
        self.fetch: asyncio.Task[bytes] | None = None  # while its long command is on its way
        self.aborting = claim.abort
        self.ending: Reply | Error | None = None
        self.is_discarded = False  # this worker has nothing more to write for it
        self.unsent_bytes = 0
        self._unsent: list[tuple[bytes, bool]] = []  # each with whether it is a snapshot
        self._sequence = 0  # writes under this claim, which `lua/publish.lua` checks
        self._stored_tokens = len(claim.checkpoint.tokens) if claim.checkpoint else 0

    def add(self, events: Sequence[ServingEvent], *, replace_snapshots: bool) -> None:
        encoding, ending = self.claim.encoding, None
        if isinstance(last := events[-1], Reply | Error):
            ending = self._with_tenant_and_usage(last)
            events = [*events[:-1], ending]
        new = [(encode_event(event, encoding), type(event) is Snapshot) for event in events]
        if replace_snapshots and any(is_snapshot for _, is_snapshot in new):
            self._unsent = [(data, False) for data, is_snapshot in self._unsent if not is_snapshot]
            self.unsent_bytes = sum(len(data) for data, _ in self._unsent)
        self._unsent += new
        self.unsent_bytes += sum(len(data) for data, _ in new)
        self.ending = ending or self.ending

    def _with_tenant_and_usage(self, ending: Reply | Error) -> Reply | Error:
        if ending.tenant != self.claim.tenant:
            ending = ending.model_copy(update={"tenant": self.claim.tenant})
        if ending.usage is not None:
            return ending
        usage = Usage(prompt_tokens=0, completion_tokens=0)
        if self.processor is not None:
            usage = self.processor.usage_so_far()
        elif (sent := self.claim.checkpoint) and sent.tokens:
            usage = Usage(prompt_tokens=sent.prompt_tokens, completion_tokens=len(sent.tokens))
        return ending.model_copy(update={"usage": usage})

    def next_write(self) -> Write:
        """Take the unsent events as one write, with the state that they lead to."""
        events, self._unsent, self.unsent_bytes = self._unsent, [], 0
        self._sequence += 1
        write: Write = {
            "rid": self.claim.rid,
            "claim": self.claim.token,
            "sequence": str(self._sequence),
            "events": events,
            "final": str(self._stored_tokens),
        }
        if (ending := self.ending) is None:
            self._add_progress(write)
            return write
        write["usage"] = _counted(ending.usage)
        if isinstance(ending, Reply):
            write["reason"] = ending.finish_reason or ""
            write["status"] = "aborted" if ending.finish_reason == "aborted" else "finished"
            write["final"] = str(len(ending.token_ids))
        else:
            write["status"], write["reason"] = "failed", ending.code
            if ending.code == "weights_changed":
                write["letter"] = ending.message
        return write

    def _add_progress(self, write: Write) -> None:
        assert self.processor is not None
        # A checkpoint is stored even with no tokens: it shows that the stream has been opened.
        checkpoint = self.processor.checkpoint(skip_tokens=self._stored_tokens)
        self._stored_tokens += len(checkpoint.tokens)
        write["checkpoint"] = checkpoint.model_copy(update={"tokens": []}).model_dump_json()
        write["tokens"] = "".join(f"{token} " for token in checkpoint.tokens)
        write["final"] = str(self._stored_tokens)


def _counted(usage: Usage | None) -> tuple[int, int, int]:
    """What its tenant is charged. A length error only reports the prompt that it refused."""
    if usage is None or usage.completion_tokens is None:
        return 0, 0, 0
    return usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens or 0


class _PendingWrite(NamedTuple):
    job: HeldJob
    size: int
    arguments: Write


class Publisher:
    """Calls `on_state` with each job's state after its write.

    `is_failing` holds from a write's first failure until it lands. Meanwhile the worker claims no
    job and renews no lease, so its jobs move to a worker that can publish them.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        connection: QueueConnection,
        on_state: Callable[[HeldJob, LeaseState | Literal["ended"]], None],
    ) -> None:
        self.is_failing = False
        self._connection = connection
        self._on_state = on_state
        self._retention: Retention = {
            "reply_ttl_ms": to_ms(settings.reply_ttl_s),
            "snapshot_ttl_ms": to_ms(settings.snapshot_ttl_s),
            "max_snapshots": settings.max_snapshots,
            "usage_ttl_ms": to_ms(settings.usage_ttl_s),
        }
        self._unsent: dict[str, HeldJob] = {}  # the one that has waited longest comes first
        self._unsent_bytes = 0
        self._has_unsent = asyncio.Event()
        self._has_room = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()

    @property
    def is_full(self) -> bool:
        return self._unsent_bytes > _FULL_BYTES

    def add(self, job: HeldJob, events: Sequence[ServingEvent]) -> None:
        """Queue events for writing. If one cannot be encoded, it raises and queues none."""
        before = job.unsent_bytes
        job.add(events, replace_snapshots=self._unsent_bytes > _BEHIND_BYTES)
        self._unsent_bytes += job.unsent_bytes - before
        self._unsent[job.claim.key] = job
        self._has_unsent.set()
        self._all_sent.clear()

    def discard(self, job: HeldJob) -> None:
        job.is_discarded = True
        if job.claim.key in self._unsent:
            self._remove(job)

    async def wait_for_room(self) -> None:
        while self.is_full:
            self._has_room.clear()
            await self._has_room.wait()

    async def flush(self) -> None:
        await self._all_sent.wait()

    async def run(self) -> None:
        while True:
            await self._has_unsent.wait()
            if writes := self._next_writes():
                await self._publish(writes)
            if not self._unsent:
                self._has_unsent.clear()
                self._all_sent.set()

    def _next_writes(self) -> list[_PendingWrite]:
        writes: list[_PendingWrite] = []
        size = 0
        # Endings go first, so that an abort does not wait for other jobs' events.
        for job in sorted(self._unsent.values(), key=lambda job: job.ending is None):
            if size >= _WRITE_BYTES:
                break
            size += job.unsent_bytes
            self._remove(job)
            writes.append(_PendingWrite(job, job.unsent_bytes, job.next_write()))
        return writes

    def _remove(self, job: HeldJob) -> None:
        del self._unsent[job.claim.key]
        self._unsent_bytes -= job.unsent_bytes
        self._has_room.set()

    async def _publish(self, writes: list[_PendingWrite]) -> None:
        async def attempt() -> list[tuple[_PendingWrite, LeaseState]]:
            live = [write for write in writes if not write.job.is_discarded]
            # Lost jobs' bytes are replaced by padding, so that a network path which cannot carry
            # large writes keeps failing, and this worker claims no more jobs. The padding is capped
            # so that one giant event cannot block every worker in turn.
            lost_bytes = sum(write.size for write in writes if write.job.is_discarded)
            try:
                states = await self._connection.store.publish(
                    [write.arguments for write in live],
                    self._retention,
                    padding_bytes=min(lost_bytes, _WRITE_BYTES),
                )
            except StoreUnavailable:
                self.is_failing = True
                raise
            return list(zip(live, states, strict=True))

        answers = await self._connection.retry(attempt)
        self.is_failing = False
        for write, state in answers:
            has_ended = "status" in write.arguments and state != "lost"
            self._on_state(write.job, "ended" if has_ended else state)
