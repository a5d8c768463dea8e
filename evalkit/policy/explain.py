"""The policy's reasons put into sentences. Nothing here can change a status, a level or a code."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalkit.policy.explain_case import case_summary, commonest_failure, violation
from evalkit.policy.means import ThresholdTest, means_of
from evalkit.policy.reasons import Analysis, Reason
from evalkit.policy.reference import Reference
from evalkit.policy.rules import RESCORES, misses, shortfall
from evalkit.policy.score_table import Totals
from evalkit.records.base import TOLERANCE
from evalkit.records.baseline import Baseline
from evalkit.records.policy import COST, USAGE
from evalkit.records.run import Run
from evalkit.records.score import CHECKS
from evalkit.records.wording import ACCEPT_LABEL, NAMED, amount, because, command, counted, listed
from evalkit.stats.estimates import Flags, Floats, ratio


class Text(NamedTuple):
    """The words of one finding, and the indexes of the cases that they name if those are not all of the reason's."""

    message: str
    remedy: str = ""
    cases: Sequence[int] | None = None


def explain(reason: Reason, run: Run, baseline: Baseline | None, analysis: Analysis | None) -> list[Text]:
    """A reason in words. One about many cases may take several findings."""
    if text := _about_the_setup(reason, run, baseline):
        return [text]
    assert analysis is not None
    if reason.comparison:
        return [_about_a_mean(reason, reason.comparison, analysis)]
    if text := _about_missing_evidence(reason, analysis) or _about_the_suite(reason, analysis):
        return [text]
    if text := _about_the_control(reason, analysis):
        return [text]
    return _about_cases(reason, analysis)


def _about_the_control(reason: Reason, analysis: Analysis) -> Text | None:
    run, main, beside = analysis.run, analysis.main, analysis.beside
    if reason.code == "main_not_asked":
        cause = run.no_control or "The run ended before main had answered."
        if main and run.no_control:
            return Text(f"Main was asked, but its draws lift nothing. {cause}")
        return Text(f"Main was not asked whether it fails too, so nothing was lifted. {cause}")
    if reason.code == "held_to_main":
        subject = (
            f"With no baseline entry, {_names(run, reason.cases)}" if reason.cases else "With no baseline, the run"
        )
        return Text(f"{subject} could only be held to main as it is now.")
    if not (main and beside and run.control):
        return None
    counts = f"{main.held.sum():,} of {counted(main.draws.sum(), 'draw')}, and the change {beside.held.sum():,}"
    look = "Find out what changed at the provider or in the data, and fix it on main."
    match reason.code:
        case "main_crashed":
            errors = Counter(draw.error for draw in run.control.draws if draw.error)
            message = "Main was asked, but gave no result on too many draws to lift a block"
            return Text(because(message, max(errors, key=errors.__getitem__, default=None)))
        case "main_unfit":
            return Text("Main was asked, but it fails cases that the change passes, so it lifts no block.")
        case "main_collapsed":
            message = f"Main itself has lost most of its passes, so nothing can be compared: it passed {counts}."
            return Text(message, f"This is not a regression. {look} Then run the gate again.")
        case "no_worse_than_main":
            return Text(f"This run would have been blocked, but it is no worse than main is now: main passed {counts}.")
        case "failing_on_main":
            named = [f"{run.cases[case].id} ({main.held[case]} of {main.draws[case]})" for case in reason.cases]
            return Text(f"Failing on main too, so not caused by this change: {listed(named)}.", look)
        case "delta_missed":
            name = reason.evaluator
            means = means_of(analysis.reference.against(main), name, beside.sums[name])
            now, before = float(means.paired.mean), float(means.baseline.mean)
            figures = f"{amount(now, name, before)} here and {amount(before, name, now)} on main"
            remedy = f"Fix the agent, or if this is intended, change the delta in [rules.{name}].{_once_accepted(run)}"
            return Text(f"{_subject(name)} is {figures}, which misses its delta.", remedy)
    return None


