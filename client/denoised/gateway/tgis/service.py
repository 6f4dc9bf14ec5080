"""The four methods of `fmaas.GenerationService`, and the messages that they return."""

import math
from array import array
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import cast

from denoised.client import Delta, Reply, Snapshot, SubmitOptions
from denoised.gateway.core import Gateway
from denoised.gateway.errors import invalid
from denoised.gateway.events import size_of
from denoised.gateway.group import JobGroup, JobRequest
from denoised.gateway.memory import charge, offload
from denoised.gateway.registry import Model
from denoised.gateway.tgis import generation_pb2 as pb
from denoised.gateway.tgis.parameters import (
    GenerateRequest,
    adapter_of,
    check_room,
    job_options,
    unknown_adapter,
)
from denoised.gateway.tokenizer import Encoded, ModelTokenizer, check_length, run_tokenizer
from denoised.gateway.web.request import RequestContext
from denoised.protocol.events import TokenDetail

_STOP_REASONS: dict[str | None, pb.StopReason] = {
    "max_new_tokens_reached": pb.MAX_TOKENS,
    "max_nfe_reached": pb.MAX_TOKENS,
    "max_repetition_run_reached": pb.MAX_TOKENS,
    "max_model_len_reached": pb.TOKEN_LIMIT,
    "stop_sequence_matched": pb.STOP_SEQUENCE,
    "time_limit_reached": pb.TIME_LIMIT,
}

MAX_INPUTS = 1024

Messages = AsyncGenerator[bytes, None]  # encoded

_MAX_SPECIAL_TOKENS = 8  # that a tokenizer adds to a text
_MAX_CHARS_PER_TOKEN = 64


