"""Every shell and Python block of the manual runs as it is written. plan.py has the exceptions."""

import re
from itertools import groupby

import pytest

from tests.docs import plan, props
from tests.docs.manual import BLOCKS
from tests.docs.reader import SERVICE, Reader
from tests.support.server import free_port

pytestmark = pytest.mark.slow

FIRST = "denoised serve --model HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def first_terminal():
    """The quick start leaves this running, and every other page counts on it."""
    with Reader() as reader:
        reader.start(FIRST)
        yield reader
        reader.stop()


def follow(reader, block):
    """All that the block prints."""
    if block.language == "python":
        return reader.run_program(block.code)
    printed = ""
    commands = [command for command in plan.steps(block) if command != FIRST]
    for are_services, group in groupby(commands, lambda line: bool(re.match(SERVICE, line))):
        if are_services:
            for command in group:
                reader.start(command)
        else:
            printed += reader.run_commands(group)
    return printed


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if plan.steps(block) and block.page != plan.TOUR], ids=str
)
def test_the_block_runs(first_terminal, block):
    assert plan.faults(block) == []
    with Reader(beside=first_terminal) as reader:
        if block.page == "docs/backlog.md" and re.search(r"\bann\b|denoised dead", block.code):
            props.leave_a_backlog(reader.url, reader.use_another_queue(), reader.folder)
        if "right_to_left" in block.code:
            reader.env["PYTHONPATH"] = props.install_the_plugin(reader.folder)
        if block.page == "docs/tools.md":
            reader.start("denoised worker --model Qwen/Qwen3-0.6B")
        if plan.SENTINELS in block.code:
            reader.addresses[plan.SENTINELS] = reader.enter_context(props.sentinels(reader.folder))
        printed = follow(reader, block)
        reader.stop()
    check_printed(block, printed)


def test_the_tour_runs_from_start_to_end():
    with Reader() as reader:
        reader.start(FIRST)
        reader.addresses[plan.BACKEND] = f"127.0.0.1:{free_port()}"
        for block in (block for block in BLOCKS if block.page == plan.TOUR):
            assert plan.faults(block) == []
            check_printed(block, follow(reader, block))
        reader.stop()


def check_printed(block, printed):
    if re.search(r"print\(|denoised generate", block.code):
        assert printed.strip()
    for promise in plan.look_up(plan.PRINTS, "\n".join(plan.steps(block))):
        assert re.search(promise, printed, re.MULTILINE), printed
