"""What to call an agent, and how to tell that it has changed."""

import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from evalkit.agents.agent import AgentSource
from evalkit.records.agent_settings import AgentSettings
from evalkit.records.base import fingerprint

CODE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".go", ".rs", ".java", ".rb", ".sh"}
SOURCE_SUFFIXES = CODE_SUFFIXES | {".md", ".txt", ".prompt", ".j2", ".jinja", ".json", ".yaml", ".yml", ".toml"}
NOT_THE_AGENT = frozenset({"evalkit.toml", "baseline.json", "node_modules", "__pycache__"})
WRITTEN_AS_IT_RUNS = re.compile(r"(?<![a-z])(logs?|calls|count|counter|cache)\.(txt|json)$")
MAX_SOURCE_BYTES = 2**22


def describe(source: AgentSource) -> str:
    if not isinstance(source, AgentSettings):
        function = getattr(source, "func", source)
        return str(getattr(function, "__name__", type(function).__name__))
    if source.agentcore:
        return f"AgentCore runtime {source.agentcore.runtime}"
    if source.preset:
        return f"{source.preset} ({source.model})" if source.model else source.preset
    if source.http:
        return source.http.partition("?")[0]
    return source.python or shlex.join(source.command or [])


def agent_fingerprint(source: AgentSource, *, folder: Path) -> str:
    """Covers the settings, the code and prompts in the suite's folder, and those beside any file the settings name."""
    if not isinstance(source, AgentSettings):
        code = describe(source)
        with suppress(TypeError, OSError):
            code = inspect.getsource(getattr(source, "func", source))
        return fingerprint(code)
    if source.is_coding_agent:
        from evalkit.agents.repository import repository_fingerprint

        return fingerprint([source, repository_fingerprint(source, folder)])
    folder = folder.resolve()
    named = _named_files(source, folder)
    files = {*named, *(path for root in {folder, *(path.parent for path in named)} for path in _sources_in(root))}
    return fingerprint([source, {os.path.relpath(path, folder): _digest(path) for path in files}])


def _named_files(settings: AgentSettings, folder: Path) -> list[Path]:
    """Relative paths only: an absolute one is an interpreter or a tool, and its neighbours are not the agent."""
    words = [(settings.python or "").rpartition(":")[0]]
    words += [word for command in (settings.command, settings.serve, settings.deploy) for word in command or ()]
    paths = [(folder / word).resolve() for word in words if re.fullmatch(r"[\w.][\w./ -]{0,200}", word)]
    return [path for path in paths if path.is_file() and path.suffix in SOURCE_SUFFIXES | {""}]


def _sources_in(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        is_output = Path(parent) != root and not {"verdict.json", "traces.jsonl"}.isdisjoint(names)
        if is_output or "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in NOT_THE_AGENT]
        for name in set(names) - NOT_THE_AGENT:
            if Path(name).suffix in SOURCE_SUFFIXES and not WRITTEN_AS_IT_RUNS.search(name):
                yield Path(parent, name)


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.sha256(file.read(MAX_SOURCE_BYTES)).hexdigest()
    return None
