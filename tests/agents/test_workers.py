"""Worker processes, through the gate that uses them."""

import json
import os
import signal
import subprocess
import sys

import pytest

import evalkit
from evalkit.agents import workers
from evalkit.records.errors import InputError
from tests.fakes.agent_calls import agent_settings, check_agent, draw_once, eventually, is_running

AGENT = '[agent]\npython = "agent.py:answer"\n'
SAYS_OK = {"assert": {"must_match": "ok"}}


def cases(count, **fields):
    return [{"id": f"c{n}", "input": f"c{n}"} | (fields or SAYS_OK) for n in range(count)]


def outputs(result):
    return [trace.output for trace in result.traces]


def test_each_run_imports_the_code_afresh_even_after_an_edit_of_the_same_size(make_suite):
    agent = "def answer(p):\n    import words\n    return words.WORD"
    suite = make_suite(cases(1), AGENT, {"agent.py": agent, "words.py": "WORD = 'ok'"})
    assert evalkit.gate(suite).status == "pass"
    before = (suite / "words.py").stat().st_mtime_ns
    (suite / "words.py").write_text("WORD = 'no'")
    os.utime(suite / "words.py", ns=(before, before // 10**9 * 10**9 + 999_999_999))
    assert evalkit.gate(suite).status == "blocked"
    assert "words" not in sys.modules


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("agent.py", "file.py:function"),
        ("agent.py:anser", 'did you mean "answer"'),
        ("broken.py:f", "SystemExit: 3"),
        ("fatal.py:f", "its process exited with code 4"),
    ],
)
def test_a_function_that_cannot_be_loaded_says_why(make_suite, reference, cause):
    files = {"agent.py": "def answer(prompt): ...", "broken.py": "raise SystemExit(3)"}
    suite = make_suite([], "", files | {"fatal.py": "import os\nos._exit(4)"})
    with pytest.raises(InputError, match=cause):
        check_agent(agent_settings(python=reference), folder=suite)


@pytest.mark.parametrize("marker", ["__init__.py", "notes.txt"])
def test_a_file_in_a_package_imports_its_siblings_either_way(make_suite, marker):
    agent = "from .tools import A\nfrom shop_app.tools import B\ndef answer(prompt):\n    return A + B\n"
    make_suite([], "", {marker: "", "tools.py": "A, B = 'o', 'k'", "agent.py": agent}, name="shop_app")
    assert draw_once(agent_settings(python="../shop_app/agent.py:answer"), make_suite([])).output == "ok"


@pytest.mark.parametrize("isolate", [True, False])
def test_a_module_may_run_a_loop_as_it_loads(make_suite, isolate):
    code = "import asyncio\nWORD = asyncio.run(asyncio.sleep(0, 'ok'))\nasync def f(prompt): return WORD"
    suite = make_suite([], "", {"eager.py": code})
    assert draw_once(agent_settings(python="eager.py:f", isolate=isolate), suite).output == "ok"


def test_draws_do_not_share_module_state_and_a_check_sees_its_own_draws_by_any_import_path(make_suite):
    bot = "import time\nSEEN = []\ndef answer(p):\n    SEEN[:] = [p]\n    time.sleep(0.2)\n    return SEEN[0]"
    check = "from shop.bot import SEEN\ndef own(trace, case): return SEEN == [case.input] == [trace.output]"
    make_suite([], "", {"__init__.py": "", "bot.py": bot}, name="shop")
    toml = '[agent]\npython = "../shop/bot.py:answer"\n[run]\ndraws = 1\n'
    suite = make_suite(cases(8, **{"assert": {"python": "checks.py:own"}}), toml, {"checks.py": check})
    assert evalkit.gate(suite).status == "pass"
    assert evalkit.gate(suite, resume=True).status == "pass"


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_connection_opened_at_import_works(make_suite, keyword):
    code = f"import sqlite3\ndb = sqlite3.connect(':memory:')\n{keyword} answer(p): return db.execute('select ?', ['ok']).fetchone()[0]"  # noqa: E501
    assert evalkit.gate(make_suite(cases(3), AGENT, {"agent.py": code})).status == "pass"


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize(
    "stuck", ["time.sleep(600)", "while True:\n        with suppress(BaseException): time.sleep(9)"]
)
def test_a_timeout_ends_the_worker_and_its_children(tmp_path, keyword, stuck):
    (tmp_path / "agent.py").write_text(
        f"import os, subprocess, time\nfrom contextlib import suppress\n{keyword} answer(path):\n"
        "    children = [subprocess.Popen(['sleep', '600'], start_new_session=own) for own in (True, False)]\n"
        "    print(os.getpid(), *(child.pid for child in children), file=open(path, 'w'), flush=True)\n"
        f"    {stuck}\n"
    )
    trace = draw_once(agent_settings(python="agent.py:answer", timeout_s=2), tmp_path, str(tmp_path / "pids"))
    assert trace.error.startswith("timed out")
    assert eventually(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))


def test_workers_end_when_the_run_is_killed(make_suite):
    code = "import os, time\ndef answer(p):\n    open(f'pid-{os.getpid()}', 'w')\n    time.sleep(600)"
    suite = make_suite(cases(2), AGENT, {"agent.py": code})
    with subprocess.Popen([sys.executable, "-m", "evalkit", "gate", ".", "--no-report"], cwd=suite) as gate:
        assert eventually(lambda: len(list(suite.glob("pid-*"))) >= 2)
        gate.send_signal(signal.SIGKILL)
    assert eventually(lambda: not any(is_running(path.name[4:]) for path in suite.glob("pid-*")))


