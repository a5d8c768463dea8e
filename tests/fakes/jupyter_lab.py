"""A real JupyterLab on loopback, with settings of its own, and the steps that a person takes in it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.conftest import CHROMIUM_FLAGS

PATIENCE_MS = 120_000

expect.set_options(timeout=PATIENCE_MS)

_FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
_NOTEBOOK = "window.jupyterapp?.shell.currentWidget"


@dataclass(frozen=True)
class Lab:
    root: Path
    url: str
    token: str

    def run_all(self, page, notebook):
        """Open the notebook, which is under `root`, and run it. No cell may raise."""
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{self.url}lab/tree/{notebook.relative_to(self.root).as_posix()}?token={self.token}&reset")
        _wait_for_the_kernel(page)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        run_all_again(page)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    """The control with this label, of those that can be seen."""
    return page.get_by_label(label, exact=True).locator("visible=true")


def run_all_again(page):
    _execute(page, "notebook:run-all-cells")
    errors = page.evaluate(f"""{_NOTEBOOK}.model.toJSON().cells
        .flatMap(cell => cell.outputs ?? []).filter(output => output.output_type === 'error')""")
    assert not errors, errors
    _wait_for_the_panels(page)


def run_cell(page, cell_id):
    page.evaluate(
        f"id => {{ const n = {_NOTEBOOK}.content; n.activeCellIndex = n.widgets.findIndex(c => c.model.id === id) }}",
        cell_id,
    )
    _execute(page, "notebook:run-cell")


def cell_count(page):
    return page.evaluate(f"{_NOTEBOOK}.model.cells.length")


def reload_page(page):
    """Save the notebook and load the page again. The kernel lives on."""
    _execute(page, "docmanager:save")
    page.goto(page.url.partition("?")[0])
    _wait_for_the_kernel(page)
    _wait_for_the_panels(page)


def restart_kernel(page):
    page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")
    _wait_for_the_kernel(page)


def end_kernel(page):
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


def switch_tab_and_back(page):
    notebook = page.evaluate(f"{_NOTEBOOK}.id")
    _execute(page, "launcher:create")
    expect(page.locator(".jp-Notebook")).to_be_hidden()
    # A hidden chart is resized on a later frame, and only the frames can tell that it has been.
    page.set_viewport_size(page.viewport_size | {"width": page.viewport_size["width"] - 1})
    page.evaluate("async () => { for (let n = 0; n < 20; n++) await new Promise(requestAnimationFrame) }")
    page.evaluate("id => jupyterapp.shell.activateById(id)", notebook)
    expect(page.locator(".jp-Notebook")).to_be_visible()


def tab_to(page, target):
    """Press Tab until the target has the focus."""
    expect(target).to_be_visible()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {target}")


def _execute(page, command):
    page.evaluate("async command => { await jupyterapp.commands.execute(command) }", command)


def _wait_for_the_panels(page):
    expect(page.locator(".ek-panel").first).to_be_attached()
    expect(page.locator(".ek-panel:not(:has(.ek-style style))")).to_have_count(0)


def _wait_for_the_kernel(page):
    page.wait_for_function(f"{_NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")


@contextmanager
def jupyter_lab(root):
    with tempfile.TemporaryDirectory() as scratch:
        home, token = Path(scratch), secrets.token_hex(16)
        for plugin, values in _SETTINGS.items():
            path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(values))
        env = {name: str(home / name) for name in _FOLDERS}
        env |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTER_TOKEN": token}
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            "--LabApp.expose_app_in_browser=True",
        ]
        command = [sys.executable, "-m", "jupyterlab", *options]
        with (home / "log").open("w") as log:
            server = subprocess.Popen(command, cwd=root, env=os.environ | env, stdout=log, stderr=log)
        try:
            yield Lab(root, _url_of(server, home), token)
        finally:
            server.terminate()
            server.wait()


@contextmanager
def lab_page(root, notebook, *, height):
    """For a script: a server, a browser, and a page on which the notebook has been run."""
    with jupyter_lab(root) as lab, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_context(viewport={"width": 1280, "height": height}).new_page()
        lab.run_all(page, notebook)
        yield page


def _url_of(server, home):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        for path in (home / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
            if (text := path.read_text()).rstrip().endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.05)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")
