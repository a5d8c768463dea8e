"""A control lifts no block if it may share something that was made from the change, and still excuses drift."""

import sqlite3
from contextlib import closing

import pytest

from evalkit.pipeline.gate import gate
from tests.fakes.ci_suite import baseline_text
from tests.fakes.projects import COMMAND_AGENT, MAIN, PYTHON_AGENT, codes, project

CASES = [{"id": name, "input": name, "assert": {"contains": "good"}} for name in "abc"]
SHELL_AGENT = '[agent]\ncommand = ["sh", "run.sh"]\n'
OUTSIDE = "open(os.environ['OUTSIDE']).read()"
OWN = "(ROOT / {!r}).read_text()".format


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    """A file that both sides read, which makes the case "a" fail."""
    (tmp_path / "outside").write_text("bad")
    monkeypatch.setenv("OUTSIDE", str(tmp_path / "outside"))


def agent(word, before=""):
    head = f"import os, pathlib, sqlite3, tempfile\nROOT = pathlib.Path(__file__).parents[1]\n{before}\n"
    return {"evals/agent.py": f"{head}def answer(p): return {word} if p == 'a' else 'good'{MAIN}"}


def gated(tmp_path, files, change, settings=PYTHON_AGENT):
    baseline = {"evals/baseline.json": baseline_text(CASES)}
    repository = project(tmp_path, files | baseline, settings=settings, ids="abc")
    base = repository.commit()
    repository.commit(change)
    return gate(repository.path / "evals", base=base)


def assert_not_lifted(result, named):
    assert (result.regressed, result.verdict.failing_on_main) == (["a"], [])
    assert "main_not_asked" in codes(result) and named in result.run.no_control


@pytest.mark.parametrize(
    "name", ["ci/settings.env", ".env.example", "Makefile", "bin/up", "tox.ini", "db/migrations/2.py", "faq.json"]
)
def test_a_changed_file_that_the_control_never_opened_lifts_nothing(tmp_path, name):
    assert_not_lifted(gated(tmp_path, agent(OUTSIDE), {name: "#!new"}), name)


def test_nor_does_it_when_the_run_is_resumed_or_decided_again(tmp_path):
    result = gated(tmp_path, agent(OUTSIDE), {"faq.json": "{}"})
    suite = tmp_path / "repository/evals"
    for again in ({"saved": result.out}, {"resume": True}):
        assert_not_lifted(gate(suite, base="HEAD~1", **again), "faq.json")


def test_a_database_is_outside_data(tmp_path):
    with closing(sqlite3.connect(tmp_path / "outside.db")) as database:
        database.executescript("create table words(word); insert into words values ('bad')")
    word = "sqlite3.connect(os.environ['OUTSIDE'] + '.db').execute('select * from words').fetchone()[0]"
    assert_not_lifted(gated(tmp_path, agent(word), {"words.csv": "bad"}), "outside.db")


@pytest.mark.parametrize(("name", "text"), [("docs/faq.md", "# Refunds\n{}\n"), ("tools/make_faq.py", "FAQ = ['{}']")])
def test_outside_data_with_the_changes_new_text_lifts_nothing(tmp_path, name, text):
    sentence = "We no longer offer any refunds."
    (tmp_path / "outside").write_text(f'{{"chunks": ["{sentence}"]}}')
    assert_not_lifted(gated(tmp_path, agent(OUTSIDE), {name: text.format(sentence)}), name)


def test_a_sourced_file_lifts_nothing_though_the_control_opens_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "bad")
    files = agent(f"os.environ.get('WORD', {OWN('app.env')})") | {"app.env": "WORD=good"}
    assert_not_lifted(gated(tmp_path, files, {"app.env": "export WORD='bad'"}), "WORD")


@pytest.mark.parametrize("settings", [PYTHON_AGENT, COMMAND_AGENT])
def test_a_build_outside_the_repository_lifts_nothing(tmp_path, monkeypatch, settings):
    (tmp_path / "built").mkdir()
    (tmp_path / "built/shop.py").write_text("WORD = 'bad'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "built"))
    monkeypatch.syspath_prepend(tmp_path / "built")
    files = agent("shop.WORD", "import shop") | {"src/shop.py": "WORD = 'good'"}
    assert_not_lifted(gated(tmp_path, files, {"src/shop.py": "WORD = 'bad'"}, settings), "src/shop.py")


@pytest.mark.parametrize("folder", ["tempfile.gettempdir()", "os.environ['XDG_CACHE_HOME']", "os.environ['SHARED']"])
def test_what_the_changes_agent_cached_excuses_nothing(tmp_path, monkeypatch, folder):
    (tmp_path / "shared").mkdir()
    for name in ("TMPDIR", "XDG_CACHE_HOME", "SHARED"):
        monkeypatch.setenv(name, str(tmp_path / "shared"))
    cache = f"INDEX = pathlib.Path({folder}, 'index')\nINDEX.exists() or INDEX.write_text({OWN('faq.md')})"
    result = gated(tmp_path, agent("INDEX.read_text()", cache) | {"faq.md": "good"}, {"faq.md": "bad"})
    assert (result.regressed, result.verdict.failing_on_main) == (["a"], [])


@pytest.mark.parametrize("settings", [PYTHON_AGENT, COMMAND_AGENT, SHELL_AGENT])
def test_an_innocent_change_passes_during_drift(tmp_path, settings):
    script = 'cat ../app.ini ../prompts.yaml >/dev/null; if [ "$(cat)" = a ]; then cat "$OUTSIDE"; else echo good; fi\n'
    files = agent(OUTSIDE, f"{OWN('app.ini')}, {OWN('prompts.yaml')}") | {"app.ini": "", "prompts.yaml": ""}
    files |= {"evals/run.sh": script} if settings == SHELL_AGENT else {}
    change = {name: text + "\n# new\n" for name, text in files.items()}
    change |= dict.fromkeys(["README.md", "notes.txt", "LICENSE", "logo.png", "lib/other.py", "tests/data.sql"], "new")
    result = gated(tmp_path, files, change, settings)
    assert (result.status, result.verdict.failing_on_main) == ("pass", ["a"])


def test_a_changed_data_file_is_harmless_if_the_control_read_no_outside_data(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "bad")
    assert gated(tmp_path, agent("os.environ['WORD']"), {"other.json": "{}"}).status == "pass"
