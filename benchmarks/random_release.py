"""A release's folder at full size, with seeded random weights and a made-up tokenizer."""

import json
import math
import zlib
from functools import partial

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.in_4_bits import dtype_of

# LLaDA-8B's own index sorts its tensors by kind, so that every layer lies in all six shards.
_LLADA_KINDS = "wte ln_f attn_out ff_out attn_norm ff_norm q_proj k_proj v_proj ff_proj up_proj"
_LLADA_SHARD_BYTES = 3e9
_SHARD_BYTES = 5e9  # the others are written layer by layer, in transformers' usual size
_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
POOL = 2**24  # random values. Each row is a window of them: drawing all would take minutes


def shard_layout(release):
    """The names in each shard."""
    names, limit = list(release.tensors), _SHARD_BYTES
    if release.family == "llada":
        names.sort(key=lambda name: _LLADA_KINDS.split().index(name.split(".")[-2]))
        limit = _LLADA_SHARD_BYTES
    shards, size = [[]], 0
    for name in names:
        size += (own := dtype_of(name, release.tensors).itemsize * math.prod(release.tensors[name]))
        if size > limit and shards[-1]:
            shards.append([])
            size = own
        shards[-1].append(name)
    return shards


def write(release, folder):
    """Returns the shards' paths. A folder that was written before is left as it is."""
    layout = shard_layout(release)
    files = [f"model-{n + 1:05}-of-{len(layout):05}.safetensors" for n in range(len(layout))]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        folder.mkdir(parents=True, exist_ok=True)
        pools = _pools()
        for file, names in zip(files, layout, strict=True):
            save_file(
                {name: _tensor(name, release.tensors, pools) for name in names}, folder / file
            )
        _write_settings(release, folder)
        homes = {name: file for file, names in zip(files, layout, strict=True) for name in names}
        index.write_text(json.dumps({"weight_map": homes}))
    return [folder / file for file in files]


def _pools():
    """Weights, NVFP4's codes, and the bytes of its scales from 0.5 to 1.5."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randint, size=(POOL,), generator=generator, dtype=torch.uint8)
    return {
        torch.bfloat16: (torch.randn(POOL, generator=generator) * 0.02).bfloat16(),
        torch.uint8: draw(0, 256),
        torch.float8_e4m3fn: draw(0x30, 0x3D),
    }


def _tensor(name, shapes, pools):
    shape, dtype = shapes[name], dtype_of(name, shapes)
    if not shape:  # NVFP4's overall scale, which makes its weights as large as the others
        return torch.tensor(0.007, dtype=dtype)
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=torch.bfloat16)
    return windows(pools[dtype], name, shape).view(dtype)


def windows(pool, name, shape):
    """A tensor whose rows are windows of `pool`, at places that its name decides."""
    generator, width = torch.Generator().manual_seed(zlib.crc32(name.encode())), shape[-1]
    starts = torch.randint(len(pool) - width, (math.prod(shape[:-1]),), generator=generator)
    return pool.unfold(0, width, 1).index_select(0, starts).view(shape)


def _write_settings(release, folder):
    size = release.config.get("text_config", release.config)["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(release.config))
    (folder / "generation_config.json").write_text(json.dumps(release.generation))
