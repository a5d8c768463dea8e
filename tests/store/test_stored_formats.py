"""Files that a released version wrote must open, whole, in every later one. Never edit those in format_1/."""

import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit.noise.study import read_study
from evalkit.trends.history import read_history


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")


def test_a_baseline_and_its_canary_still_describe_their_cases_and_their_judge(stored):
    result = evalkit.gate(stored / "suite", traces=[stored / "run/traces.jsonl"])
    assert (result.status, result.verdict.baseline_score) == ("blocked", 1.0)
    assert [case.baseline_draws for case in result.verdict.cases] == [3, 3]
    assert [group.drifted for group in result.run.canary] == [False] * 6


def test_a_run_reopens_and_is_decided_the_same(stored):
    opened = evalkit.open_result(stored / "run")
    assert (opened.status, opened.regressed, len(list(opened.traces))) == ("blocked", ["refund"], 6)
    again = evalkit.gate(stored / "suite", saved=stored / "run")
    assert (again.status, again.regressed) == ("blocked", ["refund"])


def test_a_history_and_a_noise_study_open(stored):
    assert [entry.status for entry in read_history(stored / "history.jsonl")] == ["blocked"]
    assert read_study(stored / "noise/noise.json").judges["GoalSuccessRate"].sd == 0
