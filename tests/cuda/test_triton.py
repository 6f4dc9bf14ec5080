"""What can be proved of the Triton kernels with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import golden

pytest.importorskip("triton", reason="Triton runs on Linux only")

SHARED_MEMORY = {"80": 163 << 10, "90": 227 << 10}  # that an A100 and an H100 give one program
KERNELS = {
    *("_norm", "_gate", "_prepare", "_attend", "_group", "_multiply"),
    *("_summarise", "_probabilities", "_floor", "_route", "_add_up", "_blend"),
}


def check(*arguments, interpret=False):
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.no_gpu", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_each_kernel_matches_its_plain_form_under_the_interpreter():
    errors = check("interpret_probes", interpret=True)
    assert len(errors) == 13
    assert all(error < 1e-5 for error in errors.values()), errors


def test_the_kernels_take_a_golden_cases_first_steps_from_the_static_buffers():
    case = golden.cases("llada2")[1]
    result = check("interpret_golden", "llada2", case.name, interpret=True)
    assert result["kernels"]["attend"] == "triton-paged"
    assert result["kernels"]["step"] == "cuda-graph"
    assert len(result["canvases"]) == 3
    for ours, theirs in zip(result["canvases"], case.canvases, strict=False):
        assert ours == theirs[: len(ours)]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_ahead_of_time(capability):
    compiled = check("compile_probes", capability)
    assert {name for name, _, _ in compiled} == KERNELS | (
        {"_quantize"} if capability == "90" else set()
    )
    assert all(size > 0 and shared <= SHARED_MEMORY[capability] for _, size, shared in compiled)


@pytest.mark.parametrize("capability", [pytest.param("80", marks=pytest.mark.slow), "90"])
def test_a_step_at_real_widths_traces_without_a_read_and_in_calls_that_do_not_grow(capability):
    result = check("trace", capability)
    assert result["shared"] <= SHARED_MEMORY[capability]
    assert len(result["steps"]) == 3
    for step in result["steps"].values():
        few, many = step["2"], step["12"]
        assert few["reads"] == many["reads"] == 0
        assert few["calls"] == many["calls"]
        assert many["choices"] == 6 * few["choices"] > 0
