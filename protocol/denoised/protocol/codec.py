"""Records to bytes and back. Data that starts with `{` is JSON; anything else is msgpack."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeVar, get_args

import msgpack
from pydantic import ValidationError

from denoised.protocol.commands import Generate, ServingCommand
from denoised.protocol.events import ServingEvent
from denoised.protocol.limits import (
    DEPTH_CEILING,
    MAX_COMMAND_BYTES,
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_LOGIT_BIASES,
)
from denoised.protocol.records import (
    Record,
    RecordError,
    check_values,
    container_counter,
    explain,
    fault_at,
    quoted,
    unknown_name,
)
from denoised.protocol.sampling import LengthPenalty, SamplingParams
from denoised.protocol.scan import check_json_counts, check_msgpack_counts

Encoding = Literal["msgpack", "json"]
_R = TypeVar("_R", bound=Record)
_SMALL_BYTES = 1024

_COMMANDS: dict[str, type[ServingCommand]] = {
    model.model_fields["type"].default: model for model in get_args(ServingCommand)
}
_EVENTS: dict[str, type[ServingEvent]] = {
    model.model_fields["type"].default: model for model in get_args(ServingEvent)
}


def encoding_of(data: bytes) -> Encoding:
    return "json" if data.startswith(b"{") else "msgpack"


def encode(record: ServingCommand | ServingEvent, encoding: Encoding = "msgpack") -> bytes:
    return pack(record.model_dump(context=encoding), encoding)


def pack(record: Mapping[str, Any], encoding: Encoding = "msgpack") -> bytes:
    if encoding == "json":
        return json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=list).encode()
    return msgpack.packb(record, use_bin_type=True)


def decode_command(
    data: bytes, *, max_bytes: int = MAX_COMMAND_BYTES, max_depth: int = MAX_DEPTH
) -> ServingCommand:
    """Read a command from any bytes. Raises RecordError and nothing else."""
    if len(data) > max_bytes:
        raise too_large(len(data), max_bytes)
    return validate_command(_unpack(data, max_depth, limited=True), max_depth)


def validate_command(record: dict[str, Any], max_depth: int = MAX_DEPTH) -> ServingCommand:
    """Build a command from plain values. Raises RecordError."""
    check_values(record, max_depth, container_counter())
    _refuse_many_biases(record)
    return _command(record)


def reread_command(data: bytes) -> ServingCommand:
    """Decode a command that `decode_command` has accepted, without checking its limits again."""
    return _command(_unpack(data, DEPTH_CEILING))


def renamed(data: bytes, rid: str) -> tuple[Generate, bytes]:
    """Copy a `generate` under a new rid, with no `created_time`. Raises RecordError."""
    record = _unpack(data, DEPTH_CEILING, limited=True) | {"rid": rid, "created_time": None}
    if not isinstance(command := validate_command(record, DEPTH_CEILING), Generate):
        raise RecordError(f"The command's type is {command.type}, not generate.")
    return command, pack(record, encoding_of(data))


def _command(record: dict[str, Any]) -> ServingCommand:
    model = _model(record, _COMMANDS)
    if record["type"] == "generate":
        _refuse_unknown(record, "sampling_params", SamplingParams)
        _refuse_unknown(record.get("sampling_params"), "length_penalty", LengthPenalty)
    return _validate(model, record, "msgpack")


def decode_event(data: bytes) -> ServingEvent:
    """Read an event from any bytes. Raises RecordError and nothing else."""
    record = _unpack(data, DEPTH_CEILING)
    encoding = encoding_of(data)
    if encoding == "json":
        check_values(record, DEPTH_CEILING)
    return _validate(_model(record, _EVENTS), record, encoding)


def too_large(size: int, limit: int) -> RecordError:
    return RecordError(f"The command has {size} bytes; the limit is {limit} (max_command_bytes).")


def _unpack(data: bytes, max_depth: int, *, limited: bool = False) -> dict[str, Any]:
    """With `limited`, data that holds too many values is refused before any of them is built."""
    is_json = encoding_of(data) == "json"
    try:
        if limited and len(data) > MAX_CONTAINERS:
            (check_json_counts if is_json else check_msgpack_counts)(data)
        record = json.loads(data.decode()) if is_json else _unpack_msgpack(data)
    except RecordError:
        raise
    except (RecursionError, msgpack.StackError):
        raise fault_at([], f"is nested more than {max_depth} deep, the limit (max_depth)") from None
    except UnicodeDecodeError:
        raise fault_at([], "holds text that is not valid UTF-8") from None
    except json.JSONDecodeError as error:
        raise fault_at([], f"is not valid JSON: {error}") from None
    except (ValueError, OverflowError, msgpack.OutOfData):
        if is_json:
            raise fault_at([], "holds a number that does not fit in 64 bits") from None
        raise fault_at([], "is not one msgpack map with strings as keys, nor JSON") from None
    if not isinstance(record, dict):
        raise fault_at([], "should be a msgpack map or a JSON object")
    return record


def _unpack_msgpack(data: bytes) -> Any:
    if len(data) > _SMALL_BYTES:
        # msgpack allocates the length that an array claims, so a thousand nested false lengths
        # would cost gigabytes. Skipping builds nothing, and fails unless every length is true.
        unpacker = msgpack.Unpacker(max_buffer_size=len(data))
        unpacker.feed(data)
        unpacker.skip()
    return msgpack.unpackb(data, raw=False, ext_hook=_no_ext)


def _no_ext(code: int, _: bytes) -> None:
    raise fault_at([], f"holds the msgpack extension type {code}")


def _model(record: dict[str, Any], models: Mapping[str, type[_R]]) -> type[_R]:
    if "type" not in record:
        raise fault_at(["type"], "is missing")
    kind = record["type"]
    if isinstance(kind, str) and kind in models:
        return models[kind]
    given = f", not {quoted(kind)}" if isinstance(kind, str) else ""
    raise fault_at(["type"], f"should be one of {', '.join(models)}{given}")


def _refuse_many_biases(record: dict[str, Any]) -> None:
    """Check the number of biases first. Pydantic would validate every key before that."""
    params = record.get("sampling_params")
    biases = params.get("logit_bias") if isinstance(params, dict) else None
    if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
        problem = f"has {len(biases)} keys; the limit is {MAX_LOGIT_BIASES}"
        raise fault_at(["sampling_params", "logit_bias"], problem)


def _refuse_unknown(parent: object, field: str, model: type[Record]) -> None:
    """Stop at the first unknown key, where pydantic would list a million."""
    given = parent.get(field) if isinstance(parent, dict) else None
    for name in given if isinstance(given, dict) else ():
        if name not in field_names(model):
            raise unknown_name([field, name], model.model_fields)


@cache
def field_names(model: type[Record]) -> frozenset[str]:
    """A record's field names, cached because reading `model_fields` is slow."""
    return frozenset(model.model_fields)


def _validate(model: type[_R], record: dict[str, Any], encoding: Encoding) -> _R:
    try:
        return model.model_validate(record, context=encoding)
    except ValidationError as error:
        raise explain(error, record) from None
