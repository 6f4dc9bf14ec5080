"""Turns a row into the jobs to submit, and their replies into the row's output record."""

import json
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

from denoised.batch.options import OptionError, PromptOptions
from denoised.batch.rows import Number, Record, Row, as_text, folded, listed, with_floats
from denoised.batch.source import Template
from denoised.client import InvalidRequest, JobFailed, ModelInfo, Reply
from denoised.protocol.records import unknown_name
from denoised.protocol.sampling import SamplingParams

Fault = InvalidRequest | JobFailed

MAX_TOKENS_REACHED = "max_new_tokens_reached"  # also how infill ends, when its gap is full
# The finish reasons which say that a limit, and not the model, ended the output.
LIMIT_REASONS = {
    MAX_TOKENS_REACHED: "reached --max-tokens",
    "max_model_len_reached": "filled the model's context",
    "max_nfe_reached": "reached --max-nfe",
    "max_repetition_run_reached": "reached --max-repetition-run",
    "time_limit_reached": "reached --time-limit-ms",
}

RESULTS = (
    *("line", "text", "finish_reason", "prompt_tokens", "completion_tokens", "nfe"),
    *("queue_ms", "ttft_ms", "total_ms", "error"),
)
# Fields of a reply that only some jobs have.
DETAILS = ("reasoning", "tool_calls", "token_ids", "logprobs", "prompt_logprobs", "captures")
# What a row's `sampling_params` may hold. The batch itself sets the rest of `submit`.
_ROW_PARAMS = {
    *SamplingParams.model_fields,
    *("suffix", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
}
# A column with one of these names may be meant as a setting, in our spelling or another API's.
_SETTING_NAMES = {
    name.replace("_", "")
    for name in (
        *_ROW_PARAMS,
        *("system", "system_prompt", "system_message", "system_instruction", "stop_sequences"),
        *("max_completion_tokens", "max_new_tokens", "max_output_tokens", "top_logprobs"),
        *("response_format", "json_schema", "guided_json", "guided_regex", "guided_choice"),
        *("guided_grammar", "reasoning_effort", "functions", "extra_body", "generation_config"),
        *("sampling_params", "sampling_parameters", "sampling_param"),
    )
}
_MESSAGE_WORDS = {"role", "content", "system", "user", "assistant", "tool", "developer"}


class JobSpec(NamedTuple):
    """The arguments of one call of `submit`."""

    prompt: Any
    options: dict[str, Any]


@dataclass(frozen=True)
class RowRequest:
    """One row's jobs, and how to make its output record."""

    line: int
    jobs: list[JobSpec]
    reply_record: Callable[[list[Reply]], Record]
    error_record: Callable[[Fault], Record]
    fault: Fault | None = None  # why it cannot run at all
    ignored: list[str] = field(default_factory=list)  # the row's fields that have no effect
    reply_bytes: int = 0  # the memory that its replies may take, if they are large

    def is_cut(self, finish_reason: str | None) -> bool:
        """Whether a limit ended the output. The gap before a suffix is meant to be filled."""
        fills_gap = any(
            options.get("suffix") is not None and not options.get("structured_outputs")
            for _, options in self.jobs
        )
        return finish_reason in LIMIT_REASONS and not (
            fills_gap and finish_reason == MAX_TOKENS_REACHED
        )


# Checks a row's messages and returns them in the queue's form. Raises InvalidRequest.
MessageReader = Callable[[list[Any]], list[dict[str, Any]]]
# Reads one of OpenAI's batch lines, given the defaults for its body and the queue's model.
OpenAILineReader = Callable[[Row, dict[str, Any], ModelInfo], RowRequest]


@dataclass(frozen=True)
class PromptReader:
    """Reads rows that have a prompt or messages. Their fields are copied to the output."""

    prompt_options: PromptOptions
    options: dict[str, Any]  # keywords of `submit`, unless a row overrides them
    read_messages: MessageReader
    column: str | None = None  # the prompt's column, if it is fixed
    template: Template | None = None
    kept: Collection[str] = ()  # columns that are data, whatever their names

    def request(self, row: Row, model: ModelInfo | None = None) -> RowRequest:
        """The row's request. Without a model, it is only good for finding the row's faults."""
        blank = passed_through(row) | dict.fromkeys(RESULTS) | {"line": row.line}

        def reply_record(replies: list[Reply]) -> Record:
            return blank | _results(replies[0], as_ids=bool(model and not model.has_tokenizer))

        def error_record(fault: Fault) -> Record:
            return blank | {"error": str(fault)}

        try:
            return RowRequest(row.line, [self._job(row, model)], reply_record, error_record)
        except (InvalidRequest, OptionError) as error:
            return RowRequest(row.line, [], reply_record, error_record, InvalidRequest(str(error)))

    def _job(self, row: Row, model: ModelInfo | None) -> JobSpec:
        if row.fault:
            raise InvalidRequest(f"{row.fault} {row.advice}".rstrip())
        prompt, own = self._prompt(row.fields), self._row_options(row.fields)
        if isinstance(prompt, str):
            prompt = self.prompt_options.wrap(self.prompt_options.check(prompt), model)
        elif prompt and all(type(entry) is int for entry in prompt):
            if self.prompt_options.system is not None:
                raise InvalidRequest("It has token ids, so not --system.")
        else:
            prompt = self._chat(prompt, own)
        return JobSpec(prompt, self.options | own)

    def _prompt(self, fields: Record) -> str | list[Any]:
        def absent(what: str) -> InvalidRequest:
            return InvalidRequest(
                f"It has no {what}. Its keys are {listed(fields)}. Name the prompt's key with "
                "--prompt-column, or join several with --template."
            )

        if self.template:
            if missing := [name for name in self.template.columns if name not in fields]:
                raise absent(listed(missing))
            return self.template.fill(fields)
        prompt = fields.get(self.column or "prompt")
        messages = None if self.column else fields.get("messages")
        if prompt is None and messages is None:
            raise absent(self.column or "prompt and no messages")
        if prompt is not None and messages is not None:
            raise InvalidRequest("It has both a prompt and messages. Choose with --prompt-column.")
        if isinstance(messages, list) and all(isinstance(entry, dict) for entry in messages):
            return messages
        if isinstance(prompt, str) or _is_ids_or_chat(prompt):
            return prompt
        if type(prompt) in (int, float, Number):  # as a spreadsheet stores the text 42
            return as_text(prompt)
        if messages is None:
            raise InvalidRequest("Its prompt should be text.")
        raise InvalidRequest("Its messages should be a list of objects.")

    def _row_options(self, fields: Record) -> dict[str, Any]:
        used = self.template.columns if self.template else [self.column or "prompt"]
        data = {"sampling_params", *map(folded, (*used, *self.kept))}
        if stray := [
            name
            for name, value in fields.items()
            if _names_a_setting(name) and folded(name) not in data and value not in (None, "", [])
        ]:
            raise InvalidRequest(
                f"Its {listed(stray)} would have no effect. Give a setting as a flag, or in JSON "
                "under sampling_params, and a system prompt as --system or among the messages. "
                "If a column is only data, name it with --keep-column."
            )
        own = fields.get("sampling_params") or {}
        if not isinstance(own, dict):
            raise InvalidRequest("sampling_params should be a JSON object.")
        if unknown := [name for name in own if name not in _ROW_PARAMS]:
            raise InvalidRequest(unknown_name(["sampling_params", unknown[0]], _ROW_PARAMS).message)
        return own and with_floats(own)

    def _chat(self, given: list[Any], own: dict[str, Any]) -> list[dict[str, Any]]:
        if self.prompt_options.raw or self.prompt_options.token_ids:
            raise InvalidRequest("It has messages, so not --raw or --token-ids.")
        messages = self.read_messages([_lowered(message) for message in with_floats(given)])
        is_meant = own.get("continue_final_message") or own.get("add_generation_prompt") is not None
        if messages[-1]["role"] == "assistant" and not is_meant:
            raise InvalidRequest(
                "Its chat ends with an answer, which the model would be shown. Remove that "
                "message, or set continue_final_message or add_generation_prompt in its "
                "sampling_params."
            )
        system = self.prompt_options.system
        return messages if system is None else [{"role": "system", "content": system}, *messages]


def passed_through(row: Row) -> Record:
    """The row's fields, under the names that they have in the output."""
    return dict(zip(input_columns(tuple(row.fields)), row.fields.values(), strict=True))


def fail_repeated_ids(rows: Iterable[Row]) -> Iterator[Row]:
    """Fail each row that repeats a `custom_id`. The ids are kept on disk, to bound memory."""
    # Any thread may read the next row, but only one at a time.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for row in rows:
            if isinstance(name := row.fields.get("custom_id"), str):
                key = json.dumps(name)
                first = seen.execute("SELECT line FROM ids WHERE id = ?", [key]).fetchone()
                if first:
                    row = replace(row, fault=f"Line {first[0]} has the same custom_id.")
                else:
                    seen.execute("INSERT INTO ids VALUES (?, ?)", [key, row.line])
            yield row


def _is_ids_or_chat(prompt: Any) -> TypeGuard[list[Any]]:
    return isinstance(prompt, list) and set(map(type, prompt)) in ({int}, {dict})


@lru_cache(1024)
def _names_a_setting(name: str) -> bool:
    return re.sub(r"[\s_-]", "", name).casefold() in _SETTING_NAMES


def _lowered(message: Any) -> Any:
    """The message with its known keys and its role in lower case."""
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
    """The input's column names in the output. One that a result also has gets `input_` first."""
    renamed = []
    for name in names:
        new = name
        while new in RESULTS or new in DETAILS or (new != name and new in names):
            new = f"input_{new}"
        renamed.append(new)
    return tuple(renamed)


def _results(reply: Reply, *, as_ids: bool) -> Record:
    known = reply.model_dump(include={"finish_reason", "nfe", *DETAILS}, exclude_none=True)
    if not as_ids:
        del known["token_ids"]
    for part in (reply.usage, reply.timing):
        known |= part.model_dump(include=set(RESULTS)) if part else {}
    if reply.chat is None:
        return known | {"text": reply.text}
    chat = reply.chat.model_dump(include=set(DETAILS), exclude_defaults=True)
    return known | chat | {"text": reply.chat.content or ""}
