"""Works out the values that a job runs with on one model, or refuses the job."""

import hashlib
import json
from typing import Any

from pydantic import ValidationError

from denoised.protocol.records import explain, fault_at, quoted
from denoised.protocol.sampling import SamplingParams, declared
from denoised.worker.config.card import ModelCard, Traits
from denoised.worker.config.params import ResolvedParams
from denoised.worker.errors import JobError

_MAX_STEPS = 100_000  # for one block
_SHORTCUTS = declared("shortcut")
_FILTERS_OFF = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,), "typical_p": (1,)}


def resolve(
    params: SamplingParams, card: ModelCard, rid: str, prompt_tokens: int, suffix_tokens: int = 0
) -> ResolvedParams:
    """Apply the job's values over the operator's, over the model's own. Raises JobError."""
    asked, operator = _given(params), _given(card.operator_params)

    merged = _with_preset(_with_preset(card.family_defaults, operator, card), asked, card)
    merged.setdefault("temperature", params.temperature)
    if card.drafter:
        merged.setdefault("block_size", card.drafter.block_size)
    traits = card.decoding.traits.in_mode(merged.get("decoding_mode", ResolvedParams.decoding_mode))
    used = traits.used_params
    values = {name: value for name, value in merged.items() if name in used}
    values.pop("diffusion_kv_cache", None)
    if "block_size" not in used and "block_size" in card.family_defaults:
        values["block_size"] = card.family_defaults["block_size"]  # which no job can change
    values |= _cache_and_guidance(values, asked, operator, traits)
    if "sub_block_size" in used:
        values["sub_block_size"] = _sub_block_size(values, asked)
    if traits.extra_args or "extra_args" in merged:
        values["extra_args"] = _extra_args(card, params)
    values["seed"] = _seed(values.get("seed"), values["temperature"], rid)
    # An explicit null selects the worker's --default-max-tokens. Leaving it out selects 512.
    if "max_tokens" not in params.model_fields_set | card.operator_params.model_fields_set:
        values.setdefault("max_tokens", params.max_tokens)
    _refuse_min_above_max(asked, values.get("max_tokens", card.default_max_tokens))
    values |= _fit_length(values, card, prompt_tokens, suffix_tokens)
    values["min_tokens"] = min(values.get("min_tokens", 0), values["max_tokens"])

    ignored = [name for name in traits.ignored_params if getattr(params, name) is not None]
    if not values["temperature"] and "temperature" not in asked:
        # The sender may not know that this model is greedy by default.
        ignored += [
            name for name, off in _FILTERS_OFF.items() if asked.get(name, off[0]) not in off
        ]
    if "unmask_order" in values:
        _refuse_unknown_order(values["unmask_order"], card)
    resolved = ResolvedParams(**values, warnings=tuple(ignored))
    _refuse_conflicts(resolved)
    _refuse_split_windows(resolved, card)
    _refuse_unknown(resolved, card)
    _refuse_unscorable(resolved, card, prompt_tokens)
    _refuse_without_text(resolved, card)
    return resolved


def _given(params: SamplingParams) -> dict[str, Any]:
    """The values that a job or the operator set, other than nulls."""
    given = {name: getattr(params, name) for name in params.model_fields_set}
    if params.cache_mode is None and params.diffusion_kv_cache is not None:
        given["cache_mode"] = "prefix" if params.diffusion_kv_cache else "none"
    return {name: value for name, value in given.items() if value is not None}


def _with_preset(base: dict[str, Any], own: dict[str, Any], card: ModelCard) -> dict[str, Any]:
    """Apply one sender's preset to `base`, and then that sender's other values."""
    if own.get("preset") != "reference":
        return base | own
    exact = {name: value for name, value in base.items() if name not in _SHORTCUTS}
    if card.decoding.traits.preset_restores_defaults:
        exact |= {name: value for name, value in card.family_defaults.items() if name in _SHORTCUTS}
    return exact | own


