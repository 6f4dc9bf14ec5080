"""Rows and results: an input row, JSON that keeps its values exact, and the output's writers."""

import csv
import io
import json
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from denoised.protocol.records import quoted


@dataclass(frozen=True)
class Row:
    line: int  # where it starts or, in a file that has no lines, its position from 1
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it could not be read
    advice: str = ""  # a remedy for the fault that names the command's flags


def folded(name: str) -> str:
    """A column's name without its case and padding, for comparing."""
    return name.strip().casefold()


def listed(names: Iterable[str]) -> str:
    """Names from the input, quoted and shortened for a message."""
    return ", ".join(map(quoted, islice(names, 30))) or "none"


@dataclass(frozen=True)
class Number:
    """A JSON number that a float would round or respell, such as 1e999 or 1.10."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __float__(self) -> float:
        return float(self.text)


def _number(text: str) -> float | Number:
    return value if repr(value := float(text)) == text else Number(text)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it, the first of two equal keys is dropped silently."""
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {quoted(name)} twice")
    return found


# Python writes these, but they are not JSON. NaN is how pandas says that a value is missing.
NON_FINITE = {"NaN": None, "Infinity": Number("1e999"), "-Infinity": Number("-1e999")}
_MARK = uuid.uuid4().hex  # `json` cannot write text unquoted, so a Number is marked and unquoted
_MARKED = re.compile(f'"{_MARK}([^"]*)"')

loads = json.JSONDecoder(
    parse_float=_number, parse_constant=NON_FINITE.get, object_pairs_hook=unique_keys
).decode


def dumps(value: Any) -> str:
    """JSON in which each Number has its original digits."""
    return _MARKED.sub(r"\1", json.dumps(value, ensure_ascii=False, default=_encodable))


def with_floats(value: Any) -> Any:
    """The value with a float for each Number, since a job can hold only plain JSON values."""
    return json.loads(dumps(value))


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else dumps(value)


def _encodable(value: Number | bytes) -> str | list[int]:
    return f"{_MARK}{value}" if isinstance(value, Number) else list(value)


Record = dict[str, Any]

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class JsonlWriter:
    header = b""

    def encode(self, record: Record) -> bytes:
        return _utf8(_json(record) + "\n")


class CsvWriter:
    """Writes CSV or TSV in which no text can run as a spreadsheet formula."""

    def __init__(self, columns: Sequence[str], delimiter: str) -> None:
        self._columns, self.delimiter = columns, delimiter
        self.header = self._line(columns)

    def encode(self, record: Record) -> bytes:
        return self._line([record.get(name) for name in self._columns])

    def _line(self, values: Sequence[Any]) -> bytes:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self.delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, values))
        return _utf8(line.getvalue())


Writer = JsonlWriter | CsvWriter


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool | bytes):
        value = _json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _json(value: Any) -> str:
    # Some readers take these three for line ends.
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", dumps(value))


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON input can spell half a surrogate pair
