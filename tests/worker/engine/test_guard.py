"""Whatever a job's strategy, guide or unmask order raises, and wherever, fails that job alone."""

from dataclasses import replace
from functools import cache

import pytest

from denoised.worker.engine import sequence
from denoised.worker.engine.core import EngineCore
from denoised.worker.errors import JobError
from denoised.worker.grammar.work import Redraw
from denoised.worker.sampling.step import Candidates, Controls
from denoised.worker.strategies.block import BlockCausal
from denoised.worker.strategies.canvas import RandomCanvas
from denoised.worker.strategies.masked import MaskedGuide
from tests.support import cores, kinds

FAULTY = 2  # its seed
PROMPT = list(range(20, 57))
METHODS = [
    *((BlockCausal, name) for name in ("__init__", "step_input", "apply", "reusable", "sees")),
    *((BlockCausal, name) for name in ("canvas", "written", "provisional", "can_recompute")),
    (BlockCausal, "make_guide"),
    *((MaskedGuide, name) for name in ("__init__", "prepare", "constrain", "apply", "_advance")),
]


def core():
    return kinds.core_of("sdar", kv_tokens=144)  # so few pages that jobs are preempted


def add(seeds, guided=False, **faulty):
    for seed in seeds:
        params = {"max_tokens": 24, "min_tokens": 24, "seed": seed, "presence_penalty": 1.0}
        params |= {"grammar": "start: /[a-z]+/"} if guided else {}
        params |= faulty if seed == FAULTY else {}
        core().add(cores.request(core(), seed, [seed, *PROMPT], **params))


@cache
def undisturbed(guided):
    add([1, 3], guided)
    return {key: outcome.tokens for key, outcome in cores.finish(core(), {}).items()}


def check(code, guided=False, **faulty):
    add([1, 3, FAULTY], guided, **faulty)
    outcomes = cores.finish(core(), {})
    failed = outcomes.pop(str(FAULTY))
    assert failed.code == code
    assert {key: outcome.tokens for key, outcome in outcomes.items()} == undisturbed(guided)
    return failed.failure


def break_method(monkeypatch, owner, method, error):
    really = getattr(owner, method)

    def faulty(self, *arguments, **keywords):
        result = really(self, *arguments, **keywords)
        if self.params.seed == FAULTY:
            raise error
        return result

    monkeypatch.setattr(owner, method, faulty)


@pytest.mark.parametrize(("owner", "method"), METHODS)
def test_an_exception_fails_only_its_own_job(owner, method, monkeypatch):
    break_method(monkeypatch, owner, method, IndexError())
    check("internal", guided=owner is MaskedGuide or method == "make_guide")


def test_a_job_error_reaches_the_caller_as_it_is(monkeypatch):
    break_method(monkeypatch, BlockCausal, "reusable", JobError("unsupported", "No."))
    check("unsupported")


def test_an_exception_while_a_job_is_aborted_ends_it_with_an_error(monkeypatch):
    add([FAULTY])
    break_method(monkeypatch, BlockCausal, "written", KeyError())
    core().abort(str(FAULTY))
    assert cores.finish(core(), {})[str(FAULTY)].code == "internal"


def test_a_step_input_that_is_no_batch_fails_only_its_own_job(monkeypatch):
    really = BlockCausal.step_input

    def step_input(strategy, chunk):
        made = really(strategy, chunk)
        short = [replace(span, ends=span.ends[1:]) for span in made.spans]
        return replace(made, spans=short) if strategy.params.seed == FAULTY else made

    monkeypatch.setattr(BlockCausal, "step_input", step_input)
    check("internal")


def as_plugin(monkeypatch, parent=BlockCausal, **methods):
    plugin = type("Plugin", (parent,), methods | {"__module__": "a_plugin"})

    def create(request, *rest):
        return (plugin if request.params.seed == FAULTY else parent)(request, *rest)

    monkeypatch.setattr(parent, "create", create)


