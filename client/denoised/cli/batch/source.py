"""The input file: which form it has, and its rows."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from denoised.cli.batch.row import Row, folded
from denoised.cli.batch.table import find_header, table_rows
from denoised.cli.batch.text import Lines, garbled, lines_of
from denoised.cli.errors import CommandError, UsageError

Format = Literal["jsonl", "csv", "text"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_KEYS = ("messages", "sampling_params", "custom_id", "method", "url", "body")
_TOP_LINES = 30  # in which a header is looked for


class Source:
    def __init__(
        self, path: Path, given: Format | None, encoding: str | None, column: str | None
    ) -> None:
        if not path.is_file():  # it is read more than once, which a pipe cannot be
            raise UsageError(f"{path} is not a file.")
        self.path, self._encoding, self._column = path, encoding, column or "prompt"
        self._stamp = _stamp(path)
        top = list(islice(self._filled_lines(), _TOP_LINES))
        if not top:
            raise CommandError(f"{path} is empty.")
        self._header = find_header(top, self._column)
        self._keys = {folded(name): name for name in (*_KEYS, self._column)}
        self.format = given or _SUFFIXES.get(path.suffix.lower()) or self._guess(top[0][1])
        if self.format == "text" and column:
            raise UsageError(f"{path} is read as plain text, which has no --prompt-column.")
        # With none, a row has either of `prompt` and `messages`.
        self.prompt_column = self._column if self.format == "csv" else column
        if self.format == "jsonl" and top[0][1].lstrip().startswith("["):
            raise CommandError(f"{path} holds a JSON array. Write one object a line: jq -c '.[]'.")
        self.is_openai = (self.format, column) == ("jsonl", None) and any(
            "body" in row.fields and row.fields.keys() & {"custom_id", "url"}
            for row in islice(self.rows(), _TOP_LINES)
            if not row.fields.keys() & {"prompt", "messages"}
        )

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        """Rows are read as they are needed, so an edit would mix two files."""
        if _stamp(self.path) != self._stamp:
            raise CommandError(f"{self.path} has changed during the run.")

    def remark(self) -> str | None:
        """A row can look like a header, so what is skipped as a title is never skipped silently."""
        header, (first, _) = self._header, next(self._filled_lines())
        if self.format == "csv" and header and header.line > first:
            return f"{self.path}: the header is line {header.line}, and all above it is skipped."
        return None

    def rows(self) -> Iterator[Row]:
        if self.format == "csv":
            if self._header is None:
                raise CommandError(
                    f"{self.path} has no header with a {self._column!r} column in its first "
                    f"{_TOP_LINES} lines. Name the column with --prompt-column, or give "
                    "--format text for a prompt a line."
                )
            yield from table_rows(lines_of(self.path, self._encoding), self._header, self._column)
            return
        for number, line in self._filled_lines():
            if fault := garbled(line):
                yield Row(number, fault=fault)
            elif self.format == "text":
                yield Row(number, {"prompt": line.removesuffix("\n")})
            else:
                yield self._json_row(number, line)

    def _filled_lines(self) -> Lines:
        return (entry for entry in lines_of(self.path, self._encoding) if entry[1].strip())

    def _guess(self, first: str) -> Format:
        """For a name that does not tell. Excel saves tab-separated tables as .txt."""
        header = self._header
        if header and header.delimiter == "\t":
            return "csv"
        looks: str | None = "csv" if header else None
        if self._json_row(1, first).fault is None and first.lstrip().startswith("{"):
            looks = "jsonl"
        if looks:
            raise CommandError(
                f"{self.path} may be {looks.upper()}, or plain text with a prompt a line. "
                f"Give --format {looks} or --format text."
            )
        return "text"

    def _json_row(self, number: int, line: str) -> Row:
        try:
            value = json.loads(line, parse_constant=lambda _: None)  # pandas writes NaN for none
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):  # its own text would say line 1
                cause = f"{error.msg}, column {error.colno}"
            return Row(number, fault=f"It is not JSON ({cause}). Write one object a line.")
        if isinstance(value, str):
            return Row(number, {self._column: value})
        if not isinstance(value, dict):
            return Row(number, fault="It should be a JSON object, or a string.")
        fields = {self._keys.get(folded(name)) or name: entry for name, entry in value.items()}
        if len(fields) < len(value):
            return Row(number, fault="Two of its keys mean the same. Remove or rename one.")
        return Row(number, fields)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
