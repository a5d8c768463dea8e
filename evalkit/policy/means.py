"""Floors, ceilings and deltas: an evaluator's mean held against its rule, for one run or thousands at once."""

from dataclasses import dataclass

import numpy as np

from evalkit.policy.reference import Reference
from evalkit.policy.rules import CAREFUL_DRAWS, shortfall
from evalkit.records.base import TOLERANCE
from evalkit.records.policy import USAGE
from evalkit.records.score import CHECKS
from evalkit.stats.estimates import Counts, Estimate, Flags, Floats, Sums, draw_variances, estimate, mean_of, ratio

CLEAR_ERRORS = 2.33  # standard errors between a mean and its threshold; chance alone goes that far in 1% of runs
SHORT_BASELINE = 40  # with fewer draws than this, a flaky agent too often shows no failure by luck
_FLAKINESS_ERRORS = 3.0  # the same for counts of failed draws, which are skewed and so need more


@dataclass(frozen=True)
class Means:
    """An evaluator's mean. `paired` and `baseline` cover only the `paired_cases`, which both sides scored."""

    overall: Estimate
    paired: Estimate
    baseline: Estimate
    paired_cases: Flags


@dataclass(frozen=True)
class ThresholdTest:
    """A mean held against a threshold. All flags are False if the rule sets no such threshold.

    Attributes:
        gap: How far the mean is on the wrong side of the threshold.
        close: Whether more draws could change `missed`.
        by_failures: Whether it is missed only once the draws that never reached the judge count as 0.
    """

    threshold: Floats
    gap: Floats
    missed: Flags
    close: Flags
    by_failures: Flags


@dataclass(frozen=True)
class MeanCheck:
    """An evaluator's mean held against its floor or ceiling, the `bound`, and against its `delta`.

    `near_miss` is a miss within the margin, for which the judge scores every draw once more.
    """

    bound: ThresholdTest
    delta: ThresholdTest
    near_miss: Flags

    @property
    def missed(self) -> Flags:
        return self.bound.missed | self.delta.missed

    @property
    def clearly_missed(self) -> Flags:
        return (self.bound.missed & ~self.bound.close) | (self.delta.missed & ~self.delta.close)

    @property
    def wants_draws(self) -> Flags:
        return (self.bound.close | self.delta.close) & ~self.clearly_missed


def means_of(reference: Reference, evaluator: str, sums: Sums) -> Means:
    before, weights = reference.totals.sums[evaluator], reference.rules.weights_of(evaluator)
    sums = _with_untouched(reference, evaluator, sums)
    variances = draw_variances(sums, before, proportional=evaluator in USAGE)
    paired = (sums.count > 0) & (before.count > 0)
    # A baseline of one draw shows no variance, but it was as noisy as this run is.
    variances_before = np.where(before.count >= 2, before.variances, variances)
    return Means(
        overall=estimate(sums, weights, variances),
        paired=estimate(sums, weights * paired, variances),
        baseline=estimate(before, weights * paired, variances_before),
        paired_cases=paired,
    )


def _with_untouched(reference: Reference, evaluator: str, sums: Sums) -> Sums:
    """A case that was not drawn because it behaves as on main counts in a mean with main's values."""
    if reference.rules.live.all():
        return sums
    undrawn = ~reference.rules.live & (sums.count + sums.missing + sums.skipped == 0)
    return sums.plus(reference.totals.sums[evaluator], undrawn.astype(np.float64))


