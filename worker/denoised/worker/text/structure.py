"""Decides which grammar constrains a job's output, and how that output is parsed."""

from dataclasses import dataclass

from denoised.protocol.commands import ChatInput, Generate
from denoised.tokenizer.template import ChatTemplate
from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.errors import JobError
from denoised.worker.messages import RULE_TEMPERATURE, Reasoning
from denoised.worker.text.chat_parser import ChatFormat
from denoised.worker.text.structured_outputs import Grammar, constraint_grammar, serialized
from denoised.worker.text.tool_parsers import ReasoningFormat, reasoning_format, tool_format
from denoised.worker.text.turn_grammar import ToolUse, tool_use, turn_grammar


@dataclass(frozen=True)
class Structure:
    chat_format: ChatFormat | None = None  # None unless the input is a chat
    grammar: str | None = None
    reasoning: Reasoning | None = None  # set if the reasoning has a token budget
    warnings: tuple[str, ...] = ()


class StructureBuilder:
    """Combines a job's constraint, tools and reasoning into one grammar and one output format."""

    def __init__(
        self, card: ModelCard, vocabulary: Vocabulary | None, template: ChatTemplate | None
    ) -> None:
        self._name = card.name
        self._vocabulary = vocabulary
        self._template = template
        self._reasoning = reasoning_format(card)
        self._tools = tool_format(card)

    @property
    def reasons(self) -> bool:
        return self._reasoning is not None

    def tool_use(self, chat: ChatInput) -> ToolUse | None:
        """The tools that this chat may call. Raises JobError if the model cannot call any."""
        shown = chat.tools and chat.tool_choice != "none"
        if shown and self._tools is None and self._template is not None:  # else the chat is refused
            message = (
                f"{self._name} has no known format for tool calls. If it does write one, "
                "start its workers with --tool-call-parser."
            )
            raise JobError("unsupported", message, "tools")
        return tool_use(chat)

    def for_prompt(self, command: Generate, params: ResolvedParams) -> Structure:
        """The structure of a raw prompt's output. Raises JobError."""
        answer = self._answer_grammar(params)
        warnings = _sent(command, "thinking", "max_thinking_tokens")
        return Structure(grammar=serialized(answer) if answer else None, warnings=warnings)

    def for_chat(
        self,
        command: Generate,
        params: ResolvedParams,
        text: str,
        use: ToolUse | None,
        thinking: bool | None,
    ) -> Structure:
        """The structure of a chat's output. `text` is the rendered prompt. Raises JobError."""
        chat, answer = command.input, self._answer_grammar(params)
        assert isinstance(chat, ChatInput) and self._vocabulary is not None
        if answer and use and use.required:
            answer = _drop_or_refuse(command)
        enforced = answer is not None or (use is not None and use.enforced)
        reasoning = self._reasoning
        inside = reasoning is not None and _ends_in_reasoning(reasoning, chat, text)
        # Under a grammar, reasoning is allowed only where it is expected.
        if (
            reasoning
            and enforced
            and not inside
            and not self._expects_reasoning(reasoning, chat, text, thinking)
        ):
            reasoning = None
        chat_format = ChatFormat(
            reasoning=reasoning,
            starts_in_reasoning=inside,
            tools=self._tools if use else None,
            names=frozenset(tool.name for tool in use.tools) if use else frozenset(),
            one_call=use is not None and use.one_call,
            calls_come_first=answer is not None,
        )
        grammar = turn_grammar(self._vocabulary, chat_format, use, answer) if enforced else None
        markers = None if params.max_thinking_tokens is None else self._markers(inside)
        unused = {
            "thinking": not self._template_reads("enable_thinking"),
            "max_thinking_tokens": markers is None,
        }
        warnings = _sent(command, *(name for name in unused if unused[name]))
        if use and not use.required and not self._template_reads("tools"):
            warnings += ("tools",)
        if not self._template_reads("tool_calls") and any(m.tool_calls for m in chat.messages):
            warnings += ("tool_calls",)
        if (
            answer
            and (reasoning or use)
            and RULE_TEMPERATURE.search(answer.get("lark_grammar", ""))
        ):
            message = (  # llguidance drops the temperatures of a nested grammar
                "A grammar's temperature= cannot apply in a chat that may reason or call tools. "
                "Remove it, or set thinking to false and give no tools."
            )
            raise JobError("invalid_request", message, "structured_outputs")
        return Structure(chat_format, grammar, markers if reasoning else None, warnings)

    def _answer_grammar(self, params: ResolvedParams) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        return constraint_grammar(params.structured_outputs)

    def _expects_reasoning(
        self, reasoning: ReasoningFormat, chat: ChatInput, text: str, thinking: bool | None
    ) -> bool:
        """Whether the model is expected to open its turn with reasoning."""
        if chat.continue_final_message or text.rstrip().endswith(reasoning.closer):
            return False
        switch = chat.chat_template_kwargs.get("enable_thinking") if thinking is None else thinking
        if switch is None:
            return reasoning.on_by_default and self._template_reads("enable_thinking")
        return bool(switch)

    def _markers(self, inside: bool) -> Reasoning | None:
        """The markers' ids. None unless each is one token, which the engine needs for a budget."""
        if self._reasoning is None or self._vocabulary is None:
            return None
        opener = self._vocabulary.marker_id(self._reasoning.opener)
        closer = self._vocabulary.marker_id(self._reasoning.closer)
        if opener is None or closer is None:
            return None
        return Reasoning(opener, closer, inside, self._vocabulary.blanks)

    def _template_reads(self, variable: str) -> bool:
        return self._template is not None and self._template.reads(variable)


def _ends_in_reasoning(reasoning: ReasoningFormat, chat: ChatInput, text: str) -> bool:
    """Whether the prompt ends inside reasoning. A marker in a user's words does not count."""
    if chat.continue_final_message:
        begun = chat.messages[-1].text if chat.messages[-1].role == "assistant" else ""
        return begun.rfind(reasoning.opener) > begun.rfind(reasoning.closer)
    return text.rstrip().endswith(reasoning.opener + reasoning.label)


def _drop_or_refuse(command: Generate) -> Grammar | None:
    """Under a required tool call, drop the operator's default constraint. Refuse the job's own."""
    if command.sampling_params.structured_outputs is None:
        return None
    message = "structured_outputs and a required tool call are two constraints. Give one of them."
    raise JobError("invalid_request", message, "structured_outputs")


def _sent(command: Generate, *names: str) -> tuple[str, ...]:
    """Those of these parameters that the job itself set."""
    return tuple(name for name in names if getattr(command.sampling_params, name) is not None)
