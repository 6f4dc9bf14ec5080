"""The engine's steps at released shapes, with random weights. Times include the host's work."""

import random
import statistics
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod
from unittest.mock import patch

import torch
from torch.profiler import profile

from benchmarks import plain_loop, shapes
from benchmarks.gpu_check import card
from benchmarks.gpu_check.card import expect, expect_tuned, expect_under
from denoised.worker.kernels.self_test import relative_error
from denoised.worker.messages import Failure
from tests.support import cores

PROMPT, PROMPT_IDS = 128, range(1000, 100_000)
PROFILED = torch.autograd.DeviceType.CUDA
LOGITS_TOLERANCE = 0.3  # between two bfloat16 passes through 32 random layers; a wrong one gives 1
# Random weights are sure of nothing, so these decide a fixed number of tokens in each step.
_FIXED = {"temperature": 0, "accept_threshold": 1, "ignore_eos": True}
LLADA_JOB = _FIXED | {"max_tokens": 128, "max_denoising_steps": 16, "cache_mode": "dual"}
SDAR_JOB = _FIXED | {"max_tokens": 48, "max_denoising_steps": 4}
GEMMA_JOB = {"max_tokens": 256, "max_denoising_steps": 24, "diffusion_eb_confidence": 1e-30}
GEMMA_JOB |= {"ignore_eos": True}


@dataclass(frozen=True)
class Model:
    build: object  # its `Shape`, given a number of layers or none
    job: dict
    rows: int  # the most that a job feeds in a step once its prompt is cached
    batch: int  # the jobs of a full batch
    options: dict = field(default_factory=dict)
    tuned: tuple = ()  # the operations that its format needs
    tolerance: float = 0.05  # of two layers' logits, from the reference kernels' in bfloat16

    def load(self, shape, **options):
        card.free_memory()
        return shape.core(**{"max_batch": max(64, self.batch)} | self.options | options)


def _in_fp8_blocks(*layers):
    return shapes.llada_8b(*layers).in_fp8_blocks()


def _in_nvfp4(*layers):
    return shapes.diffusion_gemma(*layers).in_nvfp4()


_GEMMA, _FP8 = (GEMMA_JOB, 256, 16), ("fp8_linear", "fp8_experts")
MODELS = {
    "llada_8b": Model(shapes.llada_8b, LLADA_JOB, 32, 64),
    "llada_8b_fp8_blocks": Model(_in_fp8_blocks, LLADA_JOB, 32, 64, {}, _FP8, 0.25),
    "sdar_8b": Model(shapes.sdar_8b, SDAR_JOB, 8, 256),
    "gemma_bfloat16": Model(shapes.diffusion_gemma, *_GEMMA),
    "gemma_fp8": Model(shapes.diffusion_gemma, *_GEMMA, {"quantize": "fp8"}, _FP8, 0.35),
    "gemma_fp8_head": Model(
        shapes.diffusion_gemma, *_GEMMA, {"quantize": "fp8", "fp8_head": True}, _FP8, 0.35
    ),
    "gemma_nvfp4": Model(_in_nvfp4, *_GEMMA, {}, ("int4_experts",)),
    "gemma_int4": Model(
        shapes.diffusion_gemma, *_GEMMA, {"quantize": "int4"}, ("int4_experts",), 0.5
    ),
}


@dataclass(frozen=True)
class Step:
    seconds: float
    inputs: list  # a StepInput for each job


def prompt(seed):
    return random.Random(seed).choices(PROMPT_IDS, k=PROMPT)


def run_steps(core, jobs, params):
    """Every pass of these jobs."""
    scheduled, schedule = [], core.scheduler.schedule

    def recording():
        seqs, rows = schedule()
        scheduled[:] = [seq.step_input for seq in seqs]
        return seqs, rows

    for job in range(jobs):
        core.add(cores.request(core, job, prompt(job), snapshots=False, **params | {"seed": job}))
    found = []
    with patch.object(core.scheduler, "schedule", recording):
        while core.busy:
            report = core.step()
            failures = [update for update in report.updates if isinstance(update, Failure)]
            assert not failures, failures[0]
            found += [Step(report.seconds, scheduled.copy())] if report.jobs else []
    return found


def steady_steps(core, model, jobs, **params):
    """The passes that feed no prompt, and of those the ones with the most jobs."""
    found = run_steps(core, jobs, model.job | params)
    found = [step for step in found if all(each.rows <= model.rows for each in step.inputs)]
    most = max(len(step.inputs) for step in found)
    return [step for step in found if len(step.inputs) == most]


def median_ms(found):
    return 1000 * statistics.median(step.seconds for step in found)


@contextmanager
def without(core, *graphs):
    """Run eagerly what the runner's graphs of these names would."""
    tables = [getattr(core.executor.runner, name) for name in graphs]
    kept = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    yield
    for table, graph in zip(tables, kept, strict=True):
        table.update(graph)


