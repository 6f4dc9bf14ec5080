"""What every record shares: strict validation, the plain values it may hold, and its errors."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeGuard, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from denoised.protocol.limits import DEPTH_CEILING, MAX_CONTAINERS, MAX_VALUES
from denoised.protocol.paper_names import PAPER_NAMES

NAME_PATTERN = r"^[A-Za-z0-9_.:-]{1,200}$"
NAME_RULE = "1 to 200 characters of A-Z a-z 0-9 _ . : -"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Count = Annotated[int, Field(ge=0, lt=2**63)]

# A list of a million wrong values must cost one error, not a million.
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]


class Record(BaseModel):
    """A wire record. Fields stand in wire order, so `model_dump()` is the wire form."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def added(default: Any = None, **limits: Any) -> Any:
    """Declare a field that Diffulex lacks: it is written only when it differs from its default."""
    # Pydantic would deep-copy an empty list or dict for every record.
    empty = {"default_factory": type(default)} if default in ([], {}) else {"default": default}
    return Field(exclude_if=lambda value: value == default, **empty | limits)


def is_name(value: object) -> TypeGuard[str]:
    """Whether a value is a valid rid, queue name or feed name."""
    return isinstance(value, str) and re.fullmatch(NAME_PATTERN, value) is not None


def quoted(text: str, limit: int = 60) -> str:
    """A sender's text, made short and printable enough to stand in a message."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


Path = Sequence[str | int]


class RecordError(ValueError):
    """A record is not valid. `param` is the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


def fault_at(path: Path, problem: str) -> RecordError:
    """An error that names the field at this path, as in `input.prompt is missing`."""
    parts = [_format_key(part) for part in path[:8]]
    names = [part for part in parts if not part.startswith("[")]
    if len(names) > 1 and names[0] in (".input", ".sampling_params"):
        del names[0]
    where = "".join(parts).lstrip(".") or "The record"
    return RecordError(f"{where} {problem}.", names[0][1:] if names else None)


def unknown_name(path: Path, known: Iterable[str]) -> RecordError:
    from difflib import get_close_matches

    known = list(known)
    if (paper := PAPER_NAMES.get(str(path[-1]))) and paper.ours in known:
        return fault_at(path, f"is not a known parameter. {paper.advice()}")
    close = get_close_matches(str(path[-1])[:60], known, n=1)
    return fault_at(path, "is not a known parameter" + (f" (is it {close[0]}?)" if close else ""))


def explain(error: ValidationError, record: Any) -> RecordError:
    """Describe the first fault without echoing the value, which may be huge or private."""
    faults = [
        (_path(fault["loc"], record, fault["type"] == "missing"), _problem(fault))
        for fault in error.errors(include_url=False, include_input=False)
    ]
    # Each branch of a union reports a fault. The one that got furthest is the one meant.
    first = faults[0][0]
    path = max((path for path, _ in faults if path[: len(first)] == first), key=len)
    problems = dict.fromkeys(problem for other, problem in faults if other == path)
    return fault_at(path, " or ".join(problems).replace(" or should be ", " or "))


def _format_key(part: str | int) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    plain = len(part) <= 60 and part.isascii() and part.isidentifier()
    return "." + (part if plain else quoted(part))


def _path(location: Path, value: Any, missing: bool) -> list[str | int]:
    """Drop the names of union branches, which pydantic puts among the real keys."""
    path = []
    for part in location[:-1] if missing else location:
        in_map = isinstance(value, dict) and part in value
        if in_map or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]
    return [*path, location[-1]] if missing else path


def _problem(fault: Any) -> str:
    context = fault.get("ctx", {})
    match fault["type"]:
        case "missing":
            return "is missing"
        case "extra_forbidden":
            return "is not a known parameter"
        case "union_tag_invalid" | "union_tag_not_found":
            return "should have the type 'prompt' or 'chat'"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be a map"
        case "string_pattern_mismatch" if context["pattern"] == NAME_PATTERN:
            return f"should be {NAME_RULE}"
        case "value_error":
            return str(context["error"])
    return str(fault["msg"]).split(" ", 1)[1]  # "Input should be ..."


_HARMLESS = (bool, bytes, type(None))
_SCALARS = (str, int, float, bytes, type(None))
Counter = Callable[[Any], Any]


def container_counter() -> Counter:
    """A function that counts the maps and lists given to it, and raises past the limits."""
    containers = values = 0

    def counted(container: Any) -> Any:
        nonlocal containers, values
        containers += 1
        values += len(container) * (2 if type(container) is dict else 1)
        check_counts(containers, values)
        return container

    return counted


def check_counts(containers: int, values: int) -> None:
    if containers > MAX_CONTAINERS:
        raise fault_at([], f"has more than {MAX_CONTAINERS} maps and lists, the limit")
    if values > MAX_VALUES:
        problem = f"has more than {MAX_VALUES} keys and values, the limit"
        raise fault_at([], f"{problem}. Each token id is one value")


def plain(value: Any, depth: int = 0) -> Any:
    """Turn tuples, ranges and mappings into the lists and dicts that a record holds."""
    if isinstance(value, _SCALARS) or depth > DEPTH_CEILING:
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [plain(item, depth + 1) for item in value]
    return value


def check_values(record: dict[str, Any], max_depth: int, counter: Counter | None = None) -> None:
    """Raise RecordError for a value that cannot be encoded, or a record that is too deep."""
    _check(record, [], max_depth, counter)


def _check(value: Any, path: list[str | int], max_depth: int, counter: Counter | None) -> None:
    kind = type(value)
    if kind is not dict and kind is not list:
        if problem := _scalar_problem(value):
            raise fault_at(path, problem)
        return
    if counter:
        counter(value)
    if len(path) >= max_depth:
        raise fault_at(path[:2], f"is nested more than {max_depth} deep, the limit (max_depth)")
    for key in value if kind is dict else ():
        if type(key) is not str or not (key.isascii() or is_text(key)):
            raise fault_at(path, "should have only valid strings as keys")
    for key, item in value.items() if kind is dict else enumerate(value):
        # Token ids, plain text, flags and nils are the bulk, and need no call.
        item_type = type(item)
        if item_type is int and 0 <= item < 2**63:
            continue
        if (item_type is str and item.isascii()) or item_type in _HARMLESS:
            continue
        path.append(key)
        _check(item, path, max_depth, counter)
        path.pop()


def _scalar_problem(value: Any) -> str | None:
    if isinstance(value, _HARMLESS):
        return None
    if isinstance(value, str):
        return None if is_text(value) else "is not valid Unicode: it has a lone surrogate"
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**64 else "does not fit in 64 bits"
    if isinstance(value, float):
        return None if math.isfinite(value) else "should be a finite number"
    return f"has the type {type(value).__name__}, which a record cannot hold"


def is_text(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True
