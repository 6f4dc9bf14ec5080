"""Which server and queue a command talks to."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator

from denoised.cli.flags import Flags
from denoised.cli.server import is_running, private_url
from denoised.protocol.settings import QueueSettings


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


Where = Annotated[Place, Flags()]
