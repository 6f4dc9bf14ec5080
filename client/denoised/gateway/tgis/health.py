"""`grpc.health.v1`, which agrees with `GET /health`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError
from denoised.gateway.tgis.rpc import SERVICE

_NAMES = ("", SERVICE)
_WATCH_S = 1.0


class Health:
    """The library's servicer never ends a watch, and so would hold every drain to its limit."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Check(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> HealthCheckResponse:
        if request.service not in _NAMES:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"The one service is {SERVICE}.")
        return await self._status(request.service)

    async def List(self, *_: object) -> object:
        """Older releases of the library, and its type stubs, lack this method and its messages."""
        statuses = {name: await self._status(name) for name in _NAMES}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(
        self, request: HealthCheckRequest, _: object
    ) -> AsyncIterator[HealthCheckResponse]:
        stopping, sent = self._gateway.stopping, None
        while True:
            is_last = stopping.is_set()
            if (status := await self._status(request.service)) != sent:
                yield (sent := status)
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _WATCH_S)

    async def _status(self, name: str) -> HealthCheckResponse:
        if name not in _NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        with suppress(GatewayError):
            if await self._gateway.directory.live_models() and not self._gateway.stopping.is_set():
                return HealthCheckResponse(status="SERVING")
        return HealthCheckResponse(status="NOT_SERVING")
