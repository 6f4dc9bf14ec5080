"""The HTTP application: its routers, its middleware, and the health and metrics routes."""

from contextlib import suppress
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from denoised.gateway import diffulex, playground, responses
from denoised.gateway.batches.scheduler import BatchScheduler
from denoised.gateway.batches.serving import batches_router, files_router
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid, no_worker
from denoised.gateway.openai import (
    serving_chat,
    serving_completion,
    serving_models,
    serving_tokenization,
)
from denoised.gateway.web.docs import add_docs
from denoised.gateway.web.middleware import AccessLog, AdmissionMiddleware
from denoised.gateway.web.request import get_context
from denoised.gateway.web.response import (
    RESPONSE_HEADERS,
    HttpError,
    JsonResponse,
    error_response,
    response_docs,
)
from denoised.protocol.records import quoted
from denoised.runtime.gauges import Backlog, queue_gauges


def build_app(gateway: Gateway, batches: BatchScheduler) -> ASGIApp:
    """Build the ASGI application. A request passes `AccessLog`, CORS, then admission."""
    api = FastAPI(
        title="Denoised",
        version=version("denoised"),
        docs_url=None,  # FastAPI's own pages load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=JsonResponse,
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError), _handle_fastapi_error
        ),
    )
    api.add_middleware(AdmissionMiddleware, gateway=gateway)
    for module in (
        serving_models,
        serving_chat,
        serving_completion,
        responses,
        diffulex,
        serving_tokenization,
        playground,
    ):
        api.include_router(module.router(gateway))
    api.include_router(files_router(gateway, batches))
    api.include_router(batches_router(gateway, batches))
    registry = CollectorRegistry()
    api.include_router(_operations_router(gateway, registry))
    add_docs(api, needs_key=lambda: gateway.keys.required)

    app: ASGIApp = api
    if origins := gateway.settings.cors_origin:
        app = CORSMiddleware(
            app,
            origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*RESPONSE_HEADERS],
        )
    return AccessLog(app, registry)


async def _handle_fastapi_error(request: Request, error: Exception) -> Response:
    """Turn FastAPI's own errors into OpenAI-style error responses."""
    path = request.scope["path"]
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            name = str(first["loc"][-1])
            error = invalid(f"{name}: {first['msg']}.", name)
        case HTTPException(status_code=404):
            error = GatewayError("not_found", f"There is no route {quoted(path)}.")
        case HTTPException():
            error = HttpError(error.status_code, f"{error.detail}.", dict(error.headers or {}))
    return error_response(get_context(request).fail(error), path)


def _operations_router(gateway: Gateway, registry: CollectorRegistry) -> APIRouter:
    routes = APIRouter(tags=["Operations"])
    collector = _GatewayCollector(gateway)
    registry.register(collector)

    @routes.head("/health", include_in_schema=False)
    @routes.get("/health", responses=response_docs(dict[str, str]))
    async def health() -> Response:
        """200 if some model has a worker, else 503. It needs no key."""
        if not await gateway.registry.live_models():
            raise no_worker()
        return JsonResponse({"status": "ok"})

    @routes.head("/live", include_in_schema=False)
    @routes.get("/live", responses=response_docs(dict[str, str]))
    async def live() -> Response:
        """200 while this process runs. It needs no key."""
        return JsonResponse({"status": "ok"})

    @routes.get("/metrics", responses={**response_docs(None), 200: {"content": {"text/plain": {}}}})
    async def metrics(request: Request) -> Response:
        """Every queue's backlog, and this gateway's requests, for Prometheus."""
        get_context(request).caller.check_operator()
        reachable = False
        with suppress(GatewayError):
            await gateway.registry.refresh()
            reachable = True
        collector.reachable = reachable
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return routes


class _GatewayCollector:
    """A Prometheus collector for the queues' backlogs and this gateway's own state."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.reachable = False

    def collect(self) -> list[Metric]:
        registry = self._gateway.registry
        statuses = registry.backlogs() if self.reachable else []
        backlogs = {
            s.queue: Backlog(
                s.waiting, s.held_back, s.running, s.dead, s.oldest_wait_s, len(s.workers)
            )
            for s in statuses
        }
        is_up = self.reachable and registry.all_shards_up
        # Every queue starts at 0, or rate() would miss its first refusal.
        turned_away = dict.fromkeys(backlogs, 0) | registry.turned_away
        own = gateway_metrics(is_up, self._gateway.open_requests, turned_away)
        return [*queue_gauges(backlogs), *own]


def gateway_metrics(is_up: bool, open_requests: int, turned_away: dict[str, int]) -> list[Metric]:
    values = {
        "server_up": ("1 if Redis answers. In a Cluster, every shard must.", is_up),
        "open_requests": ("HTTP and gRPC requests that wait for output.", open_requests),
    }
    gauges = [GaugeMetricFamily(f"denoised_gateway_{name}", *values[name]) for name in values]
    refusals = CounterMetricFamily(
        "denoised_gateway_turned_away",
        "Requests that found no worker, by `queue`.",
        labels=["queue"],
    )
    for queue, count in sorted(turned_away.items()):
        refusals.add_metric([queue], count)
    return [*gauges, refusals]
