"""A result as JUnit XML, with one test for each case and one for the verdict."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from evalkit.records.policy import reaches
from evalkit.records.run import Finding
from evalkit.records.verdict import CaseResult, Result, Status
from evalkit.views.text import caveats

_ILLEGAL_IN_XML = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNTED_AS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def junit_xml(result: Result) -> str:
    """Only a `blocked` verdict has failures, and a `pass` has no errors either: a flaky case is not a red test."""
    suite = Element("testsuite", name="evalkit")
    _add_verdict(suite, result)
    seconds: dict[str, float] = defaultdict(float)
    for draw in result.run.draws:
        seconds[draw.case_id] += draw.latency_s or 0
    misses = _first_misses(result)
    blamed = {case_id for each in result.verdict.findings if each.level == "blocked" for case_id in each.case_ids}
    for case in result.verdict.cases:
        test = SubElement(suite, "testcase", classname="evalkit.cases", name=case.case_id)
        test.set("time", f"{seconds[case.case_id]:.3f}")
        tag = _case_tag(case, result.verdict.status, is_blamed=case.hard and case.case_id in blamed)
        _add_outcome(test, tag, case.summary, misses.get(case.case_id, []))
    counts = {name: str(len(suite.findall(f"testcase/{tag}"))) for tag, name in _COUNTED_AS.items()}
    suite.attrib.update(counts, tests=str(len(suite)), time=f"{sum(seconds.values()):.3f}")
    root = Element("testsuites", suite.attrib)
    root.append(suite)
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + _ILLEGAL_IN_XML.sub("", tostring(root, "unicode")) + "\n"


def _add_verdict(suite: Element, result: Result) -> None:
    """Floors, a weakened suite and bad input belong to no one case, so the verdict is a test of its own."""
    verdict = result.verdict
    tag = {"pass": "system-out", "blocked": "failure"}.get(verdict.status, "error")
    label = verdict.status if tag != "error" else f"{verdict.status} (not a regression)"
    details = [*map(_finding_text, verdict.findings), *caveats(result.run.info)]
    test = SubElement(suite, "testcase", classname="evalkit.gate", name="verdict", time="0")
    _add_outcome(test, tag, ": ".join([label, *verdict.reasons[:1]]), details)


def _finding_text(finding: Finding) -> str:
    return f"{finding.level}: {finding.text}"


def _case_tag(case: CaseResult, status: Status, *, is_blamed: bool) -> str:
    if (case.change == "regressed" or is_blamed) and status == "blocked":
        return "failure"
    if case.change == "error":
        return "skipped" if status == "pass" else "error"
    return "system-out"


def _add_outcome(test: Element, tag: str, message: str, details: list[str]) -> None:
    """GitLab shows only the text and Jenkins leads with the message, so the message goes in both."""
    outcome = SubElement(test, tag, {} if tag == "system-out" else {"message": message})
    outcome.text = "\n".join([message, *details])


def _first_misses(result: Result) -> dict[str, list[str]]:
    """What went wrong on the first bad draw of each regressed or errored case."""
    first_bad = {
        case.case_id: next((draw for draw, outcome in case.outcomes.items() if outcome != "pass"), None)
        for case in result.verdict.cases
        if case.change in ("regressed", "error")
    }
    misses = defaultdict(list)
    for draw in result.run.draws:
        if draw.error and first_bad.get(draw.case_id) == draw.draw:
            misses[draw.case_id].append(f"draw {draw.draw}: {draw.error}")
    for score in result.run.scores:
        if first_bad.get(score.case_id) == score.draw and not score.repeat:
            misses[score.case_id] += [f"draw {score.draw}: {miss}" for miss in score.misses]
            low = score.value is not None and not reaches(score.value, result.policy.rule(score.evaluator).pass_at)
            if score.reason and not score.misses and (low or score.status == "error"):
                misses[score.case_id].append(f"draw {score.draw}: {score.evaluator}: {score.reason}")
    return misses
