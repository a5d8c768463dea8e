"""The e-value that an agent got worse than its baseline.

An e-value is a statistic whose mean is 1 if nothing changed, so a large one is evidence of a change. This one is a
weighted mixture of likelihood ratios, one for each of a few kinds of regression. It is worked out under every prior
on the cases' pass rates that fits the baseline, and the smallest result is used.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.estimates import Counts, Flags, Floats

# Dense near 0 and 1, where a small difference in rate matters most. The ends stop short so that logs stay finite.
RATES = np.clip(np.sin(np.linspace(0, np.pi / 2, 48)) ** 2, 1e-12, 1 - 1e-12)
TINY = 1e-200
_NEVER, _ALWAYS = np.eye(len(RATES))[[0, -1]]

# Fitting starts from several shapes because few draws cannot tell them apart: one draw a case looks the same when
# all cases pass half the time as when half always pass. A hump's tightness is in draws: 64 is as narrow as what 64
# draws say about a rate.
_TIGHTNESSES = np.array([1, 8, 64])
_SIDE_HUMP_RATES = np.array([0.3, 0.6, 0.8, 0.93])
_SIDE_HUMP_TIGHTNESS = 24
_FIT_STEPS = 10
# Pseudo-counts that regularise the fit of a small suite.
_CASES_OF_START_SHAPE = 2.0
_CASES_OF_ANY_RATE = 1.0
# Each fit is also tried lower down, as if this many of the baseline's passes had been luck.
_LUCKY_PASSES = np.append(0, 1.6 ** np.arange(18))
_MISFIT_STEP = 0.7


@dataclass(frozen=True)
class Priors:
    """Distributions of true pass rates over the suite, best fit first.

    `misfit` is the log of how many times worse each explains the baseline.

    `posteriors[group, prior]` is the distribution of one case's true rate, given its group's baseline counts.
    """

    misfit: Floats
    posteriors: Floats


def fit_priors(passes: Counts, draws: Counts, sizes: Counts, *, max_misfit: float) -> Priors:
    """The plausible priors, for groups of `sizes` cases that each passed `passes` of `draws`."""
    chances = likelihood(passes, draws)
    mean = float(np.average(passes / draws, weights=sizes))
    luck_of_all = fall(np.exp(-_LUCKY_PASSES / max(passes @ sizes, 1)))
    luck_of_the_flaky = luck_of_all.copy()
    luck_of_the_flaky[:, -1] = _ALWAYS
    humps = _fit(_one_hump(mean), chances, sizes) @ luck_of_all
    spikes = _fit(_hump_and_spike(mean), chances, sizes) @ luck_of_the_flaky
    priors = np.hstack([humps, spikes])  # [luck, shape, rate]

    fit = np.log(priors @ chances.T + TINY) @ sizes
    misfit = fit.max() - fit
    plausible = (misfit <= max_misfit) & _worth_keeping(misfit)
    order = np.argsort(misfit[plausible], kind="stable")
    return Priors(misfit[plausible][order], _normalised(chances[:, None] * priors[plausible][order]))


def likelihood(passes: ArrayLike, draws: ArrayLike) -> Floats:
    """The chance of each count at each rate, as a share of its chance at the likeliest rate."""
    logs = _log_chance(passes, draws)
    scaled: Floats = np.exp(logs - logs.max(-1, keepdims=True))
    return scaled


@lru_cache(maxsize=64)
def binomial(draws: int) -> Floats:
    """The chance of each number of passes, from 0 to `draws`, at each rate."""
    passes = np.arange(draws + 1)
    log_ways = np.append(0, np.log(passes[:0:-1] / passes[1:]).cumsum())
    chances: Floats = np.exp(log_ways[:, None] + _log_chance(passes, draws))
    return chances


def fall(kept: ArrayLike) -> Floats:
    """For each share of passes kept, the matrix that moves a distribution over RATES down to match."""
    position = np.interp(np.multiply.outer(kept, RATES), RATES, np.arange(len(RATES)))
    matrices: Floats = np.maximum(1 - np.abs(position[..., None] - np.arange(len(RATES))), 0)
    return matrices


def _log_chance(passes: ArrayLike, draws: ArrayLike) -> Floats:
    failures = np.subtract(draws, passes)
    logs: Floats = np.multiply.outer(passes, np.log(RATES)) + np.multiply.outer(failures, np.log1p(-RATES))
    return logs


def _one_hump(mean: float) -> Floats:
    """Shapes in which all cases gather around the mean, loosely or tightly."""
    return _normalised(likelihood(_TIGHTNESSES * mean, _TIGHTNESSES))


def _hump_and_spike(mean: float) -> Floats:
    """Shapes in which some cases gather elsewhere, and the rest always or never pass, as the mean requires."""
    side_humps = likelihood(_SIDE_HUMP_RATES * _SIDE_HUMP_TIGHTNESS, _SIDE_HUMP_TIGHTNESS)
    humps = np.vstack([_NEVER, _normalised(side_humps)])
    centres = (humps @ RATES)[:, None]
    share = np.minimum((1 - mean) / (1 - centres), mean / centres)
    shapes: Floats = share * humps + (1 - share) * np.where(centres <= mean, _ALWAYS, _NEVER)
    return shapes


def _fit(shapes: Floats, chances: Floats, sizes: Counts) -> Floats:
    """Expectation-maximisation: share each case among the rates that explain it, and add the shares up."""
    pseudo_counts = _CASES_OF_START_SHAPE * shapes + _CASES_OF_ANY_RATE / len(RATES)
    cases = pseudo_counts + sizes.sum() * shapes
    for _ in range(_FIT_STEPS):
        cases = pseudo_counts + cases * ((sizes / (cases @ chances.T)) @ chances)
    return _normalised(cases)


def _worth_keeping(misfit: Floats) -> Flags:
    """Each shape's best fit, and the luckiest of any neighbours that fit alike. The others would only cost time."""
    step = misfit // _MISFIT_STEP
    keep: Flags = (misfit == misfit.min(0)) | (step != np.roll(step, -1, axis=0))
    return keep


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares


