"""A file as numbered lines, however it was saved."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from denoised.cli.errors import CommandError, UsageError

Lines = Iterator[tuple[int, str]]

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_PACKED = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed",
    b"PAR1": "Parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def lines_of(path: Path, encoding: str | None) -> Lines:
    """Every line ending becomes a newline. Bytes that do not decode stay, for `garbled`."""
    encoding = _encoding_of(path, encoding)
    number = 0
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line and number == 1:
                    raise CommandError(
                        f"{path} is not {encoding} text. If it is UTF-16 with no byte-order mark, "
                        "give --encoding utf-16-le."
                    )
                yield number, line.lstrip("\ufeff")  # files that were joined keep their marks
    except LookupError:
        raise UsageError("--encoding should name a text encoding, such as cp1252.") from None
    except UnicodeError:
        raise CommandError(f"{path} is not {encoding} text after line {number}.") from None


def garbled(text: str) -> str | None:
    """What is wrong with a line, if some of its bytes did not decode."""
    if found := _UNDECODED.search(text):
        byte = ord(found[0]) & 0xFF
        return f"The byte 0x{byte:02X} does not decode. Give --encoding, such as cp1252."
    return None


def _encoding_of(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise CommandError(f"{path} is {kind}. Save it as CSV or JSONL first.")
    marked = (encoding for mark, encoding in _MARKS.items() if start.startswith(mark))
    return next(marked, given or "utf-8")
