"""Draws on a real Dask cluster of two worker processes on loopback."""

import asyncio
import json
import os
import socket
import time

import psutil
import pytest
from distributed import LocalCluster

import evalkit
from evalkit.agents.event_loop import run_sync
from evalkit.records.case import Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import AgentSettings
from tests.fakes.agent_calls import check_agent, open_agent

CASE = Case(id="a", prompt="hi")
PYTHON = AgentSettings(python="agent.py:answer")
# Its answers depend only on the case and the draw. It kills the worker above it once, if it is told to.
SEEDED_AGENT = """
if [ "$EVALKIT_CASE_ID $EVALKIT_DRAW" = "c1 1" ] && rm kill-a-worker 2>/dev/null; then kill -9 $PPID; exit; fi
if [ $EVALKIT_CASE_ID = c1 ] && [ -e broken ] && [ $EVALKIT_DRAW != 2 ]; then echo bad; else echo good; fi
"""


def local_cluster(workers, **options):
    status_pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        n_workers=workers, threads_per_worker=2, host="127.0.0.1", scheduler_kwargs=status_pages, **options
    )


@pytest.fixture(scope="module")
def address():
    with local_cluster(2) as cluster:
        yield cluster.scheduler_address


def draws(source, folder, address, count=1):
    async def run():
        async with open_agent(source, folder=folder, dask=address) as agent:
            return await asyncio.gather(*(agent.draw(CASE, draw) for draw in range(count)))

    return run_sync(run())


def test_a_worker_killed_in_mid_run_gives_the_same_verdict_as_a_local_run(address, make_suite, run_evalkit):
    cases = [{"id": f"c{n}", "prompt": "hi", "assert": {"must_match": "good"}} for n in range(4)]
    toml = '[agent]\ncommand = ["sh", "agent.sh"]\n'
    suite = make_suite(cases, toml, {"agent.sh": SEEDED_AGENT})
    assert run_evalkit("baseline", suite).returncode == 0
    (suite / "broken").touch()

    def gate():
        run_evalkit("gate", suite, "--no-report")
        verdict = json.loads((suite / ".evalkit/gate/verdict.json").read_text())
        traces = evalkit.read_traces(suite / ".evalkit/gate/traces.jsonl")
        facts = {key: verdict[key] for key in ("status", "reasons", "score", "regressed", "flaky")}
        return facts, sorted((trace.case_id, trace.draw, trace.output) for trace in traces)

    local = gate()
    (suite / "evalkit.toml").write_text(f'{toml}[run]\ndask = "{address}"\n')
    (suite / "kill-a-worker").touch()
    assert gate() == local
    assert (local[0]["status"], local[0]["regressed"]) == ("blocked", ["c1"])
    assert not (suite / "kill-a-worker").exists()


def test_a_worker_runs_todays_agent_and_todays_modules_not_those_of_its_last_run(address, tmp_path):
    agent = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport shop\nanswer = lambda _: shop.WORD + '!'"
    (tmp_path / "evals").mkdir()
    for word, mark in (("old", "!"), ("newer", "?")):
        (tmp_path / "shop.py").write_text(f"WORD = '{word}'")
        (tmp_path / "evals/agent.py").write_text(agent.replace("!", mark))
        assert {trace.output for trace in draws(PYTHON, tmp_path / "evals", address, 8)} == {word + mark}


def test_a_worker_with_other_code_than_the_driver_refuses_to_draw(address, tmp_path):
    async def run():
        (tmp_path / "agent.py").write_text("answer = lambda _: 'fresh'")
        async with open_agent(PYTHON, folder=tmp_path, dask=address) as agent:
            (tmp_path / "agent.py").write_text("answer = lambda _: 'stale'")
            await agent.draw(CASE, 0)

    with pytest.raises(Unavailable, match="does not have this version of the agent"):
        run_sync(run())


def test_a_function_runs_on_the_workers_and_its_faults_keep_their_kind(address, tmp_path):
    def down(prompt):
        raise Unavailable("no key", retry=False)

    assert draws(lambda _: str(os.getpid()), tmp_path, address)[0].output != str(os.getpid())
    assert "ZeroDivisionError" in draws(lambda _: 1 / 0, tmp_path, address)[0].error
    with pytest.raises(Unavailable, match=r"^no key$") as raised:
        draws(down, tmp_path, address)
    assert not raised.value.retry


def test_a_coding_agents_draws_each_get_a_copy_on_the_workers(address, tmp_path):
    source = AgentSettings(command=["sh", "-c", "echo $EVALKIT_DRAW >> log; echo done"], workspace=True)
    assert [trace.files for trace in draws(source, tmp_path, address, 6)] == [{"log": str(n)} for n in range(6)]


def test_a_cancelled_run_stops_the_agent_on_the_worker(address, tmp_path):
    source = AgentSettings(command=["sh", "-c", "echo $$ > new; mv new pid; exec sleep 120"])

    async def run():
        async with open_agent(source, folder=tmp_path, dask=address) as agent:
            task = asyncio.create_task(agent.draw(CASE, 0))
            while not (tmp_path / "pid").exists() and not task.done():
                await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])

    run_sync(run())
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 30
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not psutil.pid_exists(pid)


def test_a_cluster_without_workers_is_an_error_and_not_a_hang(tmp_path):
    with local_cluster(0) as cluster, pytest.raises(Unavailable, match="had no worker"):
        draws(AgentSettings(command=["true"], ready_timeout_s=0.2), tmp_path, cluster.scheduler_address)


def test_a_scheduler_that_goes_away_is_an_error(tmp_path):
    async def run():
        cluster = await local_cluster(0, asynchronous=True)
        async with open_agent(
            AgentSettings(command=["true"]), folder=tmp_path, dask=cluster.scheduler_address
        ) as agent:
            task = asyncio.create_task(agent.draw(CASE, 0))
            await asyncio.sleep(0)
            await cluster.close()
            await task

    with pytest.raises(Unavailable, match="the Dask cluster failed"):
        run_sync(run())


def test_an_address_where_nothing_listens_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.integrations.dask.driver.CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match=r"no Dask scheduler answers at tcp://127\.0\.0\.1"):
            draws(str, tmp_path, f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_missing_dask_says_how_to_install_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.store.files.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[dask\]" in a checkout'):
        check_agent(lambda prompt: prompt, folder=tmp_path, dask="tcp://127.0.0.1:1")


def test_a_conversation_and_its_fixture_stay_on_one_worker(address, make_suite, run_evalkit):
    code = """
class Notes(list):
    def state(self):
        return {"heard": list(self)}
def notes(case):
    yield Notes()
def answer(prompt, session):
    session.fixture.append(prompt)
    return "ok"
"""
    case = {"id": "a", "turns": ["one", "two"], "assert": {"state": {"heard": ["one", "two"]}}}
    toml = f'[agent]\npython = "bot.py:answer"\nfixture = "bot.py:notes"\n[run]\ndask = "{address}"\ndraws = 3'
    suite = make_suite([case], toml, {"bot.py": code})
    assert run_evalkit("gate", suite, "--no-report").returncode == 0
    assert json.loads((suite / ".evalkit/gate/verdict.json").read_text())["cost"]["agent_calls"] == 6
