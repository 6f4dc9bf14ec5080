"""Keys, TLS, origins and limits, and what the command does by default."""

import socket
import ssl
import sys
from pathlib import Path

import grpc
import httpx2 as httpx
import psutil
import pytest
import trustme

from denoised.gateway.tgis.server import SERVICE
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
    head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        connection.sendall(head + b"Content-Length: 60000000\r\n\r\n")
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


@pytest.mark.parametrize(
    "host",
    [
        "stranger.example",
        "localhost.stranger.example",
        "127.0.0.1.stranger.example:8000",
        "stranger.example@127.0.0.1",
        "127.0.0.1:80@stranger.example",
        "[stranger.example]",
        "",
    ],
)
def test_without_keys_only_the_probes_answer_to_a_strangers_name(gateway, host):
    def get(path):
        return http.get(gateway.url + path, headers={"host": host})

    for path in ("/v1/models", "/metrics", "/playground/fleet", "/", "/docs", "/static/a", "/a"):
        assert refusal(get(path)) == (403, "forbidden", None), path
    assert "--allowed-host" in post(gateway, COMPLETIONS, {"host": host}, prompt="a").text
    assert [get(path).status_code for path in ("/live", "/health")] == [200, 200]


@pytest.mark.parametrize("hosts", [b"", b"Host: localhost\r\nHost: stranger.example\r\n"])
def test_without_keys_a_request_has_one_host(gateway, hosts):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\n%b\r\n" % hosts)
        assert connection.recv(12) == b"HTTP/1.1 403"


def test_an_address_or_localhost_is_a_good_host_and_with_keys_any_name_is(gateway, guarded):
    for host in ("localhost", "LocalHost.:1", "192.0.2.1:8000", "[::1]:8000", "[2001:db8::1]"):
        assert http.get(f"{gateway.url}/v1/models", headers={"host": host}).status_code == 200
    headers = bearer(KEYS[0]) | {"host": "any.example"}
    assert guarded.get("/v1/models", headers=headers).status_code == 200


def test_off_loopback_with_no_auth_only_allowed_names_are_served(shared_site, gateway):
    def status(host, origin=None):
        headers = {"host": host, "origin": origin or f"https://{host}"}
        url = f"http://127.0.0.1:{opened.port}{COMPLETIONS}"
        return http.post(url, json={"prompt": "a"}, headers=headers).status_code

    flags = ("--no-auth", "--allowed-host", "LLM.example,my_gateway")
    with shared_site.gateway(*flags, host="0.0.0.0", grpc=False) as opened:
        assert {status(host) for host in ("llm.example", "my_gateway:80", "192.0.2.1")} == {200}
        assert {status(host) for host in ("stranger.example", "a.llm.example")} == {403}
        assert status("llm.example", STRANGER) == 403
        assert "anyone who can reach this address can run jobs" in opened.output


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
    assert "--no-auth" not in gateway.output


@pytest.mark.slow
def test_no_auth_turns_no_key_off_on_either_port(site):
    flags = ("--api-key", KEYS[0], f"--api-key={KEYS[1]}", "--no-auth")
    keyed = site.gateway(*flags, host="0.0.0.0")
    assert http.get(f"http://127.0.0.1:{keyed.port}/v1/models").status_code == 401
    direct = [("grpc.enable_http_proxy", 0)]
    with (
        grpc.insecure_channel(f"127.0.0.1:{keyed.grpc_port}", direct) as channel,
        pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
    ):
        channel.unary_unary(f"/{SERVICE}/ModelInfo")(b"")
    assert "--no-auth" not in keyed.output
    if sys.platform == "linux":
        assert b"sk-" not in Path(f"/proc/{keyed.process.pid}/cmdline").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--port", "TAKEN"], "Cannot listen on 127.0.0.1:TAKEN: Address already in use."),
        (["--tls-cert", __file__, "--tls-key", __file__], "should be a PEM certificate"),
        (["--tls-cert", __file__], "Give --tls-cert and --tls-key together."),
        (["--allowed-host", "*"], "--allowed-host should be a host name"),
        (["--allowed-host", "a.example:80"], "--allowed-host should be a host name"),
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
