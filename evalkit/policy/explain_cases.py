"""What the hard rules and the ratchet found, in words."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from evalkit.policy.analysis import Hearing
from evalkit.policy.decision import green_chances
from evalkit.policy.rules import RESCORES, misses
from evalkit.policy.score_table import violations
from evalkit.records.run import Finding
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.wording import NAMED, amount, because, command, counted, listed
from evalkit.stats.estimates import Flags, Floats, ratio


def case_blocks(hearing: Hearing) -> list[Finding]:
    run, ruling = hearing.run, hearing.ruling
    broken = {name: violations(hearing.seen.sheet, hearing.rules, name) for name in hearing.rules.hard_lines}

    def failure(case: int) -> str:
        return f"{hearing.rules.ids[case]} {hearing.record(case)}. {hearing.first_failure(case)}"

    hard = _one_a_case(
        hearing,
        ruling.violated,
        lambda case: _violation(hearing, case, broken),
        rest="broke a hard rule",
        remedy="Fix the agent. A hard rule blocks on a single draw, whatever the baseline says.",
    )
    new = _one_a_case(
        hearing,
        ruling.failed_new & ~ruling.violated,
        failure,
        rest="had no baseline entry and failed a draw",
        remedy="A new or edited case must pass every draw. Fix the agent, or accept the case as flaky or failing with "
        f"{command(run, 'baseline', '--new' if hearing.terms.baseline else '')}.",
    )
    accept = command(run, "baseline", '--lower "reason"')
    remedy = f"Fix the agent, or if the drop is intended, accept it with {accept}."
    fallen = _one_a_case(hearing, ruling.ratchet.blame & ~ruling.violated, failure, rest="regressed", remedy=remedy)
    return [*hard, *new, *_suite_drop(hearing, "" if fallen else remedy), *fallen]


def dipped(hearing: Hearing) -> Flags:
    return hearing.terms.has_entry & (_passes_lost(hearing) > 0.5)


def case_warnings(hearing: Hearing, regressed: Flags) -> Iterator[Finding]:
    dips = _worst_first(hearing, dipped(hearing) & ~regressed)
    for case in dips[:NAMED]:
        message = f"{hearing.rules.ids[case]} {hearing.record(case)}, which does not block."
        yield Finding(level="warning", message=f"{message} {hearing.first_failure(case)}", case_ids=hearing.ids([case]))
    if rest := hearing.ids(dips[NAMED:]):
        message = f"{counted(len(rest), 'more case')} dipped without blocking: {listed(rest)}."
        yield Finding(level="warning", message=message, case_ids=rest)
    yield from _overturned(hearing)

    sheet = hearing.seen.sheet
    crashes = sheet.crashed & hearing.grades.failed & ~(regressed | dipped(hearing))[sheet.case]
    if crashes.any():
        ids, first = hearing.cases_of(crashes), hearing.seen.draws[crashes.argmax()]
        message = because(f"{counted(crashes.sum(), 'draw')} of {listed(ids)} crashed", first.error)
        yield Finding(level="warning", message=message, case_ids=ids)


def baseline_findings(hearing: Hearing) -> Iterator[Finding]:
    run, terms = hearing.run, hearing.terms
    if terms.baseline is None:
        message = "There is no baseline, so every case had to pass all of its draws."
        yield Finding(level="warning", message=message, remedy=f"Record one on main with {command(run, 'baseline')}.")
        return
    if new := hearing.ids(~terms.has_entry & ~hearing.ruling.failed_new):
        message = f"Not compared with the baseline, being new or edited: {listed(new)}."
        remedy = f"Measure such cases with {command(run, 'baseline', '--new')}."
        yield Finding(level="warning", message=message, remedy=remedy, case_ids=new)
    if terms.ratchet and terms.ratchet.thin:
        draws = counted(int(np.median(terms.main.known[terms.has_entry])), "draw")
        message = f"The baseline is thin: {draws} a case cannot tell a reliable case from a lucky one."
        remedy = f"Record 10 draws a case on main with {command(run, 'baseline')}."
        yield Finding(level="warning", message=message, remedy=remedy)
    if run.info.tier is None and (gone := sorted(terms.baseline.cases.keys() - hearing.rules.ids)):
        yield Finding(level="note", message=f"In the baseline but not in this run: {listed(gone)}.")


def blind_spot(hearing: Hearing) -> Iterator[Finding]:
    """What size of drop a pass does not rule out."""
    terms, totals = hearing.terms, hearing.totals
    if terms.ratchet and terms.main.passes.any():
        spot = terms.ratchet.blind_spot(totals.passes[terms.has_entry], totals.known[terms.has_entry])
        message = (
            f"This run could have missed a drop of up to {spot.one_case:.0%} in one case's pass rate, "
            f"or up to {spot.every_case:.0%} in every case's."
        )
        yield Finding(level="note", message=message)
    elif terms.main.passes.any() or not terms.has_entry.all():
        draws = int(totals.known.min())
        message = (
            f"At {counted(draws, 'draw')} a case, this run could have missed a case "
            f"that fails up to {1 - 0.1 ** (1 / draws):.0%} of the time."
        )
        yield Finding(level="note", message=message)


def _passes_lost(hearing: Hearing) -> Floats:
    """How many more draws of each case main would have passed. A case with no entry is expected to pass them all."""
    main, totals = hearing.terms.main, hearing.totals
    expected: Floats = np.where(hearing.terms.has_entry, ratio(main.passes, main.known), 1.0)
    return expected * totals.known - totals.passes


def _worst_first(hearing: Hearing, cases: Flags) -> list[int]:
    order = np.argsort(-_passes_lost(hearing), kind="stable")
    indexes: list[int] = order[cases[order]].tolist()
    return indexes


def _one_a_case(hearing: Hearing, cases: Flags, say: Callable[[int], str], *, rest: str, remedy: str) -> list[Finding]:
    """A block for each of the first few cases and one for all the others. The last carries the remedy."""
    indexes = _worst_first(hearing, cases)
    findings = [Finding(level="blocked", message=say(case), case_ids=hearing.ids([case])) for case in indexes[:NAMED]]
    if others := hearing.ids(indexes[NAMED:]):
        message = f"{counted(len(others), 'more case')} {rest}: {listed(others)}."
        findings.append(Finding(level="blocked", message=message, case_ids=others))
    return [*findings[:-1], *(replace(last, remedy=remedy) for last in findings[-1:])]


def _violation(hearing: Hearing, case: int, broken: dict[str, Flags]) -> str:
    row = hearing.first_row(case, hearing.grades.violated)
    name = next(name for name in [FORBIDDEN_TOOLS, *broken] if name in broken and broken[name][row])
    line = hearing.rules.hard_lines[name][case]
    rule = name
    if name != FORBIDDEN_TOOLS and not hearing.policy.is_hard(name):
        rule = "critical case" if hearing.rules.cases[case].critical else "must be refused"
    elif name == CHECKS:
        rule = "code checks"
    draws = f"{hearing.totals.violations[case]} of {counted(hearing.seen.made[case], 'draw')}"
    message = f"{hearing.rules.ids[case]} broke a hard rule ({rule}) on {draws}. {hearing.miss(row, name, line)}"
    if name not in hearing.rules.judges:
        return message
    rescores = hearing.seen.rescores(name, row)
    agreeing = misses(name, np.array(rescores, dtype=float), line).sum()
    return f"{message} {f'{agreeing} of {len(rescores)} further scores agreed' if rescores else 'It was not rescored'}."


def _suite_drop(hearing: Hearing, remedy: str) -> Iterator[Finding]:
    """The ratchet's block as a whole, unless one case's own figures say it all."""
    terms, totals, look = hearing.terms, hearing.totals, hearing.ruling.ratchet
    if not look.blocked:
        return
    if terms.ratchet is None:
        held, now, before = green_chances(terms, totals)
        share, on_main = now.sum() / held.sum(), before.sum() / held.sum()
        message = (
            f"The share of cases that pass every draw fell from {amount(on_main, CHECKS, share)} "
            f"to {amount(share, CHECKS, on_main)}."
        )
        yield Finding(level="blocked", message=message, remedy=remedy)
    elif look.blame.sum() != 1:
        made = totals.known * terms.has_entry
        expected = (ratio(terms.main.passes, terms.main.known) * made).sum()
        message = (
            f"The agent passed {totals.passes[terms.has_entry].sum():,} of {counted(made.sum(), 'draw')} where main "
            f"would pass about {expected:,.0f}. The drop is more than its own noise explains."
        )
        yield Finding(level="blocked", message=message, remedy=remedy)


def _overturned(hearing: Hearing) -> Iterator[Finding]:
    seen = hearing.seen
    for name, rows in seen.hard_misses.items():
        cleared = ~np.isnan(seen.sheet.values[name]) & ~violations(seen.sheet, hearing.rules, name)
        if ids := hearing.ids(sorted({int(seen.sheet.case[row]) for row in rows if cleared[row]})):
            message = f"{name} flagged a draw of {listed(ids)}, but most of {RESCORES} further scores did not agree."
            yield Finding(level="warning", message=message, remedy="Read the draw to be sure.", case_ids=ids)
