"""What a policy can be expected to do: its error rates, the calls it makes, and thresholds that meet a given rate."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from evalkit.policy.control import most_control_draws
from evalkit.policy.decision import draws_for_a_mean
from evalkit.policy.plan import REDRAWS
from evalkit.policy.reference import Reference
from evalkit.policy.rules import (
    CAREFUL_DRAWS,
    RESCORES,
    Rules,
)
from evalkit.policy.score_table import violations
from evalkit.policy.simulation import Drop, Simulated, SimulatedAgent, simulate, usual_runs
from evalkit.policy.verdict import preflight
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.policy import COST, USAGE, Policy, Rule
from evalkit.records.run import Run, RunInfo
from evalkit.records.score import CHECKS
from evalkit.records.wording import counted
from evalkit.stats.estimates import (
    Counts,
    Floats,
    estimate,
    ratio,
)
from evalkit.stats.ratchet import ROUNDS

ONE_CASE_BREAKS = Drop()
# A delta, in standard errors of the change between two unchanged runs.
_WIDTHS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 2.75, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 10.0)
_LOWEST_RATE, _HIGHEST_RATE = 0.001, 0.25


@dataclass(frozen=True, kw_only=True)
class ErrorRates:
    """How a policy did on simulated runs. Calls and money leave out rescoring and the canary, and None is unknown.

    Attributes:
        false_blocks: The share of an unchanged agent's runs that were blocked.
        catches: The share of runs that were blocked after the drop.
        false_blocks_by_rule: `false_blocks` for each part of the policy that blocked.
        agent_calls, judge_calls, agent_usd, judge_usd: What an average run of the unchanged agent takes.
        runs: How many runs each share is of.
        caveats: What these figures leave out.
    """

    false_blocks: float
    catches: float
    false_blocks_by_rule: dict[str, float]
    agent_calls: float
    judge_calls: float
    agent_usd: float | None
    judge_usd: float | None
    runs: int
    caveats: list[str]


@dataclass(frozen=True)
class PlannedCalls:
    """The calls that a live run will make, not counting retries or the canary.

    The least is for a run in which every draw passes at once, and the usual is the mean for an unchanged agent.
    The most is a bound that supposes every round is needed and every hard judge's score is rescored.
    Each turn is a call to the agent. A simulated user is supposed to usually take half of the turns that it may.
    """

    least_agent_calls: int
    usual_agent_calls: int
    most_agent_calls: int
    least_judge_calls: int
    usual_judge_calls: int
    most_judge_calls: int
    most_user_calls: int = 0


def error_rates(
    cases: Sequence[Case],
    baseline: Baseline | None,
    policy: Policy,
    *,
    drop: Drop = ONE_CASE_BREAKS,
    seed: int = 0,
    runs: int | None = None,
    usd_per_judge_call: float | None = None,
    control: bool = False,
) -> ErrorRates:
    """How often the whole policy blocks an unchanged agent, how often it catches `drop`, and what a run costs.

    Args:
        cases: The suite's cases.
        baseline: The baseline that the simulated agent is modelled on.
        policy: The rules to apply.
        drop: How the agent gets worse.
        seed: The seed of the simulation.
        runs: How many runs to simulate. By default it is up to 2,000, and fewer for a large suite.
        usd_per_judge_call: The price of a judge call, without which `judge_usd` is None.
        control: Whether main is asked before a block, as it is under `--base`. Its draws count in the cost.
    """
    reference = _reference_to_simulate(cases, baseline, policy, control)
    runs = runs or usual_runs(cases)
    agent = SimulatedAgent(reference)
    dropped, unchanged = simulate(agent, drop, runs, seed), simulate(agent, None, runs, seed)
    judge_calls = float(unchanged.draws @ _judge_calls_a_draw(reference))
    return ErrorRates(
        false_blocks=unchanged.blocked,
        catches=dropped.blocked,
        false_blocks_by_rule=unchanged.by_rule,
        agent_calls=float(unchanged.draws @ [(case.least_turns + case.most_turns) / 2 for case in cases]),
        judge_calls=judge_calls,
        agent_usd=_agent_usd(reference, unchanged.draws),
        judge_usd=None if usd_per_judge_call is None else judge_calls * usd_per_judge_call,
        runs=runs,
        caveats=_caveats(reference),
    )


def trade_off(
    cases: Sequence[Case],
    baseline: Baseline | None,
    policy: Policy,
    *,
    drop: Drop = ONE_CASE_BREAKS,
    seed: int = 0,
    false_block_rates: Sequence[float] = (0.005, 0.01, 0.02, 0.05, 0.1),
    control: bool = False,
) -> list[tuple[Policy, ErrorRates]]:
    """The policy under the evidence ratchet at each false-block rate, and last under the strict ratchet.

    Args:
        cases: The suite's cases.
        baseline: The baseline that the simulated agent is modelled on.
        policy: The rules to apply.
        drop: How the agent gets worse.
        seed: The seed of the simulation.
        false_block_rates: The rates to try.
        control: Whether main is asked before a block.
    """
    policies = [replace(policy, ratchet="evidence", false_block_rate=rate) for rate in false_block_rates]
    policies.append(replace(policy, ratchet="strict"))
    runs = usual_runs(cases) // 2
    return [
        (one, error_rates(cases, baseline, one, drop=drop, seed=seed, runs=runs, control=control)) for one in policies
    ]


def suggest(
    cases: Sequence[Case],
    baseline: Baseline | None,
    policy: Policy,
    *,
    false_block_rate: float = 0.02,
    seed: int = 0,
    control: bool = False,
) -> Policy:
    """The policy with the tightest floors and deltas found to meet `false_block_rate`, in simulation.

    Hard rules, cost and latency stay as they are. A floor or a delta is loosened only if the rate cannot be met with
    it. The ratchet's own rate becomes the one asked for, or a half or a quarter of it if that leaves no room.

    Args:
        cases: The suite's cases.
        baseline: The baseline that the simulated agent is modelled on.
        policy: The rules to start from.
        false_block_rate: The most that all rules together may block of an unchanged agent's runs.
        seed: The seed of the simulation.
        control: Whether main is asked before a block.
    """
    reference = _reference_to_simulate(cases, baseline, policy)

    ratchet_rates = dict.fromkeys(min(max(false_block_rate / part, _LOWEST_RATE), _HIGHEST_RATE) for part in (1, 2, 4))
    kept = {
        name: {key: value for key, value in (("floor", rule.floor), ("delta", rule.delta)) if value is not None}
        for name, rule in policy.rules.items()
        if name not in USAGE and not policy.is_hard(name)
    }

    def trial(rate: float, width: float) -> Policy:
        return replace(
            policy, false_block_rate=rate, rules=policy.rules | dict(_rules_of_width(reference, width, kept))
        )

    def unchanged(rate: float, width: float) -> Simulated:
        agent = SimulatedAgent(_reference_to_simulate(cases, baseline, trial(rate, width), control))
        return simulate(agent, None, usual_runs(cases), seed)

    def tightest(rate: float) -> Policy:
        first = bisect_left(_WIDTHS[:-1], True, key=lambda width: unchanged(rate, width).blocked <= false_block_rate)
        return trial(rate, _WIDTHS[first])

    while True:
        for rate in ratchet_rates:
            found = unchanged(rate, _WIDTHS[-1])
            if found.blocked <= false_block_rate:
                return tightest(rate)
        if not (too_tight := [kept[name] for name in found.by_rule if kept.get(name)]):
            break
        too_tight[0].popitem()  # The delta gives way before the floor.
    cause, share = next(iter(found.by_rule.items()))
    raise InputError(
        f"No floors and deltas can meet a false-block rate of {false_block_rate:.1%}: an unchanged agent is blocked in "
        f"{share:.1%} of runs by the {cause} alone. Relax that, make the agent steadier, or choose a higher rate."
    )


def planned_calls(
    cases: Sequence[Case], baseline: Baseline | None, policy: Policy, *, no_judges: bool = False, control: bool = False
) -> PlannedCalls:
    reference = Reference(Rules(cases, policy, named_judges(cases) if no_judges else ()), baseline, has_control=control)
    least, most = reference.first_draws, _most_draws(reference)
    usual: Floats = least.astype(np.float64)
    if reference.draws_adaptively and reference.has_entry.any():
        usual = simulate(SimulatedAgent(reference), None, usual_runs(cases) // 4, seed=0).draws
    for_ratchet = reference.ratchet.most_draws() if reference.draws_adaptively and reference.ratchet else 0
    for_ratchet += 2 * most_control_draws(reference) * control
    judges, most_scores = _scores_a_draw(reference)
    least_turns = np.array([case.least_turns for case in cases])
    most_turns = np.array([case.most_turns for case in cases])
    user_calls = most_turns - [len(case.inputs) for case in cases]
    return PlannedCalls(
        least_agent_calls=int(least @ least_turns),
        usual_agent_calls=round(float(usual @ (least_turns + most_turns)) / 2),
        most_agent_calls=int(most @ most_turns + for_ratchet * most_turns.max(initial=0)),
        most_user_calls=int(most @ user_calls + for_ratchet * user_calls.max(initial=0)),
        least_judge_calls=int(least @ judges),
        usual_judge_calls=round(max(float(usual @ _judge_calls_a_draw(reference)), int(least @ judges))),
        most_judge_calls=int(most @ most_scores + for_ratchet * most_scores.max(initial=0)),
    )


def _most_draws(reference: Reference) -> Counts:
    """The most draws of each case, leaving out those that the ratchet asks for after the first round."""
    most: Counts = reference.first_draws + REDRAWS * reference.rules.under_hard_rule
    if reference.first_draws.sum() < CAREFUL_DRAWS:
        most = np.maximum(most, CAREFUL_DRAWS)
    if reference.draws_adaptively and reference.blocking_means:
        has_mean = np.any([reference.rules.uses[name] for name in reference.blocking_means], axis=0)
        most += has_mean * sum(map(draws_for_a_mean, range(1, ROUNDS)))
    return most


def _scores_a_draw(reference: Reference) -> tuple[Counts, Counts]:
    """The judge calls for a passing draw of each case, with no repeats and with all that it can get."""
    rules = reference.rules
    first, repeats = np.zeros_like(reference.first_draws), np.zeros_like(reference.first_draws)
    for name in rules.judges:
        may_rerun = name in reference.blocking_means and reference.policy.rule(name).on_miss == "rerun"
        first += rules.uses[name]
        repeats += rules.uses[name] * np.where(rules.is_hard(name), RESCORES, may_rerun)
    return first, first + repeats


def _rules_of_width(
    reference: Reference, width: float, kept: dict[str, dict[str, float]]
) -> Iterator[tuple[str, Rule]]:
    """Each evaluator's rule with a delta of `width` standard errors, and a floor two deltas under the baseline.

    The delta stops a sudden fall, and the floor a slide of small steps. Neither is looser than the one in `kept`.
    """
    for name in [CHECKS, *reference.rules.judges]:
        sums, rule = reference.totals.sums[name], reference.policy.rule(name)
        if reference.policy.is_hard(name) or not sums.count.any():
            continue
        on_main = estimate(sums, reference.rules.weights, sums.variances)
        run_over_baseline = ratio(reference.totals.draws, reference.first_draws)
        in_a_run = estimate(sums, reference.rules.weights, sums.variances * run_over_baseline)
        delta = (
            math.ceil(round(100 * max(width * math.hypot(on_main.error, in_a_run.error), rule.margin, 0.01), 6)) / 100
        )
        floor = math.floor(round(100 * (float(on_main.mean) - 2 * delta), 6)) / 100
        own = kept.get(name, {})
        floor = max(floor, own.get("floor", 0))
        yield name, replace(rule, floor=floor if floor > 0 else None, delta=min(delta, own.get("delta", 1.0)))


def _reference_to_simulate(
    cases: Sequence[Case], baseline: Baseline | None, policy: Policy, control: bool = False
) -> Reference:
    reference = Reference(Rules(cases, policy), baseline, has_control=control)
    if not reference.has_entry.any():
        raise InputError("Error rates come from the baseline, which has none of these cases. Run `evalkit baseline`.")
    return reference


def _judge_calls_a_draw(reference: Reference) -> Floats:
    baseline, calls = reference.totals, np.zeros(len(reference.has_entry))
    for name in reference.rules.judges:
        calls += np.where(
            reference.has_entry, ratio(baseline.sums[name].count, baseline.draws), reference.rules.uses[name]
        )
    return calls


def _agent_usd(reference: Reference, draws: Floats) -> float | None:
    cost = reference.totals.sums[COST]
    return float(draws @ cost.means) if (cost.count > 0).all() else None


def _caveats(reference: Reference) -> list[str]:
    live = Run(info=RunInfo(live=True), cases=list(reference.rules.cases))
    caveats = [finding.message for finding in preflight(live, reference.baseline, reference.policy)]
    if new := int((~reference.has_entry).sum()):
        caveats.append(f"With no baseline entry, {counted(new, 'case')} can only be assumed to pass every draw.")
    draws = int(np.median(reference.totals.known[reference.has_entry]))
    if draws < 5:
        caveats.append(f"A baseline of {counted(draws, 'draw')} a case hides much of the agent's noise.")
    if any(violations(reference.table, reference.rules, name).any() for name in reference.rules.hard_thresholds):
        caveats.append("Main itself broke a hard rule. Every such miss is assumed to stand, even if it is rescored.")
    elif reference.rules.under_hard_rule.any() and reference.totals.fails.any():
        clean = counted(int(reference.totals.known[reference.rules.under_hard_rule].sum()), "draw")
        caveats.append(f"Main kept the hard rules in all {clean}. A rarer miss would add false blocks.")
    return caveats
