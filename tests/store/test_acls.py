"""Jobs under exactly the ACL lines of docs/servers.md, on a server that has no other user."""

import json
import re
import signal
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from denoised.client import Client, JobFailed, ServerError, Snapshot
from tests.gateway import web
from tests.gateway.batches.sdk import ended, prompts, start, texts
from tests.gateway.responses.sdk import connect
from tests.support.bare import add, generate, key
from tests.support.checks import check_stream, stalled
from tests.support.flavours import FLAVOURS, server_program
from tests.support.gateways import GatewayProcess
from tests.support.scripted import letters
from tests.support.server import RedisServer
from tests.support.tenants import Operator, Receiver, bearer
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```acl\n(.*?)```", (ROOT / "docs/servers.md").read_text(), re.DOTALL)
USERS = {block.split()[1]: " ".join(block.split()) for block in BLOCKS}
SOURCES = {
    "producer": ["client/denoised/client"],
    "gateway": ["client/denoised/client", "client/denoised/gateway"],
    "worker": ["worker/denoised/worker/service"],
}
OPERATOR_SCRIPTS = ("add_webhook", "list_webhooks", "remove_webhook", "remove_queue", "read_usage")


def commands_in(script):
    source = (ROOT / f"protocol/denoised/store/lua/{script}.lua").read_text()
    parts = re.findall(r"^-- requires (\w+)", source, re.MULTILINE)
    return set(re.findall(r"redis\.p?call\(\s*'(\w+)'", source)).union(*map(commands_in, parts))


@pytest.mark.parametrize("user", SOURCES)
def test_an_acl_covers_even_the_rarest_branch_of_its_scripts(user):
    files = [file for folder in SOURCES[user] for file in (ROOT / folder).rglob("*.py")]
    code = "".join(file.read_text() for file in files)
    # Each script has a method of QueueStore with the same name.
    methods = set(re.findall(r"store\.(\w+)", code))
    lua = (ROOT / "protocol/denoised/store/lua").iterdir()
    scripts = {"layout", *(path.stem for path in lua if path.stem in methods)}
    needed = {command.lower() for script in scripts for command in commands_in(script)}
    assert len(scripts) > 5
    assert needed <= set(re.findall(r"\+(\w+)", USERS[user]))


def test_the_gateway_s_acl_covers_the_scripts_of_files_and_batches():
    source = (ROOT / "protocol/denoised/store/files.py").read_text()
    scripts = set(re.findall(r'\.run\(\s*"(\w+)"', source))
    needed = {command.lower() for script in scripts for command in commands_in(script)}
    assert len(scripts) > 3 and needed <= set(re.findall(r"\+(\w+)", USERS["gateway"]))


def test_the_operator_s_acl_covers_its_scripts():
    scripts = ("layout", "save_settings", "copy_settings", *OPERATOR_SCRIPTS)
    needed = {command.lower() for script in scripts for command in commands_in(script)}
    # Only gateways record a webhook's failures.
    assert needed - {"hincrby"} <= set(re.findall(r"\+(\w+)", USERS["operator"]))


@pytest.mark.parametrize(
    "flavour", ["default", *(pytest.param(name, marks=pytest.mark.slow) for name in FLAVOURS)]
)
def test_every_role_does_its_work_under_its_acl(flavour, start_worker, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    others = ["user default off", "user auditor on >PASSWORD +acl|log"]
    (acl := tmp_path / "users.acl").write_text("\n".join([*USERS.values(), *others]) + "\n")
    with RedisServer("--aclfile", str(acl), program=server_program(flavour)) as server:
        urls = {user: f"unix://{user}:PASSWORD@{server.socket}" for user in USERS}
        place = {"redis_url": urls["worker"], "queue": "default", "snapshot_ttl_s": 0.01}
        with (
            GatewayProcess(tmp_path, redis_url=urls["gateway"]) as gateway,
            Client(urls["producer"], "default") as client,
        ):
            take_over_a_job(client, start_worker, place)
            use_the_client(client)
            with server.connect(username="bare", password="PASSWORD") as bare:
                use_the_bare_protocol(bare)
            use_the_gateway(gateway)
            use_a_key_and_a_webhook(Operator(urls["operator"], "denoised", tmp_path), gateway)
        with server.connect(username="auditor", password="PASSWORD") as auditor:
            refused = {entry["object"] for entry in auditor.acl_log()}
        assert refused <= {"client|setinfo"}  # redis-py's greeting, which may fail

        with Client(urls["producer"], "other") as client, pytest.raises(ServerError, match="ACL"):
            client.submit("go")


def take_over_a_job(client, start_worker, place):
    first = start_worker(drain_s=0, **place)
    job = stalled(client)
    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    second = start_worker(revision="go", **place)
    assert check_stream(job).text == letters(10)
    assert "eviction" not in second.output


def use_the_client(client):
    drafts = client.submit(
        "go", max_tokens=16, stream_mode="denoise", notify="feed", user="ann", expires_ms=60_000
    )
    endless = client.submit("slow", max_tokens=4000, priority=1)
    failed = client.submit("fail")
    assert check_stream(drafts).text == letters(16)
    assert endless.id in [job.id for job in client.jobs()]
    endless.abort()
    assert endless.result().finish_reason == "aborted"
    with pytest.raises(JobFailed):
        failed.result()
    assert next(client.endings("feed", timeout=30)).rid == drafts.id
    wait_for(lambda: not any(isinstance(event, Snapshot) for event in drafts.events()))
    drafts.forget()
    assert (client.queues(), len(client.status().workers)) == (["default"], 1)
    assert list(client.dead_letters()) == []


def use_the_bare_protocol(bare):
    add(bare, "default", generate("bare") | {"notify": "bare"})
    assert bare.xread({key("default", "done:bare"): 0}, block=4000)
    assert bare.xread({key("default", "reply:bare"): 0})


def use_the_gateway(gateway):
    def post(path, **body):
        with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=60)) as connection:
            data = json.dumps({"model": "scripted", **body})
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            return connection.getresponse().read()

    assert json.loads(post("/v1/completions", prompt="go", max_tokens=16))["choices"][0][
        "text"
    ] == letters(16)
    assert post("/v1/completions", prompt="go", max_tokens=16, stream=True).endswith(b"[DONE]\n\n")
    with connect(gateway) as sdk:
        batch = ended(sdk, start(sdk, prompts("go"), extra_headers={"Idempotency-Key": "k"}))
        assert texts(sdk, batch) == [(0, letters(5))]
        assert all(sdk.files.delete(file.id).deleted for file in sdk.files.list())
    assert "PASSWORD" not in gateway.output


def use_a_key_and_a_webhook(operator, gateway):
    with Receiver() as hook:
        key = operator.key("acme")
        operator.webhook(hook.url, "acme")
        web.post(gateway, "/v1/responses", bearer(key), input="a", background=True)
        wait_for(lambda: operator.listed("webhooks", "acme")[0]["delivered"])
    operator.output("webhooks", "remove", operator.listed("webhooks", "acme")[0]["id"])
    operator.output("keys", "revoke", operator.listed("keys", "acme")[0]["id"])
