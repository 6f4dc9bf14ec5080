"""Checks of the operator's `--defaults`. They come before the weights, which can take minutes."""

from concurrent.futures import Future
from typing import Any

from pydantic import ValidationError

from denoised.protocol.faults import explain
from denoised.protocol.sampling import SamplingParams
from denoised.worker.card import ModelCard
from denoised.worker.decoding.grammar.compiler import Compiler
from denoised.worker.errors import JobError, LoadError
from denoised.worker.log import logger
from denoised.worker.parameters import used_by
from denoised.worker.resolve import resolve
from denoised.worker.text.constraints import constraint_grammar, serialized


def validate_defaults(defaults: dict[str, Any]) -> None:
    """What needs no model at all. Raises LoadError."""
    try:
        SamplingParams.model_validate(defaults)
    except ValidationError as error:
        raise LoadError(f"--defaults: {explain(error, defaults).message}") from error


def check_defaults(card: ModelCard) -> None:
    """Refuse at start-up what would otherwise refuse every job. Raises LoadError."""
    try:
        plan = resolve(SamplingParams(), card, rid="", prompt_tokens=1)
        if plan.structured_outputs is not None:
            _compile(plan.structured_outputs, card)
    except JobError as error:
        raise LoadError(f"No job could run with these settings: {error.message}") from error
    if idle := sorted(card.operator_defaults.keys() - set(used_by(card.rules))):
        raise LoadError(f"--defaults: {idle[0]} has no effect on {card.family} models.")
    if always := sorted(card.operator_defaults.keys() & {"temperature", "ignore_eos"}):
        logger().warning(
            "these defaults reach only commands that leave them out", parameters=always
        )


def _compile(constraint: dict[str, Any], card: ModelCard) -> None:
    for need in Compiler(card).compile(serialized(constraint_grammar(constraint))):
        assert isinstance(need, Future)
        need.result()
