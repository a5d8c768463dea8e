"""`evalkit compare`, and its statistics."""

import json

import numpy as np
import pytest

from evalkit.pipeline.compare import compare, describe
from evalkit.pipeline.gate import gate
from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.variants.pairs import Comparer, VariantTally
from tests.benchmarks.compare import simulate
from tests.fakes.projects import PYTHON_AGENT, project

AGENT = """\
import os
from evalkit import Unavailable
MODEL = os.environ.get("MODEL", "large")
def log(letter):
    with open(os.environ["CALLS"], "a") as file:
        file.write(letter)
def answer(prompt):
    log("a")
    if MODEL == "down":
        raise Unavailable("no such model", retry=False)
    if MODEL == "crashing":
        raise KeyError("API_KEY")
    word = "<script>bad</script>" if MODEL == "weak" and prompt in "abcd" else "good"
    return {"output": f"{word} {MODEL}", "cost_usd": 0.01 if MODEL == "large" else 0.0022, "latency_s": 1.0}
def score(name, case, trace):
    log("j")
    if "unjudged" in trace.output:
        raise Unavailable("the judge is down", retry=False)
    return 1.0
"""
MODELS = ("small", "weak", "down", "crashing", "unjudged")
TABLES = "".join(f'[variants.{name}]\nenv = {{MODEL = "{name}"}}\n' for name in MODELS)
JUDGED = {"settings": '[judge]\npython = "agent.py:score"\n', "judges": ["Tone"], "assert": {"contains": "good"}}


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return path


def suite_of(tmp_path, settings="", **keys):
    files = {"evals/agent.py": AGENT}
    return project(tmp_path, files, settings=PYTHON_AGENT + TABLES + settings, ids="abcdefghij", **keys).path / "evals"


def tally(passes, fails, unscored=0):
    return VariantTally(*np.broadcast_arrays(passes, fails, unscored, 0))


def outcome(a, b, weights=None):
    comparer = Comparer(np.ones(len(a.passes)) if weights is None else np.array(weights))
    return comparer.gaps({"a": a, "b": b})["a", "b"].outcome


def test_the_command_settles_each_pair_and_ends_with_one_sentence(tmp_path, run_evalkit):
    suite = suite_of(tmp_path)
    done = run_evalkit("compare", suite, ".", "small", "weak", "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/compare.json").read_text())
    assert done.returncode == 0
    pairs = [(pair["a"], pair["b"], pair["outcome"]) for pair in result["pairs"]]
    assert pairs == [(".", "small", "same"), (".", "weak", "worse"), ("small", "weak", "worse")]
    assert [(each["score"], each["cost_usd"]) for each in result["variants"].values()] == [
        (pytest.approx(1), 0.01),
        (pytest.approx(1), 0.0022),
        (pytest.approx(0.6), 0.0022),
    ]
    assert result["variants"]["weak"]["draws"] < result["variants"]["small"]["draws"] / 2
    assert [case["case_id"] for case in result["differences"]] == list("abcd")
    assert done.stdout.splitlines()[-1] == (
        "small is as good as the working tree within 5 points, at 22% of the cost; "
        "the working tree is better than weak by 40 points."
    )
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;bad" in report
    assert "<script" not in report


@pytest.mark.parametrize("name", ["down", "crashing", "unjudged"])
def test_missing_evidence_is_unclear_and_not_paid_for_again_and_again(tmp_path, name):
    result = compare(RunOptions(suite=suite_of(tmp_path, **JUDGED)), [".", "weak", name], report=False)
    assert [pair.outcome for pair in result.pairs] == ["worse", "unclear", "unclear"]
    assert (result.variants[name].score, result.variants[name].draws) == (None, 10)
    assert "error" not in [finding.level for finding in result.findings]


def test_a_capped_comparison_says_what_it_would_cost_to_know_and_resumes(tmp_path, calls):
    suite = suite_of(tmp_path, "[run]\nmax_calls = 100\n")
    capped = compare(RunOptions(suite=suite), [".", "small"], report=False)
    assert (capped.pairs[0].outcome, len(calls.read_text())) == ("unclear", 100)
    assert capped.pairs[0].more_draws == pytest.approx(2 * 3.7 / 0.05 - 100, abs=1)
    assert capped.pairs[0].more_usd == pytest.approx(capped.pairs[0].more_draws * 0.0061)
    assert not (suite / ".evalkit/compare/report.html").exists()
    resumed = compare(RunOptions(suite=suite, resume=True), [".", "small"], report=False)
    assert (resumed.pairs[0].outcome, resumed.cost.agent_calls) == ("same", len(calls.read_text()))


def test_saved_runs_are_compared_with_no_calls_on_the_cases_that_they_share(tmp_path, monkeypatch, calls):
    suite = suite_of(tmp_path, **JUDGED | {"settings": JUDGED["settings"] + "[run]\ndraws = 4\n"})
    gate(suite, out=tmp_path / "large")
    monkeypatch.setenv("MODEL", "weak")
    gate(suite, out=tmp_path / "weak", cases=["[a-h]"])
    paid = calls.read_text()
    result = compare(RunOptions(suite=suite), [str(tmp_path / "large"), str(tmp_path / "weak")])
    assert (result.pairs[0].outcome, result.pairs[0].difference, result.cases) == ("worse", -0.5, 8)
    assert [(finding.code, finding.case_ids) for finding in result.findings] == [("cases_left_out", ["i", "j"])]
    assert calls.read_text() == paid


def test_a_dry_run_calls_and_writes_nothing(tmp_path, calls):
    suite = suite_of(tmp_path)
    assert "20 to 400" in describe(RunOptions(suite=suite), ["main", "small"])
    assert (calls.read_text(), (suite / ".evalkit/compare").exists()) == ("", False)


@pytest.mark.parametrize(
    ("names", "problem"),
    [(["."], "2 to 6"), ([".", "."], "twice"), ([".", "smal"], 'did you mean "small"'), ([".", "lost"], "cannot run")],
)
def test_bad_names_are_refused_before_any_call(tmp_path, calls, names, problem):
    suite = suite_of(tmp_path, '[variants.lost]\npython = "agent.py:gone"\n')
    with pytest.raises(InputError, match=problem):
        compare(RunOptions(suite=suite), names)
    assert calls.read_text() == ""


def test_a_few_draws_that_agree_are_not_enough_for_same():
    assert outcome(tally([2] * 10, 0), tally([2] * 10, 0)) == "unclear"
    assert outcome(tally([8] * 10, 0), tally([8] * 10, 0)) == "same"


def test_variants_that_trade_cases_differ_only_by_their_weights():
    a, b = tally([20, 0], [0, 20]), tally([0, 20], [20, 0])
    assert outcome(a, b) == "unclear"
    assert outcome(a, b, weights=[1.0, 9.0]) == "better"


def test_passes_that_the_judge_could_not_score_are_no_loss():
    assert outcome(tally([8] * 10, 2), tally([1] * 10, 2, unscored=7)) == "unclear"
    assert outcome(tally([8] * 10, 2), tally([1] * 10, 9)) == "worse"


def test_equal_variants_are_seldom_called_different_and_a_gap_is_found():
    assert sum(simulate("mostly reliable", 0, seed, variants=3)[0] != 0 for seed in range(60)) <= 5
    assert sum(simulate("mostly reliable", 10, seed)[0] == -1 for seed in range(30)) >= 27
