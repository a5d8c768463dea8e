"""A check or a judge that reads the agent's module state sees the real state, or is refused."""

import runpy

import pytest

from evalkit import run_gate
from evalkit.agents.reach import Code
from evalkit.pipeline.gate import gate
from tests.fakes.projects import COMMAND_AGENT, MAIN, ONE_DRAW, PYTHON_AGENT, codes, project

AGENT = "REFUNDS = []\ndef answer(p):\n    REFUNDS[:] = [p] * 0\n    return 'good'\n" + MAIN
REFUNDING = AGENT.replace("* 0", "* 1")
CHECK = "import agent\ndef ok(trace): return not agent.REFUNDS\ndef score(name, case, trace): return int(ok(trace))"
CHECKED = {"assert": {"python": "checks.py:ok"}}
SHOP = "class Shop:\n    def __init__(self): self.paid = [1]\n    def pay(self): self._note()\n    def _note(self): self.paid += [2]\n"  # noqa: E501


def is_refused(result):
    return result.status == "error" and "`state`" in result.verdict.reasons[0]


@pytest.mark.parametrize(
    ("top", "agent", "is_state"),
    [
        ("X = [1]", "X.append(p)", True),
        ("X = 0", "global X; X += 1", True),
        ("X = {'a': {'paid': False}}", "order = X.get(p); order['paid'] = True", True),
        ("X = {'a': 1}\ndef put(key, table): table[key] = 2", "put(p, X)", True),
        ("X = []", "library.run(log=X)", True),
        ("X = sqlite3.connect(':memory:')", "X.execute(p)", True),
        (SHOP + "X = Shop()", "X.pay()", True),
        (SHOP + "X = Shop()\ndef shop(): return X", "shop().pay()", True),
        ("X = {'a': 1}", "return X['a'] + X.get(p)", False),
        ("X = {'a': 1}", "mine = dict(X); mine['a'] = 2", False),
        ("X = [1]", "X = [2]; X.append(p)", False),
        ("X = {'a': 1}\ndef put(key, table): table[key] = 2", "put(X, {})", False),
        ("X = re.compile('a')", "return X.sub('', p)", False),
        ("X = {}\ndef load(): X['a'] = 1\nload()", "return X[p]", True),
        ("X = []", "return p", True),
        ("X = library.Exporter()\nlibrary.register(X)", "return p", True),
        ("def X(): X.calls += 1\nX.calls = 0", "X()", True),
        ("class X: seen = []", "return p", True),
        ("@cache\ndef X(): return library.Store()", "X().save(p)", True),
        ("def X(text): return text.strip()", "return X(p)", False),
        ("X = (1, os.getenv('A'), Path(__file__).parent / 'a')", "return X[0]", False),
        ("class X(BaseModel): items: list = []", "return X()", False),
    ],
)
def test_state_is_told_from_a_shared_constant(tmp_path, top, agent, is_state):
    (tmp_path / "agent.py").write_text(f"{top}\ndef answer(p):\n    {agent}\n")
    (tmp_path / "checks.py").write_text("from agent import X\ndef ok(trace): return bool(X)")
    code = Code(tmp_path)
    assert code.reach("checks.py:ok").state_of(code.reach("agent.py:answer")) == ["X of agent.py"] * is_state


def test_under_base_the_check_sees_the_state_of_the_changes_agent(tmp_path):
    repository = project(tmp_path, {"evals/agent.py": AGENT, "evals/checks.py": CHECK}, **CHECKED)
    assert gate(repository.path / "evals", base="main").status == "pass"
    repository.write({"evals/agent.py": REFUNDING})
    result = gate(repository.path / "evals", base="main")
    assert (result.status, result.run.suite_changes) == ("blocked", [])
    repository.write({"evals/checks.py": CHECK.replace("not agent", "agent")})
    assert "suite_weakened" in codes(gate(repository.path / "evals", base="main"))


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        (COMMAND_AGENT, CHECKED),
        (PYTHON_AGENT + '[run]\ndask = "tcp://127.0.0.1:1"\n', CHECKED),
        (PYTHON_AGENT + '[judge]\npython = "checks.py:score"\n', {"judges": ["Tone"]}),
    ],
)
def test_apart_from_a_live_agent_it_is_refused_before_any_draw(tmp_path, settings, keys):
    repository = project(tmp_path, {"evals/agent.py": REFUNDING, "evals/checks.py": CHECK}, settings=settings, **keys)
    result = gate(repository.path / "evals")
    assert (is_refused(result), result.run.draws) == (True, [])


@pytest.mark.parametrize("settings", [PYTHON_AGENT + ONE_DRAW, ""])
def test_recorded_traces_keep_what_the_check_saw_and_are_otherwise_refused(tmp_path, settings):
    repository = project(tmp_path, {"evals/agent.py": REFUNDING, "evals/checks.py": CHECK}, **CHECKED)
    suite, traces = repository.path / "evals", [tmp_path / "live/traces.jsonl"]
    assert gate(suite, out=tmp_path / "live").status == "blocked"
    repository.write({"evals/agent.py": AGENT, "evals/evalkit.toml": settings})
    assert gate(suite, traces=traces).status == "blocked"
    repository.write({"evals/checks.py": CHECK.replace("not agent.REFUNDS", "agent.REFUNDS == []")})
    assert is_refused(gate(suite, traces=traces))


def test_an_empty_list_of_another_module_is_state_even_if_the_agent_is_unknown(tmp_path):
    (tmp_path / "ledger.py").write_text("PAID = []\nKNOWN = {}\ndef known(key): return KNOWN.setdefault(key, 1)")
    (tmp_path / "checks.py").write_text(
        "import ledger\nSKIP = []\nok = lambda t: ledger.known(1) in ledger.PAID + SKIP"
    )
    code = Code(tmp_path)
    assert code.reach("checks.py:ok").state_of(code.reach()) == ["PAID of ledger.py"]


def test_a_check_in_the_callers_process_is_refused_the_state_of_an_agent_in_workers(tmp_path, monkeypatch):
    (tmp_path / "bot.py").write_text(REFUNDING + "def ok(trace): return not REFUNDS")
    monkeypatch.chdir(tmp_path)
    case = {"id": "a", "input": "a", "assert": {"python": [runpy.run_path("bot.py")["ok"]]}}
    assert is_refused(run_gate([case], agent={"python": "bot.py:answer"}))
