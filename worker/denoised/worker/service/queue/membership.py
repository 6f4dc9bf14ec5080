"""Joins the queue, sends heartbeats that renew the worker's leases, and leaves."""

import asyncio
import hashlib
import json
from dataclasses import asdict
from functools import partial

import structlog

from denoised.protocol.status import WorkerInfo
from denoised.store.errors import StoreError, StoreUnavailable
from denoised.store.tenants import TenantStore
from denoised.store.types import Lease, Presence, QueueLimits, ServedModel
from denoised.worker.config.card import ModelCard
from denoised.worker.errors import ModelConflict
from denoised.worker.service.queue.claimer import Claimer
from denoised.worker.service.queue.connection import QueueConnection, to_ms
from denoised.worker.service.queue.routing import profile_of, weights_of
from denoised.worker.service.queue.running import RunningJobs
from denoised.worker.service.settings import WorkerSettings

log = structlog.get_logger()


class Membership:
    def __init__(
        self,
        settings: WorkerSettings,
        name: str,
        card: ModelCard,
        connection: QueueConnection,
        running: RunningJobs,
        claimer: Claimer,
    ) -> None:
        self._settings = settings
        self._name = name
        self._card = card
        self._connection = connection
        self._running = running
        self._claimer = claimer
        self._has_settings = False  # of tenants, copied to the queue since it last joined

    async def join(self) -> None:
        """Raises ModelConflict if the queue's live workers serve another model."""
        limits: QueueLimits = {
            "max_command_bytes": self._settings.max_command_bytes,
            "max_waiting": self._settings.max_waiting,
            "reply_ttl_ms": to_ms(self._settings.reply_ttl_s),
            "dead_letter_ttl_ms": to_ms(self._settings.dead_letter_ttl_s),
        }
        join = partial(
            self._connection.store.join, self._presence(), _model_record(self._card), limits
        )
        other = await self._connection.retry(
            partial(join, load=self._running.load, room=self._claimer.room)
        )
        if other is not None:
            raise ModelConflict(self._conflict(other))
        await self._copy_settings()
        self._running.changed.set()

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._settings.beat_s)
            await self._renew()

    async def sweep(self) -> None:
        """Keep removing the queue's expired snapshots and dead letters."""
        while True:
            if not await self._connection.retry(self._connection.store.sweep):
                await asyncio.sleep(1)

    async def keep_tenants(self) -> None:
        """Keep the tenants' indexes whole, which also migrates a queue of the first release."""
        connection, was_blocked = self._connection, False
        index = partial(
            connection.store.index_lanes, connection.worker_id, to_ms(self._settings.lease_s)
        )
        while True:
            state = await connection.retry(partial(index, was_blocked=was_blocked))
            if state == "blocked" and not was_blocked:
                log.warning("tenants get no turns or limits until the older workers have stopped")
            elif was_blocked and state != "blocked":
                log.info("the older workers have stopped")
            was_blocked = state == "blocked"
            if state != "more":
                await asyncio.sleep(self._settings.beat_s)
                if not self._has_settings:
                    await self._copy_settings()

    async def _copy_settings(self) -> None:
        """In a Cluster they may be on a shard that is down, and this queue does not wait for it."""
        tenants = TenantStore(self._settings.redis_url, self._settings.keys)
        self._has_settings = False
        try:
            await tenants.copy_all(self._connection.store)
        except StoreUnavailable:
            return
        except StoreError as error:
            log.warning("cannot read the tenants' settings", reason=str(error))
        finally:
            await tenants.close()
        self._has_settings = True

    async def leave(self, *, blame: bool) -> int:
        """Hand back the remaining jobs, and count them. With `blame`, each loses an attempt."""
        attempts = self._settings.max_attempts if blame else None
        return await self._connection.retry(
            partial(self._connection.store.leave, self._connection.worker_id, attempts)
        )

    async def _renew(self) -> None:
        jobs = list(self._running.jobs.values())
        heartbeat = partial(
            self._connection.store.heartbeat,
            self._presence(),
            [Lease(rid=job.claim.rid, claim=job.claim.token) for job in jobs],
            renew=not self._running.publisher.is_failing,
            max_attempts=self._settings.max_attempts,
        )
        result = await self._connection.retry(heartbeat)
        for job, state in zip(jobs, result.states, strict=True):
            self._running.apply_state(job, state)
        if result.taken_back:
            log.warning("took back the jobs of a lost worker", jobs=result.taken_back)
        if not result.is_member:
            await self.join()

    def _presence(self) -> Presence:
        running = self._running
        tokens_per_s, steps_per_s, tokens_per_pass = running.meter.sample()
        info = WorkerInfo(
            name=self._name,
            device=self._card.device,
            dtype=self._card.dtype,
            fingerprint=self._card.fingerprint,
            running=running.load,
            max_batch=self._settings.max_batch,
            draining=self._claimer.draining,
            tokens_per_s=tokens_per_s,
            steps_per_s=steps_per_s,
            tokens_per_pass=tokens_per_pass,
            kv_used=running.kv_used,
            setup=self._card.setup,
            setup_hash=self._card.setup_hash,
            context_length=self._card.context_length,
            input_modalities=self._card.input_modalities,
            image_tokens=self._card.image_tokens,
            adapters=self._card.adapters,
        )
        return {
            "worker": self._connection.worker_id,
            "lease_ms": to_ms(self._settings.lease_s),
            "info": info.model_dump_json(),
            "profile": profile_of(self._card),
            "weights": json.dumps(weights_of(self._card)),
        }

    def _conflict(self, served: str) -> str:
        other = "with another tokenizer" if served == self._card.name else f"not {self._card.name}"
        return (
            f"The live workers of queue {self._settings.queue} serve {served}, {other}. "
            "A queue has one model: choose another --queue, or stop those workers first. "
            "A worker that was killed counts as live until its lease_s has passed."
        )


def _model_record(card: ModelCard) -> ServedModel:
    facts, files = asdict(card), card.tokenizer
    tokenizer = json.dumps(facts.pop("tokenizer"), sort_keys=True)
    facts |= {"greedy": card.greedy, "output_block": card.output_block}
    facts |= {"input_modalities": card.input_modalities, "image_tokens": card.image_tokens}
    facts["fills_gaps"] = card.decoding.traits.fills_gaps
    facts["has_tokenizer"] = files is not None
    facts["has_chat_template"] = files is not None and files.chat_template is not None
    return {
        "name": card.name,
        "card": json.dumps(facts),
        "tokenizer": tokenizer,
        "tokenizer_hash": hashlib.sha256(tokenizer.encode()).hexdigest(),
    }
