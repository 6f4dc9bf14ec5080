"""`Engine` for research: a sweep in one batch, every step's canvas, and a random order."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from denoised.worker import Engine, JobError, LoadError
from tests.support import golden, loops
from tests.support.tiny_models import build_chat_model

PROMPT = loops.prompts(11)[0]
EXACT = {"temperature": 0, "max_tokens": 8, "block_size": 8, "ignore_eos": True}
EXACT |= {"preset": "reference"}


@cache
def engine_of(family):
    return Engine(**golden.options(family), device="cpu")


def test_each_prompt_has_its_own_parameters_and_all_share_a_batch(monkeypatch):
    engine, cases = engine_of("llada"), golden.cases("llada")
    jobs, step = [], engine._core.step
    monkeypatch.setattr(engine._core, "step", lambda: jobs.append((r := step()).jobs) or r)
    replies = engine.generate([c.prompt for c in cases], [c.params for c in cases], max_tokens=1)
    assert [reply.token_ids for reply in replies] == [case.tokens for case in cases]
    assert max(jobs) == len(cases)


@pytest.mark.parametrize("per_prompt", [[{}], [{}, {}, {}], {"seed": 1, "top_k": 2}, [{}, 3], 3])
def test_per_prompt_must_have_a_map_for_each_prompt(per_prompt):
    with pytest.raises(JobError, match="each of the 2 prompts"):
        engine_of("llada").stream([PROMPT, PROMPT], per_prompt)


def test_a_stream_has_every_canvas_and_the_confidences_of_a_plain_loop():
    steps = list(engine_of("llada").stream([PROMPT], **EXACT))
    loop, written = loops.Loop("llada", PROMPT), {}
    loop.ids += [loop.mask] * 8
    block = range(len(PROMPT), len(loop.ids))
    assert [step.nfe for step in steps] == list(range(1, 9))
    for step in steps:
        loop.look([len(loop.ids)] * len(loop.ids))
        written |= {at: loop.confidence[at] for at in loop.masks(block)}
        loop.write(loop.pick(block, 1))
        assert step.token_ids == loop.output
        assert step.confidences == pytest.approx([written[at] for at in block], abs=1e-4)
        assert step.final_count == [*loop.output, loop.mask].index(loop.mask)
    assert [step.reply and step.reply.token_ids for step in steps] == [None] * 7 + [loop.output]


def test_a_confidence_moves_with_its_token():
    cases = golden.cases("llada2_2")
    own = [case.params | {"logprobs": 0} for case in cases]
    steps = engine_of("llada2_2").stream([case.prompt for case in cases], own)
    last = {step.index: step for step in steps if step.reply}
    for index, case in enumerate(cases):
        # A logprob has no bans, so it is the confidence unless the token was drawn again.
        pairs = list(zip(last[index].confidences, last[index].reply.logprobs, strict=False))
        assert len(pairs) == len(case.tokens)
        for confidence, detail in pairs:
            assert detail.rank > 1 or confidence == pytest.approx(2.718282**detail.logprob, 1e-3)


def test_a_long_stream_skips_no_step_and_has_its_text(tmp_path):
    engine = Engine(build_chat_model(tmp_path), dtype="float32", device="cpu")
    forced = {"structured_outputs": {"grammar": 'start: "' + "\\x01\\x02" * 520 + '" /[a-z]{40}/'}}
    steps = list(engine.stream(["Go"], max_tokens=1100, seed=1, **forced))
    assert len(steps[0].token_ids) > 1024 and set(steps[0].confidences[:1024]) == {1}
    passes = [step.nfe for step in steps[1:]]  # the forced text has none
    assert passes == list(range(passes[0], steps[-1].reply.nfe + 1)) and len(passes) > 9
    assert steps[-1].text.startswith(steps[-1].reply.text)  # a draft may follow


def test_a_paused_stream_blocks_no_other_call_and_a_closed_one_frees_the_engine():
    engine = engine_of("llada")
    whole = [step.token_ids for step in engine.stream([PROMPT], **EXACT)]
    paused, left = engine.stream([PROMPT], **EXACT), engine.stream([PROMPT], max_tokens=200)
    first, _ = next(paused), next(left)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: engine.generate([PROMPT], **EXACT)[0], range(3)))
    assert [reply.token_ids for reply in replies] == [whole[-1]] * 3
    assert [step.token_ids for step in (first, *paused)] == whole
    del left
    assert not engine._core.busy


def test_the_random_order_is_uniform_and_follows_the_seed_alone():
    def firsts(seeds):
        own = [{"seed": seed} for seed in seeds]
        params = EXACT | {"max_tokens": 4, "max_nfe": 1, "unmask_order": "random"}
        steps = engine_of("llada").stream([PROMPT] * len(own), own, **params)
        mask = engine_of("llada").card.mask_id
        found = {s.index: [token != mask for token in s.token_ids].index(True) for s in steps}
        return [found[index] for index in range(len(own))]

    chosen = firsts(range(400))
    chi_squared = sum((Counter(chosen)[at] - 100) ** 2 / 100 for at in range(4))
    assert chi_squared < 16.3  # the 99.9th percentile, with three degrees of freedom
    assert firsts(range(19, -1, -1)) == chosen[:20][::-1]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("steps", "max_denoising_steps"), ("gen_length", "max_tokens"), ("remasking", "unmask_order")],
)
def test_a_papers_name_gets_an_error_that_gives_ours(theirs, ours):
    with pytest.raises(JobError, match=f"^{theirs} is not a known parameter. Use {ours}"):
        engine_of("llada").generate([PROMPT], **{theirs: 8})
    with pytest.raises(LoadError, match=f"Use {ours}"):
        Engine(**golden.options("llada"), defaults={theirs: 8})
