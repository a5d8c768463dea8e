import dataclasses

import pytest

from evalkit.noise.labeller import Labeller, Labelling
from evalkit.noise.labels import read_labels
from evalkit.noise.measure import measure_noise
from evalkit.store.suite import read_suite
from evalkit.widgets import noise_page
from tests.fakes.widgets import text_of


@pytest.fixture
def study(support):
    return measure_noise(support, repeats=3)


def test_one_click_applies_every_proposed_margin_and_nothing_else(study, support, monkeypatch):
    monkeypatch.setattr(noise_page, "is_headless", lambda: False)
    before = read_suite(support).settings.policy
    _, bar = noise_page.margins(study).children
    bar.children[0].children[0].click()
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
