"""OpenAI's messages and tools, and the fields that chat and completion requests share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError

from denoised.client import InvalidRequest, SubmitOptions
from denoised.gateway.errors import GatewayError, invalid, unsupported
from denoised.gateway.web.request import Body, RequestContext
from denoised.gateway.web.sampling import (
    CONSTRAINT_FIELDS,
    Constraint,
    GuidedFields,
    SamplingRequest,
)
from denoised.gateway.web.unsupported import reject_unsupported
from denoised.protocol.content import DATA_URL_RULE, Detail, is_data_url
from denoised.protocol.records import Count, Items, explain, quoted

# Message keys of other servers, with the advice for each. Ignoring one would change the prompt.
_UNSUPPORTED_KEYS = {
    "function_call": "Use tool_calls.",
    "tools": "Give them in the request's tools.",
    "images": "Give each as an image_url part of its content.",
    "audio": "A message can hold only text and images.",
    **dict.fromkeys(("prefix", "partial"), "Use continue_final_message."),
}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "schema", "strict")


def thinking_for(effort: str | None, template_kwargs: dict[str, Any]) -> SubmitOptions:
    """Map a reasoning effort to `thinking`, unless `enable_thinking` is given directly."""
    if not effort or "enable_thinking" in template_kwargs:
        return {}
    return {"thinking": effort not in ("none", "minimal", "instant")}


class ImageUrl(Body):
    url: str = Field(
        description="A base64 `data:` URL of a JPEG, PNG, WebP or GIF. No other URL is fetched."
    )
    detail: Detail | None = Field(
        default=None, description="`low` shrinks the image, so that it takes fewer tokens."
    )


class ContentPart(Body):
    """One part of a message's content."""

    type: str = Field(
        description="`text`, `refusal` or `image_url`. `/v1/responses` also takes `input_text`, "
        "`output_text`, `reasoning_text`, `summary_text` and `input_image`."
    )
    text: str | None = Field(default=None, description="The text of a text part.")
    refusal: str | None = Field(default=None, description="The text of a `refusal` part.")
    image_url: ImageUrl | str | None = Field(
        default=None, description="The image of an image part. A string is its `data:` URL."
    )

    def record(self) -> dict[str, Any]:
        """Convert to a part of a queue command's message. Raises GatewayError."""
        if self.type != "image_url":
            return {"type": "text", "text": self.as_text()}
        if (image := self.image_url) is None:
            raise invalid("An image part should have `image_url`.", "messages")
        image = ImageUrl(url=image) if isinstance(image, str) else image
        if not is_data_url(image.url):
            raise unsupported(f"An image's url should be {DATA_URL_RULE}.", "messages")
        return {"type": "image_url", "image_url": {"url": image.url, "detail": image.detail}}

    def as_text(self) -> str:
        if self.type not in ("text", "refusal"):
            kind = quoted(self.type)
            message = f"A message can hold only text and images, not a part of type {kind}."
            raise unsupported(message, "messages")
        if (text := self.text if self.type == "text" else self.refusal) is None:
            raise invalid(f"A part of type {self.type} should have `{self.type}`.", "messages")
        return text


class FunctionCall(Body):
    name: str = Field(description="The name of the function that was called.")
    arguments: str | dict[str, Any] = Field(
        default="{}", description="Its arguments, as an object or as JSON text."
    )


