"""Pooling adds main's recent runs to what a baseline knows of each case. The result is what `--history` holds a run to.

A case's draws are pooled back to where it last changed on main. A clear gain or loss thus replaces its baseline entry,
and anything less only makes that entry more exact. A loss is followed only while main is still down, and only where no
control can run: with one, a case is held to the best that main has done, and main is asked before any block.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from math import lgamma
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from evalkit.policy.rules import Rules, misses
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import CHECKS
from evalkit.records.verdict import Verdict
from evalkit.records.wording import counted, listed
from evalkit.stats.estimates import Counts, Flags, Floats, ratio
from evalkit.trends.history import CaseEntry, Entry

HISTORY_CODES = ("history_unreadable", "history_unused", "history_pooled", "gained_on_main", "lost_on_main")
MOST_RUNS = 40
MOST_DRAWS = 30  # Draws of different days vary more than their number suggests, so more would claim too much.
FEWEST_DRAWS = 5  # for a case that has no baseline entry

# The prior odds that a case changed just before a run. They are higher if that run's gate was the first to blame the
# case, since it drew further to make sure, and if it was the first not to, since a loss is often soon made good.
_CHANGE_ODDS, _BLAMED_ODDS, _CLEARED_ODDS = 0.01, 1.0, 0.05
# How unlikely the latest passes of a failing case must be by chance, to show that main has made good a loss, and to be
# held as a fix. With a control it costs only draws to believe one early.
_RECOVERED_BELOW, _FIXED_BELOW = 0.07, 0.25
_DIFFERENT_FROM = 3.0  # the Bayes factor from which the baseline no longer describes a case that has changed
_SCORE_PRIOR_MEAN, _SCORE_PRIOR_SD = 0.75, 0.3
_LEAST_SCORE_SD = 0.05


class _Row(NamedTuple):
    """What the baseline, or one run, has of each case."""

    entries: list[BaselineEntry | None]
    blamed: list[bool]


class _Held(NamedTuple):
    """The draws that a case is held to, and whether they stand in place of its baseline entry."""

    entry: BaselineEntry
    has_moved: bool


def pooled(
    baseline: Baseline | None, history: Sequence[Entry], run: Run, policy: Policy, *, has_control: bool = False
) -> tuple[Baseline | None, list[Finding]]:
    """The baseline with main's later runs pooled in, and findings that say for which cases.

    Args:
        baseline: The suite's baseline, if it has one.
        history: Runs on main, the oldest first.
        run: The run to be held to the result. Only its cases and its judge are read.
        policy: The rules, which say what a pass is.
        has_control: Whether main will be asked before the run is blocked.
    """
    known = baseline or Baseline(cases={})
    judge = known.judge or run.info.judge
    judges = (run.info.judge.fingerprints if run.info.judge else {}) | (judge.fingerprints if judge else {})
    own = [known.cases.get(case.id) for case in run.cases]
    own = [
        old if old and old.fingerprint == run.fingerprint(case) else None
        for case, old in zip(run.cases, own, strict=True)
    ]
    rows = [_Row(own, [False] * len(own))]
    later = [entry for entry in history if entry.started >= known.recorded and entry.status != "error"][-MOST_RUNS:]
    rows += [_row(entry, run, judges) for entry in later]

    rules = Rules(run.cases, policy)
    series = _Series(rows, rules)
    # A main that lost most of its passes is down or broken, which may not become the standard.
    if (is_down := series.lost_most_passes() & [False, *(entry.status == "blocked" for entry in later)]).any():
        rows = list(compress(rows, ~is_down))
        series = _Series(rows, rules)
    starts = series.last_changes([row.blamed for row in rows])
    entries, gained, lost = {}, list[str](), list[str]()
    for index, case in enumerate(run.cases):
        column = [row.entries[index] for row in rows]
        if not any(column[1:]) or not (own[index] or series.draws[:, index].sum() >= FEWEST_DRAWS):
            continue
        if held := _held_to(column, series, index, starts[:, index], has_control=has_control):
            entries[case.id] = held.entry
            if held.has_moved and (old := own[index]):
                (lost if held.entry.merit < old.merit else gained).append(case.id)
    if not entries:
        message = "The history has too little on these cases that is newer than the baseline, so it changed nothing."
        return baseline, [Finding(code="history_unused", level="note", message=message)]

    findings = _findings(sum(any(row.entries) for row in rows[1:]), list(entries), gained, lost)
    return replace(known, judge=judge, cases=known.cases | entries), list(findings)


def _held_to(
    column: list[BaselineEntry | None], series: "_Series", case: int, starts: Counts, *, has_control: bool
) -> _Held | None:
    """What one case is held to, given its entry in each row. With none, any failure of it is put to the control."""
    own, stretches, end = column[0], [], len(column)

    def joined(rows: range, *, has_moved: bool) -> _Held:
        recent = [entry for row in rows if row and (entry := column[row])]
        return _Held(_joined(own, recent, replaces=has_moved), has_moved)

    while any(column[1:end]):
        rows = range(starts[end - 1], end)
        stretches.append(joined(rows, has_moved=series.differs_from_baseline(case, rows)))
        end = rows.start
    latest, candidates = stretches[0], [*stretches, *([_Held(own, False)] if own else [])]
    streak, chance = series.latest_passes(case, starts[-1])
    if has_control and chance < _FIXED_BELOW:
        candidates.append(joined(streak, has_moved=True))
    best = max(candidates, key=lambda held: (held.entry.merit, len(held.entry.checks)))
    if has_control:
        return best if own or best.entry.merit > 0.5 else None
    has_recovered = chance < _RECOVERED_BELOW and starts[-1] < streak.start
    return best if has_recovered else latest


def with_losses(verdict: Verdict) -> Verdict:
    """The verdict with the cases that main has lost among those `failing_on_main`, if they failed here unblamed."""
    lost = {case_id for finding in verdict.findings if finding.code == "lost_on_main" for case_id in finding.case_ids}
    excused = (case for case in verdict.cases if case.passes < case.draws and case.change != "regressed")
    failing = [*verdict.failing_on_main, *(case.case_id for case in excused if case.case_id in lost)]
    return replace(verdict, failing_on_main=list(dict.fromkeys(failing)))


def _row(entry: Entry, run: Run, judges: dict[str, str]) -> _Row:
    """The run's draws of the very same cases, with the very same judges and simulated user."""
    trusted = {name for name, mark in entry.judges.items() if judges.get(name, mark) == mark} - entry.drifted
    row = _Row([], [])
    for case in run.cases:
        found = entry.cases.get(case.id)
        is_alike = trusted.issuperset(case.judge_names) and (not case.user or entry.user == run.info.user)
        if found and found.fingerprint == run.fingerprint(case) and is_alike:
            row.entries.append(found.first_round or _from_means(found, case))
            # A line with no `first_round` does not say whom its gate blamed either.
            row.blamed.append(found.regressed if found.first_round else entry.status == "blocked" and not found.passes)
        else:
            row.entries.append(None)
            row.blamed.append(False)
    return row


