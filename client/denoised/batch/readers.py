"""Turns each input format into rows: lines of text, JSON, CSV, workbooks and Parquet."""

import csv
import datetime
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from denoised.batch.options import BatchError, OptionError
from denoised.batch.rows import NON_FINITE, Number, Row, as_text, folded, listed, loads
from denoised.protocol.limits import MAX_COMMAND_BYTES

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

Lines = Iterator[tuple[int, str]]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


# Text


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark names, if the data starts with one."""
    found = json.detect_encoding(data)  # its other answers are guesses
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file for reading, and unpack it if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BatchError(f"{path} cannot be unpacked: {error}.") from None


def lines_of(path: Path, encoding: str | None) -> Lines:
    with opened(path) as file:
        yield from decoded_lines(file, str(path), encoding)


def decoded_lines(
    file: io.BufferedReader | gzip.GzipFile,
    name: str,
    encoding: str | None = None,
    max_chars: int | None = None,
) -> Lines:
    """Each line with its number. Every line ending becomes a newline. `name` is for messages."""
    encoding = marked_encoding(file.read(4)) or encoding or "utf-8"
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            read_line = partial(text.readline, -1 if max_chars is None else max_chars + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if found := _NOT_TEXT.search(line):
                    cause = f"line {number} has the byte 0x{ord(found[0]) & 0xFF:02X}"
                    raise _not_text(name, encoding, cause)
                if max_chars is not None and len(line) > max_chars and line[-1] != "\n":
                    raise BatchError(f"Line {number} has over {max_chars} characters, the limit.")
                yield number, line.lstrip("\ufeff")  # files that were joined keep their marks
    except LookupError:
        raise OptionError("--encoding should name a text encoding, such as cp1252.") from None
    except UnicodeError as error:
        raise _not_text(name, encoding, str(error)) from None


def non_blank(lines: Lines) -> Lines:
    return (entry for entry in lines if entry[1].strip())


def _not_text(name: str, encoding: str, cause: str) -> BatchError:
    return BatchError(
        f"{name} is not {encoding} text: {cause}.",
        "Give its encoding, such as --encoding cp1252, or --encoding utf-16-le for UTF-16 with no "
        "byte-order mark. If it is compressed, a workbook or Parquet, its name should end in .gz, "
        ".xlsx or .parquet.",
    )


# JSON. `names` maps the folded form of each key that we know to our spelling of it.

_PART_OF_A_VALUE = re.compile(r"^\s*[]}]|[\[{]\s*$")


def jsonl_rows(lines: Lines, names: Mapping[str, str], column: str) -> Iterator[Row]:
    for number, line in non_blank(lines):
        try:
            yield row_of(number, loads(line), names, column)
        except (ValueError, RecursionError) as error:
            if _PART_OF_A_VALUE.search(line):  # a string inside that value would run as a row
                raise BatchError(
                    f"Line {number} is part of a JSON array or object that spans lines.",
                    "Give --format json, or write one object a line, as `jq -c` does.",
                ) from None
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):  # its own text would say line 1
                cause = f"{error.msg}, column {error.colno}"
            yield Row(number, fault=f"It is not JSON ({cause}). Write one object a line.")


def json_rows(lines: Lines, names: Mapping[str, str], column: str) -> Iterator[Row]:
    """One array or object, or a row a line, which is how `datasets` and Spark write .json."""
    for number, first in non_blank(lines):
        if _is_row(first):
            yield from jsonl_rows(chain([(number, first)], lines), names, column)
            return
        try:
            document = loads("".join(["\n" * (number - 1), first, *(line for _, line in lines)]))
        except (ValueError, RecursionError) as error:
            raise BatchError(
                f"The input is not valid JSON: {error}. For one object a line, give --format jsonl."
            ) from None
        for position, value in enumerate(document if isinstance(document, list) else [document], 1):
            yield row_of(position, value, names, column)


def row_of(number: int, value: Any, names: Mapping[str, str], column: str) -> Row:
    """A row from a JSON value. A bare string becomes the value of `column`."""
    if isinstance(value, str):
        return Row(number, {column: value})
    if not isinstance(value, dict):
        advice = "A file that is one array needs --format json." if isinstance(value, list) else ""
        return Row(number, fault="It should be a JSON object, or a string.", advice=advice)
    fields = {names.get(folded(name)) or name: entry for name, entry in value.items()}
    if len(fields) < len(value):
        return Row(number, fault="Two of its keys mean the same. Remove or rename one.")
    return Row(number, fields)


def _is_row(line: str) -> bool:
    try:
        return not line.lstrip().startswith("[") and isinstance(loads(line), dict | str)
    except (ValueError, RecursionError):
        return False


# CSV, and what it shares with workbooks

Records = Iterable[tuple[int, Sequence[Any]]]  # each row's line and cells

TOP_LINES = 30  # a header is looked for in this many
_MAX_HEADER_CHARS = 100_000  # characters of a line that are searched for a header
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"  # no line holds this, so a comma is part of the prompt


@dataclass(frozen=True)
class Split:
    """One way to cut a line into cells."""

    line: int
    cells: list[str]
    delimiter: str = ""
    spaced: bool = False  # a space follows a delimiter, as it does in a sentence

    @property
    def names(self) -> list[str]:
        return [name for name in map(folded, self.cells) if name]

    def has(self, columns: Iterable[str]) -> bool:
        return set(map(folded, columns)) <= set(self.names)


def splits_of(lines: Lines) -> list[Split]:
    """The first lines that are not blank, whole and cut at each delimiter that they hold."""
    splits = []
    top = (entry for entry in lines if entry[1].strip(f'{_DELIMITERS}" \n'))
    for number, line in islice(top, TOP_LINES):
        for delimiter in (*_DELIMITERS, _ONE_COLUMN):
            exact, trimmed = (
                next(
                    csv.reader(
                        [line[:_MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=skip
                    )
                )
                for skip in (False, True)
            )
            if len(trimmed) > 1 or delimiter == _ONE_COLUMN:
                splits.append(Split(number, trimmed, delimiter, exact[1:] != trimmed[1:]))
    return splits


def find_header(top: Sequence[Split], columns: Sequence[str], line: int | None) -> Split:
    """The first row that names the columns, unless the table can be read in a second way."""
    named = [row for row in top if row.has(columns) and line in (None, row.line)]
    if not named:
        widest = max(top, key=lambda row: (-row.line, len(row.names)), default=Split(1, []))
        raise BatchError(
            f"The input has no header with {listed(columns)} "
            f"{f'on line {line}' if line else f'in its first {TOP_LINES} lines'}. Line "
            f"{widest.line} has {listed(filter(None, widest.cells))}. Name the column with "
            "--prompt-column, join several with --template, or give --format text for a prompt "
            "a line."
        )
    first, *others = named
    if line is not None:
        return first

    def heads_a_table(row: Split) -> bool:
        next_line = next((other.line for other in top if other.line > row.line), None)
        below = [(other.delimiter, len(other.cells)) for other in top if other.line == next_line]
        return len(row.names) > 1 and (not row.spaced or (row.delimiter, len(row.cells)) in below)

    if first.spaced or len(first.names) == 1:  # as a title or a prompt may be
        for other in others:
            if other.names != first.names and heads_a_table(other):
                raise BatchError(
                    f"The header could be line {first.line} or line {other.line}: both name "
                    f"{listed(columns)}. Say which with --header-line."
                )
    if first.spaced and (first.line > top[0].line or not heads_a_table(first)):
        raise BatchError(
            f"Line {first.line} could be the header, or a prompt in a file that has none. Give "
            f"--header-line {first.line}, or --format text for a prompt a line."
        )
    if first.line > top[0].line and _could_be_data(first, top):
        raise BatchError(
            f"Line {first.line} could be the header, or a row like those above it. Give "
            f"--header-line {first.line}, name the real column with --prompt-column, or give "
            "--format text for a prompt a line."
        )
    return first


def _could_be_data(header: Split, top: Sequence[Split]) -> bool:
    """Whether it may be a plain row: it has no rows below it, or one as wide above it."""
    if len(header.names) == 1:
        return False
    alike = [row for row in top if row.delimiter == header.delimiter]
    above = [row for row in alike if row.line < header.line and not row.spaced]
    below = [row for row in alike if row.line > header.line]
    return not below or any(len(row.names) >= len(header.names) for row in above)


def csv_records(lines: Lines, header: Split, quotes: bool | None) -> Records:
    """The records from the header on. A stray quote raises, as no later row can be trusted.

    If `quotes` is None, quote marks enclose cells unless the lines would also be rows without that.
    """
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        for entry in dropwhile(lambda entry: entry[0] < header.line, lines):
            taken.append(entry)
            yield entry[1]

    csv.field_size_limit(MAX_COMMAND_BYTES)
    reader = csv.reader(
        feed(),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        for cells in reader:
            if quotes is None and taken[1:] and _could_be_rows([text for _, text in taken], header):
                raise BatchError(
                    f"Lines {taken[0][0]} to {taken[-1][0]} could be one row with a quoted cell, "
                    "or several rows whose quote marks are text. Give --quotes or --no-quotes."
                )
            yield taken[0][0], cells
            taken.clear()
    except csv.Error as error:
        raise BatchError(
            f"The row on line {taken[0][0]} is not CSV ({error}). Close each quoted cell and "
            "double a quote inside one, or give --no-quotes if quote marks are only text."
        ) from None


def _could_be_rows(lines: list[str], header: Split) -> bool:
    widths = [line.count(header.delimiter) + 1 for line in lines if line.strip()]
    return widths[0] >= len(header.names) and min(widths) >= min(2, len(header.names))


def table_rows(records: Records, columns: Sequence[str]) -> Iterator[Row]:
    """The rows under the header, which is the first record."""
    body = iter(records)
    line, cells = next(body)
    known = {folded(name): name for name in columns}
    names = [known.get(folded(name), name.strip()) for name in map(as_text, cells)]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BatchError(
            f"The header, on line {line}, has two columns for {twice[0]!r}. Rename one."
        )
    if missing := [name for name in columns if name not in names]:
        raise BatchError(f"With --no-quotes, the header has no {listed(missing)}.")
    header = [folded(name) for name in names if name]
    for number, cells in body:
        texts = [text for cell in cells if (text := folded(as_text(cell)))]
        if sorted(texts) == sorted(header):  # as where files were joined
            if texts != header:
                raise BatchError(f"Line {number} repeats the header in another order.")
            if len(header) == 1:
                yield Row(number, fault="It could be the header again, or a prompt. Edit it.")
        elif any(cell.strip() for cell in cells[len(names) :]):
            fault = f"It has {len(cells)} cells, but the header has {len(names)}."
            yield Row(number, fault=f"{fault} Put quotes around a cell that holds the separator.")
        elif texts:
            # A column with no name and no content is only padding.
            pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            yield Row(number, {n or f"column {i}": c for i, (n, c) in pairs if n or c != ""})


# Workbooks and Parquet, which need the `files` extra

Sheet = list[tuple[int, list[Any]]]  # each row's number and cells


def read_sheet(path: Path, name: str | None, columns: Sequence[str]) -> tuple[str, Sheet]:
    """The sheet with this name, or else the one visible sheet that names the columns."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with opened(path) as file, CalamineWorkbook.from_filelike(file) as book:
            if name is not None and name not in book.sheet_names:
                raise BatchError(f"{path} has no sheet {name!r}, but {listed(book.sheet_names)}.")
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            titles = visible if name is None else [name]
            sheets = {
                title: _rows(book.get_sheet_by_name(title, load_merged_cells=True), columns)
                for title in titles
            }
    except CalamineError as error:
        raise BatchError(f"{path} cannot be read as a workbook: {error}.") from None
    fitting = [title for title in sheets if any(r.has(columns) for r in top_of(sheets[title]))]
    if len(fitting) > 1:
        raise BatchError(f"The sheets {listed(fitting)} each hold prompts. Give --sheet.")
    title = next(iter(fitting or sheets), "")
    return title, sheets.get(title, [])


