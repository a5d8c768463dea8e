"""The gate with main as its control: `python -m tests.benchmarks.control [RUNS [SEED [SUITE...]]]`.

Simulated agents go through the decision that the gate ships, by way of the simulator's `play`. Every five runs have a
new suite from ../shared/gate_rules.py and a new 10-draw baseline. A cell is the share of runs blocked, then the mean
draws a case, the control's included. The suite `live` is pr12 through `evalkit.run_gate` instead.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

import evalkit
from evalkit.policy.reference import Reference
from evalkit.policy.rules import Rules
from evalkit.policy.simulation import play
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Asserts, Case
from evalkit.records.policy import Policy
from tests.fakes.ratchet_runs import load_scenarios, totals_of_draws

SCENARIOS = load_scenarios()
JUDGE, JUDGE_SD, DRAWS = "Helpfulness", 0.05, 10
RUNS_A_BASELINE = 5
RUNS_TO_RANK = 100  # how many runs tell an unlucky baseline from the others


class World(NamedTuple):
    """Each case's true pass rate, or mean score, on main now and on the change. `broken` is the case to name."""

    main: np.ndarray
    change: np.ndarray
    broken: int | None = None


def with_case(rates, case, rate):
    return np.where(np.arange(len(rates)) == case, rate, rates)


def in_an_hour(rates, sd, rng):
    odds = rates / np.maximum(1 - rates, 1e-9) * np.exp(rng.normal(0, sd))
    return odds / (1 + odds)


def pass_worlds(rates, first, second, rng):
    """The cases `first` and `second` passed 99% of the time when the baseline was recorded."""
    drifted, lower = with_case(rates, first, 0.3), 0.85 * rates
    hours = {sd: in_an_hour(rates, sd, rng) for sd in (0.5, 1.0)}
    return {
        "Nothing changed": World(rates, rates),
        "One case drifts to 0.3 on both sides": World(drifted, drifted),
        **{f"A good or bad hour, SD {sd}": World(hour, hour) for sd, hour in hours.items()},
        "Every case loses 15% on both sides": World(lower, lower),
        "One case falls from 0.99 to 0.5": World(rates, with_case(rates, first, 0.5), first),
        "One case breaks while another drifts": World(drifted, with_case(drifted, second, 0.02), second),
        "One case breaks while all lose 15%": World(lower, with_case(lower, second, 0.02), second),
        **{name: World(rates, SCENARIOS.change(name, rates, rng)) for name in SCENARIOS.CHANGES[1:]},
    }


def judge_worlds(levels, first):
    return {
        "A judge stays at 0.95": World(levels, levels),
        "A judge falls to 0.60 on every case": World(levels, levels - 0.35),
        "A judge falls to 0.60 on one case": World(levels, with_case(levels, first, 0.6), first),
    }


def cases_of(count, judged):
    scoring = {"judges": [JUDGE]} if judged else {"asserts": Asserts(must_match=["right"])}
    return [Case(id=str(number), prompt=str(number), **scoring) for number in range(count)]


def sample(truth, judged, rng):
    return np.clip(rng.normal(truth, JUDGE_SD), 0, 1) if judged else (rng.random(truth.shape) < truth).astype(int)


def baseline_of(cases, truth, judged, rng):
    rows = sample(np.tile(truth[:, None], DRAWS), judged, rng).tolist()
    entries = (
        BaselineEntry(fingerprint="", checks=[1] * DRAWS if judged else row, judges={JUDGE: row} if judged else {})
        for row in rows
    )
    return Baseline(cases=dict(zip((case.id for case in cases), entries, strict=False)))


def simulated(cases, baseline, worlds, judged, rng, control=True):
    """For each world: whether it was blocked, the draws a case, whether main was asked, and the case named."""
    reference = Reference(Rules(cases, Policy()), baseline, lambda _: "", has_control=control)
    truth = np.array([[world.change for world in worlds], [world.main for world in worlds]])

    def draw(runs, draws, on_main):
        def scores(position, case):
            return sample(truth[int(on_main), runs[position], case], judged, rng)

        return totals_of_draws(reference, draws, JUDGE if judged else "checks", scores)

    results = np.zeros((len(worlds), 4))
    broken = np.array([world.broken or 0 for world in worlds])
    for runs, assessment, draws, asked in play(reference, draw, len(worlds)):
        named = assessment.ratchet.blame[np.arange(len(runs)), broken[runs]]
        results[runs] = np.transpose([assessment.blocked, draws.mean(-1), np.full(len(runs), asked), named])
    return results


