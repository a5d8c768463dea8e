"""The status of one real run, with a typed reason for everything that the user should know about it.

No sentence is written here. `explain` puts the reasons into words, and has no say in the status.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evalkit.policy.control import Review, may_be_lifted
from evalkit.policy.decision import Block, comparisons, strict_look
from evalkit.policy.means import (
    Means,
    ThresholdTest,
    cases_no_mean_covers,
    cases_that_worsened,
    check_mean,
    means_of,
    worse_beyond_noise,
)
from evalkit.policy.plan import ControlRounds, OwnRounds, draws_owed
from evalkit.policy.reference import Reference
from evalkit.policy.rules import changed_judges, misses, untrusted_judges
from evalkit.policy.score_table import RunScores, Totals, outcomes_of, violations
from evalkit.records.base import TOLERANCE
from evalkit.records.baseline import Baseline
from evalkit.records.policy import LATENCY, USAGE, Policy
from evalkit.records.run import Level, Run
from evalkit.records.score import CHECKS
from evalkit.records.verdict import Status, status_of
from evalkit.stats.estimates import Counts, Flags, Floats, ratio

_UNNOTICED_LATENCY_S = 0.1  # without a rule of the user's own, a smaller rise is the machine and not the agent


@dataclass(frozen=True)
class Reason:
    """One thing that the policy found.

    Attributes:
        code: What kind of thing it is. docs/reference/verdict.md lists the codes.
        level: The status that it calls for, or `warning` or `note`.
        evaluator: The evaluator that it is about, if any.
        cases: The cases that it is about, as indexes into the run's.
        rows: The draws that it is about, as indexes into the run's score table.
        comparison: The mean and threshold that it is about.
        draws_needed: The draws a case with which the ratchet could block, if any number would do.
    """

    code: str
    level: Level
    evaluator: str = ""
    cases: Sequence[int] = ()
    rows: Sequence[int] = ()
    comparison: ThresholdTest | None = None
    draws_needed: int | None = None


class Analysis:
    """A finished run compared with its baseline under one policy.

    Attributes:
        drawn: The run's draws and scores.
        outcomes: How each draw went.
        judged_again: The judges that were due a second score of every draw.
        table: The scores, where each of those judges has the mean of its two.
        totals: Passes, failures and missing draws for each case, and the sums of `table` in the run's own rounds.
        alone: What blocked before main was asked.
        assessment: What blocks.
        review: The control's say, if main was asked to the end.
        main, beside: The totals of the control's draws and of the change's draws beside them, if there are any.
        wanted_more: Whether the policy would have drawn again, had the run not ended.
    """

    def __init__(self, run: Run, baseline: Baseline | None, policy: Policy) -> None:
        self.run, self.policy = run, policy
        self.reference = reference = Reference.of_run(run, baseline, policy)
        self.rules = reference.rules
        self.drawn = drawn = RunScores(run, self.rules)
        drawn.add_absent(self._absent())
        self.outcomes = outcomes_of(drawn.table, self.rules)

        own = OwnRounds(reference, drawn)
        self.totals, self.table, self.marks = own.totals, own.table, reference.marks
        self.judged_again, self.wanted_more = own.judged_again, own.wanted_more
        self.alone = self.assessment = own.assessment
        self.review: Review | None = None
        self.main: Totals | None = None
        self.beside: Totals | None = None
        if run.control and (control := ControlRounds(reference, drawn, own)).count:
            self._ask_main(control)

    def _ask_main(self, control: ControlRounds) -> None:
        """Take in the control's rounds. Unless they were finished and settle every doubt, they lift nothing."""
        self.main, self.beside = control.totals()
        self.marks = control.marks
        self.totals = replace(self.totals, lows=self.drawn.totals(self.marks).lows).plus(self.beside)
        review = control.review(control.count)
        was_stopped = self.drawn.cut_short or self.run.no_control
        is_owed = was_stopped and any(side.any() for side in control.owed())
        # A control that is in doubt may still show a fall that nothing else blocks.
        may_decide = not self.run.no_control or (review.assessment.blocked and not may_be_lifted(self.alone.blocks))
        if control.is_wanted and may_decide and not (is_owed or review.assessment.next_draws.any()):
            self.review, self.assessment = review, review.assessment
            return
        violated = review.assessment.violated
        blocks = self.alone.blocks | {Block("hard_rule_broken"): np.asarray(violated.any())}
        self.assessment = replace(self.alone, blocks=blocks, violated=violated)
        self.wanted_more |= control.is_wanted and not (self.run.no_control or self.alone.blocked)

    @cached_property
    def means(self) -> dict[str, Means]:
        """The means of each evaluator that has something to report."""
        return {
            name: means_of(self.reference, name, sums)
            for name, sums in self.totals.sums.items()
            if self.rules.uses[name].any() and (name not in USAGE or name in self.policy.rules or sums.count.any())
        }

    @cached_property
    def passes_lost(self) -> Floats:
        """How many more draws of each case the baseline would have passed. A case with no entry should pass all."""
        baseline = self.reference.totals
        expected: Floats = np.where(self.reference.has_entry, ratio(baseline.passes, baseline.known), 1.0)
        return expected * self.totals.known - self.totals.passes

    @property
    def failing_on_main(self) -> Flags:
        return self.review.failing_on_main if self.review else np.zeros_like(self.reference.has_entry)

    @property
    def never_passing(self) -> Flags:
        """The cases that passed neither in the baseline nor here, and so guard nothing."""
        never: Flags = self.reference.compared & (self.reference.totals.passes + self.totals.passes_at_best == 0)
        return never

    @property
    def dipped(self) -> Flags:
        return self.reference.has_entry & (self.passes_lost > 0.5)

    def _absent(self) -> Counts:
        """Draws that should be there and are not. A case with none is owed as many as the others have."""
        made, live = self.drawn.made, self.rules.live
        absent: Counts = np.where((made == 0) & live, max(1, int(np.median(made[live] if live.any() else made))), 0)
        if self.drawn.cut_short and self.run.info.live:
            absent = np.maximum(absent, draws_owed(self.reference, self.drawn))
        return absent


