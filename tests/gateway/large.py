"""Requests at the gateway's limits, for a gateway in front of the parrot."""

import base64
import json
import random
from collections.abc import Callable
from typing import NamedTuple

import grpc

from denoised.gateway.tgis import generation_pb2 as pb
from tests.gateway.tgis.stub import SERVICE
from tests.gateway.web import CHAT, COMPLETIONS, http, said

RESPONSES = "/v1/responses"
SIZE = 8_300_000  # bytes, just under `max_body_bytes`
IMAGE_SIZE = 16_700_000  # just under `max_image_bytes`, and as a file under `max_command_bytes`
LAST = {"truncate_prompt_tokens": 8, "max_tokens": 1}


class Large(NamedTuple):
    route: str  # a path, or a method of TGIS
    body: Callable[[], object]
    status: int | str

    def send(self, gateway, data=None):
        """The answer's status and bytes."""
        data = data or self.data()
        if self.route.startswith("/"):
            answer = http.post(gateway.url + self.route, content=data, timeout=200)
            return answer.status_code, answer.content
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(f"127.0.0.1:{gateway.grpc_port}", options) as channel:
            try:
                return "OK", b"".join(
                    channel.unary_stream(f"/{SERVICE.full_name}/{self.route}")(data)
                )
            except grpc.RpcError as error:
                return error.code().name, error.details().encode()

    def data(self):
        body = self.body()
        if isinstance(body, dict):
            return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        return body if isinstance(body, bytes) else body.SerializeToString()