def check_mean(reference: Reference, evaluator: str, sums: Sums) -> MeanCheck:
    """Hold a mean to its rule. Missing values count at their best, so that a miss stands whatever they would be."""
    rules, rule, usage = reference.rules, reference.policy.rule(evaluator), evaluator in USAGE
    complete, sums = ~sums.missing.any(-1), _with_untouched(reference, evaluator, sums)
    if not rules.warns_only(evaluator):
        sums = sums.filled(0.0 if usage else 1.0)
    means = means_of(reference, evaluator, sums)

    def compare(mean: Estimate, threshold: Floats, noise: Floats | float = 0.0) -> ThresholdTest:
        gap = shortfall(evaluator, mean.mean, threshold)
        # Amounts are skewed upwards, so their noise, a share of the mean, is allowed for on the log scale.
        missed = gap > TOLERANCE + threshold * np.expm1(CLEAR_ERRORS * noise)
        close = (np.abs(gap) < CLEAR_ERRORS * mean.error - TOLERANCE) | (~missed & (gap > TOLERANCE))
        close |= missed & (sums.count.sum(-1) < CAREFUL_DRAWS)
        if not usage:
            close &= ~(missed & (threshold >= 1))  # no later score can bring a mean back to 1
        return ThresholdTest(threshold, gap, missed, close & (complete | missed), np.zeros_like(missed))

    stated = (rules.bound(evaluator), rule.delta)
    limit, allowed = (np.array(np.nan if value is None else value) for value in stated)
    if usage:
        noise = _usage_noise(reference.totals.sums[evaluator], sums, means)
        noise_of_rise = np.hypot(noise, ratio(means.baseline.error, means.baseline.mean))
        bound = compare(means.overall, limit, noise)
        delta = compare(means.paired, means.baseline.mean * (1 + allowed), noise_of_rise)
    else:
        bound, delta = compare(means.overall, limit), compare(means.paired, means.baseline.mean - allowed)
    if evaluator in rules.judges and not rules.warns_only(evaluator) and sums.skipped.any():
        counted = FailuresAsZero(reference, evaluator, sums)
        if stated[0] is not None:
            bound = counted.tighten(bound, compare(counted.mean(rules.uses[evaluator]), counted.lowered(limit)))
        if stated[1] is not None:
            threshold = counted.lowered(counted.baseline_mean - allowed)
            delta = counted.tighten(delta, compare(counted.mean(reference.has_entry), threshold))
    widest = np.fmax(bound.gap, delta.gap)
    may_rerun = rule.on_miss == "rerun" and evaluator in rules.judges
    return MeanCheck(bound, delta, may_rerun & (widest > TOLERANCE) & (widest <= rule.margin + TOLERANCE))


class FailuresAsZero:
    """A judge's mean in which each draw that crashed or failed its code checks counts as 0.

    Such a draw is never judged, so the plain mean rises when a poor answer gets worse. This one cannot. It is held to
    the same threshold, lowered only by as much as the baseline's own failures, or those that it was too short to show,
    call for.
    """

    def __init__(self, reference: Reference, judge: str, sums: Sums) -> None:
        self._sums, self._weights = sums.with_skipped_as_zero(), reference.rules.weights
        # Only cases that this run has count, since `sums` may leave out those that the change added.
        drawn = np.asarray(np.atleast_2d(self._sums.count).any(0))
        before = reference.totals.sums[judge].of_cases(drawn)
        self._before = before.with_skipped_as_zero()
        draws = self._before.count
        judged = Sums(draws, before.count, before.count, before.missing, before.skipped)  # 1 if judged, else 0
        self.baseline_mean = mean_of(before, self._weights)
        self._baseline_with_zeros = mean_of(self._before, self._weights)
        self._judged_share = np.nan_to_num(mean_of(judged, self._weights), nan=1.0)
        variances = np.where(draws >= 2, judged.variances, (self._judged_share * (1 - self._judged_share))[..., None])
        seen = draws.sum(-1, keepdims=True)
        unseen = (seen < SHORT_BASELINE) / (seen + 2)  # Laplace's rule: the chance of what no draw has shown
        variances = np.maximum(variances, unseen * (1 - unseen))
        errors = (estimate(side, self._weights, variances).error for side in (judged, self._sums))
        self._flakiness = _FLAKINESS_ERRORS * self.baseline_mean * np.hypot(*errors)

    def mean(self, cases: Flags) -> Estimate:
        return estimate(self._sums, self._weights * cases, np.maximum(self._sums.variances, self._before.variances))

    def lowered(self, threshold: Floats) -> Floats:
        """The threshold with room for the baseline's share of failures, and for the chance variation in that share."""
        already_short = np.maximum(threshold - self.baseline_mean, 0)
        unchanged_agent = self._baseline_with_zeros + already_short - self._flakiness
        lowered: Floats = np.fmin(threshold * self._judged_share, unchanged_agent)
        return lowered

    def tighten(self, plain: ThresholdTest, zeroed: ThresholdTest) -> ThresholdTest:
        """A miss of either comparison."""
        by_failures = zeroed.missed & ~plain.missed
        return ThresholdTest(
            threshold=plain.threshold,
            gap=np.where(zeroed.missed, np.fmax(plain.gap, zeroed.gap), plain.gap),
            missed=zeroed.missed | plain.missed,
            close=np.where(by_failures, zeroed.close, plain.close),
            by_failures=by_failures,
        )


