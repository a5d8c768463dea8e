"""Evidence that is missing, cannot be trusted or is too little, in words. None of it says anything about the agent."""

from collections.abc import Iterator

import numpy as np

from evalkit.policy.analysis import Hearing
from evalkit.policy.decision import Terms
from evalkit.policy.rules import changed_judges, untrusted_judges
from evalkit.policy.score_table import Observed
from evalkit.records.baseline import Baseline
from evalkit.records.policy import COST, USAGE, Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import CHECKS
from evalkit.records.wording import because, command, counted, listed
from evalkit.stats.estimates import Counts, Flags
from evalkit.stats.ratchet import ROUNDS, Ratchet


def preflight(run: Run, baseline: Baseline | None, policy: Policy) -> list[Finding]:
    """The errors that are known before any call is paid for."""
    if not run.cases or not (run.info.live or run.draws):
        return []
    terms = Terms.of_run(run, baseline, policy)
    if run.info.live:
        draws, adaptive = terms.first_draws, terms.draws_adaptively
    else:
        seen = Observed(run, terms.rules)
        draws, adaptive = seen.made, seen.adaptive
    findings = [*too_few_draws(run, terms, np.maximum(draws, 1), adaptive), *_unrecorded_on_main(run, terms)]
    return [finding for finding in findings if finding.level == "error"]


def missing_evidence(hearing: Hearing) -> Iterator[Finding]:
    yield from _missing_draws(hearing)
    for name in hearing.rules.uses:
        yield from _missing_usage(hearing, name) if name in USAGE else _missing_scores(hearing, name)
    yield from _unrecorded_on_main(hearing.run, hearing.terms)
    if hearing.seen.cut_short:
        return
    yield from too_few_draws(hearing.run, hearing.terms, hearing.totals.draws, hearing.seen.adaptive)
    if hearing.wanted_more:
        message = "These rules would have asked for more draws than this run has, so it was decided on fewer."
        remedy = f"For a firmer verdict, run the agent again with {command(hearing.run, 'gate')}."
        yield Finding(level="warning", message=message, remedy=remedy)


def judges_left_out(run: Run, baseline: Baseline | None, policy: Policy) -> Iterator[Finding]:
    if run.info.no_judges:
        message = "No judge was asked (--no-judges): only the code checks ran."
        unchecked = [case.id for case in run.cases if not case.has_code_checks and not case.forbidden_tools]
        if unchecked:
            message += f" That leaves nothing checked on {listed(unchecked)}."
        yield Finding(level="warning", message=message, case_ids=unchecked)
    changed = changed_judges(run.info.judge, baseline.judge if baseline else None)
    for name in sorted(untrusted_judges(run, baseline)):
        cause = _change(run, baseline) if name in changed else _drift(run, name)
        yield Finding(
            level="warning" if policy.rule(name).on_miss == "warn" else "inconclusive",
            message=f"The judge {name} {cause}, so its scores cannot be compared with the baseline.",
            remedy=f"If the judge is now as it should be, record the baseline again with {command(run, 'baseline')}.",
        )


def too_few_draws(run: Run, terms: Terms, draws: Counts, adaptive: bool) -> Iterator[Finding]:
    """A ratchet that cannot block is an error, or a warning where another rule still can."""
    if not terms.has_entry.any():
        return
    record_again = f"record at least 10 draws a case on main with {command(run, 'baseline')}"
    if not terms.main.passes.any():
        yield Finding(level="warning", message="No case ever passed on main, so the ratchet has nothing to hold.")
        return
    if terms.ratchet is None or _blocks_total_failure(terms.ratchet, draws[terms.has_entry], adaptive):
        return
    needed = None if adaptive else terms.ratchet.draws_needed()
    if needed is None:
        message = "The baseline has too few passes for the ratchet to block, even if every draw here failed."
        remedy = f'Add cases, {record_again}, or set ratchet = "strict".'
    else:
        message = (
            f"With {counted(draws[terms.has_entry].min(), 'draw')} a case, not even failing all of them could block. "
            f"Against this baseline the ratchet needs {counted(needed, 'draw')} a case."
        )
        more = f'Set draws = {needed} or "auto"' if run.info.live else f"Record {needed} draws of each case"
        remedy = f"{more}, or {record_again}."
    rules = terms.rules
    others_can = (~terms.has_entry | rules.wholly_hard).any() or set(terms.blocking_means) - set(USAGE)
    more_would_help = needed is not None or terms.ratchet.thin
    yield Finding(level="error" if more_would_help and not others_can else "warning", message=message, remedy=remedy)


