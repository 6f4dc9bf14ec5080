import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.shell import InProcess, Shell
from tests.support.tiny_models import build_chat_model, build_masked_model


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return build_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="package")
def masked_model(tmp_path_factory):
    return build_masked_model(tmp_path_factory.mktemp("masked"))


@pytest.fixture
def shell(redis_url, queue):
    """A shell that points at the tests' server, in a folder whose path can hold a socket."""
    with tempfile.TemporaryDirectory(prefix="cli-") as folder:
        variables = {
            "DENOISED_REDIS_URL": redis_url,
            "DENOISED_QUEUE": queue,
            "DENOISED_DATA_DIR": f"{folder}/data",
            "DENOISED_GATEWAY": "false",  # or `serve` would take the default ports
            "DENOISED_DEVICE": "cpu",
            "DENOISED_THREADS": "1",
            "TMPDIR": folder,
        }
        with closing(Shell(Path(folder), **variables)) as shell:
            yield shell


@pytest.fixture
def here(shell):
    return InProcess(shell.folder, **shell.env)
