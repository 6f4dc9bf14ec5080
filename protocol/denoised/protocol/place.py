"""Which server to talk to when no URL is given: the one that `denoised serve` runs, if it does."""

import os
import socket
from pathlib import Path
from typing import Self
from urllib.parse import quote

from pydantic import Field, field_validator

from denoised.protocol.settings import QueueSettings


def private_socket(folder: Path) -> Path:
    return folder.absolute() / "server.sock"


def private_url(folder: Path) -> str:
    return f"unix://{quote(str(private_socket(folder)))}"


def is_running(folder: Path) -> bool:
    """It never waits, so an event loop may ask. A killed server leaves its socket file behind."""
    try:
        if not private_socket(folder).is_socket():
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(private_socket(folder)))
    except OSError as error:
        return isinstance(error, BlockingIOError)  # it listens, but is busy
    return True


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "denoised"


class Place(QueueSettings):
    data_dir: Path = Field(
        default_factory=_default_data_dir,
        description="The folder of the private server that `serve` starts. While it runs, it "
        "stands in for the default --redis-url. Default: ~/.local/share/denoised.",
    )

    @field_validator("data_dir")
    @classmethod
    def _from_home(cls, folder: Path) -> Path:
        return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's raises for an unknown user)

    @property
    def has_url(self) -> bool:
        return "redis_url" in self.model_fields_set

    def private(self) -> Self:
        return self.model_copy(update={"redis_url": private_url(self.data_dir)})

    def located(self) -> Self:
        """The URL that was given, else a running private server, else the default URL."""
        return self.private() if not self.has_url and is_running(self.data_dir) else self