class MessageToolCall(Body):
    """A tool call in an earlier assistant message."""

    id: str | None = Field(
        default=None, description="The id that the result gives as `tool_call_id`."
    )
    type: Literal["function"] = Field(default="function", description="The kind of tool.")
    function: FunctionCall = Field(description="The call.")

    def record(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"type": "function", "function": function} | ({"id": self.id} if self.id else {})


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        description="Who speaks. `developer` is read as `system`."
    )
    content: str | Items[ContentPart] | None = Field(
        default=None,
        description="A text, or a list of texts and images. Only an assistant's message may lack "
        "it.",
    )
    name: str | None = Field(
        default=None, description="The speaker's name, for chat templates that use one."
    )
    tool_calls: Items[MessageToolCall] = Field(
        default=[], description="The calls that an assistant's message made."
    )
    tool_call_id: str | None = Field(
        default=None, description="The id of the call that a `tool` message answers."
    )
    reasoning_content: str | None = Field(
        default=None, description="The reasoning behind an assistant's message."
    )
    reasoning: str | None = Field(default=None, description="The same as `reasoning_content`.")

    def record(self) -> dict[str, Any]:
        """Convert to the message of a queue command. Raises GatewayError."""
        for key, advice in _UNSUPPORTED_KEYS.items():
            if (self.model_extra or {}).get(key):
                raise unsupported(f"A message's `{key}` is not supported. {advice}", "messages")
        if self.content is None and self.role != "assistant":
            raise invalid(f"A {self.role} message should have content.", "messages")
        if self.role == "tool" and not self.tool_call_id:
            raise invalid("A tool message should have a tool_call_id.", "messages")
        parts = self.content or ""
        content = parts if isinstance(parts, str) else _content_of(parts)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content,
            "name": self.name,
            "tool_calls": [call.record() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }


def _content_of(parts: list[ContentPart]) -> str | list[dict[str, Any]]:
    """One text, unless there are images."""
    if any(part.type == "image_url" for part in parts):
        return [part.record() for part in parts]
    return "\n".join(map(ContentPart.as_text, parts))


def refuse_images(messages: list[dict[str, Any]], reason: str) -> None:
    """Raise GatewayError if any of these `Message.record`s has an image."""
    if not all(isinstance(message["content"], str) for message in messages):
        raise unsupported(f"The messages have an image, but {reason}.", "messages")


# A Responses tool has these fields too.
FunctionDescription = Annotated[
    str | None, Field(description="Tells the model what the function does.")
]
FunctionParameters = Annotated[
    dict[str, Any] | None, Field(description="A JSON schema of the function's arguments.")
]
FunctionStrict = Annotated[
    bool | None,
    Field(description="If true, the arguments of every call are made to fit `parameters`."),
]


class FunctionDefinition(Body):
    name: str = Field(min_length=1, max_length=64, description="The function's name.")
    description: FunctionDescription = None
    parameters: FunctionParameters = None
    strict: FunctionStrict = None


class Tool(Body):
    type: str = Field(
        default="function",
        description="`function`. In `tool_choice`, it may also be `allowed_tools`.",
    )
    function: FunctionDefinition | None = Field(
        default=None, description="The function. `tool_choice` needs only its name."
    )

    def record(self, param: str) -> dict[str, Any]:
        if self.type != "function":
            raise unsupported(f"Only functions are tools here, not {quoted(self.type)}.", param)
        if self.function is None:
            raise invalid(f"{param} should have a `function` with a name.", param)
        unknown = (self.model_extra or {}) | (self.function.model_extra or {})
        if key := next((key for key in _SCHEMA_KEYS if unknown.get(key)), None):
            raise invalid(
                f"The tool {quoted(self.function.name)} has `{key}` where it would have no effect. "
                "Its schema belongs in `parameters`, and that and `strict` beside its name.",
                param,
            )
        return {"type": "function", "function": self.function.model_dump(exclude_unset=True)}


class AllowedTools(Body):
    mode: Literal["auto", "required"] = Field(
        default="auto", description="With `required`, the model must call one. With `auto`, it may."
    )
    tools: Annotated[Items[Tool], Field(max_length=128)] = Field(
        description="The model is shown only these of the request's tools."
    )


class ToolChoice(Tool):
    """A named function or, with the type `allowed_tools`, the functions that may be called."""

    allowed_tools: AllowedTools | None = Field(
        default=None, description="The functions that may be called, for the type `allowed_tools`."
    )


Messages = Annotated[Items[Message], Field(min_length=1)]


