"""Checks on two layers at the released widths, which reach tiles and graphs that tiny ones miss."""

import random
from functools import partial
from unittest.mock import patch

import torch
from structlog.testing import capture_logs

from benchmarks import shapes
from benchmarks.gpu_check import card, speed
from benchmarks.gpu_check.card import expect, expect_none, expect_tuned, expect_under, row_errors
from denoised.worker.engine import load
from denoised.worker.errors import LoadError
from tests.support import cores

ROWS = (13, 32, 61, 125, 256, 509, 1021, 1100, 2100, 4096)
WORST_ROW = 0.8  # a row that took another expert stays under this; an unrelated one gives 1.4
_SAMPLING = ({"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1})
_LAYERS, _KV_TOKENS, _COMPARED_ROWS = 2, 65536, 48


def check(name):
    model = speed.MODELS[name]
    shape = model.build(_LAYERS)
    plain = {"reference_kernels": True, "quantize": "none", "max_step_tokens": 256}
    wanted = _logits(model.load(shape, **plain, kv_tokens=_KV_TOKENS))
    core = model.load(shape, kv_tokens=_KV_TOKENS)
    yield expect_tuned("", core, "sampler", *model.tuned)
    for rows, got in _logits(core).items():
        errors = row_errors(got, wanted[rows])
        yield expect_under(f"{rows} rows: logits error", errors.median(), model.tolerance)
        yield expect_under(f"{rows} rows: the worst row's", errors.max(), WORST_ROW)
    yield from _sampler_graphs(core, model)


def _sampler_graphs(core, model):
    """A graph decides what the sampler does without one, and its step never waits for the GPU."""
    params = model.job | {"max_tokens": 32, "max_denoising_steps": 4, "snapshots": False}
    runner = core.executor.runner

    def run(batch, run=runner.run):
        card.cuda.set_sync_debug_mode("error" if runner.sampler_graph(batch) else "default")
        try:
            return run(batch)
        finally:
            card.cuda.set_sync_debug_mode("default")

    for count in sorted({1, 3, model.batch}):
        jobs = [(speed.prompt(n), params | _SAMPLING[n % 3] | {"seed": n}) for n in range(count)]
        cores.run(core, jobs)  # so that both find the prompts cached, and make the same passes
        with speed.without(core, "sampler_graphs"):
            wanted = cores.run(core, jobs)
        with (
            patch.object(runner, "run", run),
            patch.object(runner, "replay_sampler", wraps=runner.replay_sampler) as replay,
        ):
            got = cores.run(core, jobs)
        wrong = [n for n, job in enumerate(got) if job.failure or job.tokens != wanted[n].tokens]
        yield expect_none(f"{count} jobs: changed by the sampler's graphs", wrong)
        yield expect(f"{count} jobs: passes on those graphs", replay.call_count, replay.called)


def _logits(core):
    """Some rows' logits in a pass of each size, the last row's among them."""
    found = {}
    for rows in ROWS:
        draw = random.Random(rows)
        ids = draw.choices(speed.PROMPT_IDS, k=rows)
        some = sorted({*draw.choices(range(rows), k=_COMPARED_ROWS), rows - 1})
        found[rows] = cores.logits(core, ids, range(1, rows + 1), some)
    return found


def self_conditioning():
    """The sparse product beside the dense one. Random weights give only flat distributions."""
    kernels = load.choose_platform(shapes.DEVICE, "bfloat16").kernels
    yield expect("tuned", (tuned := "expectation" in kernels.tuned), tuned)
    size, hidden = (shapes.DIFFUSION_GEMMA[key] for key in ("vocab_size", "hidden_size"))
    table = torch.randn(size, hidden, device=shapes.DEVICE, dtype=torch.bfloat16)
    for name, spread in {"flat": 1, "between": 8, "peaked": 30}.items():
        weights = (spread * torch.randn(256, size, device=shapes.DEVICE)).softmax(1).bfloat16()
        got, wanted = kernels.expectation(weights, table), weights.float() @ table.float()
        yield expect_under(f"{name}: error", row_errors(got, wanted).max(), 2e-2)
        for kind, product in {"sparse": kernels.expectation, "dense": torch.matmul}.items():
            yield {f"{name}: {kind} ms": 1000 * card.least_s(partial(product, weights, table), 10)}


def memory():
    """With the card nearly full, jobs end as before in smaller passes, and a load is refused."""
    model = speed.MODELS["llada_8b"]
    shape = model.build(_LAYERS)
    core = model.load(shape, dtype="float32")  # in which the batch hardly changes a token
    params = model.job | {"max_tokens": 32, "max_denoising_steps": 2}
    jobs = [(speed.prompt(job), params) for job in range(model.batch)]
    wanted = cores.run(core, jobs)
    with card.only_free(400 << 20), capture_logs() as logs:
        got = cores.run(core, jobs)
    shrunk = [log["rows"] for log in logs if log["event"].startswith("out of memory")]
    yield expect("rows at each out-of-memory", shrunk, shrunk)
    for label, outcomes in {"while short": got, "afterwards": cores.run(core, jobs)}.items():
        yield expect_none(f"failures {label}", [job.failure for job in outcomes if job.failure])
        same = torch.tensor([a.tokens == b.tokens for a, b in zip(outcomes, wanted, strict=True)])
        yield expect(f"jobs unchanged {label}", int(same.sum()), same.float().mean() >= 0.9)
    del core
    refusal = None
    with card.only_free(2 << 30):
        try:
            model.load(shape)
        except LoadError as error:
            refusal = str(error)
    yield expect("a model that is too large", refusal, "does not fit" in str(refusal))
