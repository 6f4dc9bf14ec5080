"""Every way in which the engine ends a job, and values at the edges of every range."""

import sys
from functools import cache
from itertools import groupby

import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.worker.errors import JobError
from tests.support import cores, golden, loops, oracles

PROMPT = loops.prompts(11)[0]
EXACT = {"temperature": 0, "preset": "reference", "block_size": 8, "max_tokens": 21}
LOOPS = {"llada": loops.full_attention, "sdar": loops.block_causal}


@cache
def core_of(family, end=None, **options):
    ends = {"eos_token_id": [] if end is None else [end]}
    return cores.load(**golden.options(family) | ends, **options)


@cache
def loop_of(family):
    loop = LOOPS[family](family, PROMPT, 21, 8)
    assert loop.clear
    return loop


def final_after(loop, passes):
    canvas = [*loop.canvases[passes - 1], loop.mask]
    return canvas[: canvas.index(loop.mask)]


@pytest.mark.parametrize("family", LOOPS)
def test_a_job_ends_in_the_pass_that_makes_an_end_token_final(family):
    loop = loop_of(family)
    end = loop.output[6]
    passes = next(n for n in range(1, 22) if end in final_after(loop, n))
    outcome = cores.run_one(core_of(family, end), PROMPT, **EXACT)
    assert (outcome.reason, outcome.nfe) == ("eos_token_generated", passes)
    assert outcome.tokens == loop.output[: loop.output.index(end)]
    outcome = cores.run_one(core_of(family, end), PROMPT, ignore_eos=True, **EXACT)
    assert (outcome.reason, outcome.tokens) == ("max_new_tokens_reached", loop.output)


@pytest.mark.parametrize("family", LOOPS)
@pytest.mark.parametrize("budget", [1, 7, 12])
def test_max_nfe_returns_what_is_final(family, budget):
    outcome = cores.run_one(core_of(family), PROMPT, max_nfe=budget, **EXACT)
    assert (outcome.reason, outcome.nfe) == ("max_nfe_reached", budget)
    assert outcome.tokens == final_after(loop_of(family), budget)


@pytest.mark.parametrize("family", LOOPS)
def test_the_length_limit_outranks_a_budget_met_in_the_same_pass(family):
    outcome = cores.run_one(core_of(family), PROMPT, max_nfe=21, **EXACT)
    assert (outcome.reason, outcome.nfe) == ("max_new_tokens_reached", 21)


def test_max_tokens_cuts_inside_a_rounded_block_and_yields_to_an_end_token_there():
    output = loop_of("sdar").output
    length = next(n for n in range(6, 13) if output[n - 1] not in output[: n - 1])
    params = EXACT | {"max_tokens": length}
    cut = cores.run_one(core_of("sdar"), PROMPT, **params)
    assert (cut.reason, cut.tokens) == ("max_new_tokens_reached", output[:length])
    ended = cores.run_one(core_of("sdar", output[length - 1]), PROMPT, **params)
    assert (ended.reason, ended.tokens) == ("eos_token_generated", output[: length - 1])


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_max_repetition_run_cuts_at_the_first_run_of_that_length(limit):
    cut = 0
    for family in ("llada", "sdar"):
        for case in golden.cases(family):
            kept, reason = [], None
            for token, run in groupby(case.tokens):
                kept += [token] * min(limit, length := len(list(run)))
                if length >= limit:
                    reason = len(kept) < case.params["max_tokens"]
                    break
            core = core_of(family, *golden.options(family)["eos_token_id"])
            outcome = cores.run_one(core, case.prompt, max_repetition_run=limit, **case.params)
            assert outcome.tokens == kept
            assert (outcome.reason == "max_repetition_run_reached") == bool(reason)
            cut += bool(reason)
    assert cut


@pytest.mark.parametrize(
    ("family", "room"),
    [
        ("llada", 27),
        ("stable_diffcoder", 27),
        ("a2d_qwen3_bd3lm", 27),
        ("sdar", 21),
        ("fast_dllm_v2", 21),
    ],
)
def test_the_context_lowers_max_tokens_to_whole_blocks_where_the_canvas_is_rounded(family, room):
    core = core_of(family, max_model_len=38)
    for wanted, reason in ((room, "max_new_tokens_reached"), (room + 1, "max_model_len_reached")):
        outcome = cores.run_one(core, PROMPT, block_size=8, max_tokens=wanted)
        assert (len(outcome.tokens), outcome.reason) == (room, reason)
    longest = len(PROMPT) + room - 1
    assert len(cores.run_one(core, [7] * longest, block_size=8).tokens) == 1
    with pytest.raises(JobError, match="leaves no room") as caught:
        cores.run_one(core, [7] * (longest + 1), block_size=8)
    assert (caught.value.code, caught.value.prompt_tokens) == (
        "context_length_exceeded",
        longest + 1,
    )


def test_gemmas_blocks_count_from_the_prompts_end_towards_the_context(tmp_path):
    oracles.gemma(tmp_path)
    core = cores.load(tmp_path, max_model_len=30, eos_token_id=[])
    outcome = cores.run_one(core, PROMPT, max_denoising_steps=1)
    assert (len(outcome.tokens), outcome.reason) == (16, "max_model_len_reached")


