import html
import re

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options

from evalkit.records.run import Cost, Finding, Run, RunInfo, SuiteChange
from evalkit.views.markdown import literal, summary_markdown
from tests.fakes.ci_results import case_result, result_of, rule_result

HOSTILE = [
    "@octocat @org/team #12 GH-7 :tada: costs $1 or $x$",
    "<img src=x onerror=alert(1)> <!-- evalkit --> </table> &lt; &#64;octocat",
    "[click](https://example.com) ![x](//example.com) www.example.com a@example.com <https://example.com>",
    "**bold** _thin_ __init__ ~~gone~~ `code` a | b \\* [^1]",
    "# heading",
    "12. item",
    "- [ ] task",
    "> quote",
    "```",
    "::error::forged ##[error]forged",
]


def rendered(markdown):
    """As GitHub's own parser reads it, with raw HTML let through."""
    return cmarkgfm.github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)


def result_quoting(text, count=1):
    levels = ["blocked", "warning", "note"]
    return result_of(
        "blocked",
        run=Run(
            info=RunInfo(tier=text), suite_changes=[SuiteChange(kind="case", description=text, weakens=False)] * count
        ),
        findings=[Finding(level=level, message=text, remedy=text) for level in levels] * count,
        cases=[case_result(text, "regressed", text)] * count,
        rules=[rule_result(text, [0.5])] * count,
    )


def test_summary_shows_scores_cases_rules_and_cost():
    summary = summary_markdown(
        result_of(
            "blocked",
            score=0.75,
            baseline_score=1.0,
            k=1,
            cases=[case_result("greeting", "fixed"), case_result("late_refund", "regressed")],
            rules=[rule_result("Helpfulness", [0.0, 0.95, 0.95, 1.0])],
            cost=Cost(agent_calls=24, judge_calls=1200, judge_usd=0.5, runtime_minutes=3.25, polling_minutes=0.0),
        )
    )
    assert "1.000 → **0.750**" in summary
    assert summary.index("**regressed** `late_refund`") < summary.index("**fixed** `greeting`")
    assert "| 0.700 (0.600 to 0.800) | 0.900 → 0.700 | floor 0.8, delta 0.1, fail | 10 of 12, 2 skipped |" in summary
    assert "`▃········█` now<br>`·········█` baseline" in summary
    assert "24 agent calls (price unknown), 1,200 judge calls (0.5000 USD), 3.2 runtime minutes, 0.0 polling" in summary


@pytest.mark.parametrize(("status", "said"), [("error", True), ("inconclusive", True), ("blocked", False)])
def test_only_a_block_reads_as_a_regression(status, said):
    assert ("not a regression" in summary_markdown(result_of(status))) == said


def test_summary_says_what_was_simulated_or_left_out():
    summary = summary_markdown(result_of("pass", run=Run(info=RunInfo(agent_simulated=True, no_judges=True))))
    assert "The agent is simulated" in summary
    assert "--no-judges" in summary


@pytest.mark.parametrize("text", HOSTILE)
def test_agent_text_reads_as_written(text):
    page = rendered(literal(text)).removeprefix("<p>").removesuffix("</p>\n")
    assert html.unescape(page).replace("\u200b", "") == text


@pytest.mark.parametrize("text", [*HOSTILE, "first\n\n# second\r\n  ::warning::third\u2028| x |\x1b[31m"])
def test_agent_text_adds_no_markup_mention_or_command(text):
    summary = summary_markdown(result_quoting(text))
    plain = summary_markdown(result_quoting("plain words"))
    assert re.findall(r"<[^>]*>", rendered(summary)) == re.findall(r"<[^>]*>", rendered(plain))
    assert not re.search(r"@\w|#\d|GH-\d|://|:tada:|\s\$", html.unescape(rendered(summary)))
    assert not re.search(r"::|##\[|<!--|\x1b", summary)


def test_our_own_commands_can_be_copied():
    assert literal("Run `evalkit baseline --new`.") == "Run `evalkit baseline --new`."


@pytest.mark.parametrize("text", ["&" * 5000, "short"], ids=["long", "short"])
def test_a_huge_result_fits_in_a_comment_and_says_what_it_left_out(text):
    summary = summary_markdown(result_quoting(text, count=2000))
    assert len(summary) < 62_000
    assert len(re.findall(r"and 1,9\d\d more in the report", summary)) == 6
    assert "Cost of this gate" in summary