class DenseCosts:
    """What a step of a dense model must read and compute, by its tensors' shapes."""

    def __init__(self, shape):
        sizes = {name: size for name, size in shape.shapes.items() if len(size) == 2}
        sizes = {name: size for name, size in sizes.items() if name.endswith(".weight")}
        in_layers = {name: size for name, size in sizes.items() if any(map(str.isdigit, name))}
        self.layers = sum(map(prod, in_layers.values()))
        self.head = max(prod(size) for name, size in sizes.items() if name not in in_layers)
        first = {name.split(".")[-2]: size for name, size in in_layers.items() if ".0." in name}
        self.queries = sum(size[0] for name, size in in_layers.items() if "q_proj" in name)
        keys = ("q_proj", "k_proj", "v_proj")
        self.layer_end = sum(prod(size) for name, size in first.items() if name not in keys)

    def flop(self, step_input):
        """Only the rows that are decided need the head, and the end of the last layer."""
        row = self.layers - self.layer_end + 2 * step_input.reach * self.queries
        return 2 * (step_input.rows * row + step_input.logit_rows * (self.layer_end + self.head))

    def share(self, found, rates):
        flop = sum(self.flop(each) for step in found for each in step.inputs)
        return flop / sum(step.seconds for step in found) / rates["tflop_per_s"] / 1e12


def steps(name):
    model, rates = MODELS[name], card.rates()
    shape, started = model.build(), time.perf_counter()
    core = model.load(shape)
    yield rates | {"load_s": time.perf_counter() - started}
    yield expect_tuned("", core, "sampler", *model.tuned)
    one, full = (partial(steady_steps, core, model, jobs) for jobs in (1, model.batch))
    one()
    yield {"step_ms": (step_ms := median_ms(one()))}
    full()
    found = full()
    yield {"batch_jobs": len(found[0].inputs), "batch_step_ms": median_ms(found)}
    if name in ("llada_8b", "sdar_8b"):
        costs = DenseCosts(shape)
        read_ms = 2 * (costs.layers + costs.head) / rates["tb_per_s"] / 1e9
        yield {"weights_read_ms": read_ms, "step_over_read": step_ms / read_ms}
        yield expect("batch_jobs", (jobs := len(found[0].inputs)), jobs == model.batch)
        yield {"share_of_matmul": costs.share(found, rates)}
        sampled = full(temperature=0.6, top_k=20, top_p=0.95)  # as SDAR's release advises
        yield {"share_of_matmul_sampled": costs.share(sampled, rates)}
    for graphs in ("sampler_graphs", "replays"):
        with without(core, graphs):
            yield {f"without_{graphs}": _step_times(core, model)}
    runner = core.executor.runner
    with torch.inference_mode():
        states = torch.randn_like(runner.hidden[: model.rows])
        yield {"head_ms": 1000 * card.least_s(partial(runner.model.head, states, None), 10)}
    # Last, since the profiler slows every launch after it.
    yield {"profile": _profile(core, model, 1), "batch_profile": _profile(core, model, model.batch)}


def untuned(name):
    """Beside `steps`, this shows what measuring the tile sizes gains."""
    model = MODELS[name]
    core = model.load(model.build(), autotune_s=0)
    yield expect_tuned("", core, "sampler", *model.tuned)
    _step_times(core, model)
    yield _step_times(core, model)


def _step_times(core, model):
    return {
        "step_ms": median_ms(steady_steps(core, model, 1)),
        "batch_step_ms": median_ms(steady_steps(core, model, model.batch)),
    }


def _profile(core, model, jobs):
    """The kernels of one steady step: their number, and the costliest ones' times."""
    for job in range(jobs):
        core.add(cores.request(core, job, prompt(job), snapshots=False, **model.job))
    for _ in range(3 + jobs * PROMPT // 4096):  # past the prompts
        core.step()
    with profile() as profiler:
        report = core.step()
    for job in range(jobs):
        core.drop(str(job))
    counts, times = Counter(), Counter()
    for event in profiler.events():
        if event.device_type == PROFILED:
            counts[event.name[:80]] += 1
            times[event.name[:80]] += event.time_range.elapsed_us() / 1000
    return {
        "rows": report.rows,
        "kernels": counts.total(),
        "busy_ms": times.total(),
        "costliest": [
            f"{ms:.3f} ms in {counts[key]} of {key}" for key, ms in times.most_common(25)
        ],
    }


def llada_peer(name):
    model = MODELS[name]
    core = model.load(shape := model.build())
    for mode in ("dual", "none"):
        job = partial(run_steps, core, 1, model.job | {"cache_mode": mode})
        yield {f"job_s_cache_{mode}": card.least_s(job)}
    logits = cores.logits(core, prompt(0), [PROMPT] * PROMPT)
    del core, job
    card.free_memory()
    peer = shape.peer()
    with torch.inference_mode():
        wanted = peer(torch.tensor([prompt(0)], device=peer.device)).logits[0].cpu()
    yield expect_under("logits error", relative_error(logits, wanted), LOGITS_TOLERANCE)
    loop = partial(plain_loop.denoise, peer, prompt(0), shapes.LLADA_MASK, 128, 32, 2)
    yield {"job_s_transformers": card.least_s(loop, rounds=2)}


def gemma_peer(name):
    peer = MODELS[name].build().peer()
    ids = torch.tensor([prompt(0)], device=peer.device)
    generate = partial(
        peer.generate, ids, max_new_tokens=256, max_denoising_steps=24, confidence_threshold=1e-30
    )
    # The step's time depends on how many experts the random routers reach.
    starts, used = [], []
    hooks = [
        layer.router.register_forward_hook(lambda _, __, out: used.append(len(out[2].unique())))
        for layer in peer.model.decoder.layers
    ]
    generate()
    for hook in hooks:
        hook.remove()
    # Its loop waits for the device after each step. As with ours, the prompt is left out.
    peer.model.decoder.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    generate()
    yield {
        "step_ms": 1000 * statistics.median(b - a for a, b in pairwise(starts)),
        "experts_used_of_128": statistics.mean(used),
    }
