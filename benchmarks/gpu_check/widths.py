"""Checks on two layers at the released widths, which reach tiles and graphs that tiny ones miss."""

import random

import torch
from structlog.testing import capture_logs

from benchmarks.gpu_check import card, speed
from benchmarks.gpu_check.card import expect, expect_none, expect_tuned, expect_under, row_errors
from denoised.worker.errors import LoadError
from tests.support import cores

ROWS = (13, 32, 61, 125, 256, 509, 1021, 1100, 2100, 4096)
WORST_ROW = 0.8  # a row that took another expert stays under this; an unrelated one gives 1.4
_LAYERS, _KV_TOKENS, _COMPARED_ROWS = 2, 65536, 48


def check(name):
    model = speed.MODELS[name]
    shape = model.build(_LAYERS)
    plain = {"reference_kernels": True, "quantize": "none", "max_step_tokens": 256}
    wanted = _logits(model.load(shape, **plain, kv_tokens=_KV_TOKENS))
    core = model.load(shape, kv_tokens=_KV_TOKENS)
    yield expect_tuned("", core, *model.tuned)
    for rows, got in _logits(core).items():
        errors = row_errors(got, wanted[rows])
        yield expect_under(f"{rows} rows: logits error", errors.median(), model.tolerance)
        yield expect_under(f"{rows} rows: the worst row's", errors.max(), WORST_ROW)


def _logits(core):
    """Some rows' logits in a pass of each size, the last row's among them."""
    found = {}
    for rows in ROWS:
        draw = random.Random(rows)
        ids = draw.choices(speed.PROMPT_IDS, k=rows)
        some = sorted({*draw.choices(range(rows), k=_COMPARED_ROWS), rows - 1})
        found[rows] = cores.logits(core, ids, range(1, rows + 1), some)
    return found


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
    with card.only_free(1 << 30):
        try:
            model.load(shape)
        except LoadError as error:
            refusal = str(error)
    yield expect("a model that is too large", refusal, "does not fit" in str(refusal))
