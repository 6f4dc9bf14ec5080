"""The parts of `scripts/gpu-check` at tiny sizes, with the CPU standing in for the GPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import shapes
from benchmarks.gpu_check import parts, rehearsal, speed, tiny, widths
from denoised.worker.engine import load
from denoised.worker.kernels.interface import KernelBackend, Kernels
from denoised.worker.kernels.reference import attention
from tests.support import golden, kinds

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[4] / "scripts" / "gpu-check"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda *flags: subprocess.run(
        [SCRIPT, *flags], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.timeout(1500)  # it shares the cores with other long tests
def test_every_part_passes_and_every_target_has_a_figure(script, tmp_path):
    done = script("--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    figures = {name: r["figures"] for name, r in report["parts"].items() if "figures" in r}
    assert [*figures] == [part.name for part in parts.PARTS if "nccl" not in part.name]
    assert {row["verdict"] for row in report["targets"]} == {"void: a rehearsal"}
    for family in golden.MODELS:
        assert figures[f"golden/{family}"]["cases"] == len(golden.cases(family))
    controlled = {key for name in figures if "controls" in name for key in figures[name]}
    assert controlled == {f"{kind} differs" for kind in kinds.KINDS}
    assert figures["fp8"]["blocks of 128 logits error"] > 0.01  # which widened weights are not
    assert figures["steps/llada_8b"]["profile"]["rows"] == 32


@pytest.mark.parametrize(
    ("work", "arguments", "fault"),
    [
        (tiny.family, ["sdar"], "wrong cases"),
        (tiny.family, ["sdar"], "bfloat16 logits error"),
        (tiny.controls, [0], "full differs"),
        (tiny.lora, [], "mixed differs"),
        (tiny.images, [], "first: logprob error"),
        (tiny.int4, [], "gemma_ct_int4 float32 logits error"),
        (tiny.fp8, [], "rows logits error"),
        (widths.check, ["sdar_8b"], "13 rows: logits error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_kernel_that_passed_its_self_test_is_found(work, arguments, fault, monkeypatch):
    def choose(device, dtype, reference=False):
        platform = right(device, dtype, reference)
        if device == rehearsal.STAND_IN and not reference:
            wrong = KernelBackend(
                "wrong", lambda *a, **k: -attention.attend(*a, **k), graph_safe=True
            )
            platform.kernels = Kernels.from_backends({**platform.kernels.tuned, "attend": wrong})
        return platform

    rehearsal.install(monkeypatch.setattr)
    monkeypatch.setattr(kinds, "core_of", kinds.core_of.__wrapped__)
    right = load.choose_platform
    monkeypatch.setattr(load, "choose_platform", choose)
    faults = (line for figures in work(*arguments) for line in figures.get("faults", []))
    assert any(line.startswith(fault) for line in faults)


@pytest.mark.parametrize("build", [shapes.llada_8b, shapes.sdar_8b])
def test_the_costs_of_a_step_are_those_that_torch_counts_in_transformers(build):
    shape, rows = build(2), 8
    peer, costs = shape._empty_peer(), speed.DenseCosts(shape)
    peer.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        peer(
            torch.zeros(1, rows, dtype=torch.long, device="meta"),
            torch.zeros(1, 1, rows, rows, device="meta"),
        )
    flop = costs.flop(SimpleNamespace(rows=rows, logit_rows=rows, reach=rows))
    assert flop == pytest.approx(counter.get_total_flops(), rel=1e-6)
    matrices = [
        p.numel() for name, p in peer.named_parameters() if "embed" not in name and p.ndim > 1
    ]
    assert costs.layers + costs.head == sum(matrices)


def test_the_script_needs_no_test_tools_and_says_when_there_is_no_gpu(
    script, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(pytest=None, peft=None, accelerate=None, hypothesis=None)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = script()
    assert done.returncode == 1 and done.stderr.endswith("sees no CUDA device.\n")
    modules = ", ".join({part.work.partition(":")[0] for part in parts.PARTS})
    subprocess.run([sys.executable, "-c", f"import {modules}"], cwd=SCRIPT.parents[1], check=True)
