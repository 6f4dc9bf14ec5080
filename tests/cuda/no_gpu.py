"""Triton without a GPU. It reads its mode at import, so each check is a process of its own.

    python -m tests.cuda.no_gpu CHECK [ARGUMENT]

prints JSON.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks import shapes
from denoised.worker.decoding.ballot import Ballot
from denoised.worker.decoding.decide import Decider
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.grammar.guide import under_masks
from denoised.worker.engine.core import Core
from denoised.worker.engine.graphs import GraphRunner
from denoised.worker.engine.layout import lay_out
from denoised.worker.engine.pages import PagePool
from denoised.worker.engine.runner import Runner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.kernels import backend as backends
from denoised.worker.kernels import cpu, cuda, fp8, probes
from denoised.worker.kernels.backend import Backend, Check
from denoised.worker.kernels.cuda import attention, experts, scaled
from denoised.worker.kernels.set import Kernels
from denoised.worker.models.load import load_model
from denoised.worker.models.shards import Shards
from denoised.worker.options import EngineOptions
from tests.support import cores, golden

CPU = torch.device("cpu")
GPU = torch.device("meta")  # a build of torch without CUDA cannot index even fake CUDA tensors
EVERY_RULE = [
    {"temperature": 0, "unmask_order": "margin", "accept_factor": 1, "cfg_scale": 1},
    {"top_k": 5, "top_p": 0.9, "unmask_order": "entropy", "end_tokens_last": True},
]
EVERY_CONTROL = {"repetition_penalty": 1.1, "min_p": 0.1, "typical_p": 0.9, "logprobs": 5}
SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}


class Driver:
    """Just enough of one for Triton to compile."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(capability):
    """Returns the kernels, as they get compiled."""
    compiled = {}
    triton.runtime.driver.set_active(Driver(capability))
    attention.shared_memory = experts.shared_memory = lambda _: SHARED_MEMORY[capability]

    def launcher(function, grid):
        def launch(*args, **kwargs):
            kernel = function.warmup(*args, grid=grid, **kwargs)
            compiled[kernel.hash] = kernel

        return launch

    JITFunction.__getitem__ = launcher
    return compiled


def interpret_probes():
    errors = {"quantize": quantize_error()}
    # The interpreter's cast to FP8 loses that carry, so from here PyTorch does the rounding.
    scaled.quantize = experts.quantize = fp8.quantize
    for name, (_, form) in cuda.forms(fp8=True).items():
        errors[name] = probes.measure_error(name, form, CPU, torch.float32)
    return errors


def quantize_error():
    """Of the kernel that rounds rows, wherever rounding does not carry into the exponent."""
    x = probes.Inputs(CPU, torch.float32).normal(9, 200) * torch.logspace(-4, 4, 9)[:, None]
    got, wanted = scaled.quantize(x), fp8.quantize(x)
    no_carry = wanted.values.view(torch.uint8) % 8 > 0
    restored = [(rows.values.float() * rows.scales / x)[no_carry] for rows in (got, wanted)]
    return float(probes.relative_error(*restored))


def interpret_golden(family, name):
    """A case through every Triton kernel, from the padded buffers alone, as a graph would."""
    cpu.forms = lambda: cuda.forms(fp8=False)
    backends.measure_error = lambda *_: 0.0  # `interpret_probes` has done that
    GraphRunner.record = lambda self, work: work
    core = cores.load(**golden.options(family), max_step_tokens=32)
    (case,) = [case for case in golden.cases(family) if case.name == name]
    outcome = cores.run_one(core, case.prompt, **case.params | {"max_nfe": 3})
    return {"kernels": core.card.kernels, "canvases": outcome.canvases}


def compile_probes(capability):
    compiled = compile_instead_of_launching(int(capability))
    for operation, (_, form) in cuda.forms(fp8=capability == "90").items():
        for dtype in (torch.bfloat16,) if "fp8" in operation else (torch.bfloat16, torch.float32):
            list(probes.probe(operation, form, probes.Inputs(CPU, dtype)))
    return [(k.name, len(k.asm["cubin"]), k.metadata.shared) for k in compiled.values()]


class Recorder(TorchDispatchMode):
    """Counts operator calls, and those that bring a value from the device to the host."""

    calls = reads = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls += 1
        from_device = any(getattr(arg, "is_meta", False) for arg in args)
        self.reads += from_device and getattr(result, "is_cpu", False)
        return result


def trace(capability):
    """Whole steps on fake tensors, which raise if anything needs a value to go on."""
    compiled = compile_instead_of_launching(int(capability))
    report = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for name, (config, source, quantized) in traced_models(capability == "90").items():
            report[name] = {jobs: trace_step(config, source, quantized, jobs) for jobs in (2, 12)}
    return {"steps": report, "shared": max(kernel.metadata.shared for kernel in compiled.values())}


def traced_models(has_fp8):
    llada, gemma = shapes.llada_8b(layers=1), shapes.diffusion_gemma(layers=2)
    moe = Stored(golden.GOLDEN / "llada2")
    return {
        "llada-8b": (llada.config, llada, False),
        "diffusion-gemma": (gemma.config, gemma, has_fp8),
        "llada2": (moe.config, moe, False),
    }


class Stored:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.shapes = Shards([folder / "model.safetensors"]).shapes


def trace_step(config, source, quantized, jobs):
    source.read = lambda name: torch.empty(source.shapes[name], device=GPU, dtype=torch.bfloat16)
    forms = {operation: form for operation, (_, form) in cuda.forms(quantized).items()}
    backend = Backend(GPU, torch.bfloat16, Kernels(**forms))
    backend.checks |= {operation: Check(operation, "tuned") for operation in forms}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        mask = None if "text_config" in config else 100
        options = EngineOptions(
            model=folder, mask_token_id=mask, quantize="fp8" if quantized else "none"
        )
        model, card = load_model(options, backend, source)
    model.allocate(4096)
    if model.conditioning:
        model.conditioning.allocate(2 * jobs * 256)
    decider = Decider(
        backend.kernels, Draws(), mask, torch.ones(2, device=GPU).long(), model.logit_cap
    )
    core = Core(card, Scheduler(PagePool(255), 2 * jobs, 8192), Runner(model, decider, GPU))
    for job in range(jobs):
        core.add(cores.request(core, job, [job] * 9, max_tokens=32, **EVERY_RULE[job % 2]))
    if not model.conditioning:  # whose 256 rows a job would fill more than one slab of controls
        for job in range(jobs, 2 * jobs):
            core.add(cores.request(core, job, [job] * 9, max_tokens=32, **EVERY_CONTROL))
    scheduled = core.scheduler.schedule()
    for job in scheduled[-2:]:  # as a grammar does it, and as a canvas pins its tokens
        first, anything = job.feed.choices[0], np.full(-(-card.vocab_size // 64), -1)
        first = under_masks(first, {first.positions[1]: anything})
        job.feed.choices[0] = replace(first, controls=replace(first.controls, pinned=[7]))
    layout = lay_out(scheduled)
    ballot = Ballot(layout.entries, card.vocab_size)
    with Recorder() as recorder:
        core.runner.launch(layout, ballot)
    return {"calls": recorder.calls, "reads": recorder.reads, "choices": len(layout.entries)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
