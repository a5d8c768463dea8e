"""A policy's error rates: simulated runs, built from the baseline, go through the real decision. No model is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from evalkit.policy.decision import Terms, rule_on
from evalkit.policy.explain_missing import preflight
from evalkit.policy.rules import Rules
from evalkit.policy.score_table import violations
from evalkit.policy.simulation import Drop, Imitation, Runs
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import COST, Policy
from evalkit.records.run import Run, RunInfo
from evalkit.records.wording import counted
from evalkit.stats.estimates import Floats, ratio
from evalkit.stats.ratchet import ROUNDS

ONE_CASE_BREAKS = Drop()
_CELLS = 200_000  # runs times cases that are simulated at once
_MOST_RUNS, _FEWEST_RUNS = 2_000, 100


@dataclass(frozen=True, kw_only=True)
class ErrorRates:
    """Shares are of `runs` simulated runs. `false_blocks_by_rule` has each part of the policy that blocked.

    Calls and money are for an average run of the unchanged agent, before rescoring and the canary; None is unknown.
    `caveats` say what makes these figures less than the whole story.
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
class Simulated:
    """The share of runs that were blocked, the same for each part of the policy, and each case's mean draws."""

    blocked: float
    by_rule: dict[str, float]
    draws: Floats


def error_rates(
    cases: Sequence[Case],
    baseline: Baseline | None,
    policy: Policy,
    *,
    drop: Drop = ONE_CASE_BREAKS,
    seed: int = 0,
    runs: int | None = None,
    usd_per_judge_call: float | None = None,
) -> ErrorRates:
    """How often the whole policy blocks an unchanged agent, how often it catches `drop`, and what a run costs."""
    terms = terms_to_simulate(cases, baseline, policy)
    runs = runs or usual_runs(cases)
    imitation = Imitation(terms)
    dropped, unchanged = simulate(imitation, drop, runs, seed), simulate(imitation, None, runs, seed)
    judge_calls = float(unchanged.draws @ judge_calls_a_draw(terms))
    return ErrorRates(
        false_blocks=unchanged.blocked,
        catches=dropped.blocked,
        false_blocks_by_rule=unchanged.by_rule,
        agent_calls=float(unchanged.draws.sum()),
        judge_calls=judge_calls,
        agent_usd=_agent_usd(terms, unchanged.draws),
        judge_usd=None if usd_per_judge_call is None else judge_calls * usd_per_judge_call,
        runs=runs,
        caveats=_caveats(terms),
    )


def trade_off(
    cases: Sequence[Case],
    baseline: Baseline | None,
    policy: Policy,
    *,
    drop: Drop = ONE_CASE_BREAKS,
    seed: int = 0,
    false_block_rates: Sequence[float] = (0.005, 0.01, 0.02, 0.05, 0.1),
) -> list[tuple[Policy, ErrorRates]]:
    """The policy under the evidence ratchet at each false-block rate, and last under the strict ratchet."""
    policies = [replace(policy, ratchet="evidence", false_block_rate=rate) for rate in false_block_rates]
    policies.append(replace(policy, ratchet="strict"))
    runs = usual_runs(cases) // 2
    return [(one, error_rates(cases, baseline, one, drop=drop, seed=seed, runs=runs)) for one in policies]


def terms_to_simulate(cases: Sequence[Case], baseline: Baseline | None, policy: Policy) -> Terms:
    terms = Terms(Rules(cases, policy), baseline)
    if not terms.has_entry.any():
        raise InputError("Error rates come from the baseline, which has none of these cases. Run `evalkit baseline`.")
    return terms


def usual_runs(cases: Sequence[Case]) -> int:
    return min(max(_CELLS // max(len(cases), 1), _FEWEST_RUNS), _MOST_RUNS)


def simulate(imitation: Imitation, drop: Drop | None, runs: int, seed: int) -> Simulated:
    with threadpool_limits(1, "blas"):  # the matrices are small, so further threads would only spin
        return _play(imitation, drop, runs, seed)


def _play(imitation: Imitation, drop: Drop | None, runs: int, seed: int) -> Simulated:
    """Takes each run through its rounds, as `plan_next` and `decide` would."""
    terms, rng = imitation.terms, np.random.default_rng(seed)
    blocked, by_rule, draws = 0, Counter[str](), np.zeros(len(terms.has_entry))
    batch = max(_CELLS // len(draws), 1)
    for start in range(0, runs, batch):
        going = np.arange(min(batch, runs - start))
        agent = Runs(imitation, len(going), drop, rng)
        totals = agent.draw(going, np.tile(terms.first_draws, (len(going), 1)))
        for round in range(1, ROUNDS + 1):
            ruling = rule_on(terms, totals, round if terms.draws_adaptively else None)
            more = np.asarray(ruling.next_draws.any(-1))
            blocks = {name: flags[~more] for name, flags in ruling.blocks.items()}
            blocked += int(np.any(list(blocks.values()), axis=0).sum())
            by_rule.update({name: int(flags.sum()) for name, flags in blocks.items()})
            draws += totals.draws[~more].sum(0)
            if not more.any():
                break
            going = going[more]
            totals = totals.of_runs(more).then(agent.draw(going, ruling.next_draws[more]), terms.rules)
    return Simulated(
        blocked / runs, {name: count / runs for name, count in by_rule.most_common() if count}, draws / runs
    )


def judge_calls_a_draw(terms: Terms) -> Floats:
    main, calls = terms.main, np.zeros(len(terms.has_entry))
    for name in terms.rules.judges:
        calls += np.where(terms.has_entry, ratio(main.sums[name].count, main.draws), terms.rules.uses[name])
    return calls


def _agent_usd(terms: Terms, draws: Floats) -> float | None:
    cost = terms.main.sums[COST]
    return float(draws @ cost.means) if (cost.count > 0).all() else None


def _caveats(terms: Terms) -> list[str]:
    live = Run(info=RunInfo(live=True), cases=list(terms.rules.cases))
    caveats = [finding.message for finding in preflight(live, terms.baseline, terms.policy)]
    if new := int((~terms.has_entry).sum()):
        caveats.append(f"With no baseline entry, {counted(new, 'case')} can only be assumed to pass every draw.")
    draws = int(np.median(terms.main.known[terms.has_entry]))
    if draws < 5:
        caveats.append(f"A baseline of {counted(draws, 'draw')} a case hides much of the agent's noise.")
    if any(violations(terms.main_sheet, terms.rules, name).any() for name in terms.rules.hard_lines):
        caveats.append("Main itself broke a hard rule. Every such miss is assumed to stand, even if it is rescored.")
    elif terms.rules.under_hard_rule.any() and terms.main.fails.any():
        clean = counted(int(terms.main.known[terms.rules.under_hard_rule].sum()), "draw")
        caveats.append(f"Main kept the hard rules in all {clean}. A rarer miss would add false blocks.")
    return caveats
