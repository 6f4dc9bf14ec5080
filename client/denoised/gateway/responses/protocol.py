"""The request of `POST /v1/responses`, and its input items."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import Field
from pydantic_core import to_json

from denoised.client import SubmitOptions
from denoised.gateway.errors import invalid, unsupported
from denoised.gateway.limits import MAX_GROWTH
from denoised.gateway.openai.protocol import (
    AllowedTools,
    ChatTemplateFields,
    ContentPart,
    FunctionCall,
    FunctionDefinition,
    FunctionDescription,
    FunctionParameters,
    FunctionStrict,
    ImageUrl,
    Message,
    MessageToolCall,
    Tool,
    ToolChoice,
    thinking_for,
)
from denoised.gateway.web.request import Body, RequestContext
from denoised.gateway.web.sampling import (
    CONSTRAINT_FIELDS,
    Constraint,
    ResponseFormat,
    SamplingRequest,
)
from denoised.gateway.web.unsupported import reject_unsupported
from denoised.protocol.content import Detail
from denoised.protocol.records import Items, quoted

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")

_T = TypeVar("_T")

_INCLUDE_LOGPROBS = "message.output_text.logprobs"

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]
Metadata = Annotated[dict[_Key, _Value], Field(max_length=16, fail_fast=True)]


class Item(Body):
    """An input item. Unknown keys are ignored, so that output items can be sent back as input."""

    type: str = Field(
        default="message",
        description="`message`, `function_call`, `function_call_output`, `reasoning` or "
        "`item_reference`.",
    )
    id: str | None = Field(
        default=None,
        description="For an `item_reference`, the id of an output item of a stored response.",
    )
    role: Literal["system", "developer", "user", "assistant"] | None = Field(
        default=None, description="Who speaks, in a `message`."
    )
    content: str | Items[ContentPart] | None = Field(
        default=None, description="What a `message` or a `reasoning` item says."
    )
    summary: Items[ContentPart] = Field(
        default=[], description="The text of a `reasoning` item that has no `content`."
    )
    call_id: str | None = Field(
        default=None,
        description="The id that ties a `function_call` to its `function_call_output`.",
    )
    name: str | None = Field(default=None, description="The function of a `function_call`.")
    arguments: str | None = Field(
        default=None, description="The arguments of a `function_call`, as JSON text."
    )
    output: str | Items[ContentPart] | None = Field(
        default=None, description="The result in a `function_call_output`."
    )

    def reference(self) -> str | None:
        """Return the id that this item refers to, if it is a reference. Its `type` is optional."""
        if self.type == "item_reference" or self.model_fields_set == {"id"}:
            return self._needs("id", self.id)
        return None

    def message(self) -> Message:
        """Convert to a chat message. Raises GatewayError."""
        match self.type:
            case "message":
                role, given = self._needs("role", self.role), self._needs("content", self.content)
                content = _text(given) if role == "assistant" else _content(given)
                return Message(role=role, content=content)
            case "reasoning":
                return Message(role="assistant", reasoning=_text(self.content or self.summary))
            case "function_call":
                name, arguments = self._needs("name", self.name), self.arguments or "{}"
                call = MessageToolCall(
                    id=self._needs("call_id", self.call_id or None),
                    function=FunctionCall(name=name, arguments=arguments),
                )
                return Message(role="assistant", tool_calls=[call])
            case "function_call_output":
                return Message(
                    role="tool",
                    tool_call_id=self._needs("call_id", self.call_id or None),
                    content=_content(self._needs("output", self.output)),
                )
        raise unsupported(f"Items of type {quoted(self.type)} are not supported.", "input")

    def _needs(self, name: str, value: _T | None) -> _T:
        if value is None:
            raise invalid(f"An item of type {self.type} should have `{name}`.", "input")
        return value


class ResponsesTool(Body):
    """A tool, with the function's fields at the top level."""

    type: str = Field(
        default="function",
        description="`function`. In `tool_choice`, it may also be `allowed_tools`.",
    )
    name: str | None = Field(
        default=None, min_length=1, max_length=64, description="The function's name."
    )
    description: FunctionDescription = None
    parameters: FunctionParameters = None
    strict: FunctionStrict = None

    def to_chat(self, param: str) -> Tool:
        """Convert to chat's format. Raises GatewayError."""
        if self.type != "function":
            return Tool(type=self.type)
        if self.name is None:
            raise invalid(f"A function in {param} should have a `name` beside its type.", param)
        function = FunctionDefinition(
            **self.model_dump(include=set(FunctionDefinition.model_fields))
        )
        return Tool.model_validate({**(self.model_extra or {}), "function": function})


