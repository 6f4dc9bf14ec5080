"""Time DiffusionGemma's self-conditioning at its released size, on flat and on peaked logits.

    python -m benchmarks.self_conditioning

Random weights give flat logits, so the other benchmarks cannot show what skipping gains. Here the
logits are drawn from a normal distribution, and its spread sets how peaked they are.
"""

import argparse
import time

import torch

from denoised.worker.kernels.platform import choose_platform, use_int8
from denoised.worker.models.embedding_products import cpu_product, dense_product, sparse_product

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
    use_int8(platform := choose_platform("cpu", args.dtype))
    products = {"skipping": sparse_product, "int8": cpu_product(platform.kernels, table)}
    for spread in (1, 4, 8, 16):
        probabilities = (spread * noise).softmax(1).to(getattr(torch, args.dtype))
        whole, whole_s = timed(dense_product, probabilities, table)
        print(
            f"median best probability {probabilities.amax(1).median():.2g}: whole {whole_s:.2f} s"
        )
        for name, product in products.items():
            found, seconds = timed(product, probabilities, table)
            error = ((whole - found).norm(dim=1) / whole.norm(dim=1)).max()
            print(f"  {name}: {seconds:.2f} s, largest relative error {error:.0e}")


if __name__ == "__main__":
    main()
