"""Autotuning of the real kernels without a GPU. It is run as `no_gpu.py` is, and prints JSON."""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
import triton
from structlog.testing import capture_logs

from benchmarks import launches, shapes
from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch
from denoised.worker.engine.model_runner import device_batch, upload
from denoised.worker.kernels import autotune, cuda, self_test
from denoised.worker.kernels import platform as platforms
from denoised.worker.kernels.batch import Heads, Segment
from denoised.worker.kernels.cuda import attention, experts, linear, timing
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import fp8, int4
from denoised.worker.kernels.reference.rowwise import FusedGateLinear
from tests.support import cores, in_4_bits, oracles
from tests.worker.kernels.cuda import no_gpu
from tests.worker.kernels.cuda.no_gpu import CPU, GPU

BFLOAT16 = torch.bfloat16


def use_torch_int4():
    """Its CPU matmul stands in, on codes that are unpacked by the layout of its CUDA one."""
    no_gpu.use_torch_layout()
    pack, codes = torch._convert_weight_to_int4pack, {}

    def remember(given, inner_tiles):
        packed, nibbles = pack(given, inner_tiles), torch.stack([given >> 4, given & 15], 2)
        codes[packed] = torch._convert_weight_to_int4pack_for_cpu(nibbles.flatten(1).int(), 1)
        return packed

    torch._convert_weight_to_int4pack = remember
    torch._weight_int4pack_mm = lambda x, packed, *rest: torch._weight_int4pack_mm_for_cpu(
        x, codes[packed], *rest
    )


def formats(inputs):
    """How to store a weight, by the format's name, and the prefix of its operations."""

    def in_int4(kind, group):
        scheme = int4.Int4Scheme(kind, group)
        return lambda weight: self_test.in_int4(inputs, scheme, BFLOAT16, weight), "int4_"

    blocks = self_test.Inputs(inputs.device, BFLOAT16, self_test.Sizes(block=(128, 128)))
    return {
        "bfloat16": (lambda weight: weight, ""),
        "fp8": (fp8.quantize, "fp8_"),
        "fp8 blocks": (lambda weight: self_test._in_fp8(blocks, weight), "fp8_"),
        "nvfp4": in_int4("nvfp4", 16),
        "int4": in_int4("asymmetric", 32),
    }


def mark(layer, activation):
    if isinstance(layer, FusedGateLinear):
        layer.mark(activation)
    else:
        layer.mark()


def interpret_candidates():
    """Every candidate of every problem, in bfloat16, at sizes that fill no tile."""
    use_torch_int4()
    autotune._LEAST_SIZE, attention._TRIAL_CONTEXT, attention._TRIAL_JOBS = 0, 24, 2
    experts.has_grouped_mm = lambda _: True
    tuner, inputs, found = autotune.Autotuner(), self_test.Inputs(CPU, BFLOAT16), {}
    kernels = Kernels.from_backends(cuda.list_backends(True, tuner))

    def check(name, sizes, fed):
        for problem in tuner.pending.values():
            errors = found.setdefault(name, defaultdict(float))
            for rows in sizes:
                trial = problem.trial(autotune.Workload(CPU, BFLOAT16, 8), fed)
                wanted = trial.reference()
                for choice in problem.candidates(rows):
                    with autotune._NanInEmpty():
                        error = autotune.output_error(trial.run(choice).nan_to_num(1e6), wanted)
                    errors[str(choice)] = max(error, errors[str(choice)])
        tuner.pending.clear()

    for name, (store, prefix) in formats(inputs).items():
        weight, bias = store(inputs.normal(144, 160, scale=0.1)), inputs.normal(144)
        mark(getattr(kernels, f"{prefix}linear")(weight, bias), "silu")
        check(f"linear {name}", (16, 128, 1024), fed=67 if name == "bfloat16" else 3)
        stacks = store(inputs.normal(3, 96, 80, scale=0.1)), store(inputs.normal(3, 80, 48))
        getattr(kernels, f"{prefix}experts")(*stacks, "gelu").mark(1, 4)
        check(f"experts {name}", (16, 128), fed=61 if name == "bfloat16" else 7)
    norms = inputs.normal(2, 32)
    kernels.attend.mark(Heads(4, 1, 32, 1.0, torch.rand(8), 0.1, *norms, 21, True, True))
    check("attention", (64,), fed=37)
    return found


