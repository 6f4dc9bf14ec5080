"""The engine's logger."""

import sys
from typing import Any

import structlog


def logger() -> Any:
    """Unconfigured, structlog prints to stdout, which belongs to the program that imports us."""
    if structlog.is_configured():
        return structlog.get_logger()
    return structlog.wrap_logger(structlog.PrintLogger(sys.stderr))
