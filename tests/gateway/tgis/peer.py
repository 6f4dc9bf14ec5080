"""A TGIS client on another project's compiled stubs. It runs alone: ours would collide with them.

`peer.py FOLDER` prints their descriptor in hex. `peer.py FOLDER ADDRESS` makes the calls that are
on its standard input, each a method's name and a request, and prints the answers.
"""

import json
import sys
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

folder, *address = sys.argv[1:]
sys.path[0] = folder
pb = __import__("generation_pb2")
SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"]


def stub_on(channel):
    # One project's stub imports the messages by their full name, which would import all of it.
    sys.modules.setdefault("vllm_tgis_adapter.grpc.pb", type(sys)("pb")).generation_pb2 = pb
    return __import__("generation_pb2_grpc").GenerationServiceStub(channel)


def answer(stub, name, fields):
    method = SERVICE.methods_by_name[name]
    try:
        given = getattr(stub, name)(ParseDict(fields, GetMessageClass(method.input_type)()), 60)
        messages = list(given) if method.server_streaming else [given]
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
    return [MessageToDict(message, preserving_proto_field_name=True) for message in messages]


if address:
    assert Path(pb.__file__).parent == Path(folder)
    with grpc.insecure_channel(address[0], [("grpc.enable_http_proxy", 0)]) as channel:
        stub = stub_on(channel)
        print(json.dumps([answer(stub, *call) for call in json.load(sys.stdin)]))
else:
    print(pb.DESCRIPTOR.serialized_pb.hex())
