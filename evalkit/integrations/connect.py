"""From a suite's settings to the agent and the judge that they name. Each outside system loads only if it is named."""

import asyncio
import os
import secrets
import shlex
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from evalkit.agents.agent import Agent
from evalkit.agents.fingerprint import function_fingerprint
from evalkit.agents.local import Surroundings, invoke_command, invoke_function
from evalkit.agents.session import OWNER, RUN_ID, Clock, Invoker, fill, resolved
from evalkit.agents.user_code import Adapter, UserFunction, load_problems
from evalkit.agents.validation import agent_problems, why_it_forgets
from evalkit.agents.worker_main import WORKER_ID, kill_marked
from evalkit.agents.workers import Workers
from evalkit.integrations.frameworks import as_function, as_reply
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings, JudgeSettings, RunSettings, Suite
from evalkit.records.trace import Trace
from evalkit.running.recording import Recording, Source
from evalkit.running.setup import RunOptions, RunSetup
from evalkit.running.simulated_user import SimulatedUser
from evalkit.scoring.judges.judge import FunctionProvider, HostedFunction, Judge, Provider
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacting
from evalkit.store.settings import SETTINGS_FILE

if TYPE_CHECKING:
    from evalkit.integrations.otel.collection import Telemetry
    from evalkit.integrations.proxy.server import Proxy
    from evalkit.scoring.judges.model_clients import ModelClient

Function = Callable[..., Any]

_PYTHON_KEYS = ("python", "fixture")
_FRAMEWORKS = Adapter(as_function, as_reply)


@contextmanager
def prepared(
    suite: Suite,
    options: RunOptions | None = None,
    *,
    cases: list[Case] | None = None,
    traces: Iterable[Source] | None = None,
    agent: Function | None = None,
    judge: Function | None = None,
    user: Function | None = None,
    fixture: Function | None = None,
    replays: bool = False,
) -> Iterator[RunSetup]:
    """All that a run needs, checked before anything is paid for. Its workers and its redactor end with the block.

    Args:
        suite: The suite.
        options: How it is to be run.
        cases: The cases to run, if not all of the suite's.
        traces: Recorded traces to use in place of the agent, if not those that the options name.
        agent: A function to call in place of the suite's agent.
        judge: A function to call in place of the suite's judge.
        user: A function to call in place of the suite's simulated user.
        fixture: The fixture of a function that is given as the agent.
        replays: Whether to replay main's model calls first, if the agent has a proxy and there is a recording.

    Raises:
        InputError: With everything that would stop the run.
    """
    options, settings = options or RunOptions(), suite.settings
    sources = list(options.traces if traces is None else traces)
    with redacting(suite), ExitStack() as stack:
        setup = RunSetup(suite, options, suite.cases if cases is None else cases, stack)
        if sources or traces is not None:
            from evalkit.integrations.traces import iter_saved_traces

            setup.recording = Recording(sources, suite.cases, iter_saved_traces)
        elif agent_source := agent or settings.agent:
            with setup.noting_problems():
                setup.agent = connect_agent(
                    agent_source, suite.agent_folder, stack, settings.run, suite.folder, fixture
                )
            if simulated := next((case for case in setup.cases if case.user), None):
                with setup.noting_problems():
                    new_workers = partial(setup.new_workers, suite.folder)
                    setup.user = _user(user or settings.simulated_user, suite, simulated, new_workers)
        if setup.judge_names and (judge_source := judge or settings.judge):
            with setup.noting_problems():
                setup.judge = connect_judge(judge_source, suite.folder, partial(setup.new_workers, suite.folder))
        if setup.agent and setup.agent.proxy:
            from evalkit.integrations.proxy.replay import Replay

            setup.replay = Replay(setup, cast("Proxy", setup.agent.proxy), reads=replays)
        setup.check()
        yield setup


