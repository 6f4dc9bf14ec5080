"""Whatever the model writes, a grammar holds. `jsonschema` and `re` check the output."""

import json
import random
import re
from itertools import pairwise

import jsonschema
import pytest
import regex
import torch

from denoised.worker.grammar import matcher
from denoised.worker.messages import Reasoning
from denoised.worker.strategies import draft
from denoised.worker.text.structured_outputs import constraint_grammar, serialized
from tests.support import cores, kinds
from tests.support.kinds import KINDS, PROMPT

PATTERNS = [
    r"[0-9]{3}-[a-f]{2,5}",
    r"(ab|12|x){2,6}(true|null)?",
    r"the (cat|dog) sat on the [a-z]{1,4}\.",
    r"([A-Z][a-z]{0,3} ){3}!",
    r"a*",
    r"<\|[0-9]\|>[ab]",  # which spells a special token
]
SCHEMAS = [
    {"enum": ["yes", 12, None, [True]]},
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 120}, "maxItems": 3},
    {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "id": {"type": "string", "maxLength": 3}},
        "required": ["ok", "id"],
        "additionalProperties": False,
    },
    {"anyOf": [{"const": {"a": [1, 2]}}, {"type": "string", "pattern": "^[a-c]{2}[0-9]$"}]},
]
SETTINGS = {
    "temperature": [0.0, 1.0, 3.0],
    "top_k": [1, 5],
    "accept_threshold": [0.0, 0.2, 1.0],
    "max_denoising_steps": [1, 3],
    "unmask_order": ["entropy", "margin", "left_to_right"],
    "accept_factor": [2.0],
    "end_tokens_last": [True],
    "ignore_eos": [True],
    "min_tokens": [3],
    "repetition_penalty": [1.5],
    "typical_p": [0.5],
    "logprobs": [2],
}
FINISHED = ("grammar_completed", "eos_token_generated")


def grammar_of(**asked):
    return serialized(constraint_grammar(asked))


def random_params(rng, own):
    some = {name: rng.choice(SETTINGS[name]) for name in rng.sample(sorted(SETTINGS), 4)}
    return own | some | {"seed": rng.randrange(2**32), "max_tokens": rng.choice([5, 48, 48])}


def check_validity(kind, seed, **options):
    core, own = kinds.setup(kind, **options)
    rng = random.Random(f"{kind} {seed}")
    asked = [{"regex": pattern} for pattern in PATTERNS]
    asked += [{"json": schema, "whitespace_pattern": " ?"} for schema in SCHEMAS]
    jobs = [(PROMPT, random_params(rng, own) | {"grammar": grammar_of(**a)}) for a in asked]
    outcomes = cores.run(core, jobs)
    for constraint, (_, params), outcome in zip(asked, jobs, outcomes, strict=True):
        text = kinds.decode(core, outcome.tokens)
        assert outcome.reason in (*FINISHED, "max_new_tokens_reached"), (outcome.failure, params)
        if outcome.reason not in FINISHED:
            assert len(outcome.tokens) == params["max_tokens"]
            # A prefix is valid if the job, given room, can complete it.
            more = params | {"final": outcome.tokens, "max_tokens": 96, "ignore_eos": False}
            if "regex" in constraint:
                assert regex.fullmatch(constraint["regex"], text, partial=True), params
                continue
            rest = cores.run_one(core, PROMPT, **more)
            assert rest.reason in FINISHED
            text = kinds.decode(core, outcome.tokens + rest.tokens)
        if "regex" in constraint:
            assert re.fullmatch(constraint["regex"], text), params
        else:
            jsonschema.validate(json.loads(text), constraint["json"])
    return jobs, outcomes