def _usage_noise(before: Sums, sums: Sums, means: Means) -> Floats:
    """The standard error of a mean cost or latency, as a share of it.

    It comes from the baseline's variance where that is known, because one runaway draw would swell this run's own
    variance until it hid any rise.
    """
    as_before = estimate(sums, means.paired_cases.astype(np.float64), before.variances)
    known = (means.paired_cases & (before.count >= 2)).any(-1)
    return np.where(known, ratio(as_before.error, means.baseline.mean), ratio(means.overall.error, means.overall.mean))


def cases_that_worsened(reference: Reference, evaluator: str, sums: Sums, *, failures_as_zero: bool = False) -> Flags:
    """The cases that score worse than in the baseline beyond their noise, provided that the whole mean does too."""
    before = reference.totals.sums[evaluator]
    if failures_as_zero:
        sums, before = sums.with_skipped_as_zero(), before.with_skipped_as_zero()
    paired = (sums.count > 0) & (before.count > 0)
    variances = np.where(before.count >= 2, before.variances, sums.variances) * paired
    worsening = shortfall(evaluator, sums.means, before.means) * paired
    noise = variances * (ratio(1, sums.count) + ratio(1, before.count))
    return worse_beyond_noise(worsening, noise) & worse_beyond_noise(worsening.sum(), noise.sum())


def worse_beyond_noise(worsening: Floats, variance: Floats) -> Flags:
    worse: Flags = worsening > CLEAR_ERRORS * np.sqrt(variance) + TOLERANCE
    return worse


def cases_no_mean_covers(reference: Reference, cases: Flags, draws: Counts) -> Flags:
    """Those of the cases that could all fail every draw, in the same way, without missing a floor or a delta."""
    rules = reference.rules
    has_checks = np.array([case.has_code_checks for case in rules.cases], dtype=bool)
    uncovered = np.zeros_like(cases)
    for way, threshold in rules.pass_thresholds.items():
        failing = cases & ~rules.guards(way) & (has_checks | (way != CHECKS))
        left = failing.copy()
        for name in reference.blocking_means:
            before, count = reference.totals.sums[name], (draws * rules.uses[name]).astype(np.float64)
            scores, skipped = np.where(before.count > 0, before.means, 1.0), np.zeros_like(count)
            if name == way:  # a draw that fails by as little as it can
                scores[failing] = 0 if way == CHECKS else threshold - 1e-6
            elif way == CHECKS and name in rules.judges and not rules.policy.is_hard(name):
                skipped = count * failing
            else:
                continue
            count -= skipped
            sums = Sums(count, count * scores, count * scores**2, np.zeros_like(count), skipped)
            left &= ~(rules.uses[name] & check_mean(reference, name, sums).missed)
        uncovered |= left
    return uncovered