@dataclass(frozen=True)
class Decision:
    """A status and the policy's reasons for it.

    `regressed` marks the cases that got worse and caused a block. `analysis` is None if there was nothing to analyse.
    """

    status: Status
    reasons: list[Reason]
    regressed: Flags
    analysis: Analysis | None


def decide_status(run: Run, baseline: Baseline | None, policy: Policy) -> Decision:
    """The one place where a run gets its status. Whatever stopped it from outside arrives in `run.findings`."""
    outside = [finding.level for finding in run.findings]
    reasons, regressed, analysis = list(_judges_left_out(run, baseline, policy)), np.zeros(len(run.cases), bool), None
    never_started = not run.draws and status_of(outside) in ("blocked", "error")
    if not never_started and not run.cases:
        reasons.append(Reason("no_cases", "error"))
    elif not never_started:
        analysis = Analysis(run, baseline, policy)
        reasons += _blocks(analysis)
        regressed = _regressed(analysis, reasons)
        reasons += [*_mean_warnings(analysis), *_missing_evidence(analysis), *_case_warnings(analysis, regressed)]
        reasons += [*_about_the_control(analysis), *_about_the_baseline(analysis)]
    status = status_of([*outside, *(reason.level for reason in reasons)])
    has_held = analysis and analysis.rules.live.any() and not any(each.code == "nothing_to_hold" for each in reasons)
    if status == "pass" and has_held:
        reasons.append(Reason("blind_spot", "note"))
    return Decision(status, reasons, regressed, analysis)


def known_errors(run: Run, baseline: Baseline | None, policy: Policy) -> list[Reason]:
    """The errors that are known before any call is paid for."""
    if not run.cases or not (run.info.live or run.draws):
        return []
    reference = Reference.of_run(run, baseline, policy)
    if run.info.live:
        draws, adaptive = reference.first_draws, reference.draws_adaptively
    else:
        drawn = RunScores(run, reference.rules)
        draws, adaptive = drawn.made, drawn.adaptive
    reasons = [*_too_few_draws(reference, np.maximum(draws, 1), adaptive), *_usage_not_in_baseline(reference)]
    return [reason for reason in reasons if reason.level == "error"]


def _blocks(analysis: Analysis) -> Iterator[Reason]:
    """One reason for each rule that blocks, with the cases behind it."""
    reference, assessment = analysis.reference, analysis.assessment
    for code, name in (block for block, blocks in assessment.blocks.items() if blocks):
        if code == "delta_missed" and analysis.review and not analysis.alone.blocks[Block(code, name)]:
            yield Reason("delta_missed", "blocked", name)
            continue
        if name and code != "added_cases_hide_drop":
            yield _missed_mean(analysis, "blocked", code, name, comparisons(name, assessment.means[name])[code])
            continue
        if code == "hard_rule_broken":
            cases = assessment.violated
        elif code == "new_case_failed":
            cases = assessment.failed_new & ~assessment.violated
        elif code == "regression":
            cases = assessment.ratchet.blame
        elif code == "new_case_never_passes" and analysis.review:
            cases = analysis.review.never_passed
        elif code == "crashes_where_main_answers" and analysis.review:
            cases = analysis.review.crashing
        elif name:
            cases = cases_that_worsened(reference, name, analysis.totals.sums[name].of_cases(~reference.added))
        else:
            cases = strict_look(reference, analysis.totals, ~reference.added).blame
        yield Reason(code, "blocked", name, _indexes(cases))


