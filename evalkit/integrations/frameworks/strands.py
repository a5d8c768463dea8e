"""The adapter for Strands' agents, swarms and graphs.

A Strands agent keeps its conversation in itself and cannot be copied. So draws use it one turn at a time, and each
loads its own snapshot first and leaves the agent as it was found.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from strands import Agent
from strands.agent import AgentResult
from strands.hooks import AfterModelCallEvent, AfterToolCallEvent, MessageAddedEvent
from strands.multiagent.base import MultiAgentBase, MultiAgentResult

from evalkit.agents.chat import Request, ToolOutcome, read_messages
from evalkit.agents.messages import model_call
from evalkit.agents.plain import plain
from evalkit.agents.values import Json, at
from evalkit.integrations.frameworks.turns import (
    AgentTurn,
    Step,
    dependencies_by_name,
    history,
    turn_function,
    without_words,
)
from evalkit.records.base import written
from evalkit.records.trace import ModelCall

SNAPSHOT = ["messages", "state", "conversation_manager_state", "interrupt_state", "system_prompt", "model_state"]


def as_function(agent: Any) -> Callable[..., Any] | None:
    if not isinstance(agent, Agent | MultiAgentBase):
        return None
    if not hasattr(agent, "_evalkit_team"):  # Its hooks must be added only once.
        agent._evalkit_team = _Team(agent)
    return turn_function(partial(_Conversation, agent._evalkit_team))


def as_reply(result: Any) -> Json | None:
    if not isinstance(result, AgentResult | MultiAgentResult):
        return None
    turn = AgentTurn()
    for each in _agent_results(result):
        # The metrics cover every invocation that the agent ever made.
        cycles = each.metrics.traces[-len(each.metrics.latest_agent_invocation.cycles) :]
        messages = [child.message for cycle in cycles for child in cycle.children if child.message]
        turn.steps += [step for message in messages or [each.message] for step in _steps(message, None)]
    return _finished(turn, result).reply()


class _Team:
    """An agent with all the agents that it runs, and the record of the turn that they are taking."""

    def __init__(self, root: Any) -> None:
        self.root, self.lock, self.turn = root, asyncio.Lock(), AgentTurn()
        self.failures: dict[object, BaseException | None] = {}
        self.speakers = _speakers(root)
        self.members = list(self.speakers)
        for member in self.members:
            self.members += [agent for agent in _sub_agents(member) if agent not in self.members]
            _detach_storage(member)
            member.hooks.add_callback(MessageAddedEvent, self._note_message)
            member.hooks.add_callback(AfterModelCallEvent, self._note_failure)
            member.hooks.add_callback(AfterToolCallEvent, self._note_failure)

    def snapshots(self) -> list[Any]:
        return [member.take_snapshot(include=SNAPSHOT) for member in self.members]

    def load(self, snapshots: list[Any]) -> None:
        for member, snapshot in zip(self.members, snapshots, strict=True):
            member.load_snapshot(snapshot)

    def _note_message(self, event: Any) -> None:
        steps = _steps(event.message, at(event.agent.model.get_config(), "model_id"))
        self.turn.steps += steps if event.agent in self.speakers else without_words(steps)

    def _note_failure(self, event: Any) -> None:
        """A retry that succeeds takes the place of the failure."""
        self.failures[event.tool_use["toolUseId"] if hasattr(event, "tool_use") else event.agent] = event.exception


class _Conversation:
    """One draw, kept between its turns as snapshots of the team."""

    def __init__(self, team: _Team, session: Any) -> None:
        self.team = team
        self.snapshots: list[Any] = []
        self.state = dependencies_by_name(session, "fixture")
        runs = groupby(history(session), lambda each: "assistant" if each[0] == "assistant" else "user")
        self.earlier: list[Json] = [{"role": role, "content": [_block(part) for _, part in run]} for role, run in runs]
        self.interrupts: list[Any] = []
        self.turn = AgentTurn()

    async def say(self, prompt: Any) -> AgentTurn:
        if self.interrupts:
            return await self._answer(prompt)
        if isinstance(self.team.root, Agent):
            return await self._run(written(prompt))
        # A swarm or a graph starts each task afresh and takes no messages, so the task tells it what was said.
        told = [
            f"{each['role']}: {part['text']}" for each in self.earlier for part in each["content"] if "text" in part
        ]
        self.snapshots = []
        self.team.root._interrupt_state.deactivate()
        turn = await self._run("\n".join([*told, f"user: {written(prompt)}"]) if told else written(prompt))
        said = [event["content"] for event in turn.reply()["events"] if event.get("role") == "assistant"]
        self.earlier += [
            {"role": role, "content": [_block(text)]}
            for role, text in [("user", written(prompt)), *(("assistant", text) for text in said[-1:])]
        ]
        return turn

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        return await self._answer("yes" if is_approved else reason)

    def so_far(self) -> list[Step]:
        return self.turn.steps

    async def _answer(self, response: Any) -> AgentTurn:
        answers = [{"interruptId": each.id, "response": response} for each in self.interrupts]
        return await self._run([{"interruptResponse": answer} for answer in answers])

    async def _run(self, given: Any) -> AgentTurn:
        team = self.team
        async with team.lock:
            found = team.snapshots()
            team.load(self.snapshots or found)
            if isinstance(team.root, Agent):
                team.root.messages += self.earlier
                self.earlier = []
            turn = team.turn = self.turn = AgentTurn()
            team.failures = {}
            try:
                result = await team.root.invoke_async(given, invocation_state=dict(self.state))
                self.snapshots, self.interrupts = team.snapshots(), list(result.interrupts or [])
            finally:
                team.load(found)
            turn.errors = [error for error in team.failures.values() if error]
            return _finished(turn, result)


def _finished(turn: AgentTurn, result: Any) -> AgentTurn:
    for each in _agent_results(result):
        turn.output = each.structured_output
        if turn.output is not None:
            turn.not_calls.add(type(turn.output).__name__)
    if result.interrupts:
        # An interrupt's id names its call. One that a tool raises for itself is a question, and not for approval.
        ids = [each.id for each in result.interrupts if ":before_tool_call:" in each.id]
        turn.paused = [request for request in turn.unanswered() if any(f":{request.id}:" in each for each in ids)]
        turn.output = result.interrupts[-1].reason
    return turn


def _agent_results(result: Any) -> list[Any]:
    """A swarm keeps the exception of a member that failed, where a single agent raises it."""
    if isinstance(result, Exception):
        raise result
    if not isinstance(result, MultiAgentResult):
        return [result]
    return [each for node in result.results.values() for each in _agent_results(node.result)]


def _steps(message: Json, model: str | None) -> list[Step]:
    usage = at(message, "metadata", "usage")
    call = model_call(usage if at(usage, "totalTokens") else None, model) or ModelCall()
    said = read_messages([plain({"role": message["role"], "content": message["content"]})])
    return [*([] if usage is None else [call]), *said]


def _speakers(agent: Any) -> list[Any]:
    if isinstance(agent, Agent):
        return [agent]
    return [each for node in getattr(agent, "nodes", {}).values() for each in _speakers(node.executor)]


def _sub_agents(agent: Any) -> list[Any]:
    """The agents that are its tools, or that a tool's function refers to."""
    found = []
    for tool in agent.tool_registry.registry.values():
        found.append(getattr(tool, "_agent", None))
        if inspect.isfunction(function := inspect.unwrap(tool)):
            names = inspect.getclosurevars(function)
            found += [*names.globals.values(), *names.nonlocals.values()]
    return list(dict.fromkeys(each for each in found if isinstance(each, Agent)))


def _detach_storage(agent: Any) -> None:
    """A session manager would carry each draw's messages to the next worker and the next run."""
    if agent._session_manager is None:
        return
    classes = {kind.__name__ for kind in type(agent._session_manager).__mro__}
    for entries in agent.hooks._registered_callbacks.values():
        entries[:] = [
            each for each in entries if getattr(each.callback, "__qualname__", "").split(".")[0] not in classes
        ]
    agent._session_manager, agent.messages = None, []


def _block(part: str | Request | ToolOutcome) -> Json:
    if isinstance(part, Request):
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments}}
    if isinstance(part, ToolOutcome):
        return {"toolResult": {"toolUseId": part.id, "status": "success", "content": [{"text": written(part.result)}]}}
    return {"text": part}
