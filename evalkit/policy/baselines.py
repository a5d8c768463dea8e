"""A run as baseline entries, and whether one baseline is lower than another."""

from collections.abc import Sequence
from math import isnan

import numpy as np

from evalkit.policy.decision import Terms, look
from evalkit.policy.rules import Rules, changed_judges
from evalkit.policy.score_table import Observed
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case, named_judges
from evalkit.records.policy import COST, LATENCY, Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS

_DIGITS = 6


def baseline_entries(run: Run) -> dict[str, BaselineEntry]:
    """Draws whose code checks have no result are left out, and so is a case that has no other."""
    rules = Rules(run.cases, Policy(), named_judges(run.cases) if run.info.no_judges else ())
    sheet = Observed(run, rules).sheet
    sheet = sheet.take(~np.isnan(sheet.values[CHECKS]))
    starts = np.searchsorted(sheet.case, np.arange(len(run.cases) + 1)).tolist()
    columns = {name: [None if isnan(v) else v for v in values.tolist()] for name, values in sheet.values.items()}

    def amounts(values: list[float | None]) -> list[float | None]:
        rounded = [None if value is None else float(f"{value:.{_DIGITS}g}") for value in values]
        return rounded if any(value is not None for value in rounded) else []

    entries = {}
    for case, start, stop in zip(run.cases, starts, starts[1:], strict=False):
        if start < stop:
            entries[case.id] = BaselineEntry(
                fingerprint=run.fingerprint(case),
                checks=[1 if value else 0 for value in columns[CHECKS][start:stop]],
                judges={name: columns[name][start:stop] for name in case.judge_names if name in columns},
                cost_usd=amounts(columns[COST][start:stop]),
                latency_s=amounts(columns[LATENCY][start:stop]),
            )
    return entries


def lowered_cases(new: Baseline, old: Baseline, cases: Sequence[Case], policy: Policy) -> list[str]:
    """The cases to blame if the ratchet would block `new` against `old`. A changed judge's scores are not compared."""
    left_out = changed_judges(new.judge, old.judge)
    rules = Rules(cases, policy, left_out)
    in_both = Terms(rules, new).has_entry & Terms(rules, old).has_entry
    rules = Rules([case for case, compared in zip(cases, in_both, strict=True) if compared], policy, left_out)
    blame = look(Terms(rules, old), Terms(rules, new).main, None).blame
    return [case_id for case_id, blamed in zip(rules.ids, blame, strict=True) if blamed]
