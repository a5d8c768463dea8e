import pytest

from evalkit.policy import decide
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run, RunInfo
from evalkit.records.verdict import Result
from evalkit.records.wording import log_line
from evalkit.views.text import closing_lines
from tests.fakes.runs import baseline_of, recorded


def lines_for(run, baseline=None, out=None):
    policy = Policy(ratchet="strict")
    result = Result(run=run, baseline=baseline, policy=policy, verdict=decide(run, baseline, policy), out=out)
    return [" ".join(line.split()) for line in closing_lines(result).splitlines()]


def test_it_ends_with_the_score_the_cases_the_status_and_the_report(tmp_path):
    (tmp_path / "report.html").touch()
    baseline = baseline_of({"a": "111", "b": "111", "c": "000", "d": "111"})
    lines = lines_for(recorded({"a": "000", "b": "101", "c": "111", "d": "111"}), baseline, tmp_path)
    assert lines[-5:] == [
        "Pass rate: 0.750 before, 0.500 after (a case counts if 3 draws in a row pass)",
        "Fixed: c",
        "Regressed: a and b",
        "Status: blocked (exit 1). This change should not merge yet.",
        f"Report: {tmp_path / 'report.html'}",
    ]
    assert sum(line.startswith("Next:") for line in lines) == 1


def test_a_thousand_regressions_take_a_few_lines():
    ids = [f"case-{number}" for number in range(1000)]
    lines = lines_for(recorded(dict.fromkeys(ids, "000")), baseline_of(dict.fromkeys(ids, "111")))
    assert len(lines) < 20
    assert any(line.startswith("Next:") for line in lines)
    assert any(line.endswith("and 992 more") for line in lines)


def test_every_input_problem_is_listed_and_none_is_called_a_regression():
    lines = lines_for(Run(findings=[Finding(level="error", message=f"cases.jsonl:{line}") for line in range(30)]))
    assert sum(line.startswith("error: cases.jsonl:") for line in lines) == 30
    assert "not a regression" in lines[-1]


def test_simulation_and_skipped_judges_are_said():
    lines = lines_for(recorded({"a": "111"}, info=RunInfo(agent_simulated=True, no_judges=True)))
    assert {"The agent is simulated.", "Code checks only: no judge was run (--no-judges)."} <= set(lines)


def test_case_id_cannot_command_the_terminal_or_the_runner():
    printed = "\n".join(lines_for(recorded({"x\n::error::boo\r##[error]\x1b[2J": "000"})))
    assert not any(command in printed for command in ("::error", "##[", "\x1b", "\r"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("  ::add-mask::x", "  : :add-mask::x"),
        (":::error::x", ": : :error::x"),
        ("a ##vso[task.complete]", "a ## vso[task.complete]"),
        ("\x9b2J \u202egnp.exe \ud800", "\\x9b2J \\u202egnp.exe \\ud800"),
        ("tests/a.py::test_b costs 5 € ## fine", "tests/a.py::test_b costs 5 € ## fine"),
    ],
    ids=["indented", "doubled", "azure", "invisible", "ordinary"],
)
def test_log_line_defuses_commands_and_leaves_ordinary_text(text, shown):
    assert log_line(text) == shown
