"""Stand-ins that let every part run on the CPU at tiny sizes. This tests the script, and no GPU.

The reference kernels pass for tuned ones, and a graph is replayed by running its work again.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch

from benchmarks import shapes
from benchmarks.gpu_check import card, serving, speed, tiny, widths
from denoised.worker.engine import load, profile_run
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.platform import Platform, choose_platform
from denoised.worker.kernels.reference import attention, experts, fp8, int4, scores
from tests.worker.engine.test_static_path import Replayer

STAND_IN = "cpu:0"
_SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
# Every row takes every expert. Among so few, a router's other choice would change a whole row.
_GEMMA = {"global_head_dim": 16, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA |= {"hidden_size": 128}  # rounding to 4 bits can change all of a narrower row
_MASK, _JOBS, _ROWS_THAT_FIT = 127, 3, 200
_STREAM = Mock(**{"synchronize.side_effect": RuntimeError("not permitted while capturing")})
_CUDA = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,
    synchronize=lambda: None,
    set_sync_debug_mode=lambda _: None,
    is_current_stream_capturing=lambda: True,
    current_stream=lambda: _STREAM,
    empty_cache=lambda: None,
    memory_reserved=lambda: 0,
    get_device_name=lambda: "A rehearsal on the CPU",
    get_device_capability=lambda: (9, 0),
    mem_get_info=lambda: (80e9, 80e9),
)


def install(put):
    """Put the stand-ins in place with `put`, which is called as `setattr` is."""
    models = {name: _small(model) for name, model in speed.MODELS.items()}
    one_cpu = ["--workers", "1", "--threads", "1"]
    replacements = {
        load: {"choose_platform": _platform, "CudaGraphRunner": Replayer},
        profile_run: {"_CPU_ROWS": 8192},
        shapes: {
            "DEVICE": STAND_IN,
            "LLADA_MASK": _MASK,
            "SDAR_MASK": _MASK,
            "LLADA_8B": shapes.LLADA_8B | _SIZES,
            "SDAR_8B": shapes.SDAR_8B | _SIZES | _HEADS,
            "DIFFUSION_GEMMA": shapes.DIFFUSION_GEMMA | _SIZES | _HEADS | _GEMMA,
        },
        card: {"cuda": _CUDA, "SQUARE": 64, "only_free": _only_free},
        tiny: {"RANK_DEVICES": {"gloo": "cpu"}},
        widths: {"ROWS": (13, 125)},
        speed: {
            "MODELS": models,
            "PROMPT_IDS": range(10, 100),
            "PROFILED": torch.autograd.DeviceType.CPU,
        },
        serving: {
            "EVERY_GPU": one_cpu,
            "ONE_GPU": one_cpu,
            "RELEASE": _narrow(serving.RELEASE),
            "ROUNDS": 1,
            "ABORTS": 2,
            "ABORTED_TOKENS": 1024,  # or the job would end before its abort came
        },
    }
    for module, values in replacements.items():
        for name, value in values.items():
            put(module, name, value)


def _small(model):
    fewer = {"max_denoising_steps": 4} if model.job is speed.GEMMA_JOB else {}
    return replace(model, build=lambda *_: model.build(2), batch=_JOBS, job=model.job | fewer)


def _platform(device, dtype, reference=False):
    if device != STAND_IN or reference:
        return choose_platform("cpu", dtype, reference)
    platform = Platform(torch.device("cpu"), torch.bfloat16 if dtype[0] == "b" else torch.float32)
    backend = partial(KernelBackend, "stand-in", graph_safe=True)
    tuned = {"attend": attention.attend, "experts": experts.experts, "floor": scores.floor}
    tuned |= {"fp8_linear": fp8.linear, "fp8_experts": fp8.experts, "expectation": _expectation}
    for name, run in tuned.items():
        platform.try_backend(name, backend(run))
    for name, run in {"int4_linear": int4.linear, "int4_experts": int4.experts}.items():
        platform.deferred[name] = backend(run)
    return platform


def _expectation(probabilities, table):
    return probabilities @ table.to(probabilities.dtype)  # only on a CPU can the table be narrower


@contextmanager
def _only_free(_):
    def run(runner, batch, run=Replayer.run):
        if batch.rows > _ROWS_THAT_FIT:
            raise torch.OutOfMemoryError
        return run(runner, batch)

    with (
        patch.object(Replayer, "run", run),
        patch.object(shapes.Shape, "read", side_effect=torch.OutOfMemoryError),
    ):
        yield


def _narrow(release):
    """LLaDA-8B's release, with one small layer."""
    narrow = {4096: 64, 12288: 96, 126464: 128}
    tensors = {
        name: tuple(narrow[side] for side in shape)
        for name, shape in release.tensors.items()
        if ".blocks." not in name or ".blocks.0." in name
    }
    sizes = {"d_model": 64, "mlp_hidden_size": 96, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1}
    sizes |= {"vocab_size": 128, "embedding_size": 128}
    ids = {"mask_token_id": _MASK, "eos_token_id": 2, "pad_token_id": 2}
    return replace(release, tensors=tensors, config=release.config | sizes | ids, generation={})
