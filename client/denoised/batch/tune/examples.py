"""The rows to tune on: a sample of the file, each row with its job and its expected answers."""

import random
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from pydantic import Field

from denoised.batch.options import BatchError, OptionError, TenantOption, flag_of
from denoised.batch.requests import JobSpec, PromptReader
from denoised.batch.rows import Row, as_text, folded, listed
from denoised.batch.source import Source
from denoised.client import ModelInfo
from denoised.protocol.records import quoted
from denoised.protocol.sampling import declared

Match = Literal["exact", "contains", "number"]

# The exact setting leaves these out, so the other settings alone may give them.
_TUNED = frozenset({*declared("shortcut"), "diffusion_kv_cache", "preset"})
_NUMBER = re.compile(r"(?:(?<![\w-])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")


class TuneOptions(TenantOption):
    max_loss: float = Field(
        default=0.02,
        ge=0,
        le=1,
        description="How much accuracy or agreement may be lost. 0.02 is two percentage points.",
    )
    rows: int = Field(
        default=200, ge=2, le=10_000, description="Use a random sample of at most this many rows."
    )
    expected_column: str | None = Field(
        default=None,
        min_length=1,
        description="The column with the right answer, if it is not called expected.",
    )
    match: Match = Field(default="exact", description="When an output counts as right.")
    setting: list[str] | None = Field(
        default=None,
        max_length=50,
        description="JSON of sampling parameters to try, in place of the usual settings.",
    )
    concurrency: int = Field(default=8, ge=1, le=10_000, description="The most jobs in flight.")
    timeout: float = Field(
        default=600, gt=0, allow_inf_nan=False, description="Seconds that one job may take."
    )


@dataclass(frozen=True)
class Example:
    row: Row
    expected: tuple[str, ...]  # any of them is right; empty if the row has no answer

    def job(self, reader: PromptReader, model: ModelInfo | None) -> JobSpec:
        request = reader.request(self.row, model)
        if request.fault:
            raise BatchError(f"Line {self.row.line}: {request.fault}")
        return request.jobs[0]

    def is_right(self, output: str, match: Match) -> bool:
        text, answers = _plain(output), map(_plain, self.expected)
        if match == "exact":
            return text in answers
        if match == "contains":
            return any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in answers)
        return any(_value(last) in map(_value, answers) for last in _NUMBER.findall(text)[-1:])


def read_examples(
    source: Source, reader: PromptReader, options: TuneOptions
) -> tuple[list[Example], int]:
    """A sample that is the same at every run, and the file's number of rows. Checks every row."""
    if source.is_openai:
        raise BatchError(f"{source.path} has OpenAI batch lines. Give rows of prompts or messages.")
    reader.prompt_options.check("1")
    if tuned := _tuned(reader.options):
        raise OptionError(f"{flag_of(tuned)} is what tune varies. Give it inside --setting.")
    sample: list[Example] = []
    draw, count, has_answers = random.Random(0), 0, False
    for count, example in enumerate(_examples(source, reader, options), 1):
        has_answers |= bool(example.expected)
        if count <= options.rows:
            sample.append(example)
        elif (at := draw.randrange(count)) < options.rows:
            sample[at] = example
    if count < 2:
        raise BatchError(f"{source.path} needs at least 2 rows, and 100 or more to tell much.")
    if not has_answers and options.model_fields_set & {"expected_column", "match"}:
        column = quoted(options.expected_column or "expected")
        raise OptionError(f"No row has a value under {column}. Name it with --expected-column.")
    return sorted(sample, key=lambda example: example.row.line), count


def _examples(source: Source, reader: PromptReader, options: TuneOptions) -> Iterator[Example]:
    for row in source.rows():
        example = Example(row, _expected(row, options))
        if tuned := _tuned(example.job(reader, None).options):
            raise BatchError(f"Line {row.line} sets {tuned}, which tune varies. Remove it.")
        yield example


def _tuned(params: Mapping[str, Any]) -> str | None:
    return min(_TUNED & params.keys(), default=None)


def _expected(row: Row, options: TuneOptions) -> tuple[str, ...]:
    wanted = folded(options.expected_column or "expected")
    names = [name for name in row.fields if folded(name) == wanted]
    if len(names) > 1:
        raise BatchError(f"Line {row.line} has both {listed(names)}. Remove or rename one.")
    value = row.fields[names[0]] if names else None
    texts = map(as_text, value if isinstance(value, list) else [value])
    answers = tuple(text for text in texts if text.strip())
    for answer in answers if options.match == "number" else ():
        if not _NUMBER.fullmatch(_plain(answer)):
            raise BatchError(
                f"Line {row.line} expects {quoted(answer)}, but --match number needs a number "
                "that is written like -1,234.5."
            )
    return answers


def _plain(text: str) -> str:
    """The text without differences of case, spacing or Unicode spelling."""
    words = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-").split()
    return " ".join(words)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
