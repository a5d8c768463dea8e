"""The rules table, and what its floors, ceilings and deltas found, in words."""

from collections.abc import Iterator

import numpy as np

from evalkit.policy.analysis import Hearing
from evalkit.policy.decision import Limit, Means, Standing, measure, standing
from evalkit.policy.rules import DIGITS, misses, shortfall
from evalkit.policy.score_table import violations
from evalkit.records.base import TOLERANCE
from evalkit.records.case import named_judges
from evalkit.records.policy import LATENCY, USAGE
from evalkit.records.run import Finding
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.verdict import RuleOutcome, RuleResult
from evalkit.records.wording import amount, command, listed
from evalkit.stats.estimates import Flags, Floats, Sums, mean_interval, score_interval

_UNNOTICED_LATENCY_S = 0.1  # without a rule of the user's own, a smaller rise is the machine and not the agent


def rule_results(hearing: Hearing) -> tuple[list[RuleResult], list[Finding]]:
    rows, findings = [], []
    for name, uses in hearing.rules.uses.items():
        sums = hearing.sums[name]
        if not uses.any() or (name in USAGE and name not in hearing.policy.rules and not sums.count.any()):
            continue
        means = measure(hearing.terms, name, sums)
        found = list(_findings(hearing, name, means))
        rows.append(_row(hearing, name, means, _outcome(hearing, name, means, found)))
        findings += found
    left_out = sorted(named_judges(hearing.run.cases) - hearing.rules.uses.keys())
    return [*rows, *(_left_out_row(hearing, name) for name in left_out)], findings


def _findings(hearing: Hearing, name: str, means: Means) -> Iterator[Finding]:
    rule, bound = hearing.policy.rule(name), hearing.rules.bound(name)
    if bound is None and rule.delta is None:
        return
    stands = standing(hearing.terms, name, hearing.sums[name])
    by_default = name not in hearing.policy.rules
    if by_default and name == LATENCY and means.paired.mean - means.baseline.mean < _UNNOTICED_LATENCY_S:
        return
    for limit in (stands.bound, stands.delta):
        # A run that was cut short could still have drawn its way back over a close line.
        undecided = hearing.seen.cut_short and hearing.wanted_more and limit.close
        if limit.missed and not undecided:
            yield _miss(hearing, name, means, stands, limit)
        elif limit.gap > TOLERANCE and not by_default:
            message = f"{_comparison(hearing, name, means, stands, limit)}, but that is within its noise."
            yield Finding(level="warning", message=message)
    if rule.delta is not None and not means.paired_cases.any() and hearing.sums[name].count.any() and name not in USAGE:
        message = f"The delta on {name} was not applied: no case has its scores both here and in the baseline."
        yield Finding(level="warning", message=message)


def _miss(hearing: Hearing, name: str, means: Means, stands: Standing, limit: Limit) -> Finding:
    sums, before = hearing.sums[name], hearing.terms.main.sums[name]
    sentences = [_comparison(hearing, name, means, stands, limit) + "."]
    if name in hearing.judged_again:
        repeated = bool(hearing.seen.repeats[name])
        sentences.append("That is the mean of two scores a draw." if repeated else "It was not judged a second time.")

    worsening = shortfall(name, sums.means, before.means)
    if limit is stands.bound:
        beyond = (sums.count > 0) & misses(name, sums.means, limit.line)
        to_blame = beyond & ((worsening > TOLERANCE) | ~means.paired_cases)
        if misses(name, means.baseline.mean, limit.line):
            sentences.append(f"Main misses it too, at {amount(float(means.baseline.mean), name, float(limit.line))}.")
        sentences += _worst(hearing, name, "Worst", beyond, shortfall(name, sums.means, 0))
        way_out = f"change the line in [rules.{name}]"
    else:
        allowed = (hearing.policy.rule(name).delta or 0.0) * (before.means if name in USAGE else 1)
        to_blame = means.paired_cases & (worsening > allowed + TOLERANCE)
        sentences += _worst(hearing, name, "Most changed", to_blame, worsening)
        way_out = f"accept the new level with {command(hearing.run, 'baseline')}"

    if hearing.rules.warns_only(name):
        return Finding(level="warning", message=" ".join(sentences), case_ids=hearing.ids(to_blame))
    if sums.missing.any():
        sentences.append("It misses whatever the missing values would have been.")
    remedy = f"Fix the agent, or if this is intended, {way_out}."
    return Finding(level="blocked", message=" ".join(sentences), remedy=remedy, case_ids=hearing.ids(to_blame))


