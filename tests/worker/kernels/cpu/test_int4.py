"""The C kernels for 4-bit weights, and `--quantize int4`."""

import random
from dataclasses import replace

import gguf
import pytest
import torch
import transformers as hf
from gguf.quants import dequantize, quantize
from safetensors.torch import load_file

from benchmarks import quality
from denoised.worker.errors import LoadError
from denoised.worker.kernels.cpu import backends, instructions
from denoised.worker.kernels.reference import int4
from denoised.worker.kernels.reference.fp8 import FP8
from denoised.worker.kernels.reference.int4 import Int4Scheme, Int4Tensor
from denoised.worker.kernels.self_test import Inputs, Sizes, in_int4, relative_error
from tests.support import cores, golden, in_4_bits, oracles
from tests.support.folders import change_tensors
from tests.support.in_4_bits import CHECKPOINTS, FOLDER

pytestmark = pytest.mark.skipif(instructions.detect() is None, reason="needs x86 with AVX2")

CPU = torch.device("cpu")
SCHEMES = (*Sizes().int4_schemes, Int4Scheme("asymmetric", 48), Int4Scheme("symmetric", 128))
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: f"{s.kind}{s.group}")


def random_weight(scheme, *shape, dtype=torch.bfloat16):
    return in_int4(Inputs(CPU, torch.float32), scheme, dtype, torch.randn(shape) / shape[-1] ** 0.5)


def shapes():
    """Rows, inputs, outputs and threads, on each side of the sizes of tiles, blocks and bands."""
    draw = random.Random(0)
    yield from [(1, 8, 2, 3), (300, 704, 128, 2), (13, 2816, 64, 1)]
    for _ in range(6):
        yield draw.randint(1, 40), 8 * draw.randint(1, 150), 2 * draw.randint(1, 90), 3


@each_scheme
def test_linear_matches_float64_and_rounds_inputs_as_the_reference_does(kernels, scheme):
    for n, (rows, inputs, outputs, threads) in enumerate(shapes()):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[n % 3]
        weight = random_weight(scheme, outputs, inputs, dtype=dtype)
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        given = x if weight.balance is None else int4.rotate(x, weight.balance)
        exact = given.double() @ weight.dequantize().double().T + bias
        torch.set_num_threads(threads)
        got, rounded = (
            make(weight, bias)(x) for make in (kernels.int4_linear, kernels.w4a8_linear)
        )
        torch.set_num_threads(1)
        assert relative_error(got, exact) < 2e-6
        assert relative_error(rounded, exact) < 0.015
        assert relative_error(rounded, int4.w4a8_linear(weight, bias)(x)) < 5e-4  # ties may differ


@pytest.mark.parametrize(
    ("kind_of", "code", "zero", "value"),
    [
        ("symmetric", 0, None, -8),
        ("asymmetric", 15, 0, 15),
        ("asymmetric", 0, 15, -15),
        ("nvfp4", 7, None, 6),
        ("nvfp4", 15, None, -6),
    ],
)
def test_extreme_values_do_not_overflow_a_16_bit_sum(kernels, kind_of, code, zero, value):
    scheme = Int4Scheme(kind_of, 16 if kind_of == "nvfp4" else 64)
    codes, scales = torch.full((1, 32), 17 * code).byte(), torch.ones(1, 64 // scheme.group)
    weight = Int4Tensor(scheme, codes, scales, None if zero is None else (scales * zero).byte())
    got = kernels.w4a8_linear(weight, None)(torch.tensor([[1.0], [-1.0]]).expand(2, 64))
    assert got.flatten().tolist() == pytest.approx([64 * value, -64 * value])


def test_every_fp8_scale_is_read_exactly(kernels):
    scales = torch.tensor([n for n in range(256) if n % 128 != 127]).byte().view(FP8)[:, None]
    weight = Int4Tensor(Int4Scheme("nvfp4", 16), torch.full((254, 8), 2).byte(), scales)
    assert kernels.int4_linear(weight, None)(torch.eye(16)[:1])[0].equal(scales.float()[:, 0])


@pytest.mark.parametrize("operation", ["int4_experts", "w4a8_experts"])
@pytest.mark.parametrize("scheme", Sizes().int4_schemes, ids=lambda scheme: scheme.kind)
def test_a_row_of_the_experts_is_untouched_by_its_batch_even_by_nan(kernels, operation, scheme):
    gate_up, down = random_weight(scheme, 12, 2 * 72, 88), random_weight(scheme, 12, 88, 72)
    layer, x = getattr(kernels, operation)(gate_up, down, "gelu"), torch.randn(40, 88)
    x[38, 0], x[39, 87] = torch.inf, torch.nan
    shares, chosen = torch.randn(40, 12).softmax(1).topk(3)
    alone = torch.cat([layer(x[n, None], chosen[n, None], shares[n, None]) for n in range(38)])
    for threads in (2, 5):
        torch.set_num_threads(threads)
        together = layer(x, chosen, shares)
        assert together[:38].equal(alone) and not together[38:].isfinite().any()


def test_an_outlier_channel_costs_only_its_own_group_of_inputs(kernels):
    weight, x = random_weight(Int4Scheme("symmetric", 32), 64, 1024), torch.randn(16, 1024)
    weight.scales[:, 0] /= 300
    x[:, 5] *= 300
    assert relative_error(kernels.w4a8_linear(weight, None)(x), x @ weight.dequantize().T) < 0.01


def test_rounding_takes_fewer_bits_than_q4_0_and_loses_less(kernels):
    sizes = torch.randn(1024).exp()  # real models have small weights where inputs are large
    weight, x = torch.randn(512, 1024) * sizes, torch.randn(64, 1024) / sizes
    weight[:, 9] = weight[3] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = quantize(weight.numpy(), kind)
    their_error = relative_error(x @ torch.from_numpy(dequantize(theirs, kind)).T, x @ weight.T)
    for round_rows in (kernels.int4_round, int4.round_rows):
        ours = int4.quantize([weight[:100], weight[100:]], CPU, round_rows)
        assert sum(each.nbytes for each in (*ours.by_row.values(), ours.balance)) < theirs.nbytes
        assert relative_error(int4.linear(ours, None)(x), x @ weight.T) < their_error / 2


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_by_default_inputs_are_rounded_and_the_card_says_so(name):
    core = cores.load(FOLDER / name, dtype="auto")
    assert core.card.setup["quantize"] == "int8 inputs"
    assert core.card.kernels["int4_linear"].startswith("int8 inputs, c-")
    for got, wanted in in_4_bits.logit_pairs(core, name):
        assert 1e-4 < ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).median() < 0.1


