"""The kernels that one step launches on a GPU, at released shapes, counted on any machine.

    python -m benchmarks.launches [--by-name]

It needs Triton, and no GPU. One job's step runs on the meta device, with the built-in tiles. Each
Triton launch counts as one, and so does each PyTorch operator that writes to the device. On a GPU,
a few of those, such as a sort, take several kernels.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from benchmarks import shapes
from denoised.runtime.logs import configure_logging
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.core import EngineCore
from denoised.worker.engine.executor import InProcessExecutor
from denoised.worker.engine.forward_batch import build_batch
from denoised.worker.engine.kv_cache import PagePool
from denoised.worker.engine.load_model import load_model
from denoised.worker.engine.model_runner import ModelRunner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.kernels import cuda
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.platform import Platform
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.sampler import Sampler
from tests.support import cores
from tests.support.in_4_bits import MODELOPT
from tests.worker.kernels.cuda.simulated import META, OnHost, saved

FORMATS = ("bfloat16", "fp8", "nvfp4")
_NO_KERNEL = ("empty", "_unsafe_view", "lift_fresh")


class Launches(TorchDispatchMode):
    """Counts by name, and stands in for Triton's launcher."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        writes = any(getattr(each, "is_meta", False) for each in tree_leaves(result))
        if writes and not operator.is_view and not any(word in name for word in _NO_KERNEL):
            self.counts[name] += 1
        return result

    def launcher(self, function):
        return lambda *_, **__: self.counts.update([f"triton {function.__name__}"])


def release_of(shape, kind):
    """In NVFP4, DiffusionGemma is stored as NVIDIA's release is, and LLaDA has all layers in it."""
    if kind == "nvfp4" and "text_config" in shape.config:
        shape.in_nvfp4()
    config, tensors = shape.config, dict(shape.shapes)
    for name, size in shape.shapes.items():
        if kind == "nvfp4" and len(size) == 2 and ".blocks." in name:
            tensors[name], tensors[f"{name}_scale_2"] = (size[0], size[1] // 2), ()
            tensors[f"{name}_scale"] = size[0], size[1] // 16
            config = config | {"quantization_config": MODELOPT}
    return SimpleNamespace(config=config, generation={}, tensors=tensors)


def count(shape, kind):
    """The launches of the layers, and those of the whole step, by name."""
    release, backends = release_of(shape, kind), cuda.list_backends(fp8=True)
    platform, launches = Platform(META, torch.bfloat16, Kernels.from_backends(backends)), Launches()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(JITFunction, "__getitem__", lambda function, _: launches.launcher(function)),
    ):
        quantize = "fp8" if kind == "fp8" else "none"
        stored = str(saved("model", release, Path(folder)))
        options = EngineOptions(model=stored, quantize=quantize, images=False)
        model, card = load_model(options, platform, OnHost(release.tensors))
        runner, batch = _one_job(model, card, platform.kernels)
        in_layers, run_layers = Counter(), model.hidden

        def hidden(*given):
            before = launches.counts.copy()
            output = run_layers(*given)
            in_layers.update(launches.counts - before)
            return output

        model.hidden = hidden
        with launches, torch.inference_mode():
            runner.launch(batch, batch.sampling)
    return in_layers, launches.counts


def _one_job(model, card, kernels):
    model.allocate(4096)
    if model.conditioning:
        model.conditioning.allocate(256)
    end_ids = torch.ones(2, device=META).long()
    runner = ModelRunner(
        model, Sampler(kernels, Draws(), card.mask_id, end_ids, model.logit_cap), META
    )
    core = EngineCore(card, Scheduler(PagePool(255), 1, 8192), InProcessExecutor(runner))
    core.add(cores.request(core, "job", [5] * 32, max_tokens=32, temperature=0))
    return runner, build_batch(core.scheduler.schedule()[0], card.vocab_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by-name", action="store_true")
    by_name = parser.parse_args().by_name
    configure_logging("error", "console")
    models = {"LLaDA-8B": shapes.llada_8b, "DiffusionGemma": shapes.diffusion_gemma}
    for name, shape in models.items():
        for kind in FORMATS:
            in_layers, in_step = count(shape(), kind)
            print(f"{name}, {kind}: {in_layers.total()} before the head, {in_step.total()} in all")
            if by_name:
                print("   ", ", ".join(f"{n} {each}" for each, n in in_step.most_common()))


if __name__ == "__main__":
    main()
