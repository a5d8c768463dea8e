import pytest
from msgspec.structs import replace

from evalkit.integrations.aws.runtimes import Sweep
from evalkit.records.run import CanaryGroup, Cost
from evalkit.trends.history import CaseEntry, Entry, Timeline
from evalkit.trends.signals import read_signals
from evalkit.trends.views import trend_figures
from tests.fakes.histories import FAULTS, SHAPES, Shape, simulate

STEADY = CaseEntry(fingerprint="f", passes=3, draws=3, scores={"Helpfulness": 0.9}, cost_usd=0.01, toolless=0)


def signals(history):
    return {signal.name: signal for signal in read_signals(Timeline(history))}


def fired(history):
    return [name for name, signal in signals(history).items() if signal.state == "fired"]


def month(case_on=lambda day, number: {}, entry_on=lambda day: {}, *, days=30):
    """Ten steady cases and a merge every day, but for what the two functions change. None leaves a case out."""
    history = []
    for day in range(1, days + 1):
        changes = {f"c{number}": case_on(day, number) for number in range(10)}
        cases = {name: replace(STEADY, **change) for name, change in changes.items() if change is not None}
        entry = Entry(started=f"2026-03-{day:02}", status="pass", commit=f"{day}", floors={"Helpfulness": 0.7})
        history.append(replace(entry, **{"cases": cases} | entry_on(day)))
    return history


def canary(before, after, *, drifted=False):
    figures = {"before": before, "after": after, "standard_error": 0.01, "margin": 0.05}
    return {"canary": [CanaryGroup(judge="Helpfulness", group="passing", traces=10, drifted=drifted, **figures)]}


def scoring(value):
    return {"scores": {"Helpfulness": value}}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_signal_fires_on_a_history_that_has_its_fault(fault):
    found = [signals(simulate(Shape(30, 3), seed, [fault]))[fault] for seed in range(5)]
    assert sum(signal.state == "fired" and bool(signal.remedy) for signal in found) >= 4


def test_together_they_fire_on_at_most_5_percent_of_healthy_histories():
    histories = [simulate(shape, seed) for shape in SHAPES.values() for seed in range(20)]
    assert sum(bool(fired(history)) for history in histories) <= 0.05 * len(histories)


def test_a_step_is_the_judges_only_on_a_day_with_no_merge():
    def step(day, _):
        return scoring(0.9 if day < 20 else 0.95)

    assert fired(month(step)) == []
    quiet_day = month(step, lambda day: {"commit": "abcdef123"} if day in (19, 20) else {})
    assert signals(quiet_day)["judge_drift"].message == (
        "Helpfulness rose by about 0.05 across 10 cases on 2026-03-20, with main still at commit abcdef1."
    )


def test_a_step_in_a_long_quiet_stretch_is_dated_to_its_day():
    history = month(lambda day, _: scoring(0.9 if day < 20 else 0.95), lambda _: {"commit": "same"})
    assert "on 2026-03-20" in signals(history)["judge_drift"].message


def test_a_judge_that_was_replaced_on_purpose_starts_a_new_series():
    history = month(
        lambda day, _: scoring(0.9 if day < 20 else 0.75),
        lambda day: {"commit": "same", "judges": {"Helpfulness": "old" if day < 20 else "new"}},
    )
    assert fired(history) == []


@pytest.mark.parametrize(("days", "fires"), [({12}, False), ({12, 13}, True), ({30}, True)])
def test_a_drifted_canary_fires_unless_it_was_one_night_in_the_past(days, fires):
    history = month(entry_on=lambda day: canary(0.9, 0.9, drifted=day in days))
    assert fired(history) == ["judge_drift"] * fires


def test_a_slide_of_the_frozen_traces_within_their_margin_fires_unless_they_were_frozen_anew():
    sliding = signals(month(entry_on=lambda day: canary(0.9, 0.9 if day <= 20 else 0.86)))["judge_drift"]
    assert sliding.message.startswith("Helpfulness went from 0.90 to 0.86 on the frozen traces")
    assert fired(month(entry_on=lambda day: canary(0.9, 0.9) if day <= 20 else canary(0.86, 0.86))) == []


def test_one_night_without_tool_spans_fires_and_is_dated():
    signal = signals(month(lambda day, _: {"toolless": float(day == 30)}))["missing_tool_spans"]
    assert signal.message.startswith("Since 2026-03-30, the judges passed traces with no tool call on 10 cases")


def test_an_agent_with_no_tools_is_healthy_unless_its_tool_use_is_judged():
    assert fired(month(lambda *_: {"toolless": 1})) == []
    assert fired(month(lambda *_: {"toolless": 1, "needs_tools": True}, days=1)) == ["missing_tool_spans"]


