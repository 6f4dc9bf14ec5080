"""/tokenize, /detokenize and /tokenizer_info, with vLLM's requests and responses."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from denoised.gateway.core import Gateway
from denoised.gateway.errors import invalid
from denoised.gateway.memory import charge, offload
from denoised.gateway.openai.protocol import (
    ChatTemplateFields,
    Messages,
    refuse_images,
    thinking_for,
)
from denoised.gateway.tokenizer import ModelTokenizer, check_length, run_tokenizer
from denoised.gateway.web.request import Body, RequestContext, get_context, read_body, request_docs
from denoised.gateway.web.response import JsonArray, JsonResponse, response_docs
from denoised.gateway.web.sampling import Thinking
from denoised.gateway.web.unsupported import reject_unsupported
from denoised.protocol.commands import ChatInput
from denoised.protocol.records import Count, Items

# Callers send whole chat requests to count their tokens, so most unknown fields are ignored. These
# would change the prompt, and are refused.
_PROMPT_CHANGING_FIELDS = (
    *("chat_template", "documents", "system", "instructions", "functions", "suffix"),
    *("think", "enable_thinking", "reasoning"),
)

_Model = Annotated[str, Query(description="The model's name. It is needed if there are several.")]


class TokenizeRequest(ChatTemplateFields):
    """A prompt, or messages for the chat template."""

    model: str | None = Field(
        default=None,
        description="The name of a model or an adapter. If absent, the gateway's default model.",
    )
    prompt: str | None = Field(
        default=None,
        examples=["The sky is"],
        description="The text to tokenize. Give either this or `messages`.",
    )
    messages: Messages | None = Field(
        default=None, description="A conversation, which is put through the chat template first."
    )
    add_special_tokens: bool | None = Field(
        default=None,
        description="Add the tokenizer's own tokens, such as a start token. By default it is on "
        "for `prompt`, and off for `messages`.",
    )
    return_token_strs: bool = Field(default=False, description="Also return each token's spelling.")
    thinking: bool | Thinking | None = Field(
        default=None, description="Whether the chat template asks the model to reason."
    )
    reasoning_effort: str | None = Field(
        default=None,
        description="`none`, `minimal` and `instant` turn reasoning off, and any other value "
        "turns it on. `thinking` is used if both are given.",
    )

    def response(self, tokenizer: ModelTokenizer, max_model_len: int) -> dict[str, Any]:
        """Tokenize, and build the response body. Raises GatewayError or RecordError."""
        text = tokenizer.render(self.chat()) if self.prompt is None else self.prompt
        special = self.add_special_tokens
        special = self.prompt is not None if special is None else special
        count, tokens = 0, JsonArray()
        spellings = JsonArray() if self.return_token_strs else None
        for ids, _ in tokenizer.encode(text, add_special_tokens=special):
            count += len(ids)
            size = tokens.add(ids)
            if spellings is not None:
                size += spellings.add([tokenizer.vocabulary.id_to_token(token) for token in ids])
            charge(2 * size)  # the response body is a second copy
        limit = {"max_model_len": max_model_len}
        return {"count": count, **limit, "tokens": tokens, "token_strs": spellings}

    def chat(self) -> ChatInput:
        messages = [message.record() for message in self.messages or ()]
        refuse_images(messages, "only a worker can count its tokens. A reply's usage has them")
        check_length(sum(len(message["content"]) for message in messages))
        options = self.template_options()
        by_effort = thinking_for(self.reasoning_effort, self.chat_template_kwargs).get("thinking")
        if (thinking := by_effort if self.thinking is None else self.thinking) is not None:
            is_on = thinking.type == "enabled" if isinstance(thinking, Thinking) else thinking
            options["chat_template_kwargs"] = self.chat_template_kwargs | {"enable_thinking": is_on}
        return ChatInput.model_validate({"messages": messages, **options})


class TokenizeResponse(BaseModel):
    count: int = Field(description="The number of tokens.")
    max_model_len: int = Field(
        description="The most tokens that a prompt and its output can have together."
    )
    tokens: list[int] = Field(description="The token ids.")
    token_strs: list[str] | None = Field(
        description="Each token's spelling in the vocabulary, with `return_token_strs`."
    )


class DetokenizeRequest(Body):
    model: str | None = Field(
        default=None,
        description="The name of a model or an adapter. If absent, the gateway's default model.",
    )
    tokens: Items[Count] = Field(
        examples=[[100, 101]], description="The token ids to turn into text."
    )


class DetokenizeResponse(BaseModel):
    prompt: str = Field(description="The text of the tokens.")


class TokenizerInfoResponse(BaseModel):
    """The model's other special tokens are further keys, under their own names."""

    model_config = ConfigDict(extra="allow")

    tokenizer_class: str = Field(description="Always `PreTrainedTokenizerFast`.")
    model_max_length: int = Field(
        description="The most tokens that a prompt and its output can have together."
    )
    chat_template: str | None = Field(
        description="The Jinja template that turns messages into a prompt."
    )
    bos_token: str | None = Field(description="The token that starts a text.")
    eos_token: str | None = Field(description="The token that ends a text.")
    pad_token: str | None = Field(description="The token for padding.")


