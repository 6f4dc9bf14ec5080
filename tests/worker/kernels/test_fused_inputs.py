"""Layers that are handed FP8 inputs, and the fallback from a fused kernel to its parts."""

import pytest
import torch
from structlog.testing import capture_logs

from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import fp8, fused, rowwise
from tests.support import cores, oracles
from tests.worker.kernels.cuda import checkpoints
from tests.worker.kernels.cuda.test_fp8 import offer

FUSED = ("branch", "blend_norm", "fp8_branch", "fp8_blend_norm", "fp8_add_norm", "fp8_gate")
JOB = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True, "seed": 1}


def run(monkeypatch, folder, kernels):
    """A job's log probabilities in FP8, and how many inputs came quantized."""
    handed = []

    class Layer(fused.Fp8Linear):
        def __init__(self, weight, bias):
            self.weight, self.bias = weight, bias

        def __call__(self, x):
            handed.append(isinstance(x, fused.Fp8Input))
            rounded = x.rounded if handed[-1] else fp8.quantize(x)
            out = rounded.dequantize() @ self.weight.dequantize().T
            return out if self.bias is None else out + self.bias

    offer(monkeypatch, fp8_linear=Layer, fp8_experts=fp8.experts, **kernels)
    if (folder / "adapter_config.json").exists():
        options, job = {"lora": [f"a={folder}"]}, {"adapter_id": "a"}
    else:
        options, job = {}, {"max_denoising_steps": 1}
    outcome = cores.run_one(cores.load(folder, quantize="fp8", **options), [5, 6, 7], **JOB | job)
    return [score.logprob for score in outcome.scores], sum(handed)


@pytest.mark.parametrize("save", [checkpoints.with_adapter, oracles.gemma])
def test_fused_kernels_change_nothing_whether_they_pass_their_self_tests_or_not(
    tmp_path, monkeypatch, save
):
    def spoiled(operation):
        return lambda x, *rest: getattr(Kernels(), operation)(torch.roll(x, 1), *rest)

    save(tmp_path)
    wanted, _ = run(monkeypatch, tmp_path, {})
    got, handed = run(monkeypatch, tmp_path, {name: getattr(Kernels(), name) for name in FUSED})
    assert got == wanted and handed > 0
    with capture_logs() as logs:
        assert run(monkeypatch, tmp_path, {name: spoiled(name) for name in FUSED}) == (wanted, 0)
    assert {log["operation"] for log in logs if log["log_level"] == "warning"} == set(FUSED)


def test_a_layer_with_its_own_gate_does_not_use_a_gate_that_has_failed(tmp_path, monkeypatch):
    def only_silu(gate_up, activation):
        return rowwise.gate(gate_up, "silu")

    class Layer(rowwise.FusedGateLinear):
        gate = staticmethod(only_silu)

        def __init__(self, weight, bias):
            self.run = rowwise.linear(weight, bias)

        def __call__(self, x):
            return self.run(x)

        def gated(self, x, activation):
            return only_silu(self(x), activation)

    def scores(**kernels):
        offer(monkeypatch, **kernels)
        core = cores.load(tmp_path)
        return cores.run_one(core, [5, 6, 7], **JOB, max_denoising_steps=1).scores, core.card

    oracles.gemma(tmp_path)
    got, card = scores(linear=Layer, gate=only_silu)
    assert card.kernels == {"linear": "tuned"} and got == scores()[0]
