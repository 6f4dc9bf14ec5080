"""The parts of the GPU check that ask whether tiny models give the right tokens."""

import gc
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch
from llguidance import LLMatcher

from benchmarks import shapes
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.kernels.platform import choose_platform
from denoised.worker.kernels.self_test import relative_error
from tests.support import cores, golden, in_4_bits, kinds
from tests.worker.kernels.cuda import checkpoints

FP8_TOLERANCE = 0.12  # rounding the inputs gives 0.07, and one matrix's wrong scales 0.4
INT4_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
_GRAMMAR = LLMatcher.grammar_from_regex("[a-f]{3}-[0-9]{30}")
CONTROLS = (
    {},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1, "typical_p": 0.9},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {"40": 2}, "min_tokens": 9},
    {"logprobs": 3},
    {"grammar": _GRAMMAR},
    {"grammar": _GRAMMAR, "top_k": 20, "top_p": 0.9, "min_p": 0.05},  # fewer allowed than top_k
)


def release_then(work):
    gc.collect()
    torch.cuda.empty_cache()
    return work()


def load_tiny(**options):
    return release_then(partial(cores.load, **options, device=shapes.DEVICE, max_step_tokens=64))


def has_graphs(core):
    return "step" in core.card.kernels


def golden_part():
    """Float32 through the tuned kernels and the graphs: each case alone, then all together."""
    report = {"cases": 0, "failed": [], "without_graphs": []}
    for family in golden.MODELS:
        cases = golden.cases(family)
        core = load_tiny(**golden.options(family), always_draft=any(c.rounds for c in cases))
        jobs = [(case.prompt, case.params) for case in cases]
        for case, job, mixed in zip(cases, jobs, cores.run(core, jobs), strict=True):
            (alone,) = cores.run(core, [job])
            if not (alone.tokens == mixed.tokens == case.tokens and alone.nfe <= case.passes):
                report["failed"].append(f"{family}/{case.name}")
        report["cases"] += len(cases)
        if not has_graphs(core):
            report["without_graphs"].append(family)
        del core
    yield report
    assert not report["failed"], f"wrong tokens in {report['failed']}"
    assert not report["without_graphs"], f"no graphs for {report['without_graphs']}"


def ranks_part(devices):
    """Two ranks on these devices: the golden cases, an adapter, 4 bits and FP8 blocks."""
    settings = {"device": devices, "tensor_parallel": 2, "dtype": "float32"}
    settings |= {"max_step_tokens": 64, "kv_tokens": 4096}
    leader, failed = Leader(EngineOptions(model="any", **settings)), []

    def load(**options):
        return load_core(EngineOptions(**settings | options), leader=leader)

    try:
        for family in golden.FAMILIES:
            cases = golden.cases(family)
            got = cores.run(load(**golden.options(family)), [(c.prompt, c.params) for c in cases])
            failed += [] if [g.tokens for g in got] == [c.tokens for c in cases] else [family]
        yield {"families": len(golden.FAMILIES), "failed": failed}
        with tempfile.TemporaryDirectory() as name:
            options = {"model": str(checkpoints.with_adapter(Path(name))), "lora": [f"a={name}"]}
            jobs = [(kinds.PROMPT, {"max_tokens": 16, "seed": 0, "logprobs": 0, "adapter_id": "a"})]
            failed += [] if agree(load(**options), cores.load(**options), jobs) else ["lora"]
        for name in in_4_bits.CHECKPOINTS:
            pairs = in_4_bits.logit_pairs(load(model=str(in_4_bits.FOLDER / name)), name)
            failed += [] if all((a - b).abs().max() < 1e-3 for a, b in pairs) else [name]
        error = _fp8_error(load, "blocks of 128")[1]
        failed += [] if error < FP8_TOLERANCE else ["fp8"]
        yield {"fp8_logits_error": error, "failed": failed}
    finally:
        leader.stop()
    assert not failed, f"two ranks give wrong results for {failed}"


def kernels_part():
    platforms = {dtype: choose_platform(shapes.DEVICE, dtype) for dtype in ("float32", "bfloat16")}
    for platform in platforms.values():
        for operation in platform.deferred:
            platform.try_deferred(operation)
    yield (report := {name: [*map(vars, b.checks.values())] for name, b in platforms.items()})
    failures = [c["failure"] for checks in report.values() for c in checks if c["failure"]]
    assert not failures, failures


