"""One gateway in front of several queues."""

import signal

import pytest

from tests.gateway.web import COMPLETIONS, http, post, refusal
from tests.support.gateways import Site
from tests.support.server import RedisServer
from tests.support.waiting import wait_for


def served(gateway):
    return [model["id"] for model in http.get(gateway.url + "/v1/models").json()["data"]]


def test_requests_go_to_the_queues_that_serve_their_model(site, bare):
    gateway = site.gateway(queue="home")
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


@pytest.mark.slow
def test_a_new_queue_is_found_among_many_keys(tmp_path):
    with RedisServer() as server, Site(server.url, tmp_path) as site, server.connect() as bare:
        bare.eval("for i = 1, 100000 do redis.call('SET', i, '') end", 0)
        gateway = site.gateway()
        wait_for(lambda: http.get(gateway.url + "/v1/models").status_code == 200)
        site.worker(queue="late")
        wait_for(lambda: served(gateway) == ["scripted"])
        assert post(gateway, COMPLETIONS, prompt="a").json()["model"] == "scripted"
