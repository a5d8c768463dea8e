"""One real run taken through the decision, with everything that its explanation needs."""

from collections.abc import Iterable

import numpy as np

from evalkit.policy.decision import Terms, rule_on
from evalkit.policy.plan import draws_owed, near_misses
from evalkit.policy.rules import misses
from evalkit.policy.score_table import Observed, grade
from evalkit.records.baseline import Baseline
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.wording import amount, because, listed
from evalkit.stats.estimates import Counts, Flags
from evalkit.stats.ratchet import ROUNDS


class Hearing:
    """`wanted_more` is true when these rules would have drawn again, but the run is over."""

    def __init__(self, run: Run, baseline: Baseline | None, policy: Policy) -> None:
        self.run, self.policy = run, policy
        self.terms = terms = Terms.of_run(run, baseline, policy)
        self.rules = terms.rules
        self.seen = seen = Observed(run, terms.rules)
        self._first_rows = np.cumsum(seen.made) - seen.made
        seen.add_absent(self._absent())
        self.grades = grade(seen.sheet, self.rules)

        self.totals = seen.totals()
        self.ruling = rule_on(terms, self.totals, seen.last_round if seen.adaptive else None)
        self.wanted_more = bool(self.ruling.next_draws.any())
        if self.wanted_more and not seen.cut_short:
            self.ruling = rule_on(terms, self.totals, ROUNDS)

        self.judged_again = near_misses(terms, self.totals)
        self.sheet = seen.judged_again(self.judged_again)
        self.sums = seen.totals(sheet=self.sheet).sums if self.judged_again else self.totals.sums

    def ids(self, cases: Flags | Iterable[int]) -> list[str]:
        indexes = np.flatnonzero(cases).tolist() if isinstance(cases, np.ndarray) else cases
        return [self.rules.ids[index] for index in indexes]

    def cases_of(self, rows: Flags) -> list[str]:
        return self.ids(self.seen.count(rows) > 0)

    def first_row(self, case: int, rows: Flags) -> int:
        """The case's first draw among the marked rows."""
        start = self._first_rows[case]
        return int(start + rows[start : start + self.seen.made[case]].argmax())

    def record(self, case: int) -> str:
        """How the case did: "passed 10 of 10 on main and 1 of 6 here"."""
        main, totals = self.terms.main, self.totals
        known = int(totals.draws[case] - totals.unknown[case])
        here = f"{known - totals.fails[case]} of {known} here"
        if not self.terms.has_entry[case]:
            return f"has no baseline entry and passed {here}" if known else "has no baseline entry and no result here"
        on_main = int(main.draws[case] - main.unknown[case])
        return f"passed {on_main - main.fails[case]} of {on_main} on main and {here if known else 'has no result here'}"

    def first_failure(self, case: int) -> str:
        """What went wrong in the case's first failed draw."""
        row = self.first_row(case, self.grades.failed)
        draw, values = self.seen.draws[row], self.seen.sheet.values
        if draw.error is not None and values[FORBIDDEN_TOOLS][row] != 0:
            return because(f"Draw {draw.draw} crashed", draw.error)
        index = self.seen.sheet.case[row]
        for name in [FORBIDDEN_TOOLS, *self.rules.uses]:
            hard_line = self.rules.hard_lines[name][index] if name in self.rules.hard_lines else np.nan
            for line in (self.rules.pass_lines.get(name, np.nan), hard_line):
                if misses(name, values[name][row], line):
                    return self.miss(row, name, line)
        return ""

    def miss(self, row: int, evaluator: str, line: float) -> str:
        """What the evaluator expected of one draw, and what happened."""
        draw, value = self.seen.draws[row].draw, float(self.seen.sheet.values[evaluator][row])
        score = self.seen.scores[evaluator][row] if evaluator in self.seen.scores else None
        if score is None:
            used, ceiling = amount(value, evaluator, line), amount(line, evaluator, value)
            return f"Draw {draw} had a {evaluator} of {used}, over the ceiling of {ceiling}."
        if evaluator in (CHECKS, FORBIDDEN_TOOLS):
            said = "; ".join(f"expected {miss.expected}, but {miss.actual}" for miss in score.misses)
            checks = listed(list(dict.fromkeys(miss.check for miss in score.misses))) or evaluator
            return because(f"Draw {draw} failed {checks}", said or score.reason)
        given, needed = amount(value, evaluator, line), amount(line, evaluator, value)
        return because(f"Draw {draw} got {given} from {evaluator}, where it needs {needed}", score.reason)

    def _absent(self) -> Counts:
        """Draws that should be there and are not. A case with none is owed as many as the others have."""
        usual = max(1, int(np.median(self.seen.made)))
        absent: Counts = np.where(self.seen.made == 0, usual, 0)
        if self.seen.cut_short and self.run.info.live:
            absent = np.maximum(absent, draws_owed(self.terms, self.seen))
        return absent