class ChatTemplateFields(Body):
    """The fields that go to the chat template, besides the messages."""

    tools: Annotated[Items[Tool], Field(max_length=128)] = Field(
        default=[], description="The functions that the model may call."
    )
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = Field(
        default=None,
        description="Whether the model may (`auto`), must (`required`) or must not (`none`) call "
        "a tool. An object names the function, or the functions, that it can call.",
    )
    parallel_tool_calls: bool | None = Field(
        default=None, description="If false, the model makes at most one tool call."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="Extra variables for the model's chat template."
    )
    add_generation_prompt: bool | None = Field(
        default=None,
        description="Open a new assistant's turn after the messages. It is on by default, except "
        "with `continue_final_message`.",
    )
    continue_final_message: bool = Field(
        default=False, description="Leave the last message open, for the model to continue."
    )

    def template_options(self) -> SubmitOptions:
        """Convert to a job's options. Raises GatewayError."""
        options: SubmitOptions = {
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        tools, choice = self._tools_and_choice()
        if choice == "required" and not tools:
            raise invalid("tool_choice is required, but there are no tools.", "tool_choice")
        if tools:
            options["tools"], options["tool_choice"] = tools, choice
            options["parallel_tool_calls"] = self.parallel_tool_calls
        return options

    def _tools_and_choice(self) -> tuple[list[dict[str, Any]], str | dict[str, Any] | None]:
        """Return the job's tools and tool choice. Tools outside `allowed_tools` are left out."""
        tools, choice = [tool.record("tools") for tool in self.tools], self.tool_choice
        if not isinstance(choice, ToolChoice):
            return tools, choice
        if choice.type != "allowed_tools":
            _named([choice], tools)
            return tools, choice.record("tool_choice")
        if (allowed := choice.allowed_tools) is None:
            raise invalid("tool_choice should have `allowed_tools`, with `tools`.", "tool_choice")
        return _named(allowed.tools, tools), allowed.mode


def _named(choices: list[Tool], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the tools that `choices` name. Raises GatewayError for an unknown name."""
    names = [choice.record("tool_choice")["function"]["name"] for choice in choices]
    known = {tool["function"]["name"] for tool in tools}
    for name in names:
        if name not in known:
            message = f"tool_choice names {quoted(name)}, which is not in tools."
            raise invalid(message, "tool_choice")
    return [tool for tool in tools if tool["function"]["name"] in names]


class _Chat(Body):
    messages: Messages


def read_messages(messages: list[Any]) -> list[dict[str, Any]]:
    """Check a batch row's messages, and give them the queue's form. Raises InvalidRequest."""
    body = {"messages": messages}
    try:
        return [message.record() for message in _Chat.model_validate(body).messages]
    except ValidationError as error:
        raise InvalidRequest(explain(error, body).message) from None
    except GatewayError as error:
        raise InvalidRequest(str(error)) from None


MAX_CHOICES = 128


class AgentHints(Body):
    priority: int = Field(
        default=0,
        description="Above 0, the job starts before others, and below 0 after them. "
        "`service_tier` is used if both are given.",
    )


class Nvext(GuidedFields):
    """NVIDIA Dynamo's extra fields."""

    greed_sampling: bool = Field(
        default=False, description="Always take the best token, as temperature 0 does."
    )
    max_thinking_tokens: Count | None = Field(
        default=None,
        description="The same as the top-level field, which is used if both are given.",
    )
    ignore_eos: bool | None = Field(
        default=None,
        description="The same as the top-level field, which is used if both are given.",
    )
    use_raw_prompt: bool = Field(
        default=False,
        description="Skip the chat template: the prompt is the messages' contents, joined.",
    )
    token_data: Annotated[Items[Count], Field(min_length=1)] | None = Field(
        default=None, description="Token ids that replace the prompt or the messages."
    )
    annotations: Items[str] = Field(
        default=[],
        description="`formatted_prompt` and `token_ids` start a stream with the prompt, as text "
        "and as ids. OpenAI's SDK cannot read those events.",
    )
    extra_fields: Items[str] = Field(
        default=[], description="`timing` and `worker_id` add those keys to the response's `nvext`."
    )
    agent_hints: AgentHints = Field(default=AgentHints(), description="Hints for scheduling.")

    @property
    def is_raw(self) -> bool:
        return self.use_raw_prompt or self.token_data is not None


class StreamOptions(Body):
    include_usage: bool = Field(
        default=False, description="End the stream with a chunk that has the token counts."
    )
    continuous_usage_stats: bool = Field(
        default=False, description="Put the token counts so far on every chunk."
    )


class GenerationRequest(SamplingRequest):
    """The fields that chat and completion requests share."""

    SOURCES: ClassVar = {
        "structured_outputs": (*CONSTRAINT_FIELDS, "nvext"),
        "thinking": ("reasoning_effort",),
        "max_thinking_tokens": ("thinking_token_budget", "thinking"),
        "max_tokens": ("max_completion_tokens",),
        "prompt_logprobs": ("echo",),
        "prompt": ("messages",),
    }

    stream_options: StreamOptions = Field(
        default=StreamOptions(), description="What a stream says about token counts."
    )
    n: int = Field(
        default=1, ge=1, le=MAX_CHOICES, description="How many choices to return for each prompt."
    )
    best_of: int = Field(
        default=0,
        ge=0,
        le=20,
        description="Write this many outputs, and return the `n` with the best mean logprob. 0 "
        "means `n`.",
    )
    temperature: float | None = Field(default=None, ge=0, le=2)
    thinking_token_budget: Count | None = Field(
        default=None,
        description="The same as `max_thinking_tokens`, which is used if both are given.",
    )
    nvext: Nvext = Field(
        default=Nvext(), description="The extra fields that clients of NVIDIA Dynamo send."
    )

    @property
    def jobs_per_prompt(self) -> int:
        """The number of jobs for each prompt."""
        return self.best_of or self.n

    @property
    def annotations(self) -> list[str]:
        names = ("formatted_prompt", "token_ids") if self.stream else ()
        return [name for name in names if name in self.nvext.annotations]

    def constraints(self) -> dict[str, Constraint | None]:
        return {**self.nvext.guides(), **super().constraints()}

    def whitespace_pattern(self) -> str | None:
        own = self.guided_whitespace_pattern
        return self.nvext.guided_whitespace_pattern if own is None else own

    def options(self, ctx: RequestContext) -> SubmitOptions:
        """Build the options that all of the request's jobs share. Raises GatewayError."""
        self._check_counts()
        reject_unsupported(self.nvext.model_extra or {}, at="nvext.")
        ctx.ignore(self._ignored_fields())
        options: SubmitOptions = {"skip_special_tokens": True, **super().options(ctx)}
        options["stream"] = self.stream
        hints = self.nvext.agent_hints
        if self.service_tier is None and "priority" in hints.model_fields_set:
            options["priority"] = hints.priority
        elif hints.priority:
            ctx.ignore(["nvext.agent_hints.priority"])
        options["return_prompt"] = bool(self.annotations)
        if self.nvext.greed_sampling:
            options["temperature"], options["top_p"] = 0.0, 1.0
        if self.nvext.ignore_eos is not None:
            options.setdefault("ignore_eos", self.nvext.ignore_eos)
        for budget in (self.thinking_token_budget, self.nvext.max_thinking_tokens):
            if budget is not None:
                options.setdefault("max_thinking_tokens", budget)
        return options

    def _check_counts(self) -> None:
        if self.jobs_per_prompt < self.n:
            raise invalid("best_of should be at least n.", "best_of")
        if self.stream and self.jobs_per_prompt > self.n:
            raise invalid("best_of above n cannot be streamed: all must end first.", "best_of")

    def _ignored_fields(self) -> list[str]:
        """List the given fields that have no effect, for `x-ignored-params`."""
        nvext = self.nvext
        inner = {
            "stream_options": self.stream_options,
            "nvext": nvext,
            "nvext.agent_hints": nvext.agent_hints,
        }
        names = [f"{at}.{name}" for at, body in inner.items() for name in body.model_extra or ()]
        if not self.stream and "stream_options" in self.model_fields_set:
            names.append("stream_options")
        if set(nvext.annotations) - set(self.annotations):
            names.append("nvext.annotations")
        if set(nvext.extra_fields) - {"timing", "worker_id"}:
            names.append("nvext.extra_fields")
        return names
