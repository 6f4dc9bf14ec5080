"""Accepts or refuses a `generate` command for one model, and opens its transcript."""

from denoised.protocol.commands import Generate
from denoised.worker.card import ModelCard
from denoised.worker.errors import JobError
from denoised.worker.messages import Request
from denoised.worker.plan import Plan, resolve
from denoised.worker.text.output import Output
from denoised.worker.text.prompt import PromptBuilder
from denoised.worker.text.transcript import Checkpoint, Transcript
from denoised.worker.text.vocabulary import Vocabulary


class Frontend:
    """Holds nothing about any one job, so threads may share it."""

    def __init__(self, card: ModelCard, worker_name: str) -> None:
        self._card = card
        self._worker_name = worker_name
        self._vocabulary = Vocabulary(card.tokenizer.json, card.mask_id) if card.tokenizer else None
        self._prompts = PromptBuilder(card, self._vocabulary)

    def open(
        self, command: Generate, *, key: str, arrived_s: float, resume: Checkpoint | None = None
    ) -> Transcript:
        """Check, template and tokenize a job. `arrived_s` is Unix time. Raises JobError."""
        self._check_model(command)
        prompt = self._prompts.build(command.input)
        params = command.sampling_params
        plan = resolve(params, self._card, command.rid, len(prompt.ids), len(prompt.suffix))
        final, nfe = self._starting_point(resume, plan)
        snapshots = command.stream and command.stream_mode == "denoise"
        return Transcript(
            command,
            Request(key, prompt.ids, plan, prompt.suffix, final, nfe, snapshots),
            prompt,
            Output(
                self._vocabulary,
                skip_special=plan.skip_special_tokens,
                space_moved=prompt.space_moved,
            ),
            card=self._card,
            worker_name=self._worker_name,
            arrived_s=arrived_s,
            resume=resume,
        )

    def _check_model(self, command: Generate) -> None:
        if command.model not in (None, self._card.name):
            message = f"This queue serves {self._card.name}, not {command.model!s:.200}."
            raise JobError("model_not_found", message, "model")

    def _starting_point(self, resume: Checkpoint | None, plan: Plan) -> tuple[list[int], int]:
        """The final tokens to go on from, and the passes that they took."""
        if resume is None or not resume.tokens:
            return [], 0
        if resume.fingerprint != self._card.fingerprint:
            message = (
                f"The job lost its worker after {len(resume.tokens)} tokens, and the one that took "
                f"over has other weights ({self._card.fingerprint}, not {resume.fingerprint}). "
                "Submit it again."
            )
            raise JobError("internal", message)
        if len(resume.tokens) > plan.max_tokens:
            message = (
                f"The job lost its worker after {len(resume.tokens)} tokens, and the one that took "
                f"over allows it only {plan.max_tokens}. Submit it again."
            )
            raise JobError("internal", message)
        return list(resume.tokens), resume.nfe
