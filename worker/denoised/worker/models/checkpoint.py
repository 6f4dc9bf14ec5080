"""Finding a checkpoint's files, on disk or on the hub, and reading its tensors one at a time.

Weights come from safetensors only. No pickle is fetched, and no code is run.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from denoised.runtime.logs import logger
from denoised.worker.errors import LoadError, first_line
from denoised.worker.models.quiet import quiet_hub

_SETTINGS = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_TEXTS = ["README.md", "*.py"]  # read for what the config files do not say
# Folders that the hub's cache or a trainer makes inside the one that has the model's name.
_SUBFOLDERS = re.compile(r"(/snapshots/[0-9a-f]+|/checkpoint-\w+|/global_step_\d+|/final)+$")
_INDEX = "model.safetensors.index.json"


class Folder:
    """A model's or an adapter's files, in a local folder or downloaded from the hub on demand."""

    def __init__(self, model: str, revision: str | None, config: str = "config.json") -> None:
        self.model, self._revision = model, revision
        self._local = Path(model).expanduser().is_dir()
        if Path(model).expanduser().is_file():
            raise LoadError(f"{model} is a file. Name the folder that holds its {config}.")
        if self._local and revision is not None:
            raise LoadError(f"A revision applies to a hub name, but {model} is a folder.")
        # The weights come later, so that a model we cannot run is refused before they download.
        self.path = Path(model).expanduser() if self._local else self._download(_SETTINGS)
        if not (self.path / config).is_file():
            raise LoadError(f"{model} has no {config}.")

    @property
    def names(self) -> list[str]:
        """The names that the checkpoint goes by. For a symlink, its own and its target's."""
        if not self._local:
            return [self.model.rpartition("/")[2]]
        paths = (self.path.absolute(), self.path.resolve())
        return [Path(_SUBFOLDERS.sub("", str(path))).name for path in paths]

    def fetch_texts(self) -> None:
        """Download the model card and the code."""
        self.fetch_optional(_TEXTS)

    def fetch_optional(self, patterns: list[str]) -> None:
        """Download any files that match. Offline, a cache that lacks them is no error."""
        try:
            if not self._local:
                self._download(patterns)
        except LoadError as error:
            if not isinstance(error.__cause__, hub_errors.LocalEntryNotFoundError):
                raise

    def text(self, name: str) -> str:
        """A file's text, which is empty if there is no such file."""
        try:
            return (self.path / name).read_text("utf-8-sig", errors="replace")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise LoadError(f"Cannot read {name} of {self.model}: {error}") from error

    def read(self, name: str) -> dict[str, Any]:
        """Parse a JSON file's object, which is empty if there is no such file."""
        try:
            values = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read {name} of {self.model}: {error}") from error
        if not isinstance(values, dict):
            raise LoadError(f"{name} of {self.model} does not hold a JSON object.")
        return values

    def shards(self) -> list[Path]:
        """Download the weight files if need be, and return their paths."""
        names = self._indexed() if (self.path / _INDEX).is_file() else ["model.safetensors"]
        return self.fetch(names)

    def fetch(self, names: list[str]) -> list[Path]:
        """Download these safetensors files if need be, and return their paths."""
        if not self._local:
            self._download(names)
        for name in names:
            if not (self.path / name).is_file():
                raise LoadError(f"{self.model} has no {name}. Only safetensors are loaded.")
        return [self.path / name for name in names]

    def _indexed(self) -> list[str]:
        weight_map = self.read(_INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise LoadError(f"{_INDEX} of {self.model} has no weight_map.")
        names = sorted({str(name) for name in weight_map.values()})
        for name in names:
            if not re.fullmatch(r"[^/\\*?]+\.safetensors", name):
                raise LoadError(
                    f"{_INDEX} of {self.model} lists {name!r}, "
                    "which is not a safetensors file in its folder."
                )
        return names

    def _download(self, patterns: list[str]) -> Path:
        try:
            with quiet_hub():
                path = snapshot_download(
                    self.model,
                    revision=self._revision,
                    allow_patterns=patterns,
                    # A wildcard would also match the files of subfolders.
                    ignore_patterns=None if "/" in patterns[0] else "*/*",
                )
        except hub_errors.HFValidationError as error:
            raise LoadError(f"The model {self.model} is not a folder or a hub name.") from error
        except (hub_errors.HfHubHTTPError, OSError) as error:
            cause = first_line(error)
            raise LoadError(
                f"The model {self.model} is not a folder, and the hub did not supply it. Check "
                f"its name and revision, and set HF_TOKEN if it is private. ({cause})"
            ) from error
        return Path(path)


_SAMPLES = 256  # values of each tensor that go into the fingerprint
_REMAPS = 200  # a file is reopened whenever 1/200 of the checkpoint has been read
_ADVICE_BYTES = 2**19  # Linux cuts a longer request down to the disk's read-ahead size


class Source(Protocol):
    """Where a model's tensors come from: its files, or a benchmark's random values."""

    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str) -> Tensor:
        """Return the tensor as stored. It may be a view of a file, so copy it to keep it."""