def _about_the_setup(reason: Reason, run: Run, baseline: Baseline | None) -> Text | None:
    """The reasons that need no scores to explain."""
    name, record = reason.evaluator, command(run, "baseline")
    match reason.code:
        case "no_cases":
            return Text("There are no cases to decide on.", "Add at least one case.")
        case "no_judges":
            unchecked = f" That leaves nothing checked on {_names(run, reason.cases)}." if reason.cases else ""
            return Text(f"No judge was asked (--no-judges): only the code checks ran.{unchecked}")
        case "judge_changed" | "judge_drifted":
            cause = _judge_change(run, baseline) if reason.code == "judge_changed" else _judge_drift(run, name)
            return Text(
                f"The judge {name} {cause}, so its scores cannot be compared with the baseline.",
                f"If the judge is now as it should be, record the baseline again with {record}.",
            )
        case "usage_not_in_baseline":
            return Text(
                f"There is a delta on {name}, but the baseline recorded no {name} to compare with.",
                f"Record it on main with {record}, or remove the delta.",
            )
        case "nothing_to_hold":
            return Text("No case ever passed on main, so none can be seen to get worse.")
        case "no_baseline":
            message = "There is no baseline, so every case had to pass all of its draws."
            return Text(message, f"Record one on main with {record}.")
        case "too_few_draws":
            needed, longer = reason.draws_needed, f"record at least 10 draws a case on main with {record}"
            if needed is None:
                return Text(
                    "The baseline has too few passes for a change to be blocked, even if every draw of "
                    f"{_names(run, reason.cases)} failed.",
                    f'Add cases, {longer}, or set ratchet = "strict".',
                )
            more = f'Set draws = {needed} or "auto"' if run.info.live else f"Record {needed} draws of each case"
            return Text(
                f"With so few draws of {_names(run, reason.cases)}, not even failing all of them could block. "
                f"Against this baseline that takes {counted(needed, 'draw')} a case.",
                f"{more}, or {longer}.",
            )
    return None


def _judge_change(run: Run, baseline: Baseline | None) -> str:
    if baseline and baseline.judge and run.info.judge and baseline.judge.model != run.info.judge.model:
        return f"changed from {baseline.judge.model} to {run.info.judge.model}"
    return "has a different rubric, code or settings than it had for the baseline"


def _judge_drift(run: Run, judge: str) -> str:
    shifts = [
        f"its score on saved {group.group} answers went from {group.before:.2f} to {group.after:.2f}"
        for group in run.canary
        if group.judge == judge and group.drifted
    ]
    return f"drifted ({listed(shifts)})"


def _about_missing_evidence(reason: Reason, analysis: Analysis) -> Text | None:
    name, drawn, gate = reason.evaluator, analysis.drawn, command(analysis.run, "gate")
    cases = _names(analysis.run, reason.cases)
    draws = f"{counted(len(reason.rows), 'draw')} of {cases}"
    error = drawn.draws[reason.rows[0]].error if reason.rows else None
    match reason.code:
        case "no_draws":
            return Text(f"There is no draw of {cases}.", "Give every case at least one trace.")
        case "agent_unavailable":
            remedy = f"This is not a regression. Once the fault is fixed, run {gate} again."
            return Text(because(f"{draws} could not be made", error), remedy)
        case "never_answered":
            message = f"No draw of {cases} answered, so a hard rule could not be checked"
            message = message if drawn.answered.any() else "Every draw crashed"
            return Text(because(message, error), "Fix the crash, then run the gate again.")
        case "draws_crashed":
            return Text(because(f"{draws} crashed", error))
        case "usage_missing":
            remedy = f"Have each trace give {'cost_usd' if name == COST else 'latency_s'}, or remove [rules.{name}]."
            return Text(f"There is a rule on {name}, but {draws} recorded none.", remedy)
        case "score_missing":
            if name in analysis.rules.judges:
                message = f"{name} gave no score for {draws}"
                remedy = f"This says nothing about the agent. Once the judge answers, run {gate} again."
            else:
                check = "code checks" if name == CHECKS else "check of forbidden tools"
                message = f"The {check} could not be made on {draws}"
                remedy = "Have the agent record what the check reads, or correct the check."
            failure = drawn.first_error(name, reason.rows)
            return Text(because(message, failure.reason if failure else None), remedy)
        case "wanted_more_draws":
            message = "These rules would have asked for more draws than this run has, so it was decided on fewer."
            return Text(message, f"For a firmer verdict, run the agent again with {gate}.")
    return None


