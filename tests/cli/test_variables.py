"""No setting of the environment or of `.env` is lost, and the file gets no one's secret."""

import json
import re
from contextlib import chdir

import pytest

from denoised.cli.app import COMMANDS
from denoised.client import Client, InvalidRequest
from denoised.store.url import read_url
from tests.release.surface import settings
from tests.support.server import RedisServer
from tests.support.shell import InProcess

KEY = "sk-test-1"
BROKEN_LINES = [
    f'DENOISED_API_KEY="{KEY}',
    f"DENOISED_API_KEY='{KEY}",
    f'export DENOISED_API_KEY="{KEY}"x',
    f'DENOISED_API_KEY="{KEY}","b"',
    f"DENOISED_API_KEY: {KEY}",
    f"DENOISED_API_KEY:{KEY}",
    f"DENOISED_API_KEY:{KEY}==",
    f"denoised_api_key {KEY}",
    "DENOISED_API_KEY",
    f"set DENOISED_API_KEY={KEY}",
    f'$env:DENOISED_API_KEY="{KEY}"',
    f'"DENOISED_API_KEY"={KEY}',
    f"\u200bDENOISED_API_KEY={KEY}",
    f'OTHER="a\nDENOISED_API_KEY={KEY}\nMORE="b"',
    f'OTHER="a\nDENOISED_API_KEY={KEY}\nINCHES=7"',
    f'DENOISED_NAME="a\nDENOISED_API_KEY={KEY}"',
    f"OTHER=1DENOISED_API_KEY={KEY}",
    "DENOISED_API_KEY=${NOT_SET_ANYWHERE}",
]
# What the kubelet sets for Services named denoised, denoised-grpc and denoised-metrics.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service in ("DENOISED", "DENOISED_GRPC", "DENOISED_METRICS")
    for name, value in {
        "SERVICE_HOST": "192.0.2.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP_ALT": "80",
        "PORT": "tcp://192.0.2.1:80",
        "PORT_80_TCP": "tcp://192.0.2.1:80",
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_80_TCP_ADDR": "192.0.2.1",
    }.items()
}


@pytest.fixture
def run(tmp_path, started):
    """Run a command beside a `.env`. A gateway or worker only leaves its settings in `started`."""

    def run(text, *arguments, **variables):
        (tmp_path / ".env").write_bytes(text if isinstance(text, bytes) else text.encode())
        return InProcess(tmp_path).run(*arguments or ["gateway"], **variables)

    return run


def refusal(done):
    assert done.returncode == 2
    assert re.fullmatch("Error: .*\n", done.stderr)
    assert KEY not in done.stderr and "hunter2" not in done.stderr
    return done.stderr


def keys_of(settings):
    return [key.get_secret_value() for key in settings.api_key]


@pytest.mark.parametrize("line", BROKEN_LINES)
def test_a_line_that_would_lose_a_setting_stops_the_command(run, line):
    assert "Line 4 of .env" in refusal(run(f"A=1\r\n# note\n\n{line}\n"))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_stops(run, name, tmp_path):
    arguments = {"batch": ["a.txt", "b.jsonl"], "queues": ["remove", "a"]}.get(name, [])
    arguments += ["list"] * (name in ("keys", "tenants", "webhooks"))
    arguments += ["a"] * (name in ("generate", "submit", "result", "abort", "tune"))
    done = run('DENOISED_QUEUE="a', name, *arguments, "--redis-url", f"unix://{tmp_path}/none")
    assert "Line 1 of .env" in refusal(done)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_file_in_another_encoding_is_refused(run, encoding):
    assert "UTF-8" in refusal(run(f"DENOISED_API_KEY={KEY}\n".encode(encoding)))


