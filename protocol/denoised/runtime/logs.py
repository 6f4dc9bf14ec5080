"""Logs go to stderr: readable on a terminal, one JSON object a line otherwise."""

import errno
import json
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

# structlog is slow to import, and the settings, which --help shows, need only the two types below.
if TYPE_CHECKING:
    from structlog.typing import EventDict, Processor

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["auto", "console", "json"]

_settings: tuple[LogLevel, LogFormat] = ("warning", "auto")


def configure_logging(level: LogLevel = "info", log_format: LogFormat = "auto") -> None:
    import structlog

    global _settings
    _settings = level, log_format
    on_terminal = sys.stderr.isatty()
    readable = log_format == "console" or (log_format == "auto" and on_terminal)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            *(_console(colors=on_terminal) if readable else _json()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: _Stderr(),
    )
    relay_logs("opentelemetry", "tracing has a fault")


def logging_settings() -> tuple[LogLevel, LogFormat]:
    """The arguments of `configure_logging` that make a child process log as we do."""
    return _settings


def relay_logs(
    library: str, event: str, level: LogLevel = "warning", *, tracebacks: bool = False
) -> Callable[[], None]:
    """Log a library's records of `level` and above as our `event`, at that level.

    Returns a function that gives the library its own handlers back.
    """
    source = logging.getLogger(library)
    before = source.handlers, source.propagate
    source.handlers, source.propagate = [_Relay(event, level, tracebacks)], False

    def restore() -> None:
        source.handlers, source.propagate = before

    return restore


class _Stderr:
    """Writes lines to stderr. It ignores write errors, which must not fail a job."""

    def msg(self, line: str) -> None:
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):  # the terminal or pipe has gone for good
                with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), sys.stderr.fileno())

    debug = info = warning = error = critical = exception = msg


class _Relay(logging.Handler):
    def __init__(self, event: str, level: LogLevel, tracebacks: bool) -> None:
        super().__init__(level.upper())
        self._event, self._method, self._tracebacks = event, level, tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, object] = {"library": record.name, "message": record.getMessage().strip()}
        if self._tracebacks:
            fields["exc_info"] = record.exc_info
        getattr(logger(), self._method)(self._event, **fields)


def _json() -> list["Processor"]:
    import structlog

    encode = json.JSONEncoder(default=repr).encode  # structlog's renderer makes one for each line
    return [
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        lambda _logger, _method, event: encode(event),
    ]


def _console(colors: bool) -> list["Processor"]:
    import structlog

    renderer = structlog.dev.ConsoleRenderer(
        colors=colors and not os.environ.get("NO_COLOR"),
        exception_formatter=structlog.dev.plain_traceback,  # the default shows locals: prompts
        sort_keys=False,
    )
    return [structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False), _escape, renderer]


def _escape(_logger: object, _method: str, event: "EventDict") -> "EventDict":
    """Escape control characters, so that a caller's text cannot move the cursor or fake a line."""
    for name, value in event.items():
        if name != "event" and isinstance(value, str) and not value.isprintable():
            event[name] = value.encode("unicode_escape").decode()
    return event


def logger() -> Any:
    """A logger for code that other programs import. Unconfigured, structlog would use stdout."""
    import structlog

    if structlog.is_configured():
        return structlog.get_logger()
    return structlog.wrap_logger(structlog.PrintLogger(sys.stderr))
