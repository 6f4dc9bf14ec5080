"""What can be proved of the Triton kernels with no GPU."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import golden
from tests.worker.kernels.cuda import checkpoints

pytest.importorskip("triton", reason="Triton runs on Linux only")

# What an A100, an L40S and an H100 give one program.
SHARED_MEMORY = {"80": 163 << 10, "89": 99 << 10, "90": 227 << 10}
KERNELS = {
    *("_norm", "_gate", "_prepare", "_attend", "_group", "_multiply"),
    *("_summarise", "_probabilities", "_floor", "_route", "_add_up", "_branch", "_blend_norm"),
    *("_weigh_tiles", "_keep_tiles", "_list_tiles", "_multiply_tiles"),
}


def check(*arguments, interpret=False, module="no_gpu"):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.worker.kernels.cuda.{module}", *arguments],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_each_kernel_matches_the_reference_under_the_interpreter():
    errors = check("interpret_self_tests", interpret=True)
    assert len(errors) == 20
    assert all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize("family", ["llada2", pytest.param("llada2_2", marks=pytest.mark.slow)])
def test_the_kernels_take_a_golden_cases_first_steps_from_the_static_buffers(family):
    case = golden.cases(family)[1 if family == "llada2" else 0]
    result = check("interpret_golden", family, case.name, interpret=True)
    assert result["kernels"]["attend"] == "triton-paged"
    assert result["kernels"]["step"] == result["kernels"]["sampler"] == "cuda-graph"
    assert len(result["canvases"]) == 3
    for ours, theirs in zip(result["canvases"], case.canvases, strict=False):
        assert ours == theirs[: len(ours)]


@pytest.mark.slow
def test_diffusion_gemmas_steps_need_nothing_from_the_host_but_their_buffers():
    result = check("interpret_gemma", interpret=True)
    assert result["kernels"]["expectation"] == "triton-sparse"
    got, expected = result["canvases"]
    assert got == expected and [len(canvases) for canvases in got] == [3, 3]


@pytest.mark.slow
def test_self_conditioning_skips_tokens_only_while_they_add_up_to_a_rounding_error():
    result = check("interpret_expectation", interpret=True)
    assert result["light tail"] < 1e-3 and math.isnan(result["heavy tail"])
    assert result["finite"] == [True, False]
    assert result["two blocks"] < 1e-5


@pytest.mark.slow
def test_attention_reads_no_page_that_a_sliding_layer_has_freed():
    result = check("interpret_window", interpret=True)
    assert (result["kernels"]["attend"], result["kernels"]["step"]) == (
        "triton-paged",
        "cuda-graph",
    )
    assert result["errors"] and max(result["errors"]) < 1e-3


@pytest.mark.slow
def test_the_kernels_over_logits_give_the_reference_tokens_under_every_control():
    assert check("interpret_controls", interpret=True) == {
        "same": True,
        "floor": "triton-bisection",
    }


@pytest.mark.slow
def test_the_kernels_for_fp8_blocks_match_the_reference_under_the_interpreter():
    errors = check("interpret_blocks", interpret=True)
    assert len(errors) == 6
    # Sums in another order can tip one of a gate's outputs to the next FP8 value.
    assert all(error < 1e-3 for error in errors.values()), errors


@pytest.mark.slow
def test_the_kernels_give_transformers_logits_from_a_checkpoint_in_fp8_blocks(tmp_path):
    checkpoints.mixture(tmp_path)
    peer = checkpoints.widened_peer(tmp_path, checkpoints.store_in_fp8(tmp_path, "blocks of 128"))
    wanted = peer(torch.arange(10, 40)[None]).logits[0]
    got = torch.tensor(check("interpret_checkpoint", str(tmp_path), interpret=True))
    # Each of some six matmuls in a row rounds its inputs by about 2.7%.
    assert 0.01 < (got - wanted).norm() / wanted.norm() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["89", "90"])
def test_the_kernels_for_fp8_blocks_compile_at_real_widths(capability):
    compiled = check("compile_blocks", capability)
    assert {"_linear", "_multiply"} <= {name for name, _, _ in compiled}
    assert all(size > 0 and shared <= SHARED_MEMORY[capability] for _, size, shared in compiled)


@pytest.mark.slow
def test_the_4_bit_kernels_match_the_reference_under_the_interpreter():
    errors = check("interpret_int4", interpret=True)
    assert errors.pop("torch's operator") < 1e-2  # in bfloat16
    assert len(errors) == 8
    assert all(error < 1e-5 for error in errors.values()), errors


def test_the_4_bit_kernels_give_the_golden_logits():
    errors = check("interpret_int4_checkpoints", interpret=True)
    assert len(errors) == 5
    assert all(error < 1e-3 for error in errors.values()), errors


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_4_bit_kernels_compile_at_real_widths(capability):
    result = check("compile_int4", capability)
    compiled = result["kernels"]
    assert {"_linear", "_multiply", "_rotate"} <= {name for name, _, _ in compiled}
    assert all(size > 0 and shared <= SHARED_MEMORY[capability] for _, size, shared in compiled)
    assert result["rows_for_torch"] == [8]


@pytest.mark.parametrize("capability", [pytest.param("80", marks=pytest.mark.slow), "90"])
def test_every_kernel_compiles_ahead_of_time(capability):
    compiled = check("compile_self_tests", capability)
    assert {name for name, _, _ in compiled} == KERNELS | (
        {"_quantize"} if capability == "90" else set()
    )
    assert all(size > 0 and shared <= SHARED_MEMORY[capability] for _, size, shared in compiled)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_a_step_at_real_widths_traces_without_a_read_and_in_calls_that_do_not_grow(capability):
    result = check("trace", capability)
    assert max(shared for _, _, shared in result["kernels"]) <= SHARED_MEMORY[capability]
    assert ("_linear" in [name for name, _, _ in result["kernels"]]) == (capability == "90")
    assert len(result["steps"]) == 4 + (capability == "90")
    calls = {name: step["2"]["calls"] for name, step in result["steps"].items()}
    assert calls["llada-8b with LoRA"] > calls["llada-8b"]
    for step in result["steps"].values():
        few, many = step["2"], step["12"]
        assert few["reads"] == many["reads"] == 0
        assert few["calls"] == many["calls"]
        assert many["choices"] == 6 * few["choices"] > 0