def connect_judge(source: JudgeSettings | Function, folder: Path, new_workers: Callable[[], Workers]) -> Judge:
    """The judge that a `[judge]` table or a function is. This needs no key and makes no call."""
    if not isinstance(source, JudgeSettings):
        return Judge(
            FunctionProvider(HostedFunction(UserFunction(source, "judge", place="the judge "))), JudgeSettings()
        )
    return Judge(_provider(source, folder, new_workers), source)


def connect_agent(
    source: AgentSettings | Function,
    folder: Path,
    stack: ExitStack,
    run: RunSettings,
    check_folder: Path | None = None,
    fixture: Function | None = None,
) -> Agent:
    """The agent that an `[agent]` table or a function is. Its workers end when `stack` closes.

    `check_folder` is a base commit's copy of the suite, whose scripts `assert.command` runs in place of the change's.
    """
    if run.dask:
        from evalkit.integrations.dask.driver import check_cluster

        check_cluster(source, has_own_fixture=bool(fixture))
    if not isinstance(source, AgentSettings):
        function = UserFunction(source, "agent", place="the agent ", adapter=_FRAMEWORKS)
        own_fixture = UserFunction(fixture, "fixture", place="the fixture ") if fixture else None
        raise_problems(load_problems([function, *filter(None, [own_fixture])]))
        invoke = partial(invoke_function, function, AgentSettings().timeout_s, _read_documents, None)
        takes_session = cache(function.takes_extra)
        return Agent(
            description=function.name,
            fingerprint=partial(function_fingerprint, source),
            open=partial(_open_function, invoke, source, folder, run.dask),
            function=function,
            fixture=own_fixture,
            takes_session=takes_session,
            refusal=partial(_why_python_forgets, function, takes_session),
            is_remote=bool(run.dask),
        )

    _check(source, folder)
    proxy = stack.enter_context(_proxy(source, folder, run)) if source.proxy else None
    functions = {key: _named(source, key, folder) for key in _PYTHON_KEYS if getattr(source, key) and not run.dask}
    workers, needs_opening = None, bool(source.spans or source.has_lifecycle)
    if functions:
        is_alone = run.concurrency == 1
        workers = stack.enter_context(Workers(is_shared=not (source.isolate or is_alone), is_debuggable=is_alone))
        workers.functions += functions.values()
        workers.env = resolved(source, {}).env
        if proxy:
            workers.env_for = proxy.shared_env if workers.is_shared else proxy.worker_env
    takes_session = cache(lambda: bool(workers and source.python and workers.call(functions["python"].takes_extra)))
    refusal = partial(why_it_forgets, source, folder)
    if "python" in functions:
        refusal = partial(_why_python_forgets, functions["python"], takes_session)
    return Agent(
        description=_describe(source),
        fingerprint=partial(fingerprint, source),
        open=partial(_open, source, folder.absolute(), workers, proxy, run.dask, check_folder),
        is_simulated=source.simulated,
        workers=workers,
        function=functions.get("python"),
        fixture=functions.get("fixture"),
        proxy=proxy,
        takes_session=takes_session,
        refusal=refusal,
        is_remote=bool(run.dask),
        needs_opening=needs_opening,
    )


def _proxy(settings: AgentSettings, folder: Path, run: RunSettings) -> "Proxy":
    from evalkit.integrations.proxy.server import Proxy
    from evalkit.integrations.proxy.upstreams import agent_variables

    if run.dask:
        raise InputError("[agent.proxy] cannot see the calls of a Dask worker; remove it, or [run] dask")
    return Proxy(agent_variables(settings, folder))


def _read_documents(documents: list[Any]) -> Trace | None:
    """An agent that replies with text or with our own fields never needs the readers of other formats."""
    from evalkit.integrations.traces import trace_from_documents

    return trace_from_documents(documents)


