"""Takes the `data:` URLs out of a large JSON body, and puts them back once it has been parsed.

So images may be larger than the limit on the rest, and no parser holds the GIL for a whole photo.
"""

import re
import secrets
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic_core import from_json

# The end of the key `url` or `image_url`, up to the opening quote of its value.
_BEFORE_URL = re.compile(rb'url"\s{0,64}:\s{0,64}"(?=(?i:data:))')
_LONGEST_MATCH, _LONGEST_ESCAPE = 140, 6
_SLICE = 2**17  # the most bytes for one call that holds the GIL
_MAX_URLS = 16_000  # a body may have no more objects than this


def take_images(body: bytes) -> tuple[bytes, dict[str, str]]:
    """The body with a random name in place of each `data:` URL, and the URLs by those names."""
    view, urls, done = memoryview(body), {}, 0
    rest: list[bytes | memoryview] = []
    for start in islice(_url_starts(body), _MAX_URLS):
        if start > done and (url := _ascii_string(body, start, stop := body.find(b'"', start))):
            urls[name := secrets.token_hex(16)] = url
            rest += view[done:start], name.encode()
            done = stop
    return b"".join([*rest, view[done:]]) if urls else body, urls


def put_images_back(parsed: Any, urls: dict[str, str]) -> None:
    """Replace the names in a parsed body, whose depth has been checked."""
    if isinstance(parsed, dict):
        for key, value in parsed.items():
            if isinstance(value, str):
                parsed[key] = urls.get(value, value) if key.endswith("url") else value
            else:
                put_images_back(value, urls)
    elif isinstance(parsed, list):
        for value in parsed:
            put_images_back(value, urls)


def _url_starts(body: bytes) -> Iterator[int]:
    for at in range(0, len(body), _SLICE):
        matches = _BEFORE_URL.finditer(body, at, at + _SLICE + _LONGEST_MATCH)
        yield from (match.end() for match in matches if match.start() < at + _SLICE)


def _ascii_string(body: bytes, start: int, stop: int) -> str | None:
    """Parse a JSON string in slices. None if it is not one that base64 could give."""
    pieces = []
    while start < stop:
        end = min(start + _SLICE, stop)
        # Some encoders escape `/` or `+`, and some wrap lines.
        if end < stop and (escape := body.rfind(b"\\", end - _LONGEST_ESCAPE, end)) >= 0:
            end = escape
        try:
            piece = from_json(b'"%b"' % body[start:end], cache_strings=False)
        except ValueError:
            return None
        if not piece.isascii():
            return None
        pieces.append(piece)
        start = end
    return "".join(pieces)
