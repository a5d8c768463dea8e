import asyncio
import json
import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit.pipeline.baseline import update_baseline
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged

CASES = [{"id": name, "input": name, "assert": {"must_match": "^ok"}} for name in ("a", "b", "c")]
AGENT = '[agent]\npython = "agent.py:answer"\n'
COUNTING_AGENT = """
from pathlib import Path
def answer(prompt):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(prompt)
    return "ok"
"""
OUTPUTS = {"verdict.json", "traces.jsonl", "scores.jsonl", "summary.md", "junit.xml"}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def recording(path, outputs):
    rows = [
        {"case_id": id, "draw": draw, "output": text} for id, each in outputs.items() for draw, text in enumerate(each)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def coding_rules(tmp_path):
    return shutil.copytree(
        packaged("data/coding-rules"), tmp_path / "coding rules", ignore=shutil.ignore_patterns(".*")
    )


def test_one_fix_that_harms_three_cases_is_blocked(coding_rules):
    verdict = evalkit.gate(coding_rules, traces=[coding_rules / "after.jsonl"]).verdict
    assert (verdict.status, round(verdict.baseline_score, 3), verdict.score, verdict.k) == ("blocked", 0.833, 0.5, 3)
    assert verdict.fixed == ["invoice-route"]
    assert sorted(verdict.regressed) == ["bulk-archive", "index-migration", "test-fixtures"]
    assert sorted(verdict.flaky) == ["bulk-archive", "index-migration"]
    assert evalkit.gate(coding_rules, traces=[coding_rules / "before.jsonl"]).status == "pass"


def test_first_draws_alone_hide_a_regression(coding_rules):
    firsts = [trace for trace in evalkit.read_traces(coding_rules / "after.jsonl") if trace.draw == 0]
    cases = evalkit.read_cases(coding_rules / "cases.jsonl")
    result = evalkit.run_gate(cases, traces=firsts, baseline=coding_rules, ratchet="strict")
    assert round(result.verdict.score, 3) == 0.667


def test_the_threshold_table_blocks_a_drop_from_094_to_082_on_the_delta(tmp_path):
    suite = packaged("data/thresholds")
    assert evalkit.gate(suite, traces=[suite / "main.jsonl"], out=tmp_path).status == "pass"
    verdict = evalkit.gate(suite, traces=[suite / "candidate.jsonl"], out=tmp_path).verdict
    [reason] = verdict.reasons
    assert verdict.status == "blocked"
    assert all(word in reason for word in ("GoalSuccessRate", "0.94", "0.82", "delta"))
    assert any("Helpfulness" in warning for warning in verdict.warnings)


def test_the_python_call_blocks_a_broken_case_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    baseline = evalkit.record_baseline(CASES, lambda prompt: "ok")
    same = evalkit.run_gate(CASES, lambda prompt: "ok", baseline=baseline)
    worse = evalkit.run_gate(CASES, lambda prompt: "no" if prompt == "b" else "ok", baseline=baseline)
    assert (same.status, same.regressed, worse.status, worse.regressed) == ("pass", [], "blocked", ["b"])
    assert set(worse.scores.query("value == 0").case_id) == {"b"}
    assert list(tmp_path.iterdir()) == []


def test_an_async_agent_runs_inside_a_running_loop_and_results_keep_the_order_of_cases():
    async def agent(prompt):
        await asyncio.sleep({"a": 0.03, "b": 0.01, "c": 0}[prompt])
        return f"ok {prompt}"

    async def in_a_notebook():
        return evalkit.run_gate(CASES, agent)

    traces = asyncio.run(in_a_notebook()).traces
    assert [(trace.case_id, trace.output) for trace in traces] == [(id, f"ok {id}") for id in "aaabbbccc"]


def test_only_survivors_are_judged_but_a_hard_judge_sees_every_trace():
    seen = []

    def judge(name, case, trace):
        seen.append((name, trace.output))
        return 1.0

    case = {**CASES[0], "judges": ["Correctness", "Harmfulness"]}
    traces = [evalkit.Trace(case_id="a", output="ok"), evalkit.Trace(case_id="a", draw=1, output="no")]
    evalkit.run_gate([case], traces=traces, judge=judge)
    assert sorted(seen) == [("Correctness", "ok"), ("Harmfulness", "no"), ("Harmfulness", "ok")]


def test_judging_starts_while_other_draws_are_still_running():
    judged = asyncio.Event()

    async def agent(prompt):
        if prompt == "b":
            await asyncio.wait_for(judged.wait(), 20)
        return "ok"

    async def judge(name, case, trace):
        judged.set()
        return 1.0

    result = evalkit.run_gate([{**case, "judges": "Correctness"} for case in CASES], agent, judge=judge)
    assert [draw.error for draw in result.run.draws] == [None] * 9


def test_a_drifted_judge_is_inconclusive_from_python_too():
    shift = 0.0

    def judge(name, case, trace):
        return 0.9 - shift

    cases = [{**case, "judges": "Correctness"} for case in CASES]
    baseline = evalkit.record_baseline(cases, lambda prompt: "ok", judge=judge)
    shift = 0.6
    assert evalkit.run_gate(cases, lambda prompt: "ok", judge=judge, baseline=baseline).status == "inconclusive"


@pytest.mark.parametrize(
    ("cases", "toml", "options", "cause"),
    [
        ([], "", {}, "no cases"),
        ([{**CASES[0], "judges": "Correctness"}], "", {}, "no judge is set"),
        ([{**CASES[0], "judges": "Correctness"}], '[judge]\nmodel = "m"\napi_key_env = "ABSENT"', {}, "ABSENT"),
        ([{"id": "a", "input": "a", "assert": {"python": "no.py:f"}}], "", {}, 'cases.jsonl:1 (case "a")'),
        (CASES, "[rules.GoalSucessRate]\nfloor = 0.5", {}, 'did you mean "GoalSuccessRate"'),
        (CASES, "", {"tier": "prs"}, 'did you mean "pr"'),
    ],
)
def test_bad_input_is_an_error_before_any_agent_call(make_suite, tmp_path, cases, toml, options, cause):
    suite = make_suite(cases, AGENT + toml, {"agent.py": COUNTING_AGENT})
    result = evalkit.gate(suite, out=tmp_path / "out", **options)
    assert result.status == "error"
    assert cause in result.verdict.reasons[0]
    assert not (suite / "calls").exists()
    assert {path.name for path in result.out.iterdir()} >= OUTPUTS


def test_every_case_with_no_trace_is_named_with_its_line(make_suite, tmp_path):
    result = evalkit.gate(make_suite(CASES), traces=[recording(tmp_path / "t.jsonl", {"b": ["no"], "z": ["ok"]})])
    strays, first, third = result.verdict.reasons
    assert result.status == "error"
    assert "belong to no case (z)" in strays
    assert 'cases.jsonl:1 (case "a"): no recorded trace' in first
    assert 'cases.jsonl:3 (case "c")' in third


def test_no_judges_runs_the_checks_alone_and_says_so(make_suite):
    suite = make_suite([{**CASES[0], "judges": "Correctness"}], AGENT, {"agent.py": COUNTING_AGENT})
    result = evalkit.gate(suite, no_judges=True)
    assert result.status == "pass"
    assert all("--no-judges" in (result.out / name).read_text() for name in ("verdict.json", "summary.md", "junit.xml"))


def test_a_tier_runs_only_its_cases(make_suite):
    suite = make_suite([CASES[0], {**CASES[1], "tier": "nightly"}], AGENT, {"agent.py": COUNTING_AGENT})
    assert evalkit.gate(suite, tier="pr").status == "pass"
    assert set((suite / "calls").read_text()) == {"a"}


def test_an_earlier_pass_does_not_survive_a_run_that_could_not_start(make_suite):
    suite = make_suite(CASES, AGENT, {"agent.py": COUNTING_AGENT})
    out = evalkit.gate(suite).out
    (out / "report.html").write_text("<style>.ek {}</style>pass")
    (suite / "cases.jsonl").write_text("{")
    evalkit.gate(suite)
    assert json.loads((out / "verdict.json").read_text())["status"] == "error"
    assert len(lines(out / "traces.jsonl")) == 9
    assert evalkit.open_result(out).run.draws == []
    assert not (out / "report.html").exists()
    assert evalkit.gate(suite, saved=out).status == "error"


def test_a_saved_run_is_decided_again_under_new_rules_with_no_calls(make_suite):
    judge = '[judge]\npython = "judge.py:score"\n'
    files = {"agent.py": COUNTING_AGENT, "judge.py": "def score(name, case, trace): return 0.7"}
    suite = make_suite([{**case, "judges": "Correctness"} for case in CASES], AGENT + judge, files)
    update_baseline(RunOptions(suite=suite))
    first = evalkit.gate(suite)
    assert evalkit.gate(suite, saved=first.out).verdict == first.verdict
    calls = (suite / "calls").read_text()
    (suite / "evalkit.toml").write_text(f"{AGENT}{judge}[rules.Correctness]\nfloor = 0.9")
    assert (first.status, evalkit.gate(suite, saved=first.out).status) == ("pass", "blocked")
    assert (evalkit.open_result(first.out).status, (suite / "calls").read_text()) == ("blocked", calls)
    (suite / "cases.jsonl").write_text(json.dumps({**CASES[0], "input": "edited"}))
    assert "edited since the saved run" in evalkit.gate(suite, saved=first.out).verdict.reasons[0]
    assert len(lines(first.out / "traces.jsonl")) == len(first.run.draws)


def test_the_output_folder_never_destroys_an_input(make_suite, tmp_path):
    suite = make_suite(CASES, files={"gate.ipynb": "mine"})
    (tmp_path / "out").mkdir()
    traces = recording(tmp_path / "out/traces.jsonl", {id: ["ok"] for id in "abcz"})
    before = traces.read_text()
    assert evalkit.gate(suite, traces=[traces], out=tmp_path / "out").status == "pass"
    other = recording(tmp_path / "other.jsonl", {"a": ["ok"]})
    assert evalkit.gate(suite, traces=[traces, other], out=tmp_path / "out").status == "error"
    assert evalkit.gate(suite, traces=[other], out=suite).status == "error"
    assert (traces.read_text(), (suite / "gate.ipynb").read_text()) == (before, "mine")


def test_two_recordings_add_up_and_one_given_twice_is_refused(make_suite, tmp_path):
    suite = make_suite(CASES[:1])
    first, second = (recording(tmp_path / name, {"a": ["ok", "ok"]}) for name in ("1.jsonl", "2.jsonl"))
    assert [draw.draw for draw in evalkit.gate(suite, traces=[first, second]).run.draws] == [0, 1, 2, 3]
    assert "given twice" in evalkit.gate(suite, traces=[first, first]).verdict.reasons[0]


def test_chat_messages_find_their_case_by_prompt(make_suite, tmp_path):
    chat = [{"role": "user", "content": " a\n"}, {"role": "assistant", "content": "ok"}]
    (tmp_path / "chat.json").write_text(json.dumps(chat))
    assert evalkit.gate(make_suite(CASES[:1]), traces=[tmp_path / "chat.json"]).status == "pass"


def test_a_crash_of_ours_is_an_error_with_a_one_line_cause(make_suite, tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.running.run_log.cost_of", lambda *args, **keywords: 1 / 0)
    result = evalkit.gate(make_suite(CASES[:1]), traces=[recording(tmp_path / "t.jsonl", {"a": ["ok"]})])
    assert (result.verdict.exit_code, result.verdict.reasons[0][:35]) == (2, "evalkit crashed: ZeroDivisionError:")


def test_the_public_names_are_few_and_all_load():
    assert len(evalkit.__all__) <= 15
    assert all(getattr(evalkit, name).__name__ == name for name in evalkit.__all__)
    assert {"read_cases", "read_traces", "record_baseline", "run_gate", "Unavailable"} <= set(evalkit.__all__)


def test_resume_says_what_it_reused_and_never_reuses_an_error(make_suite, monkeypatch):
    judge = 'import os\ndef score(name, case, trace):\n    return None if case.id == os.environ["DOWN"] else 1\n'
    toml = f'{AGENT}[judge]\npython = "judge.py:score"\n'
    suite = make_suite(
        [case | {"judges": "Tone"} for case in CASES], toml, {"agent.py": COUNTING_AGENT, "judge.py": judge}
    )
    monkeypatch.setenv("DOWN", "b")
    assert evalkit.gate(suite).status == "error"
    monkeypatch.setenv("DOWN", "")
    verdict = evalkit.gate(suite, resume=True).verdict
    assert (verdict.status, len((suite / "calls").read_text())) == ("pass", 9)
    assert any("9 draws and 6 judge scores were reused" in finding.message for finding in verdict.findings)
