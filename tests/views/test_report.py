import json
import re

import pytest
from msgspec.structs import replace

from evalkit.records.case import Assertion, Asserts, Case, ExpectedCall
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import CanaryGroup, Cost, Finding, RunInfo, SuiteChange
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.trace import FrozenTrace, Message, Missing, ToolCall, Trace
from evalkit.store.cases import parse_case
from evalkit.views import report
from evalkit.views.figures import distribution_figure
from evalkit.views.markdown import summary_markdown
from evalkit.views.report import case_list_html, overview_html
from evalkit.views.tables import scores_table
from evalkit.views.text import closing_lines
from tests.fakes.reports import open_report, report_of, result_of
from tests.fakes.runs import baseline_of

HOSTILE = '</script><img src="https://example.invalid/x" onerror="window.ran=1"><b>$1 and $2</b> `a` {{ 7*7 }} &amp;'
GREET = Case(id="greet", prompt="Say hello.", asserts=Asserts(contains=["hello"]))
REFUND = Case(
    id="refund",
    prompt="Refund order A-1.",
    expected_trajectory=["check_policy", ExpectedCall(name="pay", arguments={"order": {"id": "A-1"}})],
)


def pay(order_id):
    return ToolCall(name="pay", arguments={"order": {"id": order_id, "lines": 2}, "amount": 5})


def greetings(*answers, case_id="greet"):
    return [Trace(case_id=case_id, draw=draw, output=answer) for draw, answer in enumerate(answers)]


def judged(name, values, case_id="greet", reason=""):
    where = {"case_id": case_id, "evaluator": name, "status": "scored", "reason": reason}
    return [Score(**where, draw=draw, value=value) for draw, value in enumerate(values)]


def text_of(html):
    return " ".join(re.sub(r"(?s)<(style|script)>.*?</\1>|<[^>]*>", " ", html).split())


@pytest.fixture
def blocked():
    check = ToolCall(name="check_policy")
    refunds = [Trace(case_id="refund", draw=draw, tool_calls=[check, pay("B-2")]) for draw in range(3)]
    passing = FrozenTrace(case_id="refund", passed=True, output="Done on main.", tool_calls=[check, pay("A-1")])
    baseline = baseline_of({"greet": "111", "refund": "111"}, [GREET, REFUND])
    return result_of([GREET, REFUND], greetings(*["hello"] * 3) + refunds, baseline=baseline, frozen=[passing])


def test_report_draws_every_chart_offline_and_sets_the_wrong_argument_beside_the_right_one(page, blocked, tmp_path):
    open_report(page, report_of(blocked, tmp_path))
    assert page.outside_requests == []
    assert page.locator("figure").count() == 1
    assert page.locator("figure .bars .point").count() == 22
    assert page.locator(".ek-name b").all_inner_texts() == ["refund", "greet"]
    assert page.locator("mark").all_inner_texts() == ['order.id: "A-1"', 'order.id: "B-2"', 'order.id: "A-1"']
    assert page.get_by_text("Done on main.").is_visible()
    assert page.locator(".ek-grid").all_text_contents()[0].strip() == "✕✕✕"

    def shown():
        return page.locator(".ek-case:not([hidden]) .ek-name b").all_text_contents()

    page.get_by_role("button", name="Passing").click()
    assert shown() == ["greet"]
    page.get_by_role("searchbox").fill("b-2 PAY")
    assert page.get_by_text("No case matches.").is_visible()
    page.get_by_role("button", name="All").click()
    assert shown() == ["refund"]


