"""Chromium for the slow tests: from the variable CHROMIUM or PATH, else Debian's package."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    def find():
        names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
        return next(filter(None, map(shutil.which, names)), None)

    if not find() and shutil.which("apt-get"):
        apt = [*(["sudo", "-n"] if os.geteuid() else []), "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "-y", "--no-install-recommends", "chromium"], check=True)
    if not find():
        pytest.skip("Put chromium on PATH, or name it in the variable CHROMIUM.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find())
