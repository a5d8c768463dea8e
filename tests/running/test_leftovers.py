"""A run leaves behind neither a key nor a process."""

import time

import pytest

from evalkit.agents.process import identify
from evalkit.pipeline.gate import gate
from tests.fakes.projects import COMMAND_AGENT, MAIN, ONE_DRAW, PYTHON_AGENT, project

KEY = "zzshopkeyvalue77"


@pytest.mark.parametrize(
    ("name", "agent"), [(".env", COMMAND_AGENT), (".env.local", COMMAND_AGENT), ("config/prod.env", PYTHON_AGENT)]
)
def test_a_key_from_a_dotenv_file_is_redacted(tmp_path, capfd, name, agent):
    code = (
        "import sys, dotenv\ndef answer(p):\n"
        f"    key = dotenv.dotenv_values(__file__.replace('evals/agent.py', '') + {name!r})['SHOP_KEY']\n"
        "    print(key, file=sys.stderr)\n    return 'good ' + key\n"
    ).replace("__file__", "os.path.abspath(__file__)")
    repository = project(tmp_path, {"evals/agent.py": "import os\n" + code + MAIN}, settings=agent + ONE_DRAW)
    repository.write({name: f"SHOP_KEY={KEY}"})
    result = gate(repository.path / "evals")
    assert {trace.output for trace in result.traces} == {"good [REDACTED]"}
    assert KEY not in "".join(capfd.readouterr())


@pytest.mark.parametrize("agent", [PYTHON_AGENT, COMMAND_AGENT])
@pytest.mark.parametrize("ending", ["return 'good'", "os._exit(1)"])
def test_a_daemon_ends_with_the_run(tmp_path, ending, agent):
    start = "import subprocess as s; print(s.Popen(['sleep', '20'], start_new_session=True, stderr=s.DEVNULL).pid)"
    code = (
        "import os, subprocess, sys\ndef answer(p):\n"
        f"    subprocess.run([sys.executable, '-c', {start!r}], stdout=open({str(tmp_path / 'pids')!r}, 'a'))\n"
        f"    {ending}\n"
    )
    gate(project(tmp_path, {"evals/agent.py": code + MAIN}, settings=agent + ONE_DRAW, ids="a").path / "evals")
    pids, deadline = [int(pid) for pid in (tmp_path / "pids").read_text().split()], time.monotonic() + 3
    while any(map(identify, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert pids
    assert not any(map(identify, pids))