class ResponsesToolChoice(ResponsesTool):
    """A named function or, with the type `allowed_tools`, the functions that may be called."""

    mode: Literal["auto", "required"] = Field(
        default="auto", description="For `allowed_tools`: whether the model may or must call one."
    )
    tools: Annotated[Items[ResponsesTool], Field(max_length=128)] | None = Field(
        default=None, description="For `allowed_tools`: the only tools that the model is shown."
    )

    def to_chat(self, param: str) -> ToolChoice:
        if self.type != "allowed_tools":
            return ToolChoice(type=self.type, function=super().to_chat(param).function)
        if self.tools is None:
            raise invalid(f"{param} of type allowed_tools should have `tools`.", param)
        allowed = AllowedTools(mode=self.mode, tools=[tool.to_chat(param) for tool in self.tools])
        return ToolChoice(type=self.type, allowed_tools=allowed)

    def echo(self) -> dict[str, Any]:
        if self.type != "allowed_tools":
            return {"type": "function", "name": self.name}
        tools = [{"type": "function", "name": tool.name} for tool in self.tools or ()]
        return {"type": self.type, "mode": self.mode, "tools": tools}


class TextFormat(ResponseFormat):
    type: Literal["text", "json_object", "json_schema"] = Field(
        description="Free text, any JSON object, or JSON that fits `schema`."
    )

    def echo(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        schema = (self.constraint("text.format") or {})["json"]
        # The SDK's types take only an object.
        shown = schema if isinstance(schema, dict) else {}
        name = self.name or "output"
        return {"type": self.type, "name": name, "schema": shown, "strict": self.strict}


class TextOptions(Body):
    format: TextFormat = Field(
        default=TextFormat(type="text"),
        description="Makes the output JSON, with or without a schema.",
    )


class ReasoningOptions(Body):
    # Not any string: "off" would turn thinking on, and its echo would not fit the SDK's types.
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        default=None,
        description="`none` and `minimal` turn reasoning off, and the others turn it on.",
    )


