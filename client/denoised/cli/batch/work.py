"""What a row asks of the fleet, and the record that its replies make."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from denoised.cli.batch.row import Row, folded
from denoised.cli.batch.sink import Record
from denoised.cli.errors import UsageError
from denoised.cli.prompts import PromptForm
from denoised.client import InvalidRequest, JobFailed, ModelInfo, Reply
from denoised.protocol.faults import unknown_name
from denoised.protocol.sampling import SamplingParams

Order = tuple[Any, dict[str, Any]]  # the arguments of `submit`
Fault = InvalidRequest | JobFailed

RESULTS = (
    *("line", "text", "finish_reason", "prompt_tokens", "completion_tokens", "nfe"),
    *("queue_ms", "ttft_ms", "total_ms", "error"),
)
# Fields of a reply that only some jobs have.
DETAILS = ("reasoning", "tool_calls", "token_ids", "logprobs", "prompt_logprobs", "captures")
# What a row's `sampling_params` may hold. The rest of `submit` is the batch's own business.
_OWN = {
    *SamplingParams.model_fields,
    *("suffix", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
}
_IDLE = {*_OWN, "system"}  # as columns these look like settings, but only pass through
_MESSAGE_WORDS = {"role", "content", "system", "user", "assistant", "tool", "developer"}


@dataclass(frozen=True)
class Work:
    line: int
    orders: list[Order]
    answer: Callable[[list[Reply]], Record]
    refusal: Callable[[Fault], Record]
    fault: Fault | None = None  # that keeps it from running at all
    ignored: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Prompts:
    """Rows with a prompt or messages. Their fields pass through, beside the results."""

    form: PromptForm
    options: dict[str, Any]
    model: ModelInfo
    column: str | None  # that alone holds the prompt

    def work(self, row: Row) -> Work:
        given = dict(zip(input_columns(tuple(row.fields)), row.fields.values(), strict=True))
        blank = given | dict.fromkeys(RESULTS) | {"line": row.line}

        def answer(replies: list[Reply]) -> Record:
            return blank | _results(replies[0], self.model)

        def refusal(fault: Fault) -> Record:
            return blank | {"error": str(fault)}

        try:
            idle = [name for name in row.fields if folded(name) in _IDLE]
            return Work(row.line, [self._order(row)], answer, refusal, ignored=idle)
        except (InvalidRequest, UsageError) as error:
            return Work(row.line, [], answer, refusal, InvalidRequest(str(error)))

    def _order(self, row: Row) -> Order:
        if row.fault:
            raise InvalidRequest(row.fault)
        prompt = row.fields.get(self.column or "prompt")
        messages = None if self.column else row.fields.get("messages")
        own = row.fields.get("sampling_params") or {}
        if not isinstance(own, dict):
            raise InvalidRequest("sampling_params should be a JSON object.")
        if unknown := [name for name in own if name not in _OWN]:
            raise InvalidRequest(unknown_name(["sampling_params", unknown[0]], _OWN).message)
        if prompt is None and messages is None:
            raise InvalidRequest(f"It has no {self.column or 'prompt and no messages'}.")
        if prompt is not None and messages is not None:
            raise InvalidRequest("It has both a prompt and messages. Choose with --prompt-column.")
        if isinstance(prompt, str):
            prompt = self.form.wrap(self.form.check(prompt), self.model)
        elif isinstance(prompt := prompt if messages is None else messages, list):
            prompt = self._list([_lowered(entry) for entry in prompt])
        else:
            wanted = "prompt should be text" if messages is None else "messages should be a list"
            raise InvalidRequest(f"Its {wanted}.")
        return prompt, self.options | own

    def _list(self, prompt: list[Any]) -> list[Any]:
        """Token ids, or messages."""
        form, is_chat = self.form, any(isinstance(entry, dict) for entry in prompt)
        if is_chat and (form.raw or form.token_ids):
            raise InvalidRequest("It has messages, so not --raw or --token-ids.")
        if form.system is None:
            return prompt
        if not is_chat:
            raise InvalidRequest("It has token ids, so not --system.")
        return [{"role": "system", "content": form.system}, *prompt]


def _lowered(message: Any) -> Any:
    """A template would take the role `User` for one that it does not know, and say nothing."""
    if not isinstance(message, dict):
        return message
    lowered = {_known(key): value for key, value in message.items()}
    if isinstance(role := lowered.get("role"), str):
        lowered["role"] = _known(role)
    return lowered if len(lowered) == len(message) else message


def _known(word: str) -> str:
    return folded(word) if folded(word) in _MESSAGE_WORDS else word


@lru_cache(16)
def input_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """The input's own names, but for those that a result has too."""
    renamed = []
    for name in names:
        new = name
        while new in RESULTS or new in DETAILS or (new != name and new in names):
            new = f"input_{new}"
        renamed.append(new)
    return tuple(renamed)


def _results(reply: Reply, model: ModelInfo) -> Record:
    known = reply.model_dump(include={"finish_reason", "nfe", *DETAILS}, exclude_none=True)
    if model.has_tokenizer:
        del known["token_ids"]
    for part in (reply.usage, reply.timing):
        known |= part.model_dump(include=set(RESULTS)) if part else {}
    if reply.chat is None:
        return known | {"text": reply.text}
    chat = reply.chat.model_dump(include=set(DETAILS), exclude_defaults=True)
    return known | chat | {"text": reply.chat.content or ""}