@pytest.mark.parametrize("end", ["os._exit(0)", "os.execvp('true', ['true'])", "os.abort()"])
def test_a_draw_that_ends_its_process_is_a_crash_and_the_others_go_on(make_suite, end):
    code = f"import os\ndef answer(p):\n    if p == 'c0': {end}\n    return 'ok'"
    result = evalkit.gate(make_suite(cases(3), AGENT, {"agent.py": code}))
    assert (result.status, result.regressed) == ("blocked", ["c0"])
    assert {trace.case_id for trace in result.traces if trace.error} == {"c0"}


def test_all_that_is_printed_is_redacted_also_a_key_that_the_agent_loads(make_suite, capfd):
    code = (
        "import os, sys\nos.environ['SHOP_TOKEN'] = 'hunter2' + '-hunter2'\nprint('loaded', os.environ['SHOP_TOKEN'])\n"
        "def answer(p):\n    os.system('echo child $SHOP_TOKEN')\n"
        "    for piece in ('pieces hunter2-', 'hunter2\\n', '::stop-commands::x\\n'): sys.stderr.write(piece)\n"
        "    os.write(1, b'\\x1b[2J\\xff')\n    return 'ok ' + os.environ['SHOP_TOKEN']"
    )
    result = evalkit.gate(make_suite(cases(1), AGENT + "[run]\ndraws = 1", {"agent.py": code}))
    printed = ["loaded [REDACTED]", "child [REDACTED]", "pieces [REDACTED]", ": :stop-commands::x", "\\x1b[2J\ufffd"]
    assert (outputs(result), capfd.readouterr()) == (["ok [REDACTED]"], ("", "\n".join(printed) + "\n"))


def test_a_crash_keeps_its_traceback_without_our_frames(make_suite):
    code = "import json\ndef tool(): json.loads('{')\ndef answer(p):\n    tool()"
    [trace, *_] = evalkit.gate(make_suite(cases(1), AGENT, {"agent.py": code})).traces
    assert trace.error.endswith("(agent.py:2)")
    assert trace.traceback.splitlines()[1].endswith('agent.py", line 4, in answer')


@pytest.mark.parametrize(("concurrency", "answer"), [(1, "ok typed"), (2, "ok")])
def test_a_breakpoint_takes_commands_at_concurrency_one_and_is_passed_over_otherwise(make_suite, concurrency, answer):
    code = "def answer(p):\n    words = ['ok']\n    breakpoint()\n    return ' '.join(words)"
    suite = make_suite(cases(1), f"{AGENT}[run]\ndraws = 1\nconcurrency = {concurrency}", {"agent.py": code})
    command = [sys.executable, "-m", "evalkit", "gate", suite, "--no-report"]
    done = subprocess.run(command, input="words.append('typed')\ncontinue\n", text=True, capture_output=True)
    assert (done.returncode, "(Pdb)" in done.stderr) == (0, concurrency == 1)
    assert json.loads((suite / ".evalkit/gate/traces.jsonl").read_text())["output"] == answer


def test_without_isolation_one_worker_makes_the_draws_together(make_suite):
    code = (
        "import os, threading\nall_in = threading.Barrier(4, timeout=60)\n"
        "def answer(p):\n    all_in.wait()\n    return f'ok {os.getpid()}'"
    )
    result = evalkit.gate(make_suite(cases(4), AGENT + "isolate = false\n[run]\ndraws = 1", {"agent.py": code}))
    assert (result.status, len(set(outputs(result)))) == ("pass", 1)


def test_a_timeout_in_a_shared_worker_fails_only_its_own_draw(make_suite):
    code = (
        "import os, time\ndef answer(p):\n    if p == 'c0': time.sleep(600)\n"
        "    if p == 'c1': time.sleep(1)\n"
        "    if p == 'c2' and not os.path.exists(__file__ + '.once'):\n"
        "        open(__file__ + '.once', 'w')\n        time.sleep(600)\n    return 'ok'"
    )
    toml = AGENT + "isolate = false\ntimeout_s = 3\n[run]\ndraws = 1\nconcurrency = 2"
    result = evalkit.gate(make_suite(cases(3), toml, {"agent.py": code}))
    assert (outputs(result), result.verdict.cost.retried_draws) == ([None, "ok", "ok"], 1)


SLOW = "import os, time\ndef answer(p):\n    time.sleep(0.2)\n    return f'ok {os.getpid()}'"


@pytest.mark.parametrize(("free", "one_worker"), [(2**40, False), (2**20, True)])
def test_more_workers_start_only_while_there_is_memory(make_suite, monkeypatch, tmp_path, free, one_worker):
    (tmp_path / "memory.max").write_text(str(free))
    (tmp_path / "memory.stat").write_text("anon 0\n")
    monkeypatch.setattr(workers, "_CGROUP", tmp_path)
    result = evalkit.gate(make_suite(cases(4), AGENT, {"agent.py": SLOW}))
    assert (result.status, len(set(outputs(result))) == 1) == ("pass", one_worker)


def test_an_agent_that_can_be_loaded_only_once_gets_by_with_one_worker(make_suite):
    result = evalkit.gate(make_suite(cases(4), AGENT, {"agent.py": f"open(__file__ + '.lock', 'x')\n{SLOW}"}))
    assert (result.status, len(set(outputs(result)))) == ("pass", 1)
