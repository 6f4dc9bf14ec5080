"""The flags that describe a job: its prompt, its constraint and its tools."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, Field

from denoised.batch.options import PromptOptions
from denoised.batch.readers import marked_encoding
from denoised.batch.rows import unique_keys
from denoised.cli.errors import UsageError
from denoised.cli.flags import Flags, flag_of
from denoised.client import ModelInfo
from denoised.protocol.limits import MAX_COMMAND_BYTES
from denoised.protocol.sampling import SamplingParams

PromptText = Annotated[
    str, typer.Argument(metavar="PROMPT", help="The prompt, or - to read it from standard input.")
]


PromptFlags = Annotated[PromptOptions, Flags()]


def read_prompt(argument: str, options: PromptOptions) -> str | list[int]:
    """The text or ids that the user gave."""
    return options.check(_standard_input() if argument == "-" else argument)


class ImageOptions(BaseModel):
    image: list[str] | None = Field(
        default=None, description="A JPEG, PNG, WebP or GIF file to send before the prompt."
    )


ImageFlags = Annotated[ImageOptions, Flags()]


def read_images(images: ImageOptions, options: PromptOptions) -> list[dict[str, Any]]:
    """A message part for each `--image`."""
    if images.image and options.verbatim:
        raise UsageError("--image needs a chat, so not --raw, --token-ids or --suffix.")
    files = (_read_bytes("image", path) for path in images.image or ())
    return [{"type": "image_url", "image_url": {"url": data}} for data in files]


def prompt_for(
    given: str | list[int],
    images: list[dict[str, Any]],
    options: PromptOptions,
    model: ModelInfo | None,
) -> Any:
    """The prompt to submit. With images it is always a chat, and they come before its text."""
    if not images:
        return options.wrap(given, model)
    *system, user = options.wrap(given, None)
    return [*system, user | {"content": [*images, {"type": "text", "text": given}]}]


def submit_options(prompt: PromptOptions, sampling: SamplingParams) -> dict[str, Any]:
    """Keywords for `submit`: only those given, so that the worker's defaults apply to the rest."""
    given = {name: getattr(sampling, name) for name in sampling.model_fields_set}
    if sampling.length_penalty is not None:
        given["length_penalty"] = sampling.length_penalty.model_dump()
    if prompt.suffix is None:
        return given
    if "max_tokens" not in given:
        raise UsageError("--suffix needs --max-tokens, the length of the gap.")
    return given | {"suffix": prompt.suffix}


def _standard_input() -> str:
    if sys.stdin is None:
        raise UsageError("Standard input is closed.")
    return _decode(sys.stdin.buffer.read(), "Standard input")


_CONSTRAINTS = ("json_schema", "json_object", "regex", "choice", "grammar")


class OutputControls(BaseModel):
    json_schema: str | None = Field(
        default=None, description="Write JSON that fits this schema: a file, or the JSON itself."
    )
    json_object: bool = Field(default=False, description="Write any JSON object.")
    regex: str | None = Field(default=None, description="Write text that matches this regex.")
    choice: list[str] | None = Field(default=None, description="Write one of these texts.")
    grammar: str | None = Field(
        default=None, description="Follow this Lark or GBNF grammar: a file, or the grammar itself."
    )
    whitespace_pattern: str | None = Field(
        default=None,
        description="A regex for the whitespace inside JSON. An empty one gives compact JSON.",
    )
    tools: str | None = Field(
        default=None,
        description="A JSON list of tools in OpenAI's form: a file, or the JSON itself.",
    )
    tool_choice: str | None = Field(
        default=None, description="auto, none, required, or the name of the tool to call."
    )
    parallel_tool_calls: bool | None = Field(
        default=None, description="Whether one answer may hold several calls."
    )

    def options(self) -> dict[str, Any]:
        """Keywords for `submit`, for the flags that were given."""
        given = {
            "structured_outputs": self._constraint(),
            "tools": None if self.tools is None else _json("tools", self.tools),
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return {name: value for name, value in given.items() if value is not None}

    def _constraint(self) -> dict[str, Any] | None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) not in (None, False)]
        if len(given) > 1:
            raise UsageError(f"Give {flag_of(given[0])} or {flag_of(given[1])}, not both.")
        spacing = (
            {}
            if self.whitespace_pattern is None
            else self.model_dump(include={"whitespace_pattern"})
        )
        if spacing and self.json_schema is None and not self.json_object:
            raise UsageError("--whitespace-pattern needs --json-schema or --json-object.")
        if self.json_schema is not None:
            return {"json": _json("json_schema", self.json_schema), **spacing}
        if self.grammar is not None:
            inline = ":" in self.grammar and not _is_file(self.grammar)
            return {"grammar": self.grammar if inline else _read("grammar", self.grammar)}
        return {given[0]: getattr(self, given[0]), **spacing} if given else None

    def _tool_choice(self) -> str | dict[str, Any] | None:
        if self.tool_choice in (None, "auto", "none", "required"):
            return self.tool_choice
        return {"type": "function", "function": {"name": self.tool_choice}}


ConstraintFlags = Annotated[OutputControls, Flags()]


def _json(name: str, value: str) -> Any:
    inline = value.lstrip().startswith(("{", "[")) or value == "true"
    try:
        found = json.loads(value if inline else _read(name, value), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag_of(name)} is not valid JSON: {error}.") from None
    if found is None:  # it would count as not given
        raise UsageError(f"{flag_of(name)} should not be null.")
    return found


def _is_file(value: str) -> bool:
    try:
        return Path(value).is_file()
    except OSError:  # too long for a name
        return False


def _read_bytes(name: str, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_COMMAND_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{flag_of(name)}: cannot read {path!r:.200}: {error.strerror}.") from None
    if len(data) > MAX_COMMAND_BYTES:
        raise UsageError(f"{flag_of(name)}: the file has over {MAX_COMMAND_BYTES:,} bytes.")
    return data


def _read(name: str, path: str) -> str:
    if not (text := _decode(_read_bytes(name, path), f"{flag_of(name)}: the file")).strip():
        raise UsageError(f"{flag_of(name)}: the file is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, origin: str) -> str:
    """The text of a file or pipe. `origin` names it in the error."""
    refusal = UsageError(f"{origin} is not UTF-8 text, nor UTF-16 with a byte-order mark.")
    try:
        text = data.decode(marked_encoding(data) or "utf-8")
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    return text
