import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def missing(reason):
    """On a laptop a missing tool skips the test. In CI it must not."""
    (pytest.fail if os.environ.get("EVALKIT_TEST_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpus").is_dir():
        missing("the corpus of real files is not beside this checkout, in ../shared")
    return folder


@pytest.fixture(scope="session")
def run_evalkit():
    def run(*args, cwd=None, env=None):
        return subprocess.run(
            [sys.executable, "-P", "-m", "evalkit", *map(str, args)],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def make_suite(tmp_path):
    def make(cases, toml="", files=None, name="suite"):
        contents = {"evalkit.toml": toml, "cases.jsonl": "".join(json.dumps(case) + "\n" for case in cases)}
        for relative, text in (contents | (files or {})).items():
            path = tmp_path / name / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return tmp_path / name

    return make


@pytest.fixture(scope="module")
def browser():
    """One a module: while Playwright is open, its event loop occupies the main thread."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        missing("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A page that can reach only files and loopback. Anything else it asks for is in `outside_requests`."""

    def is_outside(url):
        parts = urlsplit(url)
        return parts.scheme not in ("file", "data", "blob") and parts.hostname != "127.0.0.1"

    def refuse(route):
        page.outside_requests.append(route.request.url)
        route.abort()

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.outside_requests = []
        page.route(is_outside, refuse)
        yield page
