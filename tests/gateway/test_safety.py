"""Keys, TLS, origins and limits, and what the command does by default."""

import socket
import ssl
import sys
from pathlib import Path

import httpx2 as httpx
import psutil
import pytest
import trustme

from tests.gateway.web import CHAT, COMPLETIONS, http, post, refusal, said
from tests.support.waiting import wait_for

KEYS = ["sk-first-0123456789", "sk-second-0123456789"]
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
LIMIT = 2000


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(shared_site, gateway, tmp_path_factory):
    """A gateway with keys, TLS and CORS on the shared workers, and a client that trusts it."""
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    process = shared_site.gateway(
        api_key=KEYS,
        tls_cert=folder / "cert.pem",
        tls_key=folder / "key.pem",
        cors_origin=[FRIEND],
        max_body_bytes=LIMIT,
        log_level="debug",
        grpc=False,
    )
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with httpx.Client(base_url=process.url, verify=trust, trust_env=False, timeout=60) as client:
        client.gateway = process
        yield client


def test_every_route_but_the_pages_and_probes_needs_a_key(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    routes = [
        (method, path)
        for path in paths
        for method in paths[path]
        if paths[path][method].get("security")
    ]
    assert set(paths) - {path for _, path in routes} == {"/health", "/live"}
    for method, path in [*routes, ("get", "/playground/fleet"), ("post", "/"), ("get", "/other")]:
        answer = guarded.request(method, path)
        assert refusal(answer) == (401, "invalid_api_key", None), path
        assert answer.headers["www-authenticate"] == "Bearer"
    assert {guarded.get(path).status_code for path in ("/", "/docs", "/health", "/live")} == {200}


def test_only_a_whole_key_is_let_in_and_none_is_logged(guarded):
    wrong = [
        "Bearer",
        KEYS[0],
        f"Basic {KEYS[0]}",
        f"Bearer {KEYS[0][:-1]}",
        f"Bearer {','.join(KEYS)}",
    ]
    for value in [*wrong, f"Bearer {KEYS[0]}é".encode()]:
        answer = guarded.get(
            f"/v1/models/{KEYS[1]}?key={KEYS[1]}", headers={"authorization": value}
        )
        assert answer.status_code == 401 and "sk-" not in answer.text
    for key in KEYS:
        answer = guarded.get("/v1/models", headers={"authorization": f"bearer {key}"})
        assert answer.status_code == 200
    wait_for(lambda: answer.headers["x-request-id"] in guarded.gateway.output)
    assert "sk-" not in guarded.gateway.output + guarded.get("/metrics", headers=bearer(key)).text


def test_no_key_can_pass_for_the_user_of_another(guarded, shared_site):
    def user_of_a_job(key, user):
        body = {"prompt": "wait", "stream": True, "user": user}
        with guarded.stream("POST", COMPLETIONS, json=body, headers=bearer(key)) as answer:
            rid = answer.headers["x-request-id"]
            return next(job.user for job in shared_site.client().jobs() if job.id == rid)

    first = user_of_a_job(KEYS[0], None)
    assert user_of_a_job(KEYS[0], "ann") == f"{first}/ann"
    assert not user_of_a_job(KEYS[1], first).startswith(first)


def test_tls_leaves_no_plain_port(guarded):
    assert guarded.gateway.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        http.get(f"http://127.0.0.1:{guarded.gateway.port}/live")


def test_a_body_may_reach_the_limit_but_not_pass_it(guarded):
    def send(size, chunked):
        body = b'{"prompt": "a"}'.ljust(size)
        content = iter([body[:1500], body[1500:]]) if chunked else body
        return guarded.post(COMPLETIONS, content=content, headers=bearer(KEYS[0]))

    for chunked in (False, True):
        assert send(LIMIT, chunked).status_code == 200
        assert refusal(send(LIMIT + 1, chunked))[:2] == (413, "invalid_request")


def test_a_large_body_is_refused_unread_and_headers_have_an_end(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        connection.sendall(b"GET /live HTTP/1.1\r\nCookie: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 2**25)


def test_cors_admits_the_named_origin_alone(guarded):
    def preflight(origin):
        asked = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return guarded.options(CHAT, headers={"origin": origin, **asked}).headers

    assert preflight(FRIEND)["access-control-allow-origin"] == FRIEND
    assert "access-control-allow-origin" not in preflight(STRANGER)
    refused = guarded.get("/v1/models", headers={"origin": FRIEND})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, FRIEND)
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_without_keys_only_our_own_pages_may_run_jobs(gateway):
    def status(**headers):
        return post(gateway, COMPLETIONS, headers, prompt="a").status_code

    assert status(origin=gateway.url) == 200
    assert {
        status(origin=other) for other in (STRANGER, "null", "http://[", "http://127.0.0.1:1")
    } == {403}
    assert status(origin="http://stranger.example", host="stranger.example") == 403


def test_a_request_cannot_make_us_fetch_a_url_or_read_a_file(gateway, chat_model, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "object"}')
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/a"
        attempts = [
            {"messages": said([{"type": "image_url", "image_url": {"url": url}}])},
            *({"guided_json": {"$ref": place}} for place in (url, file.as_uri())),
            *({name: str(file)} for name in ("guided_json", "guided_grammar", "model")),
            {"adapter_id": str(tmp_path)},
        ]
        for attempt in attempts:
            answer = post(gateway, CHAT, **{"model": chat_model, "messages": said("a")} | attempt)
            assert answer.status_code in (400, 404), attempt
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_both_ports_are_on_loopback_by_default(gateway):
    ports = {gateway.port, gateway.grpc_port}
    found = psutil.Process(gateway.process.pid).net_connections()
    listening = [c.laddr for c in found if c.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening} == ports
    assert all(address.ip.endswith("127.0.0.1") for address in listening)
    assert "--api-key" not in gateway.output


@pytest.mark.slow
def test_an_open_address_without_keys_gets_a_warning(site):
    bare = site.gateway(host="0.0.0.0", grpc=False)
    keyed = site.gateway("--api-key", KEYS[0], f"--api-key={KEYS[1]}", host="0.0.0.0", grpc=False)
    assert bare.grpc_port is keyed.grpc_port is None
    assert "set --api-key" in bare.output and "--api-key" not in keyed.output
    if sys.platform == "linux":
        assert b"sk-" not in Path(f"/proc/{keyed.process.pid}/cmdline").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--port", "TAKEN"], "Cannot listen on 127.0.0.1:TAKEN: Address already in use."),
        (["--tls-cert", __file__, "--tls-key", __file__], "should be a PEM certificate"),
        (["--tls-cert", __file__], "Give --tls-cert and --tls-key together."),
        (["--api-key", ""], "--api-key should have 1 to 1024"),
        (["--cors-origin", FRIEND + "/"], "--cors-origin should be * or an origin with no path"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_setting_that_cannot_work_is_one_line(site, gateway, flags, complaint):
    process = site.gateway(*(flag.replace("TAKEN", str(gateway.port)) for flag in flags))
    assert process.process.wait(60) in (1, 2)
    (line,) = process.output.splitlines()
    assert complaint.replace("TAKEN", str(gateway.port)) in line
