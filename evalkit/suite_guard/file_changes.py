"""How the files that do the scoring differ between two versions of a suite.

Nobody can tell from code or a rubric whether an edit made it stricter, so every edit here needs accepting.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import msgspec

from evalkit.agents.fingerprint import file_lines, is_suite_file
from evalkit.agents.reach import Code
from evalkit.agents.validation import INTERPRETER
from evalkit.integrations.jupyter.notebook import notebook_path
from evalkit.noise.labels import labels_path
from evalkit.records.base import fingerprint
from evalkit.records.case import Asserts
from evalkit.records.errors import InputError
from evalkit.records.run import SuiteChange
from evalkit.records.settings import AgentSettings, Suite, Version
from evalkit.running.setup import RunSetup
from evalkit.scoring.judges.rubric import read_rubric, rubric_files
from evalkit.store.files import packaged, read_text
from evalkit.store.suite import judge_names, repository_root

_CHECK_NAME = re.compile(r"test|spec|check|verif|valid|lint|expect|golden|(?<![a-z])evals?/", re.IGNORECASE)
_SUITE_PARAMETER = re.compile(r'^suite = (None|"\.")', re.MULTILINE)
# The code of each gate.ipynb that an earlier evalkit gave to suites.
_EARLIER_NOTEBOOKS = frozenset({"ef4121133f688725"})


class _Cell(msgspec.Struct):
    """A notebook's cell, without its outputs."""

    cell_type: str
    source: str | list[str]


class _Notebook(msgspec.Struct):
    """A notebook, as far as it decides what runs."""

    cells: list[_Cell]


def file_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    yield from _code_changes(old, new)
    yield from _check_commands(old, new)
    if _notebook_code(old.folder) != _notebook_code(new.folder):
        yield SuiteChange(kind="code", description="the code of gate.ipynb changed", weakens=True)
    if judge_names(old.cases):
        yield from (SuiteChange(kind="judge", description=text, weakens=True) for text in _judge_files(old, new))


def data_changes(fork: Version, setup: RunSetup) -> Iterator[SuiteChange]:
    """Edits to the files and folders that the suite's functions opened in this run.

    A function that did not get to run on all its cases is taken to read every folder that its code names.
    """
    tree, old, new = fork.tree, fork.suite.folder.resolve(), setup.suite.agent_folder.resolve()
    edited = {tree.root / path.relative_to(tree.repository) for path in setup.code.edited(tree)}
    folders = {folder for path in edited for folder in path.parents}
    listed_already = " ".join(change.description for change in setup.run.suite_changes)
    ran, read = {case.id for case in setup.cases}, setup.code.all_read(with_output=True)
    idle = replace(fork.suite, cases=[case for case in fork.suite.cases if case.id not in ran]).scoring_functions
    known = {case.id for case in fork.suite.cases}
    grown = replace(setup.suite, cases=[case for case in setup.cases if case.id not in known]).scoring_functions

    def now(path: Path) -> Path:
        if path.is_relative_to(old):
            return new / path.relative_to(old)
        return tree.repository / path.relative_to(tree.root)

    for reference, role in fork.suite.scoring_functions.items():
        reach = setup.code.at(old).reach(reference)
        paths = {Path(os.path.normpath(old / name)) for name in read.get(reference, ())}
        paths |= {Path(os.path.normpath(path)) for path in reach.named_files if not is_suite_file(path)}
        if reference in idle or (role == "judge" and not setup.judge):
            named = {path.resolve() for path in reach.named_paths() if path.is_dir()} - {old, *old.parents}
            paths |= {path for path in edited if path.suffix != ".py" and path.is_file() and named & set(path.parents)}
        # A case that the change adds may bring a file of its own.
        files = [path for path in paths & edited if path.exists() or reference not in grown]
        changed = [path for path in files if setup.code.is_output(now(path)) or _content(path) != _content(now(path))]
        changed += [path for path in paths & folders if _has_other_entries(path, now(path), edited)]
        names = ", ".join(sorted(map(reach.name_of, changed)))
        if names and f"the {role} {reference} changed, in {names}" not in listed_already:
            description = f"what the {role} {reference} reads changed, in {names}"
            yield SuiteChange(kind="judge" if role == "judge" else "code", description=description, weakens=True)


def _content(path: Path) -> list[str] | None:
    return file_lines(path) if path.is_file() else None


def _has_other_entries(before: Path, after: Path, edited: set[Path]) -> bool:
    names = {path.relative_to(before).parts[0] for path in edited if before in path.parents}
    return any((before / name).exists() != (after / name).exists() for name in names)


def _asserts(suite: Suite) -> list[Asserts]:
    return [asserts for case in suite.cases for asserts in case.all_asserts]


def _code_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    """Only functions that both sides use: dropping one shows as an edit of its case or its table."""
    old_code, new_code = (Code(each.folder, (each.settings.agent or AgentSettings()).python) for each in (old, new))
    kept = new.scoring_functions
    for reference, role in sorted(old.scoring_functions.items()):
        before, after = (old_code.parts(reference), new_code.parts(reference)) if reference in kept else ({}, {})
        if files := ", ".join(sorted(name for name in before | after if before.get(name) != after.get(name))):
            description = f"the code of the {role} {reference} changed, in {files}"
            yield SuiteChange(kind="judge" if role == "judge" else "code", description=description, weakens=True)


def _check_commands(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    """A script or test that `assert.command` names could be gutted. The source that it examines is free to change."""
    root = os.path.relpath(repository_root(new.settings.agent, new.folder), new.folder.resolve())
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
    before, after = rubric_files(old.folder), rubric_files(new.folder)
    for name in judge_names(old.cases):
        if name in before and (name not in after or read_rubric(before[name]) != read_rubric(after[name])):
            yield f"the rubric of {name} changed"
    relied_on = any(rule.min_kappa is not None for rule in old.settings.rules.values())
    if relied_on and set(file_lines(labels_path(old))) - set(file_lines(labels_path(new))):
        yield f"labels that min_kappa relies on were edited or removed, in {labels_path(old).name}"


def _notebook_code(folder: Path) -> list[str]:
    """Running the notebook or editing its prose leaves this as it is. So does `suite`, which the command sets.

    An untouched copy from an earlier evalkit counts as today's.
    """
    path = notebook_path("gate", folder)
    try:
        cells = msgspec.json.decode(read_text(path), type=_Notebook).cells
    except (InputError, msgspec.DecodeError):
        return file_lines(path)
    sources = (_SUITE_PARAMETER.sub("", "".join(cell.source)).strip() for cell in cells if cell.cell_type == "code")
    code = [source for source in sources if source]
    is_outdated = fingerprint(code) in _EARLIER_NOTEBOOKS and folder != packaged("notebooks")
    return _notebook_code(packaged("notebooks")) if is_outdated else code
