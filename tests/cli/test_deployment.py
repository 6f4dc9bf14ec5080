"""The Dockerfile, compose.yaml and the manifest in the docs, against the real commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis
import yaml

from denoised.cli.serve import WorkerCommandSettings
from tests.docs.manual import BLOCKS
from tests.gateway.web import COMPLETIONS, http
from tests.support.flavours import outside_program, server_program
from tests.support.gateways import GatewayProcess
from tests.support.scrape import Port
from tests.support.server import RedisServer
from tests.support.shell import InProcess
from tests.support.workers import command_line

ROOT = Path(__file__).parents[2]
# Each ${NAME:-default} as its default, which may be another such.
COMPOSE = yaml.safe_load(
    re.sub(r"(?:\$\{\w+:-)+(.*?)\}+", r'"\1"', (ROOT / "compose.yaml").read_text())
)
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
def settings_from(tmp_path, started):
    """What the real command makes of its arguments and variables. It then runs nothing."""

    def parse(command, variables):
        InProcess(tmp_path).output(*command, **variables)
        settings = started.pop()
        # A command passes over the variables of the others, so that one .env can serve all.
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
    if isinstance(settings, WorkerCommandSettings):
        host, ports = settings.metrics_host, [settings.metrics_port]
        assert service["volumes"] == [f"models:{variables_of(stage)['XDG_CACHE_HOME']}"]
    else:
        host, ports = settings.host, [settings.port, settings.grpc_port]
        assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports]
        assert service["volumes"] == [f"files:{Path(settings.files_location).parent}"]
    assert (host, instructions(stage, "EXPOSE")) == ("0.0.0.0", [" ".join(map(str, ports))])
    assert f":{ports[0]}/" in service["healthcheck"]["test"][-1]
    assert int(instructions(stage, "USER")[-1]) != 0


def test_compose_publishes_on_loopback_only_and_the_bare_image_is_not_open(tmp_path, started):
    ports = [port for service in COMPOSE["services"].values() for port in service.get("ports", ())]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
    nowhere = ("--redis-url", f"unix://{tmp_path}/none")
    done = InProcess(tmp_path).run("gateway", *nowhere, **variables_of("gateway"))
    assert (done.returncode, "--no-auth" in done.stderr) == (2, True)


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


def compose_services(profile, **variables):
    has_plugin = shutil.which("docker") and not subprocess.run(["docker", "compose"]).returncode
    compose = ["docker", "compose"] if has_plugin else [outside_program(*["docker-compose"] * 2)]
    command = [*compose, "--env-file", os.devnull, "--profile", profile, "config", "--format=json"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["gpu", "cpu"])
def test_docker_compose_accepts_the_file(profile):
    services, worker = compose_services(profile), f"worker-{profile}"
    assert set(services) == {"server", "gateway", worker}
    assert all("healthcheck" in service for service in services.values())
    model = services[worker]["environment"]["DENOISED_MODEL"]
    assert model == SERVICES[worker]["environment"]["DENOISED_MODEL"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"DENOISED_API_KEY": '["sk-1", "sk-2"]'},
        {"DENOISED_API_KEY": "sk-1", "DENOISED_REDIS_PASSWORD": "--sk-3 #"},
    ],
)
def test_composes_commands_serve_a_request_and_its_redis_is_no_way_round_a_key(
    variables, start_worker, tmp_path
):
    services, program = compose_services("cpu", **variables), server_program("redis")
    with RedisServer(*services["server"]["command"][1:], program=program, tcp=True) as server:

        def settings_of(name):
            given = services[name]["environment"].items()
            ours = {key[9:].lower(): value for key, value in given if key.startswith("DENOISED_")}
            return ours | {"redis_url": f"redis://{server.address}", "queue": "default"}

        check = services["server"]["healthcheck"]["test"][1]
        check = check.replace("redis-cli", f"{Path(program).parent}/redis-cli -p {server.port}")
        subprocess.run(
            check, shell=True, env=os.environ | services["server"]["environment"], check=True
        )
        start_worker(**settings_of("worker-cpu") | {"model": "scripted"})
        with GatewayProcess(tmp_path, host="0.0.0.0", **settings_of("gateway")) as gateway:

            def status(**headers):
                url = f"http://127.0.0.1:{gateway.port}{COMPLETIONS}"
                return http.post(url, json={"prompt": "a"}, headers=headers).status_code

            assert status(authorization="Bearer sk-1", host="gateway:8000") == 200
            assert status() == (401 if variables else 200)
        assert not any("sk-" in command_line(child) for child in psutil.Process().children())
        for password in (None, "sk-1") if variables else ():
            with (
                server.connect(password=password) as bare,
                pytest.raises(redis.AuthenticationError),
            ):
                bare.xlen("denoised:{default}:commands")
