"""A suite's folder."""

from pathlib import Path

from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.suite import Settings, Suite
from evalkit.store.baseline import BASELINE_FILE, FROZEN_FILE, read_baseline, read_frozen
from evalkit.store.cases import read_numbered_cases
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.strict import raise_problems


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
