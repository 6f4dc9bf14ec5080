"""What every record shares: strict validation, and the rule for writing our additions."""

import re
from typing import Annotated, Any, TypeGuard, TypeVar

from pydantic import BaseModel, ConfigDict, Field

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
    """Whether a value may be part of a key."""
    return isinstance(value, str) and re.fullmatch(NAME_PATTERN, value) is not None


def quoted(text: str, limit: int = 60) -> str:
    """A sender's text, made short and printable enough to stand in a message."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")
