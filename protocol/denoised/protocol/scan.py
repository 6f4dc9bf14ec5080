"""Inspects an encoded record without decoding it: to count its values, or to find its sender.

It works in short pieces, so that other threads can run meanwhile.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import msgpack

from denoised.protocol.commands import MAX_USER_LENGTH
from denoised.protocol.records import check_counts, is_name

_PIECE_BYTES = 2**15
_MAX_ITEMS = 128  # top-level items that are searched for the sender
_ARRAYS = {*range(0x90, 0xA0), 0xDC, 0xDD}  # the first bytes of these in msgpack
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_NOT_BRACKETS = re.sub(rb"[][{}]", b"", bytes(range(256)))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


def check_msgpack_counts(data: bytes) -> None:
    """Raise RecordError if the data has too many values, or msgpack's error if it is broken."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    containers = values = read = 0
    while read <= values and (at := unpacker.tell()) < len(data):
        read += 1
        if data[at] in _ARRAYS:
            values += unpacker.read_array_header()
        elif data[at] in _MAPS:
            values += 2 * unpacker.read_map_header()
        else:
            unpacker.skip()
            continue
        containers += 1
        check_counts(containers, values)


def check_json_counts(*texts: bytes) -> None:
    """Raise RecordError if the texts have too many values.

    It counts punctuation, and so misses the first value of each container.
    """
    containers = values = 0
    for _, inside, parts in chain.from_iterable(map(_json_pieces, texts)):
        outside = b"".join(parts[inside::2])
        containers += outside.count(b"[") + outside.count(b"{")
        values += outside.count(b",") + outside.count(b":")
        check_counts(containers, values)


@dataclass(frozen=True)
class Sender:
    """Whom to answer when a command is too large, too deep or too broken to decode."""

    rid: str | None
    notify: str | None
    user: str | None
    traceparent: str | None = None
    tenant: str | None = None


def sender_of(data: bytes) -> Sender:
    """Read the top-level keys of a command, as far as its bytes are valid. It never raises."""
    items = _json_items(data) if data.startswith(b"{") else _msgpack_items(data)
    found = {}
    with suppress(ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException):
        for key, value in islice(items, _MAX_ITEMS):
            if key in Sender.__annotations__ and isinstance(value, str):
                found[key] = value[: MAX_USER_LENGTH + 1].encode(errors="replace").decode()
    rid, notify, user = found.get("rid"), found.get("notify"), found.get("user")
    return Sender(
        rid if is_name(rid) else None,
        notify if is_name(notify) else None,
        user if user is not None and len(user) <= MAX_USER_LENGTH else None,
        found.get("traceparent"),
        tenant if is_name(tenant := found.get("tenant")) else None,
    )


def _msgpack_items(data: bytes) -> Iterator[tuple[Any, Any]]:
    unpacker = msgpack.Unpacker(max_buffer_size=len(data), unicode_errors="replace")
    unpacker.feed(data)

    def text() -> Any:
        """Anything but a string is skipped, so that nothing large is built."""
        head = data[unpacker.tell() : unpacker.tell() + 1]
        is_text = b"\xa0" <= head <= b"\xbf" or b"\xd9" <= head <= b"\xdb"
        return unpacker.unpack() if is_text else unpacker.skip()

    for _ in range(unpacker.read_map_header()):
        yield text(), text()


def _json_items(data: bytes) -> Iterator[tuple[Any, Any]]:
    """Each key with None, and again with its value if that is a string."""
    key = None
    for is_value, span in top_level_strings(data):
        text = json.loads(data[span].decode(errors="replace"), strict=False)
        key = key if is_value else text
        yield key, text if is_value else None


def top_level_strings(data: bytes) -> Iterator[tuple[bool, slice]]:
    """Each string directly in a JSON object: whether it is a value, and its span with quotes."""
    depth, start, is_value = 0, 0, False
    for at, inside, parts in _json_pieces(data):
        changes = _depth_changes(b"".join(parts[inside::2]))
        if min(accumulate(changes, initial=depth)) > 1:
            depth += sum(changes)
            continue
        for index, part in enumerate(parts, inside):
            at += len(part) + 1
            if index % 2 == 0:
                depth += sum(_depth_changes(part))
                start, is_value = at - 1, part.rstrip().endswith(b":") if part.strip() else is_value
            elif depth == 1 and index - inside < len(parts) - 1:
                yield is_value, slice(start, at)


def _depth_changes(outside: bytes) -> memoryview:
    return memoryview(outside.translate(_DEPTH_CHANGES, _NOT_BRACKETS)).cast("b")


def _json_pieces(data: bytes) -> Iterator[tuple[int, int, list[bytes]]]:
    """Each piece's offset, 1 if it starts in a string or else 0, and its parts between quotes."""
    at = inside = 0
    while at < len(data):
        piece = data[at : at + _PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if len(piece) > 1:
            piece = piece.removesuffix(b"\\")  # what it escapes is in the next piece
        parts = piece.split(b'"')
        yield at, inside, parts
        at, inside = at + len(piece), (inside + len(parts) - 1) % 2
