"""The parts of a message that has images, in OpenAI's format."""

import base64
import hashlib
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import Field, SerializationInfo, field_serializer, field_validator, model_validator

from denoised.protocol.records import Record, added

DATA_URL_RULE = "a data: URL that starts like data:image/png;base64, since no URL is ever fetched"

Detail = Literal["auto", "low", "high", "original"]

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_PIECE_CHARS = 2**18  # decoded in one call, which holds the GIL


def is_data_url(url: str) -> bool:
    return _DATA_URL.match(url) is not None


def read_data_url(url: str) -> bytes:
    """Decode a base64 `data:` URL, whose lines may be wrapped. Raises ValueError."""
    if (head := _DATA_URL.match(url)) is None:
        raise ValueError(f"should be the file's bytes, or {DATA_URL_RULE}")
    pieces, rest = [], ""
    try:
        for start in range(head.end(), len(url), _PIECE_CHARS):
            text = rest + "".join(url[start : start + _PIECE_CHARS].split())
            whole = len(text) // 4 * 4
            pieces.append(base64.b64decode(text[:whole], validate=True))
            rest = text[whole:]
        pieces.append(base64.b64decode(rest + "=" * (-len(rest) % 4), validate=True))
    except ValueError:
        raise ValueError("is a data: URL whose base64 is not valid") from None
    return b"".join(pieces)


class ImageUrl(Record):
    url: bytes = Field(repr=False)  # the file itself. JSON has no bytes, so it gives a data: URL
    detail: Detail | None = added()

    @field_validator("url", mode="before")
    @classmethod
    def _as_bytes(cls, url: Any) -> Any:
        return read_data_url(url) if isinstance(url, str) else url

    @field_serializer("url")
    def _for_context(self, url: bytes, info: SerializationInfo) -> Any:
        if info.context == "json":
            return f"data:;base64,{base64.b64encode(url).decode()}"
        return hashlib.sha256(url).hexdigest() if info.context == "digest" else url


class Part(Record):
    type: Literal["text", "image_url"]
    text: str | None = added()
    image_url: ImageUrl | None = added()

    @model_validator(mode="after")
    def _has_its_own_field(self) -> Self:
        if (self.text is None, self.image_url is None) != (
            self.type != "text",
            self.type == "text",
        ):
            raise ValueError(f"has the type {self.type}, so it should have only `{self.type}`")
        return self


def merged(parts: Iterable[Part]) -> list[str | ImageUrl]:
    """The images and the texts between them. Texts that stand together are joined by newlines."""
    found: list[str | ImageUrl] = []
    for kind, run in groupby(parts, lambda part: part.type):
        if kind == "text":
            found.append("\n".join(part.text or "" for part in run))
        else:
            found += (part.image_url for part in run if part.image_url)
    return found