def _read(ctx: RequestContext) -> TokenizeRequest:
    body = read_body(ctx, TokenizeRequest)
    if (body.prompt is None) == (body.messages is None):
        raise invalid("Give either prompt or messages.", "prompt")
    reject_unsupported(
        {k: v for k, v in (body.model_extra or {}).items() if k in _PROMPT_CHANGING_FIELDS}
    )
    if body.prompt is not None:
        ctx.ignore(sorted(body.model_fields_set & ChatTemplateFields.model_fields.keys()))
    return body


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Tokens"])

    @routes.post(
        "/tokenize",
        openapi_extra=request_docs(TokenizeRequest),
        responses=response_docs(TokenizeResponse),
    )
    async def tokenize(request: Request) -> Response:
        """The token ids of a text, or of a conversation in its template."""
        ctx = get_context(request)
        body = await offload(lambda: _read(ctx))
        model = await gateway.find(ctx.caller, body.model)
        tokenizer, limit = await model.tokenizer(), model.info.context_length
        return await run_tokenizer(lambda: JsonResponse(body.response(tokenizer, limit)))

    @routes.post(
        "/detokenize",
        openapi_extra=request_docs(DetokenizeRequest),
        responses=response_docs(DetokenizeResponse),
    )
    async def detokenize(request: Request) -> Response:
        """The text of token ids, special tokens included."""
        ctx = get_context(request)
        body = await offload(lambda: read_body(ctx, DetokenizeRequest))
        model = await gateway.find(ctx.caller, body.model)
        largest = await offload(lambda: max(body.tokens, default=0))
        if largest >= (size := model.info.vocab_size):
            raise invalid(f"{model.name} has token ids 0 to {size - 1}, not {largest}.", "tokens")
        vocabulary = (await model.tokenizer()).vocabulary
        response = await run_tokenizer(
            lambda: JsonResponse({"prompt": vocabulary.decode_long(body.tokens)})
        )
        charge(len(response.body))
        return response

    @routes.get("/tokenizer_info", responses=response_docs(TokenizerInfoResponse))
    async def tokenizer_info(request: Request, model: _Model = "") -> Response:
        """A model's special tokens and chat template."""
        found = await gateway.find(get_context(request).caller, model)
        # lm-evaluation-harness asks this first, and then tokenizes without naming its model.
        is_chosen = model or "queue" in gateway.settings.model_fields_set
        if not is_chosen and len(gateway.registry.base_models()) > 1:
            message = "There are several models. Name one, or start the gateway with its --queue."
            raise invalid(message, "model")
        tokenizer = await found.tokenizer()
        first_end = next(map(tokenizer.vocabulary.id_to_token, found.info.end_ids), None)
        info: dict[str, Any] = {"bos_token": None, "eos_token": first_end, "pad_token": None}
        info |= tokenizer.special_tokens | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": found.info.context_length,
            "chat_template": tokenizer.chat_template,
        }
        return JsonResponse(info)

    return routes
