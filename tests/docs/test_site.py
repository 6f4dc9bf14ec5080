"""The manual builds with MkDocs in strict mode."""

import shutil
import subprocess
import sys

from tests.docs.manual import ROOT


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_the_site_builds_with_the_files_that_it_links_to(tmp_path):
    done = build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    link = "repository/examples/backend/app.py.html"
    assert f'href="{link}"' in (tmp_path / "backend.html").read_text()
    assert "from fastapi import" in (tmp_path / link).read_text()


def test_a_link_to_a_missing_file_fails_the_build(tmp_path):
    for folder in ("docs", "scripts"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "scripts/mkdocs_hooks.py", tmp_path / "scripts")
    (tmp_path / "mkdocs.yml").write_text((ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0])
    (tmp_path / "docs/index.md").write_text("[A file](../gone.py)")
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0 and "gone.py" in done.stderr
