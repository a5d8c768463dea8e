"""An agent that is a program, started once for each turn."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.process import Finished, run_process
from evalkit.agents.replies import DocumentReader, timed_out, trace_from_text
from evalkit.agents.session import Session, fill
from evalkit.records.base import written
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace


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
