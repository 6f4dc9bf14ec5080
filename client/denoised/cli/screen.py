"""Writing to a terminal. Text from a model or a queue is shown, never obeyed."""

import re
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from rich.progress import Progress

# Control characters other than tab and newline, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def plain(text: str, style: str = "") -> Text:
    shown = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return Text(shown, style)


def note(message: str, style: str = "dim") -> None:
    """A remark for the person, which stays out of piped output."""
    err.print(plain(message, style), soft_wrap=True)


def progress_bar() -> "Progress":
    """Of a number of things. A task's description is a remark at the end."""
    from rich.progress import MofNCompleteColumn, Progress  # slow to import

    label, *columns = Progress.get_default_columns()
    hidden = not err.is_interactive
    return Progress(
        *columns, MofNCompleteColumn(), label, console=err, transient=True, disable=hidden
    )


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
