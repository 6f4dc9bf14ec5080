"""The families that we serve: for each, a network, decoding rules and its published setting."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from denoised.worker.card import Rules
from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.config import Config
from denoised.worker.models.networks.gemma import diffusion_gemma
from denoised.worker.models.networks.llada import llada, llada2, llada_moe
from denoised.worker.models.networks.llama import llama, qwen2, qwen3, qwen3_moe


@dataclass(frozen=True)
class Family:
    architecture: str  # `architectures[0]` in config.json
    network: Callable[[Config], Architecture] | None  # None: run by transformers
    rules: Rules
    defaults: dict[str, Any] = field(default_factory=dict)
    # Defaults that a checkpoint may override: parameter -> key in its two config files.
    configured: dict[str, str] = field(default_factory=dict)
    mask: int | str | None = None  # the released id or spelling, if no file gives it
    ends: tuple[int | str, ...] = ()
    name_hint: str | None = None  # tells it from another family with the same architecture
    block_hint: str | None = None  # finds the block size of a variant in its name
    thinks: bool = True  # if not, the chat template's `enable_thinking` defaults to false

    def defaults_for(self, model: str) -> dict[str, Any]:
        if self.block_hint and (found := _search_names(self.block_hint, model)):
            return self.defaults | {"block_size": int(found[1])}
        return self.defaults


def _blocks(size: int, threshold: float, **more: Any) -> dict[str, Any]:
    return {"block_size": size, "accept_threshold": threshold, **more}


_FULL = Rules("full")
_ROUNDED = Rules("block", grid_from_zero=True, rounded=True)
_CAUSAL = Rules("draft")
_IM_END, _LLADA2_ENDS = ("<|im_end|>",), (156892, "<|role_end|>")

_SDAR = Family(
    "SDARForCausalLM",
    qwen3,
    _ROUNDED,
    _blocks(4, 0.85),
    configured={"block_size": "block_size"},
    mask=151669,
    ends=_IM_END,
    block_hint=r"(?:chat|sci)-b([1-9]\d*)\b",
)
_LLADA2 = Family(
    "LLaDA2MoeModelLM",
    llada2,
    _ROUNDED,
    _blocks(32, 0.95),
    mask=156895,
    ends=_LLADA2_ENDS,
    name_hint=r"(?<![\d.])2[._]0(?!\d)",
)
_A2D = Family(
    "A2DQwen3LMHeadModel",
    qwen3,
    _FULL,
    _blocks(32, 0.9),
    mask="<|mask|>",
    ends=_IM_END,
    name_hint="mdlm",
    thinks=False,
)

FAMILIES = {
    "llada": Family(
        "LLaDAModelLM",
        llada,
        _FULL,
        _blocks(32, 0.9, cache_mode="dual"),
        mask=126336,
        ends=(126081, "<|eot_id|>"),
    ),
    "llada_moe": Family(
        "LLaDAMoEModel", llada_moe, _FULL, _blocks(32, 0.9), mask=156895, ends=_LLADA2_ENDS
    ),
    "dream": Family(
        "DreamModel",
        qwen2,
        Rules("full", shifted=True, timestep_quota=True),
        _blocks(32, 0.9, cache_mode="dual"),
        mask=151666,
        ends=_IM_END,
    ),
    "sdar": _SDAR,
    "sdar_moe": replace(_SDAR, architecture="SDARMoeForCausalLM", network=qwen3_moe),
    "llada2": _LLADA2,
    "llada2_1": replace(
        _LLADA2,
        rules=replace(_ROUNDED, editing=True),
        defaults=_blocks(32, 0.7, edit_threshold=0.5, max_edit_steps=16),
        name_hint=r"(?<![\d.])2[._]1(?!\d)",
    ),
    "fast_dllm_v2": Family(
        "Fast_dLLM_QwenForCausalLM",
        qwen2,
        replace(_ROUNDED, shifted=True, sub_blocks=True),
        _blocks(32, 0.9),
        configured={"block_size": "bd_size"},
        mask=151665,
        ends=(151645,),
    ),
    "stable_diffcoder": Family(
        "StableDiffcoderForCausalLM",
        llama,
        Rules("block", grid_from_zero=True),
        _blocks(4, 0.95),
        mask=5,
    ),
    "a2d_qwen3_mdlm": _A2D,
    "a2d_qwen3_bd3lm": replace(_A2D, rules=Rules("block"), name_hint="bd3lm"),
    "diffusion_gemma": Family(
        "DiffusionGemmaForBlockDiffusion",
        diffusion_gemma,
        Rules("canvas", rounded=True),
        {"block_size": 256, "max_denoising_steps": 48},
        configured={
            "block_size": "canvas_length",
            "max_denoising_steps": "max_denoising_steps",
            "diffusion_eb_t_max": "t_max",
            "diffusion_eb_t_min": "t_min",
            "diffusion_eb_entropy_bound": "entropy_bound",
            "diffusion_eb_confidence": "confidence_threshold",
        },
    ),
    "llama": Family("LlamaForCausalLM", llama, _CAUSAL),
    "qwen2": Family("Qwen2ForCausalLM", qwen2, _CAUSAL),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, _CAUSAL),
    "masked_lm": Family(".+ForMaskedLM", None, Rules("full", cacheable=False), _blocks(32, 0.9)),
}


def recognise(config: Config, model: str, named: str | None) -> str:
    """The operator's word, else the architecture, with the model's name to settle a tie."""
    if named is not None and named not in FAMILIES:
        raise LoadError(f"There is no family {named!r}. The families: {', '.join(FAMILIES)}.")
    name = named or _settle_tie(_by_architecture(config), model)
    config.require(quantization=None)  # MLX's key
    if FAMILIES[name].rules.strategy == "draft":
        config.require(is_causal=True)
    return name


def _by_architecture(config: Config) -> list[str]:
    listed = config.get("architectures")
    architecture = str(listed[0] if listed and isinstance(listed, list) else listed)
    matches = [name for name, f in FAMILIES.items() if re.fullmatch(f.architecture, architecture)]
    if not matches:
        raise LoadError(
            f"The architecture {architecture} is not supported. "
            f"The families: {', '.join(FAMILIES)}."
        )
    return matches


def _settle_tie(matches: list[str], model: str) -> str:
    hints = [f"(?P<{name}>{hint})" for name in matches if (hint := FAMILIES[name].name_hint)]
    found = _search_names("|".join(hints), model)
    return (found and found.lastgroup) or matches[0]


def _search_names(pattern: str, model: str) -> re.Match[str] | None:
    """Look in the checkpoint's own name first, then in each folder above it."""
    path = Path(model).expanduser()
    # A link has two names: its own, and that of what it points to.
    paths = [path.absolute(), path.resolve()] if path.is_dir() else [path]
    names = [path.name for path in paths] + [up.name for path in paths for up in path.parents]
    return next(filter(None, (re.search(pattern, name, re.IGNORECASE) for name in names)), None)
