"""The search of `evalkit blame`: which hunks of a change make a case fail, when any one draw may mislead.

Each case has a posterior over causes, and the next draws are of the partial change that splits it most evenly. The
posterior only proposes. A hunk is named once two partial changes that differ in it alone behave differently.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

from evalkit.stats.estimates import Counts, Flags, Floats

Applied = frozenset[int]  # the hunks that a partial change keeps, by their index

MAX_DRAWS = 600
_MOST_DRAWS_OF_A_CASE = 160
_MOST_STEPS_THAT_DO_NOT_RUN = 40
_MOST_DRAWS_TO_REPRODUCE = 30
_STEP = 2
_SWEEPS = 3

_SURE, _NEARLY_SURE, _SUSPECTED = 0.99, 0.93, 0.15
_WORTH_CONFIRMING = 0.6
_CONFIRMED = 15  # the likelihood ratio of a contrast
_DISMISSED = 0.2  # the likelihood ratio of any cause against none
_PATIENCE_IF_NAMED = 2.5  # The gate had evidence of its own, so its cases are given up more slowly.

# The prior odds of a new cause against none, for a case that the gate named and for another. A cause that one case
# has shown is likelier for the next.
_ODDS_IF_NAMED, _ODDS_OTHERWISE, _TIMES_LIKELIER_IF_SHOWN = 0.3, 0.03, 20
# A cause's number of hunks, whether they break only together, its prior, and how many of the likeliest hunks it is
# sought among.
_KINDS = ((1, True, 0.8, None), (2, True, 0.11, 100), (2, False, 0.07, 100), (3, True, 0.01, 12), (3, False, 0.01, 12))
_LIKELIEST_CAUSES = 400

# Priors of a pass rate: without the cause, with it, and where the change makes no difference.
_GOOD = {0.99: 0.4, 0.92: 0.3, 0.8: 0.15, 0.65: 0.1, 0.5: 0.05}
_BAD = {0.02: 0.4, 0.1: 0.25, 0.25: 0.17, 0.45: 0.12, 0.65: 0.06}
_EITHER = {0.02: 0.15, 0.15: 0.1, 0.3: 0.1, 0.5: 0.15, 0.7: 0.15, 0.85: 0.15, 0.98: 0.2}
_DIFFERENT = np.array([(g, b, _GOOD[g] * _BAD[b]) for g in _GOOD for b in _BAD if g - b > 0.24])
_ALIKE = np.array([(rate, rate, weight) for rate, weight in _EITHER.items()])


class Seen(NamedTuple):
    """What the draws of one partial change have shown."""

    passes: int = 0
    fails: int = 0


class Cause(NamedTuple):
    """Hunks that make a case fail: only `together`, or else each by itself."""

    hunks: tuple[int, ...]
    together: bool = True


class Contrast(NamedTuple):
    """Two partial changes that differ only in one hunk."""

    hunk: int
    kept: Applied
    undone: Applied


# Draws some cases of a partial change so many times each. It leaves out a case whose draws told nothing.
Drawer = Callable[[Applied, Mapping[str, int]], Awaitable[Mapping[str, Seen]]]


class _Posterior(NamedTuple):
    """How likely each cause is, given the draws so far.

    `hunks` has a row for each cause, padded by repeating a hunk. `chances` and `no_cause` sum to 1.
    """

    hunks: Counts
    together: Flags
    chances: Floats
    no_cause: float
    likelihood_ratio: float

    @property
    def best(self) -> Cause:
        return Cause(tuple(sorted(set(self.hunks[0].tolist()))), bool(self.together[0]))

    def of_hunks(self, count: int) -> Floats:
        """The chance that each hunk is part of the cause."""
        members = np.zeros((len(self.hunks), count))
        np.put_along_axis(members, self.hunks, 1, axis=1)
        return self.chances @ members


class Search:
    """A search among the hunks of one change. It is deterministic, so a resumed run asks for the same draws.

    Attributes:
        seen: For each case, what each partial change did.
        not_running: For each case, the partial changes that gave no score, or failed only for lack of other hunks.
        causes: The cause of each case that has been explained.
        suspects: For each case that regressed and was not explained, the hunks that could not be ruled out.
    """

    def __init__(self, hunks: int, draw: Drawer, max_draws: int = MAX_DRAWS) -> None:
        self.whole: Applied = frozenset(range(hunks))
        self.seen: dict[str, dict[Applied, Seen]] = defaultdict(dict)
        self.causes: dict[str, Cause] = {}
        self.suspects: dict[str, list[int]] = {}
        self.not_running: dict[str, set[Applied]] = defaultdict(set)
        self._count, self._draw, self._draws_left = hunks, draw, max_draws
        self._odds: dict[str, float] = {}
        self._spent: Counter[str] = Counter()
        self._rng = np.random.default_rng(0)

    @property
    def is_out_of_draws(self) -> bool:
        return self._draws_left <= 0

    async def run(self, regressed: Sequence[str], *groups: Sequence[str]) -> None:
        """Explain the `regressed` cases. While no case shows a regression, look for one in each group in turn."""
        self._odds = dict.fromkeys(regressed, _ODDS_IF_NAMED)
        await self._explain(list(regressed))
        for group in [*groups] * _SWEEPS:
            if self.causes or self.suspects or self.is_out_of_draws:
                return
            if fresh := [case for case in group if case not in self._odds and not self.not_running[case]]:
                self._draws_left += len(fresh)  # A large suite must not use the search's draws up before it starts.
                await self._take(self.whole, dict.fromkeys(fresh, 1))
                failed = [case for case in fresh if self.seen[case].get(self.whole, Seen()).fails]
                self._odds |= dict.fromkeys(failed, _ODDS_OTHERWISE)
                await self._explain(failed)

    def contrasts(self, case: str, cause: Cause) -> list[Contrast]:
        """For each hunk that can be undone alone, the contrast that is nearest to the whole change."""
        hunks, broken = frozenset(cause.hunks), self.not_running[case]
        tried = sorted(self.seen[case], key=len, reverse=True)
        found = []
        for hunk in cause.hunks:
            kept = frozenset(hunks if cause.together else [hunk])
            contexts = (context - hunks | kept for context in [self.whole, *tried])
            contrasts = (Contrast(hunk, context, context - {hunk}) for context in contexts)
            found += [each for each in contrasts if broken.isdisjoint([each.kept, each.undone])][:1]
        return found

    async def _explain(self, cases: list[str]) -> None:
        """One case leads until a cause is known, which the others then need only confirm."""
        posteriors = {case: self._posterior(case) for case in cases}
        while posteriors and not self.is_out_of_draws:
            steps: dict[Applied, dict[str, int]] = defaultdict(dict)
            moving = list(posteriors) if self.causes else [min(posteriors, key=lambda case: posteriors[case].no_cause)]
            for case in moving:
                if (applied := self._next(case, posteriors[case])) is None:
                    del posteriors[case]
                else:
                    steps[applied][case] = _STEP
            for applied, counts in steps.items():
                await self._take(applied, counts)
            posteriors |= {case: self._posterior(case) for case in posteriors if self.causes or case in moving}

    async def _take(self, applied: Applied, counts: dict[str, int]) -> None:
        if self.is_out_of_draws:
            return
        results = await self._draw(applied, counts)
        for case, count in counts.items():
            if new := results.get(case):
                old = self.seen[case].get(applied, Seen())
                self.seen[case][applied] = Seen(old.passes + new.passes, old.fails + new.fails)
            elif applied not in self.seen[case]:
                self.not_running[case].add(applied)
                continue
            self._spent[case] += count
            self._draws_left -= count
            self._set_aside_incomplete(case)

    def _set_aside_incomplete(self, case: str) -> None:
        """Half of a rename may fail with no error. What shows it is that the case passes with more of the change."""
        seen = self.seen[case]
        passing = [applied for applied, (passes, fails) in seen.items() if passes > fails]
        for part in [applied for applied, (passes, fails) in seen.items() if applied and fails > passes]:
            if any(part < more and _does_worse(seen, part, more) for more in passing):
                del seen[part]
                self.not_running[case].add(part)

    def _next(self, case: str, posterior: _Posterior) -> Applied | None:
        """The partial change to draw next, or None if the case is done with."""
        seen, broken, best = self.seen[case], self.not_running[case], posterior.best
        contrasts = self.contrasts(case, best)
        # A hunk may fail only for lack of one that both sides undo, so it must also fail with more of the change.
        sides = [(each.kept, each.undone) for each in contrasts]
        fuller = [
            (more, undone)
            for kept, undone in sides
            for other in sorted(self.whole - kept)
            for more in (kept | {other}, self.whole - {other})
        ]
        doubted = [pair for pair in sides + fuller if pair[0] not in broken and not _does_worse(seen, *pair)]
        # Where hunks need each other most partial changes fail, so one lucky step would point at any hunk.
        doubted += [(kept, undone) for kept, undone in sides if broken and sum(seen.get(undone, ())) <= _STEP]
        self.suspects.pop(case, None)
        chances = posterior.of_hunks(self._count)
        # If a guilty hunk cannot run without another, no draw can rule out that the other has a part in the cause.
        is_sure = chances[list(best.hunks)].min() >= _SURE and posterior.chances[0] >= (
            _NEARLY_SURE if broken else _SURE
        )
        if is_sure and len(contrasts) == len(best.hunks) and not doubted:
            self.causes[case] = best
            return None
        if posterior.no_cause < 1 - _SURE:
            self.suspects[case] = np.flatnonzero(chances >= _SUSPECTED).tolist()
        patience = _PATIENCE_IF_NAMED if self._odds[case] == _ODDS_IF_NAMED and not self.causes else 1
        is_dismissed = posterior.likelihood_ratio < _DISMISSED / patience**2
        is_elusive = posterior.no_cause > 0.5 and self._spent[case] >= _MOST_DRAWS_TO_REPRODUCE * patience
        is_spent = self._spent[case] >= _MOST_DRAWS_OF_A_CASE or len(broken) >= _MOST_STEPS_THAT_DO_NOT_RUN
        if is_dismissed or is_elusive or is_spent or broken & {self.whole, frozenset()}:
            return None

        def least_drawn(*choices: Applied) -> Applied:
            return min(choices, key=lambda applied: sum(seen.get(applied, ())))

        share = posterior.chances[0] / posterior.chances.sum()
        if contrasts and (
            (doubted and share >= _WORTH_CONFIRMING) or (share > _NEARLY_SURE and posterior.no_cause > 1 - _SURE)
        ):
            return least_drawn(*(side for pair in doubted or sides for side in pair))
        if posterior.no_cause > 0.3:
            return least_drawn(self.whole, frozenset())
        return self._most_telling(case, posterior)

    def _posterior(self, case: str) -> _Posterior:
        applied = self._as_rows(list(self.seen[case]))
        counts = np.array(list(self.seen[case].values())).reshape(-1, 2)
        total = counts.sum(0)
        none = _log_likelihood(total, np.zeros(2), _ALIKE)

        def log_ratios(hunks: Counts, together: Flags) -> Floats:
            with_cause = _has_cause(applied, hunks, together).T @ counts
            return _log_likelihood(total - with_cause, with_cause, _DIFFERENT) - none

        alone = _subsets(self._count, 1)
        likeliest = np.argsort(-log_ratios(alone, np.ones(self._count, dtype=bool)), kind="stable")
        kinds = [np.sort(likeliest[:among])[_subsets(len(likeliest[:among]), size)] for size, _, _, among in _KINDS]
        hunks, sizes = np.concatenate(kinds), [len(kind) for kind in kinds]
        together = np.repeat([is_together for _, is_together, _, _ in _KINDS], sizes)
        weights = np.repeat([prior / max(comb(self._count, size), 1) for size, _, prior, _ in _KINDS], sizes)
        is_new = np.ones(len(hunks), dtype=bool)
        for cause in set(self.causes.values()):
            is_new &= (hunks != (cause.hunks * 3)[:3]).any(1) | (together != cause.together)
        weights[~is_new] = _TIMES_LIKELIER_IF_SHOWN

        odds = weights * np.exp(np.clip(log_ratios(hunks, together), -600, 600))
        kept, whole = np.argsort(-odds, kind="stable")[:_LIKELIEST_CAUSES], 1 / self._odds[case] + odds.sum()
        # A cause that another case has shown may be refuted while a new one is still open.
        likelihood_ratio = max(odds.sum() / weights.sum(), odds[is_new].sum() / max(weights[is_new].sum(), 1e-9))
        return _Posterior(
            hunks[kept], together[kept], odds[kept] / whole, 1 / self._odds[case] / whole, likelihood_ratio
        )

    def _most_telling(self, case: str, posterior: _Posterior) -> Applied | None:
        candidates = list(dict.fromkeys(self._candidates(case, posterior)))
        rows = self._as_rows(candidates)
        split = _has_cause(rows, posterior.hunks, posterior.together) @ posterior.chances / posterior.chances.sum()
        is_tried = np.array([each in self.seen[case] for each in candidates])
        is_broken = np.array([each in self.not_running[case] for each in candidates])
        value = split * (1 - split) * np.where(is_tried, 1.05, self._chance_to_run(case, rows)) * ~is_broken
        return candidates[int(value.argmax())] if value.max() > 0.001 else None

    def _candidates(self, case: str, posterior: _Posterior) -> Iterator[Applied]:
        """Runs of hunks, in the order of the diff and of suspicion, and small steps from what is known to run."""
        suspected = np.argsort(-posterior.of_hunks(self._count), kind="stable").tolist()
        cuts = sorted({*np.linspace(1, self._count, 32, dtype=int).tolist(), *(2**power for power in range(10))})
        parts = [order[:cut] for order in (range(self._count), suspected) for cut in cuts]
        parts += [np.flatnonzero(self._rng.random(self._count) < 0.3).tolist() for _ in range(16)]
        for part in map(frozenset, parts):
            yield from (self.whole - part, part)
        for tried in self.seen[case]:
            yield tried
            yield from (tried ^ {hunk} for hunk in suspected[:8])
            yield from (tried ^ {*pair} for pair in combinations(suspected[:4], 2))

    def _chance_to_run(self, case: str, rows: Flags) -> Floats:
        """A partial change does not run when it keeps a hunk and undoes another that the first one needs."""
        chances = np.ones(len(rows))
        if self.not_running[case]:
            ran = self._as_rows(list(self.seen[case]))
            may_need = ran.T.astype(float) @ ~ran == 0
            for broken in self._as_rows(sorted(self.not_running[case], key=sorted)):
                if (needs := np.outer(broken, ~broken) * may_need * 1.0).any():
                    chances *= 1 - ((rows @ needs) * ~rows).sum(1) / needs.sum()
        return chances

    def _as_rows(self, changes: Sequence[Applied]) -> Flags:
        rows = np.zeros((len(changes), self._count), dtype=bool)
        for row, applied in zip(rows, changes, strict=True):
            row[list(applied)] = True
        return rows


@cache
def _subsets(count: int, size: int) -> Counts:
    """Every choice of so many hunks, as rows that are padded to three by repeating them."""
    return np.array([(chosen * 3)[:3] for chosen in combinations(range(count), size)], dtype=np.int64).reshape(-1, 3)


def _has_cause(changes: Flags, hunks: Counts, together: Flags) -> Flags:
    """Whether each partial change holds each cause."""
    first, second, third = (changes[:, column] for column in hunks.T)
    return np.where(together, first & second & third, first | second | third)


def _log_likelihood(without: Floats, with_cause: Floats, prior: Floats) -> Floats:
    """Of passes and fails on the last axis, averaged over a prior whose rows are two pass rates and a weight."""
    good, bad, weights = prior.T
    logs = without @ np.log([good, 1 - good]) + with_cause @ np.log([bad, 1 - bad]) + np.log(weights / weights.sum())
    top = logs.max(-1)
    total: Floats = top + np.log(np.exp(logs - top[..., None]).sum(-1))
    return total


def _does_worse(seen: Mapping[Applied, Seen], applied: Applied, other: Applied) -> bool:
    sides = np.array(seen.get(other, Seen())), np.array(seen.get(applied, Seen()))
    return bool(_log_likelihood(*sides, _DIFFERENT) - _log_likelihood(*sides, _ALIKE) >= np.log(_CONFIRMED))
