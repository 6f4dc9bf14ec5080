"""The docs against the real commands."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from denoised.cli.app import build_app
from tests.release.surface import settings

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "cli.md").read_text()
MANUAL = "\n".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
COMMANDS = typer.main.get_command(build_app()).commands


def real_flags(command):
    """Each flag with the default that its help gives."""
    options = [option for option in command.params if option.opts[0].startswith("--")]
    return {
        flag: "".join(re.findall(r"Default: (\S+)\.$", option.help))
        for option in options
        for flag in option.opts + option.secondary_opts
    }


def documented_flags(name):
    """The rows of the tables whose sections say that they are for this command."""
    found = {}
    for section in re.split(r"^#+ .*\n\n", MANUAL, flags=re.MULTILINE):
        audience = section.partition(".")[0] if section.startswith("For ") else ""
        named = f"`{name}`" in audience
        if named or "every command" in audience:
            excepted = re.findall(r"has no `(\S+)`", audience) if named else []
            for flags, default in re.findall(r"^\| (`--.*?)\|(.*?)\|", section, re.MULTILINE):
                listed = [flag for flag in re.findall(r"--[\w-]+", flags) if flag not in excepted]
                found |= dict.fromkeys(listed, default.strip(" `"))
    return found


def test_every_command_is_listed():
    assert set(re.findall(r"^\| `denoised (\w+)", PAGE, re.MULTILINE)) == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_tables_hold_exactly_the_real_flags_and_defaults(name):
    assert documented_flags(name) == real_flags(COMMANDS[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    assert [option.name for option in COMMANDS[name].params if not option.help[:1].strip()] == []


def test_the_examples_use_real_commands_and_flags():
    examples = re.findall(r"^(?:id=\$\()?denoised (.*)$", MANUAL, re.MULTILINE)
    assert examples
    for name, *words in (shlex.split(example, comments=True) for example in examples):
        assert {word for word in words if word.startswith("--")} <= set(real_flags(COMMANDS[name]))


def test_the_engine_example_runs(chat_model, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model)), names)
    assert names["reply"].token_ids
    assert names["reply"].text in capsys.readouterr().out


def test_every_variable_that_the_docs_name_is_a_setting():
    real = {line.split()[0] for line in settings()}
    assert set(re.findall(r"\bDENOISED_[A-Z_]*[A-Z]\b", MANUAL)) <= real


def test_every_flag_that_the_docs_mention_is_real():
    real = {flag for command in COMMANDS.values() for flag in real_flags(command)}
    root = DOCS.parent
    tools = [*root.glob("benchmarks/**/*.py"), *root.glob("tests/soak/*.py"), root / "scripts/test"]
    real |= {flag for file in tools for flag in re.findall(r"--[a-z][\w-]*", file.read_text())}
    real |= {"--help", "--target"}  # the second is Docker's
    assert set(re.findall(r"(?<=`)--[a-z][\w-]*", MANUAL)) <= real


@pytest.mark.slow
def test_the_quick_starts_commands_run(shell, start_worker, chat_model):
    start_worker(chat_model)
    page = (DOCS / "quickstart.md").read_text()
    _, commands, program = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    path = f"{Path(shell.program[0]).parent}:{shell.env['PATH']}"
    shell.program = ("sh", "-e", "-c")
    assert re.search("^(yes|no)$", shell.output(commands, PATH=path), re.MULTILINE)
    assert (shell.folder / "answers.csv").read_text().count("Name a c") == 2
    shell.program = (sys.executable, "-c")
    assert shell.output(program)