class Service:
    """`fmaas.GenerationService`. Each method yields its serialized response messages."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def generate(self, request: pb.BatchedGenerationRequest, ctx: RequestContext) -> Messages:
        """Yield one `BatchedGenerationResponse`."""
        if not (texts := await offload(lambda: _texts(request.requests))):
            yield b""
            return
        async with self._run(request, texts, ctx, stream=False) as group:
            replies = await group.replies()
        responses = (
            GenerationResponseBuilder(text, request.params.response)
            .whole(reply)
            .SerializeToString()
            for text, reply in zip(texts, replies, strict=True)
        )
        yield await offload(lambda: _serialize_batch(responses))

    async def generate_stream(
        self, request: pb.SingleGenerationRequest, ctx: RequestContext
    ) -> Messages:
        """Yield `GenerationResponse` messages as the output becomes final."""
        if not request.HasField("request"):
            raise invalid("missing request")
        text = await offload(lambda: request.request.text)
        builder = GenerationResponseBuilder(text, request.params.response)

        def encoded(event: Delta | Reply) -> list[bytes]:
            return [message.SerializeToString() for message in builder.messages(event)]

        async with self._run(request, [text], ctx, stream=True) as group:
            async for _, event in group:
                assert not isinstance(event, Snapshot)
                for data in await offload(partial(encoded, event), size_of(event)):
                    yield data

    async def tokenize(self, request: pb.BatchedTokenizeRequest, ctx: RequestContext) -> Messages:
        """Yield one `BatchedTokenizeResponse`."""
        texts = await offload(lambda: _texts(request.requests))
        tokenizer = await (await self._gateway.find(ctx.caller, request.model_id)).tokenizer()
        check_length(max(map(len, texts), default=0))
        yield await run_tokenizer(
            lambda: _serialize_batch(_tokenize_response(tokenizer, text, request) for text in texts)
        )

    async def model_info(self, request: pb.ModelInfoRequest, ctx: RequestContext) -> Messages:
        model = await self._gateway.find(ctx.caller, request.model_id)
        info = pb.ModelInfoResponse(
            model_kind=pb.ModelInfoResponse.DECODER_ONLY,
            max_sequence_length=model.info.context_length,
            max_new_tokens=_output_cap(model),
        )
        yield info.SerializeToString()

    @asynccontextmanager
    async def _run(
        self, request: GenerateRequest, texts: list[str], ctx: RequestContext, *, stream: bool
    ) -> AsyncIterator[JobGroup]:
        """Validate the request, and run one job for each text."""
        model = await self._gateway.find(ctx.caller, request.model_id)
        include = self._gateway.settings.include_stop_sequence
        options = await offload(
            lambda: job_options(request.params, _output_cap(model), include_stop_sequence=include)
        )
        if model.info.greedy:
            options.setdefault("temperature", 1.0)  # or SAMPLE would not sample
        options |= {"stream": stream, "traceparent": ctx.traceparent}
        if adapter := adapter_of(request):
            if adapter not in model.info.adapters:
                raise unknown_adapter(request, f"{model.info.name} has no adapter of that name")
            options["adapter_id"] = adapter
        for text in texts:
            await _check_length(model, text, request.params)
        job_requests = [JobRequest(text, cast(SubmitOptions, options)) for text in texts]
        async with self._gateway.run(model, ctx.caller, job_requests) as group:
            yield group


def _texts(inputs: Sequence[pb.GenerationRequest | pb.TokenizeRequest]) -> list[str]:
    if len(inputs) > MAX_INPUTS:
        raise invalid(f"number of requests ({len(inputs)}) must be <= {MAX_INPUTS}")
    return [item.text for item in inputs]


def _output_cap(model: Model) -> int:
    return min(model.info.max_output_tokens or model.info.context_length, 2**32 - 1)


async def _check_length(model: Model, text: str, params: pb.Parameters) -> None:
    """Refuse a long input before any job is queued. Only a text that may not fit is tokenized."""
    context, least = model.info.context_length, params.stopping.min_new_tokens
    kept = params.truncate_input_tokens or 2**32
    size = len(text[:context].encode())
    surely_fits = min(size + _MAX_SPECIAL_TOKENS, kept) + max(least, 1) <= context
    # A huge text is left to a worker, which refuses it early, though without an exact count.
    if not surely_fits and len(text) <= _MAX_CHARS_PER_TOKEN * context:
        tokenizer = await model.tokenizer()
        count = await run_tokenizer(lambda: tokenizer.count(text, kept, add_special_tokens=True))
        check_room(min(count, kept), least, context)


class GenerationResponseBuilder:
    """Builds the `GenerationResponse` messages for one input, from its job's events."""

    def __init__(self, text: str, wanted: pb.ResponseOptions) -> None:
        self._wanted = wanted
        self._echo = text if wanted.input_text else ""
        self._opened = False
        self._received = 0  # tokens
        self._counted = 0  # of those, the ones that a message has counted
        self._text_sent = 0
        self._unsent_text = ""
        self._unsent_tokens: list[TokenDetail] = []

    def whole(self, reply: Reply) -> pb.GenerationResponse:
        """Build the single message that `Generate` returns."""
        response = self._last(reply)
        response.text = self._echo + reply.text
        response.input_token_count = _input_count(reply)
        response.input_tokens.extend(self._input_tokens(reply))
        return response

    def messages(self, event: Delta | Reply) -> Iterator[pb.GenerationResponse]:
        """Yield the messages that `GenerateStream` sends for the job's next event."""
        if not self._opened:
            self._opened = True
            count = _input_count(event)
            yield pb.GenerationResponse(input_token_count=count, seed=event.seed, text=self._echo)
            if self._wanted.input_tokens:
                tokens = self._input_tokens(event)
                yield pb.GenerationResponse(input_token_count=count, input_tokens=tokens)
        if isinstance(event, Reply):
            yield self._last(event)
            return
        self._received += len(event.token_ids)
        self._unsent_text += event.text
        self._unsent_tokens += event.logprobs or []
        # Stay one token behind. TGIS's clients expect the count to rise in the last message too,
        # and a reply may bring no new token.
        if self._received - 1 > self._counted:
            yield self._middle()

    def _middle(self) -> pb.GenerationResponse:
        text, tokens = self._unsent_text, self._unsent_tokens[:-1]
        self._unsent_text, self._unsent_tokens = "", self._unsent_tokens[-1:]
        self._counted = self._received - 1
        self._text_sent += len(text)
        return pb.GenerationResponse(
            generated_token_count=self._counted, text=text, tokens=self._output_tokens(tokens)
        )

    def _last(self, reply: Reply) -> pb.GenerationResponse:
        end = [reply.end_token] if reply.end_token else []
        unsent = self._unsent_tokens if self._received else reply.logprobs or []
        return pb.GenerationResponse(
            generated_token_count=len(reply.token_ids) + len(end),
            text=reply.text[self._text_sent :],
            tokens=self._output_tokens(chain(unsent, end)),
            stop_reason=_STOP_REASONS.get(reply.finish_reason, pb.EOS_TOKEN),
            stop_sequence=reply.stop_sequence,
            seed=reply.seed,
        )

    def _output_tokens(self, tokens: Iterable[TokenDetail]) -> Iterable[pb.TokenInfo]:
        return map(self._info, tokens if self._wanted.generated_tokens else ())

    def _input_tokens(self, event: Delta | Reply) -> Iterable[pb.TokenInfo]:
        return map(self._info, event.prompt_logprobs or ())

    def _info(self, token: TokenDetail) -> pb.TokenInfo:
        top = [
            pb.TokenInfo.TopToken(text=other.token, logprob=self._logprob(other))
            for other in token.top or []
        ]
        rank = token.rank if self._wanted.token_ranks else None
        return pb.TokenInfo(
            text=token.token, logprob=self._logprob(token), rank=rank, top_tokens=top
        )

    def _logprob(self, token: TokenDetail) -> float | None:
        if not self._wanted.token_logprobs:
            return None
        return math.nan if token.logprob is None else token.logprob


