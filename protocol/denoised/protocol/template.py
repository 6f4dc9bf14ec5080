"""Chat templates, rendered in a sandbox to the same text that transformers gives.

This module needs jinja2, which the worker and the gateway have and the base install has not.
"""

import json
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from denoised.protocol.commands import ChatInput, Message
from denoised.protocol.faults import RecordError
from denoised.protocol.fields import quoted

# Put after the final message to find where it ends. The space shows whether the template trims.
_END_MARK = "DENOISED_FINAL_MESSAGE_ENDS_HERE "
_OWN_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def reads(self, variable: str) -> bool:
        return variable in self._source

    def render(self, chat: ChatInput, thinking: bool | None = None) -> str:
        """`thinking` outranks `enable_thinking` in the chat's own kwargs. Raises RecordError."""
        for name in _OWN_FIELDS:
            if name in chat.chat_template_kwargs:
                message = f"{name} belongs in the input itself, not in chat_template_kwargs."
                raise RecordError(message, "chat_template_kwargs")
        messages = [_as_dict(message) for message in chat.messages]
        if not chat.continue_final_message:
            return self._fill(chat, messages, thinking)
        messages[-1]["content"] += _END_MARK
        return _cut_at_mark(self._fill(chat, messages, thinking), chat.messages[-1].content)

    def _fill(self, chat: ChatInput, messages: list[dict[str, Any]], thinking: bool | None) -> str:
        variables = {
            **self._special_tokens,
            "documents": None,
            **chat.chat_template_kwargs,
            **({} if thinking is None else {"enable_thinking": thinking}),
            "messages": messages,
            # A model that is shown tools will call them.
            "tools": None if chat.tool_choice == "none" else chat.tools or None,
            "add_generation_prompt": _wants_generation_prompt(chat),
        }
        try:
            return self._compiled.render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            message = f"The model's chat template failed on these messages: {error!s:.300}"
            raise RecordError(message, "messages") from error

    @cached_property
    def _compiled(self) -> Template:
        # On first use, so that a model with a broken template still serves plain prompts.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
        return environment.from_string(self._source)


def render_plain(chat: ChatInput) -> str:
    """The prompt for a model that has no template."""
    lines = [f"{message.role}: {message.content}" for message in chat.messages]
    return "\n".join([*lines, "assistant:"] if _wants_generation_prompt(chat) else lines)


def _wants_generation_prompt(chat: ChatInput) -> bool:
    if chat.add_generation_prompt is None:
        return not chat.continue_final_message
    return chat.add_generation_prompt


def _as_dict(message: Message) -> dict[str, Any]:
    fields = message.model_dump()
    if message.reasoning_content is not None:
        fields["thinking"] = message.reasoning_content  # the name that some templates read
    if message.tool_calls:
        fields["tool_calls"] = [_past_call(call) for call in message.tool_calls]
    return fields


def _past_call(call: dict[str, Any]) -> dict[str, Any]:
    """A call in OpenAI's shape, with its arguments as the map that templates expect."""
    function = call.get("function", call)  # a reply's own calls have no such wrapper
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise RecordError("A message has a tool call with no name.", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        message = f"The arguments of an earlier call to {quoted(name)} are not a JSON object."
        raise RecordError(message, "messages")
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}


def _cut_at_mark(text: str, final_content: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark or final_content.strip() not in before:
        message = "The model's chat template changes the final message, so it cannot be continued."
        raise RecordError(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
