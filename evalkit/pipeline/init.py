"""`init_suite` starts a suite: the example that ships with evalkit, or a bare one for the user's own agent."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from evalkit.integrations.github.workflows import write_workflows
from evalkit.integrations.python_project import keeping_the_build
from evalkit.records.errors import InputError
from evalkit.store.files import packaged, read_text, write_atomic
from evalkit.store.git import top_level
from evalkit.store.settings import SETTINGS_FILE

FIRST_CASE = {"id": "first", "input": "Hello! What can you help me with?", "assert": {"must_match": r"\S"}}

_SETTINGS = """\
# Paths are relative to this file. The cases are in cases.jsonl, one to a line.

[agent]
{agent}

# A case that lists "judges" needs a model to score it:
# [judge]
# model = "..."
"""
_PROXY = """

# See the agent's model calls, and pay only for the cases that a change touches.
[agent.proxy]"""
_HTTP_HINTS = """
# request = { prompt = "{prompt}" }                      # the JSON body that is posted
# answer = "reply.text"                                  # where the answer is in the reply
# headers = { Authorization = "Bearer ${AGENT_TOKEN}" }"""


def init_suite(folder: Path, *, agent: str | None = None, github: bool = False) -> list[Path]:
    """Write a suite with its notebooks, replacing nothing, and return the files written or added to.

    Args:
        folder: Where the suite goes.
        agent: "package.module:name" or "file.py:name" as seen from the working directory, or a URL.
            Without it, the suite is the example.
        github: Also write the workflows. A suite that is already there gains only those.
    """
    written = []
    if agent is not None or not (github and (folder / SETTINGS_FILE).exists()):
        written += _write_suite(folder, _example() if agent is None else _bare_suite(agent, folder))
    if github:
        written += write_workflows(folder)
    return written


def _write_suite(folder: Path, files: dict[str, str]) -> list[Path]:
    for notebook in sorted(packaged("notebooks").glob("*.ipynb")):
        # A notebook with no suite opens the example, which a user's own copy must never do.
        files[notebook.name] = read_text(notebook).replace('"suite = None', '"suite = \\".\\"')
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder}: already has {', '.join(taken)}; name a new folder")
    with keeping_the_build(folder.resolve()) as changed:
        for name, text in files.items():
            write_atomic(folder / name, text)
    return [*(folder / name for name in files), *changed]


def _example() -> dict[str, str]:
    return {path.name: read_text(path) for path in sorted(packaged("data/support").iterdir()) if path.is_file()}


def _bare_suite(agent: str, folder: Path) -> dict[str, str]:
    if agent.startswith(("http://", "https://")):
        table = f"http = {json.dumps(_checked_url(agent), ensure_ascii=False)}{_HTTP_HINTS}"
    else:
        table = f"python = {json.dumps(_from_the_suite(agent, folder), ensure_ascii=False)}{_PROXY}"
    return {SETTINGS_FILE: _SETTINGS.format(agent=table), "cases.jsonl": json.dumps(FIRST_CASE) + "\n"}


def _checked_url(url: str) -> str:
    try:
        host = urlsplit(url).netloc
    except ValueError:
        host = ""
    if not host:
        raise InputError("--agent: the URL has no valid host; write it like http://127.0.0.1:8000/chat")
    if "@" in host:
        raise InputError("--agent: a password in the URL would be committed; leave it out, and set [agent] headers")
    return url


def _from_the_suite(reference: str, folder: Path) -> str:
    """The reference in a form that holds wherever in the repository a command is run."""
    source, _, name = reference.rpartition(":")
    words = [*name.split("."), *([] if source.endswith(".py") else source.split("."))]
    if not all(word.isidentifier() for word in words):
        raise InputError(f'--agent: "{reference}" is not package.module:name, file.py:name or an http(s) URL')
    file = Path(source) if source.endswith(".py") else _file_off_the_import_path(source)
    if file is None:
        return reference
    if not file.is_file():
        raise InputError(f"--agent: {source}: no such file; give its path from the current folder")
    return f"{Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()}:{name}"


def _file_off_the_import_path(module: str) -> Path | None:
    """A module of the current folder or its src, where CI would not find it by name: it starts at the root."""
    is_at_root = top_level(Path.cwd()) in (None, Path.cwd())
    for root in ("src",) if is_at_root else (".", "src"):
        path = Path(root, *module.split("."))
        if file := next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None):
            return file
    return None
