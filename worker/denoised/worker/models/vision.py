"""DiffusionGemma's image processor and vision tower, which transformers runs for us."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.runtime.logs import logger
from denoised.worker.config.card import VisionSpec
from denoised.worker.errors import LoadError, first_line
from denoised.worker.kernels.batch import ImageRows
from denoised.worker.kernels.platform import Platform
from denoised.worker.messages import PromptImage
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.checkpoint import Folder, Source
from denoised.worker.models.config import Config
from denoised.worker.models.lora import Adapter, AdapterSwitch
from denoised.worker.models.quiet import quiet_transformers

_PREFIXES = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")
# The image's placeholder and its two markers, with transformers' defaults.
_TOKEN_IDS = {"image_token_id": 258_880, "boi_token_id": 255_999, "eoi_token_id": 258_882}
_ADVICE = "To serve text alone, give --no-images."


def has_vision(config: Config, network: Architecture, source: Source) -> bool:
    """Whether the checkpoint can read images. Some copies have had that part taken out."""
    if not network.gemma:
        return False
    has_tower = any(name.startswith(_PREFIXES) for name in source.shapes)
    has_tokens = max(_token_ids(config)) < network.vocab_size
    if not (found := has_tower and has_tokens and bool(config.get("vision_config", None))):
        logger().info("the checkpoint has no vision tower or image tokens, so it serves only text")
    return found


class Vision:
    """Turns an image into the rows that the first layer reads in place of its placeholders."""

    def __init__(
        self,
        config: Config,
        folder: Folder,
        network: Architecture,
        source: Source,
        platform: Platform,
        adapters: Sequence[Adapter],
    ) -> None:
        self._device, dtype = platform.device, platform.dtype
        self._processor, encoder = _build(config, folder, network.hidden_size)
        self._tower, self._project = encoder["vision_tower"], encoder["embed_vision"]
        _check_processor(self._processor, self._tower.config)
        # Nested, so that modules have the names that the checkpoint and its adapters give them.
        root = nn.ModuleDict({"model": nn.ModuleDict({"encoder": encoder})})
        _load_tensors(root, source, self._device, dtype)
        self._adapters = AdapterSwitch(root, adapters, self._device, dtype)
        text = config.get("text_config")
        self.spec = VisionSpec(
            *_token_ids(config),
            tokens=self._processor.max_soft_tokens,
            cell=self._processor.patch_size * self._processor.pooling_kernel_size,
            resample=int(self._processor.resample),
            bidirectional=text.get("use_bidirectional_attention") == "vision",
            window=min(layer.window or network.context_length for layer in network.layers),
        )

    def fill(self, x: Tensor, images: Sequence[ImageRows]) -> None:
        """Write each image's embeddings into its rows of `x`, [rows, hidden]."""
        for each in images:
            embeddings = self._embed(each.image, each.adapter)
            x[each.row : each.row + len(embeddings)] = embeddings

    @torch.inference_mode()
    def profile(self) -> None:
        """Embed an image of the most tokens."""
        tokens, cell = self.spec.tokens, self.spec.cell
        self._embed(
            PromptImage(0, tokens, tokens * cell, cell, bytes(3 * tokens * cell**2), b""), 0
        )

    def _embed(self, image: PromptImage, adapter: int) -> Tensor:
        """One image at a time, so that its result and its memory do not depend on the batch."""
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        inputs = self._processor(
            pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        )
        # Without the processor's padding, attention needs no mask and has less to do.
        count = image.width * image.height // self._processor.patch_size**2
        patches, positions = (
            inputs[name][:, :count].to(self._device)
            for name in ("pixel_values", "image_position_ids")
        )
        self._adapters.choose(adapter)
        hidden = self._tower(pixel_values=patches, pixel_position_ids=positions).last_hidden_state
        embeddings: Tensor = self._project(hidden)
        return embeddings


def _token_ids(config: Config) -> tuple[int, int, int]:
    image, begin, end = (config.size(key, default) for key, default in _TOKEN_IDS.items())
    return image, begin, end


def _build(config: Config, folder: Folder, hidden_size: int) -> tuple[Any, Any]:
    """The processor, and the tower and its projection with no weights yet."""
    settings = folder.read("processor_config.json").get("image_processor")
    settings = settings or folder.read("preprocessor_config.json")
    with quiet_transformers():
        # Slow to import, and only needed here.
        from transformers import Gemma4ImageProcessorPil, Gemma4VisionConfig, Gemma4VisionModel
        from transformers.models.diffusion_gemma import modeling_diffusion_gemma as modeling

        try:
            processor = Gemma4ImageProcessorPil.from_dict(settings)
            vision = Gemma4VisionConfig.from_dict(config.get("vision_config"))
            text: Any = SimpleNamespace(hidden_size=hidden_size)
            with torch.device("meta"):
                tower: Any = Gemma4VisionModel(vision)
                projection = modeling.DiffusionGemmaMultimodalEmbedder(vision, text)
            # Its frequencies are computed and not stored, so it cannot stay on the meta device.
            tower.encoder.rotary_emb = type(tower.encoder.rotary_emb)(vision)
        except Exception as error:  # a bad config value can fail anywhere in a constructor
            cause = first_line(error)
            raise LoadError(f"Cannot build the vision tower: {cause} {_ADVICE}") from error
    return processor, nn.ModuleDict({"vision_tower": tower, "embed_vision": projection})


def _check_processor(processor: Any, vision: Any) -> None:
    longest_side = processor.max_soft_tokens * processor.pooling_kernel_size
    faults = {
        "do_resize": not processor.do_resize,
        "patch_size": processor.patch_size != vision.patch_size,
        "pooling_kernel_size": processor.pooling_kernel_size != vision.pooling_kernel_size,
        "max_soft_tokens": longest_side > vision.position_embedding_size,
    }
    if key := next(filter(faults.get, faults), None):
        raise LoadError(
            f"The image processor has {key} = {getattr(processor, key)!r}, which does not fit "
            f"the vision_config of config.json. {_ADVICE}"
        )


def _load_tensors(
    root: nn.Module, source: Source, device: torch.device, dtype: torch.dtype
) -> None:
    wanted = {name: tuple(tensor.shape) for name, tensor in root.state_dict().items()}
    stored = {name: shape for name, shape in source.shapes.items() if name.startswith(_PREFIXES)}
    if wrong := sorted(name for name, _ in wanted.items() ^ stored.items()):
        found, implied = (shapes.get(wrong[0], "no such tensor") for shapes in (stored, wanted))
        raise LoadError(
            f"For {wrong[0]} the checkpoint has {found}, and config.json implies {implied}. "
            f"A quantized vision tower is not implemented. {_ADVICE}"
        )
    tensors = {}
    for name in wanted:
        tensor = source.read(name)
        # The layers' matrices stay as narrow as they are stored. On a CPU that saves a gigabyte.
        narrow = name.endswith(".linear.weight") and tensor.dtype.itemsize < dtype.itemsize
        tensors[name] = tensor.to(device, tensor.dtype if narrow else dtype, copy=True)
    root.load_state_dict(tensors, assign=True)
    root.eval().requires_grad_(False)
    for module in root.modules():  # some buffers are computed, and not stored
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    for layer in root.modules():
        if type(layer) is nn.Linear and layer.weight.dtype != dtype:
            vars(layer)["forward"] = partial(_widened, layer.weight)


def _widened(weight: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype))
