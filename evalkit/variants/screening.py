"""The search of `evalkit mutate`: which rules each case needs, found by noisy group testing.

Rules are deleted in groups. A pass speaks for every rule of its group, and a failure narrows the next group. Belief
propagation keeps the odds that a case needs a rule, but the odds only propose: a rule is caught once the case does
worse with that rule alone deleted than with the whole file.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from math import comb, log
from typing import Literal, NamedTuple

import numpy as np

from evalkit.stats.estimates import Flags, Floats

Deleted = frozenset[int]  # rules, by their index
Outcome = Literal["caught", "missed", "unclear"]

INTACT: Deleted = frozenset()

FIRST_DRAWS = 3
_MOST_FIRST_DRAWS = 12
_MOST_DRAWS_ALONE = 20
_MOST_DRAWS_LOST = 6
# A case that gives mixed results is looked at again and again, so chance has more openings.
_SIGNIFICANT, _SIGNIFICANT_IF_MIXED = 0.03, 0.008
_CLEARED = log(30)  # the likelihood ratio against a case needing a rule
_SUSPECTED, _SURE = log(1 / 2), log(100)  # the odds at which a rule is deleted alone, and at which it may be caught
_RULES_A_CASE = 2  # how many a case needs, by the prior
_HARMLESS = 0.6  # the chance that a group holds nothing that the case needs
_WORTH_JOINING = 0.95  # of what a case would learn from a group of its own
_SWEEPS = 3
# Beta priors of a pass rate, with all that the case needs and without.
_GOOD, _BAD = np.array([7, 0.7]), np.array([0.8, 3.8])


class CaseTally(NamedTuple):
    """The draws of a case that gave evidence. A variant that does not start counts as crashing."""

    passes: int = 0
    fails: int = 0
    crashes: int = 0

    @property
    def out_of(self) -> tuple[int, int]:
        return self.passes, sum(self)

    def plus(self, other: "CaseTally") -> "CaseTally":
        return CaseTally(*(a + b for a, b in zip(self, other, strict=True)))


# Draws some cases so many times each, with these rules deleted.
Drawer = Callable[[Deleted, Mapping[str, int]], Awaitable[Mapping[str, CaseTally]]]


def default_draws(rules: int, cases: int) -> int:
    """A third of what three draws of each case for each rule would take. A small search needs a larger share."""
    return max(rules, 40) * max(cases, 20)


def is_worse(changed: CaseTally, intact: CaseTally) -> bool:
    """Whether more draws fail, by Fisher's exact test. The changed agent's crashes are no evidence."""
    draws, total = changed.passes + changed.fails, changed.passes + changed.fails + sum(intact)
    passes = changed.passes + intact.passes
    ways = sum(comb(passes, count) * comb(total - passes, draws - count) for count in range(changed.passes + 1))
    is_mixed = changed.passes > 0 or intact.passes < sum(intact)
    return ways <= (_SIGNIFICANT_IF_MIXED if is_mixed else _SIGNIFICANT) * comb(total, draws)


class CaseEvidence:
    """What one case has shown.

    Attributes:
        seen: How it did with each group deleted.
        needs: The rules without which it fails.
        crashes_without: The rules without which the agent does not run.
        lost: How many of its draws in a row gave no evidence.
        log_ratios: For each rule, the log of the likelihood ratio that the case needs it.
    """

    def __init__(self, rules: int) -> None:
        self.seen: dict[Deleted, CaseTally] = {INTACT: CaseTally()}
        self.needs: set[int] = set()
        self.crashes_without: set[int] = set()
        self.lost = 0
        self.log_ratios: Floats = np.zeros(rules)
        self._groups: Floats = np.zeros((1, rules))
        self._messages: Floats = np.zeros((1, rules))

    @property
    def is_failing(self) -> bool:
        """Whether it fails so often with the whole file that a deletion could not show."""
        intact = self.seen[INTACT]
        return sum(intact) >= FIRST_DRAWS and 2 * intact.passes < sum(intact)

    def alone(self, rule: int) -> CaseTally:
        return self.seen.get(frozenset([rule]), CaseTally())

    def add(self, deleted: Deleted, tally: CaseTally, prior: Floats) -> None:
        if deleted not in self.seen:
            self._groups = np.vstack([self._groups, [rule in deleted for rule in range(len(prior))]])
            self._messages = np.vstack([self._messages, np.zeros(len(prior))])
        self.seen[deleted] = self.seen.get(deleted, CaseTally()).plus(tally)
        self._propagate(prior)
        for rule in np.flatnonzero(prior + self.log_ratios >= _SURE).tolist():
            alone = self.alone(rule)
            if is_worse(alone, self.seen[INTACT]):
                self.needs.add(rule)
            elif alone.crashes > alone.fails and is_worse(CaseTally(alone.passes, alone.crashes), self.seen[INTACT]):
                self.crashes_without.add(rule)

    def _propagate(self, prior: Floats) -> None:
        """Each group tells each of its rules what it makes of it, given what the other groups say of the rest."""
        counts = np.array([(each.passes, each.fails + each.crashes) for each in self.seen.values()], dtype=float)
        prior = prior.copy()
        prior[[*self.needs, *self.crashes_without]] = 10
        if_harmful = _log_beta_binomial(counts, _BAD)
        for _ in range(_SWEEPS):
            spared = -np.logaddexp(0, prior + self._messages.sum(0) - self._messages) * self._groups
            all_spared = spared.sum(1, keepdims=True)
            # The case's own pass rate is learnt from the other groups, as far as they seem harmless.
            harmless = np.exp(-self._groups @ np.logaddexp(0, prior + self._messages.sum(0)))[:, None] * counts
            ratio = np.exp(_log_beta_binomial(counts, _GOOD + harmless.sum(0) - harmless) - if_harmful)[:, None]
            rest_spared = np.exp(np.minimum(all_spared - spared, 0))
            messages = -np.log(rest_spared * ratio + (1 - rest_spared)) * self._groups
            self._messages += 0.7 * (messages - self._messages)
        self.log_ratios = self._messages.sum(0)


class Screening:
    """A search among the rules of one file. It is deterministic, so a resumed run asks for the same draws."""

    def __init__(self, rules: int, cases: Sequence[str], draw: Drawer, max_draws: int) -> None:
        self.cases = {case: CaseEvidence(rules) for case in cases}
        self.is_out_of_draws = False
        self._rules, self._draw, self._draws_left = rules, draw, max_draws
        self._rng = np.random.default_rng(0)

    @property
    def usable(self) -> dict[str, CaseEvidence]:
        return {case: each for case, each in self.cases.items() if not each.is_failing}

    def catching(self, rule: int) -> list[str]:
        return [case for case, each in self.cases.items() if rule in each.needs]

    def in_doubt(self, rule: int) -> list[str]:
        """The cases that have not been shown to do without the rule."""
        return [
            case
            for case, each in self.usable.items()
            if each.log_ratios[rule] > -_CLEARED or rule in each.crashes_without
        ]

    def outcome(self, rule: int) -> Outcome:
        if self.catching(rule):
            return "caught"
        return "unclear" if self.in_doubt(rule) or not self.usable else "missed"

    async def run(self) -> None:
        counts = dict.fromkeys(self.cases, FIRST_DRAWS)
        while counts and await self._take(INTACT, counts):
            counts = {case: 2 for case, each in self.cases.items() if _needs_more_first_draws(each)}
        while not self.is_out_of_draws and (step := self._next()):
            await self._take(*step)

    async def _take(self, deleted: Deleted, counts: Mapping[str, int]) -> bool:
        self._draws_left -= sum(counts.values())
        self.is_out_of_draws = self._draws_left < 0
        if self.is_out_of_draws:
            return False
        tallies, prior = await self._draw(deleted, counts), self._prior()
        for case, count in counts.items():
            each, tally = self.cases[case], tallies.get(case, CaseTally())
            each.lost = 0 if any(tally) else each.lost + count
            if any(tally):
                each.add(deleted, tally, prior)
        return True

    def _prior(self) -> Floats:
        """The log odds that a case needs each rule: higher for those that other cases need."""
        found = [rule for each in self.cases.values() for rule in (*each.needs, *each.crashes_without)]
        shares = np.bincount(np.array(found, dtype=int), minlength=self._rules) / (len(self.cases) + 4)
        chances = np.minimum(_RULES_A_CASE / (self._rules + 3) + shares, 0.5)
        odds: Floats = np.log(chances / (1 - chances))
        return odds

    def _next(self) -> tuple[Deleted, dict[str, int]] | None:
        """Every rule is decided before draws go to finding further cases for those that are caught."""
        cases = {case: each for case, each in self.usable.items() if each.lost < _MOST_DRAWS_LOST}
        if not cases:
            return None
        ratios = np.array([each.log_ratios for each in cases.values()])
        odds, is_open, is_caught = ratios + self._prior(), ratios > -_CLEARED, np.zeros(self._rules, dtype=bool)
        for row, each in enumerate(cases.values()):
            known = [*each.needs, *each.crashes_without]
            spent = [min(key) for key, seen in each.seen.items() if len(key) == 1 and sum(seen) >= _MOST_DRAWS_ALONE]
            odds[row, known], is_open[row, known + spent], is_caught[list(each.needs)] = 10, False, True
        if (is_open & ~is_caught).any():
            is_open &= ~is_caught
        if not is_open.any():
            return None
        suspicion = np.where(is_open, odds, -np.inf)
        if suspicion.max() >= _SUSPECTED:
            row, rule = divmod(int(suspicion.argmax()), self._rules)
            return _confirmation(*list(cases.items())[row], rule)
        group, joins = self._best_group(odds, is_open)
        return frozenset(np.flatnonzero(group).tolist()), {case: 1 for case, j in zip(cases, joins, strict=True) if j}

    def _best_group(self, odds: Floats, is_open: Flags) -> tuple[Flags, Flags]:
        """Each case proposes a group whose outcome is in doubt. The one that serves most cases is drawn.

        A group is at most half the file, in a new mix each time. So the prompt stays a prompt, and an exception is also
        tried without the rule that it is an exception to.
        """
        risks = np.logaddexp(0, odds)
        order = np.argsort(np.where(is_open, self._rng.random(self._rules) - odds, np.inf), axis=1, kind="stable")
        sorted_risks = np.take_along_axis(risks, order, 1)
        fits = sorted_risks.cumsum(1) - sorted_risks / 2 <= -log(_HARMLESS)
        fits[:, (self._rules + 1) // 2 :] = False
        groups = np.zeros_like(is_open)
        np.put_along_axis(groups, order, fits, 1)
        groups &= is_open
        harmless = np.exp(-(risks * is_open) @ groups.T)
        values = np.sqrt(harmless * (1 - harmless)) * np.exp(-(risks * ~is_open) @ groups.T)
        joins = (values > 0) & (values >= _WORTH_JOINING * values.diagonal()[:, None])
        best = int(joins.sum(0).argmax())
        return groups[best], joins[:, best]


def _needs_more_first_draws(case: CaseEvidence) -> bool:
    passes, draws = case.seen[INTACT].passes, sum(case.seen[INTACT])
    is_plain = draws >= FIRST_DRAWS and (2 * passes - draws >= 3 or 2 * passes - draws <= -5)
    return not is_plain and draws < _MOST_FIRST_DRAWS and case.lost < _MOST_DRAWS_LOST


def _confirmation(name: str, case: CaseEvidence, rule: int) -> tuple[Deleted, dict[str, int]]:
    """The side of the contrast that has fewer draws."""
    alone = sum(case.alone(rule))
    if alone > sum(case.seen[INTACT]):
        return INTACT, {name: 1}
    return frozenset([rule]), {name: 2}


def _log_beta_binomial(counts: Floats, prior: Floats) -> Floats:
    """The log of the chance of each row's passes and fails, in the order that they came."""
    steps = np.arange(int(counts.sum(1).max()))
    rising = np.log(prior[..., None] + steps) * (steps < counts[..., None])
    total = np.log(prior.sum(-1)[..., None] + steps) * (steps < counts.sum(1)[:, None])
    chance: Floats = rising.sum((1, 2)) - total.sum(1)
    return chance
