"""4-bit checkpoints that the formats' own tools made, beside transformers' logits for them."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from denoised.worker.errors import LoadError
from denoised.worker.kernels.reference import int4, rowwise
from denoised.worker.models import weights as loading
from tests.support import cores, in_4_bits, oracles
from tests.support.folders import change_tensors
from tests.support.in_4_bits import CHECKPOINTS, FOLDER

SIZES = oracles.DECODER | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
WEIGHTS = "model.safetensors"
UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.decoder.layers.0.experts.1.up_proj"


def changed(name, folder, config=None, weights=None, tensors=None):
    """A copy of a checkpoint, with other settings or tensors. None removes a tensor."""
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    values = json.loads((folder / "config.json").read_text())
    values["quantization_config"]["config_groups"]["group_0"]["weights"] |= weights or {}
    values["quantization_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(values))
    change_tensors(folder, tensors or {})
    return folder


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_float32_gives_the_golden_logits(name, reference, monkeypatch):
    monkeypatch.setattr(rowwise, "_WIDENED_ROWS", 48)  # so that a table has several pieces
    core = cores.load(FOLDER / name, reference_kernels=reference)
    for got, wanted in in_4_bits.logit_pairs(core, name):
        assert (got - wanted).abs().max() < 1e-3


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_matrix_reads_as_its_own_tool_dequantizes_it(name, monkeypatch):
    read = {}

    def record(weights, module, *shape, real=loading.read_int4):
        read[module] = real(weights, module, *shape)
        return read[module]

    monkeypatch.setattr(loading, "read_int4", record)
    cores.load(FOLDER / name, reference_kernels=True)
    expected = load_file(FOLDER / name / "expected.safetensors")
    modules = [key for key in expected if key.startswith("dequantized.")]
    assert modules
    for key in modules:
        matrix, wanted = read[key[12:-7].replace("decoder.", "")], expected[key]
        torch.testing.assert_close(matrix.dequantize(), wanted, rtol=3e-7, atol=0)
        part = matrix.part(slice(3, 12), slice(32, 56))
        assert part.dequantize().equal(matrix.dequantize()[3:12, 32:56])


def test_a_fused_layer_may_be_partly_in_4_bits(tmp_path):
    name, module = "qwen3_int4_asymmetric", "model.layers.0.self_attn.k_proj"
    plain = load_file(FOLDER / name / "expected.safetensors")[f"dequantized.{module}.weight"]
    tensors = {f"{module}.weight_{end}": None for end in ("packed", "scale", "zero_point", "shape")}
    core = cores.load(changed(name, tmp_path, tensors=tensors | {f"{module}.weight": plain}))
    for got, wanted in in_4_bits.logit_pairs(core, name):
        assert (got - wanted).abs().max() < 1e-3


def test_the_head_may_be_in_4_bits_and_groups_may_differ_in_size(tmp_path):
    name, generator = "qwen3_int4_symmetric", torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 64), generator=generator, dtype=torch.uint8)
    scales = torch.rand(128, 4, generator=generator).bfloat16()
    packed = {
        "lm_head.weight": None,
        "lm_head.weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32),
        "lm_head.weight_scale": scales,
    }
    plain = {"lm_head.weight": (codes - 8.0) * scales.float().repeat_interleave(16, 1)}
    groups = {str(n): {"weights": {"num_bits": 4, "group_size": n}} for n in (16, 32, 64)}
    got, wanted = (
        cores.logits(
            cores.load(changed(name, tmp_path / str(n), {"config_groups": groups}, None, tensors)),
            *([5, 6, 7], [1, 2, 3]),
        )
        for n, tensors in enumerate((packed, plain))
    )
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3_int4_symmetric", {"weights": {"num_bits": 8}}, "num_bits to 8"),
        ("qwen3_int4_symmetric", {"weights": {"actorder": "group"}}, "actorder to 'group'"),
        ("qwen3_int4_symmetric", {"weights": {"group_size": 24}}, "a multiple of 16"),
        ("qwen3_int4_symmetric", {"weights": {"group_size": 16}}, "weight_scale has shape"),
        ("qwen3_int4_symmetric", {"weights": {"symmetric": False}}, "lacks.*weight_zero_point"),
        ("qwen3_int4_asymmetric", {"weights": {"symmetric": True}}, "zero_point.*nothing uses"),
        ("qwen3_int4_symmetric", {"config": {"transform_config": {"a": 1}}}, "transform_config"),
        ("qwen3_int4_symmetric", {"config": {"sparsity_config": {"a": 1}}}, "sparsity_config"),
        ("qwen3_int4_symmetric", {"config": {"format": "mixed-precision"}}, "mixed-precision"),
        ("qwen3_int4_symmetric", {"tensors": {f"{UP}.weight_g_idx": torch.ones(64)}}, "g_idx"),
        ("qwen3_int4_symmetric", {"tensors": {f"{UP}.weight_scale": None}}, "lacks.*weight_scale"),
        ("gemma_modelopt_nvfp4", {"config": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        (
            "gemma_modelopt_nvfp4",
            {"tensors": {f"{EXPERT}.pre_quant_scale": torch.ones(64)}},
            "pre_quant_scale",
        ),
        (
            "gemma_modelopt_nvfp4",
            {"tensors": {f"{EXPERT}.weight_scale": None, f"{EXPERT}.weight": torch.ones(96, 64)}},
            "matrices of model.layers.0.experts are not all stored in the same format",
        ),
    ],
)
def test_what_is_not_implemented_is_refused(name, change, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        cores.load(changed(name, tmp_path, **change), reference_kernels=True)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_4_bit_weights_gives_pefts_logits_on_the_dequantized_ones(tmp_path):
    base = oracles.saved(hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES)), tmp_path / "plain")
    stored = load_file(in_4_bits.store(tmp_path / "plain", tmp_path / "4", "int4") / WEIGHTS)
    for name, weight in base.named_parameters():
        if (words := stored.get(f"{name}_packed")) is not None:
            codes = (words[:, :, None] >> 4 * torch.arange(8) & 15).flatten(1)
            weight.data = (codes - 8) * stored[f"{name}_scale"].float().repeat_interleave(32, 1)
    ids = list(range(5, 14))
    plain = base(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    (peer := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "a")
    adapted = peer(torch.tensor([ids])).logits[0, -1].detach().log_softmax(0)
    assert abs(adapted.max() - plain.max()) > 0.01
    core = cores.load(tmp_path / "4", lora=[f"a={tmp_path / 'a'}"])
    params = {"temperature": 0, "max_tokens": 1, "logprobs": 0, "ignore_eos": True}
    outcomes = cores.run(core, [(ids, params | {"adapter_id": name}) for name in ("a", None)])
    for outcome, wanted in zip(outcomes, (adapted, plain), strict=True):
        assert outcome.tokens == [wanted.argmax()]
        assert outcome.scores[0].logprob == pytest.approx(float(wanted.max()), abs=1e-3)


@pytest.mark.slow
def test_a_worker_serves_nvfp4_with_no_flag(start_worker, client):
    folder, params = FOLDER / "gemma_modelopt_nvfp4", {"max_tokens": 16, "seed": 3}
    wanted = cores.run_one(cores.load(folder, dtype="auto"), [5, 6, 7], **params).tokens
    start_worker(model=str(folder))
    assert client.submit([5, 6, 7], **params).result(timeout=120).token_ids == wanted != []


def test_joined_matrices_keep_their_own_overall_scales():
    scheme, codes = int4.Int4Scheme("nvfp4", 16), torch.full((1, 8), 0xF2, dtype=torch.uint8)
    parts = [
        int4.Int4Tensor(scheme, codes, torch.ones(1, 1), row_scales=torch.tensor([overall]))
        for overall in (1.0, 1000.0)
    ]
    joined = int4.join(parts, torch.device("cpu")).dequantize()
    assert joined[:, :2].tolist() == [[1, -6], [1000, -6000]]
