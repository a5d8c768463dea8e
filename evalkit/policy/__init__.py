"""Pure functions from scores, a baseline and rules to a verdict, the next draws, and a policy's error rates."""

from evalkit.policy.baselines import baseline_entries, lowered_cases
from evalkit.policy.gaps import preflight
from evalkit.policy.planning import Plan, PlannedCalls, Repeat, plan_next, planned_calls
from evalkit.policy.rules import untrusted_judges
from evalkit.policy.verdict import decide, draw_outcomes

__all__ = [
    "Plan",
    "PlannedCalls",
    "Repeat",
    "baseline_entries",
    "decide",
    "draw_outcomes",
    "lowered_cases",
    "plan_next",
    "planned_calls",
    "preflight",
    "untrusted_judges",
]
