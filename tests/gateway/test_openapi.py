"""The OpenAPI document, its page, and schemathesis on both."""

import re
import subprocess
import sys

import jsonschema
import pytest

from tests.gateway.web import CHAT, COMPLETIONS, http, post, said

CHECKS = "not_a_server_error," + ",".join(
    f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")
)


@pytest.fixture(scope="module")
def document(gateway):
    return http.get(gateway.url + "/openapi.json").json()


def test_the_page_shows_every_route_and_loads_nothing(gateway, document):
    page = http.get(gateway.url + "/docs")
    assert all(f" {path}</h3>" in page.text for path in document["paths"])
    assert "max_denoising_steps" in page.text and "<script" not in page.text
    places = set(re.findall(r'(?:href|src)="([^"]*)"', page.text)) - {"openapi.json", "data:,"}
    assert places and all(f'id="{place.removeprefix("#")}"' in page.text for place in places)
    assert page.headers["content-security-policy"].startswith("default-src 'none'")


def test_full_requests_and_answers_fit_the_document(gateway, parrot, document):
    text = '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    shared = {
        "model": parrot,
        "prompt_logprobs": 1,
        "nvext": {"extra_fields": ["timing", "worker_id"]},
    }
    tools = [{"type": "function", "function": {"name": "f"}}]
    bodies = {
        CHAT: {"messages": said(text), "tools": tools, "logprobs": True, "top_logprobs": 1},
        COMPLETIONS: {"prompt": "ő", "echo": True, "logprobs": 1},
    }
    for path, body in bodies.items():
        route = document["paths"][path]["post"]
        answer = post(gateway, path, **body, **shared).json()
        for value, place in (
            (body | shared, route["requestBody"]),
            (answer, route["responses"]["200"]),
        ):
            schema = place["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | {"components": document["components"]})


@pytest.mark.slow
def test_schemathesis_finds_no_500(site, tmp_path):
    gateway = site.gateway()
    site.worker("parrot", module="tests.support.parrot", revision="go")
    run = [sys.executable, "-m", "schemathesis.cli", "run", gateway.url + "/openapi.json"]
    run += [
        "--checks",
        CHECKS,
        "--max-examples",
        "25",
        "--seed",
        "1",
        "--phases",
        "examples,fuzzing",
    ]
    run += ["--generation-database", "none", "--no-color"]
    done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    answered = {line["route"] for line in gateway.logged("request") if line["status"] == 200}
    assert {CHAT, COMPLETIONS, "/generate", "/tokenize", "/detokenize"} <= answered
    assert not gateway.logged("request failed")
