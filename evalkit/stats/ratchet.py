"""The evidence ratchet: did any case get worse by more than the agent's own noise explains?

Counts are arrays whose last axis is the cases. A run's counts may have leading batch axes, so that thousands of
simulated runs go through at once. docs/appendix/method.md explains the method.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.estimates import Counts, Flags, Floats
from evalkit.stats.ratchet_model import (
    ALTERNATIVES,
    ONE_LOOK_WEIGHTS,
    TINY,
    WEIGHTS,
    Evidence,
    EvidenceModel,
    fall,
    likelihood,
    passes_to_match,
)

ROUNDS = 5

# These numbers trade draws against catches; tests/benchmarks/gate_rules.py shows both.
_IS_BROAD = np.array([alternative.share > 0 for alternative in ALTERNATIVES])
_PRICES = np.where(_IS_BROAD, 0.065, 0.108)
_FIRST_ROUND_DISCOUNT = 0.64  # so that one round is often enough
_HURRY = 3  # late rounds of a run that looks worse get up to 1 + _HURRY times the usual draws
_ROUND_UP_FROM = 0.3
_SMALLEST_SUITE = 4  # a smaller one is cheap anyway, and spends as if it had this many cases
_MOST_A_CASE = 12  # in one round


class Planner:
    """Plans the draws of runs against one baseline."""

    def __init__(self, model: EvidenceModel, thrift: float = 1) -> None:
        self._model = model
        information = _information(model)
        # Where most cases are flaky a broad fall shows slowly, so draws for it are made cheaper.
        pace = np.average(information, axis=0, weights=model.sizes) / information.max(0).clip(TINY)
        prices = _PRICES * np.where(_IS_BROAD, pace.clip(0.25), thrift)
        # The cases share the probability of a fall. Scaling it back keeps their draws alike at any suite size.
        self._worth = (information * max(len(model.group), _SMALLEST_SUITE) / prices)[model.group]
        # How far one more draw lowers the log of that probability. All the cases together rule out a broad fall.
        together = np.maximum(model.sizes @ (information * model.fall_chances**2), 0.1)
        self._clearing = np.where(_IS_BROAD, together, np.maximum(information, 0.2))[model.group]
        can_fall = int(model.sizes @ (model.passes > 0))
        self.most_a_round = min(_MOST_A_CASE * can_fall, 3 * can_fall + 120)  # bounds the bill of a large suite

    @cached_property
    def first_draws(self) -> Counts:
        """Every case is drawn, and one that mostly passed is drawn twice, so that one lucky pass cannot clear it."""
        model, nothing = self._model, np.zeros((1, len(self._model.group)), np.int64)
        least = np.where(2 * model.passes > model.draws, 2, 1)[model.group]
        draws: Counts = np.maximum(self.next_draws(model.evidence(nothing, nothing), round=0)[0], least)
        return draws

    def next_draws(self, evidence: Evidence, round: int) -> Counts:
        """The draws to make after a round, by [run, case]."""
        if round >= ROUNDS:
            return np.zeros(evidence.fall_probability.shape[:-1], np.int64)
        doubt = np.exp(-np.logaddexp(0, -evidence.log_e_value))[:, None]  # the chance of a regression, from even odds
        worth = self._worth if round else self._worth / _FIRST_ROUND_DISCOUNT
        over_price = evidence.fall_probability * doubt[..., None] * worth
        wanted = (np.log(np.maximum(over_price, 1)) / self._clearing).max(-1)
        # Confirming a fall takes more draws than ruling it out, and there are fewer and fewer rounds to do it in.
        wanted *= 1 + _HURRY * doubt**2 * round / (ROUNDS - 1)
        wanted = np.minimum(np.ceil(wanted - _ROUND_UP_FROM), _MOST_A_CASE).astype(np.int64)
        total = np.maximum(wanted.sum(-1, keepdims=True), 1)
        draws: Counts = wanted * np.minimum(total, self.most_a_round) // total
        return draws


def _information(model: EvidenceModel) -> Floats:
    """How well one draw tells a fall from no change (twice the Bhattacharyya distance), by [group, alternative]."""
    same, fallen = model.rates[:, None], model.fallen_rates
    overlap = np.sqrt(same * fallen) + np.sqrt((1 - same) * (1 - fallen))
    return np.where(model.passes[:, None] > 0, -2 * np.log(overlap), 0)


# A run is blocked from an e-value of 1 + threshold / false_block_rate. Ville's inequality would ask for 1 / rate, but
# that bound is tight only with unlimited looks: five allow a lower threshold, and one a lower one still. With very few
# draws on either side the e-value moves in large steps, so the threshold is raised again.
# tests/benchmarks/gate_rules_sweep.py measures the false blocks that these values give.
_THRESHOLD = 0.3
_ONE_LOOK_THRESHOLD = 0.17
_ONE_DRAW_THRESHOLD = 0.5  # for one draw a case, or a run that is only one pass short
_THIN_BASELINE_FACTOR = 1.75
# A prior is dropped if the best one makes the baseline over _IMPLAUSIBLE / false_block_rate times as likely.
_IMPLAUSIBLE = 1.2
# A case is blamed from this share of the highest fall probability on.
_BLAMED_FROM = 0.96

# With a control to check them, doubts too weak to block are worth raising; tests/benchmarks/control.py shows the cost.
# A reliable case gets more draws while its own e-value for a partial fall leaves that open. The run is suspected once
# that e-value is large, or moderate when no round is left, or if it ends with a share of the evidence that blocks.
_RELIABLE, _STEADY_SUITE = 0.9, 0.75
_PARTIAL_FALL = 1  # the index of that alternative
_SCREENING_DRAWS, _FOLLOW_UP_DRAWS = 3, 4
_FOLLOWED_FROM, _CASE_SUSPECTED_FROM, _CASE_SUSPECTED_AT_LAST = 0.4, 300, 45
_SUSPECTED_FROM = 0.5
_SCREENING_THRIFT = 2  # the planner's price for single cases rises, since the follow-up covers the reliable ones

_DRAWS_IF_NOTHING_PASSED = 3
_THIN_BELOW = 5
_MOST_DRAWS_NEEDED = 30
_MOST_DRAWS_COUNTED = 200
_DROPS = np.array([1, 2, 3, 5, 7, *range(10, 101, 5)]) / 100
_RULED_OUT = 0.1


@dataclass(frozen=True)
class Look:
    """The ratchet's finding after a round. `blame` and `next_draws` have one value a case, the others one a run.

    A `suspected` run has too little evidence to block, but enough to put to a control.
    """

    blocked: Flags
    suspected: Flags
    settled: Flags
    blame: Flags
    next_draws: Counts


@dataclass(frozen=True)
class BlindSpot:
    """The share of its passes, from 0 to 1, that one reliable case or every case may have lost unnoticed."""

    one_case: float
    every_case: float


class Ratchet:
    """The evidence ratchet for one baseline, in which every case has at least one draw.

    One that is `screening` has a control behind it, and follows up weaker signs of a fall in one case.
    """

    def __init__(
        self,
        baseline_passes: ArrayLike,
        baseline_draws: ArrayLike,
        *,
        false_block_rate: float,
        min_draws: ArrayLike = 1,
        screening: bool = False,
    ) -> None:
        self._screening = screening
        self._passes, self._draws = _counts(baseline_passes, baseline_draws)
        # In a flaky suite, a case that failed once in ten draws is more likely flaky too than reliable and unlucky.
        is_steady = self._passes.sum() >= _STEADY_SUITE * self._draws.sum()
        self._reliable = self._passes >= (_RELIABLE if is_steady else 1) * self._draws
        self._min_draws, self._rate = min_draws, false_block_rate
        self._model = EvidenceModel(self._passes, self._draws, max_misfit=np.log(_IMPLAUSIBLE / false_block_rate))
        self._planner = Planner(self._model, _SCREENING_THRIFT if screening else 1)

    @cached_property
    def thin(self) -> bool:
        """Whether the baseline has too few draws to vouch for a single case."""
        return bool(np.median(self._draws) < _THIN_BELOW)

    def first_draws(self) -> Counts:
        """The draws of each case in round 1."""
        draws: Counts = np.maximum(self._planner.first_draws, self._min_draws)
        if self._screening:
            draws = np.maximum(draws, _SCREENING_DRAWS * self._reliable)
        return draws

    def most_draws(self) -> int:
        """The most that the rounds after the first can ask for, over all cases."""
        return (ROUNDS - 1) * (self._planner.most_a_round + self._screening * _FOLLOW_UP_DRAWS * len(self._draws))

    def look(self, passes: ArrayLike, draws: ArrayLike, round: int) -> Look:
        """Decide on the cumulative counts after a round, from 1 to ROUNDS. The first settled look is final."""
        return self._look(*_counts(passes, draws), round, WEIGHTS, _THRESHOLD, screening=self._screening)

    def decide_fixed(self, passes: ArrayLike, draws: ArrayLike) -> Look:
        """Decide once, on recorded traces or a fixed number of draws."""
        passes, draws = _counts(passes, draws)
        passes_short = np.maximum(passes_to_match(draws, self._passes, self._draws) - passes, 0).sum(-1)
        threshold = np.where((draws.mean(-1) < 2) | (passes_short < 2), _ONE_DRAW_THRESHOLD, _ONE_LOOK_THRESHOLD)
        # A thin baseline or a single draw cannot show that one case fell, so that alternative gets no extra weight.
        weights = WEIGHTS if self.thin or draws.mean() < 2 else ONE_LOOK_WEIGHTS
        if self.thin:
            net_loss = _log_e_value_of_net_loss(passes, draws, self._passes, self._draws)
            return self._look(passes, draws, ROUNDS, weights, threshold, proven=net_loss >= -np.log(self._rate))
        return self._look(passes, draws, ROUNDS, weights, threshold)

    def can_block(self, failing: ArrayLike, draws: ArrayLike | None) -> bool:
        """Whether it blocks if the marked cases fail every draw and the others do as in the baseline.

        `draws` are the fixed draws of each case, or None for adaptive ones.
        """

        def passes(draws: ArrayLike) -> Counts:
            return np.where(failing, 0, passes_to_match(draws, self._passes, self._draws))

        if draws is not None:
            return bool(self.decide_fixed(passes(draws), draws).blocked)
        made = self.first_draws()
        for round in range(1, ROUNDS + 1):
            look = self.look(passes(made), made, round)
            if look.settled:
                break
            made = made + look.next_draws
        return bool(look.blocked)

    def draws_needed(self, failing: ArrayLike = True) -> int | None:
        """The fewest fixed draws a case with which `can_block` holds, or None if no number will do."""
        return next((draws for draws in range(1, _MOST_DRAWS_NEEDED + 1) if self.can_block(failing, draws)), None)

    def blind_spot(self, passes: ArrayLike, draws: ArrayLike, among: ArrayLike = True) -> BlindSpot:
        """The smallest drops in the marked cases that one run rules out, by being ten times likelier without them."""
        model, (passes, draws) = self._model, _counts(passes, draws)
        if not (cases := np.logical_and(among, self._passes > 0)).any():
            return BlindSpot(0.0, 0.0)
        shape = (len(model.sizes), draws.max() + 1, draws.max() + 1)
        keys = np.ravel_multi_index((model.group, passes, draws), shape)[cases]
        states, sizes = np.unique(keys, return_counts=True)
        group, passes, draws = np.unravel_index(states, shape)
        chances, posteriors = likelihood(passes, draws), model.posteriors[group]
        ratios = ((posteriors @ fall(1 - _DROPS) * chances).sum(-1) + TINY) / ((posteriors * chances).sum(-1) + TINY)
        reliable = model.rates[group] >= 0.9 * model.rates[group].max()
        one_case = np.average(ratios, axis=1, weights=sizes * reliable)
        return BlindSpot(_first_ruled_out(np.log(one_case)), _first_ruled_out(np.log(ratios) @ sizes))

    def _look(
        self,
        passes: Counts,
        draws: Counts,
        round: int,
        weights: Floats,
        threshold: ArrayLike,
        proven: ArrayLike = False,
        screening: bool = False,
    ) -> Look:
        shape = passes.shape
        passes, draws = passes.reshape(-1, shape[-1]), draws.reshape(-1, shape[-1])
        evidence = self._model.evidence(passes, draws, weights)
        threshold = np.ravel(threshold) * (_THIN_BASELINE_FACTOR if self.thin else 1)
        blocked = (evidence.log_e_value >= np.log1p(threshold / self._rate)) | np.ravel(proven)
        fell = blocked[:, None] & (passes < passes_to_match(draws, self._passes, self._draws))
        more = self._planner.next_draws(evidence, round)
        if round < ROUNDS:
            # Among flaky cases one draw shows so little that a run in which nothing passed could look not worth more.
            nothing_passed = ~passes.any(-1, keepdims=True) & ~more.any(-1, keepdims=True)
            more += _DRAWS_IF_NOTHING_PASSED * nothing_passed * (self._passes > 0)
        suspected = np.zeros_like(blocked)
        if screening:
            own = evidence.case_e_values[..., _PARTIAL_FALL] * self._reliable
            enough = _CASE_SUSPECTED_FROM if round < ROUNDS else min(5 * np.sqrt(shape[-1]), _CASE_SUSPECTED_AT_LAST)
            suspected = (own >= enough).any(-1)
            followed = (own >= _FOLLOWED_FROM) & (passes < draws)
            more = np.maximum(more, _FOLLOW_UP_DRAWS * followed * (round < ROUNDS))
            suspected |= ~more.any(-1) & (evidence.log_e_value >= np.log(_SUSPECTED_FROM * threshold / self._rate))
        more *= ~(blocked | suspected)[:, None]
        return Look(
            blocked=blocked.reshape(shape[:-1]),
            suspected=suspected.reshape(shape[:-1]),
            settled=(more == 0).all(-1).reshape(shape[:-1]),
            blame=_most_likely_fallen(evidence, fell).reshape(shape),
            next_draws=more.reshape(shape),
        )


def _counts(passes: ArrayLike, draws: ArrayLike) -> tuple[Counts, Counts]:
    """Very many draws are scaled down: the tables grow with them, and the grid of rates can tell no more."""
    passes, draws = np.broadcast_arrays(passes, draws)
    scale = _MOST_DRAWS_COUNTED / np.maximum(draws, _MOST_DRAWS_COUNTED)
    return np.rint(passes * scale).astype(np.int64), np.rint(draws * scale).astype(np.int64)


def _log_e_value_of_net_loss(passes: Counts, draws: Counts, baseline_passes: Counts, baseline_draws: Counts) -> Floats:
    """How surely the run has fewer than its share of both sides' passes: Bennett's bound on a Mantel-Haenszel sum.

    Against a thin baseline an unchanged agent loses many cases by chance, and gains as many. The e-value ignores gains,
    so it cannot see that these are missing. This can, and it needs no prior.
    """
    total = draws + baseline_draws
    pooled = (passes + baseline_passes) / total
    shortfall = (draws * pooled - passes).sum(-1, keepdims=True)
    variance = (pooled * (1 - pooled) * draws * baseline_draws / np.maximum(total - 1, 1)).sum(-1, keepdims=True)
    tilts = np.array([0.25, 0.5, 1])
    log_e_value: Floats = (tilts * shortfall - (np.expm1(tilts) - tilts) * variance).max(-1)
    return log_e_value


def _most_likely_fallen(evidence: Evidence, fell: Flags) -> Flags:
    """Of the cases that fell, the one most likely to have regressed and those about as likely."""
    fall_probability = np.einsum("rcb,rcb->rc", evidence.fall_probability, evidence.case_e_values > 1) * fell
    blame: Flags = fell & (fall_probability >= _BLAMED_FROM * fall_probability.max(-1, keepdims=True))
    return blame


def _first_ruled_out(log_ratios: Floats) -> float:
    """The drop from which on all are ruled out, or 1 if not even the largest is."""
    still_open = np.flatnonzero(log_ratios > np.log(_RULED_OUT))
    return float(_DROPS[min(still_open.max(initial=-1) + 1, len(_DROPS) - 1)])
