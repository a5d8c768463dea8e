"""A simulated user: a model or a Python function that plays the user's side of a conversation."""

import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from evalkit.agents.calls import Budget, Caller, Rejected
from evalkit.agents.workers import WorkerDied
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message, ModelCall
from evalkit.scoring.judges.judge import HostedFunction
from evalkit.store.redaction import redact

if TYPE_CHECKING:
    from evalkit.scoring.judges.model_clients import Complete, ModelClient

# These texts are part of the user's fingerprint: an edit makes every suite with a simulated user record a new baseline.
INSTRUCTIONS = """\
You write the User's lines in a chat between a User and a company's Agent. The User writes in the first person, as \
briefly as people do, and never makes up a fact.

Reply with one JSON object and nothing else. Its keys are "message", the User's next line, and "done". Make "done" \
true, with an empty message, once the User has what they wanted or clearly will not get it."""
SCRIPT = """\
The User was told:
{instructions}

The chat so far:
{chat}

What does the User say to the Agent next?"""
REPLY_SCHEMA = {
    "type": "object",
    "properties": {"message": {"type": "string"}, "done": {"type": "boolean"}},
    "required": ["message", "done"],
    "additionalProperties": False,
}


class Reply(NamedTuple):
    """One call to a simulated user. `is_last` means that the user has finished, and `flaw` says why it is unusable."""

    message: str | None
    is_last: bool = True
    call: ModelCall = ModelCall()
    flaw: str | None = None


Player = Callable[[Case, list[Message]], Awaitable[Reply]]


class _Said(msgspec.Struct):
    """The JSON object that the model is asked for."""

    message: str = ""
    done: bool = False


class SimulatedUser:
    """The user in each case that has `user` instructions. It sees what was said, and nothing else.

    Args:
        source: The function, or the client of the model.
        settings: The `[user]` table.
    """

    def __init__(self, source: "HostedFunction | ModelClient", settings: JudgeSettings) -> None:
        self._source, self._settings = source, settings

    def problems(self) -> list[str]:
        return self._source.problems()

    def fingerprint(self) -> str:
        source, settings = self._source, self._settings
        if isinstance(source, HostedFunction):
            return fingerprint(source.outline() or source.function.name)
        return fingerprint([source.model, settings.temperature, settings.options, INSTRUCTIONS, SCRIPT])

    @asynccontextmanager
    async def open(
        self, concurrency: int, budget: Budget
    ) -> AsyncIterator[Callable[[list[ModelCall], Case, list[Message]], Awaitable[tuple[str | None, bool]]]]:
        """Gives the function that asks for the next message. It adds each call to the list that it is given first."""
        caller = Caller(concurrency=concurrency, budget=budget, timeout_s=self._settings.timeout_s)

        async def next_message(calls: list[ModelCall], case: Case, messages: list[Message]) -> tuple[str | None, bool]:
            async def attempt() -> tuple[str | None, bool]:
                calls.append(ModelCall())
                reply = await play(case, messages)
                calls[-1] = reply.call
                budget.spend(reply.call.cost_usd)
                if reply.flaw:
                    raise Unavailable(reply.flaw)
                return reply.message, reply.is_last

            try:
                return await caller.call(attempt)
            except Unavailable as fault:
                # Its own tries are used up, and starting the draw again would only pay the agent once more.
                raise Rejected(f"the simulated user failed: {fault}") from None

        async with self._player() as play:
            yield next_message

    def _player(self) -> AbstractAsyncContextManager[Player]:
        if isinstance(self._source, HostedFunction):
            return nullcontext(partial(_ask_function, self._source))
        return _model_player(self._source)


async def _ask_function(function: HostedFunction, case: Case, messages: list[Message]) -> Reply:
    chat = [{"role": message.role, "content": message.content} for message in messages]
    try:
        outcome = await function.call([deepcopy(case), chat])
    except WorkerDied as death:
        raise Rejected(str(death)) from None
    if outcome.error:
        raise outcome.outage or Rejected(f"it raised {outcome.error}")
    if not (outcome.value is None or (isinstance(outcome.value, str) and outcome.value.strip())):
        raise Rejected(f"it returned {reprlib.repr(outcome.value)}; return the next message, or None to stop")
    return Reply(outcome.value, is_last=outcome.value is None)


@asynccontextmanager
async def _model_player(client: "ModelClient") -> AsyncIterator[Player]:
    async with client.open() as complete:
        yield partial(_ask_model, complete)


async def _ask_model(complete: "Complete", case: Case, messages: list[Message]) -> Reply:
    from evalkit.scoring.judges.model_clients import InputRefused, quoted
    from evalkit.scoring.judges.rubric import BadReply, json_value

    try:
        script = Message(role="user", content=redact(_script(case, messages)))
        completion = await complete(INSTRUCTIONS, [script], REPLY_SCHEMA)
    except InputRefused as refusal:
        raise Rejected(str(refusal)) from None
    try:
        if completion.flaw:
            raise BadReply(completion.flaw)
        said = msgspec.convert(json_value(completion.text), _Said)
        if not (said.done or said.message.strip()):
            raise BadReply("has no message")
    except (BadReply, msgspec.ValidationError) as flaw:
        return Reply(None, call=completion.call, flaw=f"its reply {flaw}: {quoted(completion.text) or '(empty)'}")
    # Last words are still said: they may be the "yes, go ahead" that the agent is waiting for.
    return Reply(said.message.strip() or None, is_last=said.done and bool(messages), call=completion.call)


def _script(case: Case, messages: list[Message]) -> str:
    """The chat as one text. A model that is given the user's turns as its own slips back into being an assistant."""
    lines = [f"{'User' if message.role == 'user' else 'Agent'}: {message.content}" for message in messages]
    return SCRIPT.format(instructions=case.user, chat="\n".join(lines) or "(Nothing yet.)")