def _comparison(hearing: Hearing, name: str, means: Means, stands: Standing, limit: Limit) -> str:
    subject = "The pass rate of the code checks" if name == CHECKS else f"Mean {name}"
    if limit is stands.bound:
        mean, line = float(means.overall.mean), float(limit.line)
        side = "over the ceiling" if name in USAGE else "under the floor"
        return f"{subject} is {amount(mean, name, line)}, {side} of {amount(line, name, mean)}"
    now, before, delta = float(means.paired.mean), float(means.baseline.mean), hearing.policy.rule(name).delta
    moved, allowed = ("rose", f"{delta:.0%}") if name in USAGE else ("fell", f"{delta:g}")
    paired, cases = means.paired_cases.sum(), hearing.rules.uses[name].sum()
    scope = f" (on the {paired:,} of {cases:,} cases that both sides measured)" if paired < cases else ""
    return (
        f"{subject} {moved} from {amount(before, name, now)} on main to {amount(now, name, float(limit.line))} here"
        f"{scope}, more than the delta of {allowed}"
    )


def _worst(hearing: Hearing, name: str, title: str, cases: Flags, badness: Floats) -> Iterator[str]:
    """Names the three worst of the cases, unless the mean is that of a single case."""
    sums = hearing.sums[name]
    order = np.argsort(-badness.round(DIGITS), kind="stable")
    named = [f"{hearing.rules.ids[case]} ({amount(sums.means[case], name)})" for case in order[cases[order]][:3]]
    if named and np.count_nonzero(sums.count) > 1:
        yield f"{title}: {listed(named)}."


def _outcome(hearing: Hearing, name: str, means: Means, findings: list[Finding]) -> RuleOutcome:
    rules, levels = hearing.rules, {finding.level for finding in findings}
    if "blocked" in levels or _behind_a_blocked_case(hearing, name):
        return "missed"
    if hearing.sheet.missing[name].any() and (name not in USAGE or name in hearing.policy.rules):
        return "warned" if name not in rules.pass_lines and rules.warns_only(name) else "error"
    only_a_delta = hearing.policy.rule(name).delta is not None and rules.bound(name) is None
    if np.isnan(means.paired.mean if only_a_delta and name not in rules.hard_lines else means.overall.mean):
        return "not compared"
    return "warned" if levels else "held"


def _behind_a_blocked_case(hearing: Hearing, name: str) -> bool:
    sheet, rules, ruling = hearing.seen.sheet, hearing.rules, hearing.ruling
    if name in rules.hard_lines and violations(sheet, rules, name).any():
        return True
    blamed = (ruling.ratchet.blame | ruling.failed_new)[sheet.case]
    return bool(misses(name, sheet.values[name][blamed], rules.pass_lines.get(name, np.nan)).any())


def _row(hearing: Hearing, name: str, means: Means, outcome: RuleOutcome) -> RuleResult:
    rule, sheet = hearing.policy.rule(name), hearing.sheet
    planned = int(hearing.rules.uses[name][sheet.case].sum())
    scored, errored = int((~np.isnan(sheet.values[name])).sum()), int(sheet.missing[name].sum())
    mean, interval = _known(means.overall.mean), None
    if mean is not None and name not in USAGE:
        interval = score_interval(mean, float(means.overall.error), round(hearing.sums[name].count.sum()) or 1)
    elif mean is not None and scored > 1:
        interval = mean_interval(mean, float(means.overall.error))
    return RuleResult(
        evaluator=name,
        outcome=outcome,
        mean=mean,
        interval=interval,
        paired_mean=_known(means.paired.mean),
        baseline_mean=_known(means.baseline.mean),
        paired_cases=int(means.paired_cases.sum()),
        floor=rule.floor,
        ceiling=rule.ceiling,
        delta=rule.delta,
        margin=rule.margin,
        on_miss="hard" if hearing.policy.is_hard(name) or name == FORBIDDEN_TOOLS else rule.on_miss,
        planned=planned,
        scored=scored,
        errored=errored,
        skipped=planned - scored - errored,
        case_means=_case_means(hearing.sums[name]),
        baseline_case_means=_case_means(hearing.terms.main.sums[name]),
    )


def _left_out_row(hearing: Hearing, name: str) -> RuleResult:
    rule, cases = hearing.policy.rule(name), hearing.run.cases
    planned = sum(int(draws) for case, draws in zip(cases, hearing.seen.made, strict=True) if name in case.judge_names)
    return RuleResult(
        evaluator=name,
        outcome="not compared",
        floor=rule.floor,
        delta=rule.delta,
        margin=rule.margin,
        on_miss="hard" if hearing.policy.is_hard(name) else rule.on_miss,
        planned=planned,
        skipped=planned,
    )


def _case_means(sums: Sums) -> list[float]:
    means: list[float] = sums.means[sums.count > 0].round(DIGITS).tolist()
    return means


def _known(value: Floats) -> float | None:
    return None if np.isnan(value) else round(float(value), DIGITS)