@pytest.mark.parametrize(
    ("part", "field", "change", "cause"),
    [
        ("candidates", "rows", lambda rows: [10**6 for _ in rows], "1000000 in Candidates.rows"),
        ("candidates", "rows", lambda rows: [-1 for _ in rows], "-1 in Candidates.rows"),
        ("candidates", "rows", lambda rows: [], "one row per position"),
        ("candidates", "controls", lambda _: Controls(pinned=[10**6]), "in Controls.pinned"),
        ("candidates", "controls", lambda _: Controls(pinned=[7] * 99), "pinned than positions"),
        ("candidates", "controls", lambda _: Controls(given=[10**6]), "in Controls.given"),
        ("spans", "tokens", lambda tokens: [10**6, *tokens[1:]], "Span.tokens"),
        ("spans", "ends", lambda ends: [end + 99 for end in ends], "Span.ends"),
        ("spans", "start", lambda _: -1, "Span.start"),
        ("spans", "sequence", lambda _: -1, "Span.sequence"),
        ("spans", "canvas", lambda _: True, "random_canvas"),
        ("spans", "conditioned", lambda _: True, "not a canvas"),
        (None, "spans", lambda _: [], "no spans"),
        (None, "reach", lambda _: 10**6, "StepInput.reach"),
        (None, "drafts_with", lambda _: "drafter", "none is loaded"),
    ],
)
def test_a_plugin_s_index_out_of_range_fails_only_its_own_job(
    part, field, change, cause, monkeypatch
):
    def changed(record):
        return replace(record, **{field: change(getattr(record, field))})

    def step_input(strategy, chunk):
        made = BlockCausal.step_input(strategy, chunk)
        if part is None:
            return changed(made)
        return replace(made, **{part: [*map(changed, getattr(made, part))]})

    as_plugin(monkeypatch, step_input=step_input)
    assert cause in check("internal")


@pytest.mark.parametrize("fault", ["fewer candidates", "a shorter block", "no canvas"])
def test_a_canvas_that_is_not_one_whole_block_fails_only_its_own_job(fault, monkeypatch):
    def step_input(strategy, chunk):
        made = RandomCanvas.step_input(strategy, chunk)
        (*before, span), (whole,) = made.spans, made.candidates
        if fault == "no canvas":
            return replace(made, spans=[*before, replace(span, canvas=False)])
        if fault == "a shorter block":
            span = replace(span, tokens=span.tokens[:-1], ends=[end - 1 for end in span.ends[1:]])
        fewer = replace(whole, positions=whole.positions[:-1], rows=whole.rows[:-1])
        return replace(made, spans=[*before, span], candidates=[fewer])

    own, params = kinds.setup("canvas")
    jobs = [(kinds.PROMPT, params | {"max_tokens": 8, "seed": seed}) for seed in (1, FAULTY, 3)]
    first, last = cores.run(own, jobs[::2])
    as_plugin(monkeypatch, RandomCanvas, step_input=step_input)
    outcomes = cores.run(own, jobs)
    assert [outcome.tokens for outcome in outcomes] == [first.tokens, [], last.tokens]
    assert "one whole block" in outcomes[1].failure


@pytest.mark.parametrize("row", [10**6, -1])
def test_a_redraw_of_a_row_out_of_range_fails_only_its_own_job(row, monkeypatch):
    def advance(strategy, *_):
        yield Redraw(Candidates([strategy.settled], [row], quota=1), strategy.params)

    as_plugin(monkeypatch, advance=advance)
    check("internal")


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_plugin_may_inherit_any_built_in_strategy(kind, monkeypatch):
    """Their step inputs pass the check, up to the very end of the context."""
    monkeypatch.setattr(sequence, "is_from_plugin", lambda _: True)
    own, params = kinds.setup(kind)
    short = EngineCore(replace(own.card, context_length=64), own.scheduler, own.executor)
    params = params | {"max_tokens": 64, "ignore_eos": True}
    jobs = [params, params | {"grammar": "start: /[a-z]+/", "ignore_eos": False, "max_tokens": 8}]
    if own.card.decoding.traits.prompt_scoring != "none":
        jobs.append(params | {"prompt_logprobs": 1, "max_tokens": 1})
    outcomes = cores.run(short, [(kinds.PROMPT * 3, job) for job in jobs])
    assert [outcome.failure for outcome in outcomes] == [None] * len(jobs)


@pytest.mark.parametrize("order", [lambda c: 1 / 0, lambda c: c.probability.sum()])
def test_an_unmask_order_that_fails_in_a_pass_fails_only_the_jobs_that_use_it(order, monkeypatch):
    monkeypatch.setitem(core().executor.runner.sampler._orders, "margin", order)
    check("internal", unmask_order="margin")