class Alternative(NamedTuple):
    """A kind of regression: about `cases` cases fell, or else a `share` of all.

    `kept` maps the share of its passes that a fallen case keeps to the chance of that.
    """

    kept: dict[float, float]
    cases: int = 0
    share: float = 0.0


ALTERNATIVES = (
    Alternative({0.02: 0.7, 0.3: 0.2, 0.6: 0.1}, cases=1),
    Alternative({0.3: 0.15, 0.6: 0.85}, cases=3),
    Alternative({0.3: 0.3, 0.6: 0.7}, share=0.25),
    Alternative({0.6: 1}, share=1),
    Alternative({0.85: 1}, share=1),
    Alternative({0.95: 1}, share=1),
)
# The weight of each alternative. Further rounds confirm one broken case cheaply; without them, it needs more weight.
WEIGHTS = np.array([0.14, 0.28, 0.04, 0.04, 0.47, 0.03])
ONE_LOOK_WEIGHTS = np.array([0.35, 0.25, 0.04, 0.03, 0.30, 0.03])
_FALLS = np.array(
    [np.tensordot(list(alternative.kept.values()), fall(list(alternative.kept)), 1) for alternative in ALTERNATIVES]
)


@dataclass(frozen=True)
class Evidence:
    """The log e-value of each run, and by [run, case, alternative] its sources under the best-fitting prior.

    `fall_probability` is the posterior probability that the case fell in that way, given that the agent got worse.
    `case_e_values` are those of the case alone: above 1, its own draws point to that fall.
    """

    log_e_value: Floats
    fall_probability: Floats
    case_e_values: Floats


