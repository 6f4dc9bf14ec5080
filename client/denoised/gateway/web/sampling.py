"""The sampling and structured output fields that every generation request has."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import ConfigDict, Field, create_model, field_validator

from denoised.client import SubmitOptions
from denoised.gateway.errors import invalid, unsupported
from denoised.gateway.web.request import Body, RequestContext, check_json, read_body, read_json
from denoised.gateway.web.unsupported import reject_unsupported
from denoised.protocol.commands import MAX_SALT_LENGTH
from denoised.protocol.records import Items, quoted
from denoised.protocol.sampling import LengthPenalty, SamplingParams

Constraint = dict[str, Any]  # a job's `structured_outputs`
Schema = dict[str, Any] | str | Literal[True]

_GUIDES = ("json", "regex", "choice", "grammar")
_ANY_OBJECT = {"json_object": True}

# The fields that may hold a constraint. `response_format` is last, since it may ask only for any
# JSON, beside a schema in another field.
CONSTRAINT_FIELDS = (
    *(f"guided_{kind}" for kind in _GUIDES),
    *("json_schema", "grammar", "regex", "ebnf", "format", "response_format"),
)

_REFERENCE_SCRIPT_NAMES = {
    "steps": "max_denoising_steps, which counts for each block: steps * block_length / gen_length",
    "gen_length": "max_tokens",
    "block_length": "block_size",
}
_NOT_OFFERED = ("audio", "web_search_options", "moderation")
# OpenAI's service tiers: the one that each of its names stands for, and that one's priority.
_TIERS = {"flex": "flex", **dict.fromkeys(("priority", "fast", "ultrafast"), "priority")}
_PRIORITIES = {"flex": -1, "default": 0, "priority": 1}
_SWITCH = {"on": True, "off": False, "auto": None}


class JsonSchema(Body):
    name: str | None = Field(default=None, description="A label. The model does not see it.")
    description: str | None = Field(default=None, description="A note. The model does not see it.")
    schema_: Schema = Field(
        alias="schema", description="A JSON schema for the output, as an object or as text."
    )
    strict: bool | None = Field(
        default=None, description="It has no effect: a schema is always enforced."
    )


class ResponseFormat(Body):
    """OpenAI's `response_format`, with the variants of llama.cpp and TGI."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "structural_tag"] = Field(
        description="`text` is free text, and `json_object` or `json` is JSON. `json_schema` "
        "needs a schema, and `regex` needs `value`. `structural_tag` is refused."
    )
    json_schema: JsonSchema | None = Field(
        default=None, description="The schema, in OpenAI's form for chat."
    )
    schema_: Schema | None = Field(
        default=None, alias="schema", description="The schema itself, in place of `json_schema`."
    )
    value: Schema | None = Field(
        default=None, description="The schema or the regex, in TGI's form."
    )
    name: str | None = Field(default=None, description="A label. The model does not see it.")
    description: str | None = Field(default=None, description="A note. The model does not see it.")
    strict: bool | None = Field(
        default=None, description="It has no effect: a schema is always enforced."
    )

    def constraint(self, param: str) -> Constraint | None:
        """Convert to `structured_outputs`. `param` names this field. Raises GatewayError."""
        if self.type == "structural_tag":
            raise unsupported("structural_tag is not supported.", param)
        for at, part in ((param, self), (f"{param}.json_schema", self.json_schema)):
            if part and part.model_extra:  # it may be a constraint that we do not know
                key = quoted(next(iter(part.model_extra)))
                raise unsupported(f"{at} has the key {key}, which is not supported.", param)
        wrapped = self.json_schema and self.json_schema.schema_
        places = {"json_schema": wrapped, "schema": self.schema_, "value": self.value}
        given = {f"{param}.{key}": value for key, value in places.items() if value is not None}
        if len(given) > 1:
            raise invalid(f"Give one constraint, not {' and '.join(given)}.", param)
        for name, value in given.items():
            if self.type == "text":
                raise invalid(f"{name} needs the type json_schema, not text.", param)
            return {"regex" if self.type == "regex" else "json": value}
        if self.type in ("json_schema", "regex"):
            wanted = "a regex in `value`" if self.type == "regex" else "a schema"
            raise invalid(f"{param} of type {self.type} should have {wanted}.", param)
        return None if self.type == "text" else dict(_ANY_OBJECT)


