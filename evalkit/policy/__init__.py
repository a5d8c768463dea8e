"""Pure functions from scores, a baseline and rules to a verdict, the next draws, and a policy's error rates.

rules, reference        the policy and the baseline, restated on a list of cases
score_table             draws as arrays, and their totals for each case
means, decision         what blocks, from those totals, for one run or thousands
control                 what still blocks once main has been drawn beside the change
plan                    the next calls of a live run
reasons                 the status of one real run, with typed reasons
explain, explain_case   those reasons in words
verdict                 the status, the words and the figures together
simulation, rates       simulated runs through the same decision
"""

from typing import TYPE_CHECKING

from evalkit.policy.decision import lowered_cases
from evalkit.policy.plan import Plan, Repeat, plan_next
from evalkit.policy.reference import baseline_entries
from evalkit.policy.rules import untrusted_judges
from evalkit.policy.verdict import decide, draw_outcomes, preflight

if TYPE_CHECKING:
    from evalkit.policy.rates import ErrorRates, PlannedCalls, error_rates, planned_calls, suggest, trade_off
    from evalkit.policy.simulation import Drop

__all__ = [
    "Drop",
    "ErrorRates",
    "Plan",
    "PlannedCalls",
    "Repeat",
    "baseline_entries",
    "decide",
    "draw_outcomes",
    "error_rates",
    "lowered_cases",
    "plan_next",
    "planned_calls",
    "preflight",
    "suggest",
    "trade_off",
    "untrusted_judges",
]


def __getattr__(name: str) -> object:
    """The simulator's names are loaded on first use, because a gate needs none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'evalkit.policy' has no attribute {name!r}")
    import evalkit.policy.rates as rates

    return getattr(rates, name)
