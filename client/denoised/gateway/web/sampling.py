"""What every body that asks for output shares, and the names that are refused in one."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import Field, create_model

from denoised.client import SubmitOptions
from denoised.gateway.errors import invalid, unsupported
from denoised.gateway.web.body import Body, checked, read_body, read_json
from denoised.gateway.web.call import Call
from denoised.protocol.fields import Items
from denoised.protocol.sampling import LengthPenalty, SamplingParams

_REFERENCE_NAMES = {
    "steps": "max_denoising_steps, which counts for each block: steps * block_length / gen_length",
    "gen_length": "max_tokens",
    "block_length": "block_size",
}
# To ignore any of these would break a promise about the output.
_UNLESS_EMPTY = (
    *("use_beam_search", "structural_tag", "bad_words", "bad_words_token_ids"),
    *("allowed_token_ids", "functions", "function_call"),
)
_NOT_OFFERED = ("audio", "web_search_options", "moderation")
_SWITCH = {"on": True, "off": False, "auto": None}

if TYPE_CHECKING:
    _Declared = Body
else:
    _Declared = create_model(
        "Sampling",
        __base__=Body,
        **{
            name: (field.rebuild_annotation(), Field(default_factory=lambda: None))
            for name, field in SamplingParams.model_fields.items()
        },
    )


class Thinking(Body):
    type: Literal["enabled", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class Sampling(_Declared):
    """Every sampling parameter of the queue. Some also take the spellings of other servers."""

    # A job's fields, and the others of this body from which each may have come.
    SOURCES: ClassVar[dict[str, tuple[str, ...]]] = {}

    model: str | None = Field(default=None, description="A model or an adapter; else the default.")
    stream: bool = False
    user: str | None = Field(default=None, max_length=1000)
    max_tokens: int | None = Field(default=None, ge=0)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=20)
    stop: str | Annotated[Items[str], Field(max_length=32)] | None = None
    thinking: bool | Thinking | None = None
    diffusion_kv_cache: bool | Literal["on", "off", "auto"] | None = None
    length_penalty: LengthPenalty | float | None = None

    def token_limit(self) -> int | None:
        return self.max_tokens

    def own_name(self, name: str) -> str:
        """What this body calls a field of its jobs."""
        names = (name, *self.SOURCES.get(name, ()))
        return next((own for own in names if own.split(".")[0] in self.model_fields_set), name)

    def options(self, call: Call) -> SubmitOptions:
        """Only what the caller gave, so that the operator's defaults apply to the rest."""
        given = self.model_dump(include=self.model_fields_set & SamplingParams.model_fields.keys())
        given |= {"user": self.user, "traceparent": call.traceparent}
        if (limit := self.token_limit()) is not None:
            given["max_tokens"] = min(limit, 2**62)  # a worker lowers it to what fits
        if isinstance(self.thinking, Thinking):
            given["thinking"] = self.thinking.type == "enabled"
            given.setdefault("max_thinking_tokens", self.thinking.budget_tokens)
        if isinstance(self.diffusion_kv_cache, str):
            given["diffusion_kv_cache"] = _SWITCH[self.diffusion_kv_cache]
        if isinstance(self.length_penalty, float):  # that of beam search
            call.ignore(["length_penalty"])
            del given["length_penalty"]
        if not self.stop:
            given.pop("stop", None)
        return cast(SubmitOptions, {k: v for k, v in given.items() if v is not None})


_S = TypeVar("_S", bound=Sampling)


def read_request(call: Call, model: type[_S], parsed: object = None) -> _S:
    """Read a body that asks for output. Raises GatewayError or RecordError."""
    given = read_json(call) if parsed is None else dict(checked(parsed))
    # The DiffusionGemma shim's clients send this object as it is; the SDK would flatten it.
    if isinstance(nested := given.get("extra_body"), dict):
        del given["extra_body"]
        given |= {name: value for name, value in nested.items() if value is not None}
    _refuse(given)
    body = read_body(call, model, given)
    call.own_name = body.own_name
    return body


def _refuse(given: dict[str, Any]) -> None:
    if found := [name for name in _REFERENCE_NAMES if given.get(name) is not None]:
        advice = " ".join(f"For {name}, send {_REFERENCE_NAMES[name]}." for name in found)
        raise invalid(f"The reference scripts' names are not taken. {advice}", found[0])
    if given.pop("extra_cli_args", None):
        raise invalid(
            "extra_cli_args should be empty: a request starts no process.", "extra_cli_args"
        )
    for name in (*_UNLESS_EMPTY, *_NOT_OFFERED):
        if given.get(name) or (name in _NOT_OFFERED and given.get(name) is not None):
            instead = " Use tools and tool_choice." if name.startswith("function") else ""
            raise unsupported(f"{name} is not supported.{instead}", name)
    if given.get("modalities") not in (None, [], ["text"]):
        raise unsupported("Text is the only modality.", "modalities")
