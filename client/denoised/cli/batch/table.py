"""Reading CSV as spreadsheets and people write it."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from denoised.cli.batch.row import Row, folded
from denoised.cli.batch.text import Lines, garbled
from denoised.cli.errors import CommandError
from denoised.protocol.limits import MAX_COMMAND_BYTES

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the prompt


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(top: Sequence[tuple[int, str]], column: str) -> Header | None:
    """The first line that names the column. Lines above it are a title."""
    found = [
        Header(number, delimiter, names)
        for number, line in top
        for delimiter in (*_DELIMITERS, _NO_DELIMITER)
        if folded(column) in map(folded, names := _cells(line, delimiter))
        and (len(names) > 1) != (delimiter == _NO_DELIMITER)
    ]
    # A title may be the column's very name, above a header that has others too.
    wide = (header for header in found if sum(map(bool, header.names)) > 1)
    return next(wide, found[0] if found else None)


def table_rows(lines: Lines, header: Header, column: str) -> Iterator[Row]:
    names = _names(header, column)
    body = dropwhile(lambda entry: entry[0] <= header.line, lines)
    for number, cells, fault in _records(body, header.delimiter):
        if fault is None and any(cell.strip() for cell in cells[len(names) :]):
            fault = (
                f"It has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        if fault := fault or garbled("".join(cells)):
            yield Row(number, fault=fault)
        elif any(cell.strip() for cell in cells):
            padded = zip(names, cells + [""] * len(names), strict=False)
            # A column with no name and no content is only padding.
            yield Row(
                number, {n or f"column {i}": c for i, (n, c) in enumerate(padded, 1) if n or c}
            )


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _names(header: Header, column: str) -> list[str]:
    names = [column if folded(n) == folded(column) else n.strip() for n in header.names]
    if fault := garbled("".join(names)):
        raise CommandError(f"The header, on line {header.line}, cannot be read. {fault}")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise CommandError(
            f"The header, on line {header.line}, has two columns for {twice[0]!r}. Rename one."
        )
    return names


def _records(lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """A stray quote costs its own line: those that it swallowed are read again."""
    csv.field_size_limit(MAX_COMMAND_BYTES)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while entry := again.popleft() if again else next(lines, None):
            taken.append(entry)
            yield entry[1]

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=True, strict=True
            ):
                yield taken[0][0], cells, None
                taken.clear()
            return
        except csv.Error as error:
            advice = "Close each quoted cell, and double a quote inside one."
            yield taken[0][0], [], f"It is not CSV ({error}). {advice}"
            again.extendleft(reversed(taken[1:]))
            taken.clear()
