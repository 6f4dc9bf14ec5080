"""The sampling parameters of a `generate` command. Each is declared here and nowhere else.

The flags and the gateway's fields are built from `SamplingParams` at run time. After a change, run
`python scripts/generate_params.py` to rewrite the client's keywords, `ResolvedParams` and the docs.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from denoised.protocol.records import Count, Items, Name, Record, added

Positive = Annotated[int, Field(ge=1, lt=2**63)]
Fraction = Annotated[float, Field(ge=0, le=1)]
CacheMode = Literal["none", "prefix", "dual"]

_MAX_EXTRA_ARGS, _MAX_EXTRA_ARGS_BYTES = 64, 65_536


def _check_stop(text: str) -> str:
    if not 1 <= len(text.encode()) <= 1024:
        raise ValueError("should have 1 to 1024 bytes")
    return text


def _check_extra_args(args: object) -> object:
    """Bound the map before pydantic looks at each of its keys."""
    if not isinstance(args, dict):
        return args
    if len(args) > _MAX_EXTRA_ARGS:
        raise ValueError(f"has {len(args)} keys; the limit is {_MAX_EXTRA_ARGS}")
    try:
        text = json.dumps(args, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError):
        raise ValueError("should hold only JSON values") from None
    if size > _MAX_EXTRA_ARGS_BYTES:
        raise ValueError(f"has {size} bytes as JSON; the limit is {_MAX_EXTRA_ARGS_BYTES}")
    return args


_Stop = Annotated[str, AfterValidator(_check_stop)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


def _control(default: Any, description: str, *, fallback: Any = None, **limits: Any) -> Any:
    """Declare a parameter that works on every model.

    If its default is None, `fallback` is the value that the engine sees when nobody sets it.
    """
    return added(
        default, description=description, json_schema_extra={"fallback": fallback}, **limits
    )


def _decoding(
    description: str,
    *,
    fallback: Any = None,
    shortcut: Literal[True] | None = None,
    alias_of: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a parameter that applies only where the model's strategy lists it in its traits.

    `fallback` is the value that the engine sees when nobody sets it. A `shortcut` trades quality
    for speed, so the reference preset turns it off. An alias is resolved to another parameter.
    """
    facts = {"decoding": True, "fallback": fallback, "shortcut": shortcut, "alias_of": alias_of}
    return added(description=description, json_schema_extra=facts, **limits)


class LengthPenalty(Record):
    model_config = ConfigDict(extra="forbid")

    start_index: Count = Field(
        description="The number of output tokens after which ending is favoured."
    )
    decay_factor: float = Field(
        ge=1, le=10, description="How fast that favour grows with each token. 1 is off."
    )


