"""Drives an `EngineCore` by token ids."""

from dataclasses import dataclass, field

import numpy as np
import torch

from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.options import EngineOptions
from denoised.worker.config.resolve import resolve
from denoised.worker.engine.forward_batch import ROW_FIELDS, ForwardBatch
from denoised.worker.engine.load import load_core
from denoised.worker.kernels.batch import PAGE, Segment
from denoised.worker.messages import Ending, Failure, Request

_REQUEST_FIELDS = ("grammar", "reasoning", "deadline_s", "prompt_scored")


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    canvases: list = field(default_factory=list)
    nfe: int = 0
    cached_tokens: int = 0
    reason: str | None = None
    failure: str | None = None
    code: str | None = None
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None
    captures: dict = field(default_factory=dict)
    ending: Ending | None = None


def load(model, **options):
    options = {"device": "cpu", "dtype": "float32", **options}
    return load_core(EngineOptions(model=str(model), **options))


def request(core, key, prompt, *, suffix=(), final=(), nfe=0, snapshots=True, **params):
    own = {name: params.pop(name) for name in _REQUEST_FIELDS if name in params}
    resolved = resolve(SamplingParams(**params), core.card, str(key), len(prompt), len(suffix))
    return Request(
        str(key), list(prompt), resolved, list(suffix), list(final), nfe, snapshots, **own
    )


def step(core, outcomes):
    report = core.step()
    for update in report.updates:
        outcome = outcomes.setdefault(update.key, Outcome())
        assert outcome.reason is None and outcome.failure is None, "an update after the ending"
        if isinstance(update, Failure):
            outcome.failure, outcome.code = update.message, update.code
            continue
        outcome.tokens += update.tokens
        outcome.canvases += [] if update.canvas is None else [update.canvas]
        outcome.nfe, outcome.cached_tokens = update.nfe, update.cached_tokens
        outcome.scores += update.scores or []
        if update.prompt_scores:
            outcome.prompt_scores = (outcome.prompt_scores or []) + update.prompt_scores
        outcome.captures |= {each.name: each.text for each in update.captures}
        outcome.ending = update.ending
        outcome.reason = update.ending and update.ending.reason
    return report


def finish(core, outcomes):
    while core.busy:
        step(core, outcomes)
    return outcomes


def run(core, jobs):
    """Run (prompt, parameters) pairs together."""
    for key, (prompt, params) in enumerate(jobs):
        core.add(request(core, key, prompt, **params))
    outcomes = finish(core, {})
    return [outcomes[str(key)] for key in range(len(jobs))]


def run_one(core, prompt, **params):
    return run(core, [(prompt, params)])[0]


@torch.inference_mode()
def logits(core, ids, ends, rows=slice(None)):
    """One pass with no cache, in which row i sees the positions before ends[i]."""
    count = len(ids)
    positions = np.arange(count)
    columns = {"tokens": ids, "ends": ends, "slots": positions + PAGE}
    columns |= {"positions": positions, "anchors": positions}
    per_row = np.array([columns.get(name, positions * 0) for name in ROW_FIELDS])
    segment = Segment(slice(0, count), count, 0, "mixed", whole=True)
    batch = ForwardBatch(per_row, 1 + np.arange(-(-count // PAGE)), [segment], store=True)
    return core.executor.runner.forward(batch, {"rows": positions[rows]})[0].float().cpu()
