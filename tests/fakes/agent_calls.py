"""Drawing from an agent in a test, without the rest of the gate."""

import asyncio
import time
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from evalkit.agents.event_loop import run_sync
from evalkit.agents.fingerprint import changed_files, snapshot
from evalkit.agents.session import Clock, Session
from evalkit.integrations.connect import connect_agent
from evalkit.records.case import Case
from evalkit.records.run import Snapshot
from evalkit.records.settings import AgentSettings, RunSettings
from evalkit.running.conversation import drawn
from evalkit.store.parsing import raise_problems


def agent_settings(**table):
    return msgspec.convert(table, AgentSettings)


def check_agent(source, *, folder, dask=None):
    with ExitStack() as stack:
        agent = connect_agent(source, folder, stack, RunSettings(dask=dask))
        raise_problems(agent.workers.problems() if agent.workers and not agent.needs_opening else [])
        return agent


def describe(source):
    return check_agent(source, folder=Path()).description


@dataclass(eq=False)
class AgentFingerprint:
    """Equal to a later one if a run could be resumed between them."""

    settings: str
    files: Snapshot
    folder: Path

    def __eq__(self, other):
        return self.settings == other.settings and not changed_files(other.files, self.files, self.folder)


def agent_fingerprint(source, *, folder):
    with ExitStack() as stack:
        agent = connect_agent(source, folder, stack, RunSettings())
        return AgentFingerprint(agent.fingerprint(), snapshot(source, folder), folder)


class OpenAgent(Clock):
    def __init__(self, agent, findings):
        super().__init__()
        self.agent, self.findings = agent, findings

    async def draw(self, case, number):
        async with self.agent.lease() as host, drawn(self.agent, self.invoke, Session(case, number, host)) as trace:
            return trace


@asynccontextmanager
async def open_agent(source, *, folder, dask=None, findings=None, check_folder=None):
    with ExitStack() as stack:
        agent = connect_agent(source, folder, stack, RunSettings(dask=dask), check_folder)
        opened = OpenAgent(agent, [] if findings is None else findings)
        async with agent.open(opened, opened.findings) as opened.invoke:
            agent.takes_session()
            yield opened


def draw_all(source, folder, cases):
    """The agent after its teardown, and one trace for each case, drawn at once."""

    async def run():
        async with open_agent(source, folder=folder) as agent:
            traces = await asyncio.gather(*(agent.draw(case, 3) for case in cases))
        return agent, traces

    return run_sync(run())


def draw_once(source, folder, prompt="Where is my order?", **case_fields):
    _, [trace] = draw_all(source, folder, [Case(id="order", prompt=prompt, **case_fields)])
    return trace


def eventually(condition, within_s=60):
    deadline = time.monotonic() + within_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
