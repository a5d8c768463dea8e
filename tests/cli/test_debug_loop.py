"""`evalkit try`, `--case`, the pytest plugin, and the Python API's callables."""

import json
import subprocess
import sys

import pytest

import evalkit

AGENT = """
from pathlib import Path
def lookup(): raise KeyError("order")
def answer(prompt, session):
    with Path(__file__).with_name("calls.log").open("a") as log:
        log.write(session.case.id + "\\n")
    if prompt == "crash":
        lookup()
    calls = [{"name": "find", "arguments": {"id": 7}, "result": "shipped"}]
    return {"output": f"{prompt} after {len(session.messages)}", "tool_calls": calls, "state": {"rows": 1}}
def score(name, case, trace):
    return 0.9, "It is polite."
"""
TOML = '[agent]\npython = "agent.py:answer"\n[judge]\npython = "agent.py:score"\n'
CASES = [
    {"id": "refund-chat", "turns": ["hi", "more"], "assert": {"must_match": "more after"}, "judges": ["Tone"]},
    {"id": "refund-late", "input": "late", "expected_trajectory": ["find"]},
    {"id": "wrong[1]", "input": "x", "assert": {"contains": "y"}, "judges": ["Tone"]},
    {"id": "crash", "input": "crash", "expected_trajectory": []},
]


@pytest.fixture
def suite(make_suite):
    return make_suite(CASES, TOML, {"agent.py": AGENT})


def drawn(suite):
    return set((suite / "calls.log").read_text().split())


@pytest.mark.parametrize(
    ("case", "exit_code", "shown"),
    [
        (
            "refund-chat",
            0,
            ["User     hi", 'Call     find {"id": 7}', "gave   shipped", "User     more", "It is polite"],
        ),
        ("wrong[1]", 1, ['State    {"rows": 1}', "FAIL     contains", "pass     Tone"]),
        ("crash", 1, ["Traceback", "in lookup", "KeyError: 'order'"]),
    ],
)
def test_try_shows_one_draw_in_full(suite, run_evalkit, case, exit_code, shown):
    done = run_evalkit("try", suite, case)
    assert done.returncode == exit_code
    assert [text for text in shown if text not in done.stdout] == []
    assert (drawn(suite), (suite / ".evalkit").exists()) == ({case}, False)


@pytest.mark.parametrize(("case", "said"), [("refund-lat", 'did you mean "refund-late"'), ("refund-*", "name one")])
def test_try_needs_exactly_one_case(suite, run_evalkit, case, said):
    done = run_evalkit("try", suite, case)
    assert (done.returncode, said in done.stderr) == (2, True)


@pytest.mark.parametrize("flags", [[], ["--no-report"]])
def test_case_picks_by_id_or_glob_and_the_run_says_that_it_is_partial(suite, run_evalkit, flags):
    done = run_evalkit("gate", suite, "--case", "refund-*", "--case", "refund-late", *flags)
    assert (done.returncode, "partial" in done.stdout, drawn(suite)) == (0, True, {"refund-chat", "refund-late"})
    assert "partial" in (suite / ".evalkit/gate/summary.md").read_text()
    assert "partial" in repr(again := evalkit.gate(suite, saved=suite / ".evalkit/gate"))
    assert again


@pytest.mark.parametrize("options", [{"cases": ["refund-late", "nothing*"]}, {"cases": ["crash"], "base": "main"}])
def test_case_is_refused_if_it_fits_nothing_or_comes_with_a_base(suite, options):
    assert evalkit.gate(suite, **options).status == "error"
    assert not (suite / "calls.log").exists()


def run_pytest(suite, *options):
    command = [sys.executable, "-m", "pytest", "-p", "evalkit.pytest_plugin", "-rA", *options]
    return subprocess.run(command, cwd=suite.parent, capture_output=True, text=True)


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
def test_pytest_runs_one_gate_and_fails_the_cases_that_block(suite, options):
    done = run_pytest(suite, "--evalkit", "suite", *options)
    assert (done.returncode, "2 failed, 2 passed" in done.stdout) == (1, True)
    assert "FAILED suite::wrong[1]" in done.stdout
    assert 'expected an answer containing "y"' in done.stdout
    cost = json.loads((suite / ".evalkit/gate/verdict.json").read_text())["cost"]
    assert len((suite / "calls.log").read_text().split()) == cost["agent_calls"]


def test_pytest_pays_only_for_selected_cases_and_a_missed_floor_fails_it(suite):
    assert run_pytest(suite, "--evalkit", "suite", "-k", "refund").returncode == 0
    assert drawn(suite) == {"refund-chat", "refund-late"}
    (suite / "evalkit.toml").write_text(TOML + "[rules.latency]\nceiling = 0\non_miss = 'fail'")
    assert run_pytest(suite, "--evalkit", "suite", "-k", "refund").returncode == 1
    (suite / "cases.jsonl").write_text("{")
    assert "cases.jsonl:1" in run_pytest(suite, "--evalkit", "suite").stdout


def test_the_plugin_loads_nothing_else_without_its_option(suite):
    names = "sorted(name for name in sys.modules if name.startswith('evalkit'))"
    (suite.parent / "test_it.py").write_text(
        f"import sys\ndef test_it(): assert {names} == ['evalkit', 'evalkit.pytest_plugin']"
    )
    assert run_pytest(suite).returncode == 0


def test_the_api_takes_checks_a_fixture_and_a_user_as_callables():
    def fixture(case):
        yield case.context["word"]

    def agent(prompt, session):
        return f"{prompt} {session.fixture}"

    def user(case, messages):
        return None if messages else "say"

    def case(word, wanted):
        checks = [lambda trace: trace.output == f"say {wanted}", lambda trace, case: case.id == word]
        return {"id": word, "user": "Ask once.", "context": {"word": word}, "assert": {"python": checks}}

    result = evalkit.run_gate([case("a", "a"), case("b", "c")], agent, fixture=fixture, user=user, draws=1)
    assert (result.status, result.regressed, result.verdict.cost.user_calls) == ("blocked", ["b"], 4)


@pytest.mark.parametrize("cap", [{"max_calls": 2}, {"max_usd": 0.02}])
def test_the_api_has_the_spend_caps(cap):
    case = {"id": "a", "input": "a", "assert": {"contains": "ok"}}
    verdict = evalkit.run_gate([case], lambda _: {"output": "ok", "cost_usd": 0.01}, concurrency=1, **cap).verdict
    assert (verdict.status, verdict.cost.agent_calls) == ("error", 2)
    with pytest.raises(evalkit.EvalkitError, match="spend cap"):
        evalkit.record_baseline([case], lambda _: {"output": "ok", "cost_usd": 0.01}, concurrency=1, **cap)
