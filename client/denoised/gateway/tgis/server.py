"""The gRPC server: listening, reading requests, reporting errors, and the health service."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from denoised.gateway.core import Gateway
from denoised.gateway.errors import (
    ERROR_GRACE_S,
    CannotStart,
    Code,
    GatewayError,
    TenantAtLimit,
    TooManyRequests,
    invalid,
    timed_out,
)
from denoised.gateway.memory import COPIES, charge, offload
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tgis import generation_pb2 as pb
from denoised.gateway.tgis.service import Messages, Service
from denoised.gateway.web.request import RequestContext
from denoised.protocol.limits import MAX_VALUES

_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # wire type -> size

SERVICE: str = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

_STATUS: dict[Code, StatusCode] = {
    "invalid_request": StatusCode.INVALID_ARGUMENT,
    "context_length_exceeded": StatusCode.INVALID_ARGUMENT,
    "unsupported": StatusCode.INVALID_ARGUMENT,
    "adapter_not_found": StatusCode.INVALID_ARGUMENT,
    "invalid_api_key": StatusCode.UNAUTHENTICATED,
    "forbidden": StatusCode.PERMISSION_DENIED,
    "model_not_found": StatusCode.NOT_FOUND,
    "not_found": StatusCode.NOT_FOUND,
    "overloaded": StatusCode.RESOURCE_EXHAUSTED,
    "internal": StatusCode.INTERNAL,
    "aborted": StatusCode.ABORTED,
    "expired": StatusCode.UNAVAILABLE,
    "weights_changed": StatusCode.UNAVAILABLE,
    "unavailable": StatusCode.UNAVAILABLE,
    "timeout": StatusCode.DEADLINE_EXCEEDED,
}
_MAX_DETAILS_BYTES = 2000  # error details go escaped in a trailer, and clients drop one over 8 KiB

_READS_AT_ONCE, _SLOW_READ_S = 16, 0.5

_Context = grpc.aio.ServicerContext[bytes, bytes]
_Request = TypeVar("_Request", bound=Message)

_NAMES = ("", SERVICE)  # that the health service knows
_WATCH_S = 1.0

_NO_LIMIT_S = 10**7  # a grace period that never runs out; None would mean no grace at all


class GrpcListener:
    """A running gRPC server."""

    def __init__(self, server: grpc.aio.Server, port: int) -> None:
        self.port = port
        self._server = server

    async def stop(self) -> None:
        """Take no more calls, and wait for the open ones."""
        await self._server.stop(_NO_LIMIT_S)

    async def cut(self) -> None:
        """Drop the callers that are left."""
        await self._server.stop(None)


async def start(gateway: Gateway, ip: str) -> GrpcListener:
    """Start serving on one IP address. Raises CannotStart.

    It takes no host name, because gRPC reports success if it can bind any one of a name's
    addresses.
    """
    options = {
        "grpc.max_receive_message_length": gateway.settings.max_body_bytes,
        "grpc.so_reuseport": 0,  # or a second gateway would silently take half of the calls
        # Without these two, each caller could send megabytes before its request is read.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": 2**16,
        "grpc.keepalive_time_ms": 60_000,  # finds the callers that have vanished
    }
    server = grpc.aio.server(handlers=[handlers(gateway)], options=list(options.items()))
    health_pb2_grpc.add_HealthServicer_to_server(Health(gateway), server)  # type: ignore[arg-type]
    names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    port = _bind(server, ip, gateway.settings)
    await server.start()
    return GrpcListener(server, port)


def _bind(server: grpc.aio.Server, ip: str, settings: GatewaySettings) -> int:
    host = f"[{ip}]" if ":" in ip else ip
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert and settings.tls_key:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(address)
    except (RuntimeError, OSError):
        or_tls = ", or gRPC cannot use --tls-cert and --tls-key" if settings.tls_cert else ""
        raise CannotStart(
            f"Cannot listen for gRPC on {address}: the port is taken or not allowed{or_tls}. "
            "See --grpc-port and --no-grpc."
        ) from None


def handlers(gateway: Gateway) -> grpc.GenericRpcHandler:
    """Build the method handlers. They take raw bytes, so nothing is parsed before the key check."""
    service, reading = Service(gateway), asyncio.Semaphore(_READS_AT_ONCE)

    # Every method is declared as a bidirectional stream, which looks the same on the wire. gRPC
    # then reads a request only when we ask, and a response stays charged to the request's memory
    # until the caller has taken it.
    def handler(
        name: str, kind: type[_Request], method: Callable[[_Request, RequestContext], Messages]
    ) -> dict[str, Any]:
        # Not a generator: gRPC would leave it unclosed when the caller cancels during a write.
        async def answer(ctx: RequestContext, context: _Context) -> None:
            async with aclosing(method(await _read(kind, context, reading), ctx)) as messages:
                async for message in messages:
                    await _write(context, message)

        async def handle(_: object, context: _Context) -> None:
            await _handle_call(gateway, name, context, answer)

        return {name: grpc.stream_stream_rpc_method_handler(handle)}

    methods = {
        **handler("Generate", pb.BatchedGenerationRequest, service.generate),
        **handler("GenerateStream", pb.SingleGenerationRequest, service.generate_stream),
        **handler("Tokenize", pb.BatchedTokenizeRequest, service.tokenize),
        **handler("ModelInfo", pb.ModelInfoRequest, service.model_info),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


async def _handle_call(
    gateway: Gateway,
    method: str,
    context: _Context,
    answer: Callable[[RequestContext, _Context], Awaitable[None]],
) -> None:
    """Run one call: check its key, enforce its deadline, set its status, and log it."""
    metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
    ctx, status = RequestContext(), StatusCode.CANCELLED
    ctx.trace(metadata.get("traceparent"))
    context.set_trailing_metadata([("x-request-id", ctx.id)])
    limit_s = gateway.settings.max_request_s
    limit = asyncio.timeout(limit_s + ERROR_GRACE_S)  # ends a call whose caller does not read
    try:
        ctx.caller = await gateway.keys.identify(metadata.get("authorization"))
        with gateway.memory.account():
            async with limit:
                await answer(ctx, context)
        status = StatusCode.OK
    except Exception as error:
        fault = ctx.fail(timed_out(limit_s) if limit.expired() else error)
        status = _STATUS[fault.code]
        # Not `context.abort`, whose exception forms a cycle that keeps the request alive.
        context.set_code(status)
        context.set_details(_details(fault))
        if isinstance(fault, TenantAtLimit):
            context.set_trailing_metadata([("x-request-id", ctx.id), *fault.headers.items()])
    finally:
        correlation_id = metadata.get("x-correlation-id", "")[:200] or None
        ctx.log(method="gRPC", route=method, status=status.name, correlation_id=correlation_id)


async def _read(kind: type[_Request], context: _Context, reading: asyncio.Semaphore) -> _Request:
    """Read and parse a request. Few are read at once, as a size is unknown until it is read."""
    async with reading:
        read = asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([read], timeout=_SLOW_READ_S)  # then a slow caller frees its place
        except asyncio.CancelledError:
            read.cancel()
            raise
    if not isinstance(data := await read, bytes):
        raise invalid("The call has no request.")
    charge(COPIES * len(data))
    return await offload(lambda: _parse(kind, data))


async def _write(context: _Context, message: bytes) -> None:
    try:
        await context.write(message)
    except grpc.aio.BaseError:  # the caller has left, and gRPC has yet to cancel this task
        raise asyncio.CancelledError from None


def _parse(kind: type[_Request], data: bytes) -> _Request:
    _check_field_count(data, kind)
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"The request is not a valid {kind.DESCRIPTOR.full_name}.") from None


def _details(fault: GatewayError) -> str:
    """Word an error as TGIS does."""
    if fault.code == "overloaded" and not isinstance(fault, TenantAtLimit):
        return "Model is overloaded" if isinstance(fault, TooManyRequests) else "Server too busy"
    prefix = "Request failed during generation: " if fault.code == "internal" else ""
    return prefix + fault.message.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")


class Health:
    """The `grpc.health.v1` service.

    The library's servicer never ends a `Watch`, so every drain would last until its time limit.
    """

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
            if await self._gateway.registry.live_models() and not self._gateway.stopping.is_set():
                return HealthCheckResponse(status="SERVING")
        return HealthCheckResponse(status="NOT_SERVING")


def _check_field_count(data: bytes, kind: type[Message]) -> None:
    """Limit the number of fields in a request before it is parsed. Raises GatewayError.

    This reads the wire format itself, because protobuf would build millions of values in one call
    that holds the GIL.
    """
    if len(data) <= MAX_VALUES:
        return
    try:
        for count, _ in enumerate(_fields(data, 0, len(data), kind.DESCRIPTOR), 1):
            if count > MAX_VALUES:
                raise invalid(f"The request has more than {MAX_VALUES} fields, the limit.")
    except (IndexError, ValueError):
        raise invalid(f"The request is not a valid {kind.DESCRIPTOR.full_name}.") from None


def _fields(data: bytes, at: int, end: int, kind: Any) -> Iterator[int]:
    """Yield the number of each field, including nested ones. `kind` is a message descriptor."""
    while at < end:
        tag, at = _read_varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        yield number
        if wire_type == _VARINT:
            _, at = _read_varint(data, at)
        elif wire_type == _DELIMITED:
            length, at = _read_varint(data, at)
            if (field := kind.fields_by_number.get(number)) and field.message_type:
                yield from _fields(data, at, at + length, field.message_type)
            at += length
        else:
            at += _FIXED_BYTES.get(wire_type, 0)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a varint has at most ten bytes")
