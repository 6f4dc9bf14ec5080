"""The examples of the README, the protocol page and the client page, run as they stand."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from denoised.client import Client
from tests.support.server import RedisServer
from tests.support.tiny_models import build_chat_model
from tests.support.workers import Fleet

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found and not any("://" in block for block in found)  # the test chooses the server
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with RedisServer() as server, Fleet(server.url, "default", folder) as fleet:
        fleet.start(build_chat_model(folder / "chat"), dtype="float32")
        yield server


def test_the_redis_cli_examples(server):
    program = shutil.which("redis-cli") or shutil.which("valkey-cli")
    preamble = f'set -e; redis-cli() {{ "{program}" -s "{server.socket}" "$@"; }}\n'
    outputs = [
        subprocess.check_output(["bash", "-c", preamble + block])
        for block in blocks("protocol.md", "sh")
    ]
    answered, aborted = (json.loads(output.splitlines()[-1]) for output in outputs)

    with Client(server.url, "default") as client:
        expected = client.submit("The capital of France is", temperature=0, max_tokens=8).result()
    assert (answered["type"], answered["rid"]) == ("reply", "hello-1")
    assert answered["text"] == expected.text != ""
    assert (aborted["rid"], aborted["finish_reason"]) == ("hello-2", "aborted")


@pytest.mark.parametrize(
    "example",
    blocks("client.md", "python") + blocks("../README.md", "python"),
    ids=lambda _: "example",
)
def test_the_python_examples(server, example):
    environment = os.environ | {"DENOISED_REDIS_URL": server.url, "PYTHONUTF8": "1"}
    command = [sys.executable, "-W", "error", "-c", example]
    done = subprocess.run(command, env=environment, cwd=server.folder, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout
