"""The golden 4-bit checkpoints, and a release's tensors as nvidia lays them out in NVFP4."""

from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file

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