def _provider(settings: JudgeSettings, folder: Path, new_workers: Callable[[], Workers]) -> Provider:
    if settings.python and (settings.model or settings.base_url or settings.provider != "openai"):
        raise InputError("[judge] names both a python function and a model or service; keep one")
    if settings.python:
        function = UserFunction(settings.python, "judge", folder, "[judge] python ")
        return FunctionProvider(_hosted(function, new_workers()))
    if settings.provider == "agentcore":
        from evalkit.integrations.aws.evaluate import AgentCoreProvider

        return AgentCoreProvider(settings)
    if not settings.model:
        raise InputError('[judge] names no judge; set model = "..." or python = "judge.py:score"')
    from evalkit.scoring.judges.rubric import ChatProvider

    return ChatProvider(model_client(settings, "judge"), folder)


def model_client(settings: JudgeSettings, role: str) -> "ModelClient":
    if settings.provider == "bedrock":
        from evalkit.integrations.aws.bedrock import BedrockClient

        return BedrockClient(settings, role)
    from evalkit.scoring.judges.model_clients import HTTP_CLIENTS

    return HTTP_CLIENTS[settings.provider](settings, role)


def _user(
    source: JudgeSettings | Function | None, suite: Suite, case: Case, new_workers: Callable[[], Workers]
) -> SimulatedUser:
    if suite.settings.run.dask:
        raise InputError(f"{suite.place(case)}: a simulated user cannot talk to a Dask worker; remove [run] dask")
    if callable(source):
        return SimulatedUser(HostedFunction(UserFunction(source, "user", place="the user ")), JudgeSettings())
    if source is None or source.provider == "agentcore":
        advice = 'add a [user] table with model = "..." or python = "user.py:reply"'
        raise InputError(f"{suite.place(case)}: it has a simulated user, but nothing is set to play one; {advice}")
    if not source.python:
        return SimulatedUser(model_client(source, "user"), source)
    function = UserFunction(source.python, "user", suite.folder, "[user] python ")
    return SimulatedUser(_hosted(function, new_workers()), source)


def _hosted(function: UserFunction, workers: Workers) -> HostedFunction:
    workers.functions.append(function)
    workers.warm()
    return HostedFunction(function, workers)


def _named(settings: AgentSettings, key: str, folder: Path) -> UserFunction:
    """The function that a key of `[agent]` names."""
    target, place = getattr(settings, key), f"{folder / SETTINGS_FILE}: [agent] {key} "
    if key == "fixture":
        return UserFunction(target, "fixture", folder.absolute(), place)
    return UserFunction(target, "agent", folder.absolute(), place, _FRAMEWORKS)


def _why_python_forgets(function: UserFunction, takes_session: Callable[[], bool], case: Case) -> str | None:
    if not case.is_conversation or takes_session():
        return None
    line = f"def {function.name.rpartition(':')[2]}(prompt, session):"
    return f"the agent cannot remember a turn; write `{line}` and read the earlier ones from session.messages"


def _check(settings: AgentSettings, folder: Path) -> None:
    raise_problems([f"{folder / SETTINGS_FILE}: [agent] {problem}" for problem in agent_problems(settings, folder)])
    if settings.is_coding_agent:
        from evalkit.integrations.coding.agent import check_coding_agent

        check_coding_agent(settings, folder=folder)
    elif settings.agentcore:
        from evalkit.integrations.aws.agent import check_agentcore

        check_agentcore(settings)


def _describe(settings: AgentSettings) -> str:
    if settings.agentcore:
        return f"AgentCore runtime {settings.agentcore.runtime}"
    if settings.preset:
        return f"{settings.preset} ({settings.model})" if settings.model else settings.preset
    if settings.http:
        return settings.http.partition("?")[0]
    return settings.python or shlex.join(settings.command or [])


@asynccontextmanager
async def _open_function(
    invoke: Invoker, function: Function, folder: Path, dask: str | None, clock: Clock, findings: list[Finding]
) -> AsyncIterator[Invoker]:
    async with AsyncExitStack() as stack:
        yield await _on_cluster(stack, dask, function, folder) if dask else invoke


