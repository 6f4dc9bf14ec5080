"""Plain HTTP calls, for what the SDK hides."""

import json

import httpx2 as httpx

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# One for all tests: making a client costs more than a call.
http = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def said(text):
    return [{"role": "user", "content": text}]


def post(gateway, path, headers=None, **body):
    return http.post(gateway.url + path, json=body, headers=headers)


def open_stream(gateway, path, **body):
    return http.stream("POST", gateway.url + path, json=body | {"stream": True})


def frames(response):
    """The JSON of a whole stream, which must be well formed and end with [DONE]."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *found, last, nothing = response.text.replace(": keep-alive\n", "").split("\n\n")
    assert (last, nothing) == ("data: [DONE]", "")
    assert all(frame.startswith("data: ") and "\n" not in frame for frame in found)
    return [json.loads(frame.removeprefix("data: ")) for frame in found]


def live_frames(response):
    """The JSON of an open stream's frames, as they come."""
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["param"]


def ignored(response):
    return set(filter(None, response.headers.get("x-ignored-params", "").split(", ")))


def gauges(gateway):
    """The samples of /metrics, by name and labels."""
    lines = http.get(gateway.url + "/metrics").text.splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}