@pytest.mark.parametrize("kind", KINDS)
def test_output_is_valid_or_a_valid_prefix(kind):
    check_validity(kind, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_output_is_valid_under_many_settings_and_with_few_pages(kind):
    for seed in range(1, 5):
        check_validity(kind, seed, kv_tokens=256, max_step_tokens=64)


@pytest.mark.parametrize("kind", ["multi-block", "canvas", "draft"])
def test_tokens_do_not_depend_on_how_long_masks_take_or_on_other_jobs(kind, monkeypatch):
    jobs, together = check_validity(kind, seed=9)
    monkeypatch.setattr(matcher, "_SLICE_S", -1)  # every mask is too slow for the step loop
    for job, outcome in list(zip(jobs, together, strict=True))[::2]:
        (alone,) = cores.run(kinds.setup(kind)[0], [job])
        assert (alone.tokens, alone.nfe) == (outcome.tokens, outcome.nfe)


@pytest.mark.parametrize("kind", KINDS)
def test_forced_text_takes_no_pass(kind):
    core, own = kinds.setup(kind)
    text = "forced text runs on over the edges of blocks"
    params = own | {"grammar": grammar_of(choice=[text]), "logprobs": 0}
    length = len(kinds.encode(core, text))
    whole, cut = (cores.run_one(core, PROMPT, max_tokens=n, **params) for n in (length, 9))
    assert (kinds.decode(core, whole.tokens), whole.reason) == (text, "grammar_completed")
    assert (cut.tokens, cut.reason) == (whole.tokens[:9], "max_new_tokens_reached")
    assert {(score.logprob, score.rank, score.step) for score in whole.scores} == {(0, 1, 0)}
    assert whole.nfe == cut.nfe == 0


def recite(core, ids, monkeypatch):
    """Make the model know a text. It is surer at some places, and beside a decided token."""
    script = torch.tensor(PROMPT + ids + [core.card.end_ids[0]] * 200)

    def logits(batch, rows):
        at = kinds.predicted_positions(core, batch, rows)
        shift = at - batch.positions[rows]
        helped = batch.tokens[(rows + shift - 1).clamp(min=0)] != (core.card.mask_id or -1)
        strength = 5 + (at * 7 % 5) + 3.0 * helped
        return torch.zeros(len(rows), core.card.vocab_size).scatter(
            1, script[at, None], strength[:, None]
        )

    monkeypatch.setattr(core.executor.runner.model, "logits", logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [None, 3])
def test_a_model_whose_choices_fit_takes_no_more_passes_and_few_calls(kind, steps, monkeypatch):
    core, own = kinds.setup(kind)
    text = '{"ok": true, "list": [12, 12, 12, 12, 12, 12, 12], "id": "the abc"}'
    ids = kinds.encode(core, text)
    recite(core, ids, monkeypatch)
    params = (
        own
        | {"temperature": 0, "max_tokens": 80}
        | ({"max_denoising_steps": steps} if steps else {})
    )
    free = cores.run_one(core, PROMPT, **params)
    assert free.tokens == ids
    calls, consume = [], matcher.Matcher.consume
    monkeypatch.setattr(
        matcher.Matcher, "consume", lambda m, run: calls.append(run) or consume(m, run)
    )
    schema = {"properties": {"ok": {}, "list": {}, "id": {}}, "required": ["ok", "list", "id"]}
    for asked in ({"json": schema}, {"json_object": True}, {"regex": ".*"}):
        calls.clear()
        guided = cores.run_one(core, PROMPT, grammar=grammar_of(**asked), **params)
        assert kinds.decode(core, guided.tokens) == text
        assert guided.nfe <= free.nfe
    if kind not in ("draft", "drafter", "self-speculation"):  # they try guesses on a copy
        assert len([run for run in calls if run]) <= guided.nfe < len(ids)


@pytest.mark.parametrize("kind", ["full", "shifted", "block", "editing", "canvas"])
def test_max_denoising_steps_still_bounds_a_blocks_passes(kind):
    core, own = kinds.setup(kind)
    params = own | {"max_denoising_steps": 2, "max_tokens": 24, "block_size": 8, "min_tokens": 24}
    outcome = cores.run_one(core, PROMPT[:8], grammar=grammar_of(regex="[a-c]*"), **params)
    assert len(outcome.tokens) == 24 and outcome.nfe <= 6


def test_drafts_do_not_change_constrained_and_penalised_text(monkeypatch):
    core, _ = kinds.setup("draft")
    grammar = grammar_of(regex=r"(\[[ab]{4,9}\] and [0-1]{6}, )+")
    params = {"grammar": grammar, "max_tokens": 70, "frequency_penalty": 0.05, "logprobs": 0}
    jobs = [(PROMPT, params | {"temperature": t, "seed": 1, "top_k": 2}) for t in (0, 0.5, 1.0)]
    drafted = cores.run(core, jobs)
    monkeypatch.setattr(draft.DraftAndVerify, "draft", lambda self: [])
    for quick, plain in zip(drafted, cores.run(core, jobs), strict=True):
        assert quick.tokens == plain.tokens
        logprobs = [[score.logprob for score in o.scores] for o in (quick, plain)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert quick.nfe < plain.nfe


@pytest.mark.parametrize("kind", ["block", "canvas", "draft"])
def test_named_captures_come_back_also_after_a_takeover(kind):
    core, own = kinds.setup(kind)
    lark = 'start: word "=" number ";"\nword[capture]: /[a-z]{3}/\nnumber[capture="n"]: /[0-9]{2}/'
    first = cores.run_one(core, PROMPT, grammar=lark, **own)
    for done in (len(first.tokens) - 2, len(first.tokens)):
        final = first.tokens[:done]
        second = cores.run_one(core, PROMPT, grammar=lark, final=final, **own)
        word, number = re.findall(r"\w+", kinds.decode(core, final + second.tokens))
        assert second.captures == {"word": word, "n": number}
        assert second.reason == "grammar_completed"


@pytest.mark.parametrize("kind", ["block", "canvas", "draft"])
def test_an_end_token_completes_the_capture_of_a_rule_that_could_go_on(kind):
    core, own = kinds.setup(kind)
    params = own | {"grammar": "start: word\nword[capture]: /[a-z]+/", "min_tokens": 4}
    params |= {"logit_bias": {str(core.card.end_ids[0]): 100}}
    ended, cut = (cores.run_one(core, PROMPT, max_tokens=n, **params) for n in (9, 4))
    assert (ended.captures, cut.captures) == ({"word": kinds.decode(core, ended.tokens)}, {})


@pytest.mark.parametrize("kind", ["full", "multi-block", "canvas", "draft"])
def test_a_grammars_temperature_overrides_the_requests(kind, monkeypatch):
    core, own = kinds.setup(kind)
    recite(core, kinds.encode(core, "q" * 40), monkeypatch)

    def parts(first, second, temperature):
        lark = f"""start: /[a-z]{{4}}/ "q" a "q" b
            a[temperature={first}]: /[c-z]{{8}}/
            b[temperature={second}]: /[c-z]{{8}}/"""
        outcome = cores.run_one(core, PROMPT, grammar=lark, temperature=temperature, seed=1, **own)
        text = kinds.decode(core, outcome.tokens)
        return [set(text[a:b]) == {"q"} for a, b in pairwise((0, 5, 14, 22))]

    assert parts(50, 0, temperature=0) == [True, False, True]
    assert parts(0, 50, temperature=50)[1:] == [True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_goes_on_after_reasoning_that_was_closed_for_it(kind):
    core, own = kinds.setup(kind)
    closing = (
        1
        if kind == "draft"
        else next(t for t in range(127, 0, -1) if t not in (core.card.mask_id, *core.card.end_ids))
    )
    lark = f"start: /(?s:.*)/ <[{closing}]> /[0-9]{{3}}/"
    params = {"reasoning": Reasoning(0, closing, inside=True), "max_thinking_tokens": 6}
    params |= {"logit_bias": {str(closing): -100}, "grammar": lark, "max_tokens": 40, "seed": 3}
    outcome = cores.run_one(core, PROMPT, **own | params)
    at = outcome.tokens.index(closing)
    assert at == 6 or (kind == "draft" and "\ufffd" in kinds.decode(core, outcome.tokens[:6]))
    assert re.fullmatch("[0-9]{3}", kinds.decode(core, outcome.tokens[at + 1 :]))
    assert outcome.reason == "grammar_completed"
