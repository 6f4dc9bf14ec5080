"""The Dockerfile, compose.yaml and the manifest in the docs, against the real commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from denoised.cli.workers import PlacedWorker
from tests.cli.shell import InProcess
from tests.docs.manual import BLOCKS
from tests.support.gateways import GatewayProcess
from tests.support.scrape import Port

ROOT = Path(__file__).parents[2]
# Each ${NAME:-default} as its default.
COMPOSE = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r'"\1"', (ROOT / "compose.yaml").read_text()))
SERVICES = {name: service for name, service in COMPOSE["services"].items() if "build" in service}
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
STAGES = {
    name: (parent, re.findall(r"^([A-Z]+) (.*)", body, re.MULTILINE))
    for parent, name, body in re.findall(
        r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL
    )
}


def instructions(stage, wanted):
    """The arguments of one kind of instruction, in a stage and those that it builds on."""
    parent, own = STAGES[stage]
    inherited = instructions(parent, wanted) if parent in STAGES else []
    return inherited + [arguments for kind, arguments in own if kind == wanted]


def variables_of(stage):
    return dict(pair.split("=") for line in instructions(stage, "ENV") for pair in line.split())


@pytest.fixture
def settings_from(tmp_path, monkeypatch):
    """What the real command makes of its arguments and variables. It then runs nothing."""
    seen = []
    for runner in ("worker.service.run.run_worker", "gateway.run.run_gateway"):
        monkeypatch.setattr(f"denoised.{runner}", lambda settings: seen.append(settings) or 0)
    monkeypatch.setattr("denoised.cli.gateway.configure_logging", lambda *_: None)

    def parse(command, variables):
        InProcess(tmp_path).output(*command, **variables)
        settings = seen.pop()
        # A command passes over a variable that it does not know, so that one .env can serve all.
        ours = {name for name in variables if name.startswith("DENOISED_")}
        assert ours <= {f"DENOISED_{name.upper()}" for name in type(settings).model_fields}
        return settings

    return parse


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_runs_a_command_that_the_cli_accepts(settings_from, name):
    service = SERVICES[name]
    stage = service["build"]["target"]
    assert instructions(stage, "ENTRYPOINT") == ['["denoised"]']
    assert json.loads(instructions(stage, "CMD")[-1]) == service["command"]
    settings = settings_from(service["command"], variables_of(stage) | service["environment"])

    assert settings.redis_url == "redis://server:6379"
    assert float(service["stop_grace_period"].rstrip("s")) > settings.drain_s
    if isinstance(settings, PlacedWorker):
        host, ports = settings.metrics_host, [settings.metrics_port]
        assert service["volumes"] == [f"models:{variables_of(stage)['XDG_CACHE_HOME']}"]
    else:
        host, ports = settings.host, [settings.port, settings.grpc_port]
        assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports]
    assert (host, instructions(stage, "EXPOSE")) == ("0.0.0.0", [" ".join(map(str, ports))])
    assert f":{ports[0]}/" in service["healthcheck"]["test"][-1]
    assert int(instructions(stage, "USER")[-1]) != 0


def test_the_manifest_in_the_docs_is_one_that_the_cli_accepts(settings_from):
    manifests = [yaml.safe_load(block.code) for block in BLOCKS if block.language == "yaml"]
    (pod,) = [each["spec"]["template"]["spec"] for each in manifests if "template" in each["spec"]]
    (container,) = pod["containers"]
    given = {each["name"]: each.get("value", "secret") for each in container["env"]}
    settings = settings_from(container["args"], variables_of("cuda") | given)
    assert container["ports"][0]["containerPort"] == settings.metrics_port
    assert pod["terminationGracePeriodSeconds"] > settings.drain_s


def test_the_health_checks_pass_on_real_processes(start_worker, redis_url, tmp_path):
    def check(name, port):
        kind, program, *arguments = SERVICES[name]["healthcheck"]["test"]
        assert (kind, program) == ("CMD", "python")
        arguments = [re.sub(r":\d+/", f":{port}/", argument) for argument in arguments]
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode

    with GatewayProcess(tmp_path, redis_url=redis_url, api_key=["key"]) as gateway:
        assert check("gateway", gateway.port) == 0
        assert check("worker-cpu", gateway.port) != 0
    assert check("worker-cpu", Port(start_worker(metrics_port=0)).number) == 0


def test_what_the_dockerfile_copies_exists_and_is_not_ignored():
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copies = re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE)
    sources = [source for line in copies for source in shlex.split(line)[:-1]]
    assert sorted(sources) == sorted(let_in)
    assert all((ROOT / source).exists() for source in sources)


def find_compose(folder):
    if shutil.which("docker") and not subprocess.run(["docker", "compose", "version"]).returncode:
        return ["docker", "compose"]
    if program := shutil.which("docker-compose"):
        return [program]
    manager = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if manager is None:
        pytest.skip("needs docker compose, or micromamba or conda to install it")
    install = ["create", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([manager, *install, "--prefix", folder, "docker-compose"], check=True)
    return [next(path for path in folder.rglob("docker-compose") if path.is_file())]


@pytest.mark.slow
def test_docker_compose_accepts_the_file(tmp_path):
    compose = [*find_compose(tmp_path / "compose"), "--env-file", os.devnull]
    for profile in ("gpu", "cpu"):
        command = [*compose, "--profile", profile, "config", "--format", "json"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        services, worker = json.loads(done.stdout)["services"], f"worker-{profile}"
        assert set(services) == {"server", "gateway", worker}
        assert all("healthcheck" in service for service in services.values())
        model = services[worker]["environment"]["DENOISED_MODEL"]
        assert model == SERVICES[worker]["environment"]["DENOISED_MODEL"]
