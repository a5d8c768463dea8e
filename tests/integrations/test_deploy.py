import os
import signal
import subprocess
import sys

import psutil
import pytest

from evalkit.agents.event_loop import run_sync
from evalkit.agents.session import OWNER
from evalkit.integrations.deploy.deployment import Deployment
from evalkit.integrations.deploy.lifecycle import NeverReady
from evalkit.pipeline.teardown import teardown
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from tests.fakes.agent_calls import agent_settings, draw_all, draw_once, eventually, is_running, open_agent
from tests.fakes.loopback import serving

CASE = Case(id="order", prompt="Where is my order?")
SERVER = """
import http.server, os, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200); self.end_headers(); self.wfile.write(str(os.getpid()).encode())
time.sleep(0.2)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def sh(script):
    return ["sh", "-c", script]


def logging_agent(**table):
    steps = {"deploy": sh("echo deploy >> log"), "command": sh("echo draw >> log"), "teardown": sh("echo down >> log")}
    return agent_settings(**(steps | table))


def log_in(folder):
    return (folder / "log").read_text().split()


def state_in(folder):
    return list(folder.glob(".evalkit/deployment-*.json"))


def test_agent_is_deployed_polled_drawn_and_torn_down_and_the_minutes_are_counted(tmp_path):
    third_time = sh("echo poll >> log; test $(grep -c poll log) = 3")
    agent, _ = draw_all(logging_agent(ready_command=third_time), tmp_path, [CASE, CASE])
    assert log_in(tmp_path) == ["deploy", "poll", "poll", "poll", "draw", "draw", "down"]
    assert 0.15 / 60 <= agent.polling_minutes < agent.runtime_minutes
    assert (agent.findings, state_in(tmp_path)) == ([], [])


def test_agent_without_a_lifecycle_has_no_minutes_and_writes_nothing(tmp_path):
    agent, _ = draw_all(agent_settings(command=["cat"]), tmp_path, [CASE])
    assert (agent.runtime_minutes, agent.polling_minutes, list(tmp_path.iterdir())) == (None, None, [])


def test_state_is_on_disk_before_the_deploy_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("VAULT", "open-sesame")
    deploy = sh("cat .evalkit/deployment-$EVALKIT_RUN_ID.json > seen")
    draw_once(logging_agent(deploy=deploy, teardown=sh("echo $KEY >> log"), env={"KEY": "${VAULT}"}), tmp_path)
    seen = (tmp_path / "seen").read_text()
    assert "echo $KEY" in seen and "sesame" not in seen
    assert log_in(tmp_path) == ["draw", "open-sesame"]


def test_health_url_is_polled_until_it_answers_200(tmp_path):
    statuses = [503, 424, 200]
    with serving(lambda request: (statuses.pop(0), "", {})) as url:
        assert draw_once(logging_agent(ready_url=url), tmp_path).error is None
    assert statuses == []


def test_sentinel_left_by_an_earlier_deploy_does_not_count(tmp_path):
    (tmp_path / "ready").touch()
    deploy = sh("(sleep 0.3; echo up >> log; touch ready) &")
    draw_once(logging_agent(deploy=deploy, ready_file="ready"), tmp_path)
    assert log_in(tmp_path) == ["up", "draw", "down"]


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"ready_file": "ready", "ready_timeout_s": 0.2}, "after ready_timeout_s = 0.2, ready does not exist"),
        ({"ready_command": ["sleep", "600"], "ready_timeout_s": 0.2}, "ready_command gave no answer"),
        ({"deploy": sh("echo no quota >&2; exit 4")}, "deploy exited with code 4: no quota"),
        ({"deploy": ["sleep", "600"], "deploy_timeout_s": 1}, "belongs in serve"),
        ({"serve": sh("echo bad port; exit 1"), "ready_file": "ready"}, "serve exited with code 1: bad port"),
    ],
)
def test_never_ready_is_not_a_regression_and_is_torn_down_without_a_draw(table, reason, tmp_path):
    with pytest.raises(NeverReady, match="not a regression") as raised:
        draw_once(logging_agent(**table), tmp_path)
    assert reason in str(raised.value)
    assert [step for step in log_in(tmp_path) if step != "deploy"] == ["down"]


def test_crash_of_the_run_is_torn_down(tmp_path):
    async def crash():
        async with open_agent(logging_agent(), folder=tmp_path):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_sync(crash())
    assert log_in(tmp_path) == ["deploy", "down"]


def test_server_is_started_on_a_free_port_waited_for_and_stopped(tmp_path):
    agent = agent_settings(serve=[sys.executable, "-c", SERVER, "{port}"], http="http://127.0.0.1:{port}/chat")
    assert not is_running(draw_once(agent, tmp_path).output)


def test_another_server_on_the_port_is_not_taken_for_the_one_under_test(tmp_path):
    with serving(lambda request: (200, "old code", {})) as url, pytest.raises(NeverReady, match="before serve"):
        draw_once(agent_settings(serve=["sleep", "600"], http=url), tmp_path)


def test_what_deploy_left_running_is_there_for_teardown_and_gone_after_it(tmp_path):
    deploy = sh("sleep 600 & echo $! > pid")
    agent, _ = draw_all(logging_agent(deploy=deploy, teardown=sh("kill -0 $(cat pid)")), tmp_path, [CASE])
    assert agent.findings == []
    assert not is_running((tmp_path / "pid").read_text())


def test_failed_teardown_warns_and_keeps_its_state_until_one_succeeds(tmp_path):
    agent, [trace] = draw_all(logging_agent(teardown=sh("cat permit")), tmp_path, [CASE])
    [finding] = agent.findings
    assert (trace.error, finding.level) == (None, "warning")
    assert "exited with code 1: cat: permit" in finding.message and "evalkit teardown" in finding.remedy
    with pytest.raises(EvalkitError, match="exited with code 1"):
        teardown(tmp_path)
    (tmp_path / "permit").touch()
    assert [teardown(tmp_path), teardown(tmp_path)] == ["Tore down 1 deployment.", "Nothing to tear down."]


def test_teardown_leaves_alone_a_stranger_that_has_a_saved_process_number(tmp_path):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        Deployment(run_id="a", owner=(1, 0), teardown=None, timeout_s=1, env={}, serve_group=stranger.pid).save(
            tmp_path
        )
        said = teardown(tmp_path)
        survived = stranger.poll() is None
        stranger.kill()
    assert (said, survived) == ("Tore down 1 deployment.", True)


def test_next_run_first_tears_down_what_a_killed_one_left(tmp_path):
    owner_gone = (os.getpid(), 0.0)
    Deployment(run_id="a", owner=owner_gone, teardown=sh("echo old >> log"), timeout_s=60, env={}).save(tmp_path)
    draw_once(logging_agent(), tmp_path)
    assert log_in(tmp_path) == ["old", "deploy", "draw", "down"]


def test_a_draw_is_told_the_name_that_its_deploy_was_given(tmp_path):
    agent = agent_settings(deploy=sh("echo $EVALKIT_RUN_ID > log"), command=sh("echo $EVALKIT_RUN_ID"))
    assert [draw_once(agent, tmp_path).output] == log_in(tmp_path)


def test_teardown_spares_the_draws_of_a_live_run_and_of_another_suite(tmp_path):
    ended = subprocess.Popen(["true"])
    ended.wait()
    owners = [f"{os.getpid()} {tmp_path}", f"{ended.pid} {tmp_path}/other", f"{ended.pid} {tmp_path}"]
    draws = [
        subprocess.Popen(["sleep", "60"], env=os.environ | {OWNER: owner}, start_new_session=True) for owner in owners
    ]
    said, running = teardown(tmp_path), [draw.poll() is None for draw in draws]
    for draw in draws:
        draw.kill()
        draw.wait()
    assert (said, running) == ("Tore down 1 draw.", [True, True, False])


def test_teardown_of_a_mistyped_suite_is_not_a_success(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        teardown(tmp_path / "absent")


HANGING_SUITE = """
[agent]
deploy = ["sh", "-c", "sleep 600 & echo $! >> pids"]
serve = ["sh", "-c", "echo $$ >> pids; touch ready; exec sleep 600"]
ready_file = "ready"
command = ["sh", "-c", "sleep 600 & echo $! >> pids; echo $$ >> pids; touch drawing; wait"]
teardown = ["sh", "-c", "touch tearing; sleep 0.5; echo down >> log"]
[run]
concurrency = 1
"""


@pytest.fixture
def start_gate(make_suite):
    """Starts the real command, and returns once a draw is under way."""
    gates = []

    def start(*options):
        suite = make_suite([{"id": "a", "prompt": "a", "assert": {"contains": "a"}}], HANGING_SUITE)
        argv = [sys.executable, "-P", "-m", "evalkit", "gate", suite, *options]
        gates.append(subprocess.Popen(argv, start_new_session=True))
        assert eventually(lambda: (suite / "drawing").exists() or gates[-1].poll() is not None, 120)
        return gates[-1], suite

    yield start
    for gate in gates:
        gate.terminate()
        gate.wait()


@pytest.mark.parametrize("options", [["--no-report"], []], ids=["no report", "in a kernel"])
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGTERM]], ids=["term", "as CI cancels"])
def test_after_a_signal_in_mid_run_teardown_has_run_and_no_child_remains(start_gate, options, signals):
    gate, suite = start_gate(*options)
    descendants = [child.pid for child in psutil.Process(gate.pid).children(recursive=True)]
    for number in signals:
        gate.send_signal(number)
        assert eventually((suite / "tearing").exists)
    assert gate.wait(120) == 2
    assert (log_in(suite), state_in(suite)) == (["down"], [])
    assert not any(map(is_running, [*descendants, *(suite / "pids").read_text().split()]))


def test_teardown_command_cleans_up_after_a_killed_job_once(start_gate, run_evalkit):
    gate, suite = start_gate("--no-report")
    gate.kill()
    gate.wait()
    (suite / "evalkit.toml").write_text("no longer valid")
    first, second = run_evalkit("teardown", suite), run_evalkit("teardown", suite)
    assert (first.returncode, first.stdout) == (0, "Tore down 1 deployment and 1 draw.\n")
    assert (second.returncode, second.stdout) == (0, "Nothing to tear down.\n")
    assert log_in(suite) == ["down"]
    assert not any(map(is_running, (suite / "pids").read_text().split()))
