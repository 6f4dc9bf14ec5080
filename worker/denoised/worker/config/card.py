"""What the rest of the system knows about a loaded model, with no torch and no model files."""

import hashlib
import json
import pkgutil
import sys
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from denoised.protocol.sampling import CacheMode, SamplingParams, declared

ToolCallParser = Literal["auto", "none", "hermes", "llada2", "gemma"]
ReasoningParser = Literal["auto", "none", "think", "gemma"]

_DECODING_PARAMS, _ALIASES = declared("decoding"), declared("alias_of")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a strategy declares about itself. Other code asks these, and never the strategy's name.

    They travel to the service process in the model card, so they are plain JSON data.
    """

    # The decoding parameters that it reads. `cache_mode` is implied if it has several modes.
    parameters: tuple[str, ...] = ()
    # If it reads `decoding_mode`: which of the other `parameters` apply in each mode.
    mode_parameters: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    cache_modes: tuple[CacheMode, ...] = ("prefix",)  # the first is the default
    # "module:Class" of a pydantic model of the keys that it takes in `extra_args`.
    extra_args: str | None = None
    uses_mask: bool = False  # it needs a mask token
    causal: bool = False  # its text is what a causal model writes token by token
    full_attention: bool = False  # a pass reads the whole sequence, so prefill cannot be chunked
    fills_gaps: bool = False  # it takes a `suffix`
    random_canvas: bool = False  # it feeds one block of `canvas` rows, of the model's own size
    # Whether `prompt_logprobs` is refused, takes a pass for each token, or one for each chunk.
    prompt_scoring: Literal["none", "per_token", "chunked"] = "none"
    # It has no exact setting, so the reference preset restores the model's own values.
    preset_restores_defaults: bool = False
    drafts_blocks: bool = False  # a network drafts for it, as much as the engine finds useful
    with_drafter: str | None = None  # the strategy that replaces it under `--drafter`

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.parameters) - _DECODING_PARAMS.keys()):
            raise ValueError(f"{unknown[0]} is not a decoding parameter. Declare it in extra_args.")

    @cached_property
    def extra_args_model(self) -> type[BaseModel] | None:
        """The service process imports this too, to validate each job."""
        return pkgutil.resolve_name(self.extra_args) if self.extra_args else None

    @cached_property
    def used_params(self) -> frozenset[str]:
        """Every sampling parameter that has an effect under this strategy."""
        names = SamplingParams.model_fields.keys() - _DECODING_PARAMS.keys() | set(self.parameters)
        if len(self.cache_modes) > 1:
            names.add("cache_mode")
        if self.extra_args is None:
            names.remove("extra_args")
        return frozenset(names | {alias for alias, name in _ALIASES.items() if name in names})

    @cached_property
    def ignored_params(self) -> tuple[str, ...]:
        """The decoding parameters that have no effect. A job that sends one gets a warning."""
        return tuple(name for name in _DECODING_PARAMS if name not in self.used_params)

    def in_mode(self, mode: str) -> "Traits":
        """The traits for a job with this `decoding_mode`."""
        return self._by_mode.get(mode, self)

    @cached_property
    def _by_mode(self) -> dict[str, "Traits"]:
        return {
            mode: replace(self, parameters=("decoding_mode", *own))
            for mode, own in self.mode_parameters.items()
        }


@dataclass(frozen=True)
class DecodingSpec:
    """How a loaded model decodes: its strategy, and how its family lays blocks out."""

    strategy: str  # a key of `STRATEGIES`
    traits: Traits = field(default_factory=Traits)
    grid_from_zero: bool = False  # block edges count from position 0, not from the prompt's end
    rounded: bool = False  # the canvas ends on a block edge
    shifted: bool = False  # row i predicts position i + 1
    routing_window: int = 1  # experts are chosen for this many positions, which are fed together
    edit_ids: tuple[int, ...] = ()  # the tokens that delete and split a position


@dataclass(frozen=True)
class VisionSpec:
    """How a model takes images."""

    image_id: int  # the chat template writes it once for an image. It is also the placeholder
    begin_id: int  # the markers around an image's placeholders
    end_id: int
    tokens: int  # the most placeholders for one image
    cell: int  # each stands for a square of this many pixels a side
    resample: int  # Pillow's filter for resizing
    bidirectional: bool  # each of an image's rows attends to all of them, in every layer
    window: int  # of the sliding layers
    fingerprint: str = ""  # a short hash of the values above and the weights, with the tower's


@dataclass(frozen=True)
class DrafterSpec:
    """The network of `--drafter`. It cannot change a job's text, so it is no part of `setup`."""

    name: str
    block_size: int
    mask_id: int


