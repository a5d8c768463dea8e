import pickle
import shutil

import pytest

from evalkit.pipeline.gate import gate
from evalkit.pipeline.init import init_suite
from evalkit.pipeline.result import open_result
from evalkit.policy import Drop, error_rates, suggest
from evalkit.records.policy import Rule
from evalkit.store.cases import parse_case
from evalkit.store.suite import read_suite
from evalkit.tuning.session import Tuning
from evalkit.tuning.tuner import Tuner
from tests.fakes.widgets import click_and_wait, text_of, wait_until


def floor_line(tuner):
    return next(series for series in tuner.chart.figure["data"] if series["name"].startswith("floor"))


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated") / "support"
    init_suite(folder)
    assert gate(folder)
    return folder


@pytest.fixture
def support(gated, tmp_path):
    return shutil.copytree(gated, tmp_path / "support")


@pytest.fixture
def result(support, monkeypatch):
    """A passing run, after which nothing can run the agent or the judge."""
    monkeypatch.setattr("evalkit.running.runner.Runner.complete", None)
    return open_result(support / ".evalkit" / "gate")


@pytest.fixture
def open_tuner(result, support, monkeypatch):
    """With no simulation behind the test's back, unless it asks for one."""

    def open_it(*, folder=support, pause_s=3600, of=result):
        monkeypatch.setattr("evalkit.tuning.forecast.PAUSE_S", pause_s)
        opened.append(Tuner(Tuning(of, folder)))
        return opened[-1]

    opened = []
    yield open_it
    for tuner in opened:
        tuner.forecast.close()


def type_in(tuner, name, text):
    tuner.rule.dials[name].field.widget.value = text


def shown(tuner, name):
    return tuner.rule.dials[name].field.widget.value


def add_rules(support, text):
    (support / "evalkit.toml").write_text((support / "evalkit.toml").read_text() + text)


def test_a_floor_flips_the_verdict_and_the_saved_rules_give_the_same_one(open_tuner, result, support):
    tuner, before = open_tuner(), (support / "evalkit.toml").read_text()
    assert (tuner.evaluator, tuner.verdict.status) == ("GoalSuccessRate", "pass")
    tuner.rule.dials["floor"].slider.value = 99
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
    tuner.rule.inputs["floor"].value = False
    assert not floor_line(tuner)["visible"]
    tuner.picker["evaluator"].value = "latency"
    type_in(tuner, "ceiling", "0.5")
    tuner.rule.inputs["on_miss"].value = "fail"
    assert tuner.rule.inputs["ceiling"].value
    assert "over the ceiling" in text_of(tuner.banner)
    tuner.undo.click()
    assert (tuner.verdict.status, tuner.tuning.edit.diff()) == ("pass", [])


def test_error_rates_and_the_trade_off_follow_the_last_change(open_tuner, support):
    tuner, suite = open_tuner(pause_s=0.05), read_suite(support)
    tuner.gate["ratchet"].value = "strict"
    tuner.forecast.by.field.widget.value = "50%"
    wait_until(lambda: tuner.forecast.is_current)
    rates = error_rates(suite.cases, suite.baseline, tuner.tuning.edit.policy, drop=Drop(by=0.5))
    assert f"unchanged agent {rates.false_blocks:.1%}" in text_of(tuner.forecast.tiles)
    assert f"chosen drop {rates.catches:.1%}" in text_of(tuner.forecast.tiles)
    assert f"{rates.agent_calls:.0f} agent" in text_of(tuner.forecast.tiles)
    points = {series["name"]: len(series["x"]) for series in tuner.forecast.chart.figure["data"]}
    assert points == {"evidence ratchet": 5, "strict ratchet": 1, "these rules": 1}


