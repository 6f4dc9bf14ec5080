"""`logprobs` and `prompt_logprobs`, against transformers and against passes with no cache."""

import pytest
import torch

from denoised.worker.errors import JobError
from tests.support import cores, kinds, oracles
from tests.support.kinds import KINDS, PROMPT

NOT_MASKED = ("gemma", "llama", "dflash", "nemotron")  # in how they read a prompt

LONG = [(7 * n * n + 5) % 80 + 10 for n in range(90)]


def logprobs(logits, banned):
    logits = logits.double().clone()
    if banned is not None:
        logits[banned] = -torch.inf
    return logits.log_softmax(0)


def check(score, token, logits, banned=None, alternatives=3):
    logs = logprobs(logits, banned)
    assert score.logprob == pytest.approx(float(logs[token]), abs=2e-3)
    assert score.rank == 1 + int((logs > logs[token]).sum())
    best = logs.topk(alternatives)
    assert [token for token, _ in score.top] == best.indices.tolist()
    assert [logprob for _, logprob in score.top] == pytest.approx(best.values.tolist(), abs=2e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return oracles.causal("llama", folder), folder


@pytest.mark.parametrize("options", [{}, {"max_step_tokens": 16}], ids=["whole", "in-pieces"])
def test_a_causal_models_scores_are_those_of_transformers(llama, options):
    model, core = llama[0], cores.load(llama[1], **options)
    params = {
        "temperature": 0.6,
        "repetition_penalty": 1.3,
        "top_k": 9,
        "max_tokens": 20,
        "seed": 1,
    }
    plain = cores.run_one(core, LONG, **params)  # which leaves the prompt in the prefix cache
    scored = cores.run_one(core, LONG, logprobs=3, prompt_logprobs=3, **params)
    assert scored.tokens == plain.tokens
    ids = LONG + scored.tokens
    logits = model(torch.tensor([ids])).logits[0]
    first, *scores = scored.prompt_scores + scored.scores
    assert first is None
    for score, token, row in zip(scores, ids[1:], logits[:-1], strict=True):
        check(score, token, row)


def test_a_prompt_alone_is_scored_in_one_pass_and_may_fill_the_context(llama):
    core, outcomes = cores.load(llama[1], max_model_len=len(LONG)), {}
    core.add(cores.request(core, 0, LONG, max_tokens=0, prompt_logprobs=0))
    cores.step(core, outcomes)
    outcome = outcomes["0"]
    assert (outcome.reason, outcome.tokens, outcome.nfe) == ("max_new_tokens_reached", [], 0)
    assert [score and score.top for score in outcome.prompt_scores] == [None] + [()] * 89
    assert cores.run_one(core, [7], max_tokens=0, prompt_logprobs=0).prompt_scores == [None]


def test_a_job_that_loses_its_pages_while_it_is_scored_gives_the_same_scores(llama):
    jobs = [(LONG[n:], {"max_tokens": 40, "prompt_logprobs": 0, "seed": 0}) for n in (60, 0, 1)]
    roomy = cores.run(cores.load(llama[1]), jobs)
    cramped = cores.run(cores.load(llama[1], kv_tokens=144, max_step_tokens=8), jobs)
    for one, other in zip(roomy, cramped, strict=True):
        logprobs = [[score.logprob for score in o.prompt_scores[1:]] for o in (one, other)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.parametrize("kind", [k for k in KINDS if KINDS[k][0] not in NOT_MASKED])
def test_a_masked_model_scores_each_prompt_token_with_the_rest_masked(kind):
    core, own = kinds.setup(kind)
    card, prompt, params = core.card, LONG[:21], own | {"max_tokens": 8, "seed": 0}
    plain = cores.run_one(core, prompt, **params)
    scored = cores.run_one(core, prompt, prompt_logprobs=3, **params)
    assert (scored.tokens, scored.nfe) == (plain.tokens, plain.nfe)
    assert (
        len(cores.run_one(core, prompt, prompt_logprobs=0, **own, max_tokens=0).prompt_scores) == 21
    )
    size, grid = (
        own.get("block_size", card.family_defaults["block_size"]),
        0 if card.decoding.grid_from_zero else 21,
    )
    ends = [at + size - (at - grid) % size for at in range(21 + size)]
    for at in range(1, 21):
        length = 21 if card.decoding.traits.full_attention else ends[at]
        ids = prompt[:at] + [card.mask_id] * (length - at)
        sees = [length] * length if card.decoding.traits.full_attention else ends[:length]
        row = cores.logits(core, ids, sees)[at - card.decoding.shifted]
        check(scored.prompt_scores[at], prompt[at], row, card.mask_id)


def test_a_prompt_that_cannot_be_scored_is_refused():
    with pytest.raises(JobError, match="no mask token") as caught:
        cores.run_one(kinds.core_of("gemma"), PROMPT, prompt_logprobs=0)
    assert (caught.value.code, caught.value.param) == ("unsupported", "prompt_logprobs")
    with pytest.raises(JobError, match=r"at most 10 .* has 11"):
        cores.run_one(kinds.core_of("sdar", max_scored_prompt=10), PROMPT, prompt_logprobs=0)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "guidance"])
@pytest.mark.parametrize("grammar", [None, "start: /[a-m]+/"], ids=["free", "grammar"])
def test_a_token_is_scored_by_the_pass_that_last_wrote_it(kind, grammar, monkeypatch):
    core, own = kinds.setup(kind)
    model, passes = core.executor.runner.model.logits, []
    cap = core.executor.runner.model.logit_cap

    def logits(batch, rows):
        raw = model(batch, rows)
        capped = cap * (raw / cap).tanh() if cap else raw.clone()
        if not batch.drafter:
            positions = kinds.predicted_positions(core, batch, rows).tolist()
            passes.append(dict(zip(positions, capped, strict=True)))
        return raw

    monkeypatch.setattr(core.executor.runner.model, "logits", logits)
    end = str(core.card.end_ids[0])
    params = {"min_tokens": 11, "logit_bias": {end: 100}, "max_tokens": 16, "temperature": 1.5}
    params |= {"accept_threshold": 0.3, "seed": 4, "logprobs": 3, "grammar": grammar}
    outcome = cores.run_one(core, PROMPT, **own | params)
    tokens = [*outcome.tokens, outcome.ending.end_token]
    scores = [*outcome.scores, outcome.ending.end_score]
    assert len(tokens) == 12
    mask = core.card.mask_id
    for at, (token, score) in enumerate(zip(tokens, scores, strict=True), len(PROMPT)):
        rows = passes[score.step - 1]
        if kind == "insert-delete":  # the token may have moved since
            at = min(rows, key=lambda n: abs(logprobs(rows[n], mask)[token] - score.logprob))
        check(score, token, rows[at], mask)


def test_the_scores_of_a_prompt_are_reported_in_pieces_that_shrink_with_the_alternatives(llama):
    core = cores.load(llama[1], max_step_tokens=120)
    for alternatives, most in ((0, 60), (20, 10)):
        core.add(cores.request(core, 0, LONG, max_tokens=0, prompt_logprobs=alternatives))
        sizes = []
        while core.busy:
            sizes += [len(update.prompt_scores) for update in core.step().updates]
        assert (sum(sizes), max(sizes)) == (len(LONG), 1 + most)
