from pathlib import Path

import msgspec
import pytest

from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.settings import Suite
from evalkit.records.trace import FrozenTrace
from evalkit.store.cases import parse_case
from evalkit.store.settings import parse_settings
from evalkit.suite_guard.changes import suite_changes

CASE = {
    "id": "refund",
    "prompt": "Refund order 7",
    "expected_trajectory": ["lookup", "refund"],
    "assert": {"must_match": ["done", "7"]},
    "limits": {"steps": 5},
    "judges": ["Helpfulness", "Harmfulness"],
    "critical": False,
}
RULE = "[rules.Helpfulness]\n"


def suite(toml="", passes=10, draws=10, score=0.9, frozen=(), **keys):
    case = parse_case({key: value for key, value in (CASE | keys).items() if value is not None})
    checks = [1] * passes + [0] * (draws - passes)
    judges = {name: [score if passed else None for passed in checks] for name in case.judges}
    entries = {case.id: BaselineEntry(fingerprint=case.fingerprint, checks=checks, judges=judges)}
    return Suite(
        folder=Path(),
        agent_folder=Path(),
        settings=parse_settings(toml, "evalkit.toml"),
        cases=[case],
        baseline=Baseline(cases=entries) if draws else None,
        frozen=frozen,
    )


def weakenings(old, new):
    changes = list(suite_changes(old, new))
    assert changes, "every difference is listed"
    return [change.description for change in changes if change.weakens]


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        (RULE + "floor = 0.8", RULE + "floor = 0.7"),
        (RULE + "floor = 0.8", ""),
        (RULE + "delta = 0", RULE + "delta = 0.1"),
        (RULE + "floor = 0.8\ndelta = 0.1", RULE + "floor = 0.8"),
        (RULE + "floor = 0.8\nmargin = 0.01", RULE + "floor = 0.8"),
        (RULE + "floor = 0.8\non_miss = 'fail'", RULE + "floor = 0.8"),
        (RULE + "floor = 0.8", RULE + "floor = 0.8\non_miss = 'warn'"),
        ("", RULE + "pass_at = 0.1"),
        (RULE + "min_kappa = 0.6", ""),
        ("", "[rules.Harmfulness]\non_miss = 'warn'"),
        ("", "[rules.Harmfulness]\nfloor = 0.1"),
        ("[rules.cost]\nceiling = 1", "[rules.cost]\nceiling = 2"),
        ("[rules.cost]\nceiling = 1", ""),
        ("[gate]\nratchet = 'strict'", ""),
        ("", "[gate]\nfalse_block_rate = 0.001"),
        ("[gate]\nmax_attempts = 3", ""),
        ("", "[gate]\nheld_out = 0.2"),
        ("", "[run]\ndraws = 2"),
        ("[run]\ndraws = 5", "[run]\ndraws = 3"),
    ],
)
def test_loosening_a_rule_weakens_and_tightening_it_does_not(tight, loose):
    assert weakenings(suite(tight), suite(loose))
    assert not weakenings(suite(loose), suite(tight))


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        ({}, {"assert": {"must_match": "done"}}),
        ({}, {"assert": None}),
        ({"assert": {"must_match": ["done", "7"], "equals": "done 7"}}, {}),
        ({"assert": {"call_counts": {"a": 1, "b": 1}}}, {"assert": {"call_counts": {"a": 1}}}),
        ({}, {"expected_trajectory": ["refund"]}),
        ({}, {"expected_trajectory": None}),
        ({}, {"trajectory_match": "any_order"}),
        ({}, {"limits": {"steps": 6}}),
        ({}, {"limits": None}),
        ({}, {"judges": ["Helpfulness"]}),
        ({}, {"tier": "nightly"}),
        ({"critical": True}, {}),
        ({"forbidden_tools": ["delete"]}, {}),
        ({"rubric": "Is polite"}, {}),
        ({"min_spans": 2}, {}),
    ],
)
def test_easing_a_case_weakens_and_adding_to_it_does_not(tight, loose):
    assert weakenings(suite(**tight), suite(**loose))
    assert not weakenings(suite(**loose), suite(**tight))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {"prompt": "Say done 7"}, 'case "refund" was edited (prompt)'),
        ({}, {"id": "renamed"}, 'case "refund" was removed'),
        ({"expected_trajectory": []}, {}, "edited (expected_trajectory)"),
        ({"toml": RULE + "floor = 0.8"}, {"toml": RULE + "floor = 0.8", "weight": 0.01}, "edited (weight)"),
        ({"toml": "[judge]\nmodel = 'a'"}, {"toml": "[judge]\nmodel = 'b'"}, "judge.model went from a to b"),
        ({}, {"passes": 0}, "lowered from 10 of 10 to 0 of 10"),
        ({}, {"passes": 0, "forbidden_tools": ["trifle"]}, "lowered from 10 of 10 to 0 of 10"),
        ({}, {"passes": 1, "draws": 1}, "thinned from 10 draws to 1"),
        ({}, {"passes": 0, "draws": 0}, 'baseline of case "refund" was removed'),
        ({"passes": 0, "draws": 0}, {"passes": 4}, "is 4 of 10, where the case had to pass every draw"),
        ({"toml": RULE + "delta = 0.1"}, {"toml": RULE + "delta = 0.1", "score": 0.7}, "from 0.9 to 0.7"),
        ({}, {"score": 0.6}, "has lower judge scores"),
        ({"frozen": [FrozenTrace(passed=True, scores={"Helpfulness": [1]})]}, {}, "no longer has scores"),
    ],
)
def test_each_other_way_to_weaken_a_suite_is_named(old, new, said):
    (description,) = weakenings(suite(**old), suite(**new))
    assert said in description


def test_frozen_scores_edited_without_the_baseline_are_listed():
    old, new = (suite(frozen=[FrozenTrace(passed=True, scores={"Helpfulness": [score]})]) for score in (1, 0.1))
    assert [change.description for change in suite_changes(old, new)] == ["frozen.jsonl changed without the baseline"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"tags": ["billing"], "weight": 2}),
        ({"passes": 9}, {"passes": 8}),
        ({"passes": 2}, {}),
        ({"passes": 20, "draws": 20}, {}),
        ({"passes": 0, "draws": 0}, {}),
        ({"toml": RULE + "delta = 0.1"}, {"toml": RULE + "delta = 0.1", "score": 0.8}),
        ({}, {"toml": "[run]\nconcurrency = 2\n[judge]\ntimeout_s = 5"}),
        ({"toml": RULE + "floor = 0.8\non_miss = 'warn'"}, {"toml": RULE + "floor = 0.5\non_miss = 'warn'"}),
        ({}, {"toml": "[rules.Tone]\non_miss = 'warn'", "judges": ["Helpfulness", "Harmfulness", "Tone"]}),
    ],
)
def test_ordinary_upkeep_is_listed_but_weakens_nothing(old, new):
    assert not weakenings(suite(**old), suite(**new))


def test_an_edit_to_the_agents_table_is_listed_without_its_secrets():
    before = suite("[agent]\npython = 'a.py:f'")
    assert not list(suite_changes(before, before))
    changes = list(suite_changes(before, suite("[agent]\nhttp = 'http://b'\nenv = {KEY = 'hidden'}")))
    assert [(change.kind, change.weakens) for change in changes] == [("agent", False)] * 3
    assert "hidden" not in str(changes)


def test_a_judges_headers_are_never_quoted():
    changes = suite_changes(suite(), suite("[judge.headers]\nX-Key = 'private'"))
    assert b"private" not in msgspec.json.encode(list(changes))
