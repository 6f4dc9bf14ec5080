"""FP8 checkpoints and `--quantize fp8`, through the reference kernels."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from denoised.worker.errors import LoadError
from denoised.worker.kernels.cpu import backends
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.platform import Platform
from denoised.worker.kernels.reference import fp8
from denoised.worker.models import self_test, transformer
from denoised.worker.models.quantization import Quantization
from tests.support import cores, golden, oracles
from tests.worker.kernels.cuda import checkpoints
from tests.worker.kernels.cuda.checkpoints import (
    FORMATS,
    WEIGHTS,
    announce,
    compressed,
    store_in_fp8,
)

IDS = list(range(10, 40))
CAUSAL = list(range(1, 31))


def offer(monkeypatch, **kernels):
    """Make these the CPU's only tuned backends."""
    offered = {operation: KernelBackend("tuned", run) for operation, run in kernels.items()}
    monkeypatch.setattr(backends, "list_backends", lambda: offered)


@pytest.fixture
def held(monkeypatch):
    """Make the CPU count as a device with FP8, and collect the matrices that it is given."""
    matrices = []

    def linear(weight, bias):
        matrices.append(weight)
        return fp8.linear(weight, bias)

    def experts(gate_up, down, activation):
        matrices.extend([gate_up, down])
        return fp8.experts(gate_up, down, activation)

    offer(monkeypatch, fp8_linear=linear, fp8_experts=experts)
    return matrices


def distance(logits, expected):
    return float((logits - expected).norm() / expected.norm())


@pytest.mark.parametrize("scheme", FORMATS)
def test_without_fp8_hardware_a_checkpoint_is_dequantized_exactly(tmp_path, scheme):
    model = oracles.causal("qwen3", tmp_path)
    model.load_state_dict(store_in_fp8(tmp_path, scheme))
    logits = cores.logits(cores.load(tmp_path), IDS, CAUSAL)
    assert (logits - model(torch.tensor([IDS])).logits[0]).abs().max() < 1e-3


@pytest.mark.parametrize("scheme", FORMATS)
def test_with_it_the_stored_bytes_are_what_is_multiplied(tmp_path, scheme, held):
    model = oracles.saved(hf.Qwen3ForCausalLM(oracles.CAUSAL["qwen3"]()), tmp_path, scale=0.05)
    model.load_state_dict(store_in_fp8(tmp_path, scheme))
    logits = cores.logits(cores.load(tmp_path), IDS, CAUSAL)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert torch.equal(held[-1].values.view(torch.uint8), stored.view(torch.uint8))
    assert 0 < distance(logits, model(torch.tensor([IDS])).logits[0]) < 0.06


@pytest.mark.parametrize("scheme", ["blocks of 128", "oblong blocks"])
def test_blocks_keep_their_scales_where_fused_parts_and_experts_end_inside_one(
    tmp_path, monkeypatch, scheme, held
):
    checkpoints.mixture(tmp_path)
    peer = checkpoints.widened_peer(tmp_path, store_in_fp8(tmp_path, scheme))
    core = cores.load(tmp_path)
    assert all(matrix.block for matrix in held[-8:])  # which are all of the layers' matrices
    # With the inputs left unrounded, nothing else may differ.
    monkeypatch.setattr(fp8, "quantize", lambda x: fp8.Fp8Tensor(x, torch.ones(1)))
    assert distance(cores.logits(core, IDS, CAUSAL), peer(torch.tensor([IDS])).logits[0]) < 1e-5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_block_scales_mean_what_they_do_to_transformers(tmp_path, held):
    """Its own loader dequantizes the checkpoint here, which needs whole blocks."""
    checkpoints.mixture(tmp_path, hidden=64, width=96)
    store_in_fp8(tmp_path, "blocks")
    peer = hf.Qwen3MoeForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=hf.FineGrainedFP8Config(dequantize=True)
    )
    cores.load(tmp_path)
    assert torch.equal(held[-2].dequantize(), peer.model.layers[1].mlp.experts.gate_up_proj)
    assert torch.equal(held[-1].dequantize(), peer.model.layers[1].mlp.experts.down_proj)