class GuidedFields(Body):
    """vLLM's `guided_*` fields."""

    guided_json: Schema | None = Field(
        default=None, description="A JSON schema for the output, as an object or as text."
    )
    guided_regex: str | None = Field(
        default=None, description="A regex that the whole output must match."
    )
    guided_choice: Items[str] | None = Field(
        default=None, description="The output must be one of these texts."
    )
    guided_grammar: str | None = Field(
        default=None, description="A GBNF or Lark grammar for the output."
    )
    guided_whitespace_pattern: str | None = Field(
        default=None, description="A regex for the white space between the parts of JSON output."
    )

    def guides(self) -> dict[str, Constraint]:
        values = {kind: getattr(self, f"guided_{kind}") for kind in _GUIDES}
        return {f"guided_{kind}": {kind: v} for kind, v in values.items() if v is not None}


class ConstraintFields(GuidedFields):
    """Structured output fields, as OpenAI, vLLM, SGLang, llama.cpp, TGI and Ollama name them."""

    response_format: ResponseFormat | None = Field(
        default=None,
        description="Makes the output JSON, with or without a schema. A request can have only one "
        "constraint on its output.",
    )
    json_schema: Schema | None = Field(default=None, description="The same as `guided_json`.")
    grammar: str | ResponseFormat | None = Field(
        default=None,
        description="The same as `guided_grammar`. An object is read as `response_format`.",
    )
    regex: str | None = Field(default=None, description="The same as `guided_regex`.")
    ebnf: str | None = Field(default=None, description="The same as `guided_grammar`.")
    format: Literal["", "json"] | dict[str, Any] | None = Field(
        default=None,
        description="`json` makes the output a JSON object. An object is a schema for it.",
    )

    def constraints(self) -> dict[str, Constraint | None]:
        """Return the constraint that each field asks for, by field. Raises GatewayError."""
        asked: dict[str, Constraint | None] = {**self.guides()}
        plain = {"json_schema": "json", "grammar": "grammar", "regex": "regex", "ebnf": "grammar"}
        for name, kind in (plain | {"format": "json", "response_format": "json"}).items():
            value = getattr(self, name)
            if isinstance(value, ResponseFormat):
                asked[name] = value.constraint(name)
            elif (name, value) == ("format", "json"):
                asked[name] = dict(_ANY_OBJECT)
            elif value not in (None, ""):  # llama.cpp's and Ollama's clients send "" for none
                asked[name] = {kind: value}
        return asked

    def whitespace_pattern(self) -> str | None:
        return self.guided_whitespace_pattern

    def constraint(self, ctx: RequestContext, own: Constraint | None) -> Constraint | None:
        """Return the request's single constraint, if any. `own` is its `structured_outputs`."""
        fields = self.constraints() | {"structured_outputs": own}
        asked = {name: constraint for name, constraint in fields.items() if constraint is not None}
        if any(constraint.get("json") is not None for constraint in asked.values()):
            # A schema makes a request for any JSON object redundant.
            asked = {name: found for name, found in asked.items() if found != _ANY_OBJECT}
        if len(asked) > 1:
            raise invalid(f"Give one constraint, not {' and '.join(asked)}.", next(iter(asked)))
        if (form := self.response_format) and (form.json_schema or form).description:
            ctx.ignore(["response_format.description"])  # the model never sees it
        pattern = self.whitespace_pattern()
        if not asked:
            ctx.ignore([] if pattern is None else ["guided_whitespace_pattern"])
            return None
        spacing = {} if pattern is None else {"whitespace_pattern": pattern}
        return spacing | next(iter(asked.values()))


if TYPE_CHECKING:
    _SamplingFields = Body
