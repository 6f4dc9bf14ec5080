"""Keys, TLS, limits, health, and callers or workers that go away."""

import signal
import socket
from contextlib import AsyncExitStack

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError
from denoised.gateway.settings import GatewaySettings
from denoised.gateway.tgis import generation_pb2 as pb
from denoised.gateway.tgis.server import Health
from denoised.gateway.tgis.service import Service
from denoised.gateway.web.request import RequestContext
from tests.gateway.tgis.stub import Stub, joined, refusal
from tests.support.checks import wait_until_erased
from tests.support.scripted import STALL_AFTER, letters
from tests.support.tiny_models import build_adapter, build_chat_model
from tests.support.waiting import wait_for


def open_jobs(client, count):
    """Wait until the queue has this many, and give them."""
    return wait_for(lambda: len(jobs := list(client.jobs())) == count and [jobs])[0]


def test_a_cancel_or_a_deadline_aborts_the_jobs(tgis, shared_site):
    client, batch = shared_site.client(), {"requests": [{"text": "wait"}] * 2}
    open_jobs(client, 0)
    calls = [tgis.stream("wait"), tgis.method("Generate").future(batch)]
    jobs = open_jobs(client, 3)
    for call in calls:
        call.cancel()
    late = tgis.method("Generate").future(batch, timeout=1)
    assert late.code().name == "DEADLINE_EXCEEDED"
    open_jobs(client, 0)
    wait_until_erased(*(client.job(job.id) for job in jobs))


def test_a_job_that_an_operator_aborts_fails_its_call(tgis, shared_site):
    client = shared_site.client()
    open_jobs(client, 0)
    stream = tgis.stream("wait")
    for _ in range(STALL_AFTER):
        next(stream)
    client.job(open_jobs(client, 1)[0].id).abort()
    assert refusal(lambda: list(stream))[0] == "ABORTED"
    whole = tgis.method("Generate").future({"requests": [{"text": "wait"}]})
    client.job(open_jobs(client, 1)[0].id).abort()
    assert whole.code().name == "ABORTED"


def test_reflection_describes_the_service(tgis):
    database = ProtoReflectionDescriptorDatabase(tgis.channel)
    assert {"fmaas.GenerationService", "grpc.health.v1.Health"} <= set(database.get_services())
    described = database.FindFileContainingSymbol("fmaas.GenerationService")
    methods = [method.name for method in described.service[0].method]
    assert methods == ["Generate", "GenerateStream", "Tokenize", "ModelInfo"]