def test_quantizing_rounds_blocks_again_by_output(tmp_path, held):
    checkpoints.mixture(tmp_path)
    meant = store_in_fp8(tmp_path, "blocks of 128")
    cores.load(tmp_path, quantize="fp8")
    assert {matrix.block for matrix in held} == {None}
    wanted = meant["model.layers.1.mlp.experts.0.down_proj.weight"]
    assert 0 < distance(held[-1].dequantize()[0], wanted) < 0.04


@pytest.mark.parametrize("operation", ["fp8_linear", "fp8_experts"])
def test_blocks_are_dequantized_with_a_warning_if_a_kernel_mistakes_their_scales(
    tmp_path, monkeypatch, operation
):
    def mistaken(weight, *rest):
        return getattr(fp8, operation[4:])(replace(weight, scales=weight.scales.flip(-1)), *rest)

    checkpoints.mixture(tmp_path)
    peer = checkpoints.widened_peer(tmp_path, store_in_fp8(tmp_path, "blocks of 128"))
    kernels = {"fp8_linear": fp8.linear, "fp8_experts": fp8.experts, operation: mistaken}
    offer(monkeypatch, **kernels)
    monkeypatch.setattr(self_test, "DEVICE", "cpu")
    with capture_logs() as logs:
        core = cores.load(tmp_path)
    assert [log["operation"] for log in logs if log["log_level"] == "warning"] == [operation]
    assert distance(cores.logits(core, IDS, CAUSAL), peer(torch.tensor([IDS])).logits[0]) < 1e-5


def test_quantizing_covers_the_experts_and_stays_near_the_model(tmp_path, held):
    model = oracles.gemma(tmp_path)
    core = cores.load(tmp_path, quantize="fp8")
    assert (4, 32, 32) in [tuple(matrix.values.shape) for matrix in held]
    params = {"max_tokens": 8, "max_denoising_steps": 1, "ignore_eos": True, "seed": 3}
    noise = core.executor.runner.sampler.draws.noise(3, range(30, 38), 0, 128)
    expected = model(input_ids=torch.tensor([IDS]), decoder_input_ids=torch.tensor([noise])).logits
    tokens = cores.run_one(core, IDS, **params).tokens
    best_three = expected[0].topk(3).indices.tolist()
    assert all(token in best for token, best in zip(tokens, best_three, strict=True))


def with_vocabulary(folder, size, tied=False):
    config = oracles.CAUSAL["qwen3"]()
    config.tie_word_embeddings, config.vocab_size = tied, size
    return oracles.saved(hf.Qwen3ForCausalLM(config), folder)


@pytest.mark.parametrize("tied", [True, False])
def test_only_its_own_flag_rounds_the_head_and_none_rounds_the_embedding(tmp_path, held, tied):
    peer, setups = with_vocabulary(tmp_path, 160, tied), set()
    x = torch.randn(9, peer.config.hidden_size, generator=torch.Generator().manual_seed(0))
    for quantize, fp8_head in [("fp8", False), ("fp8", True), ("none", True)]:
        core = cores.load(tmp_path, quantize=quantize, fp8_head=fp8_head)
        model = core.executor.runner.model
        error = distance(model.head(x, None), peer.lm_head(x).detach())
        assert 0.01 < error < 0.05 if fp8_head else error < 1e-5
        assert torch.equal(model._embedding, peer.model.embed_tokens.weight)
        setups.add(core.card.setup_hash)
    assert len(setups) == 3  # so a batch does not mix them


@pytest.mark.parametrize("factor", [2, torch.nan])
def test_a_head_that_is_wrong_in_fp8_is_refused(tmp_path, monkeypatch, factor):
    def linear(weight, bias):
        wrong = replace(weight, scales=weight.scales * factor)
        return fp8.linear(wrong if len(weight.values) == 160 else weight, bias)

    with_vocabulary(tmp_path, 160)
    offer(monkeypatch, fp8_linear=linear, fp8_experts=fp8.experts)
    with pytest.raises(LoadError, match="--fp8-head cannot be used, as its logits are off by"):
        cores.load(tmp_path, fp8_head=True)


