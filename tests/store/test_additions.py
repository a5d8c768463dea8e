"""Which entry holds when two changes have measured one case."""

import pytest

from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.store.suite import read_baseline, write_addition, write_baseline

FAILING, PASSING = (BaselineEntry(fingerprint="same", checks=[check] * 10) for check in (0, 1))
LOW, HIGH = (BaselineEntry(fingerprint="same", checks=[1], judges={"Tone": [score]}) for score in (0.6, 0.9))


@pytest.mark.parametrize(("worse", "better"), [(FAILING, PASSING), (LOW, HIGH)])
@pytest.mark.parametrize("days", [(2, 3), (3, 2), (2, 2)])
def test_the_better_of_two_additions_holds(tmp_path, worse, better, days):
    write_baseline(tmp_path, Baseline(recorded="2026-01-01", cases={"other": PASSING}), [])
    for day, entry in zip(days, (worse, better), strict=True):
        write_addition(tmp_path, Baseline(recorded=f"2026-01-0{day}", cases={"new": entry}), [])
    assert read_baseline(tmp_path / "baseline.json").cases["new"] == better


@pytest.mark.parametrize(("day", "held"), [(1, FAILING), (3, PASSING)])
def test_an_addition_raises_a_whole_baseline_only_if_it_is_newer(tmp_path, day, held):
    write_baseline(tmp_path, Baseline(recorded="2026-01-02", cases={"new": FAILING}), [])
    write_addition(tmp_path, Baseline(recorded=f"2026-01-0{day}", cases={"new": PASSING}), [])
    assert read_baseline(tmp_path / "baseline.json").cases["new"] == held
