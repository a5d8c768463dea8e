"""A suite's folder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.settings import Settings, Suite
from evalkit.records.trace import FrozenTrace
from evalkit.store.cases import read_numbered_cases
from evalkit.store.documents import Reread, read_document, read_lines, stamped, write_lines
from evalkit.store.files import write_atomic
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted
from evalkit.store.settings import SETTINGS_FILE, read_settings

BASELINE_FILE = "baseline.json"
FROZEN_FILE = "frozen.jsonl"
# The files and folders from which coding agents read their rules.
RULES_FILES = (
    "AGENTS.md",
    "CLAUDE.md",
    "GEMINI.md",
    ".cursorrules",
    ".windsurfrules",
    ".clinerules",
    ".claude/CLAUDE.md",
    ".claude/rules",
    ".cursor/rules",
    ".windsurf/rules",
    ".github/copilot-instructions.md",
    ".github/instructions",
)


def read_baseline(path: Path | str) -> Baseline:
    with _restorable(path):
        baseline = read_document(Path(path), Baseline)
    raise_problems(
        [
            f'{path} (case "{case_id}"): its lists should have one value for each draw; restore the file from git'
            for case_id, entry in baseline.cases.items()
            if not entry.checks
            or any(len(values) != len(entry.checks) for values in entry.judges.values())
            or any(len(values) not in (0, len(entry.checks)) for values in (entry.cost_usd, entry.latency_s))
        ]
    )
    return baseline


def read_frozen(path: Path) -> Iterable[FrozenTrace]:
    def read() -> Iterator[FrozenTrace]:
        with _restorable(path):
            yield from read_lines(path, FrozenTrace) if path.exists() else ()

    return Reread(read)


def write_baseline(folder: Path, baseline: Baseline, frozen: Iterable[FrozenTrace]) -> None:
    """One line a case, so that a diff shows which cases moved."""
    write_lines(folder / FROZEN_FILE, frozen)
    table = msgspec.to_builtins(redacted(baseline))
    entries = [b"    %s: %s" % (_spaced(case_id), _spaced(entry)) for case_id, entry in table.pop("cases").items()]
    head = msgspec.json.format(stamped(msgspec.json.encode(table)), indent=2).removesuffix(b"\n}")
    write_atomic(folder / BASELINE_FILE, b'%s,\n  "cases": {\n%s\n  }\n}\n' % (head, b",\n".join(entries)))


@contextmanager
def _restorable(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        way_out = f"{path}: restore it from git, or delete it and run evalkit baseline"
        raise InputError(*error.problems, way_out) from None


def _spaced(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=0)


def suite_folder(suite: Path | str) -> Path:
    """A suite may be named by its folder or by its `evalkit.toml`."""
    path = Path(suite)
    return path.parent if path.name == SETTINGS_FILE else path


def read_suite(suite: Path | str) -> Suite:
    """`InputError` lists the problems of all its files at once."""
    folder = suite_folder(suite)
    if not (folder / SETTINGS_FILE).is_file():
        raise InputError(f"{folder}: no {SETTINGS_FILE} here; name a suite's folder, or make one with evalkit init")
    problems: list[str] = []
    settings, numbered, baseline = Settings(), [], None
    try:
        settings = read_settings(folder / SETTINGS_FILE)
    except InputError as error:
        problems += error.problems
    cases_path = folder / settings.cases
    try:
        numbered = [] if problems and not cases_path.exists() else read_numbered_cases(cases_path)
    except InputError as error:
        problems += error.problems
    try:
        baseline = _baseline_in(folder)
    except InputError as error:
        problems += error.problems
    raise_problems(problems)
    home = folder.absolute()  # a Python agent may change the working directory
    return Suite(
        folder=home,
        agent_folder=home,
        settings=settings,
        cases=[case for _, case in numbered],
        baseline=baseline,
        frozen=read_frozen(home / FROZEN_FILE),
        case_places={case.id: f"{cases_path}:{line}" for line, case in numbered},
    )


def judge_names(cases: list[Case]) -> list[str]:
    return sorted(named_judges(cases))


def _baseline_in(folder: Path) -> Baseline | None:
    return read_baseline(folder / BASELINE_FILE) if (folder / BASELINE_FILE).exists() else None