def _cache_and_guidance(
    values: dict[str, Any], asked: dict[str, Any], operator: dict[str, Any], traits: Traits
) -> dict[str, Any]:
    """Choose the cache mode. Guidance needs it to be `none`.

    If both are set, the job's choice beats the operator's, which beats the model's. One sender
    that sets both is refused.
    """
    mode = values.get("cache_mode", traits.cache_modes[0])
    if mode not in traits.cache_modes:
        modes = " or ".join(traits.cache_modes)
        message = f"cache_mode {mode} does not apply to this model. Use {modes}."
        raise JobError("invalid_request", message, "cache_mode")
    if mode == "none" or not values.get("cfg_scale"):
        return {"cache_mode": mode}
    sender = asked if "cfg_scale" in asked else operator
    if "cache_mode" in sender and (sender is asked or "cache_mode" not in asked):
        message = f"cfg_scale needs cache_mode none, not {mode}."
        raise JobError("invalid_request", message, "cfg_scale")
    if "cache_mode" in asked:
        return {"cache_mode": mode, "cfg_scale": 0.0}
    return {"cache_mode": "none"}


def _extra_args(card: ModelCard, params: SamplingParams) -> dict[str, Any]:
    """Merge the model's, the operator's and the job's maps key by key, and validate the result."""
    model = card.decoding.traits.extra_args_model
    args = card.family_defaults.get("extra_args", {}) | card.operator_params.extra_args
    args |= params.extra_args
    known = [field.alias or name for name, field in model.model_fields.items()] if model else []
    if unknown := [key for key in args if key not in known]:
        problem = f"is not an option of {card.name}. Its options: {', '.join(known) or 'none'}"
        fault = fault_at(["extra_args", unknown[0]], problem)
        raise JobError("invalid_request", fault.message, "extra_args")
    if model is None:
        return {}
    try:
        # Through JSON, so that strict mode still reads a list as a tuple and a text as an enum.
        checked = model.model_validate_json(json.dumps(args), strict=True, extra="forbid")
    except ValidationError as error:
        message = explain(error, args).message
        if error.errors()[0]["loc"]:
            message = f"extra_args.{message}"
        else:  # the model as a whole refused them
            message = message.replace("The record", "extra_args:", 1)
        raise JobError("invalid_request", message, "extra_args") from None
    return checked.model_dump(mode="json", by_alias=True)


def _sub_block_size(values: dict[str, Any], asked: dict[str, Any]) -> int:
    block: int = values["block_size"]
    usual = block if block % 8 else 8
    size: int = values.get("sub_block_size", usual)
    if block % size == 0:
        return size
    if "block_size" in asked and "sub_block_size" not in asked:
        return usual  # the operator's was meant for another block size
    message = f"sub_block_size {size} does not divide block_size {block}."
    raise JobError("invalid_request", message, "sub_block_size")


def _seed(seed: int | None, temperature: float, rid: str) -> int:
    if seed is not None:
        return seed % 2**64
    # From the rid, so that a redelivered job repeats itself.
    return int.from_bytes(hashlib.sha256(rid.encode()).digest()[:4]) if temperature else 0


def _fit_length(
    values: dict[str, Any], card: ModelCard, prompt_tokens: int, suffix_tokens: int
) -> dict[str, Any]:
    """Lower max_tokens to the operator's cap, and to the context after block rounding."""
    wanted = values.get("max_tokens", card.default_max_tokens)
    context = card.context_for(values.get("cfg_scale"))
    room = context - prompt_tokens - suffix_tokens
    if wanted == 0 and values.get("prompt_logprobs") is None:
        message = "max_tokens must be at least 1, unless prompt_logprobs is set."
        raise JobError("invalid_request", message, "max_tokens")
    wanted = min(wanted, card.max_output_tokens or wanted)
    block = values.get("block_size", 1)
    if card.decoding.rounded and room >= (1 if wanted else 0):
        if block > card.context_length:
            message = f"block_size {block} is more than the context of {card.context_length}."
            raise JobError("invalid_request", message, "block_size")
        room -= (card.context_length if card.decoding.grid_from_zero else room) % block
    if room < (1 if wanted else 0):
        blocks = f" in whole blocks of {block}" if card.decoding.rounded else ""
        guided = " with cfg_scale" if context < card.context_length else ""
        message = (
            f"The prompt has {prompt_tokens + suffix_tokens} tokens, which leaves no room for "
            f"output: {card.name} takes {context}{blocks}{guided}. Shorten the prompt."
        )
        raise JobError("context_length_exceeded", message, "prompt", prompt_tokens + suffix_tokens)
    if wanted > room:
        return {"max_tokens": room, "length_reason": "max_model_len_reached"}
    return {"max_tokens": wanted}


