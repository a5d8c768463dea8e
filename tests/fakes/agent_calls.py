"""Drawing from an agent in a test, without the rest of the gate."""

import asyncio
import time

import msgspec
import psutil

from evalkit.agents.event_loop import run_sync
from evalkit.integrations.connect import open_agent
from evalkit.records.case import Case
from evalkit.records.settings import AgentSettings


def agent_settings(**table):
    return msgspec.convert(table, AgentSettings)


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
