"""Tenants' keys and limits, set by the real commands while real gateways run."""

import json
import signal

import grpc
import openai
import pytest

from denoised.store.keys import Keys
from tests.gateway.batches.sdk import ended, errors, line, start
from tests.gateway.responses.sdk import connect
from tests.gateway.tgis import stub
from tests.gateway.web import CHAT, COMPLETIONS, http, post, refusal, said
from tests.support.flavours import server_program
from tests.support.gateways import Site
from tests.support.server import RedisServer
from tests.support.tenants import Operator, bearer
from tests.support.topologies import cluster
from tests.support.waiting import wait_for

API_KEY = "sk-first-0123456789"
API_KEY_OWNER = "ce814142014a892cc57cccf3dec1f23b"  # what the first release stored for it
RESPONSES = "/v1/responses"
JOBS = {
    CHAT: {"messages": said("a")},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    "/generate": {"prompt": "a"},
}
# Every way to start a job over HTTP.
REQUESTS = [
    *((path, body | {"stream": stream}) for path, body in JOBS.items() for stream in (False, True)),
    (RESPONSES, {"input": "a", "background": True}),
    ("/playground/run", {"prompt": "a", "max_tokens": 4}),
]


@pytest.fixture(scope="module")
def place(redis_url, tmp_path_factory):
    with Site(redis_url, tmp_path_factory.mktemp("keys")) as site:
        yield site


@pytest.fixture(scope="module")
def keyed(place):
    process = place.gateway(api_key=[API_KEY], log_level="debug")
    place.worker(lora=["tuned=a", "private=b"])
    return process


@pytest.fixture
def operator(place, tmp_path):
    return Operator.of(place, tmp_path)


@pytest.fixture
def tenant(queue):
    return queue


def status(gateway, key=None, path="/v1/models"):
    return http.get(gateway.url + path, headers=key and bearer(key)).status_code


def generate(gateway, key, **fields):
    with stub.Stub(gateway) as tgis:
        metadata = [*bearer(key).items()]
        return tgis.call("Generate", requests=[{"text": "a"}], metadata=metadata, **fields)


def test_a_key_opens_every_api_at_once_until_it_is_revoked(keyed, operator, tenant, place, bare):
    key, other = operator.key(tenant), operator.key(tenant)
    for path, body in REQUESTS:
        assert post(keyed, path, bearer(key), **body).status_code == 200, path
    assert generate(keyed, key).responses[0].text
    first, second = operator.listed("keys", tenant)
    assert first["id"] in operator.output("keys", "list")
    assert {one["tenant"] for one in keyed.logged("request") if one["caller"] == first["id"]} == {
        tenant
    }
    stored = repr(bare.hgetall(Keys(place.key_prefix, "").shared.api_keys))
    assert first["id"] in stored and key[4:] not in stored + keyed.output
    assert status(keyed, key[:-1] + "01"[key.endswith("0")]) == 401

    operator.output("keys", "revoke", first["id"])
    assert (status(keyed, key), status(keyed, other)) == (401, 200)
    assert stub.refusal(lambda: generate(keyed, key))[0] == "UNAUTHENTICATED"
    assert second["id"] in operator.run("keys", "revoke", other).stderr
    assert (status(keyed, other), operator.listed("keys", tenant)) == (401, [])


def test_a_bad_argument_changes_nothing_and_is_not_echoed(keyed, operator, tenant):
    key = operator.key(tenant)
    for given in ("key-00000000", "required", API_KEY, key[:-1]):
        done = operator.run("keys", "revoke", given)
        assert done.returncode == 1 and "no such key" in done.stderr and given not in done.stderr
    done = operator.run("keys", "create", "two words")
    assert (done.returncode, done.stdout) == (2, "") and "TENANT should be" in done.stderr
    assert status(keyed, key) == 200


