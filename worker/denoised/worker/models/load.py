"""From a name or a folder to a model on its device, and the card that describes it."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from denoised.protocol.sampling import SamplingParams
from denoised.worker.card import ModelCard
from denoised.worker.errors import LoadError
from denoised.worker.kernels.set import Kernels
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.config import Config
from denoised.worker.models.encoder import Encoder
from denoised.worker.models.families import FAMILIES, Family, recognise
from denoised.worker.models.folder import Folder
from denoised.worker.models.shards import Shards
from denoised.worker.models.transformer import Transformer
from denoised.worker.models.vocabulary import load_vocabulary
from denoised.worker.models.weights import Weights
from denoised.worker.options import EngineOptions

Model = Transformer | Encoder


def load_model(
    options: EngineOptions, kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> tuple[Model, ModelCard]:
    folder = Folder(options.model, options.revision)
    config = Config(folder.read("config.json"))
    config.require(quantization_config=None)
    name = recognise(config, options.model, options.family)
    family = FAMILIES[name]
    network = family.network and _describe(family, config)
    size = network.vocab_size if network else config.size("vocab_size")
    vocabulary = load_vocabulary(folder, family, options, size)
    defaults = _family_defaults(family, folder)
    model, fingerprint = _load_weights(folder, network, kernels, device, dtype)
    local = Path(options.model).expanduser()
    return model, ModelCard(
        name=options.served_name or (local.resolve().name if local.is_dir() else options.model),
        family=name,
        fingerprint=fingerprint,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        context_length=min(model.context_length, options.max_model_len or model.context_length),
        mask_id=vocabulary.mask_id,
        end_ids=vocabulary.end_ids,
        rules=family.rules,
        tokenizer=vocabulary.tokenizer,
        default_max_tokens=options.default_max_tokens
        or (512 if family.rules.strategy == "full" else 4096),
        max_output_tokens=options.max_output_tokens,
        family_defaults=defaults,
        operator_defaults=options.defaults,
    )


def _describe(family: Family, config: Config) -> Architecture:
    assert family.network is not None
    try:
        return family.network(config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise LoadError(f"config.json has a value of the wrong form: {error!r}") from error


def _family_defaults(family: Family, folder: Folder) -> dict[str, Any]:
    files = folder.read("config.json") | folder.read("generation_config.json")
    if family.rules.strategy == "canvas":
        Config(files).require(stability_threshold=1)
    files |= files.get("sampler_config") or {}
    found = {parameter: files.get(key) for parameter, key in family.configured.items()}
    defaults = family.defaults | {name: v for name, v in found.items() if v is not None}
    try:
        SamplingParams.model_validate(defaults)
    except ValidationError as error:
        fault = error.errors()[0]
        key = family.configured[str(fault["loc"][0])]
        raise LoadError(f"The model's config has a bad {key}: {fault['msg']}.") from error
    return defaults


def _load_weights(
    folder: Folder,
    network: Architecture | None,
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, str]:
    paths = folder.shards()
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        shards = Shards(paths, lambda size: bar.advance(task, size))
        task = bar.add_task("Loading weights", total=shards.size)
        if network is not None:
            model = Transformer(Weights(shards, network, kernels, device, dtype))
            return model, shards.fingerprint()
        for name in shards.shapes:
            shards.read(name)
    return Encoder(folder.path, kernels, device, dtype), shards.fingerprint()
