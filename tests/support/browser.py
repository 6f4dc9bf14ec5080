"""Chromium for the slow tests: from the variable CHROMIUM or PATH, else Debian's package."""

import os
import re
import shutil
import subprocess
from urllib.parse import urlsplit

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


@pytest.fixture
def page(browser):
    """A new page. A script error, a breach of its policy or a second origin fails the test."""
    page, faults, origins = browser.new_page(), [], []

    def only_the_first_origin(route):
        origins.append(urlsplit(route.request.url)[:2])
        if origins[-1] == origins[0]:
            route.continue_()
        else:
            route.abort()

    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.route("**/*", only_the_first_origin)
    yield page
    page.close()
    assert [fault for fault in faults if not re.search("status of (4|503)", fault)] == []
    assert len(set(origins)) == 1


def serve_under(page, prefix):
    """Act as a proxy that strips this prefix from each path, and serves no other path."""

    def forward(route):
        url = urlsplit(route.request.url)
        if url.path.startswith(f"{prefix}/"):
            route.fallback(url=url._replace(path=url.path.removeprefix(prefix)).geturl())
        else:
            route.fulfill(status=404)

    page.route("**/*", forward)
