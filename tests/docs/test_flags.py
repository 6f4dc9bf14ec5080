"""The manual's commands and flags against the real ones."""

import re
from unittest.mock import ANY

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


def flag_rows(text):
    """Each flag in a table of flags, with its default."""
    for table in re.findall(r"^\| Flag \| Default .*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for flags, default in re.findall(r"^\| (`--.*?)\|(.*?)\|", table, re.MULTILINE):
            yield from ((flag, default.strip(" `")) for flag in re.findall(FLAG, flags))


def documented_flags(name):
    """The flags that a reader finds under the command's heading, and by following its links."""
    parts = re.split(r"^#+ (.*)$", PAGES["docs/cli.md"], flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    own, found = sections[f"denoised {name}"], {}
    for title, missing in re.findall(r"\[([\w ]+)\]\(#[\w-]+\)([^\[\n]*)", own):
        if title == "Sampling":  # their defaults are in the table of parameters
            shared = dict.fromkeys(re.findall(FLAG, sections[title]), ANY)
        else:
            shared = dict(flag_rows(sections[title]))
        found |= {flag: shared[flag] for flag in shared.keys() - re.findall(FLAG, missing)}
    return found | dict(flag_rows(own))


def test_every_command_is_listed():
    overview = PAGES["docs/cli.md"].partition("\n## ")[0]
    assert set(re.findall(r"\]\(#denoised-(\w+)", overview)) == set(TOP_LEVEL)


def test_a_table_on_any_page_has_real_defaults():
    real = {row for command in COMMANDS.values() for row in real_flags(command).items()}
    assert set(flag_rows(TEXT)) <= real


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