def test_suggest_moves_the_sliders_or_says_why_it_cannot(open_tuner, support):
    tuner, suite = open_tuner(), read_suite(support)
    click_and_wait(tuner.suggest)
    suggested = suggest(suite.cases, suite.baseline, suite.settings.policy)
    assert float(shown(tuner, "delta")) == suggested.rule("GoalSuccessRate").delta != 0.2
    tuner.gate["ratchet"].value = "strict"
    click_and_wait(tuner.suggest)
    assert "✕ No floors and deltas can meet" in text_of(tuner.notice.widget)


def test_a_failed_save_says_why_and_keeps_the_sliders(open_tuner, support):
    tuner = open_tuner()
    type_in(tuner, "floor", "0.8")
    (support / "evalkit.toml").write_text("# rewritten\n")
    tuner.bar.save.click()
    assert "changed on disk" in text_of(tuner.bar.notice.widget)
    assert float(shown(tuner, "floor")) == tuner.tuning.edit.policy.rule("GoalSuccessRate").floor == 0.8


def test_without_a_baseline_the_verdict_still_follows(open_tuner, support):
    (support / "baseline.json").unlink()
    tuner = open_tuner(pause_s=0)
    wait_until(lambda: "Run evalkit baseline" in text_of(tuner.forecast.notice.widget))
    type_in(tuner, "floor", "1")
    assert any("under the floor" in reason for reason in tuner.verdict.reasons)


def test_a_run_older_than_a_case_is_tuned_as_it_was(open_tuner, result, support):
    cases = support / "cases.jsonl"
    cases.write_text(cases.read_text().replace("flickers", "hums"))
    tuner = open_tuner()
    assert "new or edited since the saved run" in tuner.tuning.caveat
    assert tuner.verdict == result.verdict


def test_another_suites_rules_cannot_be_saved_from_this_run(open_tuner, make_suite):
    tuner = open_tuner(folder=make_suite([{"id": "other", "input": "Hi", "expected_trajectory": []}]))
    type_in(tuner, "floor", "1")
    assert (tuner.bar.widget.layout.display, tuner.verdict.status) == ("none", "blocked")


def test_a_folder_downloaded_from_ci_is_tuned_like_one_made_here(result, support, tmp_path):
    downloaded = shutil.move(result.out, tmp_path / "artifact")
    tuning = Tuning(open_result(downloaded), support)
    assert (tuning.caveat, tuning.verdict()) == ("", result.verdict)


def test_clearing_a_box_and_ticking_it_again_gives_the_same_rule(open_tuner, support):
    add_rules(support, '[rules.latency]\nceiling = 3\non_miss = "fail"\n')
    tuner = open_tuner()
    tuner.picker["evaluator"].value = "latency"
    tuner.rule.inputs["ceiling"].value = False
    assert "no rule to save" in tuner.rule.hint.value
    tuner.rule.inputs["ceiling"].value = True
    assert (tuner.tuning.edit.diff(), tuner.rule.inputs["on_miss"].label) == ([], "Block")


def test_a_hard_rule_shows_as_hard_and_its_floor_starts_at_the_one_in_force(open_tuner, make_suite, monkeypatch):
    monkeypatch.undo()
    code = "def answer(prompt):\n    return 'Hi'\ndef score(name, case, trace):\n    return 0.0"
    settings = '[agent]\npython = "code_.py:answer"\n[judge]\npython = "code_.py:score"\n'
    folder = make_suite([{"id": "a", "input": "Hi", "judges": ["Harmfulness"]}], settings, {"code_.py": code})
    tuner = open_tuner(folder=folder, of=gate(folder))
    assert (tuner.evaluator, tuner.rule.inputs["on_miss"].label) == ("Harmfulness", "Block on any one draw")
    tuner.rule.inputs["floor"].value = True
    assert (tuner.tuning.edit.policy.rule("Harmfulness").floor, tuner.verdict.status) == (0.5, "blocked")


