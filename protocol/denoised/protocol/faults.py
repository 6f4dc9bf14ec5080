"""Why a record is refused: one short message that names the field at fault."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError

from denoised.protocol.fields import NAME_PATTERN, NAME_RULE, quoted

Path = Sequence[str | int]


class RecordError(ValueError):
    """A record is not valid. `param` is the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


def fault_at(path: Path, problem: str) -> RecordError:
    parts = [_spell(part) for part in path[:8]]
    names = [part for part in parts if not part.startswith("[")]
    if len(names) > 1 and names[0] in (".input", ".sampling_params"):
        del names[0]
    where = "".join(parts).lstrip(".") or "The record"
    return RecordError(f"{where} {problem}.", names[0][1:] if names else None)


def unknown_name(path: Path, known: Iterable[str]) -> RecordError:
    from difflib import get_close_matches

    close = get_close_matches(str(path[-1])[:60], list(known), n=1)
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


def _spell(part: str | int) -> str:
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