def _about_the_suite(reason: Reason, analysis: Analysis) -> Text | None:
    name, run, reference = reason.evaluator, analysis.run, analysis.reference
    match reason.code:
        case "added_cases_hide_drop":
            drop = "Fewer of the existing cases pass every draw than on main"
            drop = f"On the existing cases, {name} misses its rule" if name else drop
            remedy = "Fix the agent: the cases that were there before are held to the rules on their own."
            return Text(f"{drop}; only the added cases make up for it.", remedy)
        case "delta_not_applied":
            return Text(f"The delta on {name} was not applied: no case has its scores both here and in the baseline.")
        case "hard_miss_overturned":
            flagged = f"{name} flagged a draw of {_names(run, reason.cases)}"
            return Text(f"{flagged}, but most of {RESCORES} further scores did not agree.", "Read the draw to be sure.")
        case "cases_not_compared":
            message = f"Not compared with the baseline, being new or edited: {_names(run, reason.cases)}."
            return Text(message, f"Measure such cases with {command(run, 'baseline', '--new')}.")
        case "never_passes":
            message = f"Passing neither in the baseline nor here, and so guarding nothing: {_names(run, reason.cases)}."
            return Text(message, "Fix the agent, or correct the case.")
        case "thin_baseline":
            draws = counted(int(np.median(reference.totals.known[reference.has_entry])), "draw")
            message = f"The baseline is thin: {draws} a case cannot tell a reliable case from a lucky one."
            return Text(message, f"Record 10 draws a case on main with {command(run, 'baseline')}.")
        case "cases_not_run" if reference.baseline:
            gone = sorted(reference.baseline.cases.keys() - analysis.rules.ids)
            return Text(f"In the baseline but not in this run: {listed(gone)}.")
        case "blind_spot":
            return Text(_blind_spot(reference, analysis.totals, ~analysis.failing_on_main))
    return None


def _blind_spot(reference: Reference, totals: Totals, among: Flags) -> str:
    """What size of drop a pass does not rule out."""
    if reference.ratchet and reference.totals.passes.any():
        spot = reference.ratchet.blind_spot(*(each[reference.compared] for each in (totals.held, totals.known, among)))
        return (
            f"This run could have missed a drop of up to {spot.one_case:.0%} in one case's pass rate, "
            f"or up to {spot.every_case:.0%} in every case's."
        )
    draws = int(totals.known[reference.rules.live].min())
    return (
        f"At {counted(draws, 'draw')} a case, this run could have missed a case "
        f"that fails up to {1 - 0.1 ** (1 / draws):.0%} of the time."
    )


