"""FP8 checkpoints and `--quantize fp8`, through the plain kernels."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from denoised.worker.errors import LoadError
from denoised.worker.kernels import cpu, fp8
from denoised.worker.kernels.backend import Backend
from denoised.worker.models import load
from denoised.worker.models.recheck import recheck_kernels
from denoised.worker.options import EngineOptions
from tests.support import cores, golden, oracles

IDS = list(range(10, 40))
CAUSAL = list(range(1, 31))
WEIGHTS = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
}
# The config, the scale's name, and the rows and columns that share a scale.
FORMATS = {
    "rows": (COMPRESSED, "weight_scale", (1, 10_000)),
    "tensor": ({"quant_method": "fp8"}, "weight_scale", (10_000, 10_000)),
    "blocks": (
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        "weight_scale_inv",
        (32, 32),
    ),
}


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

    forms = {"fp8_linear": ("emulated", linear), "fp8_experts": ("emulated", experts)}
    monkeypatch.setattr(cpu, "forms", lambda: forms)
    return matrices


def store_in_fp8(folder, form):
    """Rewrite a checkpoint, and return the weights that it then stands for."""
    config, scale_name, (height, width) = FORMATS[form]
    tensors = load_file(folder / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        bands = [band.split(width, 1) for band in tensors[name].split(height)]
        scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in bands])
        rows, columns = (torch.arange(size) for size in tensors[name].shape)
        spread = scales[rows // height][:, columns // width]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[name.replace("weight", scale_name)] = (
            scales.squeeze() if form == "tensor" else scales
        )
        meant[name] = tensors[name].float() * spread
    save_file(tensors, folder / "model.safetensors")
    announce(folder, config)
    return meant


def announce(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def distance(logits, expected):
    return float((logits - expected).norm() / expected.norm())


@pytest.mark.parametrize("form", FORMATS)
def test_without_fp8_hardware_a_checkpoint_is_widened_exactly(tmp_path, form):
    model = oracles.causal("qwen3", tmp_path)
    model.load_state_dict(store_in_fp8(tmp_path, form))
    logits = cores.logits(cores.load(tmp_path), IDS, CAUSAL)
    assert (logits - model(torch.tensor([IDS])).logits[0]).abs().max() < 1e-3


@pytest.mark.parametrize("form", ["rows", "tensor"])
def test_with_it_the_stored_bytes_are_what_is_multiplied(tmp_path, form, held):
    model = oracles.saved(hf.Qwen3ForCausalLM(oracles.CAUSAL["qwen3"]()), tmp_path, scale=0.05)
    model.load_state_dict(store_in_fp8(tmp_path, form))
    logits = cores.logits(cores.load(tmp_path), IDS, CAUSAL)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert torch.equal(held[-1].values.view(torch.uint8), stored.view(torch.uint8))
    assert 0 < distance(logits, model(torch.tensor([IDS])).logits[0]) < 0.06


def test_quantizing_covers_the_experts_and_stays_near_the_model(tmp_path, held):
    model = oracles.gemma(tmp_path)
    core = cores.load(tmp_path, quantize="fp8")
    assert (4, 32, 32) in [tuple(matrix.values.shape) for matrix in held]
    params = {"max_tokens": 8, "max_denoising_steps": 1, "ignore_eos": True, "seed": 3}
    noise = core.runner.decider.draws.noise(3, range(30, 38), 0, 128)
    expected = model(input_ids=torch.tensor([IDS]), decoder_input_ids=torch.tensor([noise])).logits
    tokens = cores.run_one(core, IDS, **params).tokens
    best_three = expected[0].topk(3).indices.tolist()
    assert all(token in best for token, best in zip(tokens, best_three, strict=True))


def test_quantizing_is_refused_where_the_device_cannot_multiply_fp8():
    with pytest.raises(LoadError, match=r"compute capability 8\.9"):
        cores.load(**golden.options("sdar"), quantize="fp8")


def test_quantizing_is_refused_if_its_kernel_is_wrong_at_the_models_own_sizes(monkeypatch):
    def experts(gate_up, down, activation):
        wrong = fp8.Scaled(down.values, down.scales * (down.values.shape[2] != 12))
        return fp8.experts(gate_up, wrong, activation)

    backend = Backend(torch.device("cpu"), torch.float32)
    backend.adopt("fp8_linear", "tuned", fp8.linear)
    backend.adopt("fp8_experts", "tuned", experts)
    monkeypatch.setattr(load, "recheck_kernels", lambda _, *rest: recheck_kernels(backend, *rest))
    options = EngineOptions(model=str(golden.GOLDEN / "llada2"), mask_token_id=1, quantize="fp8")
    with pytest.raises(LoadError, match="failed its check: tuned is off by 1"):
        load.load_model(options, replace(backend, device=torch.device("cuda")))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        (COMPRESSED | {"format": "pack-quantized"}, "format"),
        (COMPRESSED | {"kv_cache_scheme": WEIGHTS}, "kv_cache_scheme"),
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
