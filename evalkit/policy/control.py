"""The control: before a change is blamed, main is drawn beside it, and only what the change did blocks.

Like `assess`, `review` takes one real run or thousands of simulated ones. docs/appendix/method.md explains the method.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evalkit.policy.decision import Assessment, Block, comparisons, draws_for_a_mean
from evalkit.policy.means import CLEAR_ERRORS, check_mean, means_of
from evalkit.policy.reference import Reference
from evalkit.policy.rules import CAREFUL_DRAWS
from evalkit.policy.score_table import Totals
from evalkit.records.base import TOLERANCE
from evalkit.stats.comparison import Difference, Tally, compare, fall_in_one, log_fall_in_all
from evalkit.stats.estimates import Counts, Flags, Floats, ratio

CONTROL_ROUNDS = 5

# For each round, the draws that each side gets of a case in doubt, and of the whole suite if all of it is in doubt.
_DRAWS_OF_A_CASE = (6, 6, 8, 12, 16)
_DRAWS_OF_THE_SUITE = (36, 48, 72, 108, 144)
# A fall stays in doubt until the draws are this much less likely with it than without it.
_CASE_CLEARED = 0.15
_SUITE_CLEARED = 0.04
# The shares of every case's passes that a broad fall may take. The small one is looked for only from these log odds.
_LARGE_FALL, _SMALL_FALL, _SMALL_FALL_FROM = 0.15, 0.06, 2
_DRAWS_TO_NEVER_PASS = 15
_UNFIT_ERROR_RATE = 0.001

_LIFTABLE = ("regression", "new_case_failed", "delta_missed")


@dataclass(frozen=True)
class Review:
    """What blocks each run once main has been asked, and what to ask it next.

    Attributes:
        assessment: The run's assessment with the control's say. Its `next_draws` are for both sides.
        lifted: Whether a block was lifted.
        kept: Whether the ratchet's block stands on the baseline alone.
        failing_on_main: The cases that fail on main too, which they did not in the baseline.
        never_passed: The new cases that passed no draw.
        crashing: The cases that crash where main answers.
        main_crashed: Whether main's failures are mostly crashes or outages, so that it lifts nothing.
        main_unfit: Whether main fails cases that the change passes, so that it lifts nothing.
        main_collapsed: Whether main has lost most of the baseline's passes, so that nothing can be compared.
    """

    assessment: Assessment
    lifted: Flags
    kept: Flags
    failing_on_main: Flags
    never_passed: Flags
    crashing: Flags
    main_crashed: Flags
    main_unfit: Flags
    main_collapsed: Flags


def wants_control(reference: Reference, alone: Assessment, totals: Totals) -> Flags:
    """Whether main has a say in a run that has made all of its own draws."""
    rules, new = reference.rules, ~reference.has_entry & reference.rules.live
    # A new case that passes every draw cannot be worse than on main, but its scores and its cost can.
    unmeasured = (new & rules.judged).any() or bool(_deltas_with_no_baseline(reference))
    wanted: Flags = alone.blocked | alone.ratchet.suspected | _silent(totals).any(-1) | unmeasured
    return wanted


def may_be_lifted(blocks: dict[Block, Flags]) -> Flags:
    """Whether a rule blocks that compares with main. The others are absolute."""
    found: Flags = np.any([flags for block, flags in blocks.items() if block.code in _LIFTABLE], axis=0)
    return found


def review(reference: Reference, alone: Assessment, totals: Totals, main: Totals, beside: Totals, round: int) -> Review:
    """Hold the change to main as it is now.

    Args:
        reference: The rules and the baseline.
        alone: What blocked before main was asked.
        totals: The draws behind that.
        main: The control's draws.
        beside: The draws of the change that were made beside them.
        round: How many rounds of those there have been, from 0 to CONTROL_ROUNDS.
    """
    sides, rate = Sides(reference, totals, main, beside), reference.policy.false_block_rate
    violated = alone.violated | (beside.violations > 0)
    blocks = alone.blocks | {Block("hard_rule_broken"): np.asarray(violated.any(-1))}
    absolute = np.any([flags for block, flags in blocks.items() if block.code not in _LIFTABLE], axis=0)
    would_block = may_be_lifted(blocks)

    worse, crashes = sides.difference.is_worse(rate), sides.crash_difference.is_worse(rate / 4)
    main_crashed, main_unfit = sides.main_crashed(round) & would_block, sides.main_unfit & would_block
    lifts_nothing = main_crashed | main_unfit | (round == 0)
    stands = lifts_nothing | absolute
    never_passed = reference.must_pass & (totals.passes_at_best + beside.passes_at_best == 0) & ~violated
    failing_on_main = sides.failing_on_main & ~(main_crashed | main_unfit)[..., None]

    # The strict ratchet allows for no noise, so only a failure on main excuses a case.
    unexcused = stands[..., None] | ((reference.policy.ratchet == "strict") & (main.fails == 0))
    blamed_alone = alone.ratchet.blame & unexcused & ~failing_on_main
    kept = blamed_alone.any(-1) | (alone.ratchet.blocked & lifts_nothing)
    blame = blamed_alone | (sides.difference.blame & worse[..., None])
    failed_new = alone.failed_new & lifts_nothing[..., None]
    blocks[Block("regression")] = kept | worse
    blocks[Block("new_case_failed")] = np.asarray(failed_new.any(-1))
    blocks[Block("crashes_where_main_answers")] = crashes & ~worse

    wanted = sides.next_draws(would_block, min(round, CONTROL_ROUNDS - 1))
    unmeasured = _deltas_with_no_baseline(reference)
    for name in reference.blocking_means:
        key = Block("delta_missed", name)
        if (in_doubt := blocks[key] | (name in unmeasured)).any():
            compared, missed, unsure = _delta_on_main(reference, name, main, beside)
            unsure = in_doubt & (unsure | (round == 0)) & (round < CONTROL_ROUNDS)
            wanted = np.maximum(wanted, unsure[..., None] * reference.rules.uses[name] * draws_for_a_mean(round + 1))
            blocks[key] = np.where(stands | ~compared, blocks[key], in_doubt & missed & ~unsure)

    wanted = np.maximum(wanted, (never_passed & (totals.draws + beside.draws < _DRAWS_TO_NEVER_PASS)) * 6)
    if round:
        settled = np.any(list(blocks.values()), axis=0) | (round >= CONTROL_ROUNDS)
    else:
        # An absolute rule is not argued with, so main is drawn just once, to say how it does.
        behind = violated | alone.ratchet.blame | _under_missed_bounds(reference, alone)
        wanted = np.where(
            absolute[..., None], behind * CAREFUL_DRAWS, np.maximum(wanted, alone.ratchet.blame * CAREFUL_DRAWS)
        )
        settled = np.zeros_like(absolute)
    wanted = wanted * reference.rules.live * ~settled[..., None]
    never_passed &= ~failed_new & ~blame & ~wanted.any(-1, keepdims=True)
    blocks[Block("new_case_never_passes")] = np.asarray(never_passed.any(-1))

    ratchet = replace(alone.ratchet, blocked=kept | worse, blame=blame)
    assessment = Assessment(blocks, violated, failed_new, ratchet, alone.means, wanted)
    lifted = would_block & ~assessment.blocked
    crashing = sides.crash_difference.blame & blocks[Block("crashes_where_main_answers")][..., None]
    return Review(
        assessment=assessment,
        lifted=lifted,
        kept=kept & ~worse,
        failing_on_main=failing_on_main & ~blame & ~crashing & ~never_passed,
        never_passed=never_passed,
        crashing=crashing,
        main_crashed=main_crashed,
        main_unfit=main_unfit,
        main_collapsed=lifted & sides.main_collapsed,
    )


def most_control_draws(reference: Reference) -> int:
    """The most draws that the control can ask of each side."""
    return int(reference.rules.live.sum()) * sum(_DRAWS_OF_A_CASE)


class Sides:
    """The counts of main and of the change, and what they show. A draw with a low score counts as a failure."""

    def __init__(self, reference: Reference, totals: Totals, main: Totals, beside: Totals) -> None:
        self._reference, self._totals, self._main, self._beside = reference, totals, main, beside
        self._baseline = Tally(reference.totals.held, reference.totals.known)
        self._expected = np.where(reference.has_entry, self._baseline.rates, 1.0) * reference.rules.live
        self._reliable = self._expected >= 0.9
        # Missing evidence never blocks: the change's counts as a pass, and main's is left out.
        self._first = Tally(totals.held_at_best, totals.draws)
        self._on_main, self._here = Tally(main.held, main.known), Tally(beside.held_at_best, beside.draws)
        self._all_here = Tally(self._first.passes + self._here.passes, totals.draws + beside.draws)

    @cached_property
    def difference(self) -> Difference:
        """The draws that led to the doubt were picked for looking bad, so they only say where to look."""
        nothing = Tally(*np.zeros((2, 1), np.int64))
        suspicion = fall_in_one(nothing, self._first, self._baseline) * self._reference.rules.live
        return compare(self._on_main, self._here, suspicion=suspicion, reliable=self._reliable)

    @cached_property
    def crash_difference(self) -> Difference:
        main, beside = self._main, self._beside
        if not beside.crashes.any():
            return Difference(np.zeros(beside.draws.shape[:-1]), beside.crashes > 0)
        answered = (
            Tally(main.draws - self._unanswered, main.draws),
            Tally(beside.draws - beside.crashes, beside.draws),
        )
        return compare(*answered, suspicion=ratio(self._totals.crashes, self._totals.draws) + 0.001)

    def main_crashed(self, round: int) -> Flags:
        """Whether crashes and outages make up most of what main lost, in one case or in all."""
        main, held = self._main, self._reference.has_entry & (self._expected >= 0.5)
        silent, failed = self._unanswered * held, (main.draws - main.held) * held
        in_one_case = ((silent >= CAREFUL_DRAWS) & (2 * silent > main.draws)).any(-1)
        in_all = (silent.sum(-1) >= CAREFUL_DRAWS) & (2 * silent.sum(-1) > failed.sum(-1))
        # A new case may need what only the change has. Main is sound if it answers the others.
        others_asked = (main.draws * held).any(-1) | ~held.any() | (round >= CONTROL_ROUNDS)
        never = (self._unanswered == main.draws).all(-1) & others_asked & (round > 0)
        crashed: Flags = in_one_case | in_all | never
        return crashed

    @cached_property
    def main_unfit(self) -> Flags:
        held = self._reference.has_entry & (self._expected >= 0.5)
        return compare(self._here.of_cases(held), self._on_main.of_cases(held)).is_worse(_UNFIT_ERROR_RATE)

    @property
    def main_collapsed(self) -> Flags:
        """A case that main was not asked about is one on which the change did well, so main is taken to as well."""
        before = self._baseline.rates
        now = np.where(self._on_main.draws > 0, np.minimum(self._on_main.rates, before), before)
        collapsed: Flags = 2 * now.sum(-1) < before.sum()
        return collapsed

    @property
    def failing_on_main(self) -> Flags:
        main = self._on_main
        fell = (main.fails - self._main.crashes >= 2) & (main.rates <= self._expected - 0.3)
        failing: Flags = (fell & (self._all_here.rates <= self._expected - 0.2)) | (
            (self._main.violations > 0) & (self._totals.violations > 0)
        )
        return failing

    def next_draws(self, would_block: Flags, round: int) -> Counts:
        """The draws that each side needs to settle every doubt about single cases, the whole suite and main itself."""
        step, main, here = _DRAWS_OF_A_CASE[round], self._on_main, self._all_here
        doubt = fall_in_one(main, here, self._baseline)
        wanted = np.where(doubt > 2, step, step // 2) * (doubt > _CASE_CLEARED) * (here.fails > 0)

        crashes = self._totals.crashes + self._beside.crashes
        crashing = ratio(crashes, here.draws) > ratio(self._unanswered, self._main.draws) + 0.4
        only_main_fails = (main.draws > 0) & (here.rates - main.rates > 0.6) & self._reference.has_entry
        unscored = (self._main.draws == 0) & ~self._reference.has_entry & self._reference.rules.judged
        wanted = np.maximum(wanted, step * (crashing | (only_main_fails & self._reliable & would_block[..., None])))
        wanted = np.maximum(wanted, CAREFUL_DRAWS * unscored)

        # A block is lifted only after a look across the suite, which also shows whether main is sound.
        share, odds = self._broad_fall
        if round:
            odds = np.where(would_block, np.maximum(odds, np.log(_SUITE_CLEARED) + 1), odds)
        odds = odds + log_fall_in_all(main, self._here, share[..., None])
        is_due = odds > np.log(_SUITE_CLEARED) if round else (odds >= 0) | ~wanted.any(-1)
        draws: Counts = np.maximum(wanted, is_due[..., None] * self._across_the_suite(round, share))
        return draws

    @property
    def _unanswered(self) -> Counts:
        counts: Counts = np.minimum(self._main.crashes + self._main.unknown, self._main.draws)
        return counts

    @cached_property
    def _broad_fall(self) -> tuple[Floats, Floats]:
        """The share of every case's passes that the change's own draws suggest it lost, and the log odds of that.

        The worst case is left out, and the odds are at most even, since main may have fallen too.
        """
        rates, first = np.clip(self._expected, 0.01, 0.985), self._first

        def log_odds(share: float) -> Floats:
            logs = first.passes * np.log1p(-share) + first.fails * np.log1p(share * rates / (1 - rates))
            odds: Floats = logs.sum(-1) - logs.max(-1).clip(0)
            return odds

        large, small = log_odds(_LARGE_FALL), log_odds(_SMALL_FALL)
        is_small = (small > np.maximum(large, _SMALL_FALL_FROM)) & self._reference.has_entry.any()
        return np.where(is_small, _SMALL_FALL, _LARGE_FALL), np.minimum(np.where(is_small, small, large), 0)

    def _across_the_suite(self, round: int, share: Floats) -> Counts:
        """The round's draws, shared out in favour of the cases that have most to lose. A small fall takes more."""
        weights, total = self._expected**2, _DRAWS_OF_THE_SUITE[round] * _LARGE_FALL / share
        ends = np.multiply.outer(total, np.append(0, weights.cumsum())) / max(weights.sum(), TOLERANCE)
        draws: Counts = np.minimum(np.diff(np.floor(ends + 0.5)), _DRAWS_OF_A_CASE[round]).astype(np.int64)
        return draws