def _from_means(found: CaseEntry, case: Case) -> BaselineEntry:
    """Draws with the passes and the mean scores of a line that has only those."""
    means = {name: found.scores[name] for name in case.judge_names if name in found.scores}
    passes = min(found.passes, found.draws)
    judged = max(passes, round(found.scores.get(CHECKS, 0) * found.draws)) if means else passes
    judges: dict[str, list[float | None]] = {}
    for name, mean in means.items():
        scores = [mean] * judged
        if 0 < passes < judged and name == min(means, key=means.__getitem__):
            high = min(mean * judged / passes, 1.0)
            scores = [high] * passes + [(mean * judged - high * passes) / (judged - passes)] * (judged - passes)
        judges[name] = [*(max(score, 0.0) for score in scores), *[None] * (found.draws - judged)]
    return BaselineEntry(
        fingerprint=found.fingerprint, checks=[1 if draw < judged else 0 for draw in range(found.draws)], judges=judges
    )


def _joined(own: BaselineEntry | None, recent: list[BaselineEntry], *, replaces: bool) -> BaselineEntry:
    """The latest draws as one entry. Cost and latency stay those of the baseline."""
    parts = [own, *recent] if own and not replaces else recent
    most = max(MOST_DRAWS, len(own.checks) if own else 0)

    def column(lists: list[list[float | None]]) -> list[float | None]:
        padded = (_sized(values, len(part.checks)) for values, part in zip(lists, parts, strict=True))
        return [value for values in padded for value in values][-most:]

    checks = [check for part in parts for check in part.checks][-most:]
    names = dict.fromkeys(name for part in parts for name in part.judges)
    return BaselineEntry(
        fingerprint=recent[0].fingerprint,
        checks=checks,
        judges={name: column([part.judges.get(name, []) for part in parts]) for name in names},
        cost_usd=_sized(own.cost_usd, len(checks)) if own else column([part.cost_usd for part in parts]),
        latency_s=_sized(own.latency_s, len(checks)) if own else column([part.latency_s for part in parts]),
    )


def _sized(values: list[float | None], size: int) -> list[float | None]:
    return values[:size] + [None] * (size - len(values))


