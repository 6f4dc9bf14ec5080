"""/health, /live and /metrics."""

from contextlib import suppress

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, no_worker
from denoised.gateway.web.answers import Json, gives
from denoised.protocol.gauges import Backlog, queue_gauges


class _Fleet:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.reachable = False

    def collect(self) -> list[Metric]:
        directory = self._gateway.directory
        statuses = directory.statuses() if self.reachable else []
        backlogs = {
            s.queue: Backlog(s.waiting, s.running, s.dead, s.oldest_wait_s, len(s.workers))
            for s in statuses
        }
        is_up = self.reachable and directory.is_whole
        own = {
            "server_up": ("Whether the queues' server answers.", is_up),
            "open_requests": ("Requests that wait for output.", self._gateway.open_requests),
        }
        gauges = [GaugeMetricFamily(f"denoised_gateway_{name}", *own[name]) for name in own]
        turned_away = directory.turned_away
        refusals = CounterMetricFamily(
            "denoised_gateway_turned_away", "Requests that found no worker.", labels=["queue"]
        )
        for queue in sorted({*backlogs, *turned_away}):  # from 0, or a rate would miss the first
            refusals.add_metric([queue], turned_away[queue])
        return [*queue_gauges(backlogs), *gauges, refusals]


def router(gateway: Gateway, registry: CollectorRegistry) -> APIRouter:
    routes = APIRouter(tags=["Operations"])
    fleet = _Fleet(gateway)
    registry.register(fleet)

    @routes.head("/health", include_in_schema=False)
    @routes.get("/health", responses=gives(dict[str, str]))
    async def health() -> Response:
        """200 if some model has a worker, else 503. It needs no key."""
        if not await gateway.directory.live_models():
            raise no_worker()
        return Json({"status": "ok"})

    @routes.head("/live", include_in_schema=False)
    @routes.get("/live", responses=gives(dict[str, str]))
    async def live() -> Response:
        """200 while this process runs. It needs no key."""
        return Json({"status": "ok"})

    @routes.get("/metrics", responses={**gives(None), 200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Every queue's backlog, and this gateway's requests, for Prometheus."""
        reachable = False
        with suppress(GatewayError):
            await gateway.directory.refresh()
            reachable = True
        fleet.reachable = reachable
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return routes
