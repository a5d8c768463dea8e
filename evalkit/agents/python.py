"""An agent that is Python code."""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy

from msgspec.structs import replace

from evalkit.agents.replies import DocumentReader, timed_out, trace_from_value
from evalkit.agents.session import Session
from evalkit.agents.turns import answer
from evalkit.agents.user_code import UserFunction
from evalkit.agents.workers import TimedOut, WorkerDied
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
        return Trace(error=outcome.error, traceback=outcome.traceback, latency_s=outcome.seconds)
    trace = trace_from_value(outcome.value, read)
    return replace(trace, latency_s=outcome.seconds) if trace.latency_s is None else trace
