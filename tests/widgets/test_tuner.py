import shutil

import pytest

from evalkit.pipeline.gate import gate
from evalkit.pipeline.result import open_result
from evalkit.policy import Drop, error_rates, suggest
from evalkit.store.suite import read_suite
from evalkit.tuning.session import Tuning
from evalkit.tuning.tuner import Tuner
from tests.fakes.widgets import text_of, wait_until


def floor_line(tuner):
    return next(series for series in tuner.chart.figure["data"] if series["name"].startswith("floor"))


@pytest.fixture
def result(support):
    """A passing run, after which neither the agent nor the judge can be called."""
    result = gate(support)
    for name in ("agent.py", "judge.py"):
        (support / name).write_text("raise SystemExit('called')")
    return open_result(result.out)


@pytest.fixture
def open_tuner(result, support, monkeypatch):
    """With no simulation behind the test's back, unless it asks for one."""

    def open_it(*, folder=support, pause_s=3600):
        monkeypatch.setattr("evalkit.tuning.forecast.PAUSE_S", pause_s)
        return Tuner(Tuning(result, folder))

    return open_it


def test_a_floor_flips_the_verdict_and_the_saved_rules_give_the_same_one(open_tuner, result, support):
    tuner, before = open_tuner(), (support / "evalkit.toml").read_text()
    assert (tuner.evaluator, tuner.verdict.status) == ("GoalSuccessRate", "pass")
    tuner.rule.inputs["floor"].value = 0.9900000000000001
    assert "Blocked under these rules" in text_of(tuner.banner)
    assert floor_line(tuner)["x"] == [0.99, 0.99]
    assert "-floor = 0.70+floor = 0.99" in text_of(tuner.bar.diff)
    assert (support / "evalkit.toml").read_text() == before
    tuner.bar.save.click()
    assert (support / "evalkit.toml").read_text() == before.replace("floor = 0.70", "floor = 0.99")
    assert gate(support, saved=result.out).verdict == tuner.verdict


def test_looking_at_every_evaluator_changes_no_rule(open_tuner):
    tuner = open_tuner()
    for _, name in tuner.picker["evaluator"].options:
        tuner.picker["evaluator"].value = name
        assert name in tuner.chart.figure["layout"]["title"]["text"]
    assert tuner.tuning.edit.diff() == []


def test_a_line_is_set_by_moving_it_cleared_by_its_box_and_undone(open_tuner):
    tuner = open_tuner()
    tuner.rule.inputs["has_floor"].value = False
    assert not floor_line(tuner)["visible"]
    tuner.picker["evaluator"].value = "latency"
    tuner.rule.inputs["ceiling"].value = 0.5
    tuner.rule.inputs["on_miss"].value = "fail"
    assert tuner.rule.inputs["has_ceiling"].value
    assert "over the ceiling" in text_of(tuner.banner)
    tuner.undo.click()
    assert (tuner.verdict.status, tuner.tuning.edit.diff()) == ("pass", [])


def test_error_rates_and_the_trade_off_follow_the_last_change(open_tuner, support):
    tuner, suite = open_tuner(pause_s=0.05), read_suite(support)
    tuner.gate["ratchet"].value = "strict"
    tuner.forecast.inputs["by"].value = 0.5
    wait_until(lambda: tuner.forecast.is_current)
    rates = error_rates(suite.cases, suite.baseline, tuner.tuning.policy, drop=Drop(by=0.5))
    assert f"unchanged agent {rates.false_blocks:.1%}" in text_of(tuner.forecast.tiles)
    assert f"chosen drop {rates.catches:.1%}" in text_of(tuner.forecast.tiles)
    assert "42 agent" in text_of(tuner.forecast.tiles)
    points = {series["name"]: len(series["x"]) for series in tuner.forecast.chart.figure["data"]}
    assert points == {"evidence ratchet": 5, "strict ratchet": 1, "these rules": 1}


def test_suggest_moves_the_sliders_or_says_why_it_cannot(open_tuner, support):
    tuner, suite = open_tuner(), read_suite(support)
    tuner.suggest.click()
    suggested = suggest(suite.cases, suite.baseline, suite.settings.policy)
    assert tuner.rule.inputs["delta"].value == suggested.rule("GoalSuccessRate").delta != 0.2
    tuner.gate["ratchet"].value = "strict"
    tuner.suggest.click()
    assert "✕ No floors and deltas can meet" in text_of(tuner.notice.widget)


def test_a_failed_save_says_why_and_keeps_the_sliders(open_tuner, support):
    tuner = open_tuner()
    tuner.rule.inputs["floor"].value = 0.8
    (support / "evalkit.toml").write_text("# rewritten\n")
    tuner.bar.save.click()
    assert "changed on disk" in text_of(tuner.bar.notice.widget)
    assert tuner.rule.inputs["floor"].value == tuner.tuning.policy.rule("GoalSuccessRate").floor == 0.8


def test_without_a_baseline_the_verdict_still_follows(open_tuner, support):
    (support / "baseline.json").unlink()
    tuner = open_tuner(pause_s=0)
    wait_until(lambda: "Run evalkit baseline" in text_of(tuner.forecast.notice.widget))
    tuner.rule.inputs["floor"].value = 1
    assert any("under the floor" in reason for reason in tuner.verdict.reasons)


def test_a_run_older_than_a_case_is_tuned_as_it_was(open_tuner, result, support):
    cases = support / "cases.jsonl"
    cases.write_text(cases.read_text().replace("flickers", "hums"))
    tuner = open_tuner()
    assert "new or edited since the saved run" in tuner.tuning.caveat
    assert tuner.verdict == result.verdict


def test_another_suites_rules_cannot_be_saved_from_this_run(open_tuner, make_suite):
    tuner = open_tuner(folder=make_suite([{"id": "other", "input": "Hi", "expected_trajectory": []}]))
    tuner.rule.inputs["floor"].value = 1
    assert (tuner.bar, tuner.verdict.status) == (None, "blocked")


def test_a_folder_downloaded_from_ci_is_tuned_like_one_made_here(result, support, tmp_path):
    downloaded = shutil.move(result.out, tmp_path / "artifact")
    tuning = Tuning(open_result(downloaded), support)
    assert (tuning.caveat, tuning.verdict()) == ("", result.verdict)
