"""The errors that the client raises, and the checks on its simple arguments."""

import math
import re

from denoised.protocol.events import Error, ErrorCode, Reply
from denoised.protocol.records import NAME_RULE, is_name
from denoised.store.types import TenantLimit, id_order


class DenoisedError(Exception):
    """The base class of all of the client's errors."""


class InvalidRequest(DenoisedError, ValueError):
    """An argument is wrong, and nothing was queued. `param` names it, if one is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class Conflict(InvalidRequest):
    """The `rid` belongs to a job with another input, parameters, model, user or tenant."""

    @classmethod
    def for_rid(cls, rid: str) -> "Conflict":
        message = f"Job {rid} has another input, parameters, model or user."
        return cls(f"{message} Give each job its own rid, or forget that one first.", "rid")


class Overloaded(DenoisedError):
    """The queue or Redis is full, and nothing was queued. Try again later."""


class RateLimited(Overloaded):
    """The job's tenant is at a `limit`, and nothing was queued. Wait for `retry_after_s`."""

    def __init__(self, message: str, limit: TenantLimit, retry_after_s: float) -> None:
        super().__init__(message, limit, retry_after_s)
        self.limit: TenantLimit = limit
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return str(self.args[0])


class ServerError(DenoisedError):
    """Redis refused the login or a call, or holds data that this version cannot read."""


class ServerUnavailable(ServerError):
    """Redis cannot be reached. A write may have arrived all the same."""


class WaitTimeout(DenoisedError, TimeoutError):
    """A wait ran out. The job goes on, and the message says where it stands."""


class NoAnswer(WaitTimeout, ServerUnavailable):
    """A wait ran out while a call to Redis was under way."""


class JobLost(DenoisedError):
    """Redis does not have the job, or has lost some of its events."""


class FeedGap(DenoisedError):
    """A feed has dropped endings that this reader had not seen. Go on after `cursor`."""

    def __init__(self, message: str, cursor: str = "") -> None:
        super().__init__(message)
        self.cursor = cursor


class JobFailed(DenoisedError):
    """The job ended with an `error` event."""

    def __init__(self, event: Error) -> None:
        super().__init__(event)
        self.event = event
        self.code: ErrorCode = event.code
        self.message = event.message
        self.param = event.param

    def __str__(self) -> str:
        return self.message


class UnparsedOutput(DenoisedError):
    """The job has a `reply`, but its output is not an instance of the `response_model`."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message, reply)
        self.reply = reply

    def __str__(self) -> str:
        return str(self.args[0])


def checked_name(name: str, param: str) -> str:
    if not is_name(name):
        raise InvalidRequest(f"{param} should be {NAME_RULE}.", param)
    return name


def checked_cursor(cursor: str) -> str:
    well_formed = isinstance(cursor, str) and re.fullmatch(r"[0-9]{1,20}(-[0-9]{1,20})?", cursor)
    if not well_formed or max(id_order(cursor)) >= 2**64:
        raise InvalidRequest("after should be a cursor, such as 1767225600000-0.", "after")
    return "{}-{}".format(*id_order(cursor))


def checked_seconds(seconds: float | None, param: str) -> float:
    """Check a duration. None becomes infinity."""
    if seconds is None:
        return math.inf
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidRequest(f"{param} should be a number of seconds, 0 or more, or None.", param)
    return seconds
