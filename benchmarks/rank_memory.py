"""The layers' weights in each of N ranks, as a multiple of 1/N of them. Linux.

    python -m benchmarks.rank_memory              # real ranks on the CPU, with random weights
    python -m benchmarks.rank_memory --meta       # releases at full size, on simulated cards

On the CPU, the figure is the rise in each rank's resident set, mapped file pages included, from
before the load to its end and to its peak. Rank 0's embedding and head are subtracted.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.resident import resident_bytes
from denoised.runtime.logs import configure_logging
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from denoised.worker.engine.ranks.leader import Leader
from tests.support import released

TARGET = 1.15
# A release, its ranks, and the GiB that CUDA reports for each card: 80, 40 and 24 GB.
ON_META = [
    ("inclusionAI/LLaDA2.0-flash", 4, 79),
    ("inclusionAI/LLaDA2.0-flash", 8, 39),
    ("inclusionAI/LLaDA2.0-mini", 2, 22),
    ("google/diffusiongemma-26B-A4B-it", 4, 22),
]
VOCABULARY, HIDDEN, HEADS, KEY_HEADS, HEAD_SIZE = 1024, 1024, 8, 4, 128
KINDS = {
    "dense": ("SDARForCausalLM", released.mlp(HIDDEN, 3072)),
    "experts": ("SDARMoeForCausalLM", released.experts(HIDDEN, 256, 16)),
}


def save(kind, folder, layers):
    """Write a checkpoint in bfloat16. Returns the bytes of its layers."""
    architecture, feed = KINDS[kind]
    attend = released.attention(HIDDEN, HEADS * HEAD_SIZE, KEY_HEADS * HEAD_SIZE, norm=HEAD_SIZE)
    shapes = released.decoder(VOCABULARY, HIDDEN, layers, attend, feed)
    config = released.sizes(architecture, VOCABULARY, HIDDEN, layers, HEADS, KEY_HEADS, 64, 1e6)
    config |= {"head_dim": HEAD_SIZE, "intermediate_size": 3072}
    config |= {"mask_token_id": 4, "block_size": 4}
    if kind == "experts":
        config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    values = torch.randn(3072 * HIDDEN).mul(0.02).bfloat16()
    tensors = {
        name: values[: math.prod(shape)].view(shape).clone() for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return sum(tensor.nbytes for name, tensor in tensors.items() if ".layers." in name)


def on_cpu(warm_up, folder, size):
    """Each rank's rise after the load and at its peak. A small load first brings in the code."""
    options = {"device": "cpu", "dtype": "float32", "tensor_parallel": size, "kv_tokens": 16}
    leader = Leader(small := EngineOptions(model=str(warm_up), **options))
    try:
        load_core(small, leader=leader)
        pids = ["self", *(follower.process.pid for follower in leader.followers)]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = [resident_bytes(pid, "VmRSS") for pid in pids]
        before[0] += 2 * 2 * VOCABULARY * HIDDEN
        core = load_core(EngineOptions(model=str(folder), **options), leader=leader)
        assert core.card.kernels["linear"].startswith("c-"), "only these keep bfloat16 as stored"
        return [
            [resident_bytes(pid, field) - start for field in ("VmRSS", "VmHWM")]
            for pid, start in zip(pids, before, strict=True)
        ]
    finally:
        leader.stop()


def report(label, total, ranks, more=""):
    live, peak = (max(column) * len(ranks) / total for column in zip(*ranks, strict=True))
    print(f"| {label} | {len(ranks)} | {total / 1e9:.2f} | {live:.3f} | {peak:.3f} | {more} |")
    return peak <= TARGET


def main():
    parser = argparse.ArgumentParser(description="The layers' weights in each of N ranks.")
    parser.add_argument("--meta", action="store_true")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    arguments, met = parser.parse_args(), []
    configure_logging("error")
    print("| Model | Ranks | Layers, GB | Loaded | Peak | Card |\n|---|---|---|---|---|---|")
    if arguments.meta:
        from tests.worker.ranks.on_meta import bfloat16_bytes, load_ranks

        for name, size, gib in ON_META:
            release = next(each for each in released.RELEASES if name in each.names)
            core, ranks = load_ranks(name, release, size, gib, range(1, size))
            card = f"{gib} GiB, with a context of {core.card.context_length:,}"
            total = bfloat16_bytes(release, tables=False)
            met.append(report(name, total, [(held.live, held.peak) for held in ranks], card))
        return 0 if all(met) else 1
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as temporary:
            small, large = Path(temporary, "small"), Path(temporary, "large")
            save(kind, small, 1)
            total = save(kind, large, arguments.layers)
            met += [report(kind, total, on_cpu(small, large, size)) for size in arguments.ranks]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
