"""The limits on a tenant that a gateway enforces itself: its models and its priority.

Those that count jobs or tokens are enforced in Redis, as each job is submitted.
"""

import asyncio
import time
from dataclasses import dataclass

from denoised.gateway.errors import GatewayError, redis_unavailable
from denoised.gateway.queue import Poller
from denoised.gateway.settings import GatewaySettings
from denoised.protocol.records import quoted
from denoised.protocol.status import TenantSettings
from denoised.store.tenants import TenantRecord, TenantStore

# How long a request waits for a read, if there is an earlier one to fall back on and if not.
_SLOW_S, _HANG_S = 0.5, 5.0
_RECENT_S = 1.0


@dataclass(frozen=True)
class TenantLimits:
    settings: TenantSettings

    def allows(self, model: str) -> bool:
        return self.settings.models is None or model in self.settings.models

    @property
    def default_priority(self) -> int:
        """The priority of a request that names none."""
        return min(0, self.settings.max_priority or 0)

    def check(self, model: str, priority: int) -> None:
        """Raise GatewayError unless the tenant may run a job with this model or adapter."""
        self.check_model(model)
        if (limit := self.settings.max_priority) is not None and priority > limit:
            message = f"The priority is {priority}, and this tenant's limit is {limit}"
            raise GatewayError("forbidden", f"{message} (max_priority).")

    def check_count(self, jobs: int) -> None:
        """Raise GatewayError for a request of more jobs than may ever wait. No retry would help."""
        if (limit := self.settings.max_waiting) and jobs > limit:
            message = f"The request has {jobs} jobs, and this tenant's limit is {limit}"
            raise GatewayError("invalid_request", f"{message} (max_waiting). Split it.")

    def check_model(self, model: str) -> None:
        if not self.allows(model):
            message = f"This tenant may not use {quoted(model)}. {self.choices}"
            raise GatewayError("forbidden", message, "model")

    @property
    def choices(self) -> str:
        return f"It may use: {', '.join((self.settings.models or ())[:20]) or 'no model'}."


class LimitsReader:
    """Reads a tenant's settings for each request, so that a change holds at once.

    While they cannot be read, the last known ones hold. So a Cluster that loses the shard with the
    settings still serves the tenants that this gateway has seen.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._store = TenantStore(settings.redis_url, settings.keys)
        # Only tenants with an accepted key get here, so the operator bounds these.
        self._pollers: dict[str, Poller] = {}
        self._records: dict[str, TenantRecord] = {}

    async def close(self) -> None:
        for poller in list(self._pollers.values()):
            await poller.close()
        await self._store.close()

    async def read(self, tenant: str, queue: str | None, *, again: bool = False) -> TenantLimits:
        """Raises GatewayError. `again` says that this request has read them before."""

        async def fetch() -> None:
            self._records[tenant] = await self._store.record(tenant)

        if tenant not in self._pollers:
            self._pollers[tenant] = Poller(f"the settings of tenant {tenant}", fetch)
        poller, is_known = self._pollers[tenant], tenant in self._records
        if not (again and is_known and time.monotonic() < poller.began_at + _RECENT_S):
            reading = poller.start()
            until = poller.began_at + (_SLOW_S if is_known else _HANG_S)
            await asyncio.wait([reading], timeout=until - time.monotonic())
        if tenant not in self._records:
            raise redis_unavailable()
        return TenantLimits(self._records[tenant].settings(queue))