class _Series:
    """The rows as sums, by [row, case], in which to look for changes.

    Passes are binomial under Jeffreys' prior. Each judge's scores of the draws that passed are normal.
    """

    def __init__(self, rows: list[_Row], rules: Rules) -> None:
        shape = (len(rows), len(rules.cases))
        parts = [(cell, entry) for cell, entry in enumerate(e for row in rows for e in row.entries) if entry]
        cells = np.repeat([cell for cell, _ in parts], [len(entry.checks) for _, entry in parts]).astype(np.int64)
        passed = np.array([check for _, entry in parts for check in entry.checks], bool)
        scores = {
            name: np.array([v for _, e in parts for v in _sized(e.judges.get(name, []), len(e.checks))], float)
            for name in rules.judges
        }
        for name in scores.keys() & rules.pass_thresholds.keys():
            passed &= ~misses(name, scores[name], rules.pass_thresholds[name])

        def total(chosen: Flags, values: Floats | None = None) -> Floats:
            weights = None if values is None else values[chosen]
            return np.bincount(cells[chosen], weights, shape[0] * shape[1]).reshape(shape).astype(np.float64)

        self.draws = total(np.ones_like(passed))
        sums, variances = [self.draws, total(passed)], []
        for values in scores.values():
            scored = passed & ~np.isnan(values)
            count, summed = total(scored), total(scored, values)
            within = (total(scored, values**2) - ratio(summed**2, count)).sum(0)
            variances.append(np.maximum(ratio(within, np.maximum(count - 1, 0).sum(0)), _LEAST_SCORE_SD**2))
            sums += [count, summed]
        self._sums = np.array(sums)  # by [kind, row, case]
        self._variances = np.reshape(variances, (-1, 1, shape[1]))
        halves = range(2 * int(self.draws.sum(0).max(initial=0)) + 2)
        self._log_gammas = np.array([lgamma((half + 1) / 2) for half in halves])

    def lost_most_passes(self) -> Flags:
        """The rows with under half of the passes that the baseline would have had."""
        draws, passes = self._sums[:2] * (self.draws[0] > 0)
        lost: Flags = 2 * passes.sum(1) < draws @ ratio(passes[0], draws[0])
        return lost

    def last_changes(self, blamed: list[list[bool]]) -> Counts:
        """By [row, case], the row since which the case had been as it was then: the median over all sets of changes."""
        turn = np.diff(np.array(blamed, int), axis=0, prepend=0)
        odds = np.select([turn > 0, turn < 0], [_BLAMED_ODDS, _CLEARED_ODDS], _CHANGE_ODDS)
        log_odds = np.where(self.draws > 0, np.log(odds), -np.inf)
        log_odds[self.draws.cumsum(0) == self.draws] = -np.inf  # Nothing can change before its first draw.
        before = np.zeros_like(log_odds)  # the log weight of a stretch starting at each row
        starts = np.zeros(before.shape, np.int64)
        for end in range(1, len(before) + 1):
            stretches = self._sums[:, :end][:, ::-1].cumsum(1)[:, ::-1]
            starting = before[:end] + self._log_likelihood(stretches)
            evidence = np.logaddexp.reduce(starting, axis=0)
            starts[end - 1] = (np.exp(starting - evidence).cumsum(0) >= 0.5).argmax(0)
            if end < len(before):
                before[end] = evidence + log_odds[end]
        return starts

    def differs_from_baseline(self, case: int, rows: range) -> bool:
        if not rows.start:
            return False
        old, new = self._sums[:, 0, case], self._sums[:, rows, case].sum(1)
        logs = self._log_likelihood(np.stack([old, new, old + new], 1)[..., None], [case])[:, 0]
        return bool(logs[0] + logs[1] - logs[2] > np.log(_DIFFERENT_FROM))

    def latest_passes(self, case: int, start: int) -> tuple[range, float]:
        """The rows since the case last failed, and the chance of their passes if it has been failing since `start`."""
        draws, passes = self._sums[:2, :, case]
        since = int(np.flatnonzero(passes < draws).max(initial=0)) + 1
        # If the passes are a stretch of their own, they are weighed against the run that failed.
        drawn, passed = (each[min(start, since - 1) : since].sum() for each in (draws, passes))
        more = np.arange(draws[since:].sum())
        chance = np.prod((passed + 0.5 + more) / (drawn + 1 + more)) if 2 * passed <= drawn > 0 else 1
        return range(since, len(draws)), float(chance)

    def _log_likelihood(self, sums: Floats, cases: list[int] | slice = slice(None)) -> Floats:
        """That of draws with these sums having one pass rate and one mean a judge, less what no split can change."""
        variances = self._variances[..., cases]
        draws, passes = (2 * sums[:2]).astype(np.int64)
        gammas = self._log_gammas
        of_passes = gammas[passes] + gammas[draws - passes] - gammas[draws + 1] - 2 * gammas[0]
        counts, excess = sums[2::2], sums[3::2] - _SCORE_PRIOR_MEAN * sums[2::2]
        narrowing = 1 + counts * _SCORE_PRIOR_SD**2 / variances
        of_scores = (excess * _SCORE_PRIOR_SD / variances) ** 2 / narrowing - np.log(narrowing)
        log_likelihood: Floats = of_passes + of_scores.sum(0) / 2
        return log_likelihood


def _findings(runs: int, ids: list[str], gained: list[str], lost: list[str]) -> Iterator[Finding]:
    message = f"The baseline of {counted(len(ids), 'case')} was pooled with {counted(runs, 'later run')} of main."
    yield Finding(code="history_pooled", level="note", message=message, case_ids=ids)
    if gained:
        message = f"Main has lately done better than its baseline on {listed(gained)}, and this run was held to that."
        yield Finding(code="gained_on_main", level="note", message=message, case_ids=gained)
    if lost:
        yield Finding(
            code="lost_on_main",
            level="warning",
            message=f"Main has lately done worse than its baseline on {listed(lost)}, so this run was held to less.",
            remedy="Fix main. A gate without --history, such as the nightly one, still holds it to the baseline.",
            case_ids=lost,
        )
