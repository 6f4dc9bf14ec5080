"""A wheel in a clean environment outside the checkout."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_base_install_submits_and_the_printed_line_makes_it_a_worker(shell, masked_model):
    venv, pins = shell.folder / "venv", ("--constraint", ROOT / "scripts" / "constraints.txt")
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", shell.folder, ROOT]
    subprocess.run(build, check=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", *pins, *shell.folder.glob("*.whl")], check=True)
    shell.program = (str(venv / "bin/denoised"),)

    rid = shell.output("submit", "The sky", "--raw", "--max-tokens", 6, "--ignore-eos").strip()
    refusal = shell.run("worker", "--model", masked_model)
    assert (refusal.returncode, "worker extra" in refusal.stderr) == (1, True)

    subprocess.run([*shlex.split(refusal.stderr.splitlines()[-1]), *pins], check=True)
    shell.output("worker", "--model", masked_model, "--burst")
    assert len(json.loads(shell.output("result", rid, "--json"))["token_ids"]) == 6
