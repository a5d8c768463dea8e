"""What blocks a run, worked out from its totals alone.

`assess` takes the totals of one real run or of thousands of simulated ones, so the gate and the simulator agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evalkit.policy.means import MeanCheck, ThresholdTest, check_mean
from evalkit.policy.reference import Reference
from evalkit.policy.rules import Rules, changed_judges
from evalkit.policy.score_table import Totals, totals_of
from evalkit.records.base import TOLERANCE
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.policy import USAGE, Policy
from evalkit.stats.estimates import Counts, Flags, Floats, pass_k
from evalkit.stats.ratchet import ROUNDS, Look, Ratchet


class Block(NamedTuple):
    """A rule that can block: the code of its finding, and its evaluator if it is a rule on a mean."""

    code: str
    evaluator: str = ""


@dataclass(frozen=True)
class Assessment:
    """What blocks each run, and which draws it should make next.

    Attributes:
        blocks: Whether each rule blocks. While draws are due, a miss that they could undo does not.
        violated: The cases that broke a hard rule.
        failed_new: The cases that have no baseline entry and failed a draw.
        ratchet: What the ratchet found.
        means: The check of each mean that can block.
        next_draws: The further draws of each case, which are all zero once the run is settled.
    """

    blocks: dict[Block, Flags]
    violated: Flags
    failed_new: Flags
    ratchet: Look
    means: dict[str, MeanCheck]
    next_draws: Counts

    @property
    def blocked(self) -> Flags:
        blocked: Flags = np.any(list(self.blocks.values()), axis=0)
        return blocked


def assess(reference: Reference, totals: Totals, round: int | None) -> Assessment:
    """Apply every rule. `round` is the last round of adaptive draws, or None if their number was fixed beforehand."""
    violated = totals.violations > 0
    failed_new = (
        ~reference.has_entry & reference.rules.live & (totals.fails > 0) & ~_left_to_hard_rules(reference, totals)
    )
    ratchet = _look(reference, totals, round)
    means = {name: check_mean(reference, name, totals.sums[name]) for name in reference.blocking_means}
    blocks = {
        Block("hard_rule_broken"): np.asarray(violated.any(-1)),
        Block("new_case_failed"): np.asarray(failed_new.any(-1)),
        Block("regression"): ratchet.blocked,
    }
    cases_block = np.any(list(blocks.values()), axis=0)

    next_draws = np.zeros_like(totals.draws)
    if round is not None and round < ROUNDS:
        # A new case's failure settles nothing if the control may lift it.
        settled = cases_block
        if reference.has_control:
            settled = blocks[Block("hard_rule_broken")] | ratchet.blocked
        next_draws = ratchet.next_draws
        for name, check in means.items():
            settled = settled | (check.clearly_missed & ~check.near_miss)
            wanted = check.wants_draws[..., None] * reference.rules.uses[name] * draws_for_a_mean(round)
            next_draws = np.maximum(next_draws, wanted)
        next_draws = next_draws * ~settled[..., None] * reference.rules.live

    for name, check in means.items():
        for code, comparison in comparisons(name, check).items():
            undecided = comparison.close & next_draws.any(-1)
            # Failed draws that block as cases need no second reason from a judge's mean.
            blocks[Block(code, name)] = comparison.missed & ~undecided & ~(comparison.by_failures & cases_block)
    blocks |= _hidden_by_added_cases(reference, totals, ratchet, means)
    return Assessment(blocks, violated, failed_new, ratchet, means, next_draws)


def comparisons(evaluator: str, check: MeanCheck) -> dict[str, ThresholdTest]:
    """The two halves of a check, by the code of the finding for a miss."""
    return {"ceiling_missed" if evaluator in USAGE else "floor_missed": check.bound, "delta_missed": check.delta}


def draws_for_a_mean(round: int) -> int:
    """The draws that each of an evaluator's cases gets after this round while its mean is close to a threshold."""
    return round + 1


