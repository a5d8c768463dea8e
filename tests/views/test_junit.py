import pytest
from junitparser import Error, Failure, JUnitXml

from evalkit.records.run import Finding, Run
from evalkit.records.score import Miss, Score
from evalkit.records.trace import Draw
from evalkit.views.junit import junit_xml
from tests.fakes.ci_results import case_result, result_of


def parsed(result):
    (suite,) = JUnitXml.fromstring(junit_xml(result).encode())
    return suite, {test.name: test for test in suite}


def test_a_regression_is_a_failure_that_names_the_miss():
    miss = Miss(check="must_call", expected="a call of lookup", actual="there was none")
    run = Run(
        draws=[Draw(case_id="refund", draw=draw, latency_s=1.25) for draw in (0, 1)],
        scores=[Score(case_id="refund", draw=0, evaluator="checks", status="scored", value=0, misses=(miss,))],
    )
    cases = [case_result("refund", "regressed"), case_result("flaky", "dipped"), case_result("down", "error")]
    suite, tests = parsed(result_of("blocked", run=run, cases=cases))
    (failure,) = tests["refund"].result
    assert isinstance(failure, Failure)
    assert failure.text == f"{failure.message}\ndraw 0: must_call: expected a call of lookup, but there was none"
    assert tests["refund"].time == 2.5
    assert tests["flaky"].is_passed
    assert isinstance(tests["down"].result[0], Error)
    assert (suite.tests, suite.failures, suite.errors) == (4, 2, 1)


@pytest.mark.parametrize(("status", "kind"), [("blocked", Failure), ("error", Error), ("inconclusive", Error)])
def test_a_verdict_with_no_cases_is_still_red(status, kind):
    _, tests = parsed(result_of(status, findings=[Finding(level=status, message="the cause", remedy="the way out")]))
    (outcome,) = tests["verdict"].result
    assert isinstance(outcome, kind)
    assert "the cause" in outcome.message
    assert "the way out" in outcome.text


def test_a_pass_has_no_failure_or_error():
    cases = [case_result(change, change) for change in ("regressed", "dipped", "error", "fixed", "new", "same")]
    suite, _ = parsed(result_of("pass", cases=cases))
    assert (suite.tests, suite.failures, suite.errors) == (7, 0, 0)


def test_characters_that_xml_forbids_are_dropped_and_markup_stays_text():
    _, tests = parsed(result_of("blocked", cases=[case_result('a"<b>', "regressed", "\x1b[31m]]>\x00 <é&\ud800")]))
    assert tests['a"<b>'].result[0].message == "]]> <é&"
