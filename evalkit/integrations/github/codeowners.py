"""The CODEOWNERS lines that make a change to the gate wait for a review."""

import re
from pathlib import Path

from evalkit.integrations.github.workflows import WORKFLOWS_FOLDER, workflow_name
from evalkit.store.files import read_text
from evalkit.store.git import git_answer

UNKNOWN_OWNER = "@your-org/your-team"

# GitHub reads only the first of these that exists.
_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")
_ROOT_SUITE_FILES = ("evalkit.toml", "baseline.json", "frozen.jsonl", "gate.ipynb", "rubrics/")
_RULE = re.compile(r"^[ \t]*((?:\\ |[^\s#])+)([^#\n]*)", re.MULTILINE)
_REMOTE_OWNER = re.compile(r"github\.com[:/]([\w-]+)/")


def codeowners_path(repository: Path) -> Path:
    paths = [repository / place for place in _PLACES]
    return next((path for path in paths if path.exists()), paths[0])


def missing_lines(repository: Path, suite: Path, cases_file: str) -> str:
    """What to append. The last matching line wins, so whoever owns these paths already keeps them."""
    path = codeowners_path(repository)
    text = read_text(path) if path.exists() else ""
    rules = {pattern: owners.strip() for pattern, owners in _RULE.findall(text)}
    guarded = [f"{suite.as_posix()}/"] if suite.parts else [*_ROOT_SUITE_FILES, cases_file]
    guarded.append(f"{WORKFLOWS_FOLDER.as_posix()}/{workflow_name(suite)}*.yml")
    patterns = {"/" + name.replace(" ", r"\ "): name for name in guarded}
    lines = [
        f"{pattern} {_present_owners(name, rules) or _repository_owner(repository)}\n"
        for pattern, name in patterns.items()
        if pattern not in rules
    ]
    return "\n" * bool(lines and text and not text.endswith("\n")) + "".join(lines)


def _present_owners(name: str, rules: dict[str, str]) -> str:
    for pattern, owners in reversed(rules.items()):
        folder = pattern.strip("/*")
        if not folder or Path(name).is_relative_to(folder):
            return owners
    return ""


def _repository_owner(repository: Path) -> str:
    owner = _REMOTE_OWNER.search(git_answer("remote", "get-url", "origin", cwd=repository) or "")
    return f"@{owner[1]}" if owner else UNKNOWN_OWNER
