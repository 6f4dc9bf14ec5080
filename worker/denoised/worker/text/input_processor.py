"""Turns a `generate` command into a `Request` and its `OutputProcessor`, or refuses it."""

from collections.abc import Sequence
from typing import Any

from denoised.protocol.codec import Encoding
from denoised.protocol.commands import DEFAULT_TENANT, ChatInput, Generate
from denoised.protocol.events import Delta
from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.config.resolve import resolve
from denoised.worker.errors import JobError
from denoised.worker.messages import Request
from denoised.worker.text.details import TokenDecoder, TokenDetailList
from denoised.worker.text.output_processor import (
    Checkpoint,
    JobMetadata,
    OutputProcessor,
    SharedState,
    created_s,
)
from denoised.worker.text.prompt import Prompt, PromptBuilder, PromptOptions
from denoised.worker.text.structure import Structure, StructureBuilder


class InputProcessor:
    """Prepares jobs for one model. It keeps no state for a job, so threads may share it."""

    def __init__(self, card: ModelCard, worker_name: str) -> None:
        vocabulary = Vocabulary(card.tokenizer.json, card.mask_id) if card.tokenizer else None
        self._card = card
        self._prompts = PromptBuilder(card, vocabulary)
        self._structures = StructureBuilder(card, vocabulary, self._prompts.template)
        self._shared = SharedState(
            card, worker_name, vocabulary, TokenDecoder(vocabulary), self._structures.reasons
        )

    def open(
        self,
        command: Generate,
        *,
        key: str,
        arrived_s: float,
        resume: Checkpoint | None = None,
        published: Sequence[Delta] = (),
        encoding: Encoding | None = None,
    ) -> OutputProcessor:
        """Check, template and tokenize a job. `arrived_s` is Unix time. Raises JobError.

        `resume` is where an earlier worker stopped. If the job has logprobs, `published` must hold
        that worker's deltas. With an `encoding`, events hold their token details already encoded,
        and may only be passed to `encode_event`.
        """
        self._check_model(command)
        prompt, params, structure = self._prepare(command)
        final, nfe = self._starting_point(resume, params, command.has_images)
        scored = [detail for delta in published for detail in delta.logprobs or ()]
        if params.logprobs is not None and [detail.id for detail in scored] != final:
            message = "The job lost its worker, and Redis has lost its earlier logprobs."
            raise JobError("internal", f"{message} Submit it again.")
        limit_ms = params.time_limit_ms
        request = Request(
            key=key,
            prompt=prompt.ids,
            images=self._prompts.decode_images(prompt),
            params=params,
            suffix=prompt.suffix,
            final=final,
            nfe=nfe,
            snapshots=command.stream and command.stream_mode == "denoise",
            grammar=structure.grammar,
            reasoning=structure.reasoning,
            deadline_s=limit_ms and created_s(command, arrived_s) + limit_ms / 1000,
            prompt_scored=resume is not None and command.stream,
            cache_salt=_cache_salt(command),
        )
        metadata = JobMetadata(self._shared, command, request, prompt, structure.warnings, encoding)
        logprobs = (
            None
            if params.logprobs is None
            else TokenDetailList(self._shared.decoder, encoding, scored)
        )
        return OutputProcessor(
            self._shared, command, request, metadata, structure, arrived_s, resume, logprobs
        )

    def _prepare(self, command: Generate) -> tuple[Prompt, ResolvedParams, Structure]:
        chat = command.input if isinstance(command.input, ChatInput) else None
        tool_use = self._structures.tool_use(chat) if chat else None
        truncate_to = self._setting(command, "truncate_prompt_tokens")
        constrained = self._setting(command, "structured_outputs") is not None
        thinking = self._setting(command, "thinking")
        if chat and "enable_thinking" in chat.chat_template_kwargs:
            # The job's template argument beats the operator's default.
            thinking = command.sampling_params.thinking
        max_prompt_tokens = self._card.context_length if truncate_to == -1 else truncate_to
        whole = prompt = self._prompts.build(
            command.input, PromptOptions(thinking, max_prompt_tokens, constrained)
        )
        if truncate_to:
            prompt = self._prompts.truncated(
                whole, truncate_to if truncate_to > 0 else self._longest_prompt(command, whole)
            )
        sizes = len(prompt.ids), len(prompt.suffix)
        params = resolve(command.sampling_params, self._card, command.rid, *sizes)
        if chat is None:
            return prompt, params, self._structures.for_prompt(command, params)
        structure = self._structures.for_chat(command, params, whole.text or "", tool_use, thinking)
        return prompt, params, structure

    def _setting(self, command: Generate, name: str) -> Any:
        """The job's or the operator's value of a parameter that is needed before `resolve`."""
        asked = getattr(command.sampling_params, name)
        return getattr(self._card.operator_params, name) if asked is None else asked

    def _longest_prompt(self, command: Generate, prompt: Prompt) -> int:
        """The longest prompt that leaves room for `max_tokens`.

        If the job gives none, or it could never fit, the output gets at most half the context.
        """
        card, asked = self._card, command.sampling_params
        params = resolve(asked, card, command.rid, 1, len(prompt.suffix))
        context = card.context_for(params.cfg_scale)
        room = context - len(prompt.suffix)
        wanted = params.max_tokens
        chosen = "max_tokens" in asked.model_fields_set and asked.max_tokens is not None
        if not chosen or params.length_reason == "max_model_len_reached":
            wanted = min(wanted, max(1, room // 2))
        if card.decoding.rounded and wanted and card.decoding.grid_from_zero:
            room -= context % params.block_size
        elif card.decoding.rounded:
            wanted += -wanted % params.block_size
        return max(1, room - wanted)

    def _check_model(self, command: Generate) -> None:
        if command.model not in (None, self._card.name):
            message = f"This queue serves {self._card.name}, not {command.model!s:.200}."
            raise JobError("model_not_found", message, "model")

    def _starting_point(
        self, resume: Checkpoint | None, params: ResolvedParams, has_images: bool
    ) -> tuple[list[int], int]:
        """The final tokens to go on from, and the passes that they took."""
        if resume is None or not resume.tokens:
            return [], 0
        fingerprint = self._card.fingerprint_with(params.adapter_id, images=has_images)
        if resume.fingerprint != fingerprint:
            message = (
                f"The job lost its worker after {len(resume.tokens)} tokens, and the one that took "
                f"over has other weights ({fingerprint}, not {resume.fingerprint}). "
                "Submit it again."
            )
            raise JobError("weights_changed", message)
        if len(resume.tokens) > params.max_tokens:
            message = (
                f"The job lost its worker after {len(resume.tokens)} tokens, and the one that took "
                f"over allows it only {params.max_tokens}. Submit it again."
            )
            raise JobError("context_length_exceeded", message)
        return list(resume.tokens), resume.nfe


def _cache_salt(command: Generate) -> str:
    """Tenants share no cached prefixes. A name has no space, so no salt can pose as a tenant."""
    return f"{command.tenant or DEFAULT_TENANT} {command.cache_salt or ''}"