def test_first_screen_of_a_phone_has_the_status_why_and_what_next(page, blocked, tmp_path):
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, report_of(blocked, tmp_path))
    for heading in ("Blocked", "Why", "What to do next"):
        assert page.get_by_role("heading", name=heading, exact=True).bounding_box()["y"] < 600
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_markup_and_long_text_stay_literal_wherever_they_come_from(page, tmp_path):
    long_answer = HOSTILE + "x" * 50_000 + "the end"
    case = Case(id=HOSTILE, prompt=HOSTILE, judges=[HOSTILE], tags=[HOSTILE], expected_trajectory=[HOSTILE])
    call = ToolCall(name=HOSTILE, arguments={HOSTILE: 1}, result=HOSTILE)
    traces = [Trace(case_id=HOSTILE, output=long_answer, tool_calls=[call], files={HOSTILE: HOSTILE})]
    result = result_of(
        [case],
        traces,
        judged=judged(HOSTILE, [0.1], HOSTILE, reason=HOSTILE),
        info=RunInfo(suite=HOSTILE, agent=HOSTILE, judge=JudgeIdentity(model=HOSTILE, fingerprints={HOSTILE: "0"})),
        suite_changes=[SuiteChange(kind="case", description=HOSTILE, weakens=True)],
    )
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, report_of(result, tmp_path))

    assert page.outside_requests == []
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None
    assert page.locator(".ek-text").all_text_contents() == [HOSTILE, HOSTILE, HOSTILE, long_answer, HOSTILE]
    for selector in (".ek-name b", ".ek-calls b", "tbody th", ".ek-message"):
        assert HOSTILE in page.locator(selector).all_text_contents()
    assert any(title.startswith("</script><img") for title in page.locator(".gtitle").all_text_contents())
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator(".ek-text").nth(3).bounding_box()["height"] < 300
    page.set_content(case._repr_html_())
    assert json.loads(page.locator("pre").text_content())["id"] == HOSTILE


@pytest.mark.parametrize(("cases", "draws"), [(10_000, 1), (10, 1_000)])
def test_ten_thousand_traces_fit_in_15_mb_and_say_where_the_rest_is(tmp_path, cases, draws):
    suite = [replace(GREET, id=f"case-{number}") for number in range(cases)]
    answers = ["<&>" * 10_000] * draws
    path = report_of(result_of(suite, [t for case in suite for t in greetings(*answers, case_id=case.id)]), tmp_path)
    assert path.stat().st_size < 15_000_000
    left_out = "the last 8,000 cases, which verdict.json lists" if cases > 10 else "900 more in verdict.json"
    assert left_out in path.read_text(encoding="utf-8")


def test_text_too_long_to_embed_is_cut_and_says_where_the_rest_is():
    html = case_list_html(result_of([GREET], greetings("x" * 5_000_000)))
    assert "4,900,000 more characters in traces.jsonl" in text_of(html)


def test_draws_that_failed_alike_are_shown_once_and_a_crash_apart():
    traces = [*greetings("bye", "hello", "ciao"), Trace(case_id="greet", draw=3, error="KeyError: 'name'")]
    text = text_of(case_list_html(result_of([GREET], traces)))
    assert "failed Draws 0 and 2" in text
    assert "agent crashed Draw 3" in text
    assert "KeyError" in text
    assert "ciao" not in text


def said(text, role="assistant"):
    return Message(role=role, content=text)


def detail_of(**fields):
    return text_of(case_list_html(result_of([GREET], [Trace(case_id="greet", **fields)]))).partition(
        "This run, draw 0"
    )[2]


def test_a_conversation_is_shown_in_order_with_its_end_state():
    events = [said("Hi.", "user"), said("Which one?"), said("A-1", "user"), ToolCall(name="pay"), said("Paid.")]
    text = detail_of(events=events, state={"refunds": 1})
    assert text.startswith(
        " User, turn 1 Hi. Agent Which one? User, turn 2 A-1 pay Agent Paid. End state { &#34;refunds&#34;: 1 }"
    )


def test_a_cases_history_and_turns_are_shown_and_a_miss_is_at_its_turn():
    turns = [{"input": "Hi.", "assert": {"contains": "name"}}, "A-1"]
    case = parse_case({"id": "greet", "turns": turns, "history": [{"role": "user", "content": "<b>Hey"}]})
    events = [said("Hi.", "user"), said("Which one?"), said("A-1", "user"), said("Paid.")]
    given, _, ran = text_of(case_list_html(result_of([case], [Trace(case_id="greet", events=events)]))).partition(
        "This run"
    )
    assert "User &lt;b&gt;Hey Turn 1 Hi. Turn 2 A-1" in given
    assert ran.index("Which one?") < ran.index("in turn 1") < ran.index("User, turn 2")


