"""The OpenAPI document, its page, and schemathesis on both."""

import json
import re
import subprocess
import sys
from copy import deepcopy

import jsonschema
import pytest
from playwright.sync_api import expect

from denoised.gateway.openai.serving_completion import CompletionRequest
from denoised.protocol.sampling import SamplingParams
from tests.gateway.web import CHAT, COMPLETIONS, http, post, refusal, said
from tests.support.browser import browser as browser  # a fixture
from tests.support.browser import page as page  # a fixture
from tests.support.browser import serve_under

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> 東京"
CHECKS = "not_a_server_error," + ",".join(
    f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")
)


@pytest.fixture(scope="module")
def document(gateway):
    return http.get(gateway.url + "/openapi.json").json()


def test_the_page_loads_only_the_gateway_s_files(gateway):
    answer = http.get(gateway.url + "/docs")
    policy = answer.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    links = re.findall(r'(?:href|src)="([^"]*)"', answer.text)
    assert links and all(link.startswith("static/") for link in links)
    assert {http.get(f"{gateway.url}/{link}").status_code for link in links} == {200}
    for name in ("missing.js", "%2e%2e/core.py", "%00"):
        assert refusal(http.get(f"{gateway.url}/static/swagger/{name}"))[:2] == (404, "not_found")
    refused = http.get(f"{gateway.url}/{links[0]}", headers={"host": "example.org"})
    assert refusal(refused)[:2] == (403, "forbidden")


def test_a_sampling_parameter_s_description_is_in_the_document(monkeypatch):
    declared = SamplingParams.model_fields
    for name in ("top_p", "temperature", "max_tokens"):  # the gateway declares the last two again
        monkeypatch.setattr(declared[name], "description", declared[name].description or name)
    fields = CompletionRequest.model_json_schema()["properties"]
    assert fields["top_p"]["description"] == declared["top_p"].description
    assert fields["temperature"]["description"] == declared["temperature"].description
    assert fields["max_tokens"]["description"] == "The most tokens to generate."


def objects_in(node, path=""):
    """Every JSON object of a document, with its path."""
    if isinstance(node, dict):
        yield path, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from objects_in(child, f"{path}/{key}")


def test_every_field_parameter_and_header_is_described(document):
    named = {
        path: node
        for path, node in objects_in(document)
        if re.search(r"(?<!/properties)/(properties|parameters|headers)/[^/]+$", path)
    }
    assert {path.split("/")[-2] for path in named} == {"properties", "parameters", "headers"}
    assert [path for path, node in named.items() if not node.get("description")] == []


def test_required_fields_come_first_and_then_a_route_s_own(document):
    for path, node in objects_in(document):
        if isinstance(required := node.get("required"), list):
            assert set(list(node["properties"])[: len(required)]) == set(required), path
    for path, first in ((CHAT, "messages"), (COMPLETIONS, "prompt"), ("/v1/responses", "input")):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        assert next(iter(body["schema"]["properties"])) == first


def test_every_example_body_is_accepted(gateway, parrot, document):
    for path, methods in document["paths"].items():
        # These two need a file.
        if path not in ("/v1/files", "/v1/batches") and (
            body := methods.get("post", {}).get("requestBody")
        ):
            example = body["content"]["application/json"]["example"]
            assert post(gateway, path, model=parrot, **example).status_code == 200, path


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "a-long-key"])
def test_swagger_ui_shows_every_route_and_calls_one(page, shared_site, parrot, document, key):
    gateway = shared_site.gateway(**({"api_key": key} if key else {}))
    prefix = "/behind/a/proxy" if key else ""
    serve_under(page, prefix)
    page.goto(f"{gateway.url}{prefix}/docs")
    introduction = page.locator(".info")
    expect(introduction).to_contain_text("needs an API key" if key else "needs no API key")
    expect(introduction).to_contain_text("Authorization: Bearer KEY")
    routes = [path for path, methods in document["paths"].items() for _ in methods]
    expect(page.locator(".opblock-summary-path")).to_have_count(len(routes))
    assert sorted(page.locator(".opblock-summary-path").all_inner_texts()) == sorted(routes)

    chat = page.locator(".opblock", has=page.locator(f'[data-path="{CHAT}"]'))
    chat.locator(".opblock-summary-control").click()
    chat.get_by_role("tab", name="Schema").first.click()
    expect(chat).to_contain_text("max_denoising_steps")
    expect(chat).to_contain_text("The conversation so far")
    chat.get_by_role("button", name="Try it out").click()
    chat.get_by_role("tab", name="Edit Value").click()
    chat.locator("textarea").fill(json.dumps({"model": parrot, "messages": said(MARKUP)}))
    answer = chat.locator(".live-responses-table")
    if key:
        chat.get_by_role("button", name="Execute").click()
        expect(answer).to_contain_text("invalid_api_key")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill(key)
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()
    chat.get_by_role("button", name="Execute").click()
    expect(answer).to_contain_text(f'"content": "{MARKUP}"')
    assert chat.locator("img, script").count() == 0
    assert page.evaluate("localStorage.length + document.cookie.length") == 0  # no stored key
    gateway.kill()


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
        "/v1/responses": {"input": text, "top_logprobs": 1, "service_tier": "flex"},
        "/generate": {"prompt": "a"},
    }
    components = {"components": deepcopy(document["components"])}
    for schema in components["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)  # an answer has no undescribed field
    for path, body in bodies.items():
        route = document["paths"][path]["post"]
        answer = post(gateway, path, **body, **shared).json()
        for value, place in (
            (body | shared, route["requestBody"]),
            (answer, route["responses"]["200"]),
        ):
            schema = place["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | components)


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