class Shards:
    """The tensors of some safetensors files. `on_read` gets each one's bytes on its first read."""

    def __init__(self, paths: list[Path], on_read: Callable[[int], object] = int) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.size = sum(path.stat().st_size for path in paths)
        self._files: dict[str, Path] = {}
        self._on_read = on_read
        self.digests: dict[str, bytes] = {}  # of each tensor that has been read
        self._open: tuple[Path, Any] | None = None
        self._mapped = 0
        self._ranges: dict[str, range] = {}
        self._ahead = ThreadPoolExecutor(1)
        for path in paths:
            file = _open(path)
            self._ranges |= _byte_ranges(path)
            for name in file.offset_keys():
                if name in self._files:
                    raise LoadError(f"The tensor {name} is in {self._files[name]} and in {path}.")
                self.shapes[name] = tuple(file.get_slice(name).get_shape())
                self._files[name] = path

    def read(self, name: str) -> Tensor:
        # What was read stays resident until its file is closed, so close it often.
        path = self._files[name]
        if self._open is None or self._open[0] != path or self._mapped > self.size / _REMAPS:
            self._open, self._mapped = (path, _open(path)), 0
        tensor: Tensor = self._open[1].get_tensor(name)
        self._mapped += tensor.nbytes
        if name not in self.digests:
            self._read_ahead(name)
            self.digests[name] = _digest(tensor)
            self._on_read(tensor.nbytes)
        return tensor

    def fingerprint(self, settings: str = "", also: Mapping[str, bytes] = {}) -> str:
        """A short hash of the tensors read so far, and `also` of those that other ranks have read.

        It depends neither on how the files are sharded nor on the number of ranks.
        """
        whole = hashlib.sha256(settings.encode())
        for name, digest in sorted({**also, **self.digests}.items()):
            whole.update(name.encode() + digest)
        return whole.hexdigest()[:12]

    def _read_ahead(self, name: str) -> None:
        """Have the OS prefetch the next layer's tensor of this name, while this one is packed."""
        following = re.sub(r"\d+", lambda layer: str(int(layer[0]) + 1), name, count=1)
        if following in self._files and hasattr(os, "posix_fadvise"):
            self._ahead.submit(_advise, self._files[following], self._ranges[following])


def _advise(path: Path, span: range) -> None:
    with path.open("rb") as file:
        for start in span[::_ADVICE_BYTES]:
            os.posix_fadvise(file.fileno(), start, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)


def _byte_ranges(path: Path) -> dict[str, range]:
    """Read each tensor's place in the file from the header. safetensors has no call for it."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: range(*(start + offset for offset in entry["data_offsets"]))
        for name, entry in header.items()
    }


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error


def _digest(tensor: Tensor) -> bytes:
    flat = tensor.flatten()
    # An odd stride, so that the samples do not all fall in one column.
    sample = flat[:: len(flat) // _SAMPLES | 1].to(torch.float32)
    return hashlib.sha256(sample.numpy().tobytes()).digest()


_LOG_EVERY_S = 10.0


@contextmanager
def showing_progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Show a load's progress: as a bar on a terminal, and as log lines anywhere else.

    Yields a function to call with the size of each tensor that is read.
    """
    console, logged = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), DownloadColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Loading weights", total=total_bytes)

    def advance(size: int) -> None:
        nonlocal logged
        bar.advance(task, size)
        if bar.disable and time.monotonic() - logged >= _LOG_EVERY_S:
            logged = time.monotonic()
            logger().info("loading weights", percent=int(bar.tasks[0].percentage))

    with bar:
        yield advance
