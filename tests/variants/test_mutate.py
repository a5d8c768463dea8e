"""`evalkit mutate`, and its search."""

import json
import sys
from pathlib import Path

import pytest

from evalkit.pipeline.init import init_suite
from evalkit.pipeline.mutate import describe, mutate
from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.variants.screening import CaseTally, is_worse
from tests.benchmarks.mutate import SCENARIOS, Scenario, simulate
from tests.fakes.projects import PYTHON_AGENT, project
from tests.fakes.widgets import AWKWARD

AGENT = """\
import os, pathlib
HERE = pathlib.Path(__file__).resolve().parent
{loading}

def answer(prompt, session):
    with open(os.environ["CALLS"], "a") as file:
        file.write("x")
    return {answer}
"""
READS = 'RULES = (HERE / "prompt.md").read_text()'
NEEDS_APPLES = '"bad" if prompt == "a" and "apples" not in RULES else "good"'
PROMPT = "# Rules\n\n- Like apples.\n- Like pears.\n- Like plums.\n"
JUDGED = PYTHON_AGENT + '[judge]\npython = "judge.py:score"\n'


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return lambda: len(path.read_text())


def suite_of(tmp_path, answer=NEEDS_APPLES, loading=READS, files=None, settings=PYTHON_AGENT, **keys):
    own = {"evals/agent.py": AGENT.format(loading=loading, answer=answer), "evals/prompt.md": PROMPT}
    return project(tmp_path, own | (files or {}), settings=settings, **keys).path / "evals"


def mutated(suite, max_draws=None, **options):
    return mutate(RunOptions(suite=suite, **options), Path("prompt.md"), max_draws=max_draws, report=False)


def marks(result):
    return [rule.cases or rule.outcome for rule in result.rules]


def codes(result):
    return [finding.code for finding in result.findings]


def test_the_command_marks_each_rule_and_leaves_the_working_tree_alone(tmp_path, run_evalkit, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "s3cr3t-value-4f9a7c21")
    suite = suite_of(tmp_path, files={"evals/prompt.md": f"{PROMPT}- Say {AWKWARD} {secret}\n"})
    before = (suite / "prompt.md").stat().st_mtime_ns
    done = run_evalkit("mutate", suite, suite / "prompt.md", "--out", out := tmp_path / "out")
    assert done.returncode == 0, done.stderr
    rules = json.loads((out / "mutate.json").read_text())["rules"]
    assert [(rule["line"], rule["text"], rule["outcome"], rule["cases"]) for rule in rules[:2]] == [
        (3, "- Like apples.", "caught", ["a"]),
        (4, "- Like pears.", "missed", []),
    ]
    report = (out / "report.html").read_text()
    assert "# Rules" in report
    assert "<img" not in report
    assert secret not in report + done.stdout + (out / "mutate.json").read_text()
    assert (suite / "prompt.md").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("loading", "answer"),
    [
        (f"{READS}\nassert 'plums' in RULES", NEEDS_APPLES),
        (READS, f"RULES.index('plums') and ({NEEDS_APPLES})"),
    ],
)
def test_a_deletion_that_stops_the_agent_is_unclear_and_hides_nothing(tmp_path, loading, answer):
    result = mutated(suite_of(tmp_path, answer, loading))
    assert marks(result) == [["a"], "missed", "unclear"]
    assert "Error" in result.rules[2].reason


def test_a_case_that_fails_anyway_protects_nothing(tmp_path):
    result = mutated(suite_of(tmp_path, f'"bad" if prompt == "b" else {NEEDS_APPLES}'))
    assert marks(result) == [["a"], "missed", "missed"]
    assert [(finding.code, finding.case_ids) for finding in result.findings] == [("fails_anyway", ["b"])]


@pytest.mark.parametrize(("answer", "code"), [('"bad"', "fails_anyway"), ("1 / 0", "no_scores")])
def test_with_no_passing_case_nothing_is_marked(tmp_path, answer, code):
    result = mutated(suite_of(tmp_path, answer))
    assert marks(result) == ["unclear"] * 3
    assert code in codes(result)


def test_a_file_that_is_not_read_has_no_missed_rules(tmp_path):
    result = mutated(suite_of(tmp_path, loading='RULES = "apples"'))
    assert (marks(result), codes(result)) == (["unclear"] * 3, ["file_not_read"])


@pytest.mark.parametrize(
    ("loading", "answer"),
    [(READS, '"good"'), ('RULES = "".join(p.read_text() for p in HERE.glob("*.md"))', '"good " + RULES[-30:]')],
)
def test_a_file_that_is_read_may_have_only_missed_rules(tmp_path, loading, answer):
    assert marks(mutated(suite_of(tmp_path, answer, loading))) == ["missed"] * 3


