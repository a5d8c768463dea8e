"""Pure functions from scores, a baseline and rules to a verdict, the next draws, and a policy's error rates."""

from evalkit.policy.baselines import baseline_entries, lowered_cases
from evalkit.policy.forecast import PlannedCalls, planned_calls
from evalkit.policy.gaps import preflight
from evalkit.policy.imitation import Drop
from evalkit.policy.planning import Plan, Repeat, plan_next
from evalkit.policy.rates import ErrorRates, error_rates, trade_off
from evalkit.policy.rules import untrusted_judges
from evalkit.policy.suggestion import suggest
from evalkit.policy.verdict import decide, draw_outcomes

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
