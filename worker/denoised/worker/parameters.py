"""Which sampling parameters each way of decoding uses."""

from functools import cache

from denoised.worker.card import Rules

_GENERAL = (
    "temperature",
    "max_tokens",
    "max_nfe",
    "max_repetition_run",
    "ignore_eos",
    "top_k",
    "top_p",
    "seed",
    "skip_special_tokens",
    "preset",
)
_CONTROLS = (
    "min_p",
    "typical_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_tokens",
    "length_penalty",
    "stop",
    "include_stop_str_in_output",
    "stop_token_ids",
    "time_limit_ms",
    "truncate_prompt_tokens",
    "logprobs",
    "prompt_logprobs",
    "structured_outputs",
    "thinking",
    "max_thinking_tokens",
    "adapter_id",
)
_MASKED = (
    "block_size",
    "accept_threshold",
    "max_denoising_steps",
    "unmask_order",
    "accept_factor",
    "end_tokens_last",
    "cache_mode",
    "diffusion_kv_cache",
)
_EDITING = ("edit_threshold", "max_edit_steps")
_MULTI_BLOCK = ("buffer_size", "add_block_threshold", "semi_complete_threshold")
_ENTROPY_BOUND = (
    "diffusion_eb_t_max",
    "diffusion_eb_t_min",
    "diffusion_eb_entropy_bound",
    "diffusion_eb_confidence",
)
_ANY_MODEL = (*_GENERAL, *_CONTROLS)

DIFFUSION = (*_MASKED, *_EDITING, *_MULTI_BLOCK, *_ENTROPY_BOUND, "cfg_scale", "sub_block_size")

# The rules that trade quality for speed. The reference preset leaves them all off.
SHORTCUTS = (
    "accept_threshold",
    "accept_factor",
    "max_denoising_steps",
    "cache_mode",
    "buffer_size",
    *_ENTROPY_BOUND,
)


@cache
def used_by(rules: Rules) -> tuple[str, ...]:
    if rules.strategy == "draft":
        return _ANY_MODEL
    if rules.strategy == "canvas":
        cache = ("cache_mode", "diffusion_kv_cache")
        return (*_ANY_MODEL, *_ENTROPY_BOUND, *cache, "max_denoising_steps")
    names = [*_ANY_MODEL, *_MASKED]
    if rules.strategy == "full":
        names.append("cfg_scale")
    elif rules.sub_blocks:
        names.remove("max_denoising_steps")
        names.append("sub_block_size")
    else:
        names += _MULTI_BLOCK
    if rules.editing:
        names += _EDITING
    if not rules.cacheable:
        names = [name for name in names if name not in ("cache_mode", "diffusion_kv_cache")]
    return tuple(names)
