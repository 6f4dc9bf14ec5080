"""A client on our own messages, which are given as dicts."""

import grpc
from google.protobuf.message_factory import GetMessageClass

from denoised.gateway.tgis import generation_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"]


class Stub:
    def __init__(self, gateway, credentials=None, options=()):
        address = f"127.0.0.1:{gateway.grpc_port}"
        options = [("grpc.enable_http_proxy", 0), *options]
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def method(self, name):
        method = SERVICE.methods_by_name[name]
        asked, answer = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{SERVICE.full_name}/{name}"
        return kind(path, lambda fields: asked(**fields).SerializeToString(), answer.FromString)

    def call(self, name, *, metadata=None, **fields):
        return self.method(name)(fields, metadata=metadata, timeout=60)

    def batch(self, texts, model="", **params):
        requests = [{"text": text} for text in texts]
        return self.call("Generate", model_id=model, requests=requests, params=params).responses

    def generate(self, text, model="", **params):
        return self.batch([text], model, **params)[0]

    def stream(self, text, model="", **params):
        return self.call("GenerateStream", model_id=model, request={"text": text}, params=params)


def refusal(attempt):
    """The name of the status that the attempt fails with, and its message."""
    try:
        attempt()
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("The call succeeded.")


def joined(messages, *, input_tokens=False):
    """Check the order of a stream, and add it up to what `Generate` would answer."""
    first, *rest = messages
    second = [rest.pop(0)] if input_tokens else []
    *middle, last = rest
    assert "input_token_count" in _filled(first) <= {"input_token_count", "seed", "text"}
    for message in second:
        assert _filled(message) == {"input_token_count", "input_tokens"}
    for message in middle:
        assert _filled(message) <= {"text", "tokens", "generated_token_count"}
    assert "stop_reason" in _filled(last)
    assert not _filled(last) & {"input_token_count", "input_tokens"}
    assert first.seed == last.seed
    counts = [0, *(message.generated_token_count for message in rest)]
    assert counts == sorted(set(counts))

    whole = pb.GenerationResponse()
    for message in [first, *second, *rest]:
        text = whole.text + message.text
        whole.MergeFrom(message)
        whole.text = text
        assert len(whole.tokens) in (0, whole.generated_token_count)
    return whole


def _filled(message):
    return {field.name for field, _ in message.ListFields()}
