"""The pages of the manual, and the code in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
_FILES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {str(file.relative_to(ROOT)): file.read_text() for file in _FILES}
TEXT = "\n".join(PAGES.values())

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Those of a shell block, each whole and without its comment."""
        found, pending = [], ""
        for line in self.code.replace("\\\n", "").splitlines() if self.language == "sh" else []:
            pending += re.sub(r"(^|\s+)# .*", "", line) + "\n"
            if _is_whole(pending):
                found.append(pending.strip())
                pending = ""
        assert not pending, f"{self} ends inside a command."
        return list(filter(None, found))


def _is_whole(command):
    try:
        shlex.split(command)
    except ValueError:  # a quote is open
        return False
    return True


def inline_code(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _FENCE.sub("", text))]


def _blocks(page, text):
    for fence in _FENCE.finditer(text):
        yield Block(page, text.count("\n", 0, fence.start()) + 1, fence[1], dedent(fence[2]))
    for span in re.finditer(r"`(python -m benchmarks[^`]*)`", text):  # as good as a block
        yield Block(page, text.count("\n", 0, span.start()) + 1, "sh", span[1])


BLOCKS = [block for page, text in PAGES.items() for block in _blocks(page, text)]
COMMANDS = sorted({command for block in BLOCKS for command in block.commands})