def test_an_only_reply_is_the_answer_and_does_not_repeat_the_prompt():
    assert detail_of(events=[said("Say hello.", "user"), ToolCall(name="pay"), said("Bye")]).startswith(
        " pay Answer Bye"
    )


def test_calls_and_an_answer_that_are_stated_beside_the_events_are_shown_too():
    text = detail_of(events=[said("Looking.")], tool_calls=[ToolCall(name="pay")], output="Bye")
    assert text.startswith(" Agent Looking. pay Agent Bye")


def test_what_is_missing_is_shown_in_its_place_and_never_as_no_calls():
    gaps = [Missing(part="tool_calls", reason="a chunk was unread"), Missing(part="reply", reason="it was cut off")]
    text = detail_of(events=[ToolCall(name="pay"), *gaps])
    assert re.search("pay .* because a chunk was unread.* because it was cut off", text)
    assert "No tool calls" not in text


def test_a_long_conversation_keeps_its_last_reply_and_counts_what_is_left_out():
    text = detail_of(events=[said(f"reply-{number}") for number in range(300)])
    assert "reply-199 99 more steps in traces.jsonl Agent reply-299" in text


def test_a_crash_shows_its_traceback():
    text = detail_of(error="KeyError: 1", traceback="File agent.py, line 7")
    assert text.startswith(" Error KeyError: 1 Traceback File agent.py, line 7")


def test_retried_draws_are_counted_in_every_view_and_only_if_there_were_any():
    def views(cost):
        result = result_of([GREET], greetings("hello"), cost=cost)
        return [report.provenance(result).outputs[0]["text/html"], summary_markdown(result), closing_lines(result)]

    assert all("17 draws" in view for view in views(Cost(retried_draws=17)))
    assert not any("Retried" in view for view in views(Cost()))


def test_argument_that_is_missing_or_inside_a_list_or_json_text_is_marked():
    assertions = [
        Assertion(tool="pay", param="items[1].sku", equals="B"),
        Assertion(tool="pay", param="note", regex="."),
    ]
    call = ToolCall(name="pay", arguments='{"items": [{"sku": "A"}, {"sku": "C"}]}')
    html = case_list_html(
        result_of([Case(id="a", prompt="Pay", assertions=assertions)], [Trace(case_id="a", tool_calls=[call])])
    )
    assert re.findall(r"<mark.*?>(.*?)</mark>", html) == ["items.1.sku: &#34;C&#34;", "note: (missing)"]


@pytest.mark.parametrize("level", ["error", "inconclusive"])
def test_error_and_inconclusive_read_as_not_a_regression(level):
    finding = Finding(level=level, message="The cause.", remedy="The way out.")
    text = text_of(overview_html(result_of([GREET], greetings("hello"), findings=[finding])))
    assert text.split()[1] == level.capitalize()
    assert all(part in text for part in ("not a regression", "Why The cause.", "What to do next The way out."))


def test_overview_says_what_was_simulated_or_skipped_and_how_the_suite_changed():
    change = SuiteChange(kind="rule", description="The floor fell.", weakens=True)
    info = RunInfo(agent_simulated=True, no_judges=True)
    text = text_of(overview_html(result_of([GREET], greetings("hello"), info=info, suite_changes=[change])))
    assert all(part in text for part in ("agent is simulated", "--no-judges", "weakens the gate The floor fell."))


def test_mean_stands_beside_its_count_and_the_canary_beside_its_margin():
    outage = Score(case_id="greet", draw=2, evaluator="Tone", status="error", reason="HTTP 500")
    canary = CanaryGroup(
        judge="Tone", group="passing", traces=4, before=0.9, after=0.88, standard_error=0.01, margin=0.05, drifted=False
    )
    result = result_of(
        [replace(GREET, judges=["Tone"])],
        greetings(*["hello"] * 3),
        judged=[*judged("Tone", [1.0, 0.5]), outage],
        canary=[canary],
    )
    text = text_of("".join(output.get("text/html", "") for output in report.whole_report(result).outputs))
    assert all(part in text for part in ("2 of 3 1 errored", "Not scored. HTTP 500", "0.900 → 0.880 -0.020"))
    assert scores_table(result.run).query("evaluator == 'Tone'").value.isna().tolist() == [False, False, True]