def test_an_fp8_head_is_refused_wherever_it_cannot_apply(tmp_path, monkeypatch):
    def refusal(folder, **options):
        with pytest.raises(LoadError, match="--fp8-head") as raised:
            cores.load(folder, fp8_head=True, **options)
        return str(raised.value)

    with_vocabulary(tmp_path, 150)
    assert "compute capability 8.9" in refusal(tmp_path)
    offer(monkeypatch, fp8_linear=fp8.linear, fp8_experts=fp8.experts)
    assert "leave out --reference-kernels" in refusal(tmp_path, reference_kernels=True)
    assert "multiples of 16, and this model's is 150 by" in refusal(tmp_path)
    monkeypatch.setattr(transformer, "is_int4", lambda _, module: module == "lm_head")
    assert "stored in 4 bits" in refusal(tmp_path)
    hf.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    assert "masked LMs" in refusal(tmp_path / "bert")


def test_an_fp8_head_is_refused_where_torch_mishandles_a_scale_for_each_row():
    platform = Platform(torch.device("cpu"), torch.float32, row_fp8_fault="Install torch 2.12")
    platform.try_backend("fp8_linear", KernelBackend("tuned", fp8.linear))
    platform.try_backend("fp8_experts", KernelBackend("tuned", fp8.experts))
    in_blocks = Quantization(stored=True, block=(128, 128))
    assert in_blocks.for_platform(platform).native
    with pytest.raises(LoadError, match="Install torch"):
        replace(in_blocks, fp8_head=True).for_platform(platform)


def test_quantizing_is_refused_where_the_device_cannot_multiply_fp8():
    with pytest.raises(LoadError, match=r"compute capability 8\.9"):
        cores.load(**golden.options("sdar"), quantize="fp8")


def test_quantizing_is_refused_if_its_kernel_is_wrong_at_the_models_own_sizes(monkeypatch):
    def experts(gate_up, down, activation):
        wrong = fp8.Fp8Tensor(down.values, down.scales * (down.values.shape[2] != 12))
        return fp8.experts(gate_up, wrong, activation)

    offer(monkeypatch, fp8_linear=fp8.linear, fp8_experts=experts)
    monkeypatch.setattr(self_test, "DEVICE", "cpu")
    with pytest.raises(LoadError, match="failed its check: tuned is off by 1"):
        cores.load(**golden.options("llada2"), quantize="fp8")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        (compressed() | {"format": "int-quantized"}, "format"),
        (compressed() | {"kv_cache_scheme": WEIGHTS}, "kv_cache_scheme"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, r"blocks of \[128, 0\]"),
        ({"quant_method": "fp8", "weight_block_size": "128"}, "blocks of '128'"),
        (None, "float8"),
    ],
)
def test_other_quantized_checkpoints_are_refused_by_name(tmp_path, config, named):
    oracles.causal("llama", tmp_path)
    store_in_fp8(tmp_path, "rows")
    announce(tmp_path, config)
    with pytest.raises(LoadError, match=named):
        cores.load(tmp_path)


def test_diffusion_gemma_loads_with_its_experts_stored_one_by_one(tmp_path, held):
    """As its released FP8 checkpoint has them."""
    oracles.gemma(tmp_path)
    job = {"max_tokens": 16, "max_denoising_steps": 2, "ignore_eos": True, "seed": 3}
    quantized_here = cores.run_one(cores.load(tmp_path, quantize="fp8"), IDS, **job).tokens
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        owner, kind = name.rsplit(".", 1)
        for expert, matrix in enumerate(tensors.pop(name)):
            halves = kind.split("_")[:-1]
            for half, part in zip(halves, matrix.chunk(len(halves)), strict=True):
                tensors[f"{owner}.{expert}.{half}_proj.weight"] = part.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    store_in_fp8(tmp_path, "rows")
    held.clear()
    assert cores.run_one(cores.load(tmp_path), IDS, **job).tokens == quantized_here
    assert (4, 32, 16) in [tuple(matrix.values.shape) for matrix in held]