class EvidenceModel:
    """The e-values against one baseline. Cases with equal baseline counts form a group, and are worked out once."""

    def __init__(self, passes: Counts, draws: Counts, *, max_misfit: float) -> None:
        width = draws.max() + 1
        keys, self.group, self.sizes = np.unique(passes * width + draws, return_inverse=True, return_counts=True)
        self.passes, self.draws = np.divmod(keys, width)
        self.priors = fit_priors(self.passes, self.draws, self.sizes, max_misfit=max_misfit)
        self.posteriors = self.priors.posteriors[:, 0]
        self.rates = self.posteriors @ RATES
        self.fallen_rates = self.posteriors @ (_FALLS @ RATES).T

        # A fall in a few cases is looked for mostly in the reliable ones, where a fall can be seen.
        pick = self.rates**2 / (self.rates**2 @ self.sizes)
        self.fall_chances = np.transpose(
            [np.minimum(alternative.cases * pick, 0.5) + alternative.share for alternative in ALTERNATIVES]
        )
        self._nobody_fell = np.prod((1 - self.fall_chances) ** self.sizes[:, None], axis=0)
        self._tables: dict[tuple[int, int], Floats] = {}
        self._fallen_posteriors = np.tensordot(self.priors.posteriors, _FALLS, (2, 1))

    def evidence(self, passes: Counts, draws: Counts, weights: Floats = WEIGHTS) -> Evidence:
        """The evidence in counts of shape [run, case]."""
        state, group, case_e_values = self._look_up(passes, draws)
        chances = self.fall_chances[group, None]
        mixed = 1 - chances + chances * case_e_values
        log_products = np.tensordot(_tally(state, len(group)), np.log(mixed), 1)

        # A product covers every set of fallen cases. The empty set is no regression, so it is taken out.
        scale = np.maximum(log_products.max(-1, keepdims=True), 0)
        products, weights = np.exp(log_products - scale), weights / (1 - self._nobody_fell)
        mixture = np.maximum((products - self._nobody_fell * np.exp(-scale)) @ weights, 1e-12)
        log_e_value = np.log(mixture) + scale[..., 0] + self.priors.misfit

        alternative_posterior = weights * products[:, :1] / mixture[:, :1, None]
        case_fell = (chances * case_e_values / mixed)[:, 0]
        return Evidence(log_e_value.min(-1), alternative_posterior * case_fell[state], case_e_values[state, 0])

    def _look_up(self, passes: Counts, draws: Counts) -> tuple[Counts, Counts, Floats]:
        """Each case's state, a number for its (group, draws, passes); then each state's group and case_e_values."""
        width = draws.max() + 1
        pairs, pair = _distinct(self.group * width + draws)
        states, state = _distinct(pair * width + passes)
        group, state_draws = np.divmod(pairs[states // width], width)
        tables = map(self._table, group.tolist(), state_draws.tolist())
        return state, group, np.array([table[row] for table, row in zip(tables, states % width, strict=True)])

    def _table(self, group: int, draws: int) -> Floats:
        """One case's e-values, by [passes, prior, alternative]."""
        if (group, draws) not in self._tables:
            unchanged = (binomial(draws) @ self.priors.posteriors[group].T)[..., None] + TINY
            fallen = binomial(draws) @ self._fallen_posteriors[group].reshape(-1, len(RATES)).T + TINY
            ratios = fallen.reshape(draws + 1, -1, len(ALTERNATIVES)) / unchanged
            # Beating the baseline counts as matching it, so a gain excuses nothing. Fewer passes never count less.
            enough = passes_to_match(draws, self.passes[group], self.draws[group])
            ratios[enough:] = ratios[enough]
            ratios = np.maximum.accumulate(ratios[::-1])[::-1]
            self._tables[group, draws] = ratios / (unchanged * ratios).sum(0)  # restores a mean of 1
        return self._tables[group, draws]


def passes_to_match(draws: ArrayLike, baseline_passes: Counts, baseline_draws: Counts) -> Counts:
    """The fewest passes in `draws` that match the baseline's rate."""
    passes: Counts = np.ceil(np.multiply(draws, baseline_passes) / baseline_draws).astype(np.int64)
    return passes


def _distinct(keys: Counts) -> tuple[Counts, Counts]:
    """np.unique with its inverse, without the sorting that would take most of a simulation's time."""
    seen = np.bincount(keys.ravel()) > 0
    return np.flatnonzero(seen), (seen.cumsum() - 1)[keys]


def _tally(state: Counts, states: int) -> Floats:
    """How many of each run's cases are in each state."""
    cells = np.arange(len(state))[:, None] * states + state
    return np.bincount(cells.ravel(), minlength=len(state) * states).reshape(-1, states).astype(float)
