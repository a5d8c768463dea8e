"""The calls that a live run will make, before it makes any."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evalkit.policy.decision import Terms, draws_for_a_mean
from evalkit.policy.plan import REDRAWS
from evalkit.policy.rates import judge_calls_a_draw, simulate, usual_runs
from evalkit.policy.rules import CAREFUL_DRAWS, RESCORES, Rules
from evalkit.policy.simulation import Imitation
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.policy import Policy
from evalkit.stats.estimates import Counts, Floats
from evalkit.stats.ratchet import ROUNDS


@dataclass(frozen=True)
class PlannedCalls:
    """Neither retries nor the canary are counted.

    The least is for a run in which every draw passes at once, and the usual is the mean for an unchanged agent.
    The most is a bound that supposes every round is needed and every hard judge's score is rescored.
    """

    least_agent_calls: int
    usual_agent_calls: int
    most_agent_calls: int
    least_judge_calls: int
    usual_judge_calls: int
    most_judge_calls: int


def planned_calls(
    cases: Sequence[Case], baseline: Baseline | None, policy: Policy, *, no_judges: bool = False
) -> PlannedCalls:
    terms = Terms(Rules(cases, policy, named_judges(cases) if no_judges else ()), baseline)
    least, most = terms.first_draws, _most_draws(terms)
    usual: Floats = least.astype(np.float64)
    if terms.draws_adaptively and terms.has_entry.any():
        usual = simulate(Imitation(terms), None, usual_runs(cases) // 4, seed=0).draws
    for_ratchet = terms.ratchet.most_draws() if terms.draws_adaptively and terms.ratchet else 0
    judges, most_scores = _scores_a_draw(terms)
    return PlannedCalls(
        least_agent_calls=int(least.sum()),
        usual_agent_calls=round(float(usual.sum())),
        most_agent_calls=int(most.sum()) + for_ratchet,
        least_judge_calls=int(least @ judges),
        usual_judge_calls=round(max(float(usual @ judge_calls_a_draw(terms)), int(least @ judges))),
        most_judge_calls=int(most @ most_scores + for_ratchet * most_scores.max(initial=0)),
    )


def _most_draws(terms: Terms) -> Counts:
    """Of each case, but for those that the ratchet asks for after the first round."""
    most: Counts = terms.first_draws + REDRAWS * terms.rules.under_hard_rule
    if terms.first_draws.sum() < CAREFUL_DRAWS:
        most = np.maximum(most, CAREFUL_DRAWS)
    if terms.draws_adaptively and terms.blocking_means:
        has_mean = np.any([terms.rules.uses[name] for name in terms.blocking_means], axis=0)
        most += has_mean * sum(map(draws_for_a_mean, range(1, ROUNDS)))
    return most


def _scores_a_draw(terms: Terms) -> tuple[Counts, Counts]:
    """For a passing draw of each case, with no repeats and with all that it can get."""
    rules = terms.rules
    first, repeats = np.zeros_like(terms.first_draws), np.zeros_like(terms.first_draws)
    for name in rules.judges:
        may_rerun = name in terms.blocking_means and terms.policy.rule(name).on_miss == "rerun"
        first += rules.uses[name]
        repeats += rules.uses[name] * np.where(rules.is_hard(name), RESCORES, may_rerun)
    return first, first + repeats
