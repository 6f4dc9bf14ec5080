"""A request's context, and parsing its body within limits, with errors that name the field."""

import inspect
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import structlog
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from denoised.gateway.caller import Caller
from denoised.gateway.errors import GatewayError, invalid, translate
from denoised.gateway.memory import charge
from denoised.gateway.web.images import put_images_back
from denoised.protocol.limits import MAX_DEPTH, MAX_VALUES
from denoised.protocol.records import check_values, container_counter, explain, quoted

if TYPE_CHECKING:  # `denoised batch` imports this to read messages, and may have no Starlette
    from starlette.requests import Request

IDEMPOTENCY_KEY = "idempotency-key"  # the header

_MAX_IGNORED = 32

log = structlog.get_logger()


@dataclass
class RequestContext:
    """The state of one HTTP or gRPC request: its id and caller, and what to report about it."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    caller: Caller = field(default_factory=Caller)
    body: bytes = b""
    images: dict[str, str] = field(default_factory=dict)  # what `take_images` took from the body
    traceparent: str | None = None
    ignored: dict[str, None] = field(default_factory=dict)
    failure: str | None = None  # the code of the error that it ended with
    # Maps the name of a job's field to the request's name for it.
    request_field_name: Callable[[str], str] = str
    began_at: float = field(default_factory=time.monotonic)

    def ignore(self, names: Iterable[str]) -> None:
        """List parameters in `x-ignored-params`. It has no effect once the headers are sent."""
        for name in names:
            if len(self.ignored) < _MAX_IGNORED:
                self.ignored[self.request_field_name(name)[:64]] = None

    def fail(self, error: Exception) -> GatewayError:
        """Record the error that ends the request, and return it as the caller should see it."""
        fault = translate(error)
        # An exception and its frames form a cycle, which would keep the body alive until the next
        # garbage collection.
        for each in (error, fault):
            each.__traceback__ = each.__context__ = None
        self.failure, fault.param = fault.code, fault.param and self.request_field_name(fault.param)
        return fault

    def log(self, *, routine: bool = False, **facts: object) -> None:
        """Write the request's line in the access log. A `routine` one is logged at debug level."""
        ms = round(1000 * (time.monotonic() - self.began_at), 1)
        who = {"caller": self.caller.key_id, "tenant": self.caller.key_id and self.caller.tenant}
        (log.debug if routine else log.info)(
            "request", id=self.id, **facts, error=self.failure, **who, ms=ms
        )

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self.id.encode()), (b"x-content-type-options", b"nosniff")]
        if self.ignored:
            names = (quote(name, safe="[]")[:64] or "%00" for name in self.ignored)
            headers.append((b"x-ignored-params", ", ".join(names).encode()))
        return headers

    def trace(self, header: str | None) -> None:
        """Keep a W3C `traceparent` header for the request's jobs, if it is valid."""
        if header and re.fullmatch(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}", header):
            self.traceparent = header


def get_context(request: "Request") -> RequestContext:
    ctx: RequestContext = request.scope["context"]
    return ctx


_MAX_CONTAINERS, _MAX_KEYS, _MAX_DIGITS = 16_000, 2**15, 1000
_CONTAINER_BYTES, _VALUE_BYTES = 1024, 64  # estimated memory, over all of a request's copies
_SLICE = 2**17  # the most bytes or characters for one call that holds the GIL
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_HIGH, _LOW = r"\\ud[89ab][0-9a-f]{2}", r"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|(?<!{_HIGH}){_LOW}", re.IGNORECASE)


