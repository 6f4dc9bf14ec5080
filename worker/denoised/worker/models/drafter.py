"""A DFlash drafter: a few Qwen3 layers that fill a block of masks for a causal model, its target.

The drafter borrows the target's embedding and head. Its context is made from the outputs of some
of the target's layers. The context's keys and values go in the same slots as the target's own, so
they are shared, preempted and recomputed with them.
"""

import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.runtime.logs import logger
from denoised.worker.config.card import DrafterSpec
from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import Batch
from denoised.worker.kernels.platform import Platform
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.checkpoint import Folder, Source
from denoised.worker.models.config import Config, refuse_unknown_keys
from denoised.worker.models.families.llama import qwen3
from denoised.worker.models.layer import ALL_ROWS, Norm
from denoised.worker.models.quantization import Quantization, read_quantization
from denoised.worker.models.transformer import LayerStack, Transformer
from denoised.worker.models.weights import Weights, load_linear

_ARCHITECTURE = "DFlashDraftModel"
_TARGET_IN_CARD = re.compile(r"the target model[\s`*\[]+([\w.-]+)/([\w.-]*\w)")  # z-lab's wording


@dataclass(frozen=True)
class DrafterConfig:
    """What a drafter's config.json says."""

    folder: Folder
    spec: DrafterSpec
    network: Architecture
    quantization: Quantization
    target_layers: tuple[int, ...]  # those whose outputs it reads, in order


def read_drafter(name: str, target: Architecture, *, fp8: bool) -> DrafterConfig:
    """Read a drafter's config, and check that it fits the target. Raises LoadError."""
    folder = Folder(name, None)
    folder.fetch_texts()
    config = Config(folder.read("config.json"))
    if (found := config.get("architectures", None)) != [_ARCHITECTURE]:
        raise LoadError(f"config.json has the architectures {found}, and not {_ARCHITECTURE}.")
    own = Config(config.get("dflash_config"))
    try:
        network = replace(qwen3(config), renames=(("model.", ""),))
        quantization = read_quantization(config, asked=fp8)
        block_size = own.size("block_size", config.get("block_size", None))
        mask_id, layers = own.get("mask_token_id"), tuple(own.get("target_layer_ids"))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise LoadError(f"config.json has a value of the wrong form: {error!r}") from error
    own.require(**dict.fromkeys(sorted(own.values.keys() - own.known)))  # those of its variants
    sizes = {
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_target_layers": len(target.layers),
    }
    for key, size in sizes.items():
        if config.size(key) != size:
            raise LoadError(
                f"It was made for another target: it has {key} = {config.size(key)}, and this "
                f"model needs {size}."
            )
    if not _is_index(mask_id, target.vocab_size):
        raise LoadError(f"Its mask_token_id {mask_id!r} is outside the vocabulary.")
    if not layers or not all(_is_index(layer, len(target.layers) - 1) for layer in layers):
        raise LoadError(f"Its target_layer_ids {list(layers)} must be layers before the last.")
    refuse_unknown_keys(config, folder)
    spec = DrafterSpec(name, block_size, mask_id)
    return DrafterConfig(folder, spec, network, quantization, layers)


def check_target(drafter: Folder, model: str, names: list[str]) -> None:
    """Tell a drafter's target from other models of its shape, by the drafter's model card.

    `names` are those of `model` and of its base. Raises LoadError for another release by the
    target's publisher. Anyone else's may be a renamed copy, and so gets only a warning.
    """
    found = _TARGET_IN_CARD.search(drafter.text("README.md"))
    if found and found[2].lower() in map(str.lower, names):
        return
    if found and model.lower().startswith(f"{found[1].lower()}/"):
        raise LoadError(
            f"It was made for another target: its README.md names {found[1]}/{found[2]}, and "
            f"this model is {model}."
        )
    logger().warning(
        "only the drafter's shape is known to fit: for another model, its drafts are of little use",
        drafter=drafter.model,
        made_for=f"{found[1]}/{found[2]}" if found else "unknown",
    )


def _is_index(value: object, count: int) -> bool:
    return type(value) is int and 0 <= value < count


class Drafter(LayerStack):
    """The drafter's own weights, and its KV cache. It is never split between ranks."""

    def __init__(self, config: DrafterConfig, platform: Platform, source: Source) -> None:
        network, quantization = config.network, config.quantization.for_platform(platform)
        weights = Weights(
            source, network, platform.kernels, platform.device, platform.dtype, quantization, []
        )
        super().__init__(weights)
        self.target_layers, self._attend = config.target_layers, platform.kernels.attend
        hidden, shape = network.hidden_size, network.layers[0]
        self._context = load_linear(weights, {"fc": hidden}, len(self.target_layers) * hidden)
        self._context_norm = Norm(weights, "hidden_norm")
        # A second copy of every layer's K and V, so that one matmul makes them, with no queries.
        parts = {
            f"layers.{index}.self_attn.{half}_proj": shape.key_heads * shape.head_size
            for index in range(len(network.layers))
            for half in "kv"
        }
        self._keys_and_values = load_linear(weights, parts, hidden, network.qkv_bias)
        self._query_size = shape.heads * shape.head_size
        self._norm = Norm(weights, "norm")
        weights.check_all_used()

    def store_context(self, features: Tensor, batch: Batch) -> None:
        """Cache each row's context. `features` is [rows, len(target_layers) * hidden]."""
        context = self._context_norm(self._context(features, None))
        projected = self._keys_and_values(context, None).chunk(len(self._layers), 1)
        # The attention kernel is what stores keys. Its own work is cut to one key for each row.
        segments = [replace(each, keys=1, pattern="full", whole=False) for each in batch.segments]
        batch = replace(batch, ends=torch.ones_like(batch.ends), segments=segments, shared={})
        for layer, cache, own in zip(self._layers, self._caches, projected, strict=True):
            self._attend(F.pad(own, (self._query_size, 0)), layer.attention.heads, cache, batch)

    def hidden(self, embedded: Tensor, batch: Batch, rows: Tensor | slice) -> Tensor:
        """The blocks' final hidden states. The next verification overwrites their keys."""
        return self._norm.add_and_norm(*self.run_layers(embedded, batch, rows))[1]


class DraftedTransformer(Transformer):
    """A target with its drafter. `Batch.drafter` says which of the two a pass is for."""

    has_drafter = True

    def __init__(self, weights: Weights, drafter: Drafter) -> None:
        super().__init__(weights)
        self.drafter = drafter

    @property
    def slot_bytes(self) -> int:
        return super().slot_bytes + self.drafter.slot_bytes

    def allocate(self, slots: int, window_slots: int | None = None) -> None:
        super().allocate(slots, window_slots)
        self.drafter.allocate(slots)

    def hidden(self, batch: Batch, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        x = self._embedding[batch.tokens].to(self.dtype)
        if batch.drafter:
            return self.drafter.hidden(x, batch, rows)
        wanted = self.drafter.target_layers
        outputs = dict.fromkeys(wanted, x)
        hidden = self._norm.add_and_norm(*self.run_layers(x, batch, rows, outputs))[1]
        self.drafter.store_context(torch.cat([outputs[index] for index in wanted], 1), batch)
        return hidden
