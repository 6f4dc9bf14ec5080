"""A batch's options and errors. The command line builds its flags from these models."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from denoised.client import ModelInfo
from denoised.protocol.records import NAME_RULE, is_name

Format = Literal["jsonl", "json", "csv", "text", "xlsx", "parquet"]


class BatchError(Exception):
    """The batch cannot start or go on. The message is for the user.

    It is the `cause`, and then any `advice` that only the command's user can follow.
    """

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".rstrip())
        self.cause = cause


class JobsAborted(BatchError):
    """Somebody else has aborted one of the batch's jobs."""


class OptionError(BatchError):
    """An option is wrong, or does not fit the input."""


def flag_of(option: str) -> str:
    """An option's name in messages and in the saved state."""
    return "--" + option.replace("_", "-")


class ReadOptions(BaseModel):
    """How to read the input file."""

    format: Format | None = Field(
        default=None, description="The input's format, if the file's ending does not show it."
    )
    prompt_column: str | None = Field(
        default=None,
        min_length=1,
        description="The column or key that holds the prompt, if it is not called prompt.",
    )
    template: str | None = Field(
        default=None, description="Build the prompt from columns, such as '{instruction} {input}'."
    )
    keep_column: list[str] | None = Field(
        default=None, description="A column that is named like a setting, but is only data."
    )
    encoding: str | None = Field(
        default=None,
        description="The encoding, if the input is not UTF-8 and has no byte-order mark.",
    )
    header_line: int | None = Field(
        default=None, ge=1, description="The line number of a table's header, if that is unclear."
    )
    quotes: bool | None = Field(
        default=None, description="Whether quote marks enclose a table's cells, or are only text."
    )
    sheet: str | None = Field(default=None, description="The sheet of a workbook to read.")

    @model_validator(mode="after")
    def _template_or_column(self) -> Self:
        if self.template is not None and self.prompt_column is not None:
            raise ValueError("Give --template or --prompt-column, not both")
        return self


class TenantOption(BaseModel):
    """Part of the options of every command that submits jobs."""

    tenant: str | None = Field(
        default=None, description="The tenant whose limits and usage the work counts in."
    )

    @field_validator("tenant")
    @classmethod
    def _is_name(cls, tenant: str | None) -> str | None:
        if tenant is not None and not is_name(tenant):
            raise ValueError(f"should be {NAME_RULE}")
        return tenant


class RunOptions(TenantOption):
    """How to run the jobs. A resumed run may change all of these but the tenant."""

    window: int = Field(default=1024, ge=1, le=100_000, description="The most jobs in flight.")
    priority: int = Field(default=-1, description="Jobs above 0 start first, and below 0 last.")
    allow_mixed: bool = Field(
        default=False,
        description="Resume even if the workers' dtype, defaults or other setup has changed.",
    )


class PromptOptions(BaseModel):
    """How the text of a prompt is sent to the model."""

    system: str | None = Field(default=None, description="A system message for the chat.")
    raw: bool = Field(default=False, description="Send the text as it is, with no chat template.")
    token_ids: bool = Field(default=False, description="The prompt is token ids, such as 5,17,42.")
    suffix: str | None = Field(
        default=None, description="Fill a gap of --max-tokens between the raw prompt and this text."
    )

    def check(self, text: str) -> str | list[int]:
        """The text, or its token ids. Raises OptionError."""
        if self.system is not None and self.verbatim:
            raise OptionError("--system needs a chat, so not --raw, --token-ids or --suffix.")
        if not (self.suffix or (text if self.verbatim else text.strip())):
            raise OptionError("The prompt is empty.")
        return _ids(text) if self.token_ids else text

    def wrap(self, prompt: str | list[int], model: ModelInfo | None) -> Any:
        """Make the text a user's message, unless it is raw or the model has no chat template."""
        chats = model is None or model.has_chat_template or self.system is not None
        if self.verbatim or not chats:
            return prompt
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": prompt}]

    @property
    def verbatim(self) -> bool:
        return self.raw or self.token_ids or self.suffix is not None


def _ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,]+", text.strip().removeprefix("[").removesuffix("]"))
    if not words or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise OptionError("With --token-ids the prompt should be whole numbers, such as 5,17,42.")
    return [int(word) for word in words]
