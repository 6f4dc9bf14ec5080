"""The models, files and servers that the examples take for granted."""

import json
import shutil
import tomllib
from contextlib import contextmanager

import numpy as np
import trustme
from safetensors.numpy import load_file, save_file

from denoised.client import Client
from tests.docs.manual import ROOT
from tests.support.folders import copy_of
from tests.support.golden import GOLDEN
from tests.support.server import RedisServer, free_port
from tests.support.tiny_models import build_chat_model, build_masked_model
from tests.support.workers import Fleet

FILES = {
    "prompts.csv": "prompt\nName a colour.\nName a city.\n",
    "questions.csv": "prompt,expected\nWhat is 6 times 7?,42\nWhat is half of 9?,4.5\n",
    "real.txt": "Name a colour.\nName a city.\n",
    "schemas.jsonl": '{"enum": ["yes", "no"]}\n',
}


def furnish(folder):
    """A hub name is also a relative path, so a tiny model in that place stands in for it."""
    build_chat_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    build_chat_model(folder / "Qwen/Qwen3-0.6B", tools="hermes")
    build_masked_model(folder / "answerdotai/ModernBERT-base")
    llada = build_masked_model(folder / "GSAI-ML/LLaDA-8B-Instruct", tools="hermes")
    copy_of("llada2_1", folder / "my-finetune")
    for name, tiny in (
        ("nvidia/Nemotron-Labs-Diffusion-8B", "nemotron"),
        ("Qwen/Qwen3-4B", "dflash/target"),
        ("z-lab/Qwen3-4B-DFlash-b16", "dflash/drafter"),
    ):
        shutil.copytree(GOLDEN / tiny, folder / name)
    for name in ("adapters/sql", "my-org/legal"):
        _save_adapter(folder / name, llada)
    _save_images(folder)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    for name in ("benchmarks", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)


def _save_images(folder):
    from tests.support import images  # it imports transformers, which only the examples need

    images.Oracle(folder / "google/diffusiongemma-26B-A4B-it")
    images.picture(0).save(folder / "photo.jpg")


def _save_adapter(folder, model):
    layer = "model.transformer.blocks.0.q_proj"
    outputs, inputs = load_file(model / "model.safetensors")[f"{layer}.weight"].shape
    pair = {
        f"base_model.model.{layer}.lora_{half}.weight": np.full(shape, 0.1, np.float32)
        for half, shape in (("A", (1, inputs)), ("B", (outputs, 1)))
    }
    folder.mkdir(parents=True)
    save_file(pair, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def install_the_plugin(folder):
    """The PYTHONPATH under which examples/plugin counts as installed."""
    from tests.worker.strategies.test_plugin import EXAMPLE, install

    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return install(folder, project["entry-points"])


def leave_a_backlog(url, queue, folder):
    """A dead letter whose id is `poison`, a job of the user `ann`, and no worker."""
    with Client(url, queue) as client, Fleet(url, queue, folder) as fleet:
        client.submit("crash", rid="poison")
        fleet.start(max_attempts=1, wait=False).wait()
        client.submit("go", user="ann")


@contextmanager
def sentinels(folder):
    """The address of a Sentinel, with the TLS and the logins of docs/servers.md."""
    authority, own, trusted = trustme.CA(), folder / "server.pem", folder / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(trusted)
    tls = ["--tls-cert-file", own, "--tls-key-file", own, "--tls-ca-cert-file", trusted]
    tls += ["--tls-auth-clients", "no", "--tls-replication", "yes", "--tls-port"]
    primary, watcher = str(free_port()), str(free_port())
    lines = f'sentinel monitor mymaster 127.0.0.1 {primary} 1\nrequirepass "other text"\n'
    with RedisServer(*tls, primary) as server, RedisServer(*tls, watcher, sentinel=lines):
        server.call("ACL", "SETUSER", "producer", "on", ">any / text", "~*", "+@all")
        yield f"127.0.0.1:{watcher}"
