"""The parts of the GPU check that ask whether tiny models give the right tokens."""

import gc
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from llguidance import LLMatcher
from safetensors.torch import save_file

from denoised.worker.kernels.choose import choose_backend
from tests.engine import kinds
from tests.support import cores, golden, oracles

CONTROLS = (
    {},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1, "typical_p": 0.9},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {"40": 2}, "min_tokens": 9},
    {"logprobs": 3},
    {"grammar": LLMatcher.grammar_from_regex("[a-f]{3}-[0-9]{30}")},
)


def release_then(work):
    gc.collect()
    torch.cuda.empty_cache()
    return work()


def check_kernels():
    backends = {dtype: choose_backend("cuda", dtype) for dtype in ("float32", "bfloat16")}
    return {dtype: [vars(check) for check in b.checks.values()] for dtype, b in backends.items()}


def load_tiny(**options):
    return release_then(partial(cores.load, **options, device="cuda", max_step_tokens=64))


def check_golden():
    """Float32 through the tuned kernels and the graphs: each case alone, then all together."""
    report = {"cases": 0, "failed": [], "without_graphs": []}
    for family in golden.FAMILIES:
        core, cases = load_tiny(**golden.options(family)), golden.cases(family)
        jobs = [(case.prompt, case.params) for case in cases]
        for case, job, mixed in zip(cases, jobs, cores.run(core, jobs), strict=True):
            (alone,) = cores.run(core, [job])
            if not (alone.tokens == mixed.tokens == case.tokens and alone.nfe <= case.passes):
                report["failed"].append(f"{family}/{case.name}")
        report["cases"] += len(cases)
        if core.card.kernels.get("step") != "cuda-graph":
            report["without_graphs"].append(family)
        del core
    return report


def golden_part():
    yield (report := check_golden())
    assert not report["failed"], f"wrong tokens in {report['failed']}"
    assert not report["without_graphs"], f"no graphs for {report['without_graphs']}"


def kernels_part():
    yield (report := check_kernels())
    failures = [c["failure"] for checks in report.values() for c in checks if c["failure"]]
    assert not failures, failures


def sampling_part():
    """The golden cases are greedy and use no controls, so for the rest the CPU is the reference."""
    for kind in kinds.KINDS:
        gpu, params = kinds.setup(kind, device="cuda", max_step_tokens=64)
        cpu, _ = kinds.setup(kind, max_step_tokens=64)
        jobs = [
            (kinds.PROMPT[n:], {"max_tokens": 16, "seed": n} | params | controls)
            for n, controls in enumerate(CONTROLS)
        ]
        yield {kind: (same := _agree(gpu, cpu, jobs))}
        assert same, f"{kind} gives other tokens or scores than on the CPU"
    kinds.core_of.cache_clear()


def lora_part():
    with tempfile.TemporaryDirectory() as folder:
        model = oracles.causal("qwen3", folder)
        pairs = {}
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear):
                pairs[f"base_model.model.{name}.lora_A.weight"] = layer.weight[:4].clone()
                pairs[f"base_model.model.{name}.lora_B.weight"] = layer.weight[:, :4].clone()
        save_file(pairs, Path(folder, "adapter_model.safetensors"))
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        gpu, cpu = (load(model=folder, lora=[f"a={folder}"]) for load in (load_tiny, cores.load))
    params = {"max_tokens": 16, "seed": 0, "logprobs": 0}
    jobs = [(kinds.PROMPT, params | {"adapter_id": name}) for name in ("a", None)]
    yield {"same": (same := _agree(gpu, cpu, jobs) and _agree(gpu, cpu, jobs[1:]))}
    assert same, "adapters give other tokens or scores than on the CPU"


def _agree(gpu, cpu, jobs):
    for got, wanted in zip(cores.run(gpu, jobs), cores.run(cpu, jobs), strict=True):
        if got.failure or got.tokens != wanted.tokens:
            return False
        pairs = zip(got.scores, wanted.scores, strict=True)
        if any(abs(ours.logprob - theirs.logprob) > 1e-3 for ours, theirs in pairs):
            return False
    return True
