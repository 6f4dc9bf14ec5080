"""Triton without a GPU. It reads its mode at import, so each check is a process of its own.

    python -m tests.worker.kernels.cuda.no_gpu CHECK [ARGUMENT]

prints JSON.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from benchmarks import shapes
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import graph_checks
from denoised.worker.engine import load_model as loading
from denoised.worker.engine.core import EngineCore
from denoised.worker.engine.cuda_graphs import CudaGraphRunner
from denoised.worker.engine.executor import InProcessExecutor
from denoised.worker.engine.forward_batch import build_batch
from denoised.worker.engine.kv_cache import PagePool
from denoised.worker.engine.model_runner import ModelRunner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.kernels import cuda, self_test
from denoised.worker.kernels.batch import adapter_key
from denoised.worker.kernels.cpu import backends as cpu
from denoised.worker.kernels.cuda import attention, expectation, linear, matmul, rowwise
from denoised.worker.kernels.interface import INT4_OPERATIONS, Kernels
from denoised.worker.kernels.platform import Platform
from denoised.worker.kernels.reference import fp8, int4
from denoised.worker.models.checkpoint import Shards
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.sampler import Sampler
from denoised.worker.strategies.guide import under_masks
from tests.support import agreement, cores, golden, in_4_bits, kinds, oracles, tapes

CPU = torch.device("cpu")
GPU = torch.device("meta")  # a build of torch without CUDA cannot index even fake CUDA tensors
EVERY_RULE = [
    {"temperature": 0, "unmask_order": "margin", "accept_factor": 1, "cfg_scale": 1},
    {
        "temperature": 1,
        "top_k": 5,
        "top_p": 0.9,
        "unmask_order": "entropy",
        "end_tokens_last": True,
    },
]
EVERY_CONTROL = {"temperature": 0.6, "repetition_penalty": 1.1, "min_p": 0.1, "logprobs": 5}
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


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
    for module in (attention, expectation, matmul):
        module.shared_memory = lambda _: SHARED_MEMORY[capability]

    def launcher(function, grid):
        def launch(*args, **kwargs):
            assert len({arg.device for arg in args if isinstance(arg, torch.Tensor)}) == 1
            kernel = function.warmup(*args, grid=grid, **kwargs)
            compiled[kernel.hash] = kernel

        return launch

    JITFunction.__getitem__ = launcher
    return compiled


def mend_interpreter():
    """Its casts lose a carry or round down, and it multiplies bfloat16's bits as integers."""
    narrow = {"fp8e4nv": (fp8.FP8, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}
    builder, seen = interpreter.InterpreterBuilder, set()

    def convert(values, source, target, mode, really=interpreter._convert_float):
        if source.name == "bf16" and target.is_fp32():
            return (values.astype(np.uint32) << 16).view(np.uint32)
        if target.name not in narrow:
            return really(values, source, target, mode)
        dtype, bits = narrow[target.name]
        return torch.tensor(values).to(dtype).view(bits).numpy()

    def dot(self, left, right, *rest, really=builder.create_dot):
        if left.dtype.is_bf16():
            left, right = (self.cast_impl(each, triton.language.float32) for each in (left, right))
        return really(self, left, right, *rest)

    def call(self, *args, really=interpreter.InterpretedFunction.__call__, **kwargs):
        """It would patch `triton.language` again at each call, which takes most of its time."""
        if self in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self)
        return really(self, *args, **kwargs)

    interpreter._convert_float, builder.create_dot = convert, dot
    interpreter.InterpretedFunction.__call__ = call


def skip_self_tests():
    patch("denoised.worker.kernels.platform.measure_error", return_value=0.0).start()


def without_int4(backends):
    return {name: backend for name, backend in backends.items() if name not in INT4_OPERATIONS}


def interpret_self_tests():
    errors = {"quantize": quantize_error()}
    for name, backend in without_int4(cuda.list_backends(fp8=True)).items():
        errors[name] = self_test.measure_error(name, backend, CPU, torch.float32)
    return errors