def test_the_operator_sets_the_default_length_and_a_cap():
    core = core_of("sdar", default_max_tokens=5, max_output_tokens=9)
    outcomes = cores.run(core, [(PROMPT, {"max_tokens": n}) for n in (None, 7, 100)])
    assert [len(outcome.tokens) for outcome in outcomes] == [5, 7, 9]
    assert {outcome.reason for outcome in outcomes} == {"max_new_tokens_reached"}


HUGE, TINY, MOST = sys.float_info.max, 5e-324, 2**63 - 1
FRACTIONS = [0.0, TINY, 1 - 2**-53, 1.0]
EXTREMES = {
    "temperature": [0.0, TINY, 1e-30, 1e30, HUGE],
    "max_tokens": [1, 5, MOST],
    "max_nfe": [1, MOST],
    "max_repetition_run": [1, MOST],
    "top_k": [-1, 1, 127, 128, MOST],
    "top_p": FRACTIONS,
    "min_p": [TINY, 1.0],
    "typical_p": [TINY, 1 - 2**-53],
    "repetition_penalty": [TINY, HUGE],
    "frequency_penalty": [-2.0],
    "logit_bias": [{str(token): -100.0 for token in range(96)}],
    "min_tokens": [1, MOST],
    "length_penalty": [{"start_index": n, "decay_factor": 10.0} for n in (0, MOST)],
    "logprobs": [20],
    "prompt_logprobs": [20],
    "seed": [-(2**63), 2**64 - 1],
    "block_size": [1, 2, 7, 32, MOST],
    "accept_threshold": FRACTIONS,
    "max_denoising_steps": [1, 2, 20, MOST],
    "unmask_order": ["margin", "entropy", "left_to_right"],
    "accept_factor": [TINY, HUGE],
    "end_tokens_last": [True],
    "cache_mode": ["none", "prefix", "dual"],
    "cfg_scale": [TINY, HUGE],
    "sub_block_size": [1, MOST],
    "edit_threshold": FRACTIONS,
    "max_edit_steps": [0, 1, MOST],
    "buffer_size": [2, MOST],
    "add_block_threshold": FRACTIONS,
    "semi_complete_threshold": FRACTIONS,
    "diffusion_eb_t_max": [TINY, 1e-30, HUGE],
    "diffusion_eb_t_min": [0.0, 1e300],
    "diffusion_eb_entropy_bound": [TINY, HUGE],
    "diffusion_eb_confidence": [TINY, HUGE],
}
SETTINGS = [(name, value) for name, values in EXTREMES.items() for value in values]
STRATEGIES = [
    "llada",
    "dream",
    "sdar",
    "llada2_1",
    "llada2_2",
    "fast_dllm_v2",
    "a2d_qwen3_bd3lm",
    "gemma",
    "llama",
    "bert",
]


@pytest.fixture(scope="module", params=STRATEGIES)
def small(request, tmp_path_factory):
    """A core of each kind, with a context so short that every job ends soon."""
    if request.param in golden.FAMILIES:
        return cores.load(**golden.options(request.param), max_model_len=32)
    folder = tmp_path_factory.mktemp("model")
    if request.param == "gemma":
        oracles.gemma(folder)
        return cores.load(folder, max_model_len=32, defaults={"max_denoising_steps": 2})
    if request.param == "bert":
        oracles.saved(hf.BertForMaskedLM(hf.BertConfig(**oracles.DECODER)), folder)
        return cores.load(folder, max_model_len=32, mask_token_id=4)
    oracles.causal("llama", folder)
    return cores.load(folder, max_model_len=32)


def check_all_end_well(core, jobs):
    accepted, outcomes = [], {}
    for key, (length, params) in enumerate(jobs):
        try:
            core.add(
                cores.request(core, key, list(range(7, 7 + length)), **{"max_tokens": 9} | params)
            )
            accepted.append((str(key), params))
        except JobError as error:
            assert error.param in (*EXTREMES, "prompt")
    for _ in range(3000):
        if core.busy:
            cores.step(core, outcomes)
    assert not core.busy
    for key, params in accepted:
        outcome = outcomes[key]
        assert outcome.reason and not outcome.failure, params
        assert core.card.mask_id not in outcome.tokens, params
        assert all(0 <= token < core.card.vocab_size for token in outcome.tokens), params
    return accepted


def test_each_extreme_value_gives_a_sound_reply_or_a_refusal(small):
    accepted = check_all_end_well(small, [(5, dict([setting])) for setting in SETTINGS])
    assert len(accepted) > 0.8 * len(SETTINGS)


JOBS = st.tuples(
    st.sampled_from([1, 8, 17]),
    st.lists(st.sampled_from(SETTINGS), min_size=3, max_size=9).map(dict),
)


@settings(max_examples=3)
@given(st.lists(JOBS, min_size=16, max_size=16))
def test_extreme_values_together_give_a_sound_reply_or_a_refusal(small, jobs):
    check_all_end_well(small, jobs)


def test_a_length_error_counts_the_suffix_as_prompt():
    core = cores.load(**golden.options("llada"))
    with pytest.raises(JobError, match="520 tokens") as caught:
        cores.run_one(core, [7] * 500, suffix=[8] * 20)
    assert caught.value.prompt_tokens == 520
