"""The package in examples/plugin, found through its entry points and served through the queue."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from denoised.client import Client, JobFailed
from tests.gateway.web import COMPLETIONS, post
from tests.support import golden, loops
from tests.support.folders import copy_of
from tests.support.gateways import GatewayProcess
from tests.support.workers import Fleet

EXAMPLE = Path(__file__).parents[3] / "examples/plugin"
PROMPT = loops.prompts(19)[0]
JOB = {"max_tokens": 24, "block_size": 12, "ignore_eos": True}


def install(folder, groups):
    """Write the metadata that pip would, and return the PYTHONPATH that makes it visible."""
    info = folder / "example_plugin-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example-plugin\nVersion: 0.1.0\n")
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return os.pathsep.join(filter(None, [str(folder), str(EXAMPLE), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="module")
def worker(redis_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    model = copy_of("llada", folder / "model", architectures=["AcceleratingLLaDAModelLM"])
    with pytest.MonkeyPatch.context() as patch, Fleet(redis_url, "plugin", folder) as fleet:
        patch.setenv("PYTHONPATH", install(folder, project["entry-points"]))
        started = fleet.start(model, dtype="float32", defaults={"extra_args": {"growth": 2}})
        patch.undo()
        yield started


@pytest.fixture
def client(redis_url, worker):
    with Client(redis_url, "plugin", key_prefix="denoised") as client:
        yield client


def expected(growth, priority=lambda loop, at: loop.confidence[at]):
    """The tokens and the number of passes, from a plain loop that does not use the plugin."""
    loop = loops.Loop("llada", PROMPT)
    loop.ids += [loop.mask] * 24
    for start in (len(PROMPT), len(PROMPT) + 12):
        count = 1
        while masks := loop.masks(range(start, start + 12)):
            loop.look([len(loop.ids)] * len(loop.ids))
            loop.write(sorted(masks, key=lambda at: -priority(loop, at))[:count])
            count += growth
    return loop.output, len(loop.canvases)


def test_the_strategy_decodes_with_the_jobs_option_or_else_the_operators(client):
    sent = [{"extra_args": {"growth": 0}}, {"extra_args": {"growth": 5}}, {}]
    jobs = [client.submit(PROMPT, return_settings=True, **JOB, **more) for more in sent]
    for job, growth in zip(jobs, (0, 5, 2), strict=True):
        reply = job.result(timeout=120)
        assert (reply.token_ids, reply.nfe) == expected(growth)
        assert reply.settings["extra_args"] == {"growth": growth}
        assert client.submit(PROMPT, **reply.settings).result(120).token_ids == reply.token_ids
    assert expected(0)[0] != expected(5)[0]


def test_the_order_decides_positions_from_the_right(client):
    reply = client.submit(PROMPT, unmask_order="right_to_left", **JOB).result(timeout=120)
    assert reply.token_ids == expected(2, priority=lambda _, at: at)[0] != expected(2)[0]
    with pytest.raises(JobFailed, match=r"no unmask_order 'sideways'.*right_to_left"):
        client.submit(PROMPT, unmask_order="sideways").result(timeout=120)


def test_a_parameter_that_the_strategy_does_not_declare_gets_a_warning(client):
    reply = client.submit(PROMPT, max_denoising_steps=1, **JOB).result(timeout=120)
    assert (reply.warnings, reply.token_ids) == (["max_denoising_steps"], expected(2)[0])


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [
        ({"grwoth": 1}, "extra_args.grwoth is not an option of model. Its options: growth."),
        ({"growth": 65}, "extra_args.growth should be less than or equal to 64."),
    ],
)
def test_a_bad_option_is_refused_by_name(client, extra_args, message):
    with pytest.raises(JobFailed) as caught:
        client.submit(PROMPT, extra_args=extra_args).result(timeout=120)
    error = caught.value
    assert (error.code, error.param, error.message) == ("invalid_request", "extra_args", message)


def test_the_flag_and_a_batch_row_carry_the_option(redis_url, worker, tmp_path):
    def denoised(*arguments):
        command = [sys.executable, "-m", "denoised.cli", *map(str, arguments)]
        command += ["--redis-url", redis_url, "--queue", "plugin"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    flags = [
        "--max-tokens",
        24,
        "--block-size",
        12,
        "--ignore-eos",
        "--extra-args",
        '{"growth": 5}',
    ]
    printed = denoised("generate", json.dumps(PROMPT), "--token-ids", "--json", *flags)
    assert json.loads(printed)["token_ids"] == expected(5)[0]
    row = {"prompt": PROMPT, "sampling_params": {"extra_args": {"growth": 0}}}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    denoised("batch", "in.jsonl", "out.jsonl", *flags)
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == expected(0)[0]


def test_the_gateway_carries_the_option(redis_url, worker, tmp_path):
    with GatewayProcess(tmp_path, redis_url=redis_url, queue="plugin") as gateway:
        answer = post(gateway, COMPLETIONS, prompt=PROMPT, extra_args={"growth": 65})
    assert answer.status_code == 400
    assert "extra_args.growth should be less" in answer.json()["error"]["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory maps.")
def test_the_service_process_still_has_no_torch(client, worker):
    def has_torch(process):
        return any("libtorch" in each.path for each in process.memory_maps())

    client.submit(PROMPT, **JOB).result(timeout=120)
    service = psutil.Process(worker.process.pid)
    assert not has_torch(service)
    assert any(map(has_torch, service.children()))


_FAULTY = """
from dataclasses import replace
from pydantic import BaseModel
from denoised.worker.plugin import Family, FullAttention, llada

class Options(BaseModel):
    size: int = 1

class Heavy(FullAttention):
    traits = replace(FullAttention.traits, extra_args="faulty:Options")

class Lost(FullAttention):
    traits = replace(FullAttention.traits, extra_args="faulty:Gone")

FAMILY = Family(None, llada, "heavy")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategies", "message"),
    [
        ({}, "The family mine needs the strategy heavy, which is not installed."),
        ({"heavy": "faulty:Heavy"}, "Move Options out of faulty"),
        ({"heavy": "faulty:Lost"}, "'faulty:Gone', which is no importable"),
        ({"heavy": "faulty:Options"}, "is not the kind of object"),
        (
            {"heavy": "faulty:Missing"},
            "faulty:Missing adds heavy to denoised.strategies, but cannot",
        ),
        ({"full": "faulty:Heavy"}, "that name is taken"),
    ],
)
def test_a_faulty_plugin_stops_the_worker_with_its_cause(
    strategies, message, start_worker, tmp_path, monkeypatch
):
    (tmp_path / "faulty.py").write_text(_FAULTY)
    groups = {"denoised.strategies": strategies, "denoised.families": {"mine": "faulty:FAMILY"}}
    monkeypatch.setenv("PYTHONPATH", install(tmp_path, groups))
    worker = start_worker(**golden.options("llada") | {"family": "mine"}, wait=False)
    assert worker.wait() != 0
    assert message in worker.output and "Traceback" not in worker.output