def interpret_blocks():
    errors = {}
    for block in ((128, 128), (8, 32), (1, 192)):
        for name in ("fp8_linear", "fp8_experts"):
            backend, sizes = (
                cuda.list_backends(fp8=True)[name],
                self_test.Sizes(hidden=208, block=block),
            )
            errors[f"{name} {block}"] = self_test.measure_error(
                name, backend, CPU, torch.float32, sizes
            )
    return errors


def interpret_checkpoint(folder):
    """An FP8 checkpoint's logits, with its layers and experts on the Triton kernels."""
    cpu.list_backends = lambda: {
        name: backend for name, backend in cuda.list_backends(True).items() if "fp8" in name
    }
    skip_self_tests()
    return cores.logits(cores.load(folder), list(range(10, 40)), list(range(1, 31))).tolist()


def pack_as_torch_does_on_cuda(given, inner_tiles):
    """`_convert_weight_to_int4pack`, by the layout in PyTorch's int4mm.cu."""
    assert inner_tiles == 2
    codes = torch.stack([given >> 4, given & 15], 2).flatten(1).long()
    packed = torch.zeros(len(codes) // 8, codes.shape[1] // 32, 32, 1, dtype=torch.long)
    for lane in range(32):
        for nibble, offset in enumerate((0, 8, 16, 24, 1, 9, 17, 25)):
            packed[:, :, lane, 0] |= (
                codes[lane // 4 :: 8, lane % 4 * 2 + offset :: 32] << 4 * nibble
            )
    return packed.int()


def use_torch_layout():
    """Integer weights with bfloat16 scales then take the layout that they have on a GPU."""
    linear._INT4_DEVICES = ("cpu",)
    torch._convert_weight_to_int4pack = pack_as_torch_does_on_cuda


def interpret_int4():
    use_torch_layout()
    backends, errors = cuda.list_backends(fp8=False), {}
    for scheme in self_test.Sizes().int4_schemes:
        sizes = self_test.Sizes(hidden=128, expert_rows=(3, 20), int4_schemes=(scheme,))
        for name in ("int4_linear", "int4_experts"):
            error = self_test.measure_error(name, backends[name], CPU, torch.float32, sizes)
            errors[f"{name} {scheme.kind}"] = error
    return errors | {"torch's operator": torch_operator_error()}


def torch_operator_error():
    """Its CPU form takes the same scales and offsets, so it stands in with the same codes."""
    inputs, scheme = self_test.Inputs(CPU, torch.bfloat16), int4.Int4Scheme("asymmetric", 32)
    weight = self_test.in_int4(inputs, scheme, torch.bfloat16, torch.empty(64, 128))
    codes = torch._convert_weight_to_int4pack_for_cpu(int4.unpack(weight.codes).int(), 1)
    torch._weight_int4pack_mm = lambda x, _, *rest: torch._weight_int4pack_mm_for_cpu(
        x, codes, *rest
    )
    x, bias = inputs.normal(8, 128), inputs.normal(64)
    ours = cuda.list_backends(fp8=False)["int4_linear"].run
    got, wanted = (build(weight, bias)(x) for build in (ours, int4.linear))
    return float(self_test.relative_error(got, wanted))


def interpret_int4_checkpoints():
    """The largest error in each golden checkpoint's logits, with its 4-bit layers on Triton."""
    use_torch_layout()
    backends, errors = cuda.list_backends(fp8=False), {}
    cpu.list_backends = lambda: {name: backends[name] for name in ("int4_linear", "int4_experts")}
    skip_self_tests()
    for name in in_4_bits.CHECKPOINTS:
        core = cores.load(in_4_bits.FOLDER / name)
        assert core.card.kernels["int4_linear"] == "triton"
        got, wanted = next(in_4_bits.logit_pairs(core, name))
        errors[name] = float((got - wanted).abs().max())
    return errors


def compile_int4(capability):
    linear._INT4_DEVICES = (GPU.type,)
    with FakeTensorMode(allow_non_fake_inputs=True):
        return _compile_int4(capability)


def _compile_int4(capability):
    """At DiffusionGemma's widths. On fake tensors, PyTorch checks the arguments of its matmul."""
    compiled = compile_instead_of_launching(int(capability))
    inputs, calls = self_test.Inputs(GPU, torch.bfloat16), []
    kernels = Kernels.from_backends(cuda.list_backends(fp8=False))
    real = torch._weight_int4pack_mm
    torch._weight_int4pack_mm = lambda *given: calls.append(len(given[0])) or real(*given)
    schemes = int4.Int4Scheme("nvfp4", 16), int4.Int4Scheme("asymmetric", 32), int4.OWN_SCHEME
    for scheme, rows in zip(schemes, (300, 32, 256), strict=True):

        def weight(*shape, scheme=scheme):
            empty = torch.empty(shape, device=GPU)
            return self_test.in_int4(inputs, scheme, torch.bfloat16, empty)

        x, shares = inputs.normal(rows, 2816), inputs.normal(rows, 2).float()
        layer = kernels.int4_linear(weight(64, 2816), None)
        assert layer(x).shape == (rows, 64)
        if scheme.kind == "asymmetric":
            assert layer(x[:8]).shape == (8, 64)
        kernels.int4_experts(weight(2, 1408, 2816), weight(2, 2816, 704), "gelu")(
            x, shares.long(), shares
        )
    return {"kernels": _sizes(compiled), "rows_for_torch": calls}


def quantize_error():
    x = self_test.Inputs(CPU, torch.float32).normal(9, 200) * torch.logspace(-4, 4, 9)[:, None]
    got, wanted = (quantize(x).dequantize() / x for quantize in (rowwise.quantize, fp8.quantize))
    return float(self_test.relative_error(got, wanted))


def skip_graph_checks():
    """They take many passes, which are slow here. The callers check their own results."""
    graph_checks._layers_error = lambda runner, _, rows: runner.capture(rows) or 0.0
    graph_checks._sampler_error = lambda *given: graph_checks.capture_sampler(*given) or 0.0


def tape_graphs():
    skip_graph_checks()
    InterpretedFunction.run = tapes.as_one_kernel(InterpretedFunction.run)
    CudaGraphRunner.record = lambda self, work: tapes.record(work)


def interpret_gemma():
    """Whole steps of DiffusionGemma from tapes, beside the reference kernels with no graph."""
    params = {"max_tokens": 8, "max_denoising_steps": 3, "temperature": 1, "ignore_eos": True}
    jobs = [([5, 6, 7], params | {"seed": 1}), ([9] * 6, params | {"seed": 2, "top_k": 9})]
    with tempfile.TemporaryDirectory() as folder:
        oracles.gemma(folder)
        expected = cores.run(cores.load(folder, reference_kernels=True), jobs)
        cpu.list_backends = lambda: cuda.list_backends(fp8=False)
        skip_self_tests()
        tape_graphs()
        core = cores.load(folder, max_step_tokens=32)
    core.executor.runner.launch = None  # so that no step can do without its graphs
    got = cores.run(core, jobs)
    canvases = [[outcome.canvases for outcome in outcomes] for outcomes in (got, expected)]
    return {"kernels": core.card.kernels, "canvases": canvases}


def interpret_expectation():
    """In float16, since the interpreter has no bfloat16. Most of the table is NaN, or counts."""
    inputs, tile = self_test.Inputs(CPU, torch.float16), expectation.TOKENS
    table, error = inputs.normal(40 * tile + 9, 24), torch.finfo(torch.float16).eps / 2

    def run(tail):
        probabilities = torch.full((3, len(table)), tail / len(table), dtype=torch.float16)
        probabilities[[0, 1, 2, 2], [70, 71, 3 * tile, -1]] = inputs.of([1, 1, 0.5, 0.5]).half()
        used = torch.isin(torch.arange(len(table)) // tile, inputs.of([1, 3, 40]))
        got = expectation.expectation(probabilities, table.where(used[:, None], torch.nan))
        return float(self_test.relative_error(got, probabilities.double() @ table.double()))

    broken = torch.zeros(2, len(table), dtype=torch.float16)
    broken[0, 0], broken[1, 999] = 1, torch.nan
    finite = expectation.expectation(broken, table).isfinite().all(1).tolist()
    backend, sizes = cuda.list_backends(False)["expectation"], self_test.Sizes(canvas_rows=66)
    return {
        "light tail": run(0.8 * error),
        "heavy tail": run(1.5 * error),
        "finite": finite,
        "two blocks": self_test.measure_error("expectation", backend, CPU, torch.float32, sizes),
    }


def interpret_golden(family, name):
    """A case through every Triton kernel, replayed from tapes, as graphs would."""
    cpu.list_backends = lambda: cuda.list_backends(fp8=False)
    skip_self_tests()  # `interpret_self_tests` has done that
    tape_graphs()
    core = cores.load(**golden.options(family), max_step_tokens=32)
    (case,) = [case for case in golden.cases(family) if case.name == name]
    outcome = cores.run_one(core, case.prompt, **case.params | {"max_nfe": 3})
    return {"kernels": core.card.kernels, "canvases": outcome.canvases}


def interpret_window():
    """A job past its sliding window, from the padded buffers. Slots that are not its hold NaN."""
    prompt, params = list(range(3, 87)), {"max_tokens": 8, "max_denoising_steps": 1, "logprobs": 0}
    with tempfile.TemporaryDirectory() as folder:
        oracles.gemma(folder)
        expected = cores.run_one(cores.load(folder, reference_kernels=True), prompt, **params)
        replayed = replace(Kernels().backend("experts"), graph_safe=True)  # by running it again
        backends = {"attend": cuda.list_backends(fp8=False)["attend"], "experts": replayed}
        cpu.list_backends = lambda: backends
        skip_self_tests()
        skip_graph_checks()
        CudaGraphRunner.record = lambda self, work: work
        core = cores.load(folder, max_step_tokens=48, max_batch=1)
    for cache in core.executor.runner.model._caches:
        cache.fill_(torch.nan)
    pairs = zip(cores.run_one(core, prompt, **params).scores, expected.scores, strict=True)
    errors = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]
    return {"kernels": core.card.kernels, "errors": errors}


def interpret_controls():
    """Whether jobs under every control get the same tokens through the kernels over logits."""
    reference, params = kinds.setup("block")
    kinds.core_of.cache_clear()
    backends = cuda.list_backends(fp8=False)
    cpu.list_backends = lambda: {name: backends[name] for name in ("summarise", "floor")}
    skip_self_tests()
    tuned, _ = kinds.setup("block")
    jobs = agreement.controlled_jobs(params | {"max_tokens": 9, "max_denoising_steps": 1})
    return {"same": agreement.agree(tuned, reference, jobs), "floor": tuned.card.kernels["floor"]}


def compile_self_tests(capability):
    compiled = compile_instead_of_launching(int(capability))
    for operation, backend in without_int4(cuda.list_backends(fp8=capability == "90")).items():
        for dtype in (torch.bfloat16,) if "fp8" in operation else (torch.bfloat16, torch.float32):
            list(self_test.run_case(operation, backend, self_test.Inputs(CPU, dtype)))
    return _sizes(compiled)


def compile_blocks(capability):
    compiled = compile_instead_of_launching(int(capability))
    sizes = self_test.Sizes(hidden=2816, expert_widths=(704,), expert_rows=(3, 75, 300))
    sizes = replace(sizes, block=(128, 128))
    for operation in ("fp8_linear", "fp8_experts"):
        backend = cuda.list_backends(fp8=True)[operation]
        list(self_test.run_case(operation, backend, self_test.Inputs(CPU, torch.bfloat16, sizes)))
    return _sizes(compiled)


def _sizes(compiled):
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
    report, has_fp8 = {}, capability == "90"
    loading.read_adapters = lambda entries, _: [Everywhere() for _ in entries]
    with FakeTensorMode(allow_non_fake_inputs=True):
        for name, (source, options) in traced_models(has_fp8).items():
            report[name] = {jobs: trace_step(source, options, has_fp8, jobs) for jobs in (2, 12)}
    return {"steps": report, "kernels": _sizes(compiled)}


def traced_models(has_fp8):
    llada, gemma = shapes.llada_8b(layers=1), shapes.diffusion_gemma(layers=2)
    models = {
        "llada-8b": (llada, {}),
        "llada-8b with LoRA": (llada, {"lora": ["a=unread"]}),
        "diffusion-gemma": (gemma, {"quantize": "fp8" if has_fp8 else "none"}),
        "llada2": (Stored(golden.GOLDEN / "llada2"), {"family": "llada2"}),
    }
    in_blocks = {"llada-8b in FP8 blocks": (shapes.llada_8b(layers=1).in_fp8_blocks(), {})}
    return models | (in_blocks if has_fp8 else {})


class Everywhere:
    """An adapter on every layer that can take one."""

    name, key, fingerprint, unused = "a", adapter_key("a"), "", ()

    def take(self, module, outputs, inputs):
        return torch.empty(4, inputs), torch.empty(outputs, 4)

    def check_copy(self, module, weight):
        pass


class Stored:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.shapes = Shards([folder / "model.safetensors"]).shapes


def trace_step(source, options, has_fp8, jobs):
    def read(name):
        dtype = fp8.FP8 if f"{name}_scale_inv" in source.shapes else torch.bfloat16
        return torch.empty(source.shapes[name], device=GPU, dtype=dtype)

    source.read, config = read, source.config
    backends = cuda.list_backends(has_fp8)
    platform = Platform(GPU, torch.bfloat16, Kernels.from_backends(backends))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        mask = None if "text_config" in config else 100
        options = EngineOptions(model=folder, mask_token_id=mask, **options)
        model, card = loading.load_model(options, platform, source)
    model.allocate(4096)
    if model.conditioning:
        model.conditioning.allocate(2 * jobs * 256)
    sampler = Sampler(
        platform.kernels, Draws(), mask, torch.ones(2, device=GPU).long(), model.logit_cap
    )
    executor = InProcessExecutor(ModelRunner(model, sampler, GPU))
    core = EngineCore(card, Scheduler(PagePool(255), 2 * jobs, 8192), executor)
    for job in range(jobs):
        rules = EVERY_RULE[job % 2] | {"adapter_id": "a" if options.lora and job % 2 else None}
        core.add(cores.request(core, job, [job] * 9, max_tokens=32, **rules))
    if not model.conditioning:  # whose 256 rows a job would fill more than one chunk of logits
        for job in range(jobs, 2 * jobs):
            typical = {"typical_p": 0.9} if job == jobs else {}  # its sort goes a few rows a call
            core.add(cores.request(core, job, [job] * 9, max_tokens=32, **EVERY_CONTROL | typical))
    scheduled, _ = core.scheduler.schedule()
    for job in scheduled[-2:]:  # as a grammar does it, and as a canvas pins its tokens
        first, anything = job.step_input.candidates[0], np.full(-(-card.vocab_size // 64), -1)
        first = under_masks(first, {first.positions[1]: anything})
        job.step_input.candidates[0] = replace(first, controls=replace(first.controls, pinned=[7]))
    batch = build_batch(scheduled, card.vocab_size)
    with Recorder() as recorder:
        executor.runner.launch(batch, batch.sampling)
    return {"calls": recorder.calls, "reads": recorder.reads, "choices": len(batch.sampling.ranges)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    mend_interpreter()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