def _about_cases(reason: Reason, analysis: Analysis) -> list[Text]:
    """A finding for each of the worst few cases and one for all the others. The last carries the remedy."""
    run, cases, opening, remedy = analysis.run, reason.cases, [], ""
    match reason.code:
        case "hard_rule_broken":
            others = "broke a hard rule"
            remedy = "Fix the agent. A hard rule blocks on a single draw, whatever the baseline says."
        case "new_case_failed":
            others = "had no baseline entry and failed a draw"
            accept = command(run, "baseline", "--new" if analysis.reference.baseline else "")
            remedy = "A new or edited case must pass every draw. "
            remedy += f"Fix the agent, or accept the case as flaky or failing with {accept}."
        case "new_case_never_passes":
            others, accept = "are new and never passed", command(run, "baseline", "--new")
            remedy = f"Fix the agent or the new case, or accept it as failing with {accept}."
        case "crashes_where_main_answers":
            others, remedy = "crashed where main answers", "Fix the crash."
        case "regression":
            others, accept = "regressed", command(run, "baseline", '--lower "reason"')
            remedy = "Fix the agent. If the new behaviour is intended, update the case to expect it"
            remedy += (
                f".{_once_accepted(run)}" if run.info.base else f"; to accept a case that now fails, use {accept}."
            )
            opening = [Text(message, cases=()) for message in _suite_drop(analysis)]
            cases = [case for case in cases if not analysis.assessment.violated[case]]
        case _:
            others = "dipped without blocking"

    if (
        run.info.base
        and run.info.live
        and reason.code in ("regression", "hard_rule_broken", "crashes_where_main_answers")
    ):
        remedy += f" To find the lines at fault, run {command(run, 'blame', f'--base {shlex.quote(run.info.base)}')}."
    cases = sorted(cases, key=lambda case: -analysis.passes_lost[case])
    texts = [*opening, *(Text(_one_case(reason, analysis, case), cases=[case]) for case in cases[:NAMED])]
    if rest := cases[NAMED:]:
        texts.append(Text(f"{counted(len(rest), 'more case')} {others}: {_names(run, rest)}.", cases=rest))
    return [*texts[:-1], *(last._replace(remedy=remedy) for last in texts[-1:])]


def _once_accepted(run: Run) -> str:
    """Under --base, editing the suite or recording the baseline again changes nothing until that is accepted."""
    if not run.info.base or any(finding.code == "suite_change_accepted" for finding in run.findings):
        return ""
    return (
        f" Such an edit counts once someone other than the author adds the label {ACCEPT_LABEL}, "
        "or with --accept-suite-change."
    )


def _suite_drop(analysis: Analysis) -> Iterator[str]:
    """The ratchet's block as a whole, unless one case's own figures say it all. It gives no second pass rate."""
    reference, totals = analysis.reference, analysis.totals
    is_one_case = analysis.assessment.ratchet.blame.sum() == 1
    if analysis.review and analysis.main and analysis.beside and not analysis.review.kept:
        if not is_one_case:
            lost = counted(max(analysis.main.held.sum() - analysis.beside.held.sum(), 0), "more draw")
            yield f"Run side by side with main, the change failed or scored low on {lost} than main did."
    elif reference.ratchet is None:
        yield "Fewer cases pass every draw than on main."
    elif not is_one_case:
        expected = (ratio(reference.totals.held, reference.totals.known) * totals.known * reference.has_entry).sum()
        lost = counted(round(expected - totals.held[reference.has_entry].sum()), "more draw")
        failed = "failed or scored low on" if totals.lows.any() else "failed"
        yield f"The agent {failed} about {lost} than main would have, which is more than chance explains."


def _one_case(reason: Reason, analysis: Analysis, case: int) -> str:
    if reason.code == "hard_rule_broken":
        return violation(analysis, case)
    outcome = ", which does not block" if reason.code == "case_dipped" else ""
    return f"{analysis.rules.ids[case]} {case_summary(analysis, case)}{outcome}. {commonest_failure(analysis, case)}"


