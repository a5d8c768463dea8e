import asyncio
import subprocess
import sys

import pytest

from evalkit.agents.process import identify, kill_tree, run_process
from evalkit.records.errors import Unavailable

PARENT = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(*(subprocess.Popen(["sleep", "60"], start_new_session=apart).pid for apart in (True, False)), flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("grace_s", [0, 0.1])
@pytest.mark.parametrize(("leads_a_group", "has_groups"), [(True, True), (False, True), (False, False)])
def test_a_tree_is_killed_whole_and_its_exit_code_is_kept(monkeypatch, leads_a_group, has_groups, grace_s):
    monkeypatch.setattr("evalkit.agents.process.HAS_GROUPS", has_groups)
    argv = [sys.executable, "-c", PARENT]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=leads_a_group) as parent:
        children = [int(pid) for pid in parent.stdout.readline().split()]
        kill_tree(parent.pid, grace_s=grace_s)
        assert [identify(pid) for pid in (parent.pid, *children)] == [None] * 3
    assert parent.returncode == -9


def test_a_group_is_killed_after_its_leader_has_gone():
    with subprocess.Popen(["sh", "-c", "sleep 60 & echo $!"], stdout=subprocess.PIPE, start_new_session=True) as shell:
        orphan = int(shell.stdout.readline())
    assert identify(orphan)
    kill_tree(shell.pid)
    assert identify(orphan) is None


def test_a_command_is_refused_where_there_are_no_process_groups(monkeypatch, tmp_path):
    monkeypatch.setattr("evalkit.agents.process.HAS_GROUPS", False)
    with pytest.raises(Unavailable, match="WSL") as raised:
        asyncio.run(run_process(["true"], cwd=tmp_path, timeout_s=5))
    assert not raised.value.retry
