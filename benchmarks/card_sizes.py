"""The smallest GPUs that each released model starts on, by live bytes on the meta device.

    python -m benchmarks.card_sizes [--model NAME ...]

It needs Triton, and no GPU. The engine's own loader and profile runs size a simulated card, with
default flags. Under `--tensor-parallel` it counts rank 0, which holds the most.
"""

import argparse
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from denoised.runtime.logs import configure_logging
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import load
from denoised.worker.engine.load_model import load_model
from denoised.worker.errors import LoadError
from denoised.worker.kernels.reference import int4
from denoised.worker.models.gemma import GemmaLayer
from denoised.worker.models.layer import Layer
from denoised.worker.models.partition import Partition
from denoised.worker.models.weights import Weights
from tests.support.in_4_bits import as_nvidia
from tests.support.released import RELEASES, Release
from tests.worker.kernels.cuda.simulated import CARDS, CONTEXT_BYTES, GIB, META, Card, OnHost, saved

LEAST_CONTEXT = 4096  # or the model's own, if that is less
RANKS = (1, 2, 4, 8)
LEAST_BYTES = {"none": 2, "fp8": 1, "int4": 0.5}  # for one parameter


def smallest_card(name: str, release: Release, quantize: str, ranks: int) -> tuple[float, int]:
    """The smallest card, in GB, that serves the model on this many ranks, and its context there."""
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        Card(10_000, patch) as card,
    ):
        _build_each_shape_once(card, patch)
        _round_each_shape_once(patch)
        model = str(saved(name, release, Path(folder)))
        options = EngineOptions(model=model, quantize=quantize, tensor_parallel=ranks)
        platform = load.prepare_platform(options, "cuda")
        alone = SimpleNamespace(
            group=SimpleNamespace(partition=Partition(0, ranks)),
            start_loading=lambda _: None,
            finish_loading=dict,
        )
        network, about = load_model(options, platform, OnHost(release.tensors), alone)
        runner, peak = load._make_runner(network, about, platform, None), card.reserved
        for size, gib in CARDS.items():
            card.capacity = int(gib * GIB - CONTEXT_BYTES)
            try:
                with load.refusing_too_large(options, platform):
                    sizes = peak <= card.capacity and load._allocate(runner, about, options)
            except LoadError:
                continue
            if sizes and sizes.context_length >= min(LEAST_CONTEXT, about.context_length):
                return size, sizes.context_length
    return math.inf, 0


def _build_each_shape_once(card: Card, patch: pytest.MonkeyPatch) -> None:
    """A layer like an earlier one only takes the same memory, or large models would take minutes.

    The last layer is always built, since its temporary copies set the peak.
    """
    built = {}
    for kind in (Layer, GemmaLayer):

        def build(self, weights, index, frequencies, really=kind.__init__):
            shapes, before = weights.network.layers, card.live
            if shapes[index] in built and index < len(shapes) - 1:
                twin, size = built[shapes[index]]
                vars(self).update(vars(twin), own=torch.empty(size, dtype=torch.uint8, device=META))
            else:
                really(self, weights, index, frequencies)
                built[shapes[index]] = self, card.live - before

        patch.setattr(kind, "__init__", build)
    patch.setattr(Weights, "check_all_used", lambda _: None)


def _round_each_shape_once(patch: pytest.MonkeyPatch) -> None:
    """Likewise for the pieces of one matrix, such as its hundreds of experts."""

    def quantize(parts, device, round_rows, really=int4.quantize):
        done = {}

        def once(rows, factors):
            if rows.shape in done:
                return done[rows.shape].map(torch.empty_like)
            return done.setdefault(rows.shape, round_rows(rows, factors))

        return really(parts, device, once)

    patch.setattr(int4, "quantize", quantize)


def smallest(name: str, release: Release, quantize: str, most_gb: int = 80) -> str:
    """The fewest cards of up to `most_gb` that serve the model, and the smallest of those."""
    least_bytes = sum(map(math.prod, release.tensors.values())) * LEAST_BYTES[quantize]
    if "quantization_config" in release.config:
        least_bytes = 0
    for ranks in (n for n in RANKS if least_bytes / n < CARDS[most_gb] * GIB):
        size, context = smallest_card(name, release, quantize, ranks)
        if size <= most_gb:
            return f"{f'{ranks} of ' * (ranks > 1)}{size} GB ({context:,})"
    return "none"


def main() -> None:
    distinct: dict[object, tuple[str, Release]] = {}
    for release in RELEASES:
        network = release.parameters, *release.config["architectures"]
        distinct.setdefault(network, (next(iter(release.names)), release))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", nargs="+", default=[""], help="Parts of the releases' names.")
    wanted = parser.parse_args().model
    configure_logging("error", "json")
    torch.set_num_threads(1)
    print("| Model | bfloat16 | `--quantize fp8` | `--quantize int4` |\n|---|---|---|---|")
    for name, release in distinct.values():
        if any(part in name for part in wanted):
            cells = [smallest(name, release, quantize) for quantize in LEAST_BYTES]
            print(f"| {name.partition('/')[2]} | {' | '.join(cells)} |", flush=True)
            if release.family == "diffusion_gemma":
                print(f"In NVFP4: {smallest(name, as_nvidia(release), 'none')}")
            if release.parameters * LEAST_BYTES["int4"] > CARDS[24] * GIB:
                print(f"In int4, on smaller cards: {smallest(name, release, 'int4', 24)}")


if __name__ == "__main__":
    main()