def _about_a_mean(reason: Reason, comparison: ThresholdTest, analysis: Analysis) -> Text:
    name, is_delta = reason.evaluator, reason.code.startswith("delta")
    sums, threshold = analysis.totals.sums[name], float(comparison.threshold)
    if comparison.by_failures:
        sentences = [_missed_by_failures(analysis, name, is_delta)]
    else:
        missed = _past_the_delta(analysis, name, threshold) if is_delta else _past_the_bound(analysis, name, threshold)
        if reason.code.endswith("within_noise"):
            return Text(f"{missed}, but that is within its noise.")
        sentences = [f"{missed}."]
    if name in analysis.judged_again:
        repeated = bool(analysis.drawn.repeats[name])
        sentences.append("That is the mean of two scores a draw." if repeated else "It was not judged a second time.")

    if analysis.main and analysis.main.sums[name].count.any():
        now = float(means_of(analysis.reference, name, analysis.main.sums[name]).overall.mean)
        sentences.append(f"Asked now, main has {amount(now, name, threshold)}.")
    if is_delta:
        worsening = shortfall(name, sums.means, analysis.reference.totals.sums[name].means)
        worse = analysis.means[name].paired_cases & (worsening > TOLERANCE)
        sentences += _worst(analysis, name, "Most changed", worse, worsening)
        way_out = f"accept the new level with {command(analysis.run, 'baseline')}"
    else:
        before = float(analysis.means[name].baseline.mean)
        if misses(name, before, threshold) and not analysis.main:
            sentences.append(f"Main misses it too, at {amount(before, name, threshold)}.")
        beyond = (sums.count > 0) & misses(name, sums.means, threshold)
        sentences += _worst(analysis, name, "Worst", beyond, shortfall(name, sums.means, 0))
        way_out = f"change the {'ceiling' if name in USAGE else 'floor'} in [rules.{name}]"
    if reason.level != "blocked":
        return Text(" ".join(sentences))
    if sums.missing.any():
        sentences.append("Some values are missing, but it would miss even if they were the best possible.")
    return Text(" ".join(sentences), f"Fix the agent, or if this is intended, {way_out}.{_once_accepted(analysis.run)}")


def _missed_by_failures(analysis: Analysis, judge: str, is_delta: bool) -> str:
    rule, table = analysis.policy.rule(judge), analysis.table
    unjudged = analysis.rules.uses[judge][table.case] & np.isnan(table.values[judge]) & ~table.missing[judge]
    cases = _names(analysis.run, np.unique(table.case[unjudged]).tolist())
    limit = f"delta of {rule.delta:g}" if is_delta else f"floor of {rule.floor:g}"
    return (
        f"Mean {judge} misses its {limit}, because {counted(unjudged.sum(), 'draw')} of {cases} crashed or failed "
        "the code checks. Such failures, beyond those that main has, count as a score of 0."
    )


def _past_the_bound(analysis: Analysis, name: str, threshold: float) -> str:
    mean, side = float(analysis.means[name].overall.mean), "over the ceiling" if name in USAGE else "under the floor"
    return f"{_subject(name)} is {amount(mean, name, threshold)}, {side} of {amount(threshold, name, mean)}"


def _past_the_delta(analysis: Analysis, name: str, threshold: float) -> str:
    means, delta = analysis.means[name], analysis.policy.rule(name).delta
    now, before = float(means.paired.mean), float(means.baseline.mean)
    moved, allowed = ("rose", f"{delta:.0%}") if name in USAGE else ("fell", f"{delta:g}")
    paired, cases = means.paired_cases.sum(), analysis.rules.uses[name].sum()
    scope = f" (on the {paired:,} of {cases:,} cases that both sides measured)" if paired < cases else ""
    return (
        f"{_subject(name)} {moved} from {amount(before, name, now)} on main to {amount(now, name, threshold)} here"
        f"{scope}, more than the delta of {allowed}"
    )


def _subject(evaluator: str) -> str:
    return "The pass rate of the code checks" if evaluator == CHECKS else f"Mean {evaluator}"


def _worst(analysis: Analysis, name: str, title: str, cases: Flags, badness: Floats) -> Iterator[str]:
    """Names the three worst of the cases, unless the mean is that of a single case."""
    sums, order = analysis.totals.sums[name], np.argsort(-badness.round(9), kind="stable")
    named = [f"{analysis.rules.ids[case]} ({amount(sums.means[case], name)})" for case in order[cases[order]][:3]]
    if named and np.count_nonzero(sums.count) > 1:
        yield f"{title}: {listed(named)}."


def _names(run: Run, cases: Sequence[int]) -> str:
    return listed([run.cases[case].id for case in cases])