def test_a_link_to_no_file_is_refused_and_a_folder_is_passed_over(tmp_path, started):
    (tmp_path / ".env").symlink_to("secrets")
    assert "link" in refusal(InProcess(tmp_path).run("gateway"))
    (tmp_path / "secrets").mkdir()
    assert InProcess(tmp_path).run("gateway").returncode == 0


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("DENOISED_API_KEYS", "Is it DENOISED_API_KEY?"),
        ("denoised_apikey", "Is it DENOISED_API_KEY?"),
        ("DENOISED-API-KEY", "Is it DENOISED_API_KEY?"),
        ("DENOISE_API_KEY", "Is it DENOISED_API_KEY?"),
        ("DENOSIED_API_KEY", "Is it DENOISED_API_KEY?"),
        ("DENOISED_MAX_BACH", "Is it DENOISED_MAX_BATCH?"),
        ("DENOISED_REDIS_PORT", ""),
        ("DENOISED_TEMPERATURE", "Remove it"),
    ],
)
def test_a_misspelt_name_stops_the_command(run, name, advice):
    unknown = f"{name.upper()!r} in {{}} is not a setting. {advice}"
    assert unknown.format(".env") in refusal(run(f"{name}={KEY}"))
    assert unknown.format("the environment") in refusal(run("", **{name: KEY}))


def test_the_settings_of_every_other_command_pass(run, redis_url):
    names = {line.split()[0] for line in settings() if line.startswith("DENOISED_")}
    assert {"DENOISED_API_KEY", "DENOISED_MODEL"} < names
    text = "".join(f"{name}=\n" for name in names)
    assert run(text, "status", "--redis-url", redis_url).returncode == 0


def test_other_programs_lines_are_left_alone(run, started, caplog):
    text = f"""
        # DENOISED_API_KEYS="old
        not a setting at all
        MY_DENOISED_API_KEY=1
        DENOISER_MODEL=café
        OPENAI_API_KEY=${{DENOISED_API_KEY}}${{NOT_SET_ANYWHERE}}
        FLAGS="-e DENOISED_MODEL=m"  # or DENOISED_MODEL=n
        PEM="one
        two"
        export denoised_api_key = '{KEY}'  # DENOISED_API_KEY=old
        UNCLOSED="a
    """
    done = run(b"\xef\xbb\xbf" + text.encode("latin-1"))
    assert (done.returncode, done.stderr, caplog.text) == (0, "", "")
    assert keys_of(started.pop()) == [KEY]


def test_kubernetes_service_links_set_nothing(run, started):
    assert run("DENOISED_GRPC_PORT=7", **SERVICE_LINKS).returncode == 0
    assert run("", "worker", "--model", "m", **SERVICE_LINKS).returncode == 0
    gateway, worker = started
    assert (gateway.port, gateway.grpc_port, worker.metrics_port) == (8000, 7, None)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ('["test-key-1","test-key-2"]', ["test-key-1", "test-key-2"]),
        ('[ "a,b", "c" ]', ["a,b", "c"]),
        ("a, b", ["a", "b"]),
    ],
)
def test_a_list_of_keys_is_json_or_has_commas(run, started, text, keys):
    run(f"DENOISED_API_KEY={text}\n")
    run("", DENOISED_API_KEY=text)
    run("", "gateway", "--api-key", text)
    assert list(map(keys_of, started)) == [keys] * 3


@pytest.mark.parametrize("text", ["", "[]", '[""]', "[a,b]", "['a']", "[1]", '["a"', ","])
def test_keys_that_come_to_nothing_leave_no_gateway_open(run, text):
    assert "DENOISED_API_KEY" in refusal(run(f"DENOISED_API_KEY={text}\n"))
    assert "DENOISED_API_KEY" in refusal(run("", DENOISED_API_KEY=text))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.org"])
@pytest.mark.parametrize("command", [["gateway"], ["serve", "--model", "m"]])
def test_off_loopback_a_gateway_needs_a_key_or_no_auth(run, command, host, redis_url, tmp_path):
    for url in (redis_url, f"unix://{tmp_path}/none"):
        done = run("", *command, "--host", host, "--redis-url", url, "--key-prefix", "keyless")
        assert "Set DENOISED_API_KEY, or give --no-auth" in refusal(done)


def test_a_gateways_address_is_no_fault_where_none_runs(run, redis_url):
    flags = ("--model", "m", "--redis-url", redis_url)
    assert run("DENOISED_HOST=0.0.0.0", "serve", "--no-gateway", *flags).returncode == 0


