"""What every record shares: strict validation, and the rule for writing our additions."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,200}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """A wire record. Fields stand in wire order, so `model_dump()` is the wire form."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def added(default: Any = None, **limits: Any) -> Any:
    """Declare a field that Diffulex lacks: it is written only when it differs from its default."""
    return Field(default, exclude_if=lambda value: value == default, **limits)
