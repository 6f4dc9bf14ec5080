"""Every variable, metric, file and identifier that the manual names exists."""

import re
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.docs.manual import BLOCKS, PAGES, ROOT, TEXT, inline_code
from tests.release.surface import settings
from tests.support.gateways import Site
from tests.support.scrape import Port

FOLDERS = ("protocol", "client", "worker", "tests", "benchmarks", "examples", "scripts", "docs")
PATHS = [
    path
    for path in (*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*")))
    if not {"__pycache__", "node_modules"} & set(path.parts)
]
SOURCE = (".py", ".lua", ".proto", ".c", ".toml", ".yaml", "")
ALERTS = yaml.safe_load((ROOT / "examples/alerts.yaml").read_text())["groups"][0]["rules"]
METRIC = r"\bdenoised_\w*[a-z]\b"

# Other projects' names, which our code has no need to spell.
OUTSIDE = {"Qwen", "confidence_eos_eot_inf", "input_items", "modules_to_save"}
OUTSIDE |= {"mkl_serv_intel_cpu", "mkl_serv_intel_cpu_true"}


def test_every_variable_is_a_setting():
    real = {line.split()[0] for line in settings()}
    assert set(re.findall(r"\bDENOISED_[A-Z_]*[A-Z]\b", TEXT)) <= real


def test_the_metrics_are_exactly_those_that_are_served(redis_url, tmp_path):
    with Site(redis_url, tmp_path) as site:
        gateway, worker = site.gateway(), site.worker(metrics_port=0)
        with build_opener(ProxyHandler({})).open(f"{gateway.url}/metrics") as answer:
            page = answer.read().decode() + Port(worker).get("/metrics")[1]
    served = set(re.findall(r"^# TYPE (denoised_\w+)", page, re.MULTILINE))
    assert set(re.findall(METRIC, PAGES["docs/metrics.md"])) == served
    named = {re.sub(r"_(bucket|sum|count)$", "", name) for name in re.findall(METRIC, TEXT)}
    assert named <= served
    assert set(re.findall(METRIC, " ".join(rule["expr"] for rule in ALERTS))) <= served


def test_the_table_of_alerts_has_every_rule():
    section = PAGES["docs/monitoring.md"].partition("## Alerts")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (\w+) \|", section, re.MULTILINE)[1:] == [r["alert"] for r in ALERTS]


@pytest.mark.parametrize("page", PAGES)
def test_every_file_is_there(page):
    code = inline_code(PAGES[page]) + [c for b in BLOCKS if b.page == page for c in b.commands]
    ours = rf"({'|'.join(FOLDERS)})/[\w./-]*|[\w/-]+\.(py|lua|proto|mjs|toml|yaml)|\w[\w/]*/"
    named = {word for line in code for word in line.split() if re.fullmatch(ours, word)}
    endings = {f"/{name.rstrip('/')}" for name in named}
    assert [end for end in endings if not any(str(path).endswith(end) for path in PATHS)] == []


def test_every_identifier_is_in_the_code():
    """Parameters, fields, classes and methods: this catches one that is misspelt or renamed."""
    files = [path for path in PATHS if path.is_file() and path.suffix in SOURCE]
    code = "".join(file.read_text() for file in files if file.parent != ROOT / "tests/docs")
    words = set(re.findall(r"\w+", " ".join(inline_code(TEXT))))
    named = {word for word in words if re.search(r"^[A-Z][a-z]|[a-z]_[a-z]", word)}
    named = {word for word in named if not word.startswith(("denoised_", "test_"))}
    assert named - set(re.findall(r"\w+", code)) - OUTSIDE == set()
