"""Wait on a condition instead of for a time."""

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def wait_for(condition: Callable[[], _T | None], timeout_s: float = 60.0) -> _T:
    """Return the condition's first true value. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still false after {timeout_s} s: {condition}")
        time.sleep(0.01)
    return value
