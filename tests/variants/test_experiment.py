"""Variants are what they say, and their draws are paid for once."""

import os

import pytest

from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.store.suite import read_suite
from evalkit.variants.experiment import experiment
from evalkit.variants.variant import Variant, named_variant
from tests.fakes.projects import COMMAND_AGENT, MAIN, PYTHON_AGENT, project

READER = f"""\
import os, pathlib
def answer(prompt):
    with open(os.environ["CALLS"], "a") as file:
        file.write("x")
    return os.environ.get("WORD") or (pathlib.Path(__file__).resolve().parent / "word.txt").read_text()
{MAIN}"""
FILES = {"evals/agent.py": READER, "evals/word.txt": "good"}


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return lambda: len(path.read_text())


def draw(suite, *variants, count=1, **options):
    """Each variant's answers to case a, and the experiment."""
    with experiment(RunOptions(suite=suite, **options), "compare") as trial:

        async def steps():
            for variant in variants:
                await trial.draw(variant, {"a": count})

        trial.run(steps)
        return [" ".join(trace.output.strip() for trace in trial.traces(each)) for each in variants], trial


@pytest.mark.parametrize("agent", [PYTHON_AGENT, COMMAND_AGENT])
def test_each_kind_of_variant_is_its_own_agent(tmp_path, agent):
    tables = '[variants.small]\nenv = {WORD = "small"}\n[variants.old]\nref = "main"\n'
    suite = project(tmp_path, FILES, settings=agent + tables).path / "evals"
    (suite / "word.txt").write_text("edited")
    named = [named_variant(name, read_suite(suite)) for name in (".", "main", "small", "old")]
    copies = [Variant(name="copy", files={}), Variant(name="other", files={suite / "word.txt": b"rewritten"})]
    answers, trial = draw(suite, *named, *copies)
    assert answers == ["edited", "good", "small", "good", "edited", "rewritten"]
    assert [trial.drawn(each)[0].outcome for each in named] == ["fail", "pass", "fail", "pass"]
    assert (suite / "word.txt").read_text() == "edited"


def test_a_copy_has_untracked_files_and_never_writes_through_a_link(tmp_path):
    suite = project(tmp_path, {"evals/agent.py": READER}, settings=PYTHON_AGENT).path / "evals"
    (tmp_path / "outside.txt").write_text("untracked")
    (suite / "word.txt").symlink_to(tmp_path / "outside.txt")
    answers, _ = draw(suite, Variant(name="copy", files={}), Variant(name="new", files={suite / "word.txt": b"new"}))
    assert answers == ["untracked", "new"]
    assert (tmp_path / "outside.txt").read_text() == "untracked"


def test_a_copy_reads_ignored_files_but_writes_only_to_its_own(tmp_path, monkeypatch):
    agent = """\
import pathlib
def answer(prompt):
    store = pathlib.Path(__file__).parent / "data/store.txt"
    found = store.read_text()
    store.write_text("wiped")
    return found
"""
    suite = project(tmp_path, {"evals/agent.py": agent, ".gitignore": "data/"}, settings=PYTHON_AGENT).path / "evals"
    (suite / "data").mkdir()
    (store := suite / "data/store.txt").write_text("mine")
    os.utime(store, (1, 1))
    answers, _ = draw(suite, named_variant("main", read_suite(suite)), Variant(name="copy", files={}))
    assert (answers, store.read_text()) == (["mine", "mine"], "mine")
    monkeypatch.setattr("evalkit.agents.tree.MAX_GIVEN_BYTES", 3)
    assert "evals/data/store.txt" in draw(suite, Variant(name="large", files={}))[1].not_running["large"]


def test_a_suite_outside_git_can_be_copied(make_suite):
    suite = make_suite([{"id": "a", "input": "a", "assert": {"contains": "good"}}], PYTHON_AGENT, {"agent.py": READER})
    (suite / "word.txt").write_text("good")
    answers, _ = draw(suite, Variant(name="copy", files={}), Variant(name="new", files={suite / "word.txt": b"new"}))
    assert answers == ["good", "new"]


def test_a_variant_that_does_not_load_gives_no_draws(tmp_path):
    suite = project(tmp_path, FILES).path / "evals"
    answers, trial = draw(suite, Variant(name="broken", files={suite / "agent.py": b"def ("}), Variant(name="."))
    assert answers == ["", "good"]
    assert "SyntaxError" in trial.not_running["broken"]


def test_more_variants_than_stay_open_keep_their_draws(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.variants.experiment.MOST_OPEN", 1)
    suite = project(tmp_path, FILES).path / "evals"
    copy, own = Variant(name="copy", files={suite / "word.txt": b"new"}), Variant(name=".")
    assert draw(suite, copy, own, copy, own)[0][:2] == ["new new", "good good"]


def test_one_cap_holds_for_all_and_resume_pays_for_no_draw_twice(tmp_path, calls):
    suite = project(tmp_path, FILES, settings=PYTHON_AGENT + "[run]\nmax_calls = 5\n").path / "evals"
    variants = Variant(name="."), Variant(name="copy", files={})
    _, trial = draw(suite, *variants, count=4)
    assert (calls(), [finding.code for finding in trial.findings]) == (5, ["spend_cap"])
    _, trial = draw(suite, *variants, count=4, resume=True)
    assert (calls(), trial.cost.agent_calls, trial.findings) == (8, 8, [])


def test_resume_refuses_stale_draws(tmp_path, calls):
    suite = project(tmp_path, FILES).path / "evals"
    draw(suite, Variant(name="copy", files={suite / "word.txt": b"one"}))
    with pytest.raises(InputError, match="cannot resume"):
        draw(suite, Variant(name="copy", files={suite / "word.txt": b"two"}), resume=True)
    (suite / "agent.py").write_text(READER + "# edited")
    with pytest.raises(InputError, match="cannot resume"):
        draw(suite, Variant(name="copy", files={suite / "word.txt": b"one"}), resume=True)
    assert calls() == 1


def test_a_mistyped_key_of_a_variant_is_named_with_its_line(make_suite):
    suite = make_suite([{"id": "a", "input": "a", "assert": {"contains": "a"}}], "[variants.small]\nenvs = {}\n")
    with pytest.raises(InputError, match=r'evalkit.toml:2: unknown key "envs" in variants.small; did you mean "env"'):
        read_suite(suite)


def test_a_check_sees_the_state_of_the_variant_that_drew(tmp_path):
    agent = "DONE = []\ndef answer(prompt):\n    DONE.append(1)\n    return 'ok'\ndef check(trace): return bool(DONE)\n"
    case = {"assert": {"python": ["agent.py:check"]}}
    suite = project(tmp_path, {"evals/agent.py": agent}, **case).path / "evals"
    lazy = Variant(name="lazy", files={suite / "agent.py": agent.replace("(1)", "(1), DONE.clear()").encode()})
    variants = Variant(name="."), Variant(name="copy", files={}), lazy
    _, trial = draw(suite, *variants)
    assert [trial.drawn(each)[0].outcome for each in variants] == ["pass", "pass", "fail"]
