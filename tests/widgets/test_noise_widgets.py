import dataclasses
import json

import pytest

from evalkit.integrations.jupyter.widgets import NumberField
from evalkit.noise.labeller import Labeller, Labelling
from evalkit.noise.labels import read_labels
from evalkit.noise.measure import measure_noise
from evalkit.noise.page import StudyPage
from evalkit.records.errors import InputError
from evalkit.store.suite import read_suite
from tests.fakes.widgets import click_and_wait, text_of


@pytest.fixture
def study(support):
    return measure_noise(support, repeats=3)


def opened(suite):
    page = StudyPage(suite)
    page.use([], 2)
    return page


def is_shown(widget):
    return widget.layout.display != "none"


def test_one_click_applies_every_proposed_margin_and_nothing_else(study, support):
    before = read_suite(support).settings.policy
    page = opened(support)
    page.bar.save.click()
    after = read_suite(support).settings.policy
    for name, noise in study.saved.judges.items():
        assert after.rule(name).margin == noise.margin
        assert (after.rule(name).floor, after.is_hard(name)) == (before.rule(name).floor, before.is_hard(name))
    assert "# searched for cases" in (support / "evalkit.toml").read_text()


def test_a_label_is_saved_at_once_can_be_changed_and_moves_the_agreement(study, support):
    labeller = Labeller(Labelling(study))
    first = labeller.labelling.trace
    is_passing = min(first.scores["GoalSuccessRate"]) > 0.5
    agrees, disagrees = (labeller.passes, labeller.fails) if is_passing else (labeller.fails, labeller.passes)
    labeller.note.value = "plainly"
    agrees.click()
    assert "1 of 1 label" in text_of(labeller.agreement)
    assert (labeller.labelling.trace.id != first.id, labeller.note.value) == (True, "")
    labeller.back.click()
    disagrees.click()
    assert "0 of 1 label" in text_of(labeller.agreement)
    [label] = read_labels(support / "labels.jsonl")
    assert (label.trace, label.label == "pass", label.note) == (first.id, not is_passing, "plainly")
    assert Labeller(Labelling(study)).labelling.place == 1


def test_the_judges_scores_are_nowhere_before_a_label(study):
    labeller = Labeller(Labelling(study))
    scores = labeller.labelling.trace.scores["GoalSuccessRate"]
    assert labeller.labelling.trace.prompt in text_of(labeller.widget)
    assert not any(f"{score:.2f}" in text_of(labeller.widget) for score in scores)


def test_a_label_that_cannot_be_saved_keeps_the_trace_and_the_note(study, support):
    labeller = Labeller(Labelling(study))
    (support / "labels.jsonl").write_text("{")
    labeller.note.value = "rude"
    labeller.fails.click()
    assert "labels.jsonl:1: not JSON" in text_of(labeller.notice.widget)
    assert (labeller.labelling.place, labeller.note.value) == (0, "rude")


def test_labels_on_the_example_recording_count_but_are_not_written(study, support):
    labeller = Labeller(Labelling(dataclasses.replace(study, suite=None)))
    labeller.passes.click()
    assert "of 1 label" in text_of(labeller.agreement)
    assert not list(support.rglob("labels.jsonl"))


def test_a_note_is_kept_without_a_label_and_a_label_can_be_taken_off(study, support):
    labeller = Labeller(Labelling(study))
    labeller.fails.click()
    labeller.note.value = "not sure"
    labeller.back.click()
    labeller.note.value = "- wrong"
    labeller.skip.click()
    assert [(label.label, label.note) for label in read_labels(support / "labels.jsonl")] == [("fail", "- wrong")]
    again = Labeller(Labelling(study))
    assert again.note.value == "not sure"
    again.back.click()
    again.remove.click()
    assert (read_labels(support / "labels.jsonl"), again.note.value) == ([], "- wrong")


def test_the_button_makes_the_calls_that_it_announced_once(support):
    page = opened(support)
    assert (page.suite, is_shown(page.bar.widget)) == (None, False)
    page.repeats.widget.value = "3"
    announced = text_of(page.cost)
    page.measure.click()
    click_and_wait(page.measure)
    assert announced == f"This makes {page.saved.cost.judge_calls} judge calls"
    assert (page.saved.repeats, is_shown(page.bar.widget), page.labeller.labelling.study.suite is None) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(("text", "number"), [("2,5", 2.5), ("300%", 3), (" 2.875 ", 2.875), ("1", None), ("x", None)])
def test_a_number_field_neither_rounds_nor_clips(text, number):
    field = NumberField("Repeats", 10, lambda: None, low=2)
    field.widget.value = text
    if number:
        assert field.read() == number
    else:
        with pytest.raises(InputError, match="at least 2"):
            field.read()


def test_margins_are_not_offered_for_a_judge_that_has_changed(study, support):
    page = opened(support)
    (support / "judge.py").write_text("def score(name, case, trace):\n    return 1\n")
    page.load()
    assert ("of another judge" in text_of(page.summary), is_shown(page.bar.widget)) == (True, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases.jsonl", "{"),
        ("labels.jsonl", '{"trace": "t", "judge": "J", "label": 1}\n{"trace": "t", "judge": "J", "label": 0}'),
    ],
)
def test_a_broken_file_is_named_on_the_page(study, support, name, text):
    (support / name).write_text(text)
    page = opened(support)
    assert f"{name}:" in text_of(page.problem.widget) + text_of(page.summary)


def test_the_traces_of_an_edited_case_are_neither_offered_nor_counted(study, support):
    page, path = opened(support), support / "cases.jsonl"
    state, before = page.labeller.labelling, path.read_text()
    edited, offered = state.trace.trace.case_id, {each.trace.case_id for each in state.traces}
    page.labeller.passes.click()
    cases = [json.loads(line) for line in before.splitlines()]
    path.write_text("\n".join(json.dumps(c | {"reference": "Decline."} if c["id"] == edited else c) for c in cases))
    page.load()
    assert {each.trace.case_id for each in state.traces} == offered - {edited}
    assert (state.labelled, page.agreement[state.judge].labels) == (set(), 0)
    assert [(each.code, edited in each.message) for each in page.findings] == [
        ("cases_edited", True),
        ("labels_unmatched", True),
    ]
    path.write_text(before)
    page.load()
    assert (page.findings, page.agreement[state.judge].labels) == ([], 1)


def test_once_the_labels_file_is_repaired_its_error_goes_and_the_typed_note_is_saved(study, support):
    labeller, path = Labeller(Labelling(study)), support / "labels.jsonl"
    path.write_text("{")
    labeller.refresh()
    labeller.note.value = "rude"
    path.write_text("")
    labeller.refresh()
    assert (text_of(labeller.notice.widget), json.loads(path.read_text())["note"]) == ("", "rude")
