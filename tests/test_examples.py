"""The programs in examples/, run as they stand."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.flavours import outside_program
from tests.support.gateways import Site
from tests.support.scripted import letters
from tests.support.tenants import Operator
from tests.support.tiny_models import build_chat_model
from tests.support.waiting import wait_for
from tests.support.workers import SCRIPTED_CHAT

EXAMPLES = Path(__file__).parents[1] / "examples"
STALLS = "<b>&amp; one two three<|endoftext|> four five"  # the parrot stops at its end token


@pytest.fixture
def environment(redis_url, queue):
    return os.environ | {"DENOISED_REDIS_URL": redis_url, "DENOISED_QUEUE": queue}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@contextmanager
def backend(listener, environment):
    """The port outlives the process, so that another can take its place."""
    command = ["uvicorn", "--app-dir", EXAMPLES / "backend", "--fd", listener.fileno(), "app:app"]
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, command)], env=environment, pass_fds=[listener.fileno()]
    ) as process:
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def test_the_backend_streams_resumes_and_cancels(listener, environment, start_worker):
    with backend(listener, environment) as url, httpx2.Client(base_url=url, timeout=100) as web:
        job = web.post("/jobs", json={"text": "a", "max_tokens": 4000}).json()["id"]
        assert web.delete(f"/jobs/{job}").status_code == 202
        start_worker(SCRIPTED_CHAT)
        assert web.get(f"/jobs/{job}/events").text.endswith('event: end\ndata: "aborted"\n\n')
        job = web.post("/jobs", json={"text": "a", "max_tokens": 30}).json()["id"]
        whole = web.get(f"/jobs/{job}/events").text
        cursors, texts = zip(*re.findall(r"id: (.*)\ndata: (.*)", whole), strict=True)
        assert "".join(map(json.loads, texts)) == letters(30)
        rest = web.get(f"/jobs/{job}/events", headers={"Last-Event-ID": cursors[0]}).text
        assert tuple(re.findall(r"id: (.*)", rest)) == cursors[1:]
        assert rest.endswith('event: end\ndata: "max_new_tokens_reached"\n\n')
        assert "no such job" in web.get("/jobs/acme.nope/events").text
        assert web.delete("/jobs/a b").status_code == 400


def test_the_backend_keeps_two_tenants_apart(listener, redis_url, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Site(redis_url, tmp_path) as site:
        operator, port = Operator.of(site, tmp_path), listener.getsockname()[1]
        secrets = {
            f"{name.upper()}_WEBHOOK_SECRET": operator.webhook(
                f"http://127.0.0.1:{port}/webhooks/{name}", name
            )
            for name in ("acme", "globex")
        }
        with (
            backend(listener, operator.env | secrets) as url,
            httpx2.Client(base_url=url, timeout=100) as acme,
            httpx2.Client(base_url=url, timeout=100, cookies={"tenant": "globex"}) as globex,
        ):
            site.gateway(grpc=False)
            site.worker()
            for web, other, tokens in ((acme, globex, 5), (globex, acme, 7)):
                job = web.post("/jobs", json={"text": "a", "max_tokens": tokens}).json()["id"]
                (event,) = wait_for(lambda web=web: web.get("/endings").json())
                assert (event["type"], event["data"]["id"]) == ("job.finished", job)
                (total,) = web.get("/usage").json()
                assert (total["finished"], total["completion_tokens"]) == (1, tokens)
                assert other.get(f"/jobs/{job}/events").status_code == 404
            assert acme.post("/webhooks/acme", json=event).status_code == 400
            operator.output("tenants", "set", "globex", "--max-waiting", "0")
            refused = globex.post("/jobs", json={"text": "a"})
            assert refused.status_code == 429 and refused.headers["retry-after"]


@pytest.mark.slow
def test_the_backends_page_outlives_its_backend(listener, environment, start_worker, browser):  # noqa: F811
    worker, page = start_worker("parrot"), browser.new_page()
    answer, state = page.locator("#answer"), page.get_by_role("status")

    def ask():
        page.get_by_label("Question").fill(STALLS)
        page.get_by_role("button", name="Ask").click()
        expect(state).to_have_text("Writing")
        expect(answer).to_have_text("<b>&amp; one two three")

    with backend(listener, environment) as url:
        page.goto(url)
        ask()
        page.get_by_role("button", name="Stop").click()
        expect(state).to_have_text("aborted")
        ask()
    expect(state).to_have_text("Reconnecting")
    worker.signal(signal.SIGKILL)
    start_worker("parrot", revision="go")
    with backend(listener, environment):
        expect(state).to_have_text("eos_token_generated", timeout=100_000)
        expect(answer).to_have_text("<b>&amp; one two three four five")


@pytest.mark.slow
def test_the_node_producer_prints_the_answer(environment, start_worker, tmp_path):
    start_worker("parrot")
    node = Path(outside_program("node", "nodejs"))
    environment["PATH"] = f"{node.parent}{os.pathsep}{environment['PATH']}"
    shutil.copytree(EXAMPLES / "node", tmp_path, dirs_exist_ok=True)
    subprocess.run(["npm", "install", "--no-audit"], cwd=tmp_path, env=environment, check=True)
    command = [node, "producer.mjs", "Zürich, 東京 🙂"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment).decode() == (
        "Zürich, 東京 🙂\n"
    )
    environment["DENOISED_REDIS_URL"] = f"unix://{tmp_path}/none"
    lost = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=30)
    assert lost.returncode == 1 and lost.stderr.startswith(b"Redis: connect ")


def test_extraction_gives_an_instance_even_from_random_weights(environment, start_worker, tmp_path):
    start_worker(build_chat_model(tmp_path))
    command = [sys.executable, "-X", "utf8", EXAMPLES / "extract.py"]
    printed = subprocess.check_output(command, env=environment).decode()
    assert re.fullmatch(r"Order\(item=.*, quantity=\d{1,3}, shipping='\w+'\)\n", printed)
