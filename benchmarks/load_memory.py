"""Peak memory while a model loads, as a multiple of its weights. Linux, on the CPU.

    python -m benchmarks.load_memory                  # checkpoints with random weights
    python -m benchmarks.load_memory --model NAME     # a folder or a hub name

Each load runs in a fresh process. The figure is the rise in its resident set, mapped file pages
included, from after the imports to the peak, over the weights' size in the type that is served.
"""

import argparse
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from benchmarks.resident import resident_bytes
from denoised.runtime.logs import configure_logging
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from denoised.worker.models.checkpoint import Folder, Shards

TARGET = 1.3
DECODER: dict[str, Any] = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
EXPERTS: dict[str, Any] = {
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
# Kind -> its config, and the architecture that it is saved as.
KINDS: dict[str, tuple[Any, str]] = {
    "dense": (hf.Qwen3Config(**DECODER), "SDARForCausalLM"),
    "tied": (hf.Qwen3Config(**DECODER, tie_word_embeddings=True), "A2DQwen3LMHeadModel"),
    "tied, large table": (
        hf.Qwen3Config(**DECODER | {"vocab_size": 96_000}, tie_word_embeddings=True),
        "A2DQwen3LMHeadModel",
    ),
    "experts": (hf.Qwen3MoeConfig(**DECODER, **EXPERTS), "SDARMoeForCausalLM"),
    "masked LM": (hf.ModernBertConfig(), "ModernBertForMaskedLM"),
}


def save(kind: str, folder: str, stored: torch.dtype) -> None:
    config, architecture = KINDS[kind]
    builder: Any = hf.AutoModelForMaskedLM if kind == "masked LM" else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = builder.from_config(config, dtype=stored)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.detach().fill_(0.01)
    hf.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="200MB")
    config.update({"architectures": [architecture], "mask_token_id": 4, "block_size": 4})
    config.save_pretrained(folder)
    (Path(folder) / "README.md").write_text("# mdlm")  # which of the two A2D families


def measure(model: str, dtype: str) -> tuple[int, int]:
    """The size of the weights, and the rise to the peak."""
    configure_logging("error")
    assert hf.ModernBertForMaskedLM  # a lazy import, which is code and not weights
    shapes = Shards(Folder(model, None).shards()).shapes
    size = sum(map(math.prod, shapes.values())) * getattr(torch, dtype).itemsize
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("self", "VmRSS")
    load_core(EngineOptions.model_validate({"model": model, "device": "cpu", "dtype": dtype}))
    return size, resident_bytes("self", "VmHWM") - before


def report(label: str, model: str, dtype: str) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        size, peak = fresh.submit(measure, model, dtype).result()
    print(f"| {label} | {dtype} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} |")
    return peak < TARGET * size


def main() -> int:
    parser = argparse.ArgumentParser(description="Peak memory while a model loads.")
    parser.add_argument("--model")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--stored", choices=["float32", "bfloat16"], default="bfloat16")
    arguments = parser.parse_args()
    print("| Model | Type | Weights, MB | Peak, MB | Ratio |\n|---|---|---|---|---|")
    if arguments.model:
        return 0 if report(arguments.model, arguments.model, arguments.dtype) else 1
    met = []
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            save(kind, folder, getattr(torch, arguments.stored))
            met.append(report(kind, folder, arguments.dtype))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
