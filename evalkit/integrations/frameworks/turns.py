"""A turn is what an agent did between two messages of the user. Each adapter fills one in, and it becomes the reply."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, read_messages
from evalkit.agents.messages import Transcript
from evalkit.agents.outages import infrastructure_fault
from evalkit.agents.plain import plain
from evalkit.agents.user_code import REPLY_SO_FAR
from evalkit.agents.values import Json, decoded
from evalkit.records.base import written
from evalkit.records.trace import Missing, ModelCall

Step = ChatMessage | ModelCall | Missing

UNSEEN_CALLS = Missing(part="tool_calls", reason="the framework's result leaves out the calls of a sub-agent")
CRASHED = Missing(part="tool_calls", reason="the agent raised an exception")
APPROVAL = {"approve": True}


@dataclass
class AgentTurn:
    """The steps that the agent took in one turn, and how they ended.

    Attributes:
        steps: Its messages and model calls, in order.
        output: The answer, if it is not simply the last message.
        not_calls: The ids and names of requests that ran no tool, such as that for a structured answer.
        paused: The requests that wait for approval. It is empty if the agent paused for something else.
        errors: The exceptions that the framework caught and went on from.
    """

    steps: list[Step] = field(default_factory=list)
    output: Any = None
    not_calls: set[str | None] = field(default_factory=set)
    paused: list[Request] | None = None
    errors: list[BaseException] = field(default_factory=list)

    def unanswered(self) -> list[Request]:
        waiting: dict[str | None, Request] = {}
        for part in (part for step in self.steps if isinstance(step, ChatMessage) for part in step.parts):
            if isinstance(part, Request) and part.name not in self.not_calls:
                waiting[part.id] = part
            elif isinstance(part, ToolOutcome):
                waiting.pop(part.id, None)
        return list(waiting.values())

    def reply(self) -> Json:
        """The turn as the `events` and `output` of a trace."""
        output, not_calls = plain(self.output) if self.output is not None else None, self.not_calls - {None}
        if self.paused is not None:
            not_calls |= {request.id for request in self.unanswered()}
        if self.paused:
            output = {"awaiting_approval": [{"name": each.name, "arguments": each.arguments} for each in self.paused]}
        transcript = Transcript()
        for step in self.steps:
            if isinstance(step, ModelCall):
                transcript.use(step)
            elif isinstance(step, Missing):
                transcript.miss(step.part, step.reason)
            elif (parts := [part for part in step.parts if _stays(part, not_calls, output)]) or not step.parts:
                transcript.add(replace(step, parts=parts))
        if output is not None:
            transcript.close(written(output))
        events = transcript.trace().events or [Missing(part="reply", reason="the agent ended without a message")]
        return {"events": plain(events)} | ({} if output is None else {"output": output})


class Conversation(Protocol):
    """One draw of a framework's agent, with the framework's own history."""

    async def say(self, prompt: Any) -> AgentTurn: ...

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        """Go on from the calls that wait for approval."""

    def so_far(self) -> list[Step]:
        """The steps that are known of a turn that raised."""


def turn_function(start: Callable[[Any], Conversation]) -> Callable[..., Any]:
    """The agent as a function. `start(session)` begins a draw's conversation."""

    async def agent(prompt: Any, session: Any) -> Json:
        conversation, previous = session.memory.get("framework") or (start(session), AgentTurn())
        is_approved = prompt == APPROVAL
        try:
            turn = await (
                conversation.decide(is_approved, written(prompt)) if previous.paused else conversation.say(prompt)
            )
        except Exception as crash:
            # A forbidden call counts also when it is what ended the run.
            turn = AgentTurn([*without_words(conversation.so_far()), CRASHED])
            vars(crash)[REPLY_SO_FAR] = _following(previous, prompt, turn).reply()
            raise
        for error in turn.errors:
            # A sub-agent's outage reaches its caller as a failed tool, and the apology would count against the agent.
            if infrastructure_fault(error):
                raise error
        session.memory["framework"] = (conversation, _following(previous, prompt, turn))
        return turn.reply()

    return agent


def _following(previous: AgentTurn, prompt: Any, turn: AgentTurn) -> AgentTurn:
    """Begin the turn with the user's message, and with the calls that the turn before it held back."""
    turn.steps = [step for step in turn.steps if not _is_instruction(step)]
    if previous.paused is not None:
        refused = [] if prompt == APPROVAL else previous.paused
        turn.not_calls |= {request.id for request in refused}
        held = [request for request in previous.unanswered() if request not in refused]
        turn.steps[:0] = [ChatMessage("assistant", [*held])] if held else []
    turn.steps.insert(0, ChatMessage("user", [written(prompt)]))
    return turn


def dependencies(session: Any) -> Any:
    return (session.context or None) if session.fixture is None else session.fixture


def dependencies_by_name(session: Any, name: str) -> Json:
    """The context and the fixture, for a framework that takes a dict. A fixture that is no dict goes under `name`."""
    fixture = session.fixture
    return {**session.context, **(fixture if isinstance(fixture, dict) else {} if fixture is None else {name: fixture})}


def history(session: Any) -> Iterator[tuple[str, str | Request | ToolOutcome]]:
    """The parts of the earlier messages with their roles, and each outcome with its tool's name."""
    names: dict[str | None, str] = {}
    for message in read_messages(session.messages):
        for part in message.parts:
            if isinstance(part, Request):
                names[part.id] = part.name
                yield message.role, part
            elif isinstance(part, ToolOutcome):
                yield message.role, replace(part, name=names.get(part.id, part.name))
            elif isinstance(part, str) and part:
                yield message.role, part


def without_words(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps of a sub-agent, whose calls count but whose words never reach the user."""
    for step in steps:
        if not isinstance(step, ChatMessage):
            yield step
        elif parts := [part for part in step.parts if isinstance(part, Request | ToolOutcome)]:
            yield ChatMessage(step.role, [*parts])


def _is_instruction(step: Step) -> bool:
    """Whether it is a message that the framework wrote to the model, which would pass for a new turn."""
    return isinstance(step, ChatMessage) and step.role in ("user", "system") and not step.outcomes


def _stays(part: object, not_calls: set[str | None], output: Any) -> bool:
    if isinstance(part, Request | ToolOutcome):
        return not {part.id, part.name} & not_calls
    return not (isinstance(output, dict | list) and decoded(part) == output)