def _missed_mean(analysis: Analysis, level: Level, code: str, name: str, comparison: ThresholdTest) -> Reason:
    reference, sums = analysis.reference, analysis.totals.sums[name]
    cases = cases_that_worsened(reference, name, sums, failures_as_zero=bool(comparison.by_failures))
    if code != "delta_missed" and not comparison.by_failures:
        cases &= misses(name, sums.means, comparison.threshold)
    return Reason(code, level, name, _indexes(cases), comparison=comparison)


def _regressed(analysis: Analysis, reasons: list[Reason]) -> Flags:
    """The cases behind a block, except those that break a hard rule about as often as they did in the baseline."""
    now, before = analysis.totals, analysis.reference.totals
    pooled = ratio(now.violations + before.violations, now.draws + before.draws)
    rise = ratio(now.violations, now.draws) - ratio(before.violations, before.draws)
    more_often = worse_beyond_noise(rise, pooled * (1 - pooled) * (ratio(1, now.draws) + ratio(1, before.draws)))
    regressed: Flags = analysis.assessment.violated & ((before.violations == 0) | more_often)
    for reason in reasons:
        if reason.level == "blocked" and reason.code != "hard_rule_broken":
            regressed[list(reason.cases)] = True
    return regressed & ~analysis.failing_on_main


def _mean_warnings(analysis: Analysis) -> Iterator[Reason]:
    for name, means in analysis.means.items():
        rule, sums = analysis.policy.rule(name), analysis.totals.sums[name]
        by_default = name not in analysis.policy.rules
        if analysis.rules.bound(name) is None and rule.delta is None:
            continue
        if by_default and name == LATENCY and means.paired.mean - means.baseline.mean < _UNNOTICED_LATENCY_S:
            continue
        check = analysis.assessment.means.get(name) or check_mean(analysis.reference, name, sums)
        for code, comparison in comparisons(name, check).items():
            if analysis.assessment.blocks.get(Block(code, name)) or comparison.by_failures:
                continue
            if analysis.alone.blocks.get(Block(code, name)):
                continue  # The control lifted it.
            if comparison.missed and analysis.rules.warns_only(name):
                yield _missed_mean(analysis, "warning", code, name, comparison)
            elif comparison.gap > TOLERANCE and not by_default:
                within = "delta_within_noise" if code == "delta_missed" else "bound_within_noise"
                yield Reason(within, "warning", name, comparison=comparison)
        unpaired = sums.count.any() and not means.paired_cases.any() and not analysis.review
        if rule.delta is not None and name not in USAGE and unpaired:
            yield Reason("delta_not_applied", "warning", name)


def _missing_evidence(analysis: Analysis) -> Iterator[Reason]:
    drawn, rules = analysis.drawn, analysis.rules
    if not drawn.cut_short and (undrawn := _indexes((drawn.made == 0) & rules.live)):
        yield Reason("no_draws", "error", cases=undrawn)
    yield from _of_rows(analysis, "agent_unavailable", "error", drawn.unavailable)
    yield from _of_rows(analysis, "never_answered", "error", drawn.table.crashed & drawn.table.missing[CHECKS])

    missing = {name: rows[: len(drawn.draws)] & drawn.answered for name, rows in analysis.table.missing.items()}
    for name, rows in missing.items():
        level: Level = "warning" if name not in rules.pass_thresholds and rules.warns_only(name) else "error"
        if name in rules.judges:
            rows = rows & ~missing[CHECKS]
        if name in USAGE:
            yield from _of_rows(analysis, "usage_missing", level, rows & (name in analysis.policy.rules), name)
        elif not drawn.cut_short or drawn.first_error(name, _indexes(rows)):
            yield from _of_rows(analysis, "score_missing", level, rows, name)
    yield from _usage_not_in_baseline(analysis.reference)
    if not drawn.cut_short:
        yield from _too_few_draws(analysis.reference, analysis.totals.draws, drawn.adaptive)
        if analysis.wanted_more:
            yield Reason("wanted_more_draws", "warning")


def _usage_not_in_baseline(reference: Reference) -> Iterator[Reason]:
    for name in USAGE:
        has_delta = name in reference.policy.rules and reference.policy.rule(name).delta is not None
        if has_delta and reference.has_entry.any() and not reference.totals.sums[name].count.any():
            yield Reason("usage_not_in_baseline", "warning" if reference.rules.warns_only(name) else "error", name)


