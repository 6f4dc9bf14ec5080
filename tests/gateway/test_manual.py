"""The examples of the gateway's page, run as they stand but for the address."""

import json
import re
import shlex
from pathlib import Path

from tests.gateway.web import http
from tests.support.scripted import letters

PAGE = (Path(__file__).parents[2] / "docs" / "gateways.md").read_text()
ADDRESS = "http://127.0.0.1:8000"


def test_the_python_example(gateway, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code.replace(ADDRESS, gateway.url), names := {})
    names["client"].close()
    assert capsys.readouterr().out == letters(64)


def test_the_curl_examples(gateway):
    examples = re.findall(r"^curl .*", PAGE, re.MULTILINE)
    assert len(examples) == 2
    for _, url, _, body in map(shlex.split, examples):
        form = {"content-type": "application/x-www-form-urlencoded"}  # as curl -d sends it
        answer = http.post(url.replace(ADDRESS, gateway.url), content=body, headers=form)
        assert json.dumps(letters(8)) in answer.text and "x-ignored-params" not in answer.headers
