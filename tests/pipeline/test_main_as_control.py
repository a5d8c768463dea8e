"""Main as the control, through `run_gate`."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest

import evalkit
from evalkit.integrations.connect import connect_agent, prepared
from evalkit.pipeline.gate import gate as evalkit_gate
from evalkit.pipeline.gate import run_and_decide
from evalkit.pipeline.result import open_result
from evalkit.policy import decide
from evalkit.running.setup import RunOptions
from evalkit.store.suite import read_suite
from tests.fakes.runs import found

CASES = [{"id": f"c{n}", "input": f"c{n}", "assert": {"must_match": "right"}} for n in range(12)]
NEW = {"id": "new", "input": "new", "assert": {"must_match": "right"}}
ALL = [case["id"] for case in CASES]


class Scripted:
    """An agent whose answers to a case cycle through a string: 1 is right, 0 is wrong and x crashes."""

    def __init__(self, usually="1", **scripts):
        self.usually, self.scripts, self.calls = usually, scripts, Counter()

    async def answer(self, prompt):
        script = self.scripts.get(prompt, self.usually)
        how = script[self.calls[prompt] % len(script)]
        self.calls[prompt] += 1
        if how == "x":
            raise KeyError("order")
        return "right" if how == "1" else "wrong"


@pytest.fixture(scope="module")
def baseline():
    return evalkit.record_baseline(CASES, Scripted().answer)


def gate(change, main, baseline, cases=CASES, **options):
    return evalkit.run_gate(cases, change.answer, main=main.answer, baseline=baseline, concurrency=1, **options)


def test_main_is_not_called_when_nothing_is_in_doubt(baseline):
    main = Scripted()
    assert gate(Scripted(), main, baseline).status == "pass"
    assert not main.calls


@pytest.mark.parametrize("options", [{}, {"draws": 5}, {"ratchet": "strict"}, {"rules": {"checks": {"delta": 0.03}}}])
def test_a_case_that_fails_on_main_too_is_named_and_does_not_block(baseline, options):
    change, main = Scripted(c3="0"), Scripted(c3="0")
    result = gate(change, main, baseline, **options)
    assert (result.status, result.verdict.failing_on_main, result.regressed) == ("pass", ["c3"], [])
    assert result.verdict.cost.agent_calls == change.calls.total() + main.calls.total()
    assert len(list(result.traces)) == change.calls.total()


@pytest.mark.parametrize("options", [{}, {"draws": 5}, {"ratchet": "strict"}, {"rules": {"checks": {"delta": 0.03}}}])
def test_a_break_during_drift_blocks_and_only_it_is_blamed(baseline, options):
    result = gate(Scripted(c3="0", c7="0"), Scripted(c3="0"), baseline, **options)
    assert (result.status, result.verdict.failing_on_main, result.regressed) == ("blocked", ["c3"], ["c7"])


@pytest.mark.parametrize(
    ("change", "main", "code"),
    [
        ({"c3": "0"}, {"usually": "x"}, "main_crashed"),
        ({"c3": "0"}, {"c3": "x"}, "main_crashed"),
        ({"c3": "x"}, {"c3": "x"}, "main_crashed"),
        ({"c3": "0"}, {"usually": "0"}, "main_unfit"),
        ({"c3": "0"}, {"c3": "0", "c9": "0"}, "main_unfit"),
        ({"c3": "x"}, {"c3": "0"}, "crashes_where_main_answers"),
    ],
)
def test_a_control_that_is_not_sound_lifts_nothing(baseline, change, main, code):
    result = gate(Scripted(**change), Scripted(**main), baseline)
    assert (result.status, result.regressed, result.verdict.failing_on_main) == ("blocked", ["c3"], [])
    assert code in found(result.verdict)


def test_a_control_that_cannot_start_lifts_nothing(baseline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.py").write_text("import a_package_that_is_gone\ndef answer(prompt): return 'wrong'")
    result = evalkit.run_gate(CASES, Scripted(c3="0").answer, main={"python": "old.py:answer"}, baseline=baseline)
    assert (result.status, result.regressed) == ("blocked", ["c3"])
    assert "main_not_asked" in found(result.verdict)
    assert "a_package_that_is_gone" in result.run.no_control


def test_a_change_that_always_crashes_is_blocked_only_if_main_answers(baseline):
    assert gate(Scripted("x"), Scripted(), baseline).status == "blocked"
    assert gate(Scripted("x"), Scripted("x"), baseline).status == "error"


def test_nothing_can_be_compared_when_main_has_lost_most_of_its_passes(baseline):
    result = gate(Scripted("0001"), Scripted("0001"), baseline)
    assert (result.status, list(found(result.verdict, "inconclusive"))) == ("inconclusive", ["main_collapsed"])


def test_hard_rules_and_floors_stay_absolute_but_say_how_main_did(baseline):
    critical = [CASES[0] | {"critical": True}, *CASES[1:]]
    result = gate(Scripted(c0="0"), Scripted(c0="0"), baseline, critical)
    assert (result.status, result.verdict.failing_on_main) == ("blocked", ["c0"])
    assert (result.verdict.cases[0].control_passes, result.verdict.cases[0].control_draws) == (0, 3)
    floored = gate(Scripted(c0="0"), Scripted(c0="0"), baseline, rules={"checks": {"floor": 0.99}})
    assert "floor_missed" in found(floored.verdict, "blocked")
    assert floored.verdict.failing_on_main == ["c0"]


@pytest.mark.parametrize(
    ("here", "on_main", "blocks"),
    [
        ("1011111", "1101111", {}),
        ("1011111", "0", {}),
        ("1011111", "x", {}),
        ("001", "1", {"regression": ["new"]}),
        ("0", "0", {"new_case_never_passes": ["new"]}),
    ],
)
def test_a_new_case_is_held_to_main(baseline, here, on_main, blocks):
    result = gate(Scripted(new=here), Scripted(new=on_main), baseline, [*CASES, NEW])
    assert found(result.verdict, "blocked", "error", "inconclusive") == blocks


def test_a_suite_with_no_baseline_is_gated_against_main():
    assert gate(Scripted(c1="0", c2="10"), Scripted(c1="0", c2="01"), None).status == "pass"
    assert gate(Scripted(c1="0", c2="0"), Scripted(c1="0"), None).regressed == ["c2"]
    assert gate(Scripted(c1="0"), Scripted("x"), None).status == "blocked"


@pytest.mark.parametrize("has_baseline", [True, False])
@pytest.mark.parametrize("rules", [{}, {"Tone": {"delta": 0.1}}])
def test_a_judged_fall_blocks_unless_main_fell_too(has_baseline, rules):
    cases = [{"id": name, "input": name, "judges": ["Tone"]} for name in ALL]

    def scoring(*low):
        return lambda prompt: "0.6" if prompt in low else "0.95"

    options = {"judge": lambda name, case, trace: float(trace.output), "rules": rules}
    baseline = evalkit.record_baseline(cases, scoring(), **options) if has_baseline else None
    fallen = scoring(*ALL[:5])
    assert evalkit.run_gate(cases, fallen, main=scoring(), baseline=baseline, **options).status == "blocked"
    assert evalkit.run_gate(cases, fallen, main=fallen, baseline=baseline, **options).status == "pass"


def test_the_cap_covers_mains_draws_and_an_unfinished_control_lifts_nothing(baseline):
    change, main = Scripted(c3="0"), Scripted(c3="0")
    result = gate(change, main, baseline, max_calls=52)
    assert main.calls
    assert change.calls.total() + main.calls.total() == 52
    assert result.status in ("blocked", "error")
    assert "spend_cap" in found(result.verdict)


def test_mains_draws_are_saved_apart_and_give_the_same_verdict_again(baseline, tmp_path):
    change, main = Scripted(c3="0"), Scripted(c3="0")
    gate(change, main, baseline, out=tmp_path)
    lines = {name: (tmp_path / name).read_text().splitlines() for name in ("traces.jsonl", "control-traces.jsonl")}
    assert list(map(len, lines.values())) == [change.calls.total(), main.calls.total()]
    assert json.loads((tmp_path / "verdict.json").read_text())["failing_on_main"] == ["c3"]
    assert "### Failing on main too\n\n- `c3`" in (tmp_path / "summary.md").read_text()
    saved = open_result(tmp_path)
    assert decide(saved.run, saved.baseline, saved.policy) == saved.verdict
    assert "Failing on main too" in saved._repr_html_()

    gate(Scripted(), main, baseline, out=tmp_path)
    assert not list(tmp_path.glob("control-*"))


def test_a_run_stopped_during_the_control_resumes_without_paying_twice(tmp_path):
    change, main = Scripted(c3="0"), Scripted(c3="0")
    suite = evalkit.record_baseline(CASES, Scripted().answer, out=tmp_path)
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))

    def run(max_calls, resume):
        (tmp_path / "evalkit.toml").write_text(f"[run]\nconcurrency = 1\nmax_calls = {max_calls}\n")
        options, read = RunOptions(suite=tmp_path, out=tmp_path / "out", resume=resume), read_suite(tmp_path)
        with prepared(read, options, agent=change.answer) as setup, ExitStack() as stack:
            setup.control = connect_agent(main.answer, tmp_path, stack, read.settings.run)
            return run_and_decide(setup, options.folder())

    (tmp_path / "out").mkdir()
    assert "spend_cap" in found(run(52, resume=False).verdict)
    assert main.calls
    resumed = run(1000, resume=True)
    assert resumed.verdict.cost.agent_calls == change.calls.total() + main.calls.total()
    assert resumed.verdict.cases == gate(Scripted(c3="0"), Scripted(c3="0"), suite).verdict.cases
    again = evalkit_gate(tmp_path, saved=tmp_path / "out", out=tmp_path / "again")
    assert (again.status, again.verdict.cases) == ("pass", resumed.verdict.cases)
    assert (tmp_path / "again" / "control-traces.jsonl").exists()
