"""A scratch project with a suite in `evals`, for tests of what a change to the project does."""

import json
import sys

from tests.fakes.git_repository import GitRepository

PYTHON_AGENT = '[agent]\npython = "agent.py:answer"\n'
COMMAND_AGENT = f'[agent]\ncommand = [{json.dumps(sys.executable)}, "agent.py"]\n'
ONE_DRAW = "[run]\ndraws = 1\n"
MAIN = "\nif __name__ == '__main__':\n    print(answer(input()))\n"
# What `pip install -e` leaves for setuptools: a finder that knows the package's place in the working tree.
EDITABLE_FINDER = """\
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(self, name, path=None, target=None):
        return spec_from_file_location(name, {place!r} + "/__init__.py") if name == "shop" else None

sys.meta_path.append(Finder())
"""


def project(tmp_path, files, *, settings=PYTHON_AGENT + ONE_DRAW, ids="ab", **keys):
    """The committed repository. Each case has the `keys`, and without any it wants the answer "good"."""
    repository = GitRepository(tmp_path / "repository")
    cases = "".join(
        json.dumps({"id": name, "input": name} | (keys or {"assert": {"contains": "good"}})) + "\n" for name in ids
    )
    suite = {
        "evals/evalkit.toml": settings,
        "evals/cases.jsonl": cases,
        "evals/agent.py": "def answer(p): return 'good'",
    }
    repository.commit({".gitignore": "__pycache__\n.env\nbuild\n"} | suite | files)
    return repository


def install_editable(tmp_path, package, monkeypatch):
    """Every Python that is started from now on finds `shop` at this place, through no entry of its path."""
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks/sitecustomize.py").write_text(EDITABLE_FINDER.format(place=str(package)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hooks"))


def codes(result):
    return {finding.code for finding in result.verdict.findings}