def interpret_model(quantize):
    """DiffusionGemma starts twice with one cache. Each time, the last candidate is the fastest."""
    autotune._LEAST_SIZE, autotune.ROWS, attention._TRIAL_CONTEXT = 0, (16,), 8
    clock, tiles = count(), set()
    timing.setup, timing.GraphTimer = str, lambda _: lambda work: 1.1 ** next(clock)
    platforms._tune_cpu = lambda platform: platforms._try_all(
        platform, cuda.list_backends(True, platform.tuner)
    )
    no_gpu.skip_self_tests()

    def logits(**options):
        with patch.object(Kernels, "graph_safe", False), capture_logs() as logs:
            core = cores.load(folder, dtype="bfloat16", **options)
        tiles.clear()
        output = in_4_bits._canvas_logits(core, [5, 6, 7], list(range(20, 28)), None)
        said = [log for log in logs if "kernel" in log["event"] and log["log_level"] != "debug"]
        return output, {"logs": said, "tiles": len(tiles)}

    def run(self, x, choice, *rest, really=linear._Linear._run, **more):
        tiles.update([choice] * isinstance(choice, linear.Tile))
        return really(self, x, choice, *rest, **more)

    linear._Linear._run = run
    with tempfile.TemporaryDirectory() as folder:
        oracles.gemma(folder)
        starts = [logits(quantize=quantize, autotune_s=seconds) for seconds in (0, 600, 600)]
        apart = {"branch", "blend_norm", "fp8_branch", "fp8_blend_norm", "fp8_add_norm", "fp8_gate"}
        every = cuda.list_backends
        cuda.list_backends = lambda *given: {
            name: backend for name, backend in every(*given).items() if name not in apart
        }
        wanted, _ = logits(quantize=quantize, autotune_s=0)
    return [
        facts | {"error": float(self_test.relative_error(got, wanted))} for got, facts in starts
    ]


def count_launches():
    """What one more layer adds."""
    found = {}
    for name, shape in (("llada", shapes.llada_8b), ("gemma", shapes.diffusion_gemma)):
        for kind in ("bfloat16", "fp8"):
            fewer, more = (launches.count(shape(layers), kind)[0].total() for layers in (2, 3))
            found[f"{name} {kind}"] = more - fewer
    return found


def compile_candidates(capability, sizes, *names):
    """The resources of each candidate for these rows, at DiffusionGemma's widths."""
    compiled, found = no_gpu.compile_instead_of_launching(int(capability)), []
    linear._INT4_DEVICES, tuner = (GPU.type,), autotune.Autotuner()
    kernels = Kernels.from_backends(cuda.list_backends(True, tuner))
    inputs = self_test.Inputs(GPU, BFLOAT16)
    inputs.block_size = 256
    inputs.normal = lambda *shape, scale=1: torch.empty(shape, device=GPU, dtype=BFLOAT16)
    for name in names:
        if name == "attention":
            for queries, keys, size in ((32, 32, 128), (16, 8, 256), (16, 2, 512)):
                frequencies = torch.empty(64, device=GPU)
                kernels.attend.mark(Heads(queries, keys, size, 1.0, frequencies, 0.1))
            continue
        store, prefix = formats(inputs)[name]
        mark(getattr(kernels, f"{prefix}linear")(store(inputs.normal(4224, 2816)), None), "gelu")
        stacks = store(inputs.normal(2, 1408, 2816)), store(inputs.normal(2, 2816, 704))
        layer = getattr(kernels, f"{prefix}experts")(*stacks, "gelu")
        layer._count = 128
        layer.mark(8, 128)
    for problem in tuner.pending.values():
        for rows in map(int, sizes.split(",")):
            run = problem.trial(inputs, rows).run
            for choice in problem.candidates(rows):
                known = set(compiled)
                with autotune._NanInEmpty():
                    run(choice)
                new = (kernel for key, kernel in compiled.items() if key not in known)
                about = {"problem": problem.name, "choice": str(choice)}
                found += [about | _resources(kernel) for kernel in new]
    return found


def compile_unpadded():
    """How many kernels attention has compiled after each of some steps that have no graph."""
    compiled, counts = no_gpu.compile_instead_of_launching(90), []
    attend = attention.PagedAttention(autotune.Autotuner())
    heads, cache = Heads(2, 1, 16, 1.0, torch.rand(8), 0.1, window=8), torch.empty(1).bfloat16()
    for rows in (16, 1, 6, 7):
        per_row = np.zeros((len(ROW_FIELDS), rows), np.int64)
        segment = Segment(slice(0, rows), rows, 0, "full", whole=True)
        batch = ForwardBatch(per_row, np.zeros(1, np.int64), [segment], store=True)
        inputs = {name: each.clone() for name, each in upload(batch.model_arrays(), CPU).items()}
        attend(cache.new_empty(rows, 64), heads, cache, device_batch(batch, inputs))
        counts.append(len(compiled))
    return counts


def _resources(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared = kernel.metadata.shared
    return {"kernel": kernel.name, "shared": shared, "registers": registers, "spilled": stack}


if __name__ == "__main__":
    torch.set_num_threads(1)
    no_gpu.mend_interpreter()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
