"""Every link and every source file that the docs name is there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_walk_through_the_code_names_real_files():
    named = re.findall(r"`([\w/]+\.(?:py|lua))`", (ROOT / "docs" / "architecture.md").read_text())
    files = [str(f) for root in ("protocol", "client", "worker") for f in (ROOT / root).rglob("*")]
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
