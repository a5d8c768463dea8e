"""Pure functions from scores, a baseline and rules to a verdict, the next draws, and a policy's error rates.

rules, terms            the policy and the baseline, restated on a list of cases
sheet, observed         draws as arrays, and their totals for each case
limits, ruling          the decision, on those totals, for one run or thousands
planning                the next calls of a live run
hearing, verdict        one real run decided; case_findings, rule_results and gaps put it into words
imitation, rates        simulated runs through the same decision; suggestion and forecast build on them
"""

from evalkit.policy.baselines import baseline_entries, lowered_cases
from evalkit.policy.explain_missing import preflight
from evalkit.policy.forecast import PlannedCalls, planned_calls
from evalkit.policy.plan import Plan, Repeat, plan_next
from evalkit.policy.rates import ErrorRates, error_rates, trade_off
from evalkit.policy.rules import untrusted_judges
from evalkit.policy.simulation import Drop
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
