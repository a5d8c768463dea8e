"""How the files that do the scoring differ between two versions of a suite.

Nobody can tell from code or a rubric whether an edit made it stricter, so every edit here needs accepting.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from evalkit.agents.repository import repository_root
from evalkit.pipeline.base_reach import file_lines, reached_code
from evalkit.pipeline.notebook import notebook_path
from evalkit.records.agent_settings import AgentSettings
from evalkit.records.case import Asserts
from evalkit.records.errors import InputError
from evalkit.records.run import SuiteChange
from evalkit.records.suite import Suite
from evalkit.scoring.judges.prompt import read_rubric, rubric_files
from evalkit.store.files import read_text
from evalkit.store.labels import labels_path
from evalkit.store.suite import judge_names


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def file_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    for name, description in [*_check_code(old, new), *_check_commands(old, new)]:
        yield SuiteChange(kind="code", description=f"{description} changed, in {name}", weakens=True)
    if _notebook_code(old.folder) != _notebook_code(new.folder):
        yield SuiteChange(kind="code", description="the code of gate.ipynb changed", weakens=True)
    if judge_names(old.cases):
        yield from (SuiteChange(kind="judge", description=text, weakens=True) for text in _judge_files(old, new))


def _asserts(suite: Suite) -> list[Asserts]:
    return [case.asserts for case in suite.cases if case.asserts]


def _check_code(old: Suite, new: Suite) -> Iterator[tuple[str, str]]:
    """Only checks that both sides use: dropping one shows as an edit of its case."""
    before, after = ({check for asserts in _asserts(suite) for check in asserts.python} for suite in (old, new))
    for check in sorted(before & after):
        if files := _edited_files(check, old, new):
            yield files, f"the code of the check {check}"


def _check_commands(old: Suite, new: Suite) -> Iterator[tuple[str, str]]:
    """`assert.command` runs in a copy of the working tree, so a script or test that it names could be gutted."""
    root = repository_root(new.settings.agent or AgentSettings(), new.folder)
    starts = [".", os.path.relpath(root, new.folder.resolve())]
    for word in sorted({word.partition("::")[0] for asserts in _asserts(old) for word in asserts.command}):
        versions = [[file_lines(suite.folder / start / word) for suite in (old, new)] for start in starts]
        if any(before and before != after for before, after in versions):
            yield word, "what assert.command runs"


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
    """Running the notebook or editing its prose leaves this as it is."""
    path = notebook_path("gate", folder)
    try:
        cells = msgspec.json.decode(read_text(path), type=_Notebook).cells
    except (InputError, msgspec.DecodeError):
        return file_lines(path)
    sources = ("".join(cell.source).strip() for cell in cells if cell.cell_type == "code")
    return [source for source in sources if source]