def test_a_response_belongs_to_the_tenant_and_outlives_its_key(keyed, operator, tenant):
    old, new, strangers = operator.key(tenant), operator.key(tenant), operator.key("stranger")
    made = post(keyed, RESPONSES, bearer(old), input="a").json()["id"]
    operator.output("keys", "revoke", old)
    with connect(keyed, new) as sdk:
        assert sdk.responses.retrieve(made).output_text
        assert sdk.responses.create(input="b", previous_response_id=made).output_text
    for key in (strangers, API_KEY):
        with connect(keyed, key) as sdk:
            for attempt in (sdk.responses.retrieve, sdk.responses.cancel, sdk.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    attempt(made)


def test_an_api_key_is_a_tenant_whose_old_responses_open(keyed, operator, place, bare):
    made = post(keyed, RESPONSES, bearer(API_KEY), input="a").json()["id"]
    record = bare.hget(f"{place.key_prefix}:{{default}}:response:{made[:37]}", "record")
    assert json.loads(record)["owner"] == API_KEY_OWNER
    path = f"{RESPONSES}/{made}"
    assert status(keyed, operator.key(f"key-{API_KEY_OWNER[:8]}"), path) == 200
    for lookalike in (API_KEY_OWNER, "default"):
        assert status(keyed, operator.key(lookalike), path) == 404


def test_only_an_api_key_sees_the_fleet(keyed, operator):
    for key in (operator.key("default"), operator.key(f"key-{API_KEY_OWNER[:8]}")):
        for path in ("/metrics", "/playground/fleet"):
            assert (status(keyed, key, path), status(keyed, API_KEY, path)) == (403, 200)
        shown = http.get(f"{keyed.url}/playground/models", headers=bearer(key)).json()
        assert list(shown) == ["models"]


def test_the_longest_tenant_may_name_the_longest_user(keyed, operator):
    key = operator.key("t" * 200)
    assert post(keyed, COMPLETIONS, bearer(key), prompt="a", user="u" * 1000).status_code == 200


def test_a_model_that_is_not_listed_is_refused_and_hidden(keyed, operator, tenant):
    headers = bearer(key := operator.key(tenant))
    assert post(keyed, COMPLETIONS, headers, prompt="a").status_code == 200
    operator.output("tenants", "set", tenant, "--models", "tuned,absent")
    tokens = [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]
    for path, body in REQUESTS + tokens:
        for model in ("", "scripted", "private", "unknown"):
            answer = post(keyed, path, headers, model=model, **body)
            assert refusal(answer) == (403, "forbidden", "model"), (path, model)
        assert post(keyed, path, headers, model="tuned", **body).status_code == 200
    assert {status(keyed, key, path) for path in ("/v1/models/private", "/tokenizer_info")} == {403}
    assert stub.refusal(lambda: generate(keyed, key))[0] == "PERMISSION_DENIED"
    with connect(keyed, key) as sdk:
        assert [model.id for model in sdk.models.list()] == ["tuned"]
    absent = post(keyed, COMPLETIONS, headers, model="absent", prompt="a")
    assert absent.status_code == 404 and "private" not in absent.text

    operator.output("tenants", "set", tenant, "--models", "scripted")
    assert post(keyed, COMPLETIONS, headers, prompt="a").status_code == 200
    assert post(keyed, COMPLETIONS, headers, prompt="a", adapter_id="private").status_code == 403
    assert (
        stub.refusal(lambda: generate(keyed, key, adapter_id="private"))[0] == "PERMISSION_DENIED"
    )
    asked = {"base": {}, "by model": {"model": "private"}, "by id": {"adapter_id": "private"}}
    content = "".join(line(name, prompt="a", **fields) for name, fields in asked.items())
    with connect(keyed, key) as sdk:
        refused = errors(sdk, ended(sdk, start(sdk, content)))
    assert refused == [("by model", "forbidden"), ("by id", "forbidden")]


def test_a_priority_over_the_limit_is_refused(keyed, operator, tenant):
    headers = bearer(operator.key(tenant))

    def statuses():
        hints = ({"agent_hints": {"priority": priority}} for priority in (-1, 0, 1))
        return [post(keyed, COMPLETIONS, headers, prompt="a", nvext=n).status_code for n in hints]

    assert statuses() == [200, 200, 200]
    operator.output("tenants", "set", tenant, "--max-priority", "0")
    assert statuses() == [200, 200, 403]
    operator.output("tenants", "set", tenant, "--max-priority", "-1")
    assert statuses() == [200, 403, 403]


def test_a_request_that_names_no_priority_runs_at_a_limit_below_zero(
    keyed, operator, tenant, place
):
    headers = bearer(key := operator.key(tenant))
    for limit, lane, tier in (("1", "normal", "default"), ("-1", "low", "flex")):
        operator.output("tenants", "set", tenant, "--max-priority", limit)
        for path, body in REQUESTS:
            assert post(keyed, path, headers, **body).status_code == 200, path
        assert generate(keyed, key).responses[0].text
        for path in (CHAT, COMPLETIONS, RESPONSES):
            answer = post(keyed, path, headers, **JOBS[path], service_tier="auto")
            assert answer.json()["service_tier"] == tier
        for asked in ({}, {"service_tier": "auto"}):
            made = post(keyed, RESPONSES, headers, input="a", **asked).json()["id"]
            assert place.client().job(made[:37]).info().lane == lane
    assert post(keyed, RESPONSES, headers, input="a", service_tier="default").status_code == 403


def test_a_full_tenant_is_refused_before_its_request_is_accepted(keyed, operator, tenant, place):
    headers = bearer(key := operator.key(tenant))
    operator.output("tenants", "set", tenant, "--max-running", "0", "--max-waiting", "2")

    def queue_one(user):
        return post(keyed, RESPONSES, headers, input="a", background=True, user=user)

    assert queue_one("ann").status_code == 200
    pair = post(keyed, COMPLETIONS, headers, prompt="a", n=2)
    assert refusal(pair)[:2] == (429, "overloaded")
    assert place.client().job(f"{pair.headers['x-request-id']}-0").info().state == "unknown"
    assert post(keyed, COMPLETIONS, headers, prompt="a", n=3).status_code == 400  # it never fits
    last = queue_one("bob").json()
    for path, body in REQUESTS:
        answer = post(keyed, path, headers, **body)
        assert answer.status_code == 429 and int(answer.headers["retry-after"]) >= 1, path
        assert "max_waiting" in answer.text
    with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*max_waiting") as caught:
        generate(keyed, key)
    assert int(dict(caught.value.trailing_metadata())["retry-after"]) >= 1
    assert post(keyed, COMPLETIONS, bearer(API_KEY), prompt="a").status_code == 200

    operator.output("tenants", "set", tenant, "--max-running", "1")
    with connect(keyed, key) as sdk:
        wait_for(lambda: sdk.responses.retrieve(last["id"]).usage)


def test_spent_tokens_say_how_long_to_wait(keyed, operator, tenant):
    headers = bearer(operator.key(tenant))
    operator.output("tenants", "set", tenant, "--tokens-per-minute", "60")
    # Its first job spends the minute's tokens, and the request is still served whole.
    assert post(keyed, COMPLETIONS, headers, prompt="a", max_tokens=100, n=3).status_code == 200
    answer = post(keyed, COMPLETIONS, headers, prompt="a", user="another")
    assert answer.status_code == 429 and "tokens_per_minute" in answer.text
    assert 30 < int(answer.headers["retry-after"]) <= 303


def test_the_first_key_closes_a_gateway_for_good(tmp_path):
    with RedisServer() as server, Site(server.url, tmp_path) as site:
        operator, gateway = Operator.of(site, tmp_path), site.gateway()
        assert status(gateway) == 200
        assert '"security"' not in http.get(f"{gateway.url}/openapi.json").text
        key = operator.key("acme")
        assert (status(gateway), status(gateway, key)) == (401, 200)
        assert '"security"' in http.get(f"{gateway.url}/openapi.json").text
        operator.output("keys", "revoke", key)
        elsewhere = site.gateway(data_dir=tmp_path / "elsewhere", grpc=False)
        assert {status(each, given) for each in (gateway, elsewhere) for given in (None, key)} == {
            401
        }
        assert stub.refusal(lambda: generate(gateway, "any"))[0] == "UNAUTHENTICATED"

        server.call("FLUSHALL")
        restarted = site.gateway(grpc=False)
        assert (status(restarted), status(gateway)) == (401, 401)
        key = operator.key("acme")
        server.kill()
        assert (status(gateway), status(gateway, key)) == (401, 503)


@pytest.mark.slow
def test_a_gateway_that_has_not_read_redis_serves_nobody(tmp_path):
    with RedisServer("--appendonly", "yes") as server, Site(server.url, tmp_path) as site:
        key = Operator.of(site, tmp_path).key("acme")
        server.kill()
        gateway = site.gateway(grpc=False)
        assert {status(gateway, path=path) for path in ("/metrics", "/playground/fleet")} == {503}
        server.start()
        assert status(gateway) == 401
        wait_for(lambda: status(gateway, key) == 200)


def test_a_stored_key_is_enough_to_listen_off_loopback(site, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("denoised.cli.gateway._run", started.append)
    operator = Operator.of(site, tmp_path)
    assert operator.run("gateway", "--host", "0.0.0.0").returncode == 2
    operator.key("acme")
    assert operator.run("gateway", "--host", "0.0.0.0").returncode == 0 and started


@pytest.mark.slow
def test_in_a_cluster_only_tenants_keys_need_the_shared_shard(tmp_path):
    with cluster(server_program("default")) as servers:
        for node in [*servers.primaries, servers.replica]:
            node.call("CONFIG", "SET", "cluster-require-full-coverage", "no")
        with Site(servers.url(*servers.primaries), tmp_path) as site:
            gateway = site.gateway(queue=(queue := servers.queue_on(1)), api_key=[API_KEY])
            site.worker(queue=queue)
            keys = Operator.of(site, tmp_path).key("acme"), API_KEY

            def statuses():
                return [post(gateway, COMPLETIONS, bearer(k), prompt="a").status_code for k in keys]

            assert statuses() == [200, 200]
            servers.primaries[0].signal(signal.SIGKILL)  # it has the shared slot
            assert statuses() == [503, 200]
