"""Changes that each add to the baseline, merged as GitHub merges them: with no merge driver."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from evalkit.noise.labels import read_labels
from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.errors import InputError
from evalkit.records.score import JudgeIdentity
from evalkit.running.setup import RunOptions
from evalkit.scoring.judges.rubric import read_rubric
from evalkit.store.suite import ADDITIONS_FOLDER, read_baseline, read_frozen, read_suite, write_addition, write_baseline
from evalkit.trends.history import read_history
from tests.fakes.ci_suite import BAD_AGENT, CASES, case, cases_text, suite_files
from tests.fakes.git_repository import GitRepository

STORED = Path(__file__).parents[1] / "store/format_1/suite"


def measure_on(repository, branch, cases, *, new=True):
    """Commit only the baseline's files, so that any conflict is theirs."""
    repository.git("switch", "--quiet", "--create", branch, "main")
    repository.write({"cases.jsonl": cases_text(cases)})
    update_baseline(RunOptions(suite=repository.path), new=new)
    repository.git("restore", "cases.jsonl")
    repository.commit()


def merge(repository, cases):
    repository.git("merge", "--quiet", "--no-edit", "one")
    repository.commit({"cases.jsonl": cases_text(cases)})
    return read_suite(repository.path)


@pytest.fixture
def repository(tmp_path):
    repository = GitRepository(tmp_path / "repository")
    repository.write(suite_files())
    update_baseline(RunOptions(suite=repository.path))
    repository.commit()
    return repository


def test_two_changes_that_append_a_case_and_both_measure_a_third_merge_and_are_held(repository):
    shared, one, two = case("shared"), case("refund-one"), case("two")
    measure_on(repository, "one", [*CASES, shared, one])
    measure_on(repository, "two", [*CASES, shared, two])
    suite = merge(repository, [*CASES, shared, one, two])
    ids = sorted(each.id for each in suite.cases)
    assert sorted(suite.baseline.cases) == sorted(trace.case_id for trace in suite.frozen) == ids
    assert gate(repository.path, base="main").status == "pass"

    repository.write({"agent.py": BAD_AGENT})
    result = gate(repository.path, base="HEAD")
    assert [each.baseline_passes for each in result.verdict.cases if each.case_id == "refund-one"] == [10]
    assert result.status == "blocked"


def test_an_addition_merges_with_a_baseline_that_was_recorded_again_and_the_next_takes_it_in(repository):
    measure_on(repository, "one", [*CASES, case("one")])
    measure_on(repository, "two", CASES, new=False)
    assert "one" in merge(repository, [*CASES, case("one")]).baseline.cases
    update_baseline(RunOptions(suite=repository.path))
    assert not (repository.path / ADDITIONS_FOLDER).exists()
    assert "one" in json.loads((repository.path / "baseline.json").read_text())["cases"]


def test_an_edited_case_gets_its_new_entry_and_only_its_new_trace(repository):
    repository.write({"cases.jsonl": cases_text([*CASES[:2], case("refund", prompt="a refund")])})
    update_baseline(RunOptions(suite=repository.path), new=True)
    assert update_baseline(RunOptions(suite=repository.path), new=True) is None
    assert [trace.output for trace in read_suite(repository.path).frozen if trace.case_id == "refund"] == ["a refund"]


def test_a_suite_stored_by_the_first_release_merges_too(tmp_path):
    repository = GitRepository(tmp_path / "repository")
    shutil.copytree(STORED, repository.path, dirs_exist_ok=True)
    repository.commit()
    before = read_baseline(repository.path / "baseline.json")
    entry = next(iter(before.cases.values()))
    for name in ("one", "two"):
        repository.git("switch", "--quiet", "--create", name, "main")
        write_addition(repository.path, replace(before, cases={name: entry}), [])
        repository.commit()
    repository.git("merge", "--quiet", "--no-edit", "one")
    assert read_baseline(repository.path / "baseline.json").cases == before.cases | {"one": entry, "two": entry}


def test_an_addition_neither_lowers_an_entry_nor_outlives_its_judge(tmp_path):
    def entry(check, **judges):
        return BaselineEntry(fingerprint="same", checks=[check], judges=judges)

    def judge(mark):
        return JudgeIdentity(model="m", fingerprints={"Tone": mark})

    write_baseline(tmp_path, Baseline(judge=judge("new"), cases={"a": entry(1)}), [])
    added = {"a": entry(0), "b": entry(1, Tone=[1.0]), "c": entry(0)}
    write_addition(tmp_path, Baseline(judge=judge("old"), cases=added), [])
    assert read_baseline(tmp_path / "baseline.json") == Baseline(
        judge=judge("new"), cases={"a": entry(1), "c": entry(0)}
    )


READERS = {
    "evalkit.toml": lambda path: read_suite(path.parent),
    "cases.jsonl": lambda path: read_suite(path.parent),
    "baseline.json": lambda path: read_suite(path.parent),
    "frozen.jsonl": lambda path: list(read_frozen(path)),
    "history.jsonl": read_history,
    "labels.jsonl": read_labels,
    "labels.csv": read_labels,
    "Tone.txt": read_rubric,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_conflict_markers_are_named_with_their_line(repository, name, ending):
    path = repository.path / name
    lines = path.read_text().splitlines() if path.exists() else ["case_id,judge,label" if ".csv" in name else "{}"]
    path.write_bytes(ending.join([lines[0], "<<<<<<< HEAD", *lines[1:], "=======", ">>>>>>> topic", ""]).encode())
    with pytest.raises(InputError, match=f"{name}:2: a git conflict marker"):
        READERS[name](path)


def test_markers_inside_a_prompt_and_an_underlined_heading_are_no_conflict(repository):
    prompt = "Resolve:\n<<<<<<< a\n=======\n>>>>>>> b"
    repository.write({"cases.jsonl": cases_text([case("merge", prompt=prompt)]), "Tone.md": "Manners\n======="})
    assert read_suite(repository.path).cases[0].prompt == prompt
    assert read_rubric(repository.path / "Tone.md") == "Manners\n======="