def prose(size, words="Why is the sky blue? "):
    return words * (size // len(words.encode()))


def _turns(count, size):
    text = prose(size // count - 40)
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(count)]


def _keys(count, value=1):
    return {f"k{n}": value for n in range(count)}


def _tools(count, properties):
    schema = {"type": "object", "properties": _keys(properties, True)}
    functions = [{"name": f"f{n}", "parameters": schema} for n in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def _one_turn(count):
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    return [call, *[{"role": "assistant", "content": prose(SIZE // count - 40)}] * count]


def _generate(texts, **params):
    return pb.BatchedGenerationRequest(requests=[{"text": text} for text in texts], params=params)


def _tokenize(texts, **wanted):
    return pb.BatchedTokenizeRequest(requests=[{"text": text} for text in texts], **wanted)


def _raw(before, repeated, after):
    return before + repeated * (SIZE // len(repeated)) + after


_REFUSED = "INVALID_ARGUMENT"

BODIES = {
    "one text": Large(COMPLETIONS, lambda: {"prompt": prose(SIZE)}, 400),
    "one text of emoji": Large("/generate", lambda: {"prompt": prose(SIZE, "😀")}, 400),
    "one text of escapes": Large(CHAT, lambda: {"messages": said('"\n' * (SIZE // 4))}, 400),
    "one text, four times": Large(COMPLETIONS, lambda: {"prompt": prose(SIZE), "n": 4}, 400),
    "half a surrogate pair": Large(CHAT, lambda: _raw(b'{"a":"', b"\\n", b'\\ud83d"}'), 400),
    "one key": Large(COMPLETIONS, lambda: {"prompt": "a", "k" * SIZE: 1}, 200),
    "299,000 ids": Large(COMPLETIONS, lambda: {"prompt": [300] * 299_000, **LAST}, 200),
    "4 million ids": Large(COMPLETIONS, lambda: _raw(b'{"prompt":[', b"1,", b"1]}"), 400),
    "huge numbers": Large(CHAT, lambda: _raw(b'{"a":[', b"9" * 4000 + b",", b"1]}"), 400),
    "2 million objects": Large(CHAT, lambda: _raw(b'{"messages":[', b"{},", b"{}]}"), 400),
    "15,000 messages": Large(CHAT, lambda: {"messages": _turns(15_001, SIZE)}, 400),
    "149,000 keys": Large(COMPLETIONS, lambda: {"prompt": "a", **_keys(149_000)}, 400),
    "32,000 unknown keys": Large(COMPLETIONS, lambda: {"prompt": "a", **_keys(32_000)}, 200),
    "32,000 unknown keys of a constraint": Large(
        COMPLETIONS, lambda: {"prompt": "a", "structured_outputs": _keys(32_000)}, 400
    ),
    "32,000 unknown keys of a penalty": Large(
        COMPLETIONS, lambda: {"prompt": "a", "length_penalty": _keys(32_000)}, 400
    ),
    "32,000 biases": Large(
        COMPLETIONS, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(32_000), 0.1)}, 400
    ),
    "tools with 128,000 properties": Large(
        CHAT, lambda: {"messages": said("a"), "tools": _tools(4, 32_000)}, 400
    ),
    "a schema with 299,000 fractions": Large(
        COMPLETIONS,
        lambda: {"prompt": prose(99_000), "json_schema": {"enum": [n / 7 for n in range(299_000)]}},
        400,
    ),
    "32,000 keys of metadata": Large(
        RESPONSES, lambda: {"input": "a", "metadata": _keys(32_000)}, 400
    ),
    "a response to 15,000 messages": Large(
        RESPONSES, lambda: {"input": _turns(15_001, SIZE), "truncation": "auto"}, 200
    ),
    "a turn of 15,000 items": Large(RESPONSES, lambda: {"input": _one_turn(15_000)}, 400),
    "instructions that a stream repeats": Large(
        RESPONSES,
        lambda: {
            "input": "a",
            "instructions": prose(SIZE, "é"),
            "background": True,
            "stream": True,
        },
        200,
    ),
    "the playground": Large(
        "/playground/run", lambda: {"prompt": prose(SIZE), "max_tokens": 1}, 400
    ),
    "ids to /detokenize": Large("/detokenize", lambda: {"tokens": [300] * 299_000}, 200),
    "a tool to /tokenize": Large(
        "/tokenize", lambda: {"messages": said("a"), "tools": _tools(1, 32_000)}, 200
    ),
    "TGIS, one text": Large("Generate", lambda: _generate([prose(SIZE)]), _REFUSED),
    "TGIS, 1,024 texts": Large(
        "Generate", lambda: _generate([prose(8000)] * 1024, truncate_input_tokens=4), "OK"
    ),
    "TGIS, 4 million texts": Large("Generate", lambda: _raw(b"", b"\x1a\x00", b""), _REFUSED),
    "TGIS, 299,000 choices": Large(
        "Generate",
        lambda: _generate(["a"], decoding={"choice": {"choices": ["a" * 20] * 299_000}}),
        "INVALID_ARGUMENT",
    ),
}


def _photo(size=IMAGE_SIZE):
    """The parrot refuses it unread, after the gateway has done all its work."""
    return f"data:image/jpeg;base64,{base64.b64encode(random.Random(0).randbytes(size)).decode()}"


def _chat(*urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": said(parts), **fields}


def _input(url):
    return {"input": said([{"type": "input_image", "image_url": url}])}


IMAGES = {
    "one photo": Large(CHAT, lambda: _chat(_photo()), 400),
    "32 photos": Large(CHAT, lambda: _chat(*[_photo(IMAGE_SIZE // 32)] * 32), 400),
    "one photo, four times": Large(CHAT, lambda: _chat(_photo(6_000_000), n=4), 400),
    "a photo too large, twice": Large(CHAT, lambda: _chat(_photo(18_000_000), n=2), 400),
    "a photo with escaped slashes": Large(
        CHAT, lambda: json.dumps(_chat(_photo())).replace("/", "\\/").encode(), 400
    ),
    "a URL of line ends": Large(CHAT, lambda: _chat("data:;base64," + "\n" * 12_000_000), 400),
    "a photo and a text": Large(
        CHAT,
        lambda: {"messages": [*_chat(_photo(8_000_000))["messages"], *said(prose(SIZE, "é"))]},
        400,
    ),
    "a stored response to a photo": Large(
        RESPONSES, lambda: _input(_photo()) | {"background": True}, 200
    ),
    "a text in the room for images": Large(CHAT, lambda: {"messages": said(prose(3 * SIZE))}, 413),
}

_SCORED = {"prompt": [300] * 8000, "max_tokens": 1, "echo": True, "logprobs": 20}
_ECHOED = "z" * 4000  # the parrot says it back
_DETAILS = {"input_tokens": True, "token_logprobs": True, "top_n_tokens": 10}

ANSWERS = {
    "168,000 scores of a prompt": Large(COMPLETIONS, lambda: _SCORED, 200),
    "the same, streamed": Large(COMPLETIONS, lambda: _SCORED | {"stream": True}, 200),
    "168,000 scores of a chat": Large(
        CHAT,
        lambda: {"messages": said(_ECHOED), "logprobs": True, "top_logprobs": 20, "n": 2},
        200,
    ),
    "84,000 scores of a streamed response": Large(
        RESPONSES, lambda: {"input": _ECHOED, "top_logprobs": 20, "stream": True}, 200
    ),
    "TGIS, 88,000 scores": Large(
        "Generate", lambda: _generate(["z" * 8000], response=_DETAILS), "OK"
    ),
}

TEXTS = {
    "a text": Large("/tokenize", lambda: {"prompt": prose(2_000_000)}, 200),
    "one word, with spellings": Large(
        "/tokenize", lambda: {"prompt": "z" * 2_000_000, "return_token_strs": True}, 200
    ),
    "a message": Large("/tokenize", lambda: {"messages": said(prose(2_000_000))}, 200),
    "15,000 messages": Large("/tokenize", lambda: {"messages": _turns(15_001, 2_000_000)}, 200),
    "TGIS, with offsets": Large(
        "Tokenize",
        lambda: _tokenize([prose(2_000_000)], return_tokens=True, return_offsets=True),
        "OK",
    ),
}
