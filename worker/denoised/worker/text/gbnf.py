"""GBNF to Lark. llguidance does this in Python, in a time that grows with the square of the rules.

On a thread, that would take the interpreter away from every other job. So only a small grammar is
translated here, and a larger one by this module as a process of its own.
"""

import subprocess
import sys
from functools import lru_cache

from denoised.worker.errors import first_line

_MOST_RULES, _MOST_CHARS, _MOST_SECONDS = 1000, 100_000, 30
_SMALL_CHARS = 1000
_REFUSED = 3  # as an exit status


@lru_cache(maxsize=64)
def to_lark(text: str) -> str:
    """Raises ValueError, with a reason that completes the words "the grammar"."""
    if len(text) > _MOST_CHARS or text.count("::=") > _MOST_RULES:
        limits = f"{_MOST_RULES:,} rules and {_MOST_CHARS:,} characters"
        raise ValueError(f"is limited to {limits} in GBNF. Write it in Lark")
    if len(text) <= _SMALL_CHARS:
        return _translate(text)
    # -P: a file in the working directory must not stand in for one of our imports.
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"took over {_MOST_SECONDS} s to translate from GBNF") from None
    if done.returncode == _REFUSED:
        raise ValueError(done.stdout.decode())
    done.check_returncode()
    return done.stdout.decode()


def _translate(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark  # most workers never need it in this process

    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the translator raises the base class
        raise ValueError(f"is not valid GBNF: {first_line(error):.300}") from None


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_translate(sys.stdin.buffer.read().decode()).encode())
    except ValueError as refusal:
        sys.stdout.buffer.write(str(refusal).encode())
        sys.exit(_REFUSED)
