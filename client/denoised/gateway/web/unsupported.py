"""Fields of other servers that would change the output, and so are rejected instead of ignored."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from denoised.gateway.errors import unsupported
from denoised.protocol.records import quoted
from denoised.protocol.sampling import SamplingParams

# Our field -> other servers' names for it.
_SYNONYMS = {
    "max_tokens": (
        *("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_length"),
        *("n_predict", "num_predict", "gen_length"),
    ),
    "min_tokens": ("min_new_tokens", "min_length"),
    "temperature": ("do_sample", "greed_sampling"),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("random_seed", "sampling_seed"),
    "stop": ("stop_sequences", "stop_strings"),
    "include_stop_str_in_output": ("no_stop_trim",),
    "time_limit_ms": ("t_max_predict_ms", "max_time"),
    "thinking": ("think", "enable_thinking", "reasoning", "reasoning_effort"),
    "max_thinking_tokens": ("thinking_token_budget", "thinking_budget"),
    "adapter_id": ("lora", "lora_path", "lora_request"),
    "cache_salt": ("extra_key",),
    "accept_threshold": ("threshold", "confidence_threshold"),
    "unmask_order": ("remasking", "remasking_strategy", "alg"),
    "max_denoising_steps": ("denoising_steps", "diffusion_steps", "steps"),
    "block_size": ("block_length",),
}
_OUR_NAME = {theirs: ours for ours, names in _SYNONYMS.items() for theirs in names}

_AS_CONSTRAINT = "Send a constraint as structured_outputs."
_ADVICE = {
    _AS_CONSTRAINT: ("json", "json_object", "choice", "choices", "text", "output_config"),
    "Send its keys as fields of the request.": (
        *("options", "parameters", "sampling_params", "generation_config"),
    ),
    "Put it in the prompt or the messages.": (
        *("system", "system_prompt", "instructions", "documents", "context"),
        *("input_ids", "token_data"),
    ),
    "The worker's chat template applies. Send other text to /v1/completions.": (
        *("chat_template", "template", "raw"),
    ),
    "Use tools and tool_choice, on /v1/chat/completions or /v1/responses.": (
        *("tools", "functions", "function_call"),
    ),
    "Use /v1/responses.": ("previous_response_id",),
    "Use /v1/completions.": ("suffix", "echo", "best_of"),
    "Send an image as a part of a message.": ("images", "image_data"),
    "Input can be only text and images.": ("audio_data", "prompt_embeds"),
    "Leave it out.": (
        *("use_beam_search", "num_beams", "bad_words", "bad_words_token_ids", "bad_words_ids"),
        *("allowed_token_ids", "suppress_tokens", "no_repeat_ngram_size", "repetition_detection"),
        *("logits_processors", "custom_logit_processor", "watermark", "watermarking"),
        *("mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier", "xtc_probability"),
        *("top_a", "top_n_sigma", "tfs_z", "n_indent", "alg_temp", "truncation_side"),
        "stop_regex",
    ),
}
_ADVICE_BY_FIELD = {name: advice for advice, names in _ADVICE.items() for name in names}
_LONGEST_NAME = 1024  # a key may be megabytes long, and a regex search holds the GIL
_CONSTRAINT_NAME = re.compile(
    r"schema|grammar|regex|bnf|^structur|^guided_(?!decoding_backend$|whitespace_pattern$)"
    r"|^(response_|output_)?format$|^response_mime_type$",
    re.IGNORECASE,
)

# The values at which a field has no effect. For a field not listed, those are the falsy ones.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "best_of", "repeat_penalty", "tfs_z"), (0, 1)),
    **dict.fromkeys(("n_predict", "num_predict", "random_seed"), (-1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("do_sample", "think", "enable_thinking", "sampling_seed"), ()),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget", "threshold"), ()),
    **dict.fromkeys(SamplingParams.model_fields, ()),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation_side": ("left",),
    "remasking": ("low_confidence",),
}


def reject_unsupported(
    unknown: Mapping[str, Any], is_given: Callable[[str], bool] = lambda _: False, at: str = ""
) -> None:
    """Reject the undeclared fields that would change the output. Raises GatewayError.

    A synonym of one of our fields is allowed if the request also sets that field, which `is_given`
    reports. `at` is the path of the enclosing object, for the message.
    """
    for name, value in unknown.items():
        is_neutral = value in _NEUTRAL[name] if name in _NEUTRAL else not value
        if value is None or is_neutral or not (advice := _advice(name, is_given)):
            continue
        shown = at + (name if name.isidentifier() and len(name) <= 60 else quoted(name))
        raise unsupported(f"{shown} is not supported here. {advice}", shown)


def _advice(name: str, is_given: Callable[[str], bool]) -> str | None:
    """Say what to send instead of this field. None if it can be ignored."""
    if ours := _OUR_NAME.get(name):
        return None if is_given(ours) else f"Send {ours}."
    if name in SamplingParams.model_fields:
        return "Send it at the top level of a request to a route under /v1."
    names_a_constraint = _CONSTRAINT_NAME.search(name[:_LONGEST_NAME])
    return _ADVICE_BY_FIELD.get(name) or (_AS_CONSTRAINT if names_a_constraint else None)