def live(cases, baseline, worlds, judged, rng, control=True):
    """The same through the whole gate."""
    if baseline:
        entries = zip(cases, baseline.cases.values(), strict=False)
        baseline = Baseline(cases={case.id: replace(entry, fingerprint=case.fingerprint) for case, entry in entries})

    def agent(truth):
        async def answer(prompt):
            value = sample(truth[int(prompt)], judged, rng)
            return str(value) if judged else "right" if value else "wrong"

        return answer

    async def judge(name, case, trace):
        return float(trace.output)

    for world in worlds:
        options = {"baseline": baseline, "judge": judge if judged else None, "concurrency": 1}
        result = evalkit.run_gate(cases, agent(world.change), main=agent(world.main) if control else None, **options)
        assert result.status != "error", result
        asked, draws = bool(result.run.control and result.run.control.draws), result.verdict.cost.agent_calls
        yield result.status == "blocked", draws / len(cases), asked, str(world.broken) in result.regressed


def measure(suite, runs, rng):
    gate, suite = (live, "pr12") if suite == "live" else (simulated, suite)
    size = len(SCENARIOS.suite(suite, rng))
    plain, judged, more = cases_of(size, False), cases_of(size, True), cases_of(size + 3, False)
    rows = defaultdict(list)

    def add(cases, baseline, worlds, is_judged=False, control=True):
        named = list(worlds.items()) * RUNS_A_BASELINE
        results = gate(cases, baseline, [world for _, world in named], is_judged, rng, control)
        for (name, world), result in zip(named, results, strict=True):
            was_named = np.nan if world.broken is None else result[3]
            rows[name + ("" if control else ", no control")].append([*result[:3], was_named])

    for _ in range(runs // RUNS_A_BASELINE):
        rates = SCENARIOS.suite(suite, rng)
        first, second = rng.permutation(np.argsort(-rates)[: max(4, (rates > 0.9).sum())])[:2]
        rates[[first, second]] = 0.99
        baseline, grown, levels = (
            baseline_of(plain, rates, False, rng),
            np.append(rates, [0.9] * 3),
            np.full(size, 0.95),
        )
        add(plain, baseline, pass_worlds(rates, first, second, rng))
        add(more, baseline, {"Three new cases pass 90% on both sides": World(grown, grown)})
        broken = World(rates, with_case(rates, first, 0.02), first)
        add(plain, None, {"No baseline, nothing changed": World(rates, rates), "No baseline, one case breaks": broken})
        scores = baseline_of(judged, levels, True, rng)
        for control in (True, False):
            add(judged, scores, judge_worlds(levels, first), True, control)
    return {name: np.mean(results, 0) for name, results in rows.items()}


def unluckiest(suite, runs, rng):
    """The one baseline in twenty that blocks most often with no control, measured afresh with one."""
    size, kept = len(SCENARIOS.suite(suite, rng)), []
    cases = cases_of(size, False)
    for _ in range(max(runs // 10, 20)):
        rates = SCENARIOS.suite(suite, rng)
        baseline, worlds = baseline_of(cases, rates, False, rng), [World(rates, rates)] * RUNS_TO_RANK
        kept.append((simulated(cases, baseline, worlds, False, rng, control=False)[:, 0].mean(), baseline, worlds))
    worst = sorted(kept, key=lambda each: -each[0])[: len(kept) // 20]
    return {
        f"The unluckiest baseline in twenty{label}": np.mean(
            [simulated(cases, baseline, 2 * worlds, False, rng, control) for _, baseline, worlds in worst], (0, 1)
        )
        * [1, 1, 1, np.nan]
        for label, control in (("", True), (", no control", False))
    }


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    rng = np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 1)
    for suite in sys.argv[3:] or SCENARIOS.SUITES:
        with threadpool_limits(1, "blas"):
            rows = measure(suite, count, rng) | ({} if suite == "live" else unluckiest(suite, count, rng))
        print(f"\n| {suite} | Blocked | Draws a case | Main asked | Blocked and named |\n|---|---|---|---|---|")
        for name, (blocked, draws, asked, named) in rows.items():
            shown = "" if np.isnan(named) else f"{named:.1%}"
            print(f"| {name} | {blocked:.1%} | {draws:.1f} | {asked:.1%} | {shown} |", flush=True)