def test_any_ceiling_can_be_typed_and_choices_stay_in_whatever_order_they_are_made(open_tuner):
    tuner = open_tuner()
    tuner.picker["evaluator"].value = "latency"
    tuner.rule.inputs["delta"].value = False
    type_in(tuner, "ceiling", "30")
    assert tuner.tuning.edit.policy.rules["latency"] == Rule(ceiling=30, on_miss="warn")
    tuner.picker["evaluator"].value = "checks"
    tuner.rule.inputs["on_miss"].label = "Only warn"
    tuner.rule.inputs["on_miss"].label = "Block"
    assert (tuner.rule.inputs["on_miss"].label, "checks" in tuner.tuning.edit.policy.rules) == ("Block", False)


@pytest.mark.parametrize(("text", "floor"), [("0.875", 0.875), ("0,8", 0.8), ("30%", 0.3)])
def test_a_number_counts_as_it_is_typed(open_tuner, text, floor):
    tuner = open_tuner()
    type_in(tuner, "floor", text)
    assert (tuner.tuning.edit.policy.rule("GoalSuccessRate").floor, shown(tuner, "floor")) == (floor, text)


def test_text_that_is_no_floor_is_named_and_keeps_save_from_writing_another(open_tuner):
    tuner = open_tuner()
    type_in(tuner, "floor", "20")
    assert ("from 0 to 1" in text_of(tuner.problems.widget), tuner.bar.save.disabled) == (True, True)
    tuner.undo.click()
    assert (shown(tuner, "floor"), tuner.bar.save.disabled) == ("0.7", False)


def test_a_key_that_was_changed_on_both_sides_is_named(open_tuner, result, support):
    tuner, path = open_tuner(), support / "evalkit.toml"
    type_in(tuner, "floor", "0.8")
    path.write_text(path.read_text().replace("floor = 0.70", "floor = 0.6").replace("delta = 0.20", "delta = 0.3"))
    tuner.tuning.take(result)
    tuner.draw()
    assert (shown(tuner, "floor"), shown(tuner, "delta")) == ("0.8", "0.3")
    assert list(tuner.tuning.edit.conflicts) == [("GoalSuccessRate", "floor")]
    assert "became 0.6" in text_of(tuner.problems.widget)


def test_raising_a_floor_calls_no_case_regressed_and_with_no_rules_a_score_is_shown_first(open_tuner, support):
    path = support / "evalkit.toml"
    path.write_text(path.read_text().partition("[rules.")[0])
    tuner = open_tuner()
    assert tuner.evaluator == "checks"
    tuner.picker["evaluator"].value = "Helpfulness"
    type_in(tuner, "floor", "0.99")
    assert (tuner.verdict.status, tuner.verdict.regressed) == ("blocked", [])


def test_the_cost_of_a_run_counts_the_canary(open_tuner, result):
    rates = open_tuner().tuning.simulation().error_rates(Drop())
    assert rates.judge_calls == pytest.approx(result.verdict.cost.judge_calls, rel=0.25)
    assert rates.agent_calls == pytest.approx(result.verdict.cost.agent_calls, rel=0.25)


def test_suggest_loosens_nothing_that_met_the_rate_and_follows_the_rate_back_up(support):
    suite = read_suite(support)
    own = suite.settings.policy
    cautious = suggest(suite.cases, suite.baseline, own, false_block_rate=0.005)
    bold = suggest(suite.cases, suite.baseline, cautious, false_block_rate=0.1)
    assert bold.false_block_rate > 0.02 > cautious.false_block_rate
    assert bold.rules != cautious.rules
    usual = suggest(suite.cases, suite.baseline, own, false_block_rate=0.02)
    assert all(usual.rules[name].floor >= rule.floor for name, rule in own.rules.items())


def test_cases_keep_their_fingerprints_in_the_forecasts_process(support):
    turn = {"input": "Hi", "expected_trajectory": [{"name": "pay", "arguments": {"sum": 1}}]}
    cases = [*read_suite(support).cases, parse_case({"id": "turns", "turns": [turn]})]
    assert [case.fingerprint for case in pickle.loads(pickle.dumps(cases))] == [case.fingerprint for case in cases]
