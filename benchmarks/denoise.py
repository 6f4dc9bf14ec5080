"""Time Denoised beside a plain transformers loop: same weights, steps and threads, interleaved.

    python -m benchmarks.denoise

The weights are a causal model's under LLaDA's config. The text is junk, but the arithmetic is real.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks import as_llada, plain_loop
from denoised.worker import Engine

BLOCK, PER_STEP, MASK = 32, 2, 5


def load_both(name, dtype, folder):
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    peer.config.is_causal = False
    tensors = {as_llada.tensor_name(key): tensor.data for key, tensor in peer.named_parameters()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(as_llada.config(peer.config, MASK)))
    return peer, Engine(str(folder), device="cpu", dtype=dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--blocks", type=int, default=4, help=f"of output, {BLOCK} tokens each")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        peer, engine = load_both(args.model, args.dtype, Path(folder))
    prompt = random.Random(0).choices(range(100, peer.config.vocab_size), k=args.prompt)

    def loop(length):
        return plain_loop.denoise(peer, prompt, MASK, length, BLOCK, PER_STEP)

    def ours(length):
        (reply,) = engine.generate(
            [prompt],
            temperature=0,
            max_tokens=length,
            ignore_eos=True,
            block_size=BLOCK,
            max_denoising_steps=BLOCK // PER_STEP,
            preset="reference",
        )
        assert reply.nfe == length // PER_STEP
        return reply.token_ids

    length, seconds, tokens = args.blocks * BLOCK, {loop: [], ours: []}, {}
    for run in seconds:
        run(BLOCK)  # warm up
    for turn in range(args.rounds):
        for run in (loop, ours) if turn % 2 else (ours, loop):
            started = time.perf_counter()
            tokens[run] = run(length)
            seconds[run].append(time.perf_counter() - started)

    steps = length // PER_STEP
    print(f"{torch.backends.cpu.get_cpu_capability()}, {args.threads} threads, {args.dtype}")
    print(f"{steps} steps of {args.prompt + length} tokens, no cache")
    for label, run in (("transformers loop", loop), ("Denoised", ours)):
        print(f"{label:18}{1000 * statistics.median(seconds[run]) / steps:7.0f} ms a step")
    ratios = [theirs / own for theirs, own in zip(seconds[loop], seconds[ours], strict=True)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"speed-up {statistics.median(ratios):.2f}x (rounds: {each})")
    same = sum(a == b for a, b in zip(tokens[loop], tokens[ours], strict=True))
    print(f"{same} of {length} tokens are the same")


if __name__ == "__main__":
    main()
