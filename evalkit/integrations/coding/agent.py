"""A coding agent works in a copy of the repository for each draw, and is judged on what it changed there."""

import os
import re
import shlex
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.calls import Rejected
from evalkit.agents.local import invoke_command, trace_from_process
from evalkit.agents.process import Finished, run_process, with_tail
from evalkit.agents.replies import json_documents
from evalkit.agents.session import Invoker, Session, find_program
from evalkit.integrations.coding.events import reader_for, trace_from_events
from evalkit.integrations.coding.presets import PRESETS, Preset
from evalkit.integrations.coding.workspace import Workspace, Workspaces, open_workspaces
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import CommandResult, Trace
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redact
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import RULES_FILES, repository_root

COMMAND_OUTPUT_CHARACTERS = 4000
KEY_REFUSED = re.compile(r"\b40[13]\b|not logged in|(invalid|incorrect) (x-)?api.key|api key not valid", re.IGNORECASE)
# Bubblewrap's complaint, as the whole output of a command or in the program's own log, and not in a file that was read.
SANDBOX_FAILED = re.compile(
    r'(?m)(?:"aggregated_output": ?"|^(?!\{).*)'
    r'(bwrap: (?:loopback|setting up uid map|No permissions to creat|Creating new namespace)[^"\\\n]*)'
)
# What a shell reports for each.
TIMED_OUT, NOT_FOUND = 124, 127


def check_coding_agent(settings: AgentSettings, *, folder: Path) -> None:
    raise_problems([f"{folder / SETTINGS_FILE}: [agent] {problem}" for problem in _problems(settings, folder)])


@asynccontextmanager
async def open_coding_agent(
    settings: AgentSettings, *, folder: Path, check_folder: Path | None
) -> AsyncIterator[Invoker]:
    async with open_workspaces(settings, folder) as workspaces:
        yield partial(_draw, settings, workspaces, check_folder)


def _problems(settings: AgentSettings, folder: Path) -> Iterator[str]:
    if not shutil.which("git"):
        yield "a coding agent needs git to copy the repository; install it"
    if settings.preset and not settings.deploy and not find_program(settings.preset, settings):
        package = PRESETS[settings.preset].package
        yield f'preset: the program "{settings.preset}" was not found; install it with "npm install -g {package}"'
    if not (root := repository_root(settings, folder)).is_dir():
        yield f"repository: {root} is not a folder; give the path from the suite's folder"
    rules = [name for name in RULES_FILES if (folder / name).exists()]
    if rules and not settings.repository and root != folder.resolve():
        outer = os.path.relpath(root, folder.resolve())
        yield (
            f"the suite's folder is left out of each copy, and {rules[0]} with it; "
            f'set repository = "." to copy this folder, or "{outer}" to go on without it'
        )


async def _draw(settings: AgentSettings, workspaces: Workspaces, check_folder: Path | None, session: Session) -> Trace:
    case = session.case
    async with workspaces.fresh() as workspace:
        if settings.setup:
            await _set_up(settings, workspace)
        started = time.perf_counter()
        trace = await _run_agent(settings, workspace, session)
        trace = replace(trace, latency_s=time.perf_counter() - started, files=await workspace.added_lines())
        if case.asserts and case.asserts.command and not trace.error:
            command = workspace.locate(case.asserts.command, check_folder)
            return replace(trace, command=await _run_check(command, settings, workspace))
        return trace


async def _set_up(settings: AgentSettings, workspace: Workspace) -> None:
    finished = await _run(workspace.locate(settings.setup), settings, workspace)
    if finished.failure:
        raise Unavailable(f"[agent] setup {finished.failure}")
    await workspace.start_here()


async def _run_agent(settings: AgentSettings, workspace: Workspace, session: Session) -> Trace:
    if settings.preset:
        trace = await _run_preset(PRESETS[settings.preset], settings, workspace, session)
    else:
        located = replace(settings, command=workspace.locate(settings.command or []))
        trace = await invoke_command(located, workspace.copy, trace_from_documents, session)
    if trace.unavailable and KEY_REFUSED.search(trace.error or ""):
        advice = "a draw has no saved login, so set the key in the environment"
        raise Unavailable(f"the coding agent's API refused it ({advice}): {trace.error}", retry=False)
    if trace.unavailable:
        raise Unavailable(f"the coding agent's API failed: {trace.error}")
    return trace


async def _run_preset(preset: Preset, settings: AgentSettings, workspace: Workspace, session: Session) -> Trace:
    env = preset.configure(workspace.config) | settings.env | session.env
    argv, prompt = preset.argv(settings), session.prompt
    finished = await run_process(argv, cwd=workspace.copy, env=env, stdin=prompt, timeout_s=settings.timeout_s)
    return _trace_from(finished, preset, settings.timeout_s)


def _trace_from(finished: Finished, preset: Preset, timeout_s: float) -> Trace:
    """The events decide, not the exit code: some of these programs hang, or exit with 1, after a good answer."""
    program, events = preset.command[0], json_documents(finished.stdout)
    if complaint := SANDBOX_FAILED.search(f"{finished.stdout}\n{finished.stderr}"):
        advice = "allow unprivileged user namespaces on this machine, as docs/reference/coding-agents.md describes"
        raise Unavailable(f"{program}'s sandbox could not start ({complaint[1]}); {advice}", retry=False)
    trace = trace_from_events(events) if any(map(reader_for, events)) else None
    if trace and not trace.error:
        return trace
    if finished.timed_out and (notice := re.search(preset.retry_notice, f"{finished.stdout}\n{finished.stderr}")):
        raise Rejected(with_tail(f"{program} ran out of time while its API was failing", notice[0]))
    if trace is None:
        failure = finished.failure or with_tail("printed no events", finished.stderr or finished.stdout)
        raise Unavailable(f"{program} did not start: it {failure}", retry=False)
    if trace.unavailable:
        return trace
    if finished.timed_out or finished.overflowed:
        return replace(trace, error=trace_from_process(finished, timeout_s, trace_from_documents).error)
    return replace(trace, error=with_tail(str(trace.error), finished.stderr))


async def _run_check(command: list[str], settings: AgentSettings, workspace: Workspace) -> CommandResult:
    try:
        finished = await _run(command, settings, workspace)
    except Unavailable as fault:
        if "/" not in command[0]:
            raise Unavailable(f"assert.command {shlex.join(command)}: {fault}", retry=False) from None
        return CommandResult(exit_code=NOT_FOUND, output=str(fault))  # A program that the agent was to write.
    if finished.timed_out:
        return CommandResult(exit_code=TIMED_OUT, output=f"timed out after timeout_s = {settings.timeout_s:g}")
    output = redact(finished.stdout + finished.stderr)[-COMMAND_OUTPUT_CHARACTERS:]
    return CommandResult(exit_code=finished.exit_code, output=output)


async def _run(argv: list[str], settings: AgentSettings, workspace: Workspace) -> Finished:
    return await run_process(argv, cwd=workspace.copy, env=settings.env, timeout_s=settings.timeout_s)