else:  # one optional field for each field of SamplingParams
    _SamplingFields = create_model(
        "SamplingRequest",
        __base__=Body,
        **{
            name: (
                field.rebuild_annotation(),
                Field(default_factory=lambda: None, description=field.description),
            )
            for name, field in SamplingParams.model_fields.items()
        },
    )


def _add_descriptions(schema: dict[str, Any]) -> None:
    """Give each sampling parameter the description in `SamplingParams`, unless it has its own."""
    for name, field in SamplingParams.model_fields.items():
        if field.description:
            schema["properties"][name].setdefault("description", field.description)


class Thinking(Body):
    type: Literal["enabled", "disabled"] = Field(
        description="Whether the model reasons before it answers."
    )
    budget_tokens: int | None = Field(
        default=None,
        ge=0,
        description="The same as `max_thinking_tokens`, which is used if both are given.",
    )


class SamplingRequest(ConstraintFields, _SamplingFields):
    """The base of every generation request: all sampling parameters, and other servers' aliases."""

    model_config = ConfigDict(json_schema_extra=_add_descriptions)

    # A job's field -> the other fields of this body that may have set it.
    SOURCES: ClassVar[dict[str, tuple[str, ...]]] = {"structured_outputs": CONSTRAINT_FIELDS}

    model: str | None = Field(
        default=None,
        description="The name of a model or an adapter. If absent, the gateway's default model.",
    )
    stream: bool = Field(
        default=False, description="Send the output as it is written, in server-sent events."
    )
    user: str | None = Field(
        default=None,
        max_length=1000,
        description="A label for the end user, which `denoised jobs` shows.",
    )
    service_tier: (
        Literal["auto", "default", "scale", "flex", "priority", "fast", "ultrafast"] | None
    ) = Field(
        default=None,
        description="Jobs with `priority`, `fast` or `ultrafast` start before others, and jobs "
        "with `flex` start last.",
    )
    cache_salt: str | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_SALT_LENGTH,
        description="Only requests with the same salt and tenant share cached prefixes.",
    )
    max_tokens: int | None = Field(default=None, ge=0, description="The most tokens to generate.")
    prompt_logprobs: int | None = Field(default=None, ge=0, le=20)
    stop: str | Annotated[Items[str], Field(max_length=32)] | None = Field(
        default=None, description="End the output at this text, or at any of these texts."
    )
    thinking: bool | Thinking | None = None
    diffusion_kv_cache: bool | Literal["on", "off", "auto"] | None = None
    length_penalty: LengthPenalty | float | None = Field(
        default=None, description="An object favours ending a long output. A number has no effect."
    )

    @field_validator("length_penalty", mode="before")
    @classmethod
    def _with_one_unknown_key(cls, given: object) -> object:
        """Keep one unknown key at most: one is enough to fail, and pydantic lists them all."""
        if not isinstance(given, dict):
            return given
        known = LengthPenalty.model_fields
        unknown = islice((name for name in given if name not in known), 1)
        return {name: given[name] for name in (*known, *unknown) if name in given}

    def token_limit(self) -> int | None:
        return self.max_tokens

    def resolve_tier(self, default_priority: int) -> None:
        """Have `tier` name the one that `auto` stands for. Call it after `options`."""
        if self.service_tier == "auto" and default_priority < 0:
            self.service_tier = "flex"

    def tier(self) -> dict[str, str]:
        """The key `service_tier` of an answer, if the request has one."""
        return (
            {"service_tier": _TIERS.get(self.service_tier, "default")} if self.service_tier else {}
        )

    def request_field_name(self, name: str) -> str:
        """Return this request's name for a job's field, for errors and `x-ignored-params`."""
        others = () if name in self.model_fields_set else self.SOURCES.get(name, ())
        return next((own for own in others if self._has(own)), name)

    def is_given(self, name: str) -> bool:
        """Whether this body sets a field of its jobs, under any name."""
        return self._has(self.request_field_name(name))

    def _has(self, path: str) -> bool:
        name = path.split(".")[0]
        return name in self.model_fields_set and name in type(self).model_fields

    def options(self, ctx: RequestContext) -> SubmitOptions:
        """Build the jobs' options. Unset fields are left out, so the worker's defaults apply."""
        given = self.model_dump(include=self.model_fields_set & SamplingParams.model_fields.keys())
        given |= {"user": self.user, "traceparent": ctx.traceparent, "cache_salt": self.cache_salt}
        given["structured_outputs"] = self.constraint(ctx, given.get("structured_outputs"))
        if self.service_tier != "auto":
            given["priority"] = _PRIORITIES.get(self.tier().get("service_tier", ""))
        if (limit := self.token_limit()) is not None:
            given["max_tokens"] = min(limit, 2**62)  # a worker lowers it to what fits
        if isinstance(self.thinking, Thinking):
            given["thinking"] = self.thinking.type == "enabled"
            given.setdefault("max_thinking_tokens", self.thinking.budget_tokens)
        if isinstance(self.diffusion_kv_cache, str):
            given["diffusion_kv_cache"] = _SWITCH[self.diffusion_kv_cache]
        if isinstance(self.length_penalty, float):  # beam search's parameter of the same name
            ctx.ignore(["length_penalty"])
            del given["length_penalty"]
        if not self.stop:
            given.pop("stop", None)
        return cast(SubmitOptions, {k: v for k, v in given.items() if v is not None})