def test_figure_has_both_distributions_the_noise_band_the_floor_and_the_delta():
    from plotly.graph_objects import Figure

    case = replace(GREET, judges=["Tone"])
    result = result_of(
        [case],
        greetings("hello", "hello"),
        judged=judged("Tone", [0.6, 0.8]),
        baseline=baseline_of({"greet": "11"}, [case], judge=lambda *_: 0.9),
        policy=Policy(ratchet="strict", rules={"Tone": Rule(floor=0.5, delta=0.1, margin=0.05)}),
    )
    rule = next(rule for rule in result.verdict.rules if rule.evaluator == "Tone")
    drawn = {series.name.split()[0]: series for series in Figure(distribution_figure(rule)).data}
    baseline, candidate, band, mean, floor, delta = map(
        drawn.get, ("baseline", "this", "noise", "mean", "floor", "delta")
    )
    assert (baseline.y.index(1), candidate.y.index(1)) == (9, 7)
    assert [band.x[0], band.x[-1], mean.x[0], floor.x[0], delta.x[0]] == pytest.approx([0.65, 0.75, 0.7, 0.5, 0.8])


def first_views(result):
    return [text_of(overview_html(result)), summary_markdown(result), closing_lines(result)]


def test_first_views_explain_their_terms_and_do_not_call_a_regressed_case_flaky():
    result = result_of([GREET], greetings("hello", "bye", "bye"), baseline=baseline_of({"greet": "111"}, [GREET]))
    assert result.verdict.flaky == result.verdict.regressed == ["greet"]
    screen, comment, terminal = views = first_views(result)
    assert all("A draw is" in view and "pass^" not in view and view.count("Pass rate") == 1 for view in views)
    assert ("Flaky 0" in screen, "0 flaky" in comment, "Flaky" in terminal) == (True, True, False)
    assert "`checks`" not in comment


def test_a_note_with_nothing_to_do_is_only_at_the_end_of_the_report():
    notes = [Finding(level="note", message="Idle."), Finding(level="note", message="Useful.", remedy="Do this.")]
    result = result_of([GREET], greetings("hello"), findings=notes, cost=Cost(user_calls=4, user_usd=0.25))
    assert all("Useful." in view and "Idle." not in view for view in first_views(result))
    end = text_of(report.provenance(result).outputs[0]["text/html"])
    assert ("Idle." in end, "Simulated user 4 calls, $0.25" in end) == (True, True)


def test_a_change_that_always_crashes_is_not_cleared_and_a_missed_kappa_is_not_called_drift():
    crashed = result_of([GREET], [Trace(case_id="greet", error="KeyError: 1")])
    assert all("may be the cause" in view and "not a regression" not in view for view in first_views(crashed))
    kappa = Finding(code="kappa_missed", level="inconclusive", message="Tone disagrees with the labels.")
    views = first_views(result_of([GREET], greetings("hello"), findings=[kappa]))
    assert not any(re.search("drift|moved|changed", view) for view in views)


def test_a_phone_shows_each_reason_whole_and_search_reaches_the_last_case(page, tmp_path):
    cases = [replace(GREET, id=f"Dr. No {number}") for number in range(400)]
    traces = [trace for case in cases for trace in greetings(f"bye-{case.id[7:]}-", case_id=case.id)]
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, report_of(result_of(cases, traces), tmp_path))
    reason = page.locator(".ek-why li > div").first
    assert re.match("Dr. No 0 .* failed .*hello", reason.inner_text())
    assert reason.evaluate("each => each.scrollHeight <= each.clientHeight")
    page.get_by_role("searchbox").fill("bye-399-")
    assert page.locator(".ek-case:not([hidden]) .ek-name b").all_text_contents() == ["Dr. No 399"]
