"""Whether two engines give the same tokens and scores, under every sampling control."""

from llguidance import LLMatcher

from tests.support import cores, kinds

_GRAMMAR = LLMatcher.grammar_from_regex("[a-f]{3}-[0-9]{30}")
CONTROLS = (
    {},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1, "typical_p": 0.9},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {"40": 2}, "min_tokens": 9},
    {"logprobs": 3},
    {"grammar": _GRAMMAR},
    {"grammar": _GRAMMAR, "top_k": 20, "top_p": 0.9, "min_p": 0.05},  # fewer allowed than top_k
)


def controlled_jobs(params):
    return [
        (kinds.PROMPT[n:], {"max_tokens": 16, "seed": n} | params | controls)
        for n, controls in enumerate(CONTROLS)
    ]


def differences(core, reference, jobs):
    """A line for each job that fails, or whose tokens or scores are not the reference's."""
    found = []
    outcomes = cores.run(core, jobs), cores.run(reference, jobs)
    for (_, params), got, wanted in zip(jobs, *outcomes, strict=True):
        if got.failure or got.tokens != wanted.tokens:
            found.append(f"{got.failure or got.tokens}, not {wanted.tokens}, with {params}")
            continue
        errors = [a.logprob - b.logprob for a, b in zip(got.scores, wanted.scores, strict=True)]
        if not all(abs(error) <= 1e-3 for error in errors):
            found.append(f"logprobs are off by {errors}, with {params}")
    return found


def agree(core, reference, jobs):
    return not differences(core, reference, jobs)