_S = TypeVar("_S", bound=SamplingRequest)


def read_request(ctx: RequestContext, model: type[_S], parsed: object = None) -> _S:
    """Parse and validate a generation request. Raises GatewayError or RecordError.

    `parsed` stands in for the HTTP body, as for a row of a batch file.
    """
    given = read_json(ctx) if parsed is None else dict(check_json(parsed))
    # OpenAI's SDK flattens `extra_body`, but the DiffusionGemma shim's clients send it nested.
    if isinstance(nested := given.get("extra_body"), dict):
        del given["extra_body"]
        given |= {name: value for name, value in nested.items() if value is not None}
    _reject_known_fields(given)
    body = read_body(ctx, model, given)
    _reject_undeclared_fields(body)
    ctx.request_field_name = body.request_field_name
    return body


def _reject_known_fields(given: dict[str, Any]) -> None:
    if found := [name for name in _REFERENCE_SCRIPT_NAMES if given.get(name) is not None]:
        advice = " ".join(f"For {name}, send {_REFERENCE_SCRIPT_NAMES[name]}." for name in found)
        raise invalid(f"The reference scripts' names are not taken. {advice}", found[0])
    if given.pop("extra_cli_args", None):
        raise invalid(
            "extra_cli_args should be empty: a request starts no process.", "extra_cli_args"
        )
    for name in _NOT_OFFERED:
        if given.get(name) is not None:
            raise unsupported(f"{name} is not supported.", name)
    if given.get("modalities") not in (None, [], ["text"]):
        raise unsupported("Text is the only modality.", "modalities")


def _reject_undeclared_fields(body: SamplingRequest) -> None:
    unknown = body.model_extra or {}
    reject_unsupported(unknown, body.is_given)
    if isinstance(nvext := unknown.get("nvext"), dict):
        reject_unsupported(nvext, at="nvext.")
    if unknown.get("do_sample") is False and vars(body)["temperature"]:
        raise unsupported("do_sample is not supported here. Send temperature 0.", "do_sample")
    if (asked := unknown.get("add_special_tokens")) is not None:
        _check_special_tokens(asked, vars(body).get("prompt"))


def _check_special_tokens(asked: object, prompt: str | list[Any] | None) -> None:
    """Accept only the value that matches what workers do.

    They add the tokenizer's special tokens to a text prompt, but not to a chat or to token ids.
    """
    is_ids = isinstance(prompt, list) and not any(isinstance(item, str) for item in prompt)
    if not is_ids and asked != (usual := prompt is not None):
        message = f"add_special_tokens can only be {str(usual).lower()} here."
        raise unsupported(f"{message} Send the ids from /tokenize instead.", "add_special_tokens")