def controlled_jobs(params):
    return [
        (kinds.PROMPT[n:], {"max_tokens": 16, "seed": n} | params | controls)
        for n, controls in enumerate(CONTROLS)
    ]


def sampling_part():
    """The golden cases are greedy and use no controls, so for the rest the CPU is the reference."""
    wrong = []
    for kind in kinds.KINDS:
        gpu, params = kinds.setup(kind, device=shapes.DEVICE, max_step_tokens=64)
        cpu, _ = kinds.setup(kind, max_step_tokens=64)
        yield {kind: (same := agree(gpu, cpu, controlled_jobs(params)))}
        wrong += [] if same else [kind]
    kinds.core_of.cache_clear()
    assert not wrong, f"{wrong} give other tokens or scores than on the CPU"


def lora_part():
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.with_adapter(Path(folder))
        gpu, cpu = (load(model=folder, lora=[f"a={folder}"]) for load in (load_tiny, cores.load))
    params = {"max_tokens": 16, "seed": 0, "logprobs": 0}
    jobs = [(kinds.PROMPT, params | {"adapter_id": name}) for name in ("a", None)]
    yield {"same": (same := agree(gpu, cpu, jobs) and agree(gpu, cpu, jobs[1:]))}
    assert same, "adapters give other tokens or scores than on the CPU"
    assert has_graphs(gpu), "no graphs"


def fp8_part():
    """Checkpoints with each kind of scale, beside transformers on the weights they stand for."""
    faults = []
    for scales in ("rows", "blocks of 128"):
        core, error = _fp8_error(load_tiny, scales)
        report = {"logits_error": error, "as_stored": in_fp8(core), "graphs": has_graphs(core)}
        yield {scales: report}
        faults += [] if error < FP8_TOLERANCE and in_fp8(core) and has_graphs(core) else [scales]
    assert not faults, f"FP8 checkpoints with {faults} are wrong, widened or without graphs"


def _fp8_error(load, scales):
    ids = list(range(10, 40))
    with tempfile.TemporaryDirectory() as name:
        checkpoints.mixture(folder := Path(name))
        peer = checkpoints.widened_peer(folder, checkpoints.store_in_fp8(folder, scales))
        core = load(model=name, dtype="bfloat16")
    logits = cores.logits(core, ids, list(range(1, len(ids) + 1)))
    return core, float(relative_error(logits, peer(torch.tensor([ids])).logits[0]))


def int4_part():
    """The golden 4-bit checkpoints in both types, and `--quantize int4` beside the exact model."""
    faults = []

    def check(name, core, pairs, tolerance):
        # The median over the rows, since a near tie in a router can send one to another expert.
        error = max(float(((a - b).norm(dim=1) / b.norm(dim=1)).median()) for a, b in pairs)
        tuned = "int4_linear" in core.card.kernels and has_graphs(core)
        faults.extend([] if error < tolerance and tuned else [name])
        return {name: {"logits_error": error, "tuned_with_graphs": tuned}}

    for name, (dtype, tolerance) in product(in_4_bits.CHECKPOINTS, INT4_TOLERANCES.items()):
        core = load_tiny(model=in_4_bits.FOLDER / name, dtype=dtype)
        yield check(f"{name} {dtype}", core, in_4_bits.logit_pairs(core, name), tolerance)
    options, ids = golden.options("llada2"), list(range(5, 45))
    core = load_tiny(**options | {"dtype": "bfloat16", "quantize": "int4"})
    pair = [
        cores.logits(each, ids, [len(ids)] * len(ids)) for each in (core, cores.load(**options))
    ]
    yield check("--quantize int4", core, [pair], 0.5)
    assert not faults, f"{faults} are wrong, or without tuned kernels or graphs"


def in_fp8(core):
    return {"fp8_linear", "fp8_experts"} <= core.card.kernels.keys()


def agree(gpu, cpu, jobs):
    for got, wanted in zip(cores.run(gpu, jobs), cores.run(cpu, jobs), strict=True):
        if got.failure or got.tokens != wanted.tokens:
            return False
        pairs = zip(got.scores, wanted.scores, strict=True)
        if any(abs(ours.logprob - theirs.logprob) > 1e-3 for ours, theirs in pairs):
            return False
    return True