def test_harder_and_dearer_new_cases_are_no_trend():
    def growing(day, number):
        return {} if number < 3 else scoring(0.6) | {"cost_usd": 0.1} if day > 3 * number else None

    assert fired(month(growing)) == []


def test_a_slide_toward_the_floor_fires_and_a_raised_floor_does_not():
    sliding = signals(month(lambda day, _: scoring(0.9 - 0.005 * day)))["compression"]
    assert sliding.message == "Helpfulness sank from 0.88 to 0.76, closing on its floor of 0.70."
    assert fired(month(entry_on=lambda day: {"floors": {"Helpfulness": 0.58 + day / 100}})) == []


def test_a_case_that_starts_to_waver_is_flaky_and_one_that_broke_or_always_wavered_is_not():
    def cases(day, number):
        wavering = {"passes": 2, "flaky": True} if day % 4 else {}
        return {0: wavering if day > 15 else {}, 1: {"passes": 0} if day > 15 else {}, 2: wavering}.get(number, {})

    assert signals(month(cases))["flakiness"].case_ids == ["c0"]
    assert fired(month(lambda day, number: cases(day, number) if number else {})) == []


def test_with_one_draw_a_night_flakiness_shows_between_nights():
    history = month(lambda day, number: {"draws": 1, "passes": int(number > 2 or day < 16 or (day + number) % 2)})
    assert sorted(signals(history)["flakiness"].case_ids) == ["c0", "c1", "c2"]


def test_tokens_stand_in_for_an_unknown_cost_and_the_judge_has_its_own():
    history = month(
        lambda day, _: {"cost_usd": None, "tokens": 1000 + 20 * day},
        lambda day: {"cost": Cost(judge_calls=10, judge_usd=0.1 if day <= 20 else 0.2)},
    )
    assert signals(history)["cost_creep"].message == (
        "The agent's tokens a draw rose by 43%, from 1,080 to 1,540. "
        "A judge call's cost rose by 100%, from $0.01 to $0.02."
    )


def test_one_dear_night_and_a_tiny_steady_rise_are_no_creep():
    assert fired(month(lambda day, _: {"cost_usd": 1.0 if day == 30 else 0.01 + day / 1e5})) == []


@pytest.mark.parametrize(("days", "fires"), [((), False), ((5,), False), ((5, 9), True), ((30,), True)])
def test_runtimes_fire_when_they_outnumber_pull_requests_now_or_again(days, fires):
    history = month(entry_on=lambda day: {"sweep": Sweep(runtimes=2 + (day in days), open_pull_requests=2)})
    assert fired(history) == ["leftover_runtimes"] * fires


def test_what_a_history_cannot_tell_is_unchecked_and_never_quiet():
    only_errors = month(entry_on=lambda _: {"status": "error", "cases": {}})
    assert {signal.state for signal in signals(only_errors).values()} == {"unchecked"}
    short = signals(month(days=5))
    assert [name for name, signal in short.items() if signal.state != "unchecked"] == ["missing_tool_spans"]


def test_a_chart_has_the_runs_own_means_with_a_break_at_an_edited_judge_and_the_slide_stays_flagged():
    means = [0.85] * 14 + [round(0.85 - 0.02 * step, 2) for step in range(1, 9)] + [0.69] * 5
    history = month(
        lambda day, _: scoring(means[day - 1]), lambda day: {"judges": {"Helpfulness": f"{day > 22}"}}, days=27
    )
    timeline = Timeline(history)
    lines = [each["y"] for each in next(trend_figures(timeline, []))["data"] if each["name"] == "mean"]
    assert lines == [means[:22] + [None] * 5, [None] * 22 + means[22:]]
    assert "from 0.85 to 0.69" in signals(history)["compression"].message


def test_drift_has_its_size_and_a_chart_and_ends_with_a_new_baseline():
    def entry_on(day):
        if day > 20:
            return canary(0.7, 0.7) | {"baseline": "second"}
        return canary(0.9, 0.7 if day > 15 else 0.9, drifted=day > 15) | {"baseline": "first"}

    history = month(entry_on=entry_on, days=22)
    assert "fell from 0.90 to 0.70" in signals(history[:20])["judge_drift"].message
    assert fired(history) == fired([replace(entry, baseline=None) for entry in history]) == []
    chart = list(trend_figures(Timeline(history), read_signals(Timeline(history))))[1]
    assert [each["y"][14:22:3] for each in chart["data"]] == [[0.9, 0.7, 0.7], [0.9, 0.9, 0.7]]


def test_runs_of_one_day_have_ticks_of_their_own():
    history = month(entry_on=lambda run: {"started": f"2026-03-01T1{run}:00:00+00:00"}, days=3)
    ticks = next(trend_figures(Timeline(history), []))["layout"]["xaxis"]["ticktext"]
    assert ticks == ["03-01<br>11:00", "03-01<br>12:00", "03-01<br>13:00"]
