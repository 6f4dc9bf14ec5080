"""Checks of the operator's `--defaults`. They come before the weights, which can take minutes."""

import json
from concurrent.futures import Future
from typing import Any

from pydantic import ValidationError

from denoised.protocol.records import explain, unknown_name
from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.card import ModelCard
from denoised.worker.config.resolve import resolve
from denoised.worker.errors import JobError, LoadError
from denoised.worker.grammar.compiler import Compiler
from denoised.worker.text.structured_outputs import constraint_grammar, serialized
from denoised.worker.text.tool_parsers import reasoning_format


def validate_defaults(defaults: dict[str, Any]) -> None:
    """Check names, types and bounds, which needs no model. Raises LoadError."""
    known = SamplingParams.model_fields
    if unknown := [name for name in defaults if name not in known]:
        raise LoadError(f"--defaults: {unknown_name(unknown[:1], known).message}")
    try:
        SamplingParams.model_validate(defaults)
    except ValidationError as error:
        raise LoadError(f"--defaults: {explain(error, defaults).message}") from error


def check_defaults(card: ModelCard) -> None:
    """Refuse defaults that would fail every job on this model, or have no effect.

    Raises LoadError.
    """
    try:
        params = resolve(SamplingParams(), card, rid="", prompt_tokens=1)
        if params.structured_outputs is not None:
            _compile(params.structured_outputs, card)
    except JobError as error:
        raise LoadError(f"No job could run with these settings: {error.message}") from error
    if unused := sorted(card.operator_defaults.keys() - card.decoding.traits.used_params):
        raise LoadError(f"--defaults: {unused[0]} has no effect on {card.family} models.")
    _refuse_nulls(card)
    _refuse_unused_reasoning(card)


def _refuse_nulls(card: ModelCard) -> None:
    """A null leaves a parameter unset, so it could not turn off one that the model sets."""
    for name, value in card.operator_defaults.items():
        if value is None and name in card.family_defaults:
            raise LoadError(
                f"--defaults: {name} cannot be null. Give it a value, or leave it out to get the "
                f"model's {card.family_defaults[name]}."
            )


def _refuse_unused_reasoning(card: ModelCard) -> None:
    params, files = card.operator_params, card.tokenizer
    template = (files and files.chat_template) or ""
    if params.thinking is not None and "enable_thinking" not in template:
        raise LoadError(
            f"--defaults: thinking has no effect on {card.name}, "
            "which has no chat template that reads enable_thinking."
        )
    if params.max_thinking_tokens is not None and not _has_reasoning_tokens(card):
        raise LoadError(
            f"--defaults: max_thinking_tokens has no effect on {card.name}, which has no known "
            "tokens that open and close its reasoning. If it has them, give --reasoning-parser."
        )


def _has_reasoning_tokens(card: ModelCard) -> bool:
    if card.tokenizer is None or (markers := reasoning_format(card)) is None:
        return False
    added = {token["content"] for token in json.loads(card.tokenizer.json)["added_tokens"]}
    return {markers.opener, markers.closer} <= added


def _compile(constraint: dict[str, Any], card: ModelCard) -> None:
    for need in Compiler(card).compile(serialized(constraint_grammar(constraint))):
        assert isinstance(need, Future)
        need.result()