def _refuse_conflicts(params: ResolvedParams) -> None:
    for name in ("max_denoising_steps", "max_edit_steps"):
        if (getattr(params, name) or 0) > _MAX_STEPS:
            raise JobError("invalid_request", f"{name} is limited to {_MAX_STEPS:,}.", name)
    if params.diffusion_eb_t_min >= params.diffusion_eb_t_max:
        message = (
            f"diffusion_eb_t_min ({params.diffusion_eb_t_min}) must be below "
            f"diffusion_eb_t_max ({params.diffusion_eb_t_max})."
        )
        raise JobError("invalid_request", message, "diffusion_eb_t_min")


def _refuse_split_windows(params: ResolvedParams, card: ModelCard) -> None:
    if params.block_size % (window := card.decoding.routing_window):
        message = (
            f"block_size {params.block_size} is not a multiple of {window}, the number of "
            f"positions for which {card.name} chooses its experts together."
        )
        raise JobError("invalid_request", message, "block_size")


def _refuse_min_above_max(asked: dict[str, Any], max_tokens: int) -> None:
    if asked.get("min_tokens", 0) > max_tokens:
        message = f"min_tokens ({asked['min_tokens']}) is above max_tokens ({max_tokens})."
        raise JobError("invalid_request", message, "min_tokens")


def _refuse_unknown_order(order: str, card: ModelCard) -> None:
    if order not in card.unmask_orders:
        known = ", ".join(card.unmask_orders)
        message = f"This worker has no unmask_order {quoted(order)}. Its orders: {known}."
        raise JobError("invalid_request", message, "unmask_order")


def _refuse_unknown(params: ResolvedParams, card: ModelCard) -> None:
    for name, ids in (("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids)):
        if (last := max(map(int, ids), default=0)) >= card.vocab_size:
            message = f"{name} names token {last}, but the vocabulary has {card.vocab_size}."
            raise JobError("invalid_request", message, name)
    if params.adapter_id is not None and params.adapter_id not in card.adapters:
        known = ", ".join(card.adapters) or "none"
        message = f"{card.name} has no adapter {params.adapter_id}. Its adapters: {known}."
        raise JobError("adapter_not_found", message, "adapter_id")


def _refuse_unscorable(params: ResolvedParams, card: ModelCard, prompt_tokens: int) -> None:
    traits = card.decoding.traits
    if params.prompt_logprobs is None or traits.prompt_scoring == "chunked":
        return
    if traits.prompt_scoring == "none":
        lack = "no scoring pass" if traits.uses_mask else "no mask token"
        message = f"{card.name} has {lack}, so it cannot score a prompt."
        raise JobError("unsupported", message, "prompt_logprobs")
    if prompt_tokens > card.max_scored_prompt:
        message = (
            f"prompt_logprobs takes a pass per token on {card.name}, so this worker scores at most "
            f"{card.max_scored_prompt} (--max-scored-prompt). The prompt has {prompt_tokens}."
        )
        raise JobError("invalid_request", message, "prompt_logprobs")


def _refuse_without_text(params: ResolvedParams, card: ModelCard) -> None:
    if card.tokenizer is None and (params.stop or params.structured_outputs):
        name = "stop" if params.stop else "structured_outputs"
        message = f"{card.name} has no tokenizer, so it has no text for {name}."
        raise JobError("unsupported", message, name)
