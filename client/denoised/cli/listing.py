"""Long lists as plain columns, one line a row. A rich table takes minutes over 100,000 rows."""

from collections.abc import Iterable, Sequence


def print_rows(titles: Sequence[str], rows: Iterable[Sequence[str | None]]) -> None:
    lines = [list(titles), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)))
    print(end="", flush=True)


def ago(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _cell(text: str | None) -> str:
    """A sender's text must not move the cursor or forge a line."""
    if not text:
        return "-"
    return text if text.isprintable() else text.encode("unicode_escape").decode()
