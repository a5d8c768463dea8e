"""How the files that do the scoring differ between two versions of a suite.

Nobody can tell from code or a rubric whether an edit made it stricter, so every edit here needs accepting.
"""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import msgspec

from evalkit.agents.validation import INTERPRETER
from evalkit.integrations.coding.repository import repository_root
from evalkit.noise.labels import labels_path
from evalkit.records.case import Asserts
from evalkit.records.errors import InputError
from evalkit.records.run import SuiteChange
from evalkit.records.settings import AgentSettings, Suite
from evalkit.running.notebook import notebook_path
from evalkit.scoring.judges.rubric import read_rubric, rubric_files
from evalkit.store.files import read_text
from evalkit.store.suite import judge_names
from evalkit.suite_guard.reach import file_lines, reached_code

_CHECK_NAME = re.compile(r"test|spec|check|verif|valid|lint|expect|golden|(?<![a-z])evals?/", re.IGNORECASE)
_SUITE_PARAMETER = re.compile(r'^suite = (None|"\.")', re.MULTILINE)


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def file_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    yield from _check_code(old, new)
    yield from _check_commands(old, new)
    if _notebook_code(old.folder) != _notebook_code(new.folder):
        yield SuiteChange(kind="code", description="the code of gate.ipynb changed", weakens=True)
    if judge_names(old.cases):
        yield from (SuiteChange(kind="judge", description=text, weakens=True) for text in _judge_files(old, new))


def _asserts(suite: Suite) -> list[Asserts]:
    return [asserts for case in suite.cases for asserts in case.all_asserts]


def _check_code(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    """Only checks that both sides use: dropping one shows as an edit of its case."""
    before, after = ({check for asserts in _asserts(suite) for check in asserts.python} for suite in (old, new))
    for check in sorted(before & after):
        if files := _edited_files(check, old, new):
            yield SuiteChange(
                kind="code", description=f"the code of the check {check} changed, in {files}", weakens=True
            )


def _check_commands(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    """A script or test that `assert.command` names could be gutted. The source that it examines is free to change."""
    root = os.path.relpath(repository_root(new.settings.agent or AgentSettings(), new.folder), new.folder.resolve())
    commands = [asserts.command for asserts in _asserts(old) if asserts.command]
    scripts = {word for command in commands for word in _scripts_in(command)}
    for word in sorted({word.partition("::")[0] for command in commands for word in command}):
        in_suite, in_copy = (_is_edited(Path(start, word), old, new) for start in (".", root))
        if in_suite or in_copy:
            is_check = word in scripts or bool(_CHECK_NAME.search(word)) or (in_suite and root != ".")
            description = f"what assert.command {'runs' if is_check else 'reads'} changed, in {word}"
            yield SuiteChange(kind="code", description=description, weakens=is_check)


def _scripts_in(command: list[str]) -> list[str]:
    """The program, and what follows an interpreter or `run`."""
    runners = [pair for pair in pairwise(command) if pair[0] == "run" or INTERPRETER.fullmatch(Path(pair[0]).name)]
    return [command[0], *(script for _, script in runners)]


def _is_edited(path: Path, old: Suite, new: Suite) -> bool:
    before = file_lines(old.folder / path)
    return bool(before) and before != file_lines(new.folder / path)


def _judge_files(old: Suite, new: Suite) -> Iterator[str]:
    judge = old.settings.judge
    if judge and judge.python and (files := _edited_files(judge.python, old, new)):
        yield f"the code of the judge {judge.python} changed, in {files}"
    before, after = rubric_files(old.folder), rubric_files(new.folder)
    for name in judge_names(old.cases):
        if name in before and (name not in after or read_rubric(before[name]) != read_rubric(after[name])):
            yield f"the rubric of {name} changed"
    relied_on = any(rule.min_kappa is not None for rule in old.settings.rules.values())
    if relied_on and set(file_lines(labels_path(old))) - set(file_lines(labels_path(new))):
        yield f"labels that min_kappa relies on were edited or removed, in {labels_path(old).name}"


def _edited_files(reference: str, old: Suite, new: Suite) -> str:
    before, after = reached_code(reference, old.folder), reached_code(reference, new.folder)
    return ", ".join(sorted(name for name in before | after if before.get(name) != after.get(name)))


def _notebook_code(folder: Path) -> list[str]:
    """Running the notebook or editing its prose leaves this as it is. So does `suite`, which the command sets."""
    path = notebook_path("gate", folder)
    try:
        cells = msgspec.json.decode(read_text(path), type=_Notebook).cells
    except (InputError, msgspec.DecodeError):
        return file_lines(path)
    sources = (_SUITE_PARAMETER.sub("", "".join(cell.source)).strip() for cell in cells if cell.cell_type == "code")
    return [source for source in sources if source]
