"""Workers of one queue may differ. This says which can serve a job, and what a job keeps from
the first worker that starts it.
"""

import json
from dataclasses import fields, replace

from denoised.protocol.commands import Generate
from denoised.protocol.events import Error
from denoised.store.types import Needs
from denoised.worker.config.card import ModelCard, short_hash
from denoised.worker.service.queue.claim import Claim
from denoised.worker.text.output_processor import OutputProcessor

_FROM_OPERATOR = (
    "operator_defaults",
    "default_max_tokens",
    "max_output_tokens",
    "tool_call_parser",
    "reasoning_parser",
)
_FROM_MODEL = tuple(
    field.name
    for field in fields(ModelCard)
    if field.name.endswith("_defaults") and field.name not in _FROM_OPERATOR
)
_MODEL = ("fingerprint", "family")
_WITH_IMAGES = "images:"  # no adapter's name has a colon


def weights_of(card: ModelCard) -> dict[str, str]:
    """The fingerprint of a job with each adapter, and under "" of one with none.

    A worker that takes images lists each again, under a prefix that a job with images asks for.
    """
    weights = {name: card.fingerprint_with(name or None) for name in ("", *card.adapters)}
    names = list(weights) if card.vision else []
    return weights | {
        _WITH_IMAGES + n: card.fingerprint_with(n or None, images=True) for n in names
    }


def profile_of(card: ModelCard) -> str:
    """A hash of the weights and context. Workers with the same one can serve the same jobs."""
    return short_hash([weights_of(card), card.context_length])


def fixed_settings(card: ModelCard) -> str:
    """The settings that a job keeps if this worker is the first to start it, as JSON."""
    names = (*_FROM_OPERATOR, *_FROM_MODEL, *_MODEL, "context_length")
    return json.dumps({name: getattr(card, name) for name in names}, separators=(",", ":"))


def card_for(card: ModelCard, settings: str) -> ModelCard:
    """This worker's card under a job's `fixed_settings`."""
    first = json.loads(settings)
    same_model = all(first[name] == getattr(card, name) for name in _MODEL)
    names = (*_FROM_OPERATOR, *(_FROM_MODEL if same_model else ()))
    return replace(card, **{name: first[name] for name in names})


def first_context(claim: Claim) -> int | None:
    """The context that an opened stream's prompt and length were fitted to."""
    if claim.checkpoint is None or claim.settings is None:
        return None
    return int(json.loads(claim.settings)["context_length"])


def unmet_needs(
    card: ModelCard, claim: Claim, command: Generate, opened: OutputProcessor | Error
) -> Needs | None:
    """What another worker would need to serve a job that this one fails or cuts short, or None.

    A job is only ever sent on to a worker that has all of these, so it cannot go round in a circle.
    """
    if isinstance(opened, Error):
        lacks_weights = opened.code in ("adapter_not_found", "weights_changed")
        lacks_weights |= card.vision is None and command.has_images
        context = 0
        if opened.code == "context_length_exceeded":
            prompt_tokens = opened.usage.prompt_tokens if opened.usage else 0
            context = max(prompt_tokens, card.context_length) + 1
    else:
        request, lacks_weights, context = opened.request, False, 0
        if request.params.length_reason == "max_model_len_reached":
            wanted = min(_wanted_tokens(card, command), card.max_output_tokens or 2**63)
            # Twice the room is worth the move. Less would send most jobs to the largest worker.
            wanted = min(wanted, 2 * request.params.max_tokens)
            context = len(request.prompt) + len(request.suffix) + wanted
            context = max(context, card.context_length + 1)  # blocks are rounded
    # An opened stream goes on as it began only in the context that it began in.
    first = first_context(claim) if context else None
    if not lacks_weights and (first or context) <= card.context_length:
        return None
    resume = claim.checkpoint
    adapter = command.sampling_params.adapter_id or card.operator_params.adapter_id or ""
    return Needs(
        adapter=_WITH_IMAGES + adapter if command.has_images else adapter,
        fingerprint=resume.fingerprint if resume and resume.tokens else None,
        context=first or context,
    )


def _wanted_tokens(card: ModelCard, command: Generate) -> int:
    for params in (command.sampling_params, card.operator_params):
        if "max_tokens" in params.model_fields_set and params.max_tokens is not None:
            return params.max_tokens
    return card.default_max_tokens
