"""`scripts/gpu-check`'s own code at tiny sizes, with the CPU standing in for the GPU."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import full_size, gpu_cases, gpu_check, shapes
from denoised.worker.engine import load, profile_run
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.platform import Platform, choose_platform
from denoised.worker.kernels.reference import attention, experts, fp8, int4
from tests.support import golden, kinds
from tests.worker.engine.test_static_path import Replayer

pytestmark = pytest.mark.slow

STAND_IN = "cpu:0"
SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
GEMMA_SIZES = {"head_dim": 8, "global_head_dim": 16, "num_key_value_heads": 2}
GEMMA_SIZES |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


def stand_in_platform(device, dtype, reference=False):
    """The reference kernels, taken for tuned ones that graphs can replay."""
    if device != STAND_IN:
        return choose_platform(device, dtype, reference)
    platform = Platform(torch.device("cpu"), getattr(torch, dtype))
    platform.try_backend("attend", KernelBackend("stand-in", attention.attend, graph_safe=True))
    platform.try_backend("experts", KernelBackend("stand-in", experts.experts, graph_safe=True))
    platform.try_backend("fp8_linear", KernelBackend("stand-in", fp8.linear))
    platform.try_backend("fp8_experts", KernelBackend("stand-in", fp8.experts))
    for name, run in {"int4_linear": int4.linear, "int4_experts": int4.experts}.items():
        platform.deferred[name] = KernelBackend("stand-in", run, graph_safe=True)
    return platform


class Cramped(Replayer):
    most_rows = None

    def forward(self, batch, arrays):
        if self.most_rows and batch.rows > self.most_rows:
            raise torch.OutOfMemoryError
        return super().forward(batch, arrays)


@pytest.fixture
def run(monkeypatch, tmp_path):
    @contextmanager
    def only_free(size):
        with real_only_free(size), monkeypatch.context() as patch:
            patch.setattr(Cramped, "most_rows", 1000)
            yield

    def main():
        try:
            gpu_check.main()
        except SystemExit as failure:
            return json.loads(out.read_text()), str(failure)
        return json.loads(out.read_text()), None

    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        synchronize=lambda: None,
        get_device_name=lambda: "stand-in",
        get_device_capability=lambda: (9, 0),
        mem_get_info=lambda: (401 << 20,) * 2,
    )
    out, real_only_free = tmp_path / "out.json", gpu_check.only_free
    replacements = {
        sys: {"argv": ["gpu-check", "--out", str(out)]},
        load: {"choose_platform": stand_in_platform, "CudaGraphRunner": Cramped},
        profile_run: {"_CPU_ROWS": 8192},
        full_size: {"measure": lambda release, _, flags, jobs: {release.family: flags}},
        gpu_cases: {"choose_platform": stand_in_platform},
        gpu_check: {
            "torch": SimpleNamespace(**vars(torch) | {"cuda": cuda}),
            "only_free": only_free,
            "run_part": lambda part, _, real=gpu_check.run_part: real(part, 0),
            "PROMPT_IDS": range(10, 100),
            "SQUARE": 64,
            "ONE_GPU_TWICE": "cpu",
        },
        shapes: {
            "DEVICE": STAND_IN,
            "LLADA_MASK": 127,
            "LLADA_8B": shapes.LLADA_8B | SIZES,
            "DIFFUSION_GEMMA": shapes.DIFFUSION_GEMMA | SIZES | GEMMA_SIZES,
            "llada_8b": lambda _=None, real=shapes.llada_8b: real(1),
            "diffusion_gemma": partial(shapes.diffusion_gemma, 2),
        },
    }
    for module, values in replacements.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    yield main
    kinds.core_of.cache_clear()


def test_every_part_runs_and_passes(run):
    report, failure = run()
    assert (failure, report["faults"]) == (None, [])
    assert report["golden"]["cases"] == sum(len(golden.cases(name)) for name in golden.MODELS)
    assert report["sampling"] == dict.fromkeys(kinds.KINDS, True)
    assert report["fp8"]["blocks of 128"]["logits_error"] > 0.01  # which widened weights are not
    assert report["two_ranks_gloo"]["families"] == len(golden.FAMILIES)
    assert len(report["int4"]) == 11
    assert report["full_size"] == {"llada": ["--device", STAND_IN]}
    assert report["memory"]["rows_when_short_of_memory"] <= 1000
    times = [
        value
        for name in ("llada_8b", "llada_8b_fp8_blocks", "diffusion_gemma")
        for key, value in report[name].items()
        if key.endswith("step_ms")
    ]
    assert len(times) == 8 and min(times) > 0


def test_a_part_that_fails_keeps_its_figures_and_the_others_still_run(run, monkeypatch):
    def failing():
        yield {"first": 1}
        raise RuntimeError("CUDA error: misaligned address")

    for module in (gpu_cases, gpu_check):
        for name in [
            name for name in vars(module) if name.endswith("_part") and name != "run_part"
        ]:
            monkeypatch.setattr(module, name, lambda *_: [{"ran": True}])
    monkeypatch.setattr(gpu_cases, "golden_part", failing)
    report, failure = run()
    assert (report["golden"], report["memory"]) == ({"first": 1}, {"ran": True})
    assert "golden: RuntimeError('CUDA error: misaligned address')" in failure


def test_the_script_needs_no_test_tools_and_says_when_there_is_no_gpu(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(pytest=None, peft=None, accelerate=None, hypothesis=None)"
    )
    for name, value in {"PYTHON": sys.executable, "PYTHONPATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = Path(__file__).parents[4] / "scripts" / "gpu-check"
    done = subprocess.run([script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("sees no CUDA device.\n")