class Body(BaseModel):
    """A JSON object in a request. A null counts as absent, and unknown keys go to `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


_B = TypeVar("_B", bound=Body)


def read_json(ctx: RequestContext) -> dict[str, Any]:
    """Parse the body, within the limits of a queue command. Raises GatewayError or RecordError."""
    body, ctx.body = ctx.body, b""  # free it early: the request may last an hour
    images, ctx.images = ctx.images, {}
    check_counts(body)
    try:
        given = from_json(body, allow_inf_nan=False, cache_strings=len(body) <= _SLICE)
    except ValueError as error:
        raise invalid(_explain_bad_json(body, error)) from None
    checked = check_json(given)
    if images:
        put_images_back(checked, images)
    return checked


def _explain_bad_json(body: bytes, error: ValueError) -> str:
    """Explain why the body is not JSON."""
    try:
        text = body.decode()
    except UnicodeDecodeError as fault:
        return f"The body is not UTF-8, from byte {fault.start} on."
    if "hex escape" in str(error) and (half := _find_lone_surrogate(body, len(text))):
        return (
            f"The body has half a surrogate pair, {half[0]}, at character {half.start()}. "
            "A text was probably cut in the middle of an emoji. Cut it between characters."
        )
    return f"The body is not valid JSON: {error}."


def _find_lone_surrogate(body: bytes, length: int) -> re.Match[str] | None:
    """Find the first escaped surrogate that lacks its other half."""
    text = b"".join(_slices(body)).decode()
    for start in range(0, length, _SLICE):
        end = start + _SLICE
        half = _LONE_SURROGATE.search(text, start, end + len(r"\ud83d\ude00"))
        if half and half.start() < end:
            return half
    return None


def _slices(body: bytes) -> Iterator[bytes]:
    """Yield slices that split no escape, with escaped backslashes and quotes blanked."""
    start = 0
    while start < len(body):
        part = body[start : start + _SLICE].replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        if len(part) > 1:
            part = part.removesuffix(b"\\")
        start += len(part)
        yield part


def check_counts(body: bytes) -> None:
    """Limit the number of values before parsing, by counting the punctuation outside strings."""
    if len(body) <= _MAX_CONTAINERS:
        return
    quotes = containers = marks = 0
    for part in _slices(body):
        stretches = part.split(b'"')
        outside = b" ".join(stretches[quotes % 2 :: 2])
        quotes += len(stretches) - 1
        containers += outside.count(b"[") + outside.count(b"{")
        marks += outside.count(b",") + outside.count(b":")
        if containers > _MAX_CONTAINERS:
            raise _too_many(f"{_MAX_CONTAINERS} objects and lists")
        if containers + marks >= MAX_VALUES or quotes > 2 * MAX_VALUES:
            raise _too_many(f"{MAX_VALUES} keys and values")
        # Parsing an integer takes quadratic time.
        if b"0" * (_MAX_DIGITS + 1) in outside.translate(_DIGITS_AS_ZEROS):
            raise invalid(f"The body has a number of more than {_MAX_DIGITS} digits, the limit.")
    charge(_CONTAINER_BYTES * containers + _VALUE_BYTES * marks)


def _too_many(what: str) -> GatewayError:
    return invalid(f"The body has more than {what}, the limit. Split the request.")


def check_json(given: object) -> dict[str, Any]:
    """Check that a parsed body is an object within the limits on depth and size, and return it."""
    if not isinstance(given, dict):
        raise invalid("The body should be a JSON object.")
    count = container_counter()

    def check_size(container: Any) -> None:
        # Pydantic reads all of an object's keys in one call, holding the GIL.
        if isinstance(container, dict) and len(container) > _MAX_KEYS:
            name = next((name for name, value in given.items() if value is container), None)
            where = quoted(name) if name else "An object in the body"
            message = f"{where} has {len(container)} keys; the limit is {_MAX_KEYS}."
            raise invalid(message, name and name[:64])
        count(container)

    check_values(given, MAX_DEPTH, check_size)
    return given


def read_body(ctx: RequestContext, model: type[_B], given: dict[str, Any] | None = None) -> _B:
    """Validate the body, and report its unknown fields as ignored."""
    given = read_json(ctx) if given is None else given
    try:
        body = model.model_validate(given)
    except ValidationError as error:
        raise explain(error, given) from None
    ctx.ignore(body.model_extra or ())
    return body


def request_docs(model: type[Body]) -> dict[str, Any]:
    """Build a route's `openapi_extra` argument, which describes the body that the route parses."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    # Pydantic lists inherited fields first, which would bury a route's own under all the others.
    names = (name for base in model.__mro__ for name in inspect.get_annotations(base))
    fields = schema["properties"]
    schema["properties"] = {name: fields[name] for name in names if name in fields} | fields
    # Without an example, Swagger UI makes one up from every field, and the gateway refuses that.
    example = {name: info.examples[0] for name, info in model.model_fields.items() if info.examples}
    content = {"application/json": {"schema": schema, "example": example}}
    return {"requestBody": {"required": True, "content": content}}
