"""One gateway in front of several queues."""

import signal

import pytest

from tests.gateway.tgis import stub
from tests.gateway.web import CHAT, COMPLETIONS, gauges, http, post, refusal, said
from tests.support.flavours import server_program
from tests.support.gateways import Site
from tests.support.server import RedisServer
from tests.support.tiny_models import build_adapter, build_chat_model
from tests.support.topologies import cluster
from tests.support.waiting import wait_for


def served(gateway):
    return [model["id"] for model in http.get(gateway.url + "/v1/models").json().get("data", [])]


def test_requests_go_to_the_queues_that_serve_their_model(site, bare):
    gateway = site.gateway(queue="home", grpc=False)
    queues = {"a": "twin", "b": "twin", "home": "own"}
    workers = {
        q: site.worker(queue=q, served_name=name, family=q, wait=False)
        for q, name in queues.items()
    }
    bare.xadd(f"{site.key_prefix}:{{future}}:commands", {"data": "{}"})
    bare.hset(f"{site.key_prefix}:{{future}}:meta", "layout", "99")
    for worker in workers.values():
        worker.wait_until_ready()
    assert served(gateway) == ["own", "twin"]

    def queue_for(model):
        return post(gateway, COMPLETIONS, model=model, prompt="a", max_tokens=1).json()[
            "system_fingerprint"
        ]

    assert queue_for(None) == queue_for("") == "home"
    assert {queue_for("twin") for _ in range(30)} == {"a", "b"}

    for name in ("a", "home"):
        workers[name].signal(signal.SIGTERM)
        workers[name].wait()
    assert served(gateway) == ["twin"]
    assert {queue_for("twin") for _ in range(10)} == {"b"}
    assert refusal(post(gateway, COMPLETIONS, prompt="a"))[:2] == (503, "unavailable")
    assert post(gateway, COMPLETIONS, model="unknown", prompt="a").status_code == 404
    seen = gauges(gateway)
    assert [seen[f'denoised_gateway_turned_away_total{{queue="{q}"}}'] for q in queues] == [0, 0, 1]


def test_with_several_models_and_no_default_a_request_must_name_one(site):
    gateway = site.gateway()
    first = site.worker(queue="a", served_name="first")
    assert post(gateway, COMPLETIONS, prompt="a").json()["model"] == "first"
    assert http.get(gateway.url + "/tokenizer_info").status_code == 200
    site.worker(queue="b", served_name="second")
    assert served(gateway) == ["first", "second"]

    def assert_refused():
        body = {"prompt": "a", "tokens": [1], "max_tokens": 1}
        paths = ("/generate", "/tokenize", "/detokenize", "/playground/run")
        for answer in (
            *(post(gateway, path, **body) for path in (COMPLETIONS, *paths)),
            post(gateway, "/v1/responses", input="a"),
            post(gateway, CHAT, messages=said("a"), stream=True),
            http.get(gateway.url + "/tokenizer_info"),
        ):
            assert refusal(answer) == (400, "invalid_request", "model")
            assert "first, second" in answer.json()["error"]["message"]
        with stub.Stub(gateway) as tgis:
            for attempt in (lambda: tgis.generate("a"), lambda: tgis.call("Tokenize")):
                assert stub.refusal(attempt)[0] == "INVALID_ARGUMENT"

    assert_refused()
    first.signal(signal.SIGTERM)  # a restart must not hand its callers to the other model
    first.wait()
    assert served(gateway) == ["second"]
    assert_refused()

    # A harness would take the default model's tokens for those of the model under test.
    site.worker(served_name="third")
    assert post(gateway, COMPLETIONS, prompt="a").json()["model"] == "third"
    assert refusal(http.get(gateway.url + "/tokenizer_info")) == (400, "invalid_request", "model")


@pytest.mark.slow
def test_a_new_queue_is_found_among_many_keys(tmp_path):
    with RedisServer() as server, Site(server.url, tmp_path) as site, server.connect() as bare:
        bare.eval("for i = 1, 100000 do redis.call('SET', i, '') end", 0)
        gateway = site.gateway()
        wait_for(lambda: http.get(gateway.url + "/v1/models").status_code == 200)
        site.worker(queue="late")
        wait_for(lambda: served(gateway) == ["scripted"])
        assert post(gateway, COMPLETIONS, prompt="a").json()["model"] == "scripted"


@pytest.mark.slow
def test_an_adapter_is_a_model_of_its_own(site, tmp_path):
    build_adapter(tmp_path)
    gateway = site.gateway()
    site.worker(build_chat_model(tmp_path / "base"), served_name="base", lora=[f"a/b={tmp_path}"])
    assert served(gateway) == ["base", "a/b"]
    assert http.get(gateway.url + "/v1/models/a/b").json()["parent"] == "base"

    def text(**named):
        answer = post(gateway, COMPLETIONS, prompt="The sky", temperature=0, **named).json()
        assert answer["model"] == named.get("model", "base")
        return answer["choices"][0]["text"]

    assert text(model="a/b") == text(adapter_id="a/b") != text()
    both = post(gateway, COMPLETIONS, prompt="a", model="a/b", adapter_id="c")
    assert refusal(both) == (400, "invalid_request", "adapter_id")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_shard_takes_only_its_own_queues_away(tmp_path, stop):
    with cluster(server_program("default")) as servers:
        for node in [*servers.primaries, servers.replica]:
            node.call("CONFIG", "SET", "cluster-require-full-coverage", "no")
        # The first shard has the shared keys too. test_keys.py loses that one.
        live, lost, later = map(servers.queue_on, range(3))
        with Site(servers.url(*servers.primaries), tmp_path) as site:
            old = site.gateway(queue=lost, grpc=False)
            for queue in (lost, live):
                site.worker(queue=queue, served_name=queue)
            wait_for(lambda: served(old) == [lost, live])
            assert post(old, COMPLETIONS, prompt="a").status_code == 200

            servers.primaries[1].signal(stop)
            new = site.gateway(queue=lost, grpc=False)
            site.worker(queue=later, served_name=later)
            for gateway in (old, new):
                wait_for(lambda gateway=gateway: sorted(served(gateway)) == sorted([live, later]))
                for model in (live, later):
                    assert post(gateway, COMPLETIONS, model=model, prompt="a").status_code == 200
                assert http.get(gateway.url + "/health").status_code == 200
                # Not another model, and not a 404, which would tell the caller to give up.
                for answer in (
                    post(gateway, COMPLETIONS, prompt="a"),
                    post(gateway, COMPLETIONS, model=lost, prompt="a"),
                    http.get(f"{gateway.url}/v1/responses/resp_{'0' * 32}_{lost}"),
                ):
                    assert refusal(answer)[:2] == (503, "unavailable")
                seen = gauges(gateway)
                assert seen[f'denoised_queue_workers{{queue="{live}"}}'] == 1
                assert f'denoised_queue_workers{{queue="{lost}"}}' not in seen
                assert seen[f'denoised_gateway_turned_away_total{{queue="{lost}"}}'] == 0
                assert seen["denoised_gateway_server_up"] == 0

            if stop == signal.SIGSTOP:
                servers.primaries[1].signal(signal.SIGCONT)
                wait_for(lambda: served(new)[:1] == [lost])
                wait_for(lambda: gauges(new)["denoised_gateway_server_up"] == 1)