def test_keys_tls_and_limits(site, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    limits = {"max_body_bytes": 1000, "max_requests": 1, "include_stop_sequence": False}
    gateway = site.gateway(api_key=["sesame"], tls_cert=cert, tls_key=key, **limits)
    site.worker(max_output_tokens=12)
    good = [("authorization", "Bearer sesame"), ("x-correlation-id", "order-7")]

    with Stub(gateway) as plain:
        assert refusal(lambda: plain.call("ModelInfo", metadata=good))[0] == "UNAVAILABLE"
    with Stub(gateway, grpc.ssl_channel_credentials(authority.cert_pem.bytes())) as tgis:
        for bad in (None, [("authorization", "Bearer wrong")], [("authorization", "sesame")]):
            for name in ("Generate", "Tokenize", "ModelInfo"):
                assert (
                    refusal(lambda n=name, m=bad: tgis.call(n, metadata=m))[0] == "UNAUTHENTICATED"
                )
            assert tgis.call("GenerateStream", metadata=bad).code().name == "UNAUTHENTICATED"
        health = HealthStub(tgis.channel).Check(HealthCheckRequest())
        assert health.status == HealthCheckResponse.SERVING

        def generate(text, **stopping):
            fields = {"requests": [{"text": text}], "params": {"stopping": stopping}}
            return tgis.call("Generate", metadata=good, **fields).responses[0]

        assert tgis.call("ModelInfo", metadata=good).max_new_tokens == 12
        assert generate("hi").text == letters(12)
        for name in ("Tokenize", "ModelInfo"):  # though only one model is served
            other = {"model_id": "flan-t5", "metadata": good}
            assert refusal(lambda n=name, o=other: tgis.call(n, **o))[0] == "NOT_FOUND"
        other |= {"requests": [{"text": "hi"}]}
        assert refusal(lambda: tgis.call("Generate", **other))[0] == "NOT_FOUND"
        assert generate("hi", stop_sequences=["c"]).text == "ab"
        assert (
            refusal(lambda: generate("hi", max_new_tokens=13))[1] == "max_new_tokens must be <= 12"
        )
        assert refusal(lambda: generate("a" * 1000))[0] == "RESOURCE_EXHAUSTED"
        held = tgis.call("GenerateStream", request={"text": "wait"}, metadata=good)
        next(held)
        assert refusal(lambda: generate("hi")) == ("RESOURCE_EXHAUSTED", "Model is overloaded")

    assert "order-7" in [line.get("correlation_id") for line in gateway.logged("request")]
    assert "sesame" not in gateway.output


@pytest.mark.slow
def test_health_follows_the_workers_and_a_death_is_only_a_pause(site):
    gateway = site.gateway()
    with Stub(gateway) as tgis:
        health = HealthStub(tgis.channel)
        watch = health.Watch(HealthCheckRequest(service="fmaas.GenerationService"), timeout=120)
        assert (nobody := next(watch)).status == HealthCheckResponse.NOT_SERVING
        assert refusal(lambda: health.Check(HealthCheckRequest(service="other")))[0] == "NOT_FOUND"
        assert refusal(lambda: tgis.generate("hi"))[0] == "UNAVAILABLE"
        listed = health.List(HealthListRequest()).statuses
        assert dict(listed) == dict.fromkeys(("", "fmaas.GenerationService"), nobody)

        first = site.worker(lease_s=2)
        assert next(watch).status == HealthCheckResponse.SERVING
        stream = tgis.stream("wait", stopping={"max_new_tokens": 30})
        seen = [next(stream), next(stream)]
        site.worker(revision="go", lease_s=2)
        first.kill()
        assert joined([*seen, *stream]).text == letters(30)

        # A drain finishes the open calls, and is not held up by the watch.
        stream = tgis.stream("slow", stopping={"max_new_tokens": 100})
        seen = [next(stream)]
        gateway.process.send_signal(signal.SIGTERM)
        assert joined([*seen, *stream]).text == letters(100)
        assert list(watch)[-1].status == HealthCheckResponse.NOT_SERVING
        assert gateway.process.wait(20) == 0


@pytest.mark.slow
async def test_a_new_model_is_found_at_once_and_health_takes_any_model(site):
    worker = site.worker()
    gateway = Gateway(GatewaySettings(redis_url=site.redis_url, key_prefix=site.key_prefix))
    directory, service = gateway.registry, Service(gateway)  # not entered: it reads on demand

    async def cap(name):
        answers = service.model_info(pb.ModelInfoRequest(model_id=name), RequestContext())
        (data,) = [data async for data in answers]
        return pb.ModelInfoResponse.FromString(data).max_new_tokens

    async with AsyncExitStack() as stack:
        stack.push_async_exit(gateway)
        assert await cap("") == 4096
        site.worker(queue="b", served_name="new", max_output_tokens=2)
        assert await cap("new") == 2  # at once, and not from the default
        with pytest.raises(GatewayError, match="no model 'old'"):
            await cap("old")

        worker.signal(signal.SIGTERM)
        worker.wait()
        await directory.refresh()
        assert [model.name for model in directory.models()] == ["new"]
        health = await Health(gateway).Check(HealthCheckRequest(), None)
        assert health.status == HealthCheckResponse.SERVING


@pytest.mark.slow
def test_a_full_queue_and_a_drain_that_runs_out(site):
    gateway = site.gateway(drain_s=0)
    site.worker(max_batch=1, max_waiting=1)
    client = site.client()
    with Stub(gateway) as tgis:
        held = tgis.stream("wait")
        next(held)
        client.submit("hi")
        assert refusal(lambda: tgis.generate("hi")) == ("RESOURCE_EXHAUSTED", "Server too busy")
        assert gateway.stop() == 0
        assert refusal(lambda: list(held)) == ("UNAVAILABLE", "The gateway is stopping. Try again.")
    open_jobs(client, 0)


@pytest.mark.slow
def test_a_port_that_is_taken_is_not_shared(site):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        gateway = site.gateway(grpc_port=taken.getsockname()[1])
        assert gateway.process.wait(60) != 0
    assert "--grpc-port" in gateway.output and "Traceback" not in gateway.output


@pytest.mark.slow
def test_an_adapter_by_any_of_its_three_fields(site, tmp_path):
    folder = build_adapter(tmp_path / "lora")
    gateway = site.gateway()
    site.worker(build_chat_model(tmp_path / "base"), lora=[f"team/a={folder}"])

    options = {"temperature": 0, "max_tokens": 20, "skip_special_tokens": True}
    expected = site.client().submit("The sky", adapter_id="team/a", **options).result(60).text
    with Stub(gateway) as tgis:
        assert tgis.generate("The sky").text != expected
        for field in ("adapter_id", "prefix_id", "model_id"):
            answer = tgis.call("Generate", requests=[{"text": "The sky"}], **{field: "team/a"})
            assert answer.responses[0].text == expected


@pytest.mark.slow
def test_a_caller_that_does_not_read_holds_up_nobody_and_is_cut_off(site):
    gateway, client = site.gateway(max_request_s=3), site.client()
    site.worker()
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 100)]
    with Stub(gateway, options=narrow) as deaf, Stub(gateway) as other:
        stream = deaf.stream("slow", stopping={"max_new_tokens": 4000})
        (job,) = open_jobs(client, 1)
        assert other.generate("hi").text == letters(20)
        wait_until_erased(client.job(job.id))
        late = "The request took 3 s, the limit (max_request_s)."
        assert refusal(lambda: list(stream)) == ("DEADLINE_EXCEEDED", late)