def _delta_on_main(reference: Reference, name: str, main: Totals, beside: Totals) -> tuple[Flags, Flags, Flags]:
    """Whether an evaluator's means can be compared, whether they miss its delta, and whether more draws could tell."""
    on_main, cases = reference.against(main), reference.rules.uses[name] & reference.rules.live
    delta, means = check_mean(on_main, name, beside.sums[name]).delta, means_of(on_main, name, beside.sums[name])
    noise = CLEAR_ERRORS * np.hypot(means.paired.error, means.baseline.error)
    compared = ((main.draws > 0) | ~cases).all(-1) & means.paired_cases.any(-1)
    return np.asarray(compared), delta.missed, delta.close | (np.abs(delta.gap) < noise - TOLERANCE)


def _silent(totals: Totals) -> Flags:
    """The cases that never answered where that is missing evidence, as it is unless main answers."""
    silent: Flags = (totals.crashes == totals.draws) & (totals.unknown > 0)
    return silent


def _deltas_with_no_baseline(reference: Reference) -> list[str]:
    with_delta = (name for name in reference.blocking_means if reference.policy.rule(name).delta is not None)
    return [name for name in with_delta if not (reference.rules.uses[name] & reference.has_entry).any()]


def _under_missed_bounds(reference: Reference, alone: Assessment) -> Flags:
    """The cases behind a missed floor or ceiling."""
    cases = np.zeros_like(alone.violated)
    for name, check in alone.means.items():
        bound, _ = comparisons(name, check)
        cases |= alone.blocks[Block(bound, name)][..., None] & reference.rules.uses[name]
    return cases
