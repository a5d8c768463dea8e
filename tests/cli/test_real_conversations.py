"""100 conversations of gpt-4o with simulated airline customers, published by the authors of tau-bench."""

import json

import evalkit

CORPUS_FILE = "traces/openai-chat-tau-airline-gpt4o-trials01.json"


def test_real_conversations_go_through_the_gate_to_a_verdict_and_a_report(shared, make_suite, run_evalkit, tmp_path):
    records = json.loads((shared / "corpus" / CORPUS_FILE).read_text())
    expected = json.loads((shared / "corpus/expected.json").read_text())["traces"][CORPUS_FILE]["sessions"]
    cases = {}
    for record in records:
        wanted = [
            {"name": action["name"], "arguments": action["kwargs"]} for action in record["info"]["task"]["actions"]
        ]
        checks = {"expected_trajectory": wanted, "trajectory_match": "any_order"}
        cases[record["task_id"]] = {
            "id": str(record["task_id"]),
            "input": record["info"]["task"]["instruction"],
            **(checks if wanted else {"assert": {"must_not_call": ["book_reservation", "cancel_reservation"]}}),
        }
    suite, traces = make_suite(cases.values()), shared / "corpus" / CORPUS_FILE

    assert run_evalkit("baseline", suite, "--traces", traces).returncode == 0
    assert run_evalkit("gate", suite, "--traces", traces, "--out", tmp_path / "same").returncode == 0
    assert (tmp_path / "same/report.html").stat().st_size > 100_000
    stored = {(trace.case_id, trace.draw): trace for trace in evalkit.read_traces(tmp_path / "same/traces.jsonl")}
    assert len(stored) == len(expected) == 100
    for session in expected:
        trace = stored[str(session["task_id"]), session["trial"]]
        assert [call.name for call in trace.tool_calls] == session["tools"]
        assert (trace.tool_calls[0].arguments if trace.tool_calls else None) == session["first_call_args"]
        assert session["final_answer_contains"] in trace.output

    renamed = tmp_path / "renamed.json"
    renamed.write_text(
        json.dumps([{**record, "info": {}} for record in records]).replace("get_reservation_details", "x")
    )
    result = evalkit.gate(suite, traces=[renamed])
    assert result.status == "blocked"
    assert all("get_reservation_details" in json.dumps(cases[int(case_id)]) for case_id in result.regressed)
