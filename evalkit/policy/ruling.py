"""The decision itself, on totals alone. The gate calls it for one run, and the error rates for thousands at once."""

from dataclasses import dataclass

import numpy as np

from evalkit.policy.limits import Standing, standing
from evalkit.policy.sheet import Tally
from evalkit.policy.terms import Terms
from evalkit.records.base import TOLERANCE
from evalkit.stats.evidence import ROUNDS, Counts, Flags, Floats, Look
from evalkit.stats.pass_k import pass_k


@dataclass(frozen=True)
class Ruling:
    """What blocks if the run ends here, and the draws to make first if it need not. All zero means settled."""

    violated: Flags
    failed_new: Flags
    ratchet: Look
    standings: dict[str, Standing]
    next_draws: Counts

    @property
    def blocks(self) -> dict[str, Flags]:
        """Whether each part of the policy blocks."""
        parts = {
            "hard rules": np.asarray(self.violated.any(-1)),
            "new cases": np.asarray(self.failed_new.any(-1)),
            "ratchet": self.ratchet.blocked,
        }
        return parts | {name: standing.missed for name, standing in self.standings.items()}


def rule_on(terms: Terms, tally: Tally, round: int | None) -> Ruling:
    """`round` is the last round of adaptive draws, or None when the number of draws was fixed beforehand."""
    violated = tally.violations > 0
    failed_new = ~terms.has_entry & (tally.fails > 0) & ~_left_to_hard_rules(terms, tally)
    ratchet = look(terms, tally, round)
    standings = {name: standing(terms, name, tally.sums[name]) for name in terms.blocking_means}
    if round is None or round >= ROUNDS:
        return Ruling(violated, failed_new, ratchet, standings, np.zeros_like(tally.draws))

    settled = violated.any(-1) | failed_new.any(-1) | ratchet.blocked
    wanted = ratchet.next_draws
    for name, mean in standings.items():
        settled |= mean.clearly_missed & ~mean.near_miss
        wanted = np.maximum(wanted, mean.wants_draws[..., None] * terms.rules.uses[name] * draws_for_a_mean(round))
    return Ruling(violated, failed_new, ratchet, standings, wanted * ~settled[..., None])


def draws_for_a_mean(round: int) -> int:
    """The draws that each of an evaluator's cases gets after this round while its mean is close to a line."""
    return round + 1


def look(terms: Terms, tally: Tally, round: int | None) -> Look:
    """The suite's ratchet, with every unknown draw counted as a pass."""
    blame, next_draws = np.zeros(tally.draws.shape, dtype=bool), np.zeros_like(tally.draws)
    if terms.ratchet is None:
        _, now, before = green_chances(terms, tally)
        blocked = now.sum(-1) < before.sum(-1) - TOLERANCE
        return Look(blocked, np.ones_like(blocked), blocked[..., None] & (now < before - TOLERANCE), next_draws)
    passes, draws = tally.passes_at_best[..., terms.has_entry], tally.draws[..., terms.has_entry]
    found = terms.ratchet.decide_fixed(passes, draws) if round is None else terms.ratchet.look(passes, draws, round)
    blame[..., terms.has_entry], next_draws[..., terms.has_entry] = found.blame, found.next_draws
    fell = tally.passes_at_best * terms.main.known < terms.main.passes * tally.draws
    return Look(found.blocked, found.settled, blame & fell, next_draws)


def green_chances(terms: Terms, tally: Tally) -> tuple[Flags, Floats, Floats]:
    """The cases under the strict ratchet, and each one's chance of passing every draw, here and on main.

    Ten draws all pass less often than three do, so both sides are restated at the smaller number.
    """
    held = terms.has_entry & ~_left_to_hard_rules(terms, tally)
    k = np.minimum(tally.draws, terms.main.known)
    now, before = pass_k(tally.passes_at_best, tally.draws, k), pass_k(terms.main.passes, terms.main.known, k)
    return held, now * held, before * held


def _left_to_hard_rules(terms: Terms, tally: Tally) -> Flags:
    """Where every check is hard, only a crash fails a draw without blocking. It is let off unless most draws crash."""
    return terms.rules.wholly_hard & ((tally.violations > 0) | (2 * tally.fails <= tally.draws))