def _too_few_draws(reference: Reference, draws: Counts, adaptive: bool) -> Iterator[Reason]:
    """A ratchet that cannot block is an error, unless other rules cover the very cases that it should hold."""
    ratchet, entries = reference.ratchet, reference.compared
    if reference.has_entry.any() and not reference.totals.passes.any():
        yield Reason("nothing_to_hold", "warning")
    held = (reference.totals.passes > 0) & ~reference.rules.wholly_hard & entries
    if ratchet is None or not held.any() or ratchet.can_block(held[entries], None if adaptive else draws[entries]):
        return
    needed = None if adaptive else ratchet.draws_needed(held[entries])
    uncovered = cases_no_mean_covers(reference, held, draws)
    level: Level = "error" if uncovered.any() and (needed is not None or ratchet.thin) else "warning"
    yield Reason("too_few_draws", level, cases=_indexes(uncovered if uncovered.any() else held), draws_needed=needed)


def _judges_left_out(run: Run, baseline: Baseline | None, policy: Policy) -> Iterator[Reason]:
    if run.info.no_judges:
        unchecked = [index for index, case in enumerate(run.cases) if not (case.has_code_checks or case.forbids_tools)]
        yield Reason("no_judges", "warning", cases=unchecked)
    changed = changed_judges(run.info.judge, baseline.judge if baseline else None)
    for name in sorted(untrusted_judges(run, baseline)):
        level: Level = "warning" if policy.rule(name).on_miss == "warn" else "inconclusive"
        yield Reason("judge_changed" if name in changed else "judge_drifted", level, name)


def _case_warnings(analysis: Analysis, regressed: Flags) -> Iterator[Reason]:
    table, blamed = analysis.drawn.table, regressed | analysis.assessment.violated | analysis.failing_on_main
    if analysis.reference.totals.passes.any() and (never := _indexes(analysis.never_passing & ~blamed)):
        yield Reason("never_passes", "warning", cases=never)
    if dips := _indexes(analysis.dipped & ~blamed):
        yield Reason("case_dipped", "warning", cases=dips)
    for name, rows in analysis.drawn.hard_misses.items():
        cleared = ~np.isnan(table.values[name]) & ~violations(table, analysis.rules, name)
        overturned = cleared & np.isin(np.arange(len(cleared)), rows)
        yield from _of_rows(analysis, "hard_miss_overturned", "warning", overturned, name)
    crashes = table.crashed & analysis.outcomes.failed & ~(blamed | analysis.dipped)[table.case]
    yield from _of_rows(analysis, "draws_crashed", "warning", crashes)


def _about_the_control(analysis: Analysis) -> Iterator[Reason]:
    run, review = analysis.run, analysis.review
    if review is None:
        never_answered = (analysis.totals.crashes * analysis.totals.unknown).any()
        in_doubt = analysis.alone.blocked or analysis.alone.ratchet.suspected or never_answered
        if (run.no_control and in_doubt) or (run.control and may_be_lifted(analysis.alone.blocks)):
            yield Reason("main_not_asked", "warning")
        return
    if review.main_crashed or review.main_unfit:
        yield Reason("main_crashed" if review.main_crashed else "main_unfit", "warning")
    if review.main_collapsed:
        yield Reason("main_collapsed", "inconclusive")
    elif review.lifted and not review.failing_on_main.any():
        yield Reason("no_worse_than_main", "warning")
    if cases := _indexes(review.failing_on_main):
        yield Reason("failing_on_main", "warning", cases=cases)


def _about_the_baseline(analysis: Analysis) -> Iterator[Reason]:
    reference = analysis.reference
    is_held_to_main = reference.has_control and not analysis.run.no_control and not analysis.assessment.failed_new.any()
    if reference.baseline is None:
        yield Reason("held_to_main", "note") if is_held_to_main else Reason("no_baseline", "warning")
        return
    new = _indexes(~reference.has_entry & ~analysis.assessment.failed_new & analysis.rules.live)
    if new and is_held_to_main:
        yield Reason("held_to_main", "note", cases=new)
    elif new:
        yield Reason("cases_not_compared", "warning", cases=new)
    if reference.ratchet and reference.ratchet.thin:
        yield Reason("thin_baseline", "warning")
    if analysis.run.info.tier is None and reference.baseline.cases.keys() - analysis.rules.ids:
        yield Reason("cases_not_run", "note")


def _of_rows(analysis: Analysis, code: str, level: Level, rows: Flags, evaluator: str = "") -> Iterator[Reason]:
    """A reason about the marked draws, if there are any."""
    if rows.any():
        yield Reason(code, level, evaluator, _indexes(analysis.drawn.count(rows) > 0), _indexes(rows))


def _indexes(flags: Flags) -> list[int]:
    indexes: list[int] = np.flatnonzero(flags).tolist()
    return indexes
