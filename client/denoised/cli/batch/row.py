"""One entry of an input file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    line: int  # where it starts
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it could not be read


def folded(name: str) -> str:
    """A column's name, whatever its case and padding."""
    return name.strip().casefold()
