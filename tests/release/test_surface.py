"""A program written against a release keeps working in every later one."""

from pathlib import Path

from tests.release.surface import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(set(surface()) - PINNED) == [], "Document it, and add it to surface.txt."
