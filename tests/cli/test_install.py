"""Installs into a clean environment outside the checkout, and what the commands import."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from denoised.cli.app import COMMANDS
from tests.batch.test_reading import parquet, workbook
from tests.gateway.web import CHAT, http, said
from tests.support.images import Oracle, file_of, picture
from tests.support.scripted import letters
from tests.support.workers import SCRIPTED_CHAT, Fleet

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = ("--constraint", ROOT / "scripts" / "constraints.txt")
ENGINE = {"torch", "transformers", "numpy", "fastapi", "grpc", "tokenizers"}


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"\| +(\w+)$", lines, re.MULTILINE))


def test_help_and_the_client_import_nothing_that_they_can_do_without():
    slow = ENGINE | {"redis", "structlog", "opentelemetry", "prometheus_client"}
    assert imported_by("-m", "denoised.cli", "--help") & {*slow, "pydantic"} == set()
    assert imported_by("-c", "import denoised.client") & slow == set()
    every = "; ".join(f"import denoised.cli.{module}" for module, _ in COMMANDS.values())
    assert imported_by("-c", every) & {*slow, "typer"} == {"typer"}


def install(shell, *requirements):
    venv = shell.folder / "venv"
    shell.env.pop("PYTHONPATH", None)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", *requirements], check=True, env=shell.env)
    shell.program = (str(venv / "bin/denoised"),)


def follow_the_printed_line(shell, extra, *command):
    refusal = shell.run(*command)
    assert (refusal.returncode, f"{extra} extra" in refusal.stderr) == (1, True)
    line = shlex.split(refusal.stderr.splitlines()[-1])
    subprocess.run([*line, "-q", *PINS], check=True, env=shell.env)


def wheel(shell):
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", shell.folder, ROOT]
    subprocess.run(build, check=True)
    return next(shell.folder.glob("*.whl"))


def git_url(shell):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a clone.")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def stocked(shell, redis_url, queue, tmp_path):
    """The shell, with input files, and with a worker of this checkout on its queue."""
    files = {
        "in.jsonl": json.dumps({"messages": said("a")}).encode(),
        "in.parquet": parquet([{"prompt": "a"}]),
        "in.xlsx": workbook(A=[["prompt"], ["a"]]),
        "cat.png": file_of(picture(1)),
    }
    for name, data in files.items():
        (shell.folder / name).write_bytes(data)
    (shell.folder / "vision").mkdir()
    Oracle(shell.folder / "vision")
    with Fleet(redis_url, queue, tmp_path) as fleet:
        fleet.start(SCRIPTED_CHAT)
        yield shell


def run_batch(shell, name):
    shell.output("batch", name, f"{name}.out.jsonl", "--max-tokens", 6)
    assert json.loads((shell.folder / f"{name}.out.jsonl").read_text())["text"] == letters(6)


def use_files(shell):
    run_batch(shell, "in.parquet")
    run_batch(shell, "in.xlsx")


def use_gateway(shell):
    running = shell.start("gateway", "--port", 0, "--grpc-port", 0)
    running.wait_until_it_says("gateway ready")
    url = re.search(r"http://[\d.:]+", running.output)[0]
    answer = http.post(url + CHAT, json={"messages": said("a"), "max_tokens": 6}).json()
    assert answer["choices"][0]["message"]["content"] == letters(6)
    upload = http.post(f"{url}/v1/files", data={"purpose": "batch"}, files={"file": b"{}"}).json()
    assert http.get(f"{url}/v1/files/{upload['id']}/content").content == b"{}"
    for page in ("", "static/main.js", "openapi.json", "static/swagger/swagger-ui-bundle.js"):
        assert http.get(f"{url}/{page}").status_code == 200, page


def use_worker(shell):
    """Serve a job with an image and a grammar, each of which has its own library."""
    queue = ("--queue", f"{shell.env['DENOISED_QUEUE']}-own")
    job = ("Why?", "--image", "cat.png", "--regex", "[a-c]{5}", "--max-tokens", 32)
    rid = shell.output("submit", *job, *queue).strip()
    shell.output("worker", "--model", "vision", "--burst", *queue)
    assert re.fullmatch("[a-c]{5}\n", shell.output("result", rid, *queue))


# For each extra: a command that needs it, and a job that uses it.
EXTRAS = {
    "files": (("batch", "in.xlsx", "refused.jsonl"), use_files),
    "gateway": (("gateway",), use_gateway),
    "worker": (("demo",), use_worker),
}


def test_each_extra_for_users_is_tried():
    assert {*EXTRAS, "dev"} == PROJECT["optional-dependencies"].keys()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("source", "extras"),
    # The two large extras each come first once, so neither can lean on the other's packages.
    [(wheel, ("worker", "gateway", "files")), (git_url, ("gateway", "files", "worker"))],
    ids=["wheel", "git"],
)
def test_a_job_runs_with_no_extra_and_with_each_that_the_printed_line_adds(stocked, source, extras):
    shell = stocked
    install(shell, *PINS, source(shell))
    run_batch(shell, "in.jsonl")
    for extra in extras:
        command, use = EXTRAS[extra]
        follow_the_printed_line(shell, extra, *command)
        use(shell)
    if source is wheel:
        assert "Shakespeare" in shell.output("demo")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_lowest_versions_that_we_claim_serve_a_job(stocked):
    """But for torch, whose floor is a download of several gigabytes. scripts/gpu-check runs it."""
    optional = PROJECT["optional-dependencies"]
    claimed = [*PROJECT["dependencies"], *(line for extra in EXTRAS for line in optional[extra])]
    floors = {line.replace(">=", "==") for line in claimed if not line.startswith("torch")}
    (torch,) = re.findall(r"^torch==.*", PINS[1].read_text(), re.MULTILINE)
    install(stocked, f"{wheel(stocked)}[{','.join(EXTRAS)}]", torch, *floors)
    for _, use in EXTRAS.values():
        use(stocked)