def _blocks_total_failure(ratchet: Ratchet, draws: Counts, adaptive: bool) -> bool:
    no_passes = np.zeros_like(draws)
    if not adaptive:
        return bool(ratchet.decide_fixed(no_passes, draws).blocked)
    draws = ratchet.first_draws()
    for round in range(1, ROUNDS + 1):
        look = ratchet.look(no_passes, draws, round)
        if look.settled:
            break
        draws = draws + look.next_draws
    return bool(look.blocked)


def _missing_draws(hearing: Hearing) -> Iterator[Finding]:
    seen, run = hearing.seen, hearing.run
    if not seen.cut_short and (undrawn := hearing.ids(seen.made == 0)):
        remedy = "Give every case at least one trace."
        yield Finding(level="error", message=f"There is no draw of {listed(undrawn)}.", remedy=remedy, case_ids=undrawn)
    if seen.unavailable.any():
        ids, draw = hearing.cases_of(seen.unavailable), seen.draws[seen.unavailable.argmax()]
        message = f"{counted(seen.unavailable.sum(), 'draw')} of {listed(ids)} could not be made"
        remedy = f"This is not a regression. Once the fault is fixed, run {command(run, 'gate')} again."
        yield Finding(level="error", message=because(message, draw.error), remedy=remedy, case_ids=ids)
    unanswered = seen.sheet.crashed & seen.sheet.missing[CHECKS]
    if unanswered.any():
        ids, draw = hearing.cases_of(unanswered), seen.draws[unanswered.argmax()]
        message = f"No draw of {listed(ids)} answered, so a hard rule could not be checked"
        message = message if seen.answered.any() else "Every draw crashed"
        remedy = "Fix the crash, then run the gate again."
        yield Finding(level="error", message=because(message, draw.error), remedy=remedy, case_ids=ids)


def _missing_scores(hearing: Hearing, name: str) -> Iterator[Finding]:
    seen, warns_only = hearing.seen, name not in hearing.rules.pass_lines
    lacking = _answered_without(hearing, name)
    if name in hearing.rules.judges:
        lacking &= ~_answered_without(hearing, CHECKS)
    failures = (
        score
        for row in np.flatnonzero(lacking).tolist()
        for score in (seen.scores[name][row], *seen.repeats[name].get(row, {}).values())
        if score and score.status == "error"
    )
    failure = next(failures, None)
    if not lacking.any() or (seen.cut_short and failure is None):
        return
    ids = hearing.cases_of(lacking)
    draws = f"{counted(lacking.sum(), 'draw')} of {listed(ids)}"
    if name in hearing.rules.judges:
        message = f"{name} gave no score for {draws}"
        remedy = f"This says nothing about the agent. Once the judge answers, run {command(hearing.run, 'gate')} again."
    else:
        message = f"The {'code checks' if name == CHECKS else 'check of forbidden tools'} could not be made on {draws}"
        remedy = "Have the agent record what the check reads, or correct the check."
    message = because(message, failure.reason if failure else None)
    yield Finding(level="warning" if warns_only else "error", message=message, remedy=remedy, case_ids=ids)


def _missing_usage(hearing: Hearing, name: str) -> Iterator[Finding]:
    lacking = _answered_without(hearing, name)
    if name in hearing.policy.rules and lacking.any():
        ids = hearing.cases_of(lacking)
        yield Finding(
            level="warning" if hearing.rules.warns_only(name) else "error",
            message=f"There is a rule on {name}, but {counted(lacking.sum(), 'draw')} of {listed(ids)} recorded none.",
            remedy=f"Have each trace give {'cost_usd' if name == COST else 'latency_s'}, or remove [rules.{name}].",
            case_ids=ids,
        )


def _unrecorded_on_main(run: Run, terms: Terms) -> Iterator[Finding]:
    for name in USAGE:
        has_delta = name in terms.policy.rules and terms.policy.rule(name).delta is not None
        if has_delta and terms.has_entry.any() and not terms.main.sums[name].count.any():
            yield Finding(
                level="warning" if terms.rules.warns_only(name) else "error",
                message=f"There is a delta on {name}, but the baseline recorded no {name} to compare with.",
                remedy=f"Record it on main with {command(run, 'baseline')}, or remove the delta.",
            )


def _answered_without(hearing: Hearing, evaluator: str) -> Flags:
    lacking: Flags = hearing.sheet.missing[evaluator][: len(hearing.seen.draws)] & hearing.seen.answered
    return lacking


def _change(run: Run, baseline: Baseline | None) -> str:
    if baseline and baseline.judge and run.info.judge and baseline.judge.model != run.info.judge.model:
        return f"changed from {baseline.judge.model} to {run.info.judge.model}"
    return "has a different rubric, code or settings than it had for the baseline"


def _drift(run: Run, judge: str) -> str:
    shifts = [
        f"the {group.group} frozen traces went from {group.before:.2f} to {group.after:.2f}"
        for group in run.canary
        if group.judge == judge and group.drifted
    ]
    return f"drifted ({listed(shifts)})"