def _tokenize_response(
    tokenizer: ModelTokenizer, text: str, wanted: pb.BatchedTokenizeRequest
) -> bytes:
    """Tokenize a text into a serialized `TokenizeResponse`.

    It is serialized in parts: protobuf merges concatenated messages by appending their lists.
    """
    pieces: Iterable[Encoded] = tokenizer.encode(text, add_special_tokens=True)
    if wanted.truncate_input_tokens:
        pieces = _last_tokens(pieces, wanted.truncate_input_tokens)
    parts, count = [], 0
    for ids, offsets in pieces:
        count, part = count + len(ids), pb.TokenizeResponse()
        if wanted.return_tokens:
            # `encoding.tokens` would give an added token with the spaces that it has swallowed.
            part.tokens.extend([tokenizer.vocabulary.id_to_token(token) or "" for token in ids])
        if wanted.return_offsets:
            for first, end in offsets:
                part.offsets.add(start=first, end=end)
        parts.append(part.SerializeToString())
        charge(3 * len(parts[-1]))  # it is copied into the answer, and by gRPC
    return b"".join([pb.TokenizeResponse(token_count=count).SerializeToString(), *parts])


def _last_tokens(pieces: Iterable[Encoded], wanted: int) -> Iterator[Encoded]:
    """Keep the last `wanted` tokens, in arrays: a million tuples would take 100 MB."""
    kept: deque[tuple[array[int], array[int]]] = deque()
    count = 0
    for ids, offsets in pieces:
        kept.append((array("I", ids), array("I", chain.from_iterable(offsets))))
        count += len(ids)
        while count - len(kept[0][0]) >= wanted:
            count -= len(kept.popleft()[0])
    surplus = max(count - wanted, 0)
    for packed_ids, ends in kept:
        spans = list(zip(ends[::2], ends[1::2], strict=True))
        yield Encoded(packed_ids[surplus:].tolist(), spans[surplus:])
        surplus = 0


def _input_count(event: Delta | Reply) -> int:
    return event.usage.prompt_tokens if event.usage else 0


def _serialize_batch(responses: Iterable[bytes]) -> bytes:
    """Join serialized responses into a batched one, whose field 1 repeats them.

    Protobuf would serialize the whole batch in one call that holds the GIL.
    """
    tag = b"\x0a"  # field 1, length-delimited
    return b"".join(part for data in responses for part in (tag, _varint(len(data)), data))


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
