import pytest
from msgspec.structs import replace

from evalkit.policy import baseline_entries, lowered_cases
from evalkit.records.baseline import BaselineEntry
from evalkit.records.policy import Policy
from evalkit.records.score import JudgeIdentity
from tests.fakes.runs import baseline_of, case, recorded

TEN = "1" * 10
CASES = [case("a", judges=["Goal"]), case("b")]
OLD = baseline_of({"a": TEN, "b": TEN}, CASES)


def test_an_entry_keeps_one_value_a_draw_and_drops_what_was_unavailable():
    run = recorded({"a": "10x?", "b": "?"}, CASES, lambda *_: 0.75, lambda *_: {"latency_s": 1.23456789})
    entry = {"checks": [1, 0, 0], "judges": {"Goal": [0.75, None, None]}, "latency_s": [1.23457, 1.23457, None]}
    assert baseline_entries(run) == {"a": BaselineEntry(fingerprint=CASES[0].fingerprint, **entry)}


@pytest.mark.parametrize(
    ("draws", "ratchet", "lowered"),
    [("1100000000", "evidence", ["b"]), ("1111111110", "evidence", []), ("1111111110", "strict", ["b"])],
)
def test_a_baseline_is_lowered_only_if_the_suites_ratchet_would_block_it(draws, ratchet, lowered):
    assert lowered_cases(baseline_of({"a": TEN, "b": draws}, CASES), OLD, CASES, Policy(ratchet=ratchet)) == lowered


def test_a_changed_judges_scores_are_not_compared():
    def by(baseline, mark):
        return replace(baseline, judge=JudgeIdentity(model="m", fingerprints={"Goal": mark}))

    harsh = baseline_of({"a": TEN, "b": TEN}, CASES, lambda *_: 0.1)
    assert lowered_cases(by(harsh, "1"), by(OLD, "1"), CASES, Policy()) == ["a"]
    assert lowered_cases(by(harsh, "2"), by(OLD, "1"), CASES, Policy()) == []


def test_new_and_edited_cases_lower_nothing():
    cases = [replace(CASES[1], prompt="Something harder."), case("new")]
    assert lowered_cases(baseline_of({"b": "000", "new": "000"}, cases), OLD, cases, Policy()) == []
