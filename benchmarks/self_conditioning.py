"""Time DiffusionGemma's self-conditioning at its released size, on flat and on peaked logits.

    python -m benchmarks.self_conditioning

Random weights give flat logits, so the other benchmarks cannot show what skipping gains. Here the
logits are drawn from a normal distribution, and its spread sets how peaked they are.
"""

import argparse
import time

import torch

from denoised.worker.models.gemma import dense_product, sparse_product

ROWS, HIDDEN = 256, 2816


def timed(product, *tensors):
    started = time.perf_counter()
    return product(*tensors), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vocab-size", type=int, default=262_144)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    torch.manual_seed(0)
    table = torch.randn(1024, HIDDEN).bfloat16()[torch.randint(1024, (args.vocab_size,))]
    noise = torch.randn(ROWS, args.vocab_size)
    print("| Spread | Median best probability | Whole, s | Skipping, s | Largest difference |")
    print("|---|---|---|---|---|")
    for spread in (1, 8, 16):
        probabilities = (spread * noise).softmax(1).to(getattr(torch, args.dtype))
        whole, whole_s = timed(dense_product, probabilities, table)
        sparse, sparse_s = timed(sparse_product, probabilities, table)
        best, gap = probabilities.amax(1).median(), (whole - sparse).abs().max()
        print(f"| {spread} | {best:.2g} | {whole_s:.2f} | {sparse_s:.2f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