def top_of(sheet: Sheet) -> list[Split]:
    """The first rows that are not blank."""
    rows = (Split(number, [as_text(cell) for cell in cells]) for number, cells in sheet)
    return list(islice((row for row in rows if row.names), TOP_LINES))


def parquet_objects(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with opened(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            if len(set(names := table.schema_arrow.names)) < len(names):
                raise BatchError(f"{path} has two columns of one name. Rename one.")
            for batch in table.iter_batches(batch_size=256, use_threads=False):
                for row in map(_as_json, batch.to_pylist()):
                    # Parquet gives every row each key that any row has, with a null.
                    for name in ("sampling_params", "body"):
                        if isinstance(row.get(name), dict):
                            row[name] = {k: v for k, v in row[name].items() if v is not None}
                    yield row
    except (pyarrow.ArrowException, ValueError, OverflowError, OSError) as error:
        raise BatchError(f"{path} cannot be read as Parquet: {error}") from None


def _rows(sheet: "CalamineSheet", columns: Sequence[str]) -> Sheet:
    from python_calamine import CellError

    def shown(cell: Any) -> Any:
        if isinstance(cell, CellError):  # such as #N/A
            return cell.value
        is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
        return int(cell) if is_whole else _as_json(cell)  # a workbook stores 7 as 7.0

    cells: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [(number, [shown(cell) for cell in row]) for number, row in enumerate(cells, 1)]
    header = next((row.line for row in top_of(rows) if row.has(columns)), 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges:  # these count from 0
        if 0 < header <= first and column < len(cells[0]):
            for _, row in rows[first + 1 : last + 1]:  # a cell shows in each row that it spans
                row[column] = rows[first][1][column]
    return rows


def _as_json(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return NON_FINITE[json.dumps(value)]
        case None | str() | int() | float() | bytes():
            return value
        case dict():
            return {name: _as_json(entry) for name, entry in value.items()}
        case list() | tuple():
            return [_as_json(entry) for entry in value]
        case Decimal():
            return Number(str(value))
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)
