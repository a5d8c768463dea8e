"""The agents that run on this machine: a Python function, or a program that is started once for each turn."""

import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.process import Finished, run_process
from evalkit.agents.replies import DocumentReader, timed_out, trace_from_text, trace_from_value
from evalkit.agents.session import Session, fill
from evalkit.agents.turns import answer
from evalkit.agents.user_code import UserFunction
from evalkit.agents.workers import TimedOut, WorkerDied
from evalkit.records.base import written
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace

# Gives what a worker enters around one call, such as the tracing context. It must be possible to pickle that.
Surroundings = Callable[[Session], Callable[[], AbstractContextManager[object]]]


async def invoke_function(
    function: UserFunction, timeout_s: float, read: DocumentReader, around: Surroundings | None, session: Session
) -> Trace:
    case, inside = session.case, around(session) if around else nullcontext
    fields = {
        "id": session.id,
        "case": case,
        "draw": session.draw,
        "context": case.context,
        "messages": session.messages,
    }
    arguments = function, deepcopy(session.input), session.id, pickle.dumps(fields), inside
    try:
        outcome = await session.host.run(answer, *arguments, timeout_s=timeout_s)
    except TimedOut:
        return timed_out(timeout_s)
    except WorkerDied as death:
        return Trace(error=str(death))
    if outcome.outage:
        raise outcome.outage
    if outcome.error:
        so_far = trace_from_value(outcome.value, read) if outcome.value else Trace()
        return replace(so_far, error=outcome.error, traceback=outcome.traceback, latency_s=outcome.seconds)
    trace = trace_from_value(outcome.value, read)
    return replace(trace, latency_s=outcome.seconds) if trace.latency_s is None else trace


async def invoke_command(settings: AgentSettings, cwd: Path, read: DocumentReader, session: Session) -> Trace:
    argv, stdin = with_prompt(settings.command or [], session)
    env = settings.env | session.env
    finished = await run_process(argv, cwd=cwd, env=env, stdin=stdin, timeout_s=settings.timeout_s)
    trace = trace_from_process(finished, settings.timeout_s, read)
    return replace(trace, session_id=trace.session_id or session.id)


def with_prompt(command: Sequence[str], session: Session) -> tuple[list[str], str]:
    """The arguments and the standard input. The prompt goes to exactly one of them."""
    # These three mean something else to many programs, so they count only as a whole argument.
    inside = {"prompt": session.prompt, "session_id": session.id}
    whole = {f"{{{name}}}": written(session.values[name]) for name in ("messages", "context", "fixture")}
    argv = [whole.get(argument) or fill(argument, inside) for argument in command]
    return argv, "" if any("{prompt}" in argument for argument in command) else session.prompt


def trace_from_process(finished: Finished, timeout_s: float, read: DocumentReader) -> Trace:
    if finished.timed_out:
        return timed_out(timeout_s, finished.stderr)
    if finished.exit_code == os.EX_TEMPFAIL:
        raise Unavailable(f"the agent's command {finished.failure}")
    if finished.failure:
        return Trace(error=f"the command {finished.failure}")
    return trace_from_text(finished.stdout, read)