@asynccontextmanager
async def _open(
    written: AgentSettings,
    folder: Path,
    workers: Workers | None,
    proxy: "Proxy | None",
    dask: str | None,
    check_folder: Path | None,
    clock: Clock,
    findings: list[Finding],
) -> AsyncIterator[Invoker]:
    async with AsyncExitStack() as stack:
        if proxy:
            stack.callback(lambda: findings.extend(proxy.warnings()))
            written = replace(written, env=written.env | proxy.env()) if written.has_lifecycle else written
        settings, telemetry = await _set_up(stack, written, folder, clock, findings)
        if dask:
            yield await _on_cluster(stack, dask, settings, folder)
            return
        if workers:
            stack.push(workers)  # The agent's processes end before what they use is torn down.
            workers.env = settings.env
        if workers and settings.python:
            around = _capture_spans(workers, telemetry) if telemetry else None
            function = _named(settings, "python", folder)
            invoke: Invoker = partial(invoke_function, function, settings.timeout_s, _read_documents, around)
        else:
            invoke = await _open_program(stack, settings, folder, check_folder, clock)
        invoke = partial(telemetry.draw, invoke) if telemetry and not settings.agentcore else invoke
        yield partial(proxy.turn, invoke) if proxy else invoke


async def _on_cluster(stack: AsyncExitStack, address: str, source: AgentSettings | Function, folder: Path) -> Invoker:
    from evalkit.integrations.dask.driver import open_cluster

    return await stack.enter_async_context(open_cluster(address, source, folder, connect_agent))


async def _open_program(
    stack: AsyncExitStack, settings: AgentSettings, folder: Path, check_folder: Path | None, clock: Clock
) -> Invoker:
    if settings.is_coding_agent:
        from evalkit.integrations.coding.agent import open_coding_agent

        return await stack.enter_async_context(open_coding_agent(settings, folder=folder, check_folder=check_folder))
    if settings.agentcore:
        from evalkit.integrations.aws.agent import open_agentcore

        return await stack.enter_async_context(open_agentcore(settings, settings.agentcore, clock))
    if settings.http:
        from evalkit.agents.http import open_http_agent

        return await stack.enter_async_context(open_http_agent(settings.http, settings, _read_documents))
    return partial(invoke_command, settings, folder, _read_documents)


async def _set_up(
    stack: AsyncExitStack, written: AgentSettings, folder: Path, clock: Clock, findings: list[Finding]
) -> tuple[AgentSettings, "Telemetry | None"]:
    """Start the receiver of spans and the deployment, and give the settings with all that is now known filled in."""
    telemetry = None
    ports = {"port": str(_free_port())} if written.deploy or written.serve else {}
    added = {"EVALKIT_PORT": ports["port"]} if ports else {}
    if written.has_lifecycle:
        added[RUN_ID] = secrets.token_hex(6)
    if written.spans:
        from evalkit.integrations.otel.collection import open_telemetry

        telemetry = await stack.enter_async_context(open_telemetry(written.spans, folder, clock, findings))
        added |= telemetry.exporter_env()
    written = replace(written, env=added | fill(written.env, ports))
    settings = resolved(written, ports)
    if settings.has_lifecycle:
        from evalkit.integrations.deploy.lifecycle import deployed

        await stack.enter_async_context(
            deployed(settings, saved_env=written.env, folder=folder, clock=clock, findings=findings)
        )
    if settings.command or settings.preset:
        marks = {OWNER: f"{os.getpid()} {folder.resolve()}", WORKER_ID: secrets.token_hex(8)}
        settings = replace(settings, env=settings.env | marks)
        stack.callback(kill_marked, marks[WORKER_ID])
    return settings, telemetry


def _capture_spans(workers: Workers, telemetry: "Telemetry") -> Surroundings:
    from evalkit.integrations.otel.in_process import forward_spans, under_our_span
    from evalkit.integrations.otel.spans import spans_from

    loop = asyncio.get_running_loop()

    def deliver(document: object) -> None:
        loop.call_soon_threadsafe(telemetry.inbox.deliver, spans_from(document))

    workers.preparations.append(forward_spans)
    workers.listener = deliver
    return lambda session: partial(under_our_span, session.headers, session.id)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
