"""`GatewayError`, which both HTTP and gRPC report, and the mapping of other exceptions to it."""

import math
from typing import Literal

import structlog

from denoised.client import (
    Error,
    InvalidRequest,
    JobFailed,
    JobLost,
    Overloaded,
    RateLimited,
    ServerError,
    WaitTimeout,
)
from denoised.protocol.events import ErrorCode
from denoised.protocol.records import RecordError

Code = (
    ErrorCode
    | Literal["invalid_api_key", "forbidden", "not_found", "conflict"]
    | Literal["unavailable", "timeout", "aborted"]
)

ERROR_GRACE_S = 2.0  # extra time after a deadline, for the error to reach the caller

log = structlog.get_logger()


class GatewayError(Exception):
    """An error whose `message` is safe to show to the caller.

    `param` is the request field at fault. `event` is the job's error event, if that is the cause.
    """

    def __init__(
        self, code: Code, message: str, param: str | None = None, *, event: Error | None = None
    ) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.param = param
        self.event = event


class TooManyRequests(GatewayError):
    """This gateway is full, though the queue may not be."""


class NoWorker(GatewayError):
    """Redis answers, but shows no worker for the request."""


class TenantAtLimit(GatewayError):
    """The caller's tenant has too many waiting jobs, or has used its tokens for now."""

    def __init__(self, cause: RateLimited) -> None:
        super().__init__("overloaded", str(cause))
        self.headers = {"retry-after": str(math.ceil(cause.retry_after_s))}


class CannotStart(Exception):
    """The gateway cannot start with its settings, as when its port is taken."""


def invalid(message: str, param: str | None = None) -> GatewayError:
    return GatewayError("invalid_request", message, param)


def unsupported(message: str, param: str | None = None) -> GatewayError:
    return GatewayError("unsupported", message, param)


def no_worker() -> GatewayError:
    return NoWorker("unavailable", "No worker is running. Try again later.")


def redis_unavailable() -> GatewayError:
    return GatewayError("unavailable", "The queue's server is not available. Try again.")


def timed_out(limit_s: float, cause: str | None = None) -> GatewayError:
    message = f"The request took {limit_s:g} s, the limit (max_request_s)."
    return GatewayError("timeout", f"{message} It was waiting: {cause}" if cause else message)


def aborted() -> GatewayError:
    return GatewayError("aborted", "The request's job was aborted on the queue before it finished.")


def from_event(event: Error) -> GatewayError:
    return GatewayError(event.code, event.message, event.param, event=event)


def translate(error: Exception) -> GatewayError:
    """Convert any exception to the error that the caller sees. Unexpected ones are logged."""
    match error:
        case GatewayError():
            return error
        case InvalidRequest() | RecordError():
            # In a request body, these fields are at the top level.
            return invalid(str(error).removeprefix("sampling_params."), error.param)
        case JobFailed():
            return from_event(error.event)
        case JobLost():
            return GatewayError("unavailable", "The queue's server has lost the job. Try again.")
        case RateLimited():
            return TenantAtLimit(error)
        # The client's messages for these hold Redis's address, which callers must not see.
        case Overloaded():
            return GatewayError("overloaded", "The queue is full. Try again later.")
        case ServerError() | WaitTimeout() | TimeoutError():
            return redis_unavailable()
    log.error("request failed", exc_info=error)
    return GatewayError("internal", "The gateway failed. Its log has the cause.")
