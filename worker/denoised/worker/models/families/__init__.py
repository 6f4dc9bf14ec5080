"""The model families, each in one file with its close relatives.

A family says how to read a checkpoint's config as options of our transformer, which strategy
decodes it, and the settings that its authors advise. Its file may import `models` and `config`.
"""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.registry import Registry
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.config import Config


@dataclass(frozen=True)
class Family:
    architecture: str | None  # a pattern for `architectures[0]`; None: only --family selects it
    network: Callable[[Config], Architecture] | None  # None: transformers runs it, with no cache
    strategy: str  # a key of `STRATEGIES`
    defaults: dict[str, Any] = field(default_factory=dict)  # as the authors advise
    _: KW_ONLY
    grid_from_zero: bool = False  # block edges count from position 0, not from the prompt's end
    rounded: bool = False  # the canvas ends on a block edge
    shifted: bool = False  # row i predicts position i + 1
    # Defaults that a checkpoint may override: parameter -> key in its two config files.
    configured: dict[str, str] = field(default_factory=dict)
    # Checks or rearranges the two files' merged keys before `configured` is read from them.
    prepare_config: Callable[[Config], Config] | None = None
    mask: int | str | None = None  # the released id or spelling, if no file gives it
    ends: tuple[int | str, ...] = ()  # end tokens besides those that the files name
    # The ids of the tokens that delete and split a position, for a strategy that does so.
    edit_ids: Callable[[Config], tuple[int, int]] | None = None
    drafting_adapter: str | None = None  # a subfolder that may hold a LoRA adapter for drafts
    chat_template: str | None = None  # the authors', for releases that have none in their files
    context_length: int | None = None  # what it was trained on, where config.json says more
    thinks: bool = True  # if not, the chat template's `enable_thinking` defaults to false
    unread: tuple[str, ...] = ()  # sampling keys of generation_config.json that do not apply
    # Patterns that tell it from a family with the same architecture.
    key_hint: str | None = None  # a key that only its config.json has; this outranks the others
    name_hint: str | None = None  # sought in a release's name
    code_hint: str | None = None  # sought in a release's modeling code
    block_hint: str | None = None  # a pattern for a release's name, whose group is its block size
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # name pattern -> defaults

    def __post_init__(self) -> None:
        for defaults in (self.defaults, *self.variants.values()):
            SamplingParams.model_validate(defaults)  # or a misspelt one would be dropped

    def defaults_for(self, *names: str) -> dict[str, Any]:
        """The defaults, with those of the first variant that one of these release names matches."""
        for name in names:
            for pattern, advice in self.variants.items():
                if re.search(pattern, name, re.IGNORECASE):
                    return self.defaults | advice
        return self.defaults


FAMILIES = Registry[Family](__name__, "denoised.families", lambda value: isinstance(value, Family))


def masked_defaults(block_size: int, threshold: float, **more: Any) -> dict[str, Any]:
    """Defaults for masked decoding, which is greedy unless `more` has a temperature."""
    return {"block_size": block_size, "accept_threshold": threshold, "temperature": 0.0, **more}