@dataclass(frozen=True)
class TokenizerFiles:
    json: str  # a serialised `tokenizers.Tokenizer`
    chat_template: str | None
    special_tokens: dict[str, str]  # the template's `bos_token`, `eos_token` and so on


@dataclass(frozen=True)
class ModelCard:
    """The engine sends this to the service once the model has loaded."""

    name: str
    family: str
    fingerprint: str  # a short hash of the weights
    device: str
    dtype: str
    vocab_size: int
    context_length: int
    mask_id: int | None
    end_ids: tuple[int, ...]
    decoding: DecodingSpec
    tokenizer: TokenizerFiles | None  # None: the model serves token ids only
    default_max_tokens: int
    max_output_tokens: int | None = None
    max_scored_prompt: int = 512
    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "auto"
    family_defaults: dict[str, Any] = field(default_factory=dict)  # the model's own settings
    operator_defaults: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)  # operation -> its tuned backend
    adapters: dict[str, str] = field(default_factory=dict)  # LoRA: name -> a hash of its weights
    drafter: DrafterSpec | None = None
    has_drafting_adapter: bool = False
    unmask_orders: tuple[str, ...] = ()  # the names that `unmask_order` may take
    quantize: str = "none"
    config_hash: str = ""
    guided_context_length: int = sys.maxsize  # a job under `cfg_scale` holds two sequences
    vision: VisionSpec | None = None  # None: it takes no images

    @property
    def input_modalities(self) -> tuple[str, ...]:
        return ("text", "image") if self.vision else ("text",)

    @property
    def image_tokens(self) -> int:
        """The most tokens that one image adds to a prompt, with its two markers."""
        return self.vision.tokens + 2 if self.vision else 0

    @cached_property
    def operator_params(self) -> SamplingParams:
        """`operator_defaults`, validated once and not for every job."""
        return SamplingParams.model_validate(self.operator_defaults)

    @property
    def greedy(self) -> bool:
        """Whether a job that gives no temperature takes the best token."""
        return bool((self.family_defaults | self.operator_defaults).get("temperature") == 0)

    @property
    def block_size(self) -> int:
        """The block size of a job that gives none."""
        own = self.drafter.block_size if self.drafter else self.family_defaults.get("block_size", 1)
        return self.operator_params.block_size or own

    @property
    def output_block(self) -> int:
        """The multiple that an output's length is rounded up to, at the default block size."""
        return self.block_size if self.decoding.rounded else 1

    @cached_property
    def setup(self) -> dict[str, str]:
        """The settings that affect results, besides the weights.

        The context length is left out, because it varies with a worker's free memory.
        """
        defaults = json.dumps(self.operator_defaults, sort_keys=True, default=repr)
        return {
            "dtype": self.dtype,
            "quantize": self.quantize,
            "defaults": defaults if len(defaults) <= 200 else short_hash(self.operator_defaults),
            "family": self.family,
            "config": short_hash([self.config_hash, self.family_defaults]),
            "tokenizer": short_hash(self.tokenizer and asdict(self.tokenizer)),
            "mask_token_id": str(self.mask_id),
            "eos_token_id": str(sorted(self.end_ids)),
            "default_max_tokens": str(self.default_max_tokens),
            "max_output_tokens": str(self.max_output_tokens),
            "tool_call_parser": self.tool_call_parser,
            "reasoning_parser": self.reasoning_parser,
        }

    @cached_property
    def setup_hash(self) -> str:
        return short_hash(self.setup)

    def context_for(self, cfg_scale: float | None) -> int:
        """The most tokens that a job's prompt and output may have together."""
        return min(self.context_length, self.guided_context_length if cfg_scale else sys.maxsize)

    def fingerprint_with(self, adapter: str | None, *, images: bool = False) -> str:
        """The fingerprint of the weights that a job uses, with its adapter and the vision tower."""
        model = self.vision.fingerprint if images and self.vision else self.fingerprint
        if adapter is None:
            return model
        both = f"{model} {self.adapters[adapter]}"
        return hashlib.sha256(both.encode()).hexdigest()[: len(self.fingerprint)]


def short_hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
