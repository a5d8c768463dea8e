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

from playwright.sync_api import sync_playwright

from tests.conftest import CHROMIUM_FLAGS

PATIENCE_MS = 120_000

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
        page.wait_for_function(f"{_NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        errors = page.evaluate(f"""{_NOTEBOOK}.model.toJSON().cells
            .flatMap(cell => cell.outputs ?? []).filter(output => output.output_type === 'error')""")
        assert not errors, errors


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
