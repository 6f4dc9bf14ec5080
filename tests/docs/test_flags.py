"""The manual's commands and flags against the real ones."""

import re

import pytest
import typer

from denoised.cli.app import build_app
from tests.docs.manual import PAGES, ROOT, TEXT, inline_code

TOP_LEVEL = typer.main.get_command(build_app()).commands
COMMANDS = {
    f"{name} {subcommand}".strip(): command
    for name, group in TOP_LEVEL.items()
    for subcommand, command in getattr(group, "commands", {"": group}).items()
}
FLAG = r"(?<![\w-])--[a-z][\w-]*"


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
    for section in re.split(r"^#+ .*\n\n", TEXT, flags=re.MULTILINE):
        audience = section.partition(".")[0] if section.startswith("For ") else ""
        named = f"`{name}`" in audience
        if named or "every command" in audience:
            excepted = re.findall(r"has no `(\S+)`", audience) if named else []
            for flags, default in re.findall(r"^\| (`--.*?)\|(.*?)\|", section, re.MULTILINE):
                listed = [flag for flag in re.findall(r"--[\w-]+", flags) if flag not in excepted]
                found |= dict.fromkeys(listed, default.strip(" `"))
    return found


def test_every_command_is_listed():
    assert set(re.findall(r"^\| `denoised (\w+)", PAGES["docs/cli.md"], re.MULTILINE)) == set(
        TOP_LEVEL
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_the_tables_hold_exactly_the_real_flags_and_defaults(name):
    assert documented_flags(name) == real_flags(COMMANDS[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    assert [option.name for option in COMMANDS[name].params if not option.help[:1].strip()] == []


def test_a_command_in_prose_is_real_and_has_its_flags():
    for span in inline_code(TEXT):
        if named := re.match(r"denoised ((\w+)(?: \w+)?)", span):
            command = COMMANDS.get(named[1]) or TOP_LEVEL[named[2]]
            assert set(re.findall(FLAG, span)) <= set(real_flags(command)), span


def test_every_flag_in_prose_is_real():
    real = {flag for command in COMMANDS.values() for flag in real_flags(command)}
    tools = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("tests/soak/*.py"), ROOT / "scripts/test"]
    real |= {flag for file in tools for flag in re.findall(FLAG, file.read_text())}
    real |= {"--help", "--target", "--fix", "--app-dir"}  # the last three are other programs'
    assert set(re.findall(FLAG, " ".join(inline_code(TEXT)))) <= real
