"""4-bit checkpoints: the golden ones, any model rounded plainly, and a release's layout."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch
from denoised.worker.kernels.batch import PAGE, Segment
from tests.support import cores, golden
from tests.support.released import mlp, numbered

FOLDER = golden.GOLDEN / "int4"
CHECKPOINTS = sorted(path.name for path in FOLDER.iterdir())
MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}},
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
}
COMPRESSED_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}},
}
_IN_A_LAYER = re.compile(r"\.\d+\.(.*_proj|attn_out|ff_out)\.weight$")


def logit_pairs(core, name):
    """Our logits and transformers', for each of a golden checkpoint's inputs."""
    expected = load_file(FOLDER / name / "expected.safetensors")
    for n in (0, 1):
        ids = expected[f"input_ids_{n}"].tolist()
        if (canvas := expected.get(f"decoder_input_ids_{n}")) is None:
            got = cores.logits(core, ids, range(1, len(ids) + 1))
        else:
            earlier = expected.get(f"self_conditioning_logits_{n}")
            got = _canvas_logits(core, ids, canvas.tolist(), earlier)
        yield got, expected[f"logits_{n}"]


@torch.inference_mode()
def _canvas_logits(core, prompt, canvas, earlier):
    runner, start, count = core.executor.runner, len(prompt), len(prompt + canvas)
    positions = np.arange(count)
    decodes = positions >= start
    columns = {"tokens": prompt + canvas, "positions": positions, "slots": positions + PAGE}
    columns |= {"ends": np.where(decodes, count, positions + 1), "roles": decodes}
    columns["anchors"] = np.minimum(positions, start)
    if earlier is not None:
        weights = earlier.softmax(1).to(runner.device, getattr(torch, core.card.dtype))
        runner.model.conditioning.remember(weights, 1 + torch.arange(len(canvas)).to(runner.device))
        columns["memories"] = (1 + positions - start) * decodes
    per_row = np.array([columns.get(name, positions * 0) for name in ROW_FIELDS])
    segment = Segment(slice(0, count), count, 0, "mixed", whole=True)
    batch = ForwardBatch(per_row, 1 + np.arange(-(-count // PAGE)), [segment], store=True)
    logits = runner.forward(batch, {"rows": positions[start:]})[0].float().cpu()
    return 30 * (logits / 30).tanh()


def store(source, folder, kind):
    """Copy a decoder's checkpoint, with its layers in modelopt's "nvfp4" or in "int4"."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.*", "config.json"))
    tensors, pack = load_file(source / "model.safetensors"), {"nvfp4": _nvfp4, "int4": _int4}[kind]
    for name in [name for name in tensors if _IN_A_LAYER.search(name)]:
        packed = pack(tensors.pop(name).float())
        tensors |= {name + ending: tensor for ending, tensor in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = MODELOPT if kind == "nvfp4" else COMPRESSED_INT4
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    sizes = groups.abs()
    overall = sizes.max() / 6 / 448
    scales = (sizes.amax(2) / 6 / overall).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    sizes /= scales.float()[..., None] * overall
    codes = (groups < 0).byte() << 3
    for midpoint in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5):
        codes += sizes > midpoint
    return {"": _in_pairs(codes), "_scale": scales, "_scale_2": overall}


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 7.5).clamp(min=1e-20).bfloat16()
    codes = (groups / scales[..., None]).round().clamp(-8, 7).add(8).byte()
    return {"_packed": _in_pairs(codes).view(torch.int32), "_scale": scales}


def _in_pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(1)


def as_nvidia(release):
    """Each expert is stored apart, in 4 bits. Everything else stays in bfloat16."""
    tensors = {}
    for name, shape in release.tensors.items():
        if name.endswith("experts.down_proj"):
            experts = numbered(name.rpartition(".")[0], [mlp(*shape[1:])] * shape[0])
            for weight, (rows, inputs) in experts.items():
                tensors[weight] = (rows, inputs // 2)
                tensors[f"{weight}_scale"] = (rows, inputs // 16)
                tensors[f"{weight}_scale_2"] = tensors[weight.replace("weight", "input_scale")] = ()
        elif not name.endswith("experts.gate_up_proj"):
            tensors[name] = shape
    config = release.config | {"quantization_config": MODELOPT}
    return replace(release, tensors=tensors, config=config)


def dtype_of(name, shapes):
    """The type of a tensor in a checkpoint that is in NVFP4, FP8 or bfloat16."""
    if f"{name}_scale_2" in shapes:
        return torch.uint8
    if f"{name}_2" in shapes or f"{name}_scale" in shapes:
        return torch.float8_e4m3fn
    return torch.float32 if name.endswith(("_scale_2", ".input_scale")) else torch.bfloat16
