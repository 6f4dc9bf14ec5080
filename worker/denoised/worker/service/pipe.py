"""What the service and its engine process say to each other, beside requests and reports.

Frames are pickles. Both ends are this program, joined by a socket pair that nobody else has.
"""

import pickle
import struct
from dataclasses import dataclass

from denoised.worker.options import EngineOptions
from denoised.worker.service.logs import LogFormat, LogLevel

HEADER = struct.Struct("!Q")


@dataclass(frozen=True)
class Load:
    """The first message to the engine. It answers with a ModelCard or a LoadFailed."""

    options: EngineOptions
    log_level: LogLevel
    log_format: LogFormat
    worker_name: str


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class AbortJob:
    key: str


@dataclass(frozen=True)
class DropJob:
    key: str


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
