"""Bad commands and bad set-ups: one clear message each, no traceback, and other jobs go on."""

import json
import subprocess
import sys

import msgpack
import pytest

from denoised.client import InvalidRequest, JobFailed, ServerError
from denoised.worker.service.settings import WorkerSettings
from tests.support.bare import add, generate, key, read_events
from tests.support.checks import check_stream, stalled
from tests.support.server import RedisServer
from tests.support.shell import InProcess


def with_raw(rid, value):
    """A command with one more key, whose value no encoder would write."""
    return b"\x85" + msgpack.packb(generate(rid))[1:] + msgpack.packb("extra") + value


def with_json(rid, value):
    return json.dumps(generate(rid))[:-1] + f', "extra": {value}}}'


REFUSED = {
    "missing": ({"type": "generate", "rid": "missing"}, "input is missing"),
    "mistyped": (generate("mistyped", max_tokens="ten"), "max_tokens should be a valid integer"),
    "misspelt": (generate("misspelt", temprature=1), "is it temperature?"),
    "unknown": ({"type": "pause" * 9999, "rid": "unknown"}, "type should be one of"),
    "large": (generate("large", "x" * 300_000), "the limit is 250000 (max_command_bytes)"),
    "long": (generate("long", "x" * 5000), "4096"),
    "model": (generate("model") | {"model": "m" * 9999}, "This queue serves scripted"),
    "mode": (generate("mode") | {"stream": True, "stream_mode": "words"}, "not 'words'"),
    "deep": (with_raw("deep", b"\x91" * 5000 + b"\x01"), "max_depth"),
    "ext": (with_raw("ext", b"\xd4\x05\x00"), "extension type 5"),
    "latin": (with_raw("latin", b"\xa1\xe9"), "UTF-8"),
    "cut": (with_raw("cut", b"\xdd\xff\xff\xff\xff"), "msgpack"),
    "json-deep": (with_json("json-deep", "[" * 50_000 + "]" * 50_000), "max_depth"),
    "json-int": (with_json("json-int", "9" * 9999), "64 bits"),
    "json-cut": (with_json("json-cut", "[1,"), "not valid JSON"),
    "surrogate": (json.dumps(generate("surrogate", "\ud800")), "surrogate"),
}
UNANSWERABLE = [b"", b"\xc1\xff\x00", b"hello", b"{", {"type": "abort"}, generate("a b")]


def test_every_bad_command_gets_one_error_and_harms_no_job(bare, client, queue, start_worker):
    worker = start_worker(max_command_bytes=250_000)
    running = stalled(client)
    bare.set(key(queue, "reply:missing"), "a stray key")
    bare.xadd(key(queue, "commands"), {"payload": "x"})
    for command in [*UNANSWERABLE, *(command for command, _ in REFUSED.values())]:
        add(bare, queue, command)
    add(bare, queue, {"type": "pause", "rid": running.id})
    assert client.submit("go", max_tokens=2).result().text == "ab"

    for rid, (_, cause) in REFUSED.items():
        [error] = read_events(bare, queue, rid)
        assert error["type"] == "error" and error["code"] != "internal", rid
        assert cause in error["message"] and len(error["message"]) < 300, rid
    undecodable = len(REFUSED) - len(["long", "model"]) + len(UNANSWERABLE) + 2
    assert client.status().dead == undecodable
    running.abort()
    assert check_stream(running).text == "abc"
    assert "Traceback" not in worker.output
    with pytest.raises(InvalidRequest, match="limit is 250000"):
        client.submit("x" * 300_000)


def test_a_refused_job_is_in_its_feed(bare, client, queue, start_worker):
    add(bare, queue, generate("bad", top_p=2) | {"notify": "feed", "user": "ann"})
    start_worker(burst=True).wait()

    ended = next(client.endings("feed"))
    assert (ended.rid, ended.status, ended.user) == ("bad", "failed", "ann")
    with pytest.raises(JobFailed) as failure:
        client.job("bad").result()
    assert (failure.value.code, failure.value.param) == ("invalid_request", "top_p")


def test_dead_letters_are_bounded(bare, client, queue, start_worker):
    for _ in range(1100):
        add(bare, queue, b"\xc1" * 10_000)
    assert start_worker(burst=True).wait() == 0
    assert client.status().dead == 1000
    assert len(bare.xrange(key(queue, "dead"), count=1)[0][1][b"data"]) == 4096


def only_message(worker):
    assert worker.wait() == 1
    [line] = worker.output.splitlines()
    return line


def test_a_redis_that_is_down_gets_one_message(start_worker):
    with RedisServer() as server:
        server.kill()
        worker = start_worker(redis_url=f"unix://:hunter2@{server.socket}", wait=False)
        message = only_message(worker)
    assert f"Cannot reach Redis at {server.socket}" in message
    assert "hunter2" not in message


def test_a_wrong_password_gets_one_message(start_worker):
    with RedisServer("--requirepass", "right") as server:
        worker = start_worker(redis_url=f"unix://:hunter2@{server.socket}", wait=False)
        message = only_message(worker)
    assert "refused the login" in message and "hunter2" not in message


def test_another_layout_is_left_alone(bare, client, queue, start_worker):
    bare.hset(key(queue, "meta"), "layout", "99")
    assert "layout 99" in only_message(start_worker(wait=False))
    with pytest.raises(ServerError, match="layout 99"):
        client.submit("go")
    assert bare.keys(key(queue, "*")) == [key(queue, "meta").encode()]


def test_a_bad_setting_is_named(tmp_path, redis_url):
    shell = InProcess(tmp_path, DENOISED_REDIS_URL=redis_url, DENOISED_LEASE_S="0")
    done = shell.run("worker", "--model", "m")
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 2 and "DENOISED_LEASE_S" in line


def test_settings_come_from_arguments_then_variables_then_dotenv(tmp_path, monkeypatch):
    lines = ["DENOISED_MODEL=m", "DENOISED_QUEUE=file", "DENOISED_MAX_BATCH=1", "OTHER_APP=1"]
    (tmp_path / ".env").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DENOISED_QUEUE", "variable")
    monkeypatch.setenv("DENOISED_EOS_TOKEN_ID", "7")
    settings = WorkerSettings(max_batch=3, redis_url="unix://:hunter2@/nowhere")

    assert settings.queue == "variable"
    given = settings.engine_options().model_dump(exclude_unset=True)
    assert given == {"model": "m", "max_batch": 3, "eos_token_id": [7]}
    assert "hunter2" not in repr(settings)
    assert all(field.description for field in WorkerSettings.model_fields.values())
    with pytest.raises(ValueError, match="leese_s"):
        WorkerSettings(leese_s=1)


def test_console_logs_keep_a_senders_text_on_one_harmless_line():
    script = (
        "import structlog; from denoised.runtime.logs import configure_logging;"
        "configure_logging('info', 'console'); log = structlog.get_logger();"
        "log.debug('hidden'); log.info('seen', user='a\\x1b[2Jb\\nc')"
    )
    [line] = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.splitlines()
    assert b"seen" in line and b"\x1b" not in line


def test_the_service_process_has_no_torch():
    script = (
        "import sys, denoised.worker.service.run; print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_command_that_workers_refuse_can_be_repeated(client, start_worker):
    start_worker(max_depth=5)
    deep = {"chat_template_kwargs": {"a": [[[[[[1]]]]]]}}
    for _ in range(2):
        with pytest.raises(JobFailed, match="max_depth"):
            client.submit([{"role": "user", "content": "a"}], rid="deep", **deep).result(60)
