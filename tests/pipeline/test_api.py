import asyncio
import json

import pytest

import evalkit

CASE = {"id": "a", "input": "Refund A-1", "expected_trajectory": ["pay"]}


def pay(prompt):
    return {"output": "ok", "tool_calls": [{"name": "pay"}], "session_id": "s1"}


def test_cases_and_traces_may_be_paths_dicts_or_records_made_by_hand(make_suite):
    by_hand = evalkit.Trace(case_id="a", tool_calls=[{"name": "pay"}], output="ok")
    assert evalkit.run_gate(make_suite([CASE]) / "cases.jsonl", traces=[by_hand]).status == "pass"
    case = evalkit.Case(id="a", prompt="Refund A-1", asserts={"must_match": "ok"})
    result = evalkit.run_gate([case], traces=[{"case_id": "a", "output": "ok"}, {"case_id": "a", "output": "no"}])
    assert (result.status, result.scores.value.tolist()) == ("blocked", [1, 0])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"cases": [evalkit.Case(id="a", prompt="a", judges=["Tone"], weight=-1)]}, "cases[0]: weight is -1"),
        ({"traces": [{"case_id": "a", "tool_calls": ["pay"]}]}, "traces[0]: tool_calls[0]"),
        ({"baseline": {"a": 1}}, "record_baseline"),
        ({"cases": None}, "NoneType"),
    ],
)
def test_a_wrong_argument_is_an_error_result(arguments, said):
    verdict = evalkit.run_gate(**{"cases": [CASE], "agent": pay, **arguments}).verdict
    assert (verdict.status, said in verdict.reasons[0]) == ("error", True)


def test_plain_words_in_a_secret_variable_rename_no_case_and_no_key(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "lighthouse")
    monkeypatch.setenv("SORT_KEY", "session_id")
    cases = [CASE | {"id": name} for name in ("lighthouse-tour", "sk-refund-late-delivery-001")]
    evalkit.record_baseline(cases, pay, out=tmp_path)
    result = evalkit.run_gate(cases, pay, baseline=tmp_path, out=tmp_path / "out")
    assert (result.status, result.verdict.warnings) == ("pass", [])
    first = evalkit.read_traces(tmp_path / "out/traces.jsonl")[0]
    assert (first.case_id, first.session_id) == ("lighthouse-tour", "s1")


def test_an_id_that_holds_a_real_secret_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "x9Yz" * 4)
    verdict = evalkit.run_gate([CASE | {"id": "login-" + "x9Yz" * 4}], pay).verdict
    assert verdict.reasons == ['case "login-[REDACTED]": the id holds a secret, or looks like a key; rename the case']


def test_a_damaged_canary_is_found_before_any_draw(tmp_path):
    evalkit.record_baseline([CASE], pay, out=tmp_path)
    (tmp_path / "frozen.jsonl").write_text('{"case_id": "a", "passed": true, "scores": {"Tone": [NaN]}}\n')
    prompts = []
    verdict = evalkit.run_gate([CASE], prompts.append, baseline=tmp_path).verdict
    assert (verdict.status, prompts) == ("error", [])
    assert "frozen.jsonl:1: scores.Tone[0] is NaN" in verdict.reasons[0]
    assert "restore it from git" in verdict.reasons[1]


def test_scores_show_in_a_notebook_whole_and_literal_even_once_filtered():
    answer = "<b>It costs between $1 and $2, as far as anybody here can tell.</b>"
    scores = evalkit.run_gate([{"id": "a", "input": "a", "assert": {"equals": "free"}}], lambda prompt: answer).scores
    html = scores[scores.value == 0]._repr_html_()
    assert "&lt;b&gt;It costs between $1 and $2, as far as anybody here can tell.&lt;/b&gt;" in html
    assert "mathjax_ignore" in html


@pytest.mark.parametrize(
    "extra",
    [
        {"error": ""},
        {"error": False, "session_id": 5, "input_tokens": 12.0},
        {"command": "pytest", "model": {"name": "m"}, "prompt": ["hi"], "unavailable": "no"},
        {"round": 2, "shard": "1/2"},
        {"tool_calls": [{"name": "pay", "error": {"code": 404}}]},
    ],
)
def test_keys_and_habits_of_the_program_that_wrote_a_trace_change_no_verdict(tmp_path, extra):
    lines = [json.dumps({"case_id": "a", "draw": draw, **pay(""), **extra}) for draw in range(3)]
    (tmp_path / "traces.jsonl").write_text("\n".join(lines))
    verdict = evalkit.run_gate([CASE], traces=tmp_path / "traces.jsonl").verdict
    assert (verdict.status, verdict.score, verdict.k) == ("pass", 1, 3)


def test_a_python_judge_is_asked_again_after_a_lost_connection_and_cannot_alter_the_trace():
    faults = [ConnectionResetError()]

    def judge(name, case, trace):
        last = trace.tool_calls.pop()
        if faults:
            raise faults.pop()
        return float(last.name == "pay")

    result = evalkit.run_gate([CASE | {"judges": ["Tone", "Tact"]}], pay, judge=judge, draws=1)
    assert (result.status, result.verdict.cost.judge_calls) == ("pass", 3)
    assert [len(trace.tool_calls) for trace in result.traces] == [1]


def test_a_judge_that_raises_no_ordinary_exception_is_still_an_error_result():
    async def judge(name, case, trace):
        raise asyncio.CancelledError

    assert evalkit.run_gate([CASE | {"judges": ["Tone"]}], pay, judge=judge).status == "error"


def test_a_trace_with_no_case_id_finds_its_case_by_its_input(tmp_path):
    (tmp_path / "log.jsonl").write_text(f"{json.dumps({'input': CASE['input'], **pay('')})}\n" * 2)
    verdict = evalkit.run_gate([CASE], traces=tmp_path / "log.jsonl").verdict
    assert (verdict.status, verdict.k) == ("pass", 2)
