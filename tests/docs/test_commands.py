"""What can be checked of the manual's examples without a server, those that cannot run included."""

import argparse
import ast
import os
import re
import runpy
import shlex
import sys
import tomllib
from dataclasses import replace
from functools import wraps
from importlib.util import find_spec

import pytest
import typer
import yaml

from denoised.cli.app import build_app
from denoised.cli.flags import with_flags
from denoised.worker import plugin
from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES
from denoised.worker.strategies.base import STRATEGIES
from tests.docs import plan
from tests.docs.manual import BLOCKS, COMMANDS, ROOT, TEXT, Block, inline_code
from tests.support.folders import config_of

# The other kinds are read by tests/cli/test_deployment.py and tests/store/test_acls.py.
LANGUAGES = {"sh", "python", "text", "yaml", "acl"}
SCRIPTS = {"scripts/soak": "tests.soak", "scripts/gpu-check": "benchmarks.gpu_check"}
WRITTEN = [*COMMANDS, *inline_code(TEXT)]


def starting(pattern, commands=COMMANDS):
    found = sorted({command for command in commands if re.match(pattern, command)})
    assert found
    return found


def test_every_block_is_run_or_listed():
    assert [str(block) for block in BLOCKS if block.language not in LANGUAGES] == []
    assert [(str(block), fault) for block in BLOCKS for fault in plan.faults(block)] == []
    for block in BLOCKS:
        if block.language == "python" and block.page != plan.PIECES:
            ast.parse(block.code, str(block))


@pytest.mark.parametrize(
    "code",
    [
        "rm answers.csv",
        "curl example.invalid",
        "denoised status --redis-url redis://example.invalid",
        "denoised gateway --port 8001",
    ],
)
def test_an_unknown_program_or_address_would_not_be_run(code):
    assert plan.faults(Block("new.md", 1, "sh", code))


def test_the_plan_names_only_examples_that_exist():
    run = "\n".join(step for block in BLOCKS for step in plan.steps(block))
    unused = [key for key in plan.SMALLEST | plan.PRINTS if not re.search(key, run, re.MULTILINE)]
    unused += [key for key in plan.NOT_RUN if not any(re.search(key, line) for line in COMMANDS)]
    assert unused == []


@pytest.fixture(scope="module")
def idle_commands():
    """The real commands, which check their flags and then do nothing."""
    app = build_app()
    groups = [app, *(group.typer_instance for group in app.registered_groups)]
    for command in (command for group in groups for command in group.registered_commands):
        command.callback = with_flags(wraps(command.callback.__wrapped__)(lambda **_: None))
    return typer.main.get_command(app).commands


@pytest.mark.parametrize("line", starting(r"(\w+=\$\()?denoised "))
def test_our_commands_accept_their_arguments(idle_commands, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # away from the developer's .env
    _, name, *arguments = shlex.split(re.sub(r"^\w+=\$\((.*)\)$", r"\1", line))
    command = idle_commands[name]
    if subcommands := getattr(command, "commands", None):
        command = subcommands[arguments.pop(0)]
    context = command.make_context(name, arguments)
    if plan.look_up(plan.NOT_RUN, line):  # the others may need their block's files and variables
        command.invoke(context)


class Parsed(Exception):
    pass


@pytest.mark.parametrize("line", starting(r"python (-m )?benchmarks|scripts/(soak|gpu)", WRITTEN))
def test_our_tools_accept_their_arguments(line, monkeypatch):
    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        parse(parser)
        raise Parsed

    name, *arguments = shlex.split(re.sub(r"^python (-m )?", "", line))
    module = SCRIPTS.get(name) or name.removesuffix(".py").replace("/", ".")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    monkeypatch.delitem(sys.modules, module, raising=False)  # or runpy warns
    if not arguments:  # it may have no parser, and would then run in full
        assert find_spec(module)
        return
    with pytest.raises(Parsed):
        runpy.run_module(module, run_name="__main__")


def test_the_scripts_can_be_run():
    scripts = {line.split()[0] for line in starting(r"scripts/[\w-]+( |$)", WRITTEN)}
    assert [script for script in scripts if not os.access(ROOT / script, os.X_OK)] == []


def test_the_extras_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = {extra for extras in re.findall(r'"\.\[(.*?)\]"', TEXT) for extra in extras.split(",")}
    assert named and named <= set(project["optional-dependencies"])


@pytest.mark.parametrize("line", starting("docker compose .*--profile"))
def test_compose_has_the_profile_and_the_service(line):
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    profile = re.search(r"--profile (\S+)", line)[1]
    started = {name for name in services if profile in services[name].get("profiles", [])}
    assert started and set(re.findall(r"--scale (\S+)=", line)) <= started


def test_the_pieces_that_add_a_model_run(monkeypatch):
    found = {}
    for registry in (FAMILIES, STRATEGIES):
        assert registry  # this loads the built-in ones, which must register for real
        monkeypatch.setattr(registry, "register", found.__setitem__)
    names = vars(plugin) | {"FAMILIES": FAMILIES, "STRATEGIES": STRATEGIES, "replace": replace}
    for block in BLOCKS:
        if (block.page, block.language) == (plan.PIECES, "python"):
            exec(block.code, names)
    assert found["example"].defaults_for("example")["block_size"] == 16
    assert found["example"].network(Config(config_of("sdar"))).qk_norm
    assert found["halving"].traits.uses_mask
