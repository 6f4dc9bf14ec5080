"""`response_model`: a pydantic model as a job's schema, and the reply as an instance of it."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, PydanticUserError, ValidationError

from denoised.client._errors import DenoisedError, InvalidRequest
from denoised.client._options import SubmitOptions
from denoised.protocol.events import Reply

Model = TypeVar("Model", bound=BaseModel)

_WHOLE = ("grammar_completed", "eos_token_generated")


class ParsedReply(Reply, Generic[Model]):
    """A reply, with its answer as an instance of the `response_model`."""

    parsed: Model = Field(exclude=True)


class UnparsedOutput(DenoisedError):
    """The job has a `reply`, but that is no instance of its `response_model`."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message, reply)
        self.reply = reply

    def __str__(self) -> str:
        return str(self.args[0])


def checked_model(model: type[Model]) -> type[Model]:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        message = "response_model should be a subclass of pydantic's BaseModel."
        raise InvalidRequest(message, "response_model")
    return model


def with_schema(options: SubmitOptions, model: type[BaseModel]) -> SubmitOptions:
    """Raises InvalidRequest."""
    constraint = dict(options.get("structured_outputs") or {})
    if constraint.keys() - {"whitespace_pattern"}:
        message = "response_model and structured_outputs are two constraints. Give one of them."
        raise InvalidRequest(message, "response_model")
    try:
        schema = checked_model(model).model_json_schema()
    except PydanticUserError as error:
        message = f"response_model has no JSON schema: {error.message}"
        raise InvalidRequest(message, "response_model") from None
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:  # keys that pydantic would ignore only cost tokens
            part.setdefault("additionalProperties", False)
    return {**options, "structured_outputs": constraint | {"json": schema}}


def parse(reply: Reply, model: type[Model]) -> ParsedReply[Model]:
    """Raises UnparsedOutput."""
    if reply.finish_reason not in _WHOLE:
        advice = " Raise max_tokens." if reply.finish_reason == "max_new_tokens_reached" else ""
        cause = f"was cut short after {len(reply.token_ids)} tokens ({reply.finish_reason})"
        raise UnparsedOutput(
            f"The output {cause}, so it is no whole {model.__name__}.{advice}", reply
        )
    if reply.chat and reply.chat.tool_calls:
        raise UnparsedOutput(f"The model called a tool and wrote no {model.__name__}.", reply)
    try:
        parsed = model.model_validate_json((reply.chat.content or "") if reply.chat else reply.text)
    except ValidationError as error:  # a validator of the model's own, which no schema expresses
        raise UnparsedOutput(f"The output is no valid {model.__name__}: {error}", reply) from error
    fields: dict[str, Any] = dict(reply)
    return ParsedReply.model_construct(**fields, parsed=parsed)