def test_a_fused_layer_has_room_for_a_gate_that_is_not_in_4_bits(tmp_path):
    """Its packed input is four times as large as those of the layer's other matrices."""
    sizes = oracles.DECODER | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 16}
    oracles.saved(hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes)), tmp_path / "plain")
    plain = load_file(tmp_path / "plain" / "model.safetensors")
    folder = in_4_bits.store(tmp_path / "plain", tmp_path / "mixed", "int4")
    for name in (f"model.layers.0.mlp.{half}_proj.weight" for half in ("gate", "up")):
        change_tensors(folder, {name: plain[name], f"{name}_packed": None, f"{name}_scale": None})
    core, ids = cores.load(folder, dtype="auto"), list(range(5, 45))
    fused = cores.logits(core, ids, range(1, 41))
    core.executor.runner.model._layers[0].fused = None
    assert fused.equal(cores.logits(core, ids, range(1, 41)))


def test_a_kernel_that_fails_its_check_is_replaced_or_refused(monkeypatch):
    found = backends.list_backends()

    def break_kernels(*names):
        def wrong(weight, bias):
            return int4.linear(replace(weight, codes=weight.codes ^ 1), bias)

        broken = {name: replace(found[name], run=wrong) for name in names}
        monkeypatch.setattr(backends, "list_backends", lambda: found | broken)

    name = "qwen3_int4_symmetric"
    for names in (["w4a8_linear"], ["w4a8_linear", "int4_linear"]):
        break_kernels(*names)
        core = cores.load(FOLDER / name, dtype="float32", quantize="int8")
        assert not core.card.kernels.keys() & set(names)
        assert relative_error(*next(in_4_bits.logit_pairs(core, name))) < 0.03
    with pytest.raises(LoadError, match=r"int4 cannot be used.*is off by"):
        cores.load(**golden.options("llada"), quantize="int4")


def test_other_processors_are_refused(monkeypatch):
    monkeypatch.setattr(instructions, "detect", lambda: None)
    with pytest.raises(LoadError, match="int4 needs CUDA, or x86 with AVX2"):
        cores.load(**golden.options("llada"), quantize="int4")


def rounding_error(**options):
    """The median over the rows, since a near tie in a router can send one to another expert."""
    ids = list(range(5, 45))
    exact, rounded = (
        cores.logits(cores.load(**options | more), ids, [len(ids)] * len(ids))
        for more in ({"dtype": "float32"}, {"quantize": "int4"})
    )
    return ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median()


@pytest.mark.parametrize(("family", "dtype"), [("dream", "bfloat16"), ("llada2", "float32")])
def test_a_decoder_is_rounded_and_stays_close(family, dtype):
    assert 0.03 < rounding_error(**golden.options(family) | {"dtype": dtype}) < 0.5


def test_the_rest_of_a_4_bit_checkpoint_is_rounded_and_stays_close():
    assert 0.03 < rounding_error(model=FOLDER / "gemma_modelopt_nvfp4") < 0.5


def test_a_masked_lm_is_rounded_and_stays_close(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_attention_heads": 4}
    config = hf.BertConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    oracles.saved(hf.BertForMaskedLM(config), tmp_path)
    assert 0.03 < rounding_error(model=tmp_path, mask_token_id=4) < 0.5


@pytest.mark.slow
def test_rounded_inputs_keep_a_real_checkpoints_distribution_as_int8_does():
    (figures,) = quality.measure_stored(quality.MODELS[0], "nvfp4", ["auto"], passages=2).values()
    assert 0 < figures.kl < 0.02 and figures.agreement > 0.9
