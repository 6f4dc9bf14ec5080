"""`--quantize int8`: outlier channels, saturation, and whole models."""

import pytest
import torch
import transformers as hf

from benchmarks import quality
from denoised.worker.errors import LoadError
from denoised.worker.kernels.cpu import backends, instructions
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.platform import Platform
from denoised.worker.kernels.reference import int8
from denoised.worker.kernels.self_test import relative_error
from tests.support import cores, golden, oracles

pytestmark = pytest.mark.skipif(instructions.detect() is None, reason="needs x86 with AVX2")


def test_outlier_channels_do_not_drown_the_others(kernels):
    x, weight = torch.randn(64, 1024), torch.randn(256, 1024)
    x[:, [5, 600]] *= 300
    weight[:, [5, 600]] /= 300
    exact, steps = x @ weight.T, x.abs().amax(1, keepdim=True) / 127
    assert relative_error((x / steps).round() * steps @ weight.T, exact) > 0.5  # with no remedy
    assert relative_error(kernels.int8_linear(weight, None)(x), exact) < 0.025


@pytest.mark.parametrize("channels", [[0], [0, 2], [1, 4, 7], range(0, 256, 8)])
def test_extreme_values_do_not_overflow(kernels, channels):
    """A few channels are rotated into a few large values, which line up on both sides."""
    weight = torch.zeros(2, 256)
    weight[:, list(channels)] = torch.tensor([[1.0], [-1.0]])
    assert relative_error(kernels.int8_linear(weight, None)(weight), weight @ weight.T) < 0.02


def test_no_input_can_overflow_a_16_bit_sum(kind):
    if kind.vnni:
        pytest.skip("its sums have 32 bits")
    values = int8.quantize(torch.randn(512, 1024)).values.long().view(-1, 8)
    runs = torch.cat([values[:, [0, 1, 4, 5]], values[:, [2, 3, 6, 7]]])
    largest = max(runs.clamp(min=0).sum(1).max(), -runs.clamp(max=0).sum(1).min())
    assert 0.98 * 2**15 < largest * 2 * int8.levels() < 2**15


def test_a_kernel_that_saturates_is_refused(kind, monkeypatch):
    if kind.vnni:
        pytest.skip("its sums have 32 bits")
    monkeypatch.setattr(int8, "run_limit", lambda: 4 * 127)
    with pytest.raises(LoadError, match=f"int8 cannot be used.*c-{kind.name} is off by"):
        cores.load(**golden.options("llada"), quantize="int8")


def test_the_backends_that_need_no_compiler():
    platform = Platform(torch.device("cpu"), torch.float32)
    platform.try_backend("int8_linear", KernelBackend("onednn", backends.int8_linear))
    platform.try_backend("int8_experts", KernelBackend("onednn", backends.int8_experts))
    assert platform.tuned("int8_linear", "int8_experts")


def test_other_processors_are_refused(monkeypatch):
    monkeypatch.setattr(instructions, "detect", lambda: None)
    with pytest.raises(LoadError, match="int8 needs --device cpu, on x86 with AVX2"):
        cores.load(**golden.options("llada"), quantize="int8")


def rounding_error(**options):
    """The median over the rows, since a near tie in a router can send one to another expert."""
    ids = list(range(5, 45))
    exact, rounded = (
        cores.logits(cores.load(**options | more), ids, [len(ids)] * len(ids))
        for more in ({"dtype": "float32"}, {"quantize": "int8"})
    )
    return ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llada", "float32"), ("dream", "bfloat16"), ("sdar_moe", "float32"), ("llada2", "bfloat16")],
)
def test_a_decoder_is_rounded_and_stays_close(family, dtype):
    assert 1e-3 < rounding_error(**golden.options(family) | {"dtype": dtype}) < 0.1


def test_a_masked_lm_is_rounded_and_stays_close(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = hf.BertConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    oracles.saved(hf.BertForMaskedLM(config), tmp_path)
    assert 1e-3 < rounding_error(model=tmp_path, mask_token_id=4) < 0.1


def test_a_masked_lm_that_cannot_be_rounded_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "embedding_size": 16, "intra_bottleneck_size": 16}
    config = hf.MobileBertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    oracles.saved(hf.MobileBertForMaskedLM(config), tmp_path)
    with pytest.raises(LoadError, match="quantize does not apply to MobileBertForMaskedLM"):
        cores.load(tmp_path, mask_token_id=4, quantize="int8")


@pytest.mark.slow
@pytest.mark.parametrize("model", quality.MODELS)
def test_real_weights_keep_their_distribution(model):
    """KL is the rise in log perplexity on the model's own text, with none of a sample's noise."""
    (figures,) = quality.measure(model, ["int8"], passages=2).values()
    assert figures.kl < 0.02 and figures.agreement > 0.9
