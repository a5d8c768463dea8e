"""How well a judge's verdicts agree with labels."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from evalkit.stats.intervals import wilson_interval


class Estimate(NamedTuple):
    """With its 95% interval. Both are None where the labels leave it undefined."""

    value: float | None = None
    interval: tuple[float, float] | None = None


class Confusion(NamedTuple):
    both_pass: int
    both_fail: int
    judge_only_pass: int
    label_only_pass: int

    @classmethod
    def of(cls, verdicts: Iterable[tuple[bool, bool]]) -> "Confusion":
        """From pairs of whether the label passes a trace and whether the judge does."""
        counts = Counter(verdicts)
        return cls(counts[True, True], counts[False, False], counts[False, True], counts[True, False])

    def true_positive_rate(self) -> Estimate:
        return _rate(self.both_pass, self.both_pass + self.label_only_pass)

    def true_negative_rate(self) -> Estimate:
        return _rate(self.both_fail, self.both_fail + self.judge_only_pass)

    def kappa(self) -> Estimate:
        """Cohen's. Its interval is that of the raw agreement on kappa's scale, so a perfect few are not certain."""
        total = sum(self)
        if total in (self.both_pass, self.both_fail):
            return Estimate()
        labelled = (self.both_pass + self.label_only_pass) / total
        judged = (self.both_pass + self.judge_only_pass) / total
        by_chance = labelled * judged + (1 - labelled) * (1 - judged)

        def beyond_chance(agreement: float) -> float:
            return max(-1.0, (agreement - by_chance) / (1 - by_chance))

        agreed = self.both_pass + self.both_fail
        low, high = wilson_interval(agreed, total)
        return Estimate(beyond_chance(agreed / total), (beyond_chance(low), beyond_chance(high)))


def _rate(hits: int, total: int) -> Estimate:
    return Estimate(hits / total, wilson_interval(hits, total)) if total else Estimate()