def test_the_client_library_goes_on(tmp_path, redis_url, queue, monkeypatch, caplog):
    for name, value in (SERVICE_LINKS | {"DENOISED_QUEUES": "a"}).items():
        monkeypatch.setenv(name, value)
    for line in BROKEN_LINES:
        (tmp_path / ".env").write_text(f"DENOISED_QUEUE={queue}\nDENOISED_API_KEYS=a\n{line}\n")
        with chdir(tmp_path), Client(redis_url) as client:
            assert client.status().queue == queue
    assert "Line 3 of .env" in caplog.text and KEY not in caplog.text


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("DENOISED_REDIS_URL=redis://{}", {"DENOISED_REDIS_PASSWORD": "hunter2"}),
        ("DENOISED_REDIS_URL=redis://{}?password=", {"denoised_redis_password": "hunter2"}),
        (
            "DENOISED_REDIS_URL=redis://{}\nDENOISED_REDIS_PASSWORD=other",
            {"DENOISED_REDIS_PASSWORD": "hunter2"},
        ),
        ("DENOISED_REDIS_URL=redis+sentinel://{}/a", {"DENOISED_SENTINEL_PASSWORD": "hunter2"}),
        ("DENOISED_REDIS_URL=rediss://{}", {"DENOISED_REDIS_TLS_CERT": __file__}),
        ("DENOISED_REDIS_URL=redis://:${{TOKEN}}@{}", {"TOKEN": "hunter2"}),
        (
            "A=${{TOKEN}}\nDENOISED_REDIS_URL=redis://{}\nDENOISED_QUEUE=${{A}}",
            {"TOKEN": "hunter2"},
        ),
        (
            "DENOISED_REDIS_URL=redis://{}\nDENOISED_REDIS_PASSWORD=${{DENOISED_REDIS_PASSWORD}}",
            {"DENOISED_REDIS_PASSWORD": "hunter2"},
        ),
        ("DENOISED_REDIS_TLS_CA=.env", {"DENOISED_REDIS_URL": "rediss://:hunter2@{}"}),
        (
            "DENOISED_REDIS_TLS_CA=.env",
            {"DENOISED_REDIS_URL": "rediss://{}", "DENOISED_REDIS_PASSWORD": "hunter2"},
        ),
    ],
)
def test_the_file_cannot_choose_who_gets_a_secret(
    run, tmp_path, monkeypatch, guarded, text, variables
):
    variables = {name: value.format(guarded.address) for name, value in variables.items()}
    with guarded.connect() as watcher:
        before = watcher.info()["total_connections_received"]
        done = run(text.format(guarded.address), "status", **variables)
        assert "should not come from .env" in refusal(done)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with chdir(tmp_path), pytest.raises(InvalidRequest, match=r"should not come from \.env"):
            Client()
        assert watcher.info()["total_connections_received"] == before


@pytest.fixture(scope="module")
def guarded():
    with RedisServer("--requirepass", "hunter2", tcp=True) as server:
        yield server


def test_a_url_and_a_password_that_belong_together_work(run, guarded):
    url, password = f"redis://{guarded.address}", {"DENOISED_REDIS_PASSWORD": "hunter2"}
    both = f"SECRET=hunter2\nDENOISED_REDIS_URL={url}\nDENOISED_REDIS_PASSWORD=${{SECRET}}"
    elsewhere = f"DENOISED_REDIS_URL={guarded.url}-other"
    status = ("status", "--json")
    for done in (
        run(both + "\nDENOISED_DATA_DIR=${HOME}/data", *status, HOME=str(guarded.folder)),
        run(both, *status, **password),
        run(
            f"{elsewhere}\nDENOISED_REDIS_PASSWORD=${{A}}", *status, "--redis-url", url, A="hunter2"
        ),
        run(elsewhere, *status, DENOISED_REDIS_URL=url, **password),
        run(
            f"DENOISED_REDIS_URL=redis://:hunter2@{guarded.address}",
            *status,
            DENOISED_REDIS_PASSWORD="for another server",
        ),
    ):
        assert (done.stderr, json.loads(done.stdout)["queue"]) == ("", "default")


def test_an_authority_in_the_file_goes_with_the_files_own_url(run, started, tmp_path):
    run("DENOISED_REDIS_URL=rediss://:hunter2@a\nDENOISED_REDIS_TLS_CA=.env")
    url = started.pop().redis_url
    assert read_url(url).options["ssl_ca_certs"] == str(tmp_path / ".env")
    with chdir(tmp_path):
        Client(url).close()  # as a command does, with the URL that it has put together
