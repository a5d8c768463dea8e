"""An agent that is a Python function."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from evalkit.agents.event_loop import in_thread
from evalkit.agents.outages import infrastructure_fault
from evalkit.agents.replies import DocumentReader, timed_out, trace_from_value
from evalkit.agents.user_code import describe_exception
from evalkit.records.trace import Trace

AgentFunction = Callable[[str], Any]


async def invoke_function(function: AgentFunction, prompt: str, timeout_s: float, read: DocumentReader) -> Trace:
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            reply = function(prompt) if inspect.iscoroutinefunction(function) else await in_thread(function, prompt)
            if inspect.isawaitable(reply):
                reply = await reply
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        # A CancelledError that nobody asked for is the agent's own, and must not end the run.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from error
        if timeout.expired():
            return timed_out(timeout_s)
        if fault := infrastructure_fault(error):
            raise fault from None
        return Trace(error=describe_exception(error))
    return trace_from_value(reply, read)
