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

ROOT = Path(__file__).parents[2]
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


def submit(shell):
    return shell.output("submit", "The sky", "--raw", "--max-tokens", 6, "--ignore-eos").strip()


def assert_the_gateway_starts(shell):
    shell.start("gateway", "--port", 0, "--grpc-port", 0).wait_until_it_says("gateway ready")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_wheel_submits_and_the_printed_line_lets_it_run_the_demo(shell):
    install(shell, *PINS, wheel(shell))
    assert submit(shell)
    follow_the_printed_line(shell, "worker", "demo")
    assert "Shakespeare" in shell.output("demo")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_git_url_submits_and_the_printed_line_makes_it_a_gateway(shell):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a clone.")
    install(shell, *PINS, f"git+{ROOT.as_uri()}")
    assert submit(shell)
    follow_the_printed_line(shell, "gateway", "gateway")
    assert_the_gateway_starts(shell)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_lowest_versions_that_we_claim_serve_a_job(shell, masked_model):
    """But for torch, whose floor is a download of several gigabytes. scripts/gpu-check runs it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    claimed = [*project["dependencies"], *extras["worker"], *extras["gateway"]]
    floors = {line.replace(">=", "==") for line in claimed if not line.startswith("torch")}
    (torch,) = re.findall(r"^torch==.*", PINS[1].read_text(), re.MULTILINE)
    install(shell, f"{wheel(shell)}[worker,gateway]", torch, *floors)
    rid = submit(shell)
    shaped = shell.output("submit", "a", "--raw", "--regex", "[a-c]{5}", "--max-tokens", 32).strip()
    shell.output("worker", "--model", masked_model, "--burst")
    assert len(json.loads(shell.output("result", rid, "--json"))["token_ids"]) == 6
    assert re.fullmatch("[a-c]{5}\n", shell.output("result", shaped))
    assert_the_gateway_starts(shell)