class SamplingParams(Record):
    """How to decode one job. Where a value is None, the model's own setting applies."""

    model_config = ConfigDict(extra="forbid")

    # Diffulex's five fields, which are always written.
    temperature: float = Field(
        default=1.0,
        ge=0,
        description="0 always takes the best token, and higher values are more random. A model "
        "may have its own default.",
    )
    max_tokens: Count | None = Field(
        default=512, description="The most tokens to write.", json_schema_extra={"fallback": 512}
    )
    max_nfe: Positive | None = Field(
        default=None, description="Stop after this many forward passes."
    )
    max_repetition_run: Positive | None = Field(
        default=None, description="Stop after this many equal tokens in a row."
    )
    ignore_eos: bool = Field(default=False, description="Keep writing after an end token.")

    top_k: int = _control(
        0,
        "Sample only from this many best tokens. 0 is off. A model may have its own default.",
        ge=-1,
        lt=2**63,
    )
    top_p: Fraction = _control(
        1.0,
        "Sample only from the best tokens whose probabilities add up to this. A "
        "model may have its own default.",
    )
    min_p: Fraction = _control(
        0.0, "Drop tokens below this fraction of the best one's probability."
    )
    typical_p: float = _control(
        1.0,
        "Sample only from the most typical tokens whose probabilities add up to this.",
        gt=0,
        le=1,
    )
    seed: int | None = _control(
        None,
        "The random seed. The same seed gives the same samples.",
        fallback=0,
        ge=-(2**63),
        lt=2**64,
    )
    repetition_penalty: float = _control(
        1.0, "Above 1, tokens of the prompt and the output become less likely.", gt=0
    )
    frequency_penalty: float = _control(
        0.0, "Lower a token's logit by this for each time the output has it.", ge=-2, le=2
    )
    presence_penalty: float = _control(
        0.0, "Lower a token's logit by this once the output has it.", ge=-2, le=2
    )
    logit_bias: Annotated[dict[_TokenKey, _Bias], Field(fail_fast=True)] = _control(
        {}, 'Add to the logits of token ids, such as {"42": -100}.'
    )
    min_tokens: Count = _control(0, "Ignore end tokens and stop strings before this many tokens.")
    length_penalty: LengthPenalty | None = _control(
        None,
        'Make an end token more likely as the output grows, such as {"start_index": '
        '50, "decay_factor": 1.1}.',
    )
    stop: Items[_Stop] = _control([], "Stop at this text.", max_length=32)
    include_stop_str_in_output: bool = _control(False, "Keep the stop string in the text.")
    stop_token_ids: Items[Count] = _control(
        [], "Treat this token id as an end token.", max_length=32
    )
    time_limit_ms: Positive | None = _control(
        None, "Stop this many milliseconds after the job was created."
    )
    truncate_prompt_tokens: Positive | Literal[-1] | None = _control(
        None, "Keep only this many tokens from the end of the prompt. -1 keeps as many as fit."
    )
    skip_special_tokens: bool = _control(False, "Leave special tokens out of the text.")
    logprobs: int | None = _control(
        None,
        "Return each output token's log probability, and this many alternatives, in "
        "the JSON reply.",
        ge=0,
        le=20,
    )
    prompt_logprobs: int | None = _control(
        None, "Return each prompt token's log probability, and this many alternatives.", ge=0, le=20
    )
    structured_outputs: dict[str, Any] | None = _control(
        None, "Constrain the output to a JSON schema, a regex, a choice or a grammar."
    )
    thinking: bool | None = _control(None, "Whether the model reasons before it answers.")
    max_thinking_tokens: Count | None = _control(
        None, "Close the reasoning after this many tokens."
    )
    adapter_id: str | None = _control(
        None,
        "The LoRA adapter to use, by the name that its worker gave it.",
        pattern=r"^[A-Za-z0-9_/-]{1,200}$",
    )

    block_size: Positive | None = _decoding(
        "The number of positions that are denoised together.", fallback=1
    )
    accept_threshold: Fraction | None = _decoding(
        "A step decides every position whose confidence is above this. Lower is faster.",
        fallback=1.0,
        shortcut=True,
    )
    max_denoising_steps: Positive | None = _decoding("The most steps for one block.", shortcut=True)
    diffusion_eb_t_max: float | None = _decoding(
        "DiffusionGemma: the temperature at a block's first step.",
        fallback=0.8,
        shortcut=True,
        gt=0,
    )
    diffusion_eb_t_min: float | None = _decoding(
        "DiffusionGemma: the temperature that a block's later steps approach.",
        fallback=0.4,
        shortcut=True,
        ge=0,
    )
    diffusion_eb_entropy_bound: float | None = _decoding(
        "DiffusionGemma: the total entropy of the positions that one step keeps.",
        fallback=0.1,
        shortcut=True,
        gt=0,
    )
    diffusion_eb_confidence: float | None = _decoding(
        "DiffusionGemma: a stable block ends once its mean entropy is below this.",
        fallback=0.005,
        shortcut=True,
        gt=0,
    )
    diffusion_kv_cache: bool | None = _decoding(
        "Another way to set cache_mode: true is prefix, and false is none.", alias_of="cache_mode"
    )
    unmask_order: Name | None = _decoding(
        "Which positions are decided first: confidence, margin, entropy, left_to_right, random, "
        "or an order that a plugin adds.",
        fallback="confidence",
    )
    cache_mode: CacheMode | None = _decoding(
        "Which keys and values are reused between steps.", fallback="prefix", shortcut=True
    )
    accept_factor: float | None = _decoding(
        "Use Fast-dLLM's factor rule. A larger factor decides more positions in each step.",
        shortcut=True,
        gt=0,
    )
    suffix_window: Count | None = _decoding(
        "Under full attention, show the model only this many masks after the "
        "current block, and the last mask.",
        shortcut=True,
    )
    cfg_scale: float | None = _decoding(
        "The strength of classifier-free guidance; 0 is off.", fallback=0.0, ge=0
    )
    sub_block_size: Positive | None = _decoding(
        "Fast-dLLM v2: the number of positions in a sub-block."
    )
    edit_threshold: Fraction | None = _decoding(
        "The confidence at which an editing model replaces a decided token.", fallback=1.0
    )
    max_edit_steps: Count | None = _decoding(
        "The most editing steps after a block's last mask.", fallback=0
    )
    preset: Literal["reference"] | None = _control(
        None, "Turn off every rule that trades quality for speed."
    )
    end_tokens_last: bool | None = _decoding(
        "Decide end tokens after the other positions.", fallback=False
    )
    buffer_size: Positive | None = _decoding(
        "The most blocks that are denoised at the same time.", fallback=1, shortcut=True
    )
    add_block_threshold: Fraction | None = _decoding(
        "The next block starts once this share of the newest one is decided.", fallback=0.1
    )
    semi_complete_threshold: Fraction | None = _decoding(
        "Until this share of a block is decided, the next block decides only "
        "positions above accept_threshold.",
        fallback=0.9,
    )
    decoding_mode: Literal["speculative", "diffusion", "autoregressive"] | None = _decoding(
        "How Nemotron decodes. speculative and autoregressive give the same text.",
        fallback="speculative",
    )
    draft_threshold: Fraction | None = _decoding(
        "Nemotron: a drafting pass decides every position whose confidence is above "
        "this. 0 writes the whole draft in one pass.",
        fallback=0.0,
    )

    extra_args: Annotated[dict[str, Any], BeforeValidator(_check_extra_args)] = _control(
        {}, 'Options of a strategy that a plugin adds, such as {"growth": 2}.'
    )


def declared(fact: Literal["decoding", "fallback", "shortcut", "alias_of"]) -> dict[str, Any]:
    """Map each parameter whose declaration states this fact to the value that it states."""
    values = {
        name: facts.get(fact)
        for name, field in SamplingParams.model_fields.items()
        if isinstance(facts := field.json_schema_extra, dict)
    }
    return {name: value for name, value in values.items() if value is not None}