def test_a_case_with_no_score_leaves_the_other_rules_unclear(tmp_path):
    judge = "def score(name, case, trace):\n    return 1 / (case.id == 'a' or 0) * (trace.output == 'good')"
    result = mutated(suite_of(tmp_path, files={"evals/judge.py": judge}, settings=JUDGED, judges=["Good"]))
    assert marks(result) == [["a"], "unclear", "unclear"]


@pytest.mark.parametrize(
    ("rule", "mark"),
    [
        ("floor = 0.75", ["a"]),
        ("delta = 0.1", ["a"]),
        ("delta = 0.4", "missed"),
        ('delta = 0.1\non_miss = "warn"', "missed"),
    ],
)
def test_a_lower_score_that_still_passes_counts_if_a_gate_would_block_on_it(tmp_path, rule, mark):
    files = {"evals/judge.py": "def score(name, case, trace):\n    return 0.9 if trace.output == 'good' else 0.6"}
    suite = suite_of(tmp_path, files=files, settings=f"{JUDGED}[rules.Good]\n{rule}\n", ids="a", judges=["Good"])
    assert marks(mutated(suite)) == [mark, "missed", "missed"]


def test_an_agent_that_is_seeded_by_its_draw_does_not_slip_in_every_group(tmp_path):
    result = mutated(suite_of(tmp_path, f'"bad" if session.draw == 0 else {NEEDS_APPLES}'))
    assert marks(result) == [["a"], "missed", "missed"]


def test_a_cap_leaves_rules_unclear_and_resume_pays_for_no_draw_twice(tmp_path, calls):
    suite = suite_of(tmp_path, settings=PYTHON_AGENT + "[run]\nmax_calls = 7\n")
    assert "3 rules" in describe(RunOptions(suite=suite), Path("prompt.md"))
    assert (calls(), (suite / ".evalkit/mutate").exists()) == (0, False)
    result = mutated(suite)
    assert (calls(), marks(result), codes(result)) == (7, ["unclear"] * 3, ["spend_cap"])
    assert codes(mutated(suite, max_draws=8, resume=True)) == ["out_of_draws"]
    while codes(result):
        result = mutated(suite, resume=True)
    assert (marks(result), calls()) == ([["a"], "missed", "missed"], result.draws)


@pytest.mark.parametrize("content", [None, b"# Only a heading\n", b"\xff\xfe\x00"])
def test_a_file_with_no_rules_is_refused_before_any_draw(tmp_path, calls, content):
    suite = suite_of(tmp_path)
    if content:
        (suite / "other.md").write_bytes(content)
    with pytest.raises(InputError, match=r"other\.md"):
        mutate(RunOptions(suite=suite), suite / "other.md")
    assert calls() == 0


def test_the_rules_of_a_coding_agent_through_a_link(tmp_path):
    """The agent is simulated: it writes what CLAUDE.md, a link to AGENTS.md, tells it to."""
    coder = "import pathlib\npathlib.Path('new.py').write_text('# ' + pathlib.Path('CLAUDE.md').read_text())"
    settings = f'[agent]\ncommand = [{json.dumps(sys.executable)}, "coder.py"]\nworkspace = true\n'
    files = {"AGENTS.md": "# Rules\n\n- Query through\n  db/repo.\n- Be tidy.\n", "coder.py": coder}
    repository = project(tmp_path, files, settings=settings, ids="a", **{"assert": {"must_call": "db/repo"}})
    (repository.path / "CLAUDE.md").symlink_to("AGENTS.md")
    result = mutate(RunOptions(suite=repository.path / "evals"), repository.path / "CLAUDE.md", report=False)
    assert (result.file, marks(result)) == ("../AGENTS.md", [["a"], "missed"])


def test_the_example_suite(tmp_path):
    init_suite(tmp_path / "support")
    rules = {rule.line: rule for rule in mutated(tmp_path / "support").rules}
    assert [line for line, rule in rules.items() if rule.outcome == "caught"][:5] == [3, 4, 5, 6, 7]
    assert (rules[1].outcome, rules[7].cases) == ("missed", ["refuse-export"])


def test_a_contrast_takes_seven_draws_and_no_crash_counts():
    assert is_worse(CaseTally(fails=4), CaseTally(passes=3))  # 1 in 35
    assert not is_worse(CaseTally(fails=3), CaseTally(passes=3))  # 1 in 20
    assert not is_worse(CaseTally(crashes=9), CaseTally(passes=9))


def test_forty_noisy_rules_are_marked_within_a_third_of_the_draws():
    results = [simulate(next(iter(SCENARIOS.values())), seed) for seed in range(5)]
    assert sum(right == mark for rights, marks, *_ in results for right, mark in zip(rights, marks, strict=True)) >= 190
    assert max(draws for *_, draws, _ in results) <= 800


def test_an_exception_is_caught_though_it_matters_only_beside_its_rule():
    right, marks, *_ = simulate(Scenario(rules=10, cases=4, protected=2, exceptions=2, good=(1, 1), bad=(0, 0)), 0)
    assert marks == right