class ResponsesRequest(SamplingRequest):
    """A request for a response. `prompt_logprobs` has no effect here."""

    SOURCES: ClassVar = {
        "messages": ("input", "previous_response_id"),
        "prompt": ("input", "previous_response_id"),
        "structured_outputs": (*CONSTRAINT_FIELDS, "text.format"),
        "thinking": ("reasoning.effort",),
        "max_thinking_tokens": ("thinking",),
        "max_tokens": ("max_output_tokens",),
    }

    input: str | Items[Item] = Field(
        default=[],
        examples=["Why is the sky blue?"],
        description="A user's message, or a list of items. It is required, unless "
        "`previous_response_id` is given.",
    )
    instructions: str | None = Field(
        default=None, description="A system message, which later responses do not inherit."
    )
    previous_response_id: str | None = Field(
        default=None,
        description="Continue this stored response's conversation. It must have ended.",
    )
    background: bool = Field(
        default=False,
        description="Return at once, and let the response run. Read it later by its id.",
    )
    store: bool = Field(
        default=True, description="Keep the response, so that it can be read again or continued."
    )
    max_output_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most tokens to write. It is lowered to what fits the context.",
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The same as `max_output_tokens`, which is used if both are given.",
    )
    temperature: float | None = Field(default=None, ge=0, le=2)
    tools: Annotated[Items[ResponsesTool], Field(max_length=128)] = Field(
        default=[], description="The functions that the model may call."
    )
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = Field(
        default="auto",
        description="Whether the model may (`auto`), must (`required`) or must not (`none`) call "
        "a tool. An object names the function, or the functions, that it can call.",
    )
    parallel_tool_calls: bool | None = Field(
        default=None, description="If false, the model makes at most one tool call."
    )
    text: TextOptions = Field(default=TextOptions(), description="The form of the output.")
    reasoning: ReasoningOptions = Field(
        default=ReasoningOptions(), description="Whether the model reasons before it answers."
    )
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled",
        description="`auto` drops the oldest turns of a conversation that does not fit the "
        "context. `disabled` refuses it.",
    )
    include: Items[str] = Field(
        default=[],
        description="`message.output_text.logprobs` adds the output tokens' scores. Other values "
        "have no effect.",
    )
    top_logprobs: int = Field(
        default=0,
        ge=0,
        le=20,
        description="Score each output token, and list this many alternatives.",
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="Extra variables for the model's chat template."
    )
    metadata: Metadata = Field(
        default={}, description="Your own labels, which the response repeats."
    )

    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def instructed(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Put the instructions before a conversation."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + messages

    def token_limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    def constraints(self) -> dict[str, Constraint | None]:
        return {"text.format": self.text.format.constraint("text.format"), **super().constraints()}

    def options(self, ctx: RequestContext) -> SubmitOptions:
        """Build the job's options. Raises GatewayError."""
        self._reject_unsupported()
        ctx.ignore(self._ignored_fields())
        thinking = thinking_for(self.reasoning.effort, self.chat_template_kwargs)
        options: SubmitOptions = {"skip_special_tokens": True, **thinking, **super().options(ctx)}
        options |= self._templated().template_options()
        # None means the model's default; absent would mean Diffulex's.
        options.setdefault("max_tokens", None)
        options.pop("prompt_logprobs", None)
        if self.top_logprobs or _INCLUDE_LOGPROBS in self.include:
            options["logprobs"] = self.top_logprobs
        options["return_settings"] = True  # the response reports the sampling that was used
        return options

    def echo(self) -> dict[str, Any]:
        """Return the request's settings, which the response object repeats."""
        as_given = {
            *("instructions", "previous_response_id", "background", "store", "max_output_tokens"),
            *("temperature", "top_p", "top_logprobs", "truncation", "metadata", "user"),
        }
        choice = self.tool_choice
        return self.model_dump(include=as_given) | {
            "tools": [
                tool.model_dump(include=set(ResponsesTool.model_fields)) for tool in self.tools
            ],
            "tool_choice": choice if isinstance(choice, str) else choice.echo(),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            **self.tier(),
        }

    def _templated(self) -> ChatTemplateFields:
        choice = self.tool_choice
        return ChatTemplateFields(
            tools=[tool.to_chat("tools") for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.to_chat("tool_choice"),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _reject_unsupported(self) -> None:
        for name, instead in (("conversation", "previous_response_id"), ("prompt", "input")):
            if name in (self.model_extra or ()):
                raise unsupported(f"{name} is not supported. Use {instead}.", name)
        reject_unsupported(self.text.model_extra or {}, at="text.")
        for name, instead in (("enabled", "thinking"), ("max_tokens", "max_thinking_tokens")):
            if name in (self.reasoning.model_extra or ()):
                param = f"reasoning.{name}"
                raise unsupported(f"{param} is not supported. Use {instead}.", param)
        if self.background and not self.store:
            raise invalid("background needs store: true, or it could never be read.", "background")

    def _ignored_fields(self) -> list[str]:
        """List the given fields that have no effect, for `x-ignored-params`."""
        inner = {"text": self.text, "reasoning": self.reasoning}
        names = [f"{at}.{name}" for at, body in inner.items() for name in body.model_extra or ()]
        names += [f"tools.{name}" for tool in self.tools for name in tool.model_extra or ()]
        names += ["text.format.description"] if self.text.format.description else []
        names += ["include"] if set(self.include) - {_INCLUDE_LOGPROBS} else []
        return names + sorted(self.model_fields_set & {"prompt_logprobs"})


def messages_of(items: Iterable[Item]) -> list[dict[str, Any]]:
    """Convert items to chat messages. Raises GatewayError.

    The reasoning, text and tool calls of one assistant turn become one message.
    """
    turns: list[Message] = []
    texts: list[list[str]] = []  # joined at the end, since a turn may have thousands
    for message in map(Item.message, items):
        if turns and _continues(turns[-1], message):
            turns[-1].content = turns[-1].content or message.content
            turns[-1].tool_calls += message.tool_calls
        else:
            turns.append(message)
            texts.append([])
        texts[-1].append(message.content if isinstance(message.content, str) else "")
    return [
        turn.record() | ({"content": "".join(text)} if turn.role == "assistant" else {})
        for turn, text in zip(turns, texts, strict=True)
    ]


def check_call_ids(messages: list[dict[str, Any]]) -> None:
    """Check that every tool result follows its call. Raises GatewayError."""
    made: set[str] = set()
    for message in messages:
        made.update(call["id"] for call in message.get("tool_calls") or ())
        if (answered := message.get("tool_call_id")) and answered not in made:
            raise invalid(
                f"No function_call before its output has the id {quoted(answered)}.", "input"
            )


def check_size(parts: Iterable[object], max_body_bytes: int) -> int:
    """Limit a conversation's size in bytes, and return it. Raises GatewayError.

    The limit on the body is not enough, because a small request can refer to many stored turns.
    """
    limit, size = MAX_GROWTH * max_body_bytes, 0
    for part in parts:
        if (size := size + len(to_json(part))) > limit:
            rule = f"the limit ({MAX_GROWTH} times max_body_bytes)"
            message = f"The conversation takes over {limit} bytes, {rule}. Start a new one."
            raise invalid(message, "input")
    return size


def _continues(turn: Message, new: Message) -> bool:
    """Whether `new` belongs to the same assistant turn as `turn`."""
    if not turn.role == new.role == "assistant" or new.reasoning is not None:
        return False
    return bool(new.tool_calls or turn.tool_calls or not turn.content)


def _text(content: str | list[ContentPart]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type in ("input_image", "image_url") for part in content):
        raise unsupported("An assistant's item cannot hold an image.", "input")
    return "\n".join(_to_chat(part).as_text() for part in content)


def _content(content: str | list[ContentPart]) -> str | list[ContentPart]:
    return content if isinstance(content, str) else [*map(_to_chat, content)]


def _to_chat(part: ContentPart) -> ContentPart:
    """Convert a part to chat's format. Raises GatewayError."""
    if part.type in _TEXT_PARTS:
        return ContentPart(type="text", text=part.text)
    if part.type != "input_image":
        return part
    if not isinstance(part.image_url, str):
        message = "An input_image should have a data: URL as its `image_url`. It takes no file_id."
        raise unsupported(message, "input")
    detail = (part.model_extra or {}).get("detail")
    if detail not in (None, *get_args(Detail)):
        raise invalid(f"An image's detail should be one of {', '.join(get_args(Detail))}.", "input")
    return ContentPart(type="image_url", image_url=ImageUrl(url=part.image_url, detail=detail))
