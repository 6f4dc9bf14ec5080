"""Loads a checkpoint onto its device, and writes the card that describes it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import BaseModel

from denoised.runtime.logs import logger
from denoised.worker.config.card import DecodingSpec, ModelCard, short_hash
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.defaults import check_defaults
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.engine.ranks.messages import LoadLayers
from denoised.worker.errors import LoadError
from denoised.worker.kernels.platform import Platform, autotune
from denoised.worker.models.architecture import Architecture
from denoised.worker.models.checkpoint import Folder, Shards, Source, showing_progress
from denoised.worker.models.config import (
    Config,
    read_configs,
    refuse_unknown_keys,
    transformers_keys,
)
from denoised.worker.models.drafter import (
    DraftedTransformer,
    Drafter,
    DrafterConfig,
    check_target,
    read_drafter,
)
from denoised.worker.models.encoder import Encoder
from denoised.worker.models.families import FAMILIES, Family
from denoised.worker.models.generation import model_defaults
from denoised.worker.models.lora import find_drafting_adapter, read_adapters, read_drafting_adapter
from denoised.worker.models.partition import WHOLE, check_divides
from denoised.worker.models.quantization import Quantization, read_quantization
from denoised.worker.models.recognition import recognise, release_names
from denoised.worker.models.self_test import prepare_int4, retest_kernels
from denoised.worker.models.transformer import Transformer
from denoised.worker.models.vision import Vision, has_vision
from denoised.worker.models.vocabulary import load_vocabulary
from denoised.worker.models.weights import Weights
from denoised.worker.sampling.unmask import ORDERS
from denoised.worker.strategies.base import STRATEGIES, Strategy

Model = Transformer | Encoder

_DEFAULT_AUTOTUNE_S = EngineOptions.model_fields["autotune_s"].default


def load_model(
    options: EngineOptions,
    platform: Platform,
    source: Source | None = None,
    leader: Leader | None = None,
) -> tuple[Model, ModelCard]:
    """Raises LoadError. A `source` replaces the folder's weights, as in a benchmark.

    With a `leader`, its followers load their parts too, and the model is rank 0's part.
    """
    folder = Folder(options.model, options.revision)
    folder.fetch_texts()
    config, generation = read_configs(folder, options.ignore_config_key)
    name = recognise(config, folder, options.family)
    family = FAMILIES[name]
    decoding = _decoding_spec(name, family, options)
    traits = decoding.traits
    if traits.causal:
        config.require(is_causal=True)
    network, quantization = _describe(family, config, options)
    partition = leader.group.partition if leader else WHOLE
    check_divides(network, partition.size)
    size = network.vocab_size if network else config.size("vocab_size")
    decoding = replace(
        decoding,
        routing_window=network.routing_window if network else 1,
        edit_ids=family.edit_ids(config) if family.edit_ids else (),
    )
    defaults = model_defaults(family, traits, config, generation, folder, options.defaults)
    _check_keys(family, config, folder, options.ignore_config_key)
    vocabulary = load_vocabulary(folder, (config, generation), family, traits, options, size)
    local = Path(options.model).expanduser()
    served_name = options.served_name or (local.resolve().name if local.is_dir() else options.model)
    adapters = read_adapters(options.lora, served_name)
    drafting_adapter = find_drafting_adapter(folder, family.drafting_adapter)
    drafter_config = _drafter_config(options, network, release_names(config, folder))
    context = network.context_length if network else sys.maxsize  # an encoder's is known once built
    card = ModelCard(
        name=served_name,
        family=name,
        fingerprint="",
        device=str(platform.device),
        dtype=str(platform.dtype).removeprefix("torch."),
        vocab_size=size,
        context_length=_context_length(family, context, options.max_model_len),
        mask_id=vocabulary.mask_id,
        end_ids=vocabulary.end_ids,
        decoding=decoding,
        tokenizer=vocabulary.tokenizer,
        default_max_tokens=options.default_max_tokens or (512 if traits.full_attention else 4096),
        max_output_tokens=options.max_output_tokens,
        max_scored_prompt=options.max_scored_prompt,
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
        family_defaults=defaults,
        operator_defaults=options.defaults,
        adapters={adapter.name: adapter.fingerprint for adapter in adapters},
        drafter=drafter_config.spec if drafter_config else None,
        has_drafting_adapter=drafting_adapter is not None,
        unmask_orders=tuple(ORDERS),
        quantize=options.quantize,
        config_hash=short_hash(config.values),
    )
    check_defaults(card)  # before the weights download or load
    if defaults:
        logger().info("model defaults", **defaults)
    if network is not None:
        retest_kernels(platform, network, quantization, partition)
    prepare_int4(platform, network, quantization)
    if options.quantize == "none" and platform.tuned("w4a8_linear"):
        card = replace(card, quantize="int8 inputs")
    if options.fp8_head:
        card = replace(card, quantize=f"{card.quantize}, fp8 head")
    drafter = _load_drafter(drafter_config, platform, options) if drafter_config else None
    quantization = quantization.for_platform(platform)
    adapters += read_drafting_adapter(drafting_adapter)

    def build(source: Source) -> Model:
        kernels, device, dtype = platform.kernels, platform.device, platform.dtype
        if network is not None:
            weights = Weights(
                source, network, kernels, device, dtype, quantization, adapters, partition
            )
            return DraftedTransformer(weights, drafter) if drafter else Transformer(weights)
        return Encoder(folder.path, source, kernels, device, dtype, adapters)

    stored = source or folder.shards()
    if leader and network:
        chosen = {"dtype": card.dtype, "threads": torch.get_num_threads() * partition.size}
        own = options.model_copy(update=chosen)  # so that no rank chooses otherwise
        leader.start_loading(
            LoadLayers(own, network, quantization, stored, drafting_adapter, card.block_size)
        )
    model, shards = (
        _from_files(stored, build) if isinstance(stored, list) else (build(stored), None)
    )
    has_choices = autotune(platform, card.block_size, options.autotune_s)
    if not has_choices and options.autotune_s not in (0, _DEFAULT_AUTOTUNE_S):
        logger().warning("--autotune-s has no effect without large bfloat16 layers on a GPU")
    digests = leader.finish_loading() if leader else {}
    fingerprint = shards.fingerprint(also=digests) if shards else "unsaved"
    # After the fingerprint, so that workers with and without the tower can take over text jobs.
    tensors = source or shards
    if options.images and network and tensors and has_vision(config, network, tensors):
        assert isinstance(model, Transformer)
        model.vision = Vision(config, folder, network, tensors, platform, adapters)
        spec = model.vision.spec
        with_tower = shards.fingerprint(repr(spec), digests) if shards else fingerprint
        card = replace(card, vision=replace(spec, fingerprint=with_tower))
    context = _context_length(family, model.context_length, options.max_model_len)
    return model, replace(card, fingerprint=fingerprint, context_length=context)


def _drafter_config(
    options: EngineOptions, target: Architecture | None, names: list[str]
) -> DrafterConfig | None:
    if options.drafter is None:
        return None
    assert target is not None
    with _blaming_drafter(options.drafter):
        config = read_drafter(options.drafter, target, fp8=options.quantize == "fp8")
        check_target(config.folder, options.model, names)
    return config


def _load_drafter(config: DrafterConfig, platform: Platform, options: EngineOptions) -> Drafter:
    with _blaming_drafter(config.spec.name):
        retest_kernels(platform, config.network, config.quantization)
        stored = replace(config.quantization, rounds_inputs=_may_round_inputs(options))
        prepare_int4(platform, config.network, stored)
        return Drafter(config, platform, Shards(config.folder.shards()))


@contextmanager
def _blaming_drafter(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"The drafter {name} cannot be used. {error}") from error


def _decoding_spec(name: str, family: Family, options: EngineOptions) -> DecodingSpec:
    key = family.strategy
    if (strategy := STRATEGIES.get(key)) is None:
        raise LoadError(
            f"The family {name} needs the strategy {family.strategy}, which is not installed. "
            f"The strategies: {', '.join(sorted(STRATEGIES))}."
        )
    if options.drafter is not None:
        if strategy.traits.with_drafter is None or family.network is None:
            raise LoadError(f"--drafter is for Llama and Qwen models, and not the family {name}.")
        strategy = STRATEGIES[key := strategy.traits.with_drafter]
    traits = strategy.traits
    if options.always_draft and not traits.drafts_blocks:
        raise LoadError("--always-draft applies only with --drafter, or to the family nemotron.")
    if traits.extra_args:
        _check_extra_args_model(strategy)
    if family.network is None:
        traits = replace(traits, cache_modes=("none",))
    return DecodingSpec(
        key,
        traits,
        grid_from_zero=family.grid_from_zero,
        rounded=family.rounded,
        shifted=family.shifted,
    )


def _check_extra_args_model(strategy: type[Strategy]) -> None:
    source = f"{strategy.__name__} has the trait extra_args={strategy.traits.extra_args!r}"
    try:
        model = strategy.traits.extra_args_model
    except Exception as error:  # a plugin's module can raise anything
        raise LoadError(f"{source}, which is no importable 'module:Class': {error!r}") from error
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise LoadError(f"{source}, which is not a pydantic model.")
    if model.__module__ == strategy.__module__:
        raise LoadError(
            f"Move {model.__name__} out of {model.__module__}, to a module that imports only "
            "pydantic. The service process imports it, and must not load torch."
        )


def _describe(
    family: Family, config: Config, options: EngineOptions
) -> tuple[Architecture | None, Quantization]:
    asked, to_int4 = options.quantize == "fp8", options.quantize == "int4"
    if family.network is None:
        config.require(quantization_config=None)
        if asked or options.fp8_head:
            flag = "--quantize fp8" if asked else "--fp8-head"
            raise LoadError(f"{flag} does not apply to masked LMs.")
        return None, Quantization(to_int4=to_int4, rounds_inputs=True)
    try:
        network, stored = family.network(config), read_quantization(config, asked=asked)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise LoadError(f"config.json has a value of the wrong form: {error!r}") from error
    return network, replace(
        stored, fp8_head=options.fp8_head, to_int4=to_int4, rounds_inputs=_may_round_inputs(options)
    )


def _may_round_inputs(options: EngineOptions) -> bool:
    """`--dtype float32` alone asks for a 4-bit checkpoint's exact results."""
    return options.dtype != "float32" or options.quantize != "none"


def _context_length(family: Family, limit: int, asked: int | None) -> int:
    """`limit` is what config.json allows, which may be more than the family was trained on."""
    if asked is not None and asked > limit:
        raise LoadError(f"--max-model-len is {asked}, but the model has only {limit} positions.")
    return asked or min(limit, family.context_length or limit)


def _check_keys(family: Family, config: Config, folder: Folder, ignored: list[str]) -> None:
    """Call this last, when every key that we implement has been read. Raises LoadError."""
    if family.network is None:
        keys = transformers_keys(config)
        if applied := sorted(keys & set(ignored)):
            raise LoadError(f"--ignore-config-key: transformers reads {applied[0]} for itself.")
        config.allow(*keys)
    refuse_unknown_keys(config, folder)


def _from_files(paths: list[Path], build: Callable[[Source], Model]) -> tuple[Model, Shards]:
    with showing_progress(sum(path.stat().st_size for path in paths)) as advance:
        shards = Shards(paths, advance)
        return build(shards), shards
