"""The commands that a producer adds to a queue."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from denoised.protocol.content import ImageUrl, Part
from denoised.protocol.records import Count, Items, Name, Record, added, quoted
from denoised.protocol.sampling import Positive, SamplingParams

_SORTED = json.JSONEncoder(sort_keys=True, default=repr, check_circular=False)

_USUAL_IMAGE_TOKENS = 280

MAX_USER_LENGTH = 1024
MAX_SALT_LENGTH = 1024

DEFAULT_TENANT = "default"  # of commands that name none
WEBHOOKS_ONLY = "denoised.webhooks"  # as `notify`: tell the tenant's webhooks, and write no feed
_CHARACTERS_PER_TOKEN, _USUAL_OUTPUT_TOKENS = 4, 256

Lane = Literal["high", "normal", "low"]


class PromptInput(Record):
    type: Literal["prompt"] = "prompt"
    prompt: str | Items[Count]
    suffix: str | None = added()


class Message(Record):
    role: str
    content: str | Items[Part]
    name: str | None = added()
    tool_calls: Items[dict[str, Any]] | None = added()
    tool_call_id: str | None = added()
    reasoning_content: str | None = added()

    @property
    def text(self) -> str:
        """Its content without any images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if part.text is not None)


class ChatInput(Record):
    type: Literal["chat"] = "chat"
    messages: Items[Message]
    tools: Items[dict[str, Any]] | None = added()
    tool_choice: str | dict[str, Any] | None = added()
    parallel_tool_calls: bool | None = added()
    chat_template_kwargs: dict[str, Any] = added({})
    add_generation_prompt: bool | None = added()
    continue_final_message: bool = added(False)

    @property
    def images(self) -> list[ImageUrl]:
        contents = (m.content for m in self.messages if not isinstance(m.content, str))
        return [part.image_url for parts in contents for part in parts if part.image_url]


class Generate(Record):
    type: Literal["generate"] = "generate"
    rid: Name
    input: Annotated[PromptInput | ChatInput, Field(discriminator="type")]
    sampling_params: SamplingParams
    stream: bool = False
    stream_mode: str = "denoise"
    user: str | None = Field(default=None, max_length=MAX_USER_LENGTH)
    created_time: float | None = None

    model: str | None = added()
    traceparent: str | None = added()
    notify: Name | None = added()
    expires_ms: Positive | None = added()
    return_settings: bool = added(False)
    priority: int = added(0, ge=-(2**63), lt=2**63)
    with_deltas: bool = added(False)
    return_prompt: bool = added(False)
    cache_salt: str | None = added(min_length=1, max_length=MAX_SALT_LENGTH)
    tenant: Name | None = added()

    @field_validator("stream_mode")
    @classmethod
    def _known_if_streaming(cls, mode: str, info: ValidationInfo) -> str:
        if info.data.get("stream") and mode not in ("block_append", "denoise"):
            raise ValueError(f"should be 'block_append' or 'denoise', not {quoted(mode)}")
        return mode

    @property
    def lane(self) -> Lane:
        return "high" if self.priority > 0 else "low" if self.priority < 0 else "normal"

    @property
    def has_images(self) -> bool:
        return isinstance(self.input, ChatInput) and bool(self.input.images)

    def digest(self, in_pieces: Callable[[Any], Iterable[str]] | None = None) -> str:
        """A hash of what the job asks for. Two commands with one rid must agree in it.

        `in_pieces` replaces the JSON encoder. It must give the same text, with sorted keys, but in
        pieces, so that hashing a large command lets other threads run.
        """
        # A parameter that is left out takes the operator's default, and so differs from any value.
        params = self.sampling_params
        given = {name: getattr(params, name) for name in params.model_fields_set}
        given = {name: v for name, v in given.items() if v is not None or name == "max_tokens"}
        asked = [
            self.input.model_dump(context="digest"),
            given,
            self.model,
            self.user,
            self.cache_salt,
        ]
        if self.tenant not in (None, DEFAULT_TENANT):
            asked.append(self.tenant)
        texts = in_pieces(asked) if in_pieces else [_SORTED.encode(asked)]
        hashed = hashlib.sha256()
        for piece in texts:
            hashed.update(piece.encode())
        return hashed.hexdigest()[:32]

    def estimated_tokens(self) -> int:
        """A guess at its prompt's tokens, which needs no tokenizer, plus its longest output."""
        given, params = self.input, self.sampling_params
        if isinstance(given, ChatInput):
            prompt = sum(len(message.text) for message in given.messages) / _CHARACTERS_PER_TOKEN
            prompt += _USUAL_IMAGE_TOKENS * len(given.images)
        else:
            prompt = len(given.prompt) / (_CHARACTERS_PER_TOKEN if type(given.prompt) is str else 1)
        output = params.max_tokens if "max_tokens" in params.model_fields_set else None
        return math.ceil(prompt) + (_USUAL_OUTPUT_TOKENS if output is None else output)


class Abort(Record):
    type: Literal["abort"] = "abort"
    rid: Name


class Shutdown(Record):
    type: Literal["shutdown"] = "shutdown"


class ProfileStart(Record):
    type: Literal["profile_start"] = "profile_start"
    profile_prefix: str | None = None


class ProfileStop(Record):
    type: Literal["profile_stop"] = "profile_stop"


ServingCommand = Generate | Abort | Shutdown | ProfileStart | ProfileStop
