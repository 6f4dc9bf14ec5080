"""Checks that an optional part of Denoised is installed, and says how to install it."""

import json
import shlex
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

_BOTH = ("tokenizers", "jinja2", "prometheus_client", "uvloop")
_MODULES = {
    "worker": (
        *("torch", "transformers", "safetensors", "psutil", "llguidance", "opentelemetry"),
        "PIL",
    ),
    "gateway": (
        *("fastapi", "uvicorn", "httptools", "grpc", "grpc_health", "grpc_reflection"),
        *("httpx2", "standardwebhooks", "fsspec", "python_multipart", "fastapi_offline"),
    ),
    "files": ("pyarrow", "python_calamine"),
}


class MissingExtra(Exception):
    def __init__(self, extra: str, command: str) -> None:
        super().__init__(f"This command needs the {extra} extra. Install it with:\n  {command}")
        self.command = command


def require_extra(extra: str) -> None:
    shared = _BOTH if extra in ("worker", "gateway") else ()
    if not all(find_spec(module) for module in (*shared, *_MODULES[extra])):
        origin = metadata.distribution("denoised").read_text("direct_url.json")
        raise MissingExtra(extra, install_line(extra, origin))


def install_line(extra: str, origin_json: str | None) -> str:
    """The command that installs an extra from where this copy came. No index has our package."""
    pip = [sys.executable, "-m", "pip", "install"]
    if not find_spec("pip") and shutil.which("uv"):  # its environments have no pip
        pip = ["uv", "pip", "install", "--python", sys.executable]
    if origin_json is None:
        return shlex.join([*pip, f".[{extra}]"]) + "  # in a clone of Denoised"
    origin = json.loads(origin_json)
    if vcs := origin.get("vcs_info"):
        # Older pips refuse a repository's URL that has no host.
        repository = origin["url"].replace("file:///", "file://localhost/", 1)
        source = f"{vcs['vcs']}+{repository}@{vcs['commit_id']}"
        return shlex.join([*pip, f"denoised[{extra}] @ {source}"])
    url = urlsplit(origin["url"])
    if url.scheme != "file":
        return shlex.join([*pip, f"denoised[{extra}] @ {origin['url']}"])
    editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
    return shlex.join([*pip, *editable, f"{unquote(url.path)}[{extra}]"])