def lowered_cases(new: Baseline, old: Baseline, cases: Sequence[Case], policy: Policy) -> list[str]:
    """The cases to blame if the ratchet would block `new` against `old`. A changed judge's scores are not compared."""
    left_out = changed_judges(new.judge, old.judge)
    rules = Rules(cases, policy, left_out)
    in_both = Reference(rules, new).has_entry & Reference(rules, old).has_entry
    rules = Rules([case for case, compared in zip(cases, in_both, strict=True) if compared], policy, left_out)
    reference = Reference(rules, old)
    blame = _look(reference, totals_of(Reference(rules, new).table, rules, reference.marks, []), None).blame
    return [case_id for case_id, blamed in zip(rules.ids, blame, strict=True) if blamed]


def _look(reference: Reference, totals: Totals, round: int | None) -> Look:
    """The suite's ratchet, with every unknown draw counted as a pass."""
    if reference.ratchet is None:
        return strict_look(reference, totals, reference.compared)
    cases, baseline = reference.compared, reference.totals

    def look(ratchet: Ratchet, passes: Counts, before: Counts) -> Look:
        counts = passes[..., cases], totals.draws[..., cases]
        found = ratchet.decide_fixed(*counts) if round is None else ratchet.look(*counts, round)
        blame, next_draws = np.zeros(totals.draws.shape, dtype=bool), np.zeros_like(totals.draws)
        blame[..., cases], next_draws[..., cases] = found.blame, found.next_draws
        fell = passes * baseline.known < before * totals.draws
        return replace(found, blame=blame & fell, next_draws=next_draws)

    first = look(reference.ratchet, totals.held_at_best, baseline.held)
    if reference.ratchet_of_passes is None:
        return first
    second = look(reference.ratchet_of_passes, totals.passes_at_best, baseline.passes)
    blocked, suspected = first.blocked | second.blocked, first.suspected | second.suspected
    next_draws = np.maximum(first.next_draws, second.next_draws) * ~(blocked | suspected)[..., None]
    return Look(blocked, suspected, np.asarray(~next_draws.any(-1)), first.blame | second.blame, next_draws)


def strict_look(reference: Reference, totals: Totals, cases: Flags) -> Look:
    """The strict ratchet on the marked cases."""
    _, now, before = green_chances(reference, totals)
    blocked = (now * cases).sum(-1) < (before * cases).sum(-1) - TOLERANCE
    blame = blocked[..., None] & cases & (now < before - TOLERANCE)
    return Look(blocked, np.zeros_like(blocked), np.ones_like(blocked), blame, np.zeros_like(totals.draws))


def green_chances(reference: Reference, totals: Totals) -> tuple[Flags, Floats, Floats]:
    """The cases under the strict ratchet, and each one's chance of passing every draw, here and on main.

    Ten draws all pass less often than three do, so both sides are restated at the smaller number.
    """
    held = reference.compared & ~_left_to_hard_rules(reference, totals)
    k = np.minimum(totals.draws, reference.totals.known)
    now, before = (
        pass_k(totals.passes_at_best, totals.draws, k),
        pass_k(reference.totals.passes, reference.totals.known, k),
    )
    return held, now * held, before * held


def _left_to_hard_rules(reference: Reference, totals: Totals) -> Flags:
    """The cases that the strict ratchet and the rule for new cases skip.

    On a case whose checks are all hard, a failed draw is a violation, which blocks anyway, or else a crash.
    Crashes are tolerated there in up to half of the draws.
    """
    return reference.rules.wholly_hard & ((totals.violations > 0) | (2 * totals.fails <= totals.draws))


def _hidden_by_added_cases(
    reference: Reference, totals: Totals, ratchet: Look, means: dict[str, MeanCheck]
) -> dict[Block, Flags]:
    """The rules that the existing cases miss on their own. Easy new cases cannot prop up the evidence ratchet."""
    existing = ~reference.added
    if existing.all() or not existing.any():
        return {}
    blocks = {}
    if reference.ratchet is None:
        blocks[Block("added_cases_hide_drop")] = strict_look(reference, totals, existing).blocked & ~ratchet.blocked
    for name, check in means.items():
        # The draws were planned for the whole suite, so a miss that more of them could undo does not count.
        alone = check_mean(reference, name, totals.sums[name].of_cases(existing))
        blocks[Block("added_cases_hide_drop", name)] = alone.clearly_missed & ~check.missed
    return blocks
